"""Tests of the hidden-bias analysis against least squares and against simulated confounders."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit

import cfstat
from cfstat.diagnostics.hidden_bias import COLUMNS, bias_at, build_hidden_bias_table
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.value.fitted_q import FittedQEstimator
from cfstat.estimation.value.observed_history import ObservedHistory
from cfstat.estimation.value.occupancy import estimate_occupancy
from cfstat.estimation.value.remaining_return import compute_remaining_return
from cfstat.policies.adapters import ConstantActor
from tests.tables import simulate_randomised_table, treat_everyone, treat_positive_state

GAINS = ["gain over logged", "gain over best constant"]


def analyse_bias(panel, policy=treat_everyone, horizon=1, estimate=0.5, conf_low=0.2):
    """Return the hidden-bias table, indexed by source of bias and comparison, with action 0 as the best constant."""
    comparisons = pd.DataFrame({"comparison": GAINS, "policy": "p", "estimate": estimate, "conf_low": conf_low})
    audited = {"p": AuditedPolicy.from_policy(policy, panel, 0)}
    logged = cfstat.fit_behaviour(panel)
    table = build_hidden_bias_table(panel, audited, logged, comparisons, 0, 0.9, horizon, 0)
    return table.set_index(["threat", "comparison"], drop=False)


def compute_partial_r2(formula, term, table):
    fit = smf.ols(f"{formula} + {term}", table).fit()
    return fit.tvalues[term] ** 2 / (fit.tvalues[term] ** 2 + fit.df_resid)


def simulate_confounding(people, steps, is_persistent=False, seed=0):
    """Simulate a table in which the action has no effect, so any gain is bias. The final row has only states."""
    rng = np.random.default_rng(seed)
    table = simulate_randomised_table(people, steps + 1, seed)
    state, other, u, noise = rng.normal(size=(4, len(table)))
    u = u[table["id"]] if is_persistent else u
    action = 1.0 * (rng.random(len(table)) < expit(0.6 * state + u))
    table = table.assign(state=state, other=other, u=u, action=action, reward=state + u + noise)
    table.loc[table["t"] == steps, ["action", "reward"]] = np.nan
    return table


@pytest.fixture(scope="module")
def single_decision():
    table = simulate_confounding(4000, 1)
    return table.dropna(), analyse_bias(cfstat.Panel(table, state=["other", "state"]))


def test_single_decision_bias_equals_omitted_variable_bias(single_decision):
    table, bias_table = single_decision
    short_coefficient, long_coefficient = (
        smf.ols(f"reward ~ action + state{extra_term}", table).fit().params["action"] for extra_term in ("", " + u")
    )
    r2 = compute_partial_r2("reward ~ action + state", "u", table), compute_partial_r2("action ~ state", "u", table)
    implied = bias_at(bias_table, *r2).loc["confounding", GAINS[1]]
    assert implied["bias"] == pytest.approx(short_coefficient - long_coefficient, rel=0.03)
    assert implied["bias_one_way"] == pytest.approx(short_coefficient - long_coefficient, rel=0.03)


def test_benchmark_is_strongest_state(single_decision):
    table = single_decision[0]
    row = single_decision[1].loc["confounding", GAINS[1]]
    assert row["benchmark"] == "state"
    assert row["benchmark_r2_outcome"] == pytest.approx(compute_partial_r2("reward ~ action", "state", table), abs=0.01)
    assert row["benchmark_r2_selection"] == pytest.approx(compute_partial_r2("action ~ 1", "state", table), abs=0.01)
    assert "as strong as 'state'" in row["sentence"]


@pytest.mark.parametrize("slope", [0.4, 1.2])
@pytest.mark.parametrize("threat", ["confounding", "blank rewards", "dropout"])
def test_benchmark_bias_equals_bias_of_equally_strong_cause(threat, slope):
    """`state` and `cause` are independent with equal coefficients, so the bound is attained."""
    table = simulate_randomised_table(5000, 2)
    rng = np.random.default_rng(1)
    state, cause, noise = rng.normal(size=(3, 5000))[:, table["id"]]
    selected = rng.random(5000)[table["id"]] < expit(slope * (state + cause))
    table = table.assign(state=state, reward=state + cause + 0.7 * noise)
    is_first = table["t"] == 0
    persons = table.assign(selected=1.0 * selected, cause=cause)[is_first]
    if threat == "confounding":
        table = table.assign(action=1.0 * selected)[is_first]
    elif threat == "blank rewards":
        table = table.assign(reward=table["reward"].where(selected))[is_first]
    else:
        table = table.assign(reward=table["reward"].mask(is_first, 0.0))[is_first | selected]
    row = analyse_bias(cfstat.Panel(table), horizon=table["t"].max() + 1).loc[threat, GAINS[1]]
    r2_selection = compute_partial_r2("selected ~ state", "cause", persons)
    r2_outcome = compute_partial_r2("reward ~ state + selected", "cause", persons)
    expected_factor = np.sqrt(r2_outcome * r2_selection / (1 - r2_selection))
    assert row["benchmark_bias"] / row["unit_bias"] == pytest.approx(expected_factor, rel=0.12)


def test_benchmark_bias_is_infinite_if_state_explains_half_of_action():
    table = simulate_confounding(1000, 1)
    table["action"] = (1.0 * (table["state"] + 0.2 * table["u"] > 0)).where(table["action"].notna())
    row = analyse_bias(cfstat.Panel(table, state="state")).loc["confounding", GAINS[1]]
    assert (row["benchmark_bias"], row["benchmark_strength"]) == (np.inf, 1)
    assert "could erase the gain" in row["sentence"]


def test_reported_strengths_reduce_gain_and_lower_limit_to_zero(single_decision):
    bias_table = single_decision[1]
    key = ("confounding", GAINS[0])
    row = bias_table.loc[key]
    assert bias_at(bias_table, row["strength"]).loc[key, "adjusted"] == pytest.approx(0, abs=1e-9)
    assert bias_at(bias_table, row["strength_interval"]).loc[key, "adjusted_low"] == pytest.approx(0, abs=1e-9)
    assert bias_at(bias_table, row["benchmark_strength"]).loc[key, "bias"] == pytest.approx(row["benchmark_bias"])
    with pytest.raises(cfstat.DataError, match="r2_selection"):
        bias_at(bias_table, 0.1, 1)


def test_one_way_bias_cancels_for_threshold_policy():
    row = analyse_bias(cfstat.Panel(simulate_confounding(2000, 1), state="state"), treat_positive_state).loc[
        "confounding", GAINS[0]
    ]
    assert row["unit_bias_one_way"] < 0.1 * row["unit_bias"]


@pytest.mark.parametrize("is_persistent", [False, True])
def test_multi_step_bias_matches_confounded_effect(is_persistent):
    table = simulate_confounding(2500, 3, is_persistent)
    panel = cfstat.Panel(table, state="state")
    wide_table = table.dropna().pivot(index="id", columns="t")
    effect = cfstat.value_difference(treat_everyone, lambda history: 0, panel, method="fqe", horizon=3).estimate
    factors = []
    residual_sds = []
    for t in range(3):
        step = wide_table.xs(t, axis=1, level="t").assign(
            rest=wide_table["reward"].iloc[:, t:] @ 0.9 ** np.arange(t, 3)
        )
        step["before"] = wide_table["action"].iloc[:, :t].sum(axis=1) if t else step["other"]
        selection_r2 = compute_partial_r2("action ~ state + before", "u", step)
        factors.append(
            np.sqrt(compute_partial_r2("rest ~ action + state + before", "u", step) * selection_r2 / (1 - selection_r2))
        )
        residual_sds.append(smf.ols("rest ~ action + state + before", step).fit().resid.std())
    unit_bias = analyse_bias(panel, horizon=3).loc[("confounding", GAINS[1]), "unit_bias"]
    assert unit_bias * np.average(factors, weights=residual_sds) == pytest.approx(effect, rel=0.15)


@pytest.mark.parametrize("threat", ["blank rewards", "dropout"])
def test_shift_equals_required_gap_in_unobserved_outcomes(threat):
    """Outcomes are missing for 30% of the treated and for nobody else, and the reward has SD 2."""
    table = simulate_randomised_table(4000, 2)
    rng = np.random.default_rng(1)
    table["reward"] = 2 * rng.normal(size=len(table))
    is_missing = (table["action"] == 1) & (rng.random(len(table)) < 0.3)
    if threat == "dropout":
        table = table[~(is_missing.shift(fill_value=False) & (table["t"] == 1))]
        missing_mass = 0.3 * 0.9
    else:
        table["reward"] = table["reward"].mask(is_missing)
        missing_mass = 0.3 * 1.9
    bias_table = analyse_bias(cfstat.Panel(table), horizon=2)
    assert bias_table.loc[(threat, GAINS[1]), "shift"] == pytest.approx(0.5 / (2 * missing_mass), rel=0.1)
    assert set(bias_table.loc[bias_table["status"] == "gain", "threat"]) == {"confounding", threat}


def test_occupancy_reflects_policy_and_terminal_events():
    table = simulate_randomised_table(6000, 4)
    table["done"] = (table["action"] == 1) & (np.random.default_rng(1).random(len(table)) < 0.2)
    panel = cfstat.Panel(table[table.groupby("id")["done"].cumsum() <= table["done"]], terminal="done")
    rows = panel.rows
    probabilities = ConstantActor(panel.schema, 1).compute_probabilities(panel.rows)
    current_features = ObservedHistory(rows, panel.schema).current
    occupancies = estimate_occupancy(
        rows, current_features, probabilities, 0 * probabilities + 0.5, np.ones(len(rows)), np.eye(4)
    )
    assert occupancies.sum(axis=1) == pytest.approx(0.8 ** np.arange(4), abs=0.03)
    assert occupancies @ rows.observations.state[:, 0] / occupancies.sum(axis=1) == pytest.approx(
        [0.5, 0.3, 0.2, 0.15], abs=0.07
    )


def test_persistent_noise_increases_sd_of_remaining_return():
    table = simulate_randomised_table(3000, 3)
    rng = np.random.default_rng(1)
    panel = cfstat.Panel(table.assign(reward=rng.normal(size=3000)[table["id"]]))
    steps = FittedQEstimator(panel.rows, panel.schema, 0.9, 3).predict_steps(
        ConstantActor(panel.schema, 1).compute_probabilities(panel.rows)
    )
    assert compute_remaining_return(panel.rows, steps, 0.9, 3).total.residual_sd == pytest.approx(
        [2.71, 1.9, 1], rel=0.05
    )


def test_known_propensities_rule_out_confounding():
    row = analyse_bias(cfstat.Panel(simulate_randomised_table(200).assign(p=0.5), propensity="p"), horizon=5).loc[
        "confounding", GAINS[0]
    ]
    assert (row["status"], row["unit_bias"]) == ("ruled out", 0)
    assert "ruled out" in row["sentence"]


@pytest.mark.parametrize(("estimate", "status"), [(-0.1, "no gain"), (0.1, "unsure gain")])
def test_nonsignificant_gain_has_zero_interval_strength(estimate, status):
    row = analyse_bias(cfstat.Panel(simulate_randomised_table(200)), horizon=5, estimate=estimate, conf_low=-0.2).loc[
        "confounding", GAINS[0]
    ]
    assert (row["status"], row["strength_interval"], row["strength"] > 0) == (status, 0, estimate > 0)


def test_gain_over_identical_policy_is_zero():
    bias_table = analyse_bias(
        cfstat.Panel(simulate_randomised_table(200)), lambda history: 0 * history["z"], horizon=5, estimate=1e-4
    )
    assert list(bias_table.loc[bias_table["threat"] == "confounding", "status"]) == ["gain", "no gain"]


def test_weights_equal_replicated_people():
    table = simulate_randomised_table(1000, 3)
    table["reward"] += 3 * table["z"] * np.random.default_rng(1).normal(size=len(table))
    level_1_rows = table[table["z"] == 1]
    repeated = pd.concat([table, *(level_1_rows.assign(id=level_1_rows["id"] + 1000 * k) for k in (1, 2, 3))])
    panels = cfstat.Panel(table.assign(w=1 + 3 * table["z"]), weights="w"), cfstat.Panel(repeated)
    weighted, replicated = (analyse_bias(panel, horizon=3)["unit_bias"].to_numpy() for panel in panels)
    assert weighted == pytest.approx(replicated, rel=0.05)


@pytest.mark.filterwarnings("ignore::cfstat.CfstatWarning")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("people", "horizon"), [(24, 6), (300, 1), (300, 6), (300, 12)])
def test_irregular_table_gives_finite_results(people, horizon):
    table = simulate_randomised_table(people, 6, actions=3)
    rng = np.random.default_rng(2)
    table = table.assign(
        t=table["t"] + table["id"] % 3,
        kind=rng.choice(["a", "b", "c"], len(table)),
        flag=rng.integers(2, size=len(table)),
        site=table["id"] % 12,
        w=1 + table["id"] % 4,
        age=table["id"] % 5,
        done=rng.random(len(table)) < 0.05,
    )
    for name in ("state", "reward", "action"):
        table[name] = table[name].mask((rng.random(len(table)) < 0.1) & ~table["done"])
    table = table[(table.groupby("id")["done"].cumsum() <= table["done"]) & (rng.random(len(table)) < 0.9)]
    roles = {"terminal": "done", "cluster": "site", "weights": "w", "covariates": "age"}
    panel = cfstat.Panel(table, state=["state", "kind", "flag"], **roles)
    bias_table = analyse_bias(panel, cfstat.fit_policy(panel, method="unaware"), horizon)
    assert list(bias_table) == COLUMNS
    numbers = (
        bias_table[bias_table["status"] == "gain"]
        .select_dtypes("number")
        .drop(columns=["against", "benchmark"], errors="ignore")
    )
    assert np.isfinite(numbers).all(axis=None)
    assert ("dropout and blank rewards" in set(bias_table["threat"])) == (horizon > 1)
