"""Tests of `policy_value` and `cf_metric` against known values."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest

import cfstat
from tests.tables import (
    LINEAR_DESIGN,
    MIN_COVERED_COUNT,
    REPLICATIONS,
    simulate_linear_table,
    simulate_panel,
    simulate_with_true_states,
    treat_everyone,
    treat_positive_state,
)

DISCOUNT_SUM = sum(0.9**t for t in range(10))
METHODS = ["rollout", "fqe", "dr"]


def is_covered(estimate, truth):
    return estimate.conf_low <= truth <= estimate.conf_high


def randomise_action(history):
    return np.tile([0.7, 0.3], (len(history), 1))


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_value_is_exact_when_reward_equals_action(method):
    table = simulate_linear_table(80).assign(reward=lambda rows: rows["action"])

    def treat_at_first_step(history):
        return (history["t"] == 0).astype(int)

    for policy, truth in ((treat_everyone, DISCOUNT_SUM), (randomise_action, 0.3 * DISCOUNT_SUM)):
        result = cfstat.policy_value(policy, table, method=method, draws=10)
        assert (result.conf_low, result.conf_high) == pytest.approx((truth, truth), abs=1e-4)
    assert cfstat.policy_value(
        treat_at_first_step, table, method=method, draws=10, horizon=1
    ).estimate == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_value_interval_covers_analytic_value(method):
    """Under action 1 the mean state follows a linear recursion."""
    table = simulate_linear_table(1000, behaviour=lambda s, z: np.full(len(z), 0.85))
    truth = 0.0
    for z in (0, 1):
        state = -0.3 + z
        for t in range(10):
            truth += 0.9**t * LINEAR_DESIGN.reward(state, 1, z, 0) / 2
            state = LINEAR_DESIGN.transition(state, 1, z, 0)
    result = cfstat.policy_value(treat_everyone, table, method=method, draws=10)
    assert is_covered(result, truth)
    assert result.std_error < 1
    assert is_covered(cfstat.policy_value(treat_everyone, LINEAR_DESIGN, people=50_000), truth)


def test_known_propensities_correct_misspecified_q_function():
    """The reward and the propensity share a high-frequency term that the Q function cannot represent."""
    design = cfstat.Environment(
        lambda z, u: u,
        lambda s, a, z, u: u,
        lambda s, a, z, u: a * np.sign(np.sin(40 * s)),
        behaviour=lambda s, z: 0.5 + 0.3 * np.sign(np.sin(40 * s)),
        horizon=1,
    )
    table = cfstat.simulate(design, 3000)
    treatment_probability = design.behaviour(table["state"], None)
    data = cfstat.Panel(
        table.assign(p=np.where(table["action"] == 1, treatment_probability, 1 - treatment_probability)), propensity="p"
    )
    assert is_covered(cfstat.policy_value(treat_everyone, data, method="dr", draws=20), 0)
    assert cfstat.policy_value(treat_everyone, data, method="fqe", draws=20).conf_low > 0.4


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("marked_on", ["the step", "the row after"])
def test_value_excludes_rewards_after_terminal_event(marked_on, method):
    table = simulate_linear_table(2000, behaviour=lambda s, z: np.full(len(z), 0.8)).assign(
        reward=lambda rows: rows["action"] * 0 + 1
    )
    is_terminal = np.random.default_rng(0).random(len(table)) < 0.2 * table["action"]
    if marked_on == "the row after":
        is_terminal = is_terminal.groupby(table["id"]).shift(fill_value=False)
        table.loc[is_terminal, ["action", "reward"]] = np.nan
    table = table.assign(died=is_terminal)[is_terminal.groupby(table["id"]).cumsum() - is_terminal == 0]
    result = cfstat.policy_value(treat_everyone, cfstat.Panel(table, terminal="died"), method=method, draws=20)
    assert is_covered(result, sum(0.72**t for t in range(10)))
    assert result.std_error < 0.2


@pytest.mark.slow
def test_optimism_correction_removes_gain_from_overfitting():
    design = replace(cfstat.clinic_design(), reward=lambda s, a, z, u: u, horizon=4)
    gains = []
    corrections = []
    for seed in range(10):
        data = simulate_panel(design, 80, seed)
        result = cfstat.value_difference(
            *(cfstat.fit_policy(data, method=method, tolerance=None) for method in ("full", "random")), data, draws=10
        )
        gains.append(result.estimate)
        corrections.append(result.optimism)
    assert np.mean(corrections) > 0.15
    assert abs(np.mean(gains)) < np.mean(corrections) / 2
    assert (
        cfstat.policy_value(cfstat.fit_policy(data, method="full"), simulate_panel(design, 80, 99), draws=10).optimism
        == 0
    )


def test_logged_value_equals_mean_return():
    table = simulate_linear_table(100)
    returns = (table["reward"] * 0.9 ** table["t"]).groupby(table["id"]).sum()
    result = cfstat.policy_value(cfstat.fit_behaviour(table), table, draws=400)
    assert result.estimate == pytest.approx(returns.mean())
    assert result.std_error == pytest.approx(returns.sem(), rel=0.12)
    np.testing.assert_allclose(result.by_group["estimate"], returns.groupby(table.groupby("id")["z"].first()).mean())


@pytest.mark.slow
def test_stochastic_policy_metric_equals_total_variation():
    def randomise_by_group(history):
        return pd.DataFrame({0: 0.8 - 0.25 * history["z"], 1: 0.2 + 0.25 * history["z"]})

    for source in (LINEAR_DESIGN, simulate_linear_table(40)):
        assert cfstat.cf_metric(randomise_by_group, source, draws=10, people=50).estimate == pytest.approx(0.25)
        constant_result = cfstat.cf_metric(randomise_action, source, draws=10, people=50)
        assert (constant_result.conf_high, constant_result.constant) == (0, True)


@pytest.mark.slow
def test_breakdowns_identify_pair_step_and_group():
    def treat_north_from_step_8(history):
        return np.where((history["z"] == "north") & (history["t"] >= 8), "therapy", "wait")

    data = simulate_panel(cfstat.clinic_design(), 60)
    result = cfstat.cf_metric(treat_north_from_step_8, data, draws=10)
    assert result.estimate == pytest.approx(0.2)
    assert "north" in result.pair
    np.testing.assert_allclose(result.by_pair["estimate"], [0.2, 0, 0.2])
    np.testing.assert_allclose(result.by_time["estimate"], [0] * 8 + [1, 1])
    np.testing.assert_allclose(result.by_group["estimate"], 0.2)
    flips = result.flips()
    assert set(flips["t"]) == {8, 9}
    assert flips["id"].nunique() == 60
    assert ((flips["world"] == "north") == (flips["decision_in_world"] == "therapy")).all()


@pytest.mark.slow
def test_metric_on_data_covers_truth_without_downward_bias():
    design = replace(LINEAR_DESIGN, horizon=2)
    test_table, truth = simulate_with_true_states(design, 2000)
    covered = []
    ratios = []
    for seed in range(REPLICATIONS):
        table = cfstat.simulate(design, 150, seed=seed)
        policy = cfstat.fit_policy(table, tolerance=None, transitions="~ state * action * z", history="none")
        world_actions = [
            policy.predict(test_table.assign(z=z, state=truth[:, z, 0]))[test_table["action"].notna()] for z in (0, 1)
        ]
        true_metric = (world_actions[0] != world_actions[1]).mean()
        result = cfstat.cf_metric(policy, table, draws=40)
        covered.append(is_covered(result, true_metric))
        ratios.append((result.estimate, true_metric))
    assert sum(covered) >= MIN_COVERED_COUNT
    assert np.divide(*np.mean(ratios, axis=0)) == pytest.approx(1, abs=0.2)


def test_fair_policy_has_zero_lower_limit_despite_model_error():
    assert cfstat.cf_metric(treat_positive_state, cfstat.simulate(cfstat.linear_design(0), 100), draws=40).conf_low == 0


@pytest.mark.slow
def test_bootstrap_retains_group_of_two():
    table = simulate_linear_table(200)
    table = table.assign(z=np.where(table["id"] < 2, 2, table["z"]))
    with pytest.warns(cfstat.CfstatWarning, match="fewer than 10"):
        data = cfstat.Panel(table)
    audit = cfstat.audit(
        data,
        policies={"singles out": lambda h: (h["z"] == 2) * 1, "fair": cfstat.fit_policy(data, tolerance=None)},
        draws=30,
    )
    assert audit.fairness["singles out"].conf_low == 1
    errors = audit.values["fair"].by_group["std_error"]
    assert errors[2] > errors[0]
    assert audit.verdicts["fair"] != "fair"


def test_results_are_independent_of_n_jobs(monkeypatch):
    monkeypatch.setattr("cfstat.estimation.bootstrap._MIN_PARALLEL_SECONDS", 0)
    monkeypatch.setattr("cfstat.estimation.fairness.bootstrap.get_batch_size", lambda *arguments: 1)
    table = simulate_linear_table(60)
    policy = cfstat.fit_policy(table, tolerance=None)
    for estimator in (cfstat.cf_metric, cfstat.policy_value, partial(cfstat.policy_value, method="rollout")):
        assert estimator(policy, table, draws=20, n_jobs=2).numbers() == pytest.approx(
            estimator(policy, table, draws=20).numbers()
        )


def test_metric_requires_two_levels_and_no_reward():
    table = simulate_linear_table(60)
    assert (
        cfstat.cf_metric(
            treat_positive_state, cfstat.Panel(table.drop(columns="reward"), reward=None), draws=10
        ).estimate
        > 0.2
    )
    with pytest.raises(cfstat.DataError, match="one level"):
        cfstat.cf_metric(cfstat.fit_policy(table, tolerance=None), table.query("z == 0"))
