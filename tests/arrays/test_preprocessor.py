import copy
import itertools
import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cfstat
from cfstat import DataError, SequentialPreprocessor

Z_SPACE = [[0], [1]]


def convert_to_arrays(table, states=("state",)):
    """Convert the balanced long `table` to the arrays (zs, xs, actions, rewards)."""
    person_count = table["id"].nunique()
    z, action, reward = (table[name].to_numpy().reshape(person_count, -1) for name in ("z", "action", "reward"))
    return (
        z[:, :1],
        table[list(states)].to_numpy().reshape(person_count, -1, len(states)),
        action[:, :-1],
        reward[:, :-1],
    )


TABLE = cfstat.simulate(cfstat.root_design(), people=80, horizon=4, seed=1)
ZS, XS, ACTIONS, REWARDS = DATA = convert_to_arrays(TABLE)


def make_multivariate_data():
    """Return z_space and data with two states, three actions, and three unsorted levels of two z columns."""
    rng = np.random.default_rng(0)
    z_space = np.array([[1, 0], [0, 0], [0, 2]])
    zs = z_space[rng.integers(3, size=90)]
    actions = rng.integers(3, size=(90, 3))
    xs = zs[:, None] + rng.normal(size=(90, 4, 2))
    xs[:, 1:, 0] += actions % 2 * xs[:, :-1, 1]
    return z_space, (zs, xs, actions, rng.normal(size=(90, 3)) + zs[:, :1])


def train_preprocessor(data=DATA, **arguments):
    arguments = {"z_space": Z_SPACE, "num_actions": 2, "reg_model": "lm"} | arguments
    preprocessor = SequentialPreprocessor(**arguments)
    preprocessor.train_preprocessor(*data)
    return preprocessor


def compute_reference_recursion(z_space, data, one_hot, by_level):
    """Return the states and rewards of the documented recursion, fitted by least squares on all pairwise products."""
    zs, xs, actions, rewards = data
    level = (zs[:, None] == z_space).all(axis=2).argmax(axis=1)

    def build_features(x, action, level_index):
        linear_terms = np.column_stack(
            [np.ones(len(x)), x, np.eye(3)[action] if one_hot else action, *[np.eye(3)[level_index]] * (not by_level)]
        )
        quadratic_terms = np.column_stack(
            [u * v for u, v in itertools.combinations_with_replacement(linear_terms.T, 2)]
        )
        return (
            np.hstack([quadratic_terms * (level_index == j)[:, None] for j in range(3)])
            if by_level
            else quadratic_terms
        )

    steps = range(actions.shape[1])
    inputs = np.vstack([build_features(xs[:, t], actions[:, t], level) for t in steps])
    targets = [np.column_stack([xs[:, t + 1], rewards[:, t]]) for t in steps]
    coefficients = np.linalg.lstsq(inputs, np.vstack(targets), rcond=1e-10)[0]
    initial_means = np.array([xs[level == level_index, 0].mean(axis=0) for level_index in range(3)])
    worlds = [[xs[:, 0] - initial_means[level] + initial_means[level_index] for level_index in range(3)]]
    mean_rewards = []
    for t in steps:
        noise = targets[t] - build_features(xs[:, t], actions[:, t], level) @ coefficients
        predictions = [
            noise + build_features(worlds[-1][level_index], actions[:, t], np.full(len(xs), level_index)) @ coefficients
            for level_index in range(3)
        ]
        worlds.append([world[:, :-1] for world in predictions])
        mean_rewards.append(
            sum((level == level_index).mean() * predictions[level_index][:, -1] for level_index in range(3))
        )
    return np.stack([np.hstack(world) for world in worlds], axis=1), np.column_stack(mean_rewards)


@pytest.mark.parametrize("one_hot", [True, False])
@pytest.mark.parametrize("mode", ["single", "sensitive"])
def test_lm_matches_reference_polynomial_recursion(one_hot, mode):
    z_space, data = make_multivariate_data()
    preprocessor = SequentialPreprocessor(z_space, 3, mode=mode, reg_model="lm", is_action_onehot=one_hot)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        actual = preprocessor.train_preprocessor(*(array.tolist() for array in data))
    for from_training, from_transform, expected in zip(
        actual,
        preprocessor.preprocess_multiple_steps(*data),
        compute_reference_recursion(z_space, data, one_hot, mode == "sensitive"),
    ):
        assert from_training.shape == expected.shape
        # Allow 1% mismatches: states far outside the training range are clamped.
        assert np.isclose(from_training, expected, atol=1e-8).mean() > 0.99
        assert_allclose(from_training, from_transform)


