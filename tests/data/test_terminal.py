"""`Panel(terminal_reward=)`: its validation, and its effect on learning, values, saved files and the command line."""

import numpy as np
import pandas as pd
import pytest

import cfstat
from cfstat import DataError, Panel
from cfstat.cli import main

HAZARDS = {"care": 0.02, "drug": 0.25}
STEP_COUNT = 5


def simulate_table(mean_reward=-5.0, group_effect=0.0, person_count=800, seed=0):
    """Return a table in which the action changes only the hazard of the terminal event."""
    rng = np.random.default_rng(seed)
    person = np.repeat(np.arange(person_count), STEP_COUNT)
    table = pd.DataFrame({"id": person, "t": np.tile(range(STEP_COUNT), person_count), "z": 1 * (person % 4 == 0)})
    table["state"] = rng.normal(size=len(table))
    table["action"] = rng.choice(list(HAZARDS), len(table))
    table["reward"] = mean_reward + group_effect * table.z + rng.normal(size=len(table))
    table["died"] = rng.random(len(table)) < table.action.map(HAZARDS)
    return table[table.groupby("id").died.cumsum() <= table.died]


def compute_true_value(hazard, terminal_reward):
    survival = (1 - hazard) ** np.arange(STEP_COUNT)
    return 0.9 ** np.arange(STEP_COUNT) @ (-5 * survival + terminal_reward * (1 - survival))


@pytest.mark.parametrize(("mean_reward", "group_effect", "population"), [(-5, 0, "on average"), (2, -3, "for some")])
def test_panel_requires_terminal_reward_where_continuing_is_negative(mean_reward, group_effect, population):
    table = simulate_table(mean_reward, group_effect)
    with pytest.raises(DataError, match=f"negative {population}.*terminal_reward="):
        Panel(table, terminal="died")
    assert Panel(table, terminal="died", terminal_reward=0).schema.terminal_reward == 0


def test_panel_accepts_negative_noise_and_a_penalty_for_the_event():
    for seed in range(10):
        table = simulate_table(0.3, person_count=300, seed=seed)
        panel = Panel(table.assign(reward=table.reward - 5 * table.died), terminal="died")
        assert panel.schema.terminal_reward is None


@pytest.mark.parametrize(
    ("terminal", "terminal_reward"), [("died", np.nan), ("died", "low"), ("died", True), (None, 1)]
)
def test_panel_rejects_invalid_terminal_reward(terminal, terminal_reward):
    with pytest.raises(DataError, match="terminal_reward="):
        Panel(simulate_table(), terminal=terminal, terminal_reward=terminal_reward)


@pytest.mark.parametrize("method", ["fair", "unaware"])
@pytest.mark.parametrize(("terminal_reward", "expected"), [(-10, "care"), (0, "drug")])
def test_terminal_reward_determines_learned_action(method, terminal_reward, expected):
    panel = Panel(simulate_table(), terminal="died", terminal_reward=terminal_reward)
    options = {"tolerance": None} if method == "fair" else {}
    assert (cfstat.fit_policy(panel, method=method, **options).predict(panel) == expected).mean() > 0.95


@pytest.mark.parametrize("method", ["rollout", "fqe", "dr"])
def test_value_includes_terminal_reward(method):
    panel = Panel(simulate_table(person_count=2000), terminal="died", terminal_reward=-10)
    value = cfstat.policy_value(lambda rows: "drug", panel, method=method, draws=10)
    assert value.estimate == pytest.approx(compute_true_value(HAZARDS["drug"], -10), abs=0.7)


def test_transition_model_reports_recorded_rewards():
    table = simulate_table(person_count=200)
    fits = [
        cfstat.fit_transitions("~ state + z", Panel(table, terminal="died", terminal_reward=terminal_reward))
        for terminal_reward in (0, -10)
    ]
    pd.testing.assert_frame_equal(*(fit.tidy() for fit in fits))
    pd.testing.assert_frame_equal(*(fit.transform(table) for fit in fits))


def test_command_line_saves_terminal_reward(tmp_path):
    table = simulate_table()
    table.to_csv(tmp_path / "table.csv", index=False)
    arguments = ["fit", str(tmp_path / "table.csv"), "-o", str(tmp_path / "policy.cfstat"), "--method", "unaware"]
    assert main([*arguments, "--terminal", "died", "--terminal-reward", "-10"]) == 0
    value = cfstat.policy_value(cfstat.load(tmp_path / "policy.cfstat"), table, draws=10)
    assert value.estimate == pytest.approx(compute_true_value(HAZARDS["care"], -10), abs=0.7)
