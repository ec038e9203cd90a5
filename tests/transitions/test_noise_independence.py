"""The check "z predictable" fails where the noise differs by group given the history, and only there."""

import numpy as np
import pytest

import cfstat
from cfstat.transitions.checks.witness import build_partitions, measure_group_difference
from reports.noise_designs import HARMFUL, HARMLESS


def simulate_panel(design, person_count=2000):
    return cfstat.Panel(cfstat.simulate(design, person_count, seed=1), state=["x", "y"])


def get_check(panel):
    fit = cfstat.fit_transitions("~ (x + y) * action * z", panel, noise="additive")
    return cfstat.check_transitions(fit, panel).set_index("check").loc["z predictable"]


@pytest.mark.parametrize("name", HARMFUL)
def test_check_fails_if_noise_differs_by_group(name):
    assert get_check(simulate_panel(HARMFUL[name]))["status"] == "fail"


@pytest.mark.parametrize("name", ["shared volatility mixture", "spread by action", "correlated states"])
def test_check_does_not_fail_if_groups_share_dependence(name):
    assert get_check(simulate_panel(HARMLESS[name]))["status"] != "fail"


@pytest.mark.slow
def test_check_fails_for_volatility_mixture_that_auto_partly_fits():
    panel = simulate_panel(HARMFUL["volatility mixture in one group"], person_count=3000)
    checks = cfstat.check_transitions(cfstat.fit_transitions("auto", panel), panel)
    assert checks.set_index("check").loc["z predictable", "status"] == "fail"


def test_check_names_state_level_and_input_among_many_levels():
    table = cfstat.simulate(HARMLESS["spread by action"], 3000, seed=0)
    table["z"] = table["id"] % 6
    last_y = table.groupby("id")["y"].shift().fillna(0)
    rng = np.random.default_rng(0)
    table["x"] = rng.normal(size=len(table)) + (table["z"] == 4) * np.sin(10 * last_y)
    check = get_check(cfstat.Panel(table, state=["x", "y"]))
    assert check["status"] == "fail"
    assert "'x' in 4, by the last 'y'" in check["message"]


@pytest.mark.slow
def test_default_policy_omits_state_whose_noise_differs_by_group():
    design = HARMFUL["fine effect of z"]
    table = cfstat.simulate(design, 800, seed=0)
    panel = cfstat.Panel(table.assign(reward=table["reward"] + 2 * table["action"] * table["y"]), state=["x", "y"])
    policy = cfstat.fit_policy(panel)
    assert policy.certificate.excluded_states == ("x",)
    assert not policy.is_constant


@pytest.mark.slow
@pytest.mark.parametrize(("x_effect_on_y", "is_y_blocked"), [(0.0, False), (0.7, True)])
def test_audit_blocks_only_rules_that_depend_on_failed_state(x_effect_on_y, is_y_blocked):
    table = cfstat.simulate(HARMFUL["fine effect of z"], 2000, seed=1)
    table["y"] += x_effect_on_y * table.groupby("id")["x"].shift().fillna(0)
    policies = {"on x": lambda rows: 1 * (rows["x"] > 0), "on y": lambda rows: 1 * (rows["y"] > 0)}
    policies["rare"] = lambda rows: 1 * (rows["x"] > 4)
    audit = cfstat.audit(cfstat.Panel(table, state=["x", "y"], reward=None), policies=policies, draws=10)
    assert audit.verdicts["on x"] == "inconclusive"
    assert "z predictable" in audit.reasons["on x"]
    assert "z predictable" in audit.reasons["rare"]
    assert ("z predictable" in audit.reasons["on y"]) == is_y_blocked


def measure_clustered_difference(seed, effect):
    """The input predicts both the group and the target, and each of 200 clusters has a random intercept."""
    rng = np.random.default_rng(seed)
    unit = np.arange(8000) // 40
    in_group = unit % 4 < 2
    x = rng.normal(size=len(unit)) + in_group
    target = 0.5 * np.tanh(x) + 0.3 * rng.normal(size=200)[unit] + 0.85 * rng.normal(size=len(unit))
    target += effect * (in_group - 0.5) * np.sign(np.sin(3 * x))
    weights = rng.uniform(0.5, 1.5, size=200)[unit]
    return measure_group_difference(target[None], in_group, build_partitions({"x": x}), weights, unit, unit % 2)


def test_p_value_is_valid_under_confounding_and_clustering():
    p_values = np.array([measure_clustered_difference(seed, 0.0).p_value for seed in range(200)])
    assert (p_values < 0.05).mean() <= 0.05


def test_size_estimates_difference_between_groups():
    difference = measure_clustered_difference(0, 0.8)
    assert difference.size == pytest.approx(0.8, abs=0.15)
    assert difference.p_value < 1e-6