@pytest.mark.parametrize(
    ("arguments", "formula", "options"),
    [
        ({"reg_model": "lm", "cross_folds": 3}, "~ (state + action + z)^2 + I(state^2)", {"folds": 3}),
        (
            {"epochs": 5, "is_normalized": True, "is_loss_monitored": False, "seed": 3},
            "auto",
            {"model": cfstat.NN(epochs=5, validation=0), "seed": 3},
        ),
    ],
)
def test_preprocessor_matches_formula_interface(arguments, formula, options):
    states, rewards = SequentialPreprocessor(Z_SPACE, 2, **arguments).train_preprocessor(*DATA)
    table = cfstat.fit_transitions(formula, TABLE, noise="additive", **options).transform(TABLE)
    assert_allclose(states.reshape(-1, 2), table[["state[0]", "state[1]"]], atol=1e-9)
    assert_allclose(rewards.ravel(), table["reward"].dropna(), atol=1e-9)


SMALL_NN_OPTIONS = {"reg_model": "nn", "epochs": 4, "hidden_dims": [8], "loss_monitoring_patience": 1}
SMALL_NN_OPTIONS |= {"loss_monitoring_min_delta": 10.0}


@pytest.mark.parametrize(
    "overrides",
    [
        {"z_space": [[1], [0]]},
        {"cross_folds": 2},
        {"mode": "sensitive"},
        {"reg_model": "lm"},
        {"hidden_dims": [8, 4]},
        {"epochs": 5},
        {"learning_rate": 0.05},
        {"batch_size": 32},
        {"is_action_onehot": False},
        {"is_normalized": True},
        {"is_loss_monitored": False},
        {"test_size": 0.5},
        {"seed": 1},
    ],
    ids=str,
)
def test_each_argument_changes_the_result(overrides):
    baseline, repeated, changed = (
        train_preprocessor(**SMALL_NN_OPTIONS | options).preprocess_multiple_steps(*DATA[:3])
        for options in ({}, {}, overrides)
    )
    assert_array_equal(baseline, repeated)
    assert np.abs(baseline - changed).max() > 1e-6


