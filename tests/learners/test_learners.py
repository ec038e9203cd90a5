"""`model=`: scikit-learn regressors, custom learners and neural networks."""

import json
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import cfstat
from tests.tables import (
    LINEAR_DESIGN,
    TRUE_FORMULA,
    compute_state_error,
    simulate_linear_table,
    simulate_with_true_states,
)

COSINE_ENVIRONMENT = cfstat.Environment(
    lambda z, u: z + u,
    lambda s, a, z, u: 2 * np.cos(1.5 * s) + z + 0.3 * a + 0.3 * u,
    lambda s, a, z, u: s * a + 0.3 * u,
    horizon=2,
)
LINEAR_FORMULA = "~ state + action + z"
REGRESSORS = {
    "boosting": HistGradientBoostingRegressor(max_iter=3),
    "line": LinearRegression(),
    "pipeline": make_pipeline(PolynomialFeatures(2), Ridge()),
    "unweighted": KNeighborsRegressor(20),
}


@pytest.mark.slow
@pytest.mark.parametrize("model", REGRESSORS.values(), ids=list(REGRESSORS))
def test_regressor_supports_fit_policy_and_audit_without_mutation(model):
    table = simulate_linear_table(200, horizon=3)
    pickled_model = pickle.dumps(model)
    fit = cfstat.fit_transitions(TRUE_FORMULA, table, model=model)
    policy = cfstat.fit_policy(table, transitions=fit, model=model, tolerance=None)
    audit = cfstat.audit(table, policies=policy, draws=10)
    assert pickle.dumps(model) == pickled_model
    assert set(fit.glance()["model"]) == set(policy.glance()["model"]) == {type(model).__name__}
    assert compute_state_error(fit, *simulate_with_true_states(LINEAR_DESIGN, 200)) < 0.2
    value = audit.values["fair"]
    truth = cfstat.policy_value(policy, LINEAR_DESIGN, horizon=3).estimate
    assert abs(value.estimate - truth) < 3 * value.std_error


def test_classifier_is_rejected():
    with pytest.raises(cfstat.DataError, match="classifier"):
        cfstat.fit_transitions(LINEAR_FORMULA, simulate_linear_table(50), model=LogisticRegression())


def test_residuals_on_the_training_table_are_out_of_fold():
    table, new_table = (cfstat.simulate(COSINE_ENVIRONMENT, 600, seed=seed) for seed in (0, 1))
    fit = cfstat.fit_transitions(LINEAR_FORMULA, table, model=KNeighborsRegressor(1), noise="additive")
    training_sd, new_sd = (fit.augment(data)["residual[state]"].std() for data in (table, new_table))
    # The noise SD is 0.3, the nearest neighbour adds an independent 0.3, and a linear fit leaves more than 1.
    assert 0.3 < training_sd < 0.55
    assert training_sd == pytest.approx(new_sd, rel=0.2)


@dataclass(frozen=True)
class CosinePredictor:
    coefficients: np.ndarray

    def predict(self, inputs):
        return build_cosine_features(inputs) @ self.coefficients


def build_cosine_features(inputs):
    return np.column_stack([np.ones(len(inputs)), inputs, np.cos(1.5 * inputs)])


class CosineLearner(cfstat.Learner):
    def fit(self, inputs, response, weights, *, held_out, seed):
        root_weights = np.sqrt(weights * ~held_out[:, None]).T
        coefficients = [
            np.linalg.lstsq(build_cosine_features(inputs) * w[:, None], y * w, rcond=None)[0]
            for y, w in zip(response.T, root_weights)
        ]
        return CosinePredictor(np.column_stack(coefficients))


def test_custom_learner_fits_nonlinearity_omitted_from_formula():
    table = cfstat.simulate(COSINE_ENVIRONMENT, 400)
    truth = simulate_with_true_states(COSINE_ENVIRONMENT, 300)
    linear_fit, cosine_fit = (
        cfstat.fit_transitions(LINEAR_FORMULA, table, model=model, noise="additive")
        for model in ("lm", CosineLearner())
    )
    assert compute_state_error(cosine_fit, *truth) < 0.15 < 0.4 < compute_state_error(linear_fit, *truth)
    policy = cfstat.fit_policy(table, transitions=cosine_fit, model=CosineLearner(), tolerance=None)
    assert policy.glance()["model"].item() == "CosineLearner"
    value = cfstat.policy_value(policy, table, draws=10)
    assert abs(value.estimate - cfstat.policy_value(policy, COSINE_ENVIRONMENT).estimate) < 3 * value.std_error


@pytest.fixture
def training_weights(monkeypatch):
    """Record the sample weights of each network fit. Training is cut to one epoch, since only calls are counted."""
    recorded_weights = []
    fit = cfstat.NN.fit

    def record_and_fit(self, inputs, response, weights, **options):
        recorded_weights.append(weights.tobytes())
        return fit(cfstat.NN(epochs=1), inputs, response, weights, **options)

    monkeypatch.setattr(cfstat.NN, "fit", record_and_fit)
    return recorded_weights


def test_evaluation_network_is_retrained_in_every_replicate(training_weights):
    table = simulate_linear_table(100, horizon=3)
    policy = cfstat.fit_policy(
        table, transitions=cfstat.fit_transitions(TRUE_FORMULA, table, model="nn"), tolerance=None
    )
    training_weights.clear()
    cfstat.cf_metric(policy, table, draws=12)
    assert len(set(training_weights)) > 12


def test_out_of_fold_value_retrains_q_network(training_weights):
    table = simulate_linear_table(100, horizon=3)
    policy = cfstat.fit_policy(table, method="full", model="nn")
    training_weights.clear()
    cfstat.policy_value(policy, simulate_linear_table(100, seed=1, horizon=3), draws=10)
    assert not training_weights
    cfstat.policy_value(policy, table, draws=10)
    assert len(set(training_weights)) >= 3  # once without each fold


@pytest.mark.slow
def test_numpy_scalar_options_match_python_scalars():
    def compute_estimates(integer_type, float_type):
        model = cfstat.LM(cv_folds=integer_type(3), ridge=float_type(0.125), iterations=integer_type(300))
        options = {
            "draws": integer_type(10),
            "seed": integer_type(1),
            "horizon": integer_type(2),
            "n_jobs": integer_type(1),
        }
        options |= {"gamma": float_type(0.5), "level": float_type(0.75), "tolerance": float_type(0.25)}
        return json.loads(cfstat.audit(simulate_linear_table(80, horizon=3), model=model, **options).to_json())[
            "estimates"
        ]

    assert compute_estimates(np.int64, np.float32) == compute_estimates(int, float)


def test_torch_device_setting_round_trips(tmp_path):
    import torch

    table = simulate_linear_table(60, horizon=3)
    model = cfstat.NN(epochs=np.int64(2), device=torch.device("cpu"))
    fit = cfstat.fit_transitions(LINEAR_FORMULA, table, model=model, folds=np.int64(2), seed=np.int64(1))
    cfstat.save(fit, tmp_path / "fit.cfstat")
    loaded = cfstat.load(tmp_path / "fit.cfstat")
    assert loaded.settings == cfstat.NN(epochs=2, device="cpu")
    assert loaded.transform(table).equals(fit.transform(table))
