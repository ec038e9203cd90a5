"""Test the behaviour that programs written for PyCFRL depend on."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import cfstat

DESIGN = cfstat.linear_design()
TABLE = cfstat.simulate(DESIGN, people=80, horizon=4, seed=0)
ZS, XS, ACTIONS, REWARDS = (TABLE[name].to_numpy().reshape(80, 5) for name in ("z", "state", "action", "reward"))
ZS = ZS[:, :1]
XS = XS[:, :, None]
ACTIONS = ACTIONS[:, :-1]
REWARDS = REWARDS[:, :-1]


def run_interleaved(policies, zs=ZS, **options):
    """Call `act` on each of `policies` in turn at every step, as an evaluator interleaves its worlds."""
    previous_steps = [(None, None), *((XS[:, t], ACTIONS[:, t]) for t in range(4))]
    actual = [[policy.act(zs, XS[:, t], *previous_steps[t], **options) for policy in policies] for t in range(5)]
    return np.moveaxis(np.array(actual), 0, 2)


def test_pycfrl_import_paths_work():
    code = (
        "import sys, cfstat; assert 'pandas' not in sys.modules; cfstat.evaluation.evaluate_reward_through_simulation;"
        "from cfstat import evaluation, preprocessor; from cfstat.preprocessor import SequentialPreprocessor as S;"
        "from cfstat.evaluation import evaluate_fairness_through_simulation; assert S is cfstat.SequentialPreprocessor"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("method", ["fair", "full", "random"])
def test_act_matches_predict_without_growing_the_policy(method):
    policy = cfstat.fit_policy(TABLE, method=method, tolerance=None)
    expected = policy.predict_proba(TABLE).to_numpy().reshape(80, 5, 2)
    pickled_size = len(pickle.dumps(policy))
    for actual in run_interleaved([policy, copy.deepcopy(policy)], is_return_probs=True):
        np.testing.assert_allclose(actual, expected)
    np.testing.assert_array_equal(run_interleaved([policy], uat=np.full(80, 0.75))[0], expected[:, :, 0] < 0.75)
    assert len(pickle.dumps(policy)) < pickled_size + XS[:, 0].nbytes


def test_act_accepts_labels_and_rejects_skipped_step():
    labelled = TABLE.assign(z=TABLE["z"].map({0: "F", 1: "M"}), action=TABLE["action"].map({0: "a", 1: "b"}))
    policy = cfstat.fit_policy(labelled, tolerance=None)
    zs = np.array(["F", "M"])[ZS]
    np.testing.assert_array_equal(run_interleaved([policy], zs).ravel(), policy.predict(labelled) == "b")
    policy.act(zs, XS[:, 0])
    with pytest.raises(cfstat.DataError, match="skipped"):
        policy.act(zs, XS[:, 2], XS[:, 1], ACTIONS[:, 1])


@pytest.mark.filterwarnings("ignore:The validation loss has not converged")
@pytest.mark.parametrize(("test_size", "folds"), [(1, 1), (1.0, 2)])
def test_test_size_one_keeps_both_splits_non_empty(test_size, folds):
    preprocessor = cfstat.SequentialPreprocessor([[0], [1]], 2, folds, epochs=2, test_size=test_size)
    assert np.isfinite(preprocessor.train_preprocessor(ZS, XS, ACTIONS, REWARDS)[0]).all()
    assert preprocessor.transitions.losses()[["training", "validation"]].notna().all(axis=None)


def test_numpy_scalar_arguments_match_python_scalars():
    def compute_results(integer_type, float_type):
        preprocessor = cfstat.SequentialPreprocessor(
            [[0], [1]], integer_type(2), integer_type(2), reg_model="lm", seed=integer_type(1)
        )
        states = preprocessor.train_preprocessor(ZS, XS, ACTIONS, REWARDS)[0]
        simulation_args = (
            DESIGN,
            [[0], [1]],
            integer_type(1),
            integer_type(200),
            integer_type(3),
            lambda rows: 1 * (rows["state"] > 0),
        )
        study = cfstat.simulation_study(
            DESIGN,
            people=integer_type(50),
            methods="full",
            replications=integer_type(2),
            horizon=integer_type(3),
            evaluated=integer_type(200),
            gamma=float_type(0.75),
            minutes=float_type(5),
            seed=integer_type(1),
            n_jobs=integer_type(1),
        )
        value = cfstat.evaluate_reward_through_simulation(
            *simulation_args, gamma=float_type(0.75), seed=integer_type(1)
        )
        return states.tolist(), study.to_csv(), value, cfstat.evaluate_fairness_through_simulation(*simulation_args)

    assert compute_results(np.uint8, np.float32) == compute_results(int, float)