def test_num_actions_and_device_are_used():
    with pytest.raises(DataError, match="action 1, but the actions are 0 to 0"):
        train_preprocessor(num_actions=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train_preprocessor(num_actions=3)
    assert "action 2 is never taken" in str(caught[0].message)
    with pytest.raises(DataError, match="device='abacus'"):
        train_preprocessor(**SMALL_NN_OPTIONS, device="abacus")


def test_early_stopping_follows_its_patience_and_delta():
    # A kink along the diagonal of two states keeps the validation loss decreasing for many epochs.
    xs = np.random.default_rng(0).normal(size=(1000, 2, 2))
    xs[:, 1] = np.abs(xs[:, 0] @ [[1, 1], [1, -1]])
    data = np.arange(1000)[:, None] % 2, xs, np.arange(1000)[:, None] // 2 % 2, xs[:, 1, :1]

    def count_epochs(**arguments):
        stopping_options = {"epochs": 12, "early_stopping_patience": 2, "early_stopping_min_delta": 0.9}
        stopping_options |= {"hidden_dims": [32, 32], "batch_size": 64}
        return len(train_preprocessor(data, **SMALL_NN_OPTIONS | stopping_options | arguments).transitions.losses())

    assert count_epochs() == 12
    assert count_epochs(is_early_stopping=True) == count_epochs(is_early_stopping=True, is_loss_monitored=False) == 3
    assert count_epochs(is_early_stopping=True, early_stopping_patience=5) == 6
    assert count_epochs(is_early_stopping=True, early_stopping_min_delta=0) > 3


def test_loss_monitoring_follows_its_patience_and_delta():
    def collect_warnings(**arguments):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train_preprocessor(**SMALL_NN_OPTIONS | arguments)
        return " ".join(str(warning.message) for warning in caught if warning.category is cfstat.CfstatWarning)

    assert not collect_warnings()
    assert not collect_warnings(loss_monitoring_patience=3)
    assert "not converged" in collect_warnings(loss_monitoring_patience=4)
    assert "not converged" in collect_warnings(loss_monitoring_min_delta=1e-9)
    assert not collect_warnings(loss_monitoring_min_delta=1e-9, is_loss_monitored=False)
    assert "validation set is empty" in collect_warnings(test_size=0)


@pytest.mark.parametrize("arguments", [{}, {"cross_folds": 3}, SMALL_NN_OPTIONS | {"mode": "sensitive"}], ids=str)
def test_single_steps_equal_whole_trajectories_across_copies(arguments):
    z_space, (zs, xs, actions, rewards) = make_multivariate_data()
    preprocessor = train_preprocessor((zs, xs, actions, rewards), z_space=z_space, num_actions=3, **arguments)
    states, expected_rewards = preprocessor.preprocess_multiple_steps(zs, xs, actions, rewards)
    for person_slice in (slice(None), slice(1)):
        assert_allclose(
            preprocessor.preprocess_single_step(zs[person_slice], xs[person_slice, 0]),
            states[person_slice, 0],
            atol=1e-9,
        )
        for t, clone in enumerate(
            [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)), lambda value: value]
        ):
            preprocessor = clone(preprocessor)
            preprocessor.preprocess_multiple_steps(zs[:5], xs[:5], actions[:5])
            step = (
                zs[person_slice],
                xs[person_slice, t + 1],
                xs[person_slice, t],
                actions[person_slice, t],
                rewards[person_slice, t],
            )
            state, reward = preprocessor.preprocess_single_step(*(value.tolist() for value in step))
            assert_allclose(state, states[person_slice, t + 1], atol=1e-6)
            assert_allclose(reward, expected_rewards[person_slice, t], atol=1e-6)


def test_step_buffer_is_unaffected_by_mutation_and_invalid_calls():
    preprocessor = train_preprocessor()
    xt = XS[:, 0].copy()
    with pytest.raises(DataError, match="no previous step"):
        preprocessor.preprocess_single_step(ZS, XS[:, 1], XS[:, 0], ACTIONS[:, 0])
    preprocessor.preprocess_single_step(ZS, xt)[:] = xt[:] = 99
    for step, message in [
        ((ZS, XS[:, 2], XS[:, 1], ACTIONS[:, 1]), "skipped or repeated"),
        ((1 - ZS, XS[:, 1], XS[:, 0], ACTIONS[:, 0]), "same people"),
        ((ZS[:3], XS[:3, 1], XS[:3, 0], ACTIONS[:3, 0]), "same people"),
        ((ZS, XS[:, 1], XS[:, 0]), "both xtm1 and atm1"),
        ((ZS, XS[:, 1], XS[:, 0], ACTIONS[:, 0] - 1), "action -1"),
    ]:
        with pytest.raises(DataError, match=message):
            preprocessor.preprocess_single_step(*step)
    actual = preprocessor.preprocess_single_step(ZS, XS[:, 1], XS[:, 0].astype(np.float32), ACTIONS[:, :1])
    assert_allclose(actual, preprocessor.preprocess_multiple_steps(ZS, XS, ACTIONS)[:, 1])


