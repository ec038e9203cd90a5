"""Tests of the coverage checks: dropout, action overlap and small groups."""

import re

import numpy as np
import pandas as pd
import pytest

import cfstat
from cfstat.transitions.checks import statistics
from tests.tables import get_check, simulate_randomised_table, treat_everyone, treat_positive_state


def simulate_follow_up(death_hazards, dropout_hazards):
    """Return a Panel with deaths and dropout. Each argument holds the hazard per step of each of the two groups."""
    table = simulate_randomised_table(800, 8)
    rng = np.random.default_rng(1)
    death_times, dropout_times = (
        rng.geometric(np.tile(hazards, 400))[table["id"]] - 1 for hazards in (death_hazards, dropout_hazards)
    )
    table = table.assign(dead=table["t"] == death_times)[table["t"] <= np.minimum(death_times, dropout_times)]
    return cfstat.Panel(table, terminal="dead")


@pytest.mark.parametrize(
    ("death_hazards", "dropout_hazards", "status"),
    [((0.02, 0.25), (0.1, 0.1), "pass"), ((0.05, 0.05), (0.02, 0.25), "fail")],
)
def test_dropout_check_treats_terminal_events_as_censoring(death_hazards, dropout_hazards, status):
    audit = cfstat.audit(simulate_follow_up(death_hazards, dropout_hazards), policies=treat_positive_state, draws=10)
    assert get_check(audit, "dropout by group")["status"] == status


def test_best_constant_excludes_unsupported_action():
    table = simulate_randomised_table(400)
    table["reward"] += table["action"]
    is_rare_action = table.index % 101 == 0
    table = table.assign(action=table["action"].mask(is_rare_action, 2), reward=table["reward"] + 4 * is_rare_action)
    comparisons = cfstat.audit(table, policies=treat_positive_state, draws=10).comparisons
    assert comparisons.query("comparison == 'gain over best constant'")["against"].tolist() == ["always 1"]


def test_overlap_blocks_only_policy_with_unsupported_switch():
    table = simulate_randomised_table(400)
    table["action"] = table["id"] // 2 % 2
    table.loc[1, "action"] = 1  # with one person who switches, the arms are not fixed
    audit = cfstat.audit(table, policies={"changes": treat_positive_state, "stays": treat_everyone}, draws=10)
    overlap = get_check(audit, "overlap")
    assert overlap["status"] == "fail"
    assert "'changes' moves" in overlap["message"]
    assert "overlap" in audit.reasons["changes"]
    assert audit.verdicts["stays"] == "fair"


@pytest.mark.parametrize("function", [cfstat.audit, cfstat.fit_policy, cfstat.fit_behaviour])
def test_constant_action_column_raises_data_error(function):
    with pytest.raises(cfstat.DataError, match="'action' never varies"):
        function(simulate_randomised_table(100).assign(action=0))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::cfstat.CfstatWarning")
@pytest.mark.parametrize("size", [1, 4])
def test_messages_suppress_counts_of_groups_under_five(size):
    table = simulate_randomised_table(200)
    is_tiny_group = table["id"] < size
    table = table.assign(
        z=table["z"].map({0: "A", 1: "B"}).mask(is_tiny_group, "Tiny"), action=table["action"].mask(is_tiny_group, 1)
    )
    audit = cfstat.audit(table, draws=10)
    matching_checks = audit.checks[audit.checks["message"].str.contains("Tiny")]
    assert "small groups" in matching_checks["check"].tolist()
    assert get_check(audit, "small groups")["size"] == 0
    for message in matching_checks["message"]:
        assert not re.search(r"'Tiny',? (took|has|is observed at|at) (the action|\d)", message), message
    assert "'Tiny' took" not in audit.to_json()


@pytest.mark.parametrize(("group_size", "is_significant"), [(20, False), (200, True)])
def test_group_with_zero_events_is_significant_only_if_large(group_size, is_significant):
    """The other group's event rate is 10%. Zero events has probability 12% among 20 people, and about 0 among 200."""
    z = np.arange(2000) < group_size
    table = pd.DataFrame({"z": z, "state": np.arange(2000.0), "action": np.arange(2000) % 2, "reward": 0.0})
    rows = cfstat.Panel(table, id=None, t=None).rows
    tests = statistics.ScoreTests(rows.observations.z, rows.person, rows.sampling_design)
    cases = (rows.observations.z == 0) & (rows.observations.state[:, 0] % 10 == 0)
    p_value = tests.test_bin_means(tests.centre_values(1.0 * cases))[1]
    assert p_value < 0.002 if is_significant else p_value > 0.1
