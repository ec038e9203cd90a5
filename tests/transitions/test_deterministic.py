"""Deterministic states and states with discrete increments follow their rule in every world."""

import numpy as np
import pytest

import cfstat
from tests.tables import simulate_with_true_states

RULES = {
    "count": lambda x, a, u: x + a,
    "capped count": lambda x, a, u: np.minimum(x + a, 6),
    "time since a visit": lambda x, a, u: np.where(a == 1, 0, x + 1),
    "held dose": lambda x, a, u: np.where(a == 1, x + 2 + u, x),
}


def build_rule_design(rule):
    """Return a design whose state `x` follows `rule`. Its initial value depends on z, so that the worlds differ."""
    return cfstat.Environment(
        lambda z, u: np.column_stack([z + u[:, 0], np.clip(np.round(1.5 + 1.5 * z + u[:, 1]), 0, 5)]),
        lambda s, a, z, u: np.column_stack([0.5 * s[:, 0] + z + u[:, 0], rule(s[:, 1], a, u[:, 1])]),
        lambda s, a, z, u: s[:, 0] * a + u,
        behaviour=lambda s, z: 1 / (1 + np.exp(1 - s[:, 0])),
        states=["state", "x"],
        horizon=6,
    )


def simulate_counterfactual_paths(design, name, seed):
    """Return the state `name` in both worlds, shape (people, steps, worlds), and the actions between steps."""
    fit = cfstat.fit_transitions("auto", cfstat.Panel(cfstat.simulate(design, 400), state=design.states))
    table = cfstat.simulate(design, 200, seed=1)
    counterfactuals = fit.counterfactuals(table, seed=seed)[name].to_numpy(float).reshape(200, -1, 2)
    assert (counterfactuals[:, 0, 0] != counterfactuals[:, 0, 1]).mean() > 0.5
    return counterfactuals, table["action"].to_numpy().reshape(200, -1, 1)[:, :-1]


@pytest.mark.parametrize("seed", [None, 0], ids=["median", "draw"])
@pytest.mark.parametrize("name", RULES)
def test_deterministic_rule_holds_in_every_world(name, seed):
    x, action = simulate_counterfactual_paths(build_rule_design(RULES[name]), "x", seed)
    expected = RULES[name](x[:, :-1], action, np.nan)
    is_deterministic = ~np.isnan(expected)
    assert is_deterministic.mean() > 0.3
    np.testing.assert_allclose(x[:, 1:][is_deterministic], expected[is_deterministic], atol=1e-9)


@pytest.mark.parametrize("seed", [None, 0], ids=["median", "draw"])
def test_jump_state_has_only_valid_increments_in_every_world(seed):
    score, action = simulate_counterfactual_paths(cfstat.jump_design(), "score", seed)
    previous = score[:, :-1]
    current = score[:, 1:]
    is_valid_jump = (current == np.clip(previous + 8, 0, 100)) | (current == np.clip(previous - 16, 0, 100))
    assert np.where(action == "lend", is_valid_jump, current == previous).all()


def test_counterfactual_count_equals_true_count():
    design = cfstat.Environment(
        lambda z, u: np.column_stack([z + u[:, 0], np.zeros(len(z))]),
        lambda s, a, z, u: np.column_stack([0.5 * s[:, 0] + z + u[:, 0], s[:, 1] + a]),
        lambda s, a, z, u: s[:, 0] * a + u,
        behaviour=lambda s, z: 0.2 + 0.6 * z,
        states=["state", "doses"],
    )
    fit = cfstat.fit_transitions("auto", cfstat.Panel(cfstat.simulate(design, 200), state=design.states))
    table, truth = simulate_with_true_states(design, 100)
    np.testing.assert_array_equal(fit.counterfactuals(table)["doses"], truth[:, :, 1].ravel())