def test_string_levels_preserve_z_space_order():
    string_zs = np.array([["m", 1], ["f", 1]], dtype=object)[ZS[:, 0]]
    actual = SequentialPreprocessor([["f", 1], ["m", 1]], 2, reg_model="lm").train_preprocessor(string_zs, *DATA[1:])[0]
    assert_allclose(actual[..., ::-1], train_preprocessor().preprocess_multiple_steps(*DATA[:3]), atol=1e-9)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((ZS + 1, XS, ACTIONS, REWARDS), r"level \[2\]"),
        ((ZS * 0, XS, ACTIONS, REWARDS), r"zs has no rows with the level \[1\]"),
        ((ZS[:, 0], XS, ACTIONS, REWARDS), r"zs must have shape \(people, 1\)"),
        ((ZS, XS[..., 0], ACTIONS, REWARDS), r"xs must have shape \(80, times, states\)"),
        ((ZS, XS[:, :-1], ACTIONS, REWARDS), r"actions must have shape \(80, 3\)"),
        ((ZS, XS, ACTIONS / 2, REWARDS), "action 0.5"),
        ((ZS, XS * np.nan, ACTIONS, REWARDS), r"xs\[0, 0, 0\] is NaN"),
        ((ZS, XS, ACTIONS, [[1], [1, 2]]), "rectangular"),
        ((ZS, XS, ACTIONS, None), "requires rewards"),
        ((ZS, XS[:, :1], ACTIONS[:, :0], REWARDS[:, :0]), "two time points"),
    ],
)
def test_training_rejects_invalid_arrays(data, message):
    with pytest.raises(DataError, match=message):
        train_preprocessor(data)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"z_space": [0, 1]}, "z_space must have shape"),
        ({"z_space": [[0], [0]]}, "each level once"),
        ({"z_space": [[0, 1]]}, "one level"),
        ({"reg_model": "forest"}, "reg_model"),
        ({"reg_model": "nn", "test_size": 1.5}, "test_size"),
        ({"cross_folds": 41}, "folds=41 requires"),
    ],
)
def test_preprocessor_rejects_invalid_arguments(arguments, message):
    with pytest.raises(DataError, match=message):
        train_preprocessor(**arguments)


def test_untrained_preprocessor_raises():
    untrained = SequentialPreprocessor(Z_SPACE, 2)
    for call in (
        lambda: untrained.preprocess_single_step(ZS, XS[:, 0]),
        lambda: untrained.preprocess_multiple_steps(*DATA),
        lambda: cfstat.fit_policy(TABLE, transitions=untrained, tolerance=None),
    ):
        with pytest.raises(DataError, match="train_preprocessor"):
            call()
    with pytest.raises(TypeError, match="abstract"):
        cfstat.Preprocessor()


def test_training_preserves_global_state():
    import torch

    def get_global_state():
        numpy_state = pickle.dumps(np.random.get_state())  # noqa: NPY002
        return numpy_state, torch.get_rng_state().tolist(), torch.get_num_threads(), list(warnings.filters)

    train_preprocessor(**SMALL_NN_OPTIONS)  # warm up: torch imports submodules on first training
    initial_state = get_global_state()
    train_preprocessor(**SMALL_NN_OPTIONS).preprocess_multiple_steps(*DATA)
    assert get_global_state() == initial_state


class OraclePreprocessor(cfstat.Preprocessor):
    """Returns the linear design's true counterfactual states under z = 0, and caches them between steps."""

    def preprocess_single_step(self, z, xt, xtm1=None, atm1=None, rtm1=None):
        if xtm1 is None:
            self.world_state = xt - z
        else:
            transition = cfstat.linear_design().transition
            action = atm1[:, None]
            self.world_state = xt - transition(xtm1, action, z, 0) + transition(self.world_state, action, 0, 0)
        return self.world_state

    def preprocess_multiple_steps(self, zs, xs, actions, rewards=None):
        steps = [self.preprocess_single_step(zs, xs[:, 0])]
        steps += [self.preprocess_single_step(zs, xs[:, t + 1], xs[:, t], a) for t, a in enumerate(actions.T)]
        return np.stack(steps, axis=1) if rewards is None else (np.stack(steps, axis=1), rewards)


def test_fit_policy_accepts_preprocessors():
    design = cfstat.linear_design()
    table = cfstat.simulate(design, people=400, seed=0)
    for preprocessor, max_cf_metric in (
        (OraclePreprocessor(), 0),
        (train_preprocessor(convert_to_arrays(table)), 0.12),
    ):
        original_attributes = dict(vars(preprocessor))
        policy = cfstat.fit_policy(table, transitions=preprocessor, tolerance=None)
        assert cfstat.cf_metric(policy, design, people=1000).estimate <= max_cf_metric
        assert cfstat.policy_value(policy, design, people=2000).estimate > 2
        assert vars(preprocessor).keys() == original_attributes.keys()
        assert all(value is original_attributes[name] for name, value in vars(preprocessor).items())
