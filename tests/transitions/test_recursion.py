from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cfstat
from cfstat.transitions import recursion


@pytest.mark.parametrize(("design", "folds"), [(cfstat.discrete_design(), 2), (cfstat.spread_design(), 1)])
def test_blockwise_single_pass_matches_separate_states_and_rewards(design, folds, monkeypatch):
    rng = np.random.default_rng(0)
    table = cfstat.simulate(design, people=150, horizon=4)
    table = table[rng.random(len(table)) > 0.15].copy()
    for name in ("reward", design.states[0]):
        table.loc[rng.random(len(table)) < 0.1, name] = np.nan
    panel = cfstat.Panel(table, state=list(design.states))
    rows = panel.rows
    models = cfstat.fit_transitions("~ .^2", panel, folds=folds).models
    states = recursion.compute_counterfactual_states(models, rows)
    propagated = np.empty(states.shape)
    for index, world_values in recursion._iterate_steps(partial(recursion.step_worlds, models), rows):
        propagated[:, index] = world_values.propagated
    rewards = recursion.compute_counterfactual_rewards(models, rows.observations, propagated, rows.reward)
    assert np.array_equal(propagated, states) == (folds == 1)
    monkeypatch.setattr(recursion, "BLOCK_ROWS", 100)
    for actual, expected in zip(recursion.compute_states_and_rewards(models, rows), (states, rewards)):
        assert_allclose(actual, expected, atol=1e-9)
