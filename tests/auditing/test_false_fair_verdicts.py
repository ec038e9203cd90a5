"""Unfair policies that a standard transition model would misclassify as fair."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import cfstat
from tests.tables import (
    LINEAR_DESIGN,
    MIN_COVERED_COUNT,
    REPLICATIONS,
    simulate_linear_table,
    treat_everyone,
    treat_positive_state,
)

PERSON_COUNT = 800
STEP_COUNT = 7


def simulate_table(increment, seed=0):
    """Simulate two states, a covariate and uniformly random actions, with next x = 0.5 * x + `increment(rows)`."""
    rng = np.random.default_rng(seed)
    rows = []
    current_rows = pd.DataFrame({"id": range(PERSON_COUNT), "z": np.arange(PERSON_COUNT) % 2, "lag": 0.0})
    current_rows[["x", "y", "c"]] = rng.normal(size=(PERSON_COUNT, 3))
    for t in range(STEP_COUNT):
        current_rows = current_rows.assign(
            t=t, action=rng.integers(2, size=PERSON_COUNT), sign=2 * current_rows["z"] - 1
        )
        current_rows[["u", "v", "reward"]] = rng.normal(size=(PERSON_COUNT, 3))
        rows.append(current_rows)
        current_rows = current_rows.assign(
            x=0.5 * current_rows["x"] + increment(current_rows),
            y=0.5 * current_rows["y"] + current_rows["v"],
            lag=current_rows["x"],
        )
    return pd.concat(rows, ignore_index=True)


def create_panel(rows):
    return cfstat.Panel(rows, state=["x", "y"], covariates="c")


def get_decisive_failures(checks):
    return set(checks.query("status == 'fail' and decisive")["check"])


@pytest.mark.parametrize(
    ("check", "increment"),
    [
        (None, lambda rows: rows.u),
        # Actions are shared between worlds, so an action-dependent variance is valid.
        (None, lambda rows: rows.u * (1 + rows.action)),
        ("serial dependence", lambda rows: rows.u + 0.3 * rows.sign * rows.lag),
        ("noise correlation", lambda rows: 0.8 * rows.u + 0.6 * rows.sign * rows.v),
        ("residual spread", lambda rows: rows.u * np.exp(0.2 * (rows.t - 2.5) * rows.sign)),
        ("residual mean", lambda rows: rows.u + 0.5 * rows.sign * rows.c * (2 * rows.action - 1)),
        ("residual mean", lambda rows: rows.u + 0.5 * rows.sign * np.sign(rows.x * rows.y) * (2 * rows.action - 1)),
        ("drift over time", lambda rows: rows.u + 0.4 * rows.sign * (-1) ** rows.t),
    ],
)
def test_check_detects_deviation_with_opposite_signs_by_group(check, increment):
    data = create_panel(simulate_table(increment))
    fit = cfstat.fit_transitions("~ (x + y + c + action) * z", data, noise="additive")
    failures = get_decisive_failures(cfstat.check_transitions(fit, data))
    assert check in failures if check else not failures


def test_auto_formula_recovers_effect_modified_by_covariate():
    rows = simulate_table(lambda rows: rows.u + 0.5 * rows.sign * rows.c * (2 * rows.action - 1))
    worlds = cfstat.fit_transitions("auto", create_panel(rows)).transform(create_panel(rows))
    initial_rows = rows[rows["t"] == 0]
    next_worlds = worlds[rows["t"] == 1]
    truth = (initial_rows["c"] * (2 * initial_rows["action"] - 1)).to_numpy()
    assert np.std(next_worlds["x[1]"] - next_worlds["x[0]"] - truth) < 0.15


@pytest.mark.slow
def test_evaluation_model_captures_time_varying_effect():
    table = simulate_table(lambda rows: rows.u + 0.5 * rows.sign * (-1) ** rows.t)
    true_effect = ((-1) ** (table["t"] + 1) + 0.5 ** table["t"]) / 1.5  # solves d(t + 1) = d(t) / 2 + (-1)^t, d(0) = 0
    truth = ((table["x"] > 0) != (table["x"] - table["sign"] * true_effect > 0)).mean()
    metric = cfstat.cf_metric(lambda history: 1 * (history["x"] > 0), create_panel(table), draws=20)
    assert metric.estimate == pytest.approx(truth, abs=0.02)
    assert truth / 2 < metric.conf_low <= truth <= metric.conf_high


@pytest.mark.parametrize("source", [simulate_linear_table(100), LINEAR_DESIGN], ids=["data", "environment"])
@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda h: 1 * (h["state"] > h.groupby("t")["state"].transform("median")), "depends on the others"),
        (lambda h: 1 * (h["state"] > h["state"].mean()), "depends on the others"),
        (lambda h: np.random.default_rng().integers(2, size=len(h)), "Return probabilities"),
    ],
)
def test_policy_with_interference_or_sampling_raises_data_error(policy, message, source):
    with pytest.raises(cfstat.DataError, match=message):
        cfstat.cf_metric(policy, source, draws=10, people=200)


def test_ranking_agent_raises_in_simulation_and_audit():
    class Quota:
        def act(self, z, xt, xtm1, atm1, uat):
            return 1 * (xt[:, 0] > np.median(xt))

    with pytest.raises(cfstat.DataError, match="depends on the others"):
        cfstat.evaluate_fairness_through_simulation(LINEAR_DESIGN, [[0], [1]], 1, 200, 3, Quota())
    with pytest.raises(cfstat.DataError, match="depends on the others"):
        cfstat.audit(simulate_linear_table(100), policies=Quota(), draws=10)


@pytest.mark.slow
def test_group_dependent_fixed_columns_prevent_fair_verdict():
    rows = simulate_linear_table(400)
    rows = rows.assign(proxy=rows["z"] + 0.3 * np.sin(rows["id"]), eligible=rows["state"] > 0)
    masked_states = rows["state"].mask(
        (rows["z"] == 1) & (rows["t"] > 0) & (np.random.default_rng(0).random(len(rows)) < 0.4)
    )
    restricted_rows = rows.assign(action=rows["action"] * rows["eligible"])
    cases = {
        "covariates by group": (cfstat.Panel(rows, covariates="proxy"), lambda h: 1 * (h["proxy"] > 0.5)),
        "availability by group": (cfstat.Panel(restricted_rows, allowed={1: "eligible"}), treat_everyone),
        "dropout by group": (cfstat.Panel(rows.assign(state=masked_states)), lambda h: 1 * h["state"].isna()),
    }
    for check, (data, policy) in cases.items():
        audit = cfstat.audit(data, policies={"p": policy}, draws=10)
        assert check in get_decisive_failures(audit.checks)
        assert audit.verdicts["p"] == "inconclusive"


@pytest.mark.slow
def test_metric_is_accurate_for_state_with_point_mass():
    def apply_soft_threshold(values):
        return np.sign(values) * np.maximum(np.abs(values) - 0.6, 0)

    design = replace(
        LINEAR_DESIGN,
        initial=lambda z, u: apply_soft_threshold(z - 0.5 + u),
        transition=lambda s, a, z, u: apply_soft_threshold(0.5 * s + 0.8 * (z - 0.5) + u),
        reward=lambda s, a, z, u: (a - 0.5) * (s - 0.3) + 0.3 * u,
    )
    rows = cfstat.simulate(design, 800)
    policy = cfstat.fit_policy(rows, tolerance=None)
    truth = cfstat.cf_metric(policy, design, people=3000).estimate  # actions do not move this state
    assert cfstat.cf_metric(policy, rows, draws=20).estimate == pytest.approx(truth, rel=0.3)
    assert "do not pin down" in policy.summary()


@pytest.mark.slow
def test_final_step_reward_is_optimized_and_valued():
    rows = simulate_table(lambda rows: rows.u)
    is_last_step = rows["t"] == STEP_COUNT - 1
    data = create_panel(rows.assign(reward=(rows["x"] + rows["action"]).where(is_last_step, 0)))
    assert cfstat.fit_policy(data, tolerance=None).action_shares[1] > 0.95
    value = cfstat.policy_value(treat_everyone, data, draws=10)
    assert value.estimate == pytest.approx(0.9 ** (STEP_COUNT - 1), abs=0.08)
    with pytest.warns(cfstat.CfstatWarning, match="is 0, set it to 0"):
        cfstat.policy_value(
            treat_everyone, create_panel(rows.assign(reward=rows["reward"].where(is_last_step))), draws=10
        )


@pytest.mark.slow
def test_doubly_robust_interval_covers_truth_with_poor_overlap():
    design = replace(LINEAR_DESIGN, behaviour=lambda s, z: 1 / (1 + np.exp(s - z)), horizon=4)
    truth = cfstat.policy_value(treat_positive_state, design, people=100_000).estimate
    estimates = [
        cfstat.policy_value(treat_positive_state, cfstat.simulate(design, 300, seed=seed), method="dr", draws=15)
        for seed in range(REPLICATIONS)
    ]
    assert sum(estimate.conf_low < truth < estimate.conf_high for estimate in estimates) >= MIN_COVERED_COUNT


def test_missing_value_sentinel_raises_data_error():
    rows = simulate_linear_table(50)
    rows.loc[12, "state"] = 9999
    with pytest.raises(cfstat.DataError, match=r"'state' holds 9999.*id 1 at t 1"):
        cfstat.Panel(rows)


def simulate_missed_visits(people, seed, action_interaction, state_interaction, world=None):
    """Simulate a table with 30% of later visits missing. `world` sets everyone's z, with the same random draws."""
    rng = np.random.default_rng(seed)
    z = rng.integers(2, size=people)
    z = z if world is None else np.full(people, world)
    state = 0.5 * z + rng.normal(size=people)
    rows = []
    for t in range(10):
        action = rng.integers(2, size=people)
        is_observed = (rng.random(people) > 0.3) | (t == 0)
        reward = (2 * action - 1) * state + rng.normal(size=people)
        current_rows = {"id": range(people), "t": t, "z": z, "state": state, "action": action, "reward": reward}
        rows.append(pd.DataFrame(current_rows)[is_observed])
        state = (
            (0.5 + state_interaction * (z - 0.5)) * state
            + (action - 0.5) * action_interaction * z
            + rng.normal(size=people)
        )
    return pd.concat(rows, ignore_index=True)


@pytest.mark.slow
@pytest.mark.parametrize(("action_interaction", "state_interaction"), [(2, 0), (0, 0.8), (0, 0)])
def test_metric_includes_disagreement_caused_by_missed_visits(action_interaction, state_interaction):
    data = simulate_missed_visits(1500, 0, action_interaction, state_interaction)
    policy = cfstat.fit_policy(data, tolerance=None)
    actions_z0, actions_z1 = (
        policy.predict(simulate_missed_visits(5000, 1, action_interaction, state_interaction, world))
        for world in (0, 1)
    )
    truth = (actions_z0 != actions_z1).mean()
    metric = cfstat.cf_metric(policy, data, draws=20)
    assert (truth > 0.05) == bool(action_interaction or state_interaction)
    assert metric.conf_low <= truth <= metric.conf_high < truth + 0.04
