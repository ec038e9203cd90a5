"""The cumulative CF metric, single steps, blank actions and rate gaps, against known truths."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr

import cfstat
from cfstat import tuning
from cfstat.diagnostics.verdicts import find_violation
from cfstat.estimation.context import AnalysisContext
from cfstat.estimation.fairness import simulation
from cfstat.estimation.fairness.on_data import estimate_fairness_on_data, estimate_published_metrics
from cfstat.estimation.fairness.rates import ActionRates
from cfstat.policies.function import FunctionActor

# The drug works only in group 1, and is seldom logged.
RARE_DRUG = cfstat.Environment(
    initial=lambda z, u: u,
    transition=lambda state, action, z, u: 0.7 * state - 0.8 * action * z + 0.7 * u,
    reward=lambda state, action, z, u: -state + u,
    behaviour=lambda state, z: np.full(len(z), 0.05),
    horizon=6,
)


def treat_above_threshold(rows):
    return (rows["state"] > -0.5).astype(int)


def simulate_enrolment(person_count, visit_count, seed):
    """Group alone sets enrolment, at 70% against 30%, and nobody changes afterwards."""
    rng = np.random.default_rng(seed)
    z = rng.choice(["A", "B"], person_count)
    is_enrolled = rng.random(person_count) < np.where(z == "A", 0.7, 0.3)
    state = rng.normal(size=person_count)
    visits = []
    for t in range(visit_count):
        visits.append(pd.DataFrame({"id": range(person_count), "t": t, "z": z, "state": state, "action": is_enrolled}))
        state = 0.5 * state + 0.3 * is_enrolled + rng.normal(size=person_count)
    return pd.concat(visits, ignore_index=True)


def compute_rare_drug_truth():
    noise = np.random.default_rng(0).normal(size=(6, 200_000))
    state = np.array([noise[0], noise[0]])
    shares = []
    for step_noise in np.roll(noise, -1, axis=0):
        action = state > -0.5
        shares.append(np.mean(action[0] != action[1]))
        state = 0.7 * state - 0.8 * action * np.array([[0], [1]]) + 0.7 * step_noise
    return np.mean(shares)


def test_cumulative_metric_in_environment_matches_direct_simulation():
    fairness = cfstat.cf_metric(treat_above_threshold, RARE_DRUG)
    assert fairness.cumulative.estimate == pytest.approx(compute_rare_drug_truth(), abs=0.01)


@pytest.mark.slow
def test_cumulative_metric_catches_protocol_that_logged_actions_understate():
    table = cfstat.simulate(RARE_DRUG, people=3000, seed=0)
    result = cfstat.audit(cfstat.Panel(table, reward=None), policies={"protocol": treat_above_threshold}, draws=20)
    fairness = result.fairness["protocol"]
    assert fairness.estimate < 0.05
    assert fairness.cumulative.conf_low < compute_rare_drug_truth() < fairness.cumulative.conf_high
    assert (result.verdicts["protocol"], result.criteria["protocol"]) == ("unfair", "cumulative")


def test_fixed_enrolment_by_group_is_unfair_at_entry():
    result = cfstat.audit(cfstat.Panel(simulate_enrolment(600, 12, seed=1), reward=None), draws=20)
    fairness = result.fairness["logged"]
    assert fairness.conf_low < 0.4 < fairness.conf_high
    assert fairness.cumulative.conf_low < 0.4 < fairness.cumulative.conf_high
    assert result.verdicts["logged"] == "unfair"
    np.testing.assert_allclose(fairness.by_action.query("action")["estimate"], [0.7, 0.3], atol=0.06)


def test_persistent_enrolment_by_group_is_unfair(tmp_path):
    table = simulate_enrolment(600, 12, seed=1)
    table.loc[len(table) - 1, "action"] ^= True  # with one switch, every visit is a decision
    result = cfstat.audit(cfstat.Panel(table, reward=None), draws=20)
    fairness = result.fairness["logged"]
    assert fairness.conf_high < 0.05
    assert fairness.cumulative.conf_low < 0.4 < fairness.cumulative.conf_high
    assert result.verdicts["logged"] == "unfair"
    np.testing.assert_allclose(fairness.by_action.query("action")["estimate"], [0.7, 0.3], atol=0.06)
    result.to_html(tmp_path / "audit.html")
    assert "counting what follows from earlier decisions" in (tmp_path / "audit.html").read_text()


def test_stochastic_policy_that_ignores_z_has_no_cumulative_disagreement():
    def repeat_previous_action(rows):
        share = 0.2 + 0.6 * rows.groupby("id")["action"].shift().astype(float).fillna(0.5)
        return pd.DataFrame({0: 1 - share, 1: share})

    fairness = cfstat.cf_metric(repeat_previous_action, cfstat.simulate(RARE_DRUG, people=200, seed=0), draws=10)
    assert not fairness.constant
    assert fairness.cumulative.conf_high == 0


@pytest.mark.slow
def test_discrimination_at_one_step_is_not_averaged_away():
    def admit_by_group(rows):
        return np.where(rows["t"] == 0, rows["z"] * (rows["state"] > 0), rows["t"] % 2 > 0.5)

    panel = cfstat.Panel(cfstat.simulate(RARE_DRUG, people=150, horizon=20, seed=0), reward=None)
    result = cfstat.audit(panel, policies={"rule": admit_by_group}, draws=10)
    assert result.fairness["rule"].cumulative.conf_high < 0.05
    assert (result.verdicts["rule"], result.criteria["rule"]) == ("unfair", "step")


def simulate_independent_states(person_count, visit_count):
    rng = np.random.default_rng(0)
    person, t = np.divmod(np.arange(person_count * visit_count), visit_count)
    z = rng.integers(2, size=person_count)[person]
    action = rng.integers(2, size=len(t))
    return pd.DataFrame({"id": person, "t": t, "z": z, "state": rng.normal(size=len(t)), "action": action})


@pytest.mark.slow
def test_discrimination_at_one_step_is_shown_with_few_clusters():
    table = simulate_independent_states(600, 20).assign(site=lambda rows: rows["id"] % 12)

    def admit_by_group(rows):
        return 1 * (rows["state"] > (rows["t"] == 10) * (0.4 - 0.8 * rows["z"]))

    fairness = cfstat.cf_metric(admit_by_group, cfstat.Panel(table, reward=None, cluster="site"), draws=10)
    assert 0.05 < fairness.by_time["simultaneous_low"][10] < ndtr(0.4) - ndtr(-0.4)


@pytest.mark.slow
@pytest.mark.parametrize("origin", [0, pd.Timestamp("2024-01-01")])
def test_discrimination_at_one_calendar_time_is_found_under_rolling_entry(origin):
    table = simulate_independent_states(200, 20)
    unit = pd.Timedelta(days=1) if origin else 1
    table["t"] = origin + (table["t"] + table["id"] % 20) * unit
    review_time = origin + 19 * unit

    def admit_by_group(rows):
        return 1 * (rows["state"] > (rows["t"] == review_time) * (0.4 - 0.8 * rows["z"]))

    fairness = cfstat.cf_metric(admit_by_group, cfstat.Panel(table, reward=None), draws=10)
    assert fairness.by_time["simultaneous_low"].max() < 0.05
    share = fairness.by_period.set_index("start").loc[review_time, "estimate"]
    assert share == pytest.approx(ndtr(0.4) - ndtr(-0.4), abs=0.1)
    assert find_violation(fairness, 0.05, []).description.startswith(f"In the period from {review_time},")


@pytest.mark.slow
def test_missed_visits_do_not_erase_earlier_decisions():
    rng = np.random.default_rng(1)
    table = simulate_independent_states(600, 12)
    table["action"] = pd.Series(rng.random(len(table)) < 0.1).groupby(table["id"]).cumsum() % 2
    table["enrolled"] = table.groupby("id")["action"].shift(fill_value=0)
    table = table[(rng.random(len(table)) > 0.2) | (table["t"] == 0)]

    def decide_enrolment(rows):
        return 1 * ((rows["enrolled"] == 1) | (rows["state"] > 2.2 - 0.4 * rows["z"]))

    fairness = cfstat.cf_metric(
        decide_enrolment, cfstat.Panel(table, reward=None, state=["state", "enrolled"]), draws=10
    )
    visit_counts = table.groupby("id").cumcount().to_numpy() + 1
    rates = 1 - np.mean(ndtr([[2.2], [1.8]]) ** visit_counts, axis=1)
    assert fairness.by_action.query("action == 1")["estimate"].to_numpy() == pytest.approx(rates, abs=0.03)
    assert fairness.cumulative.conf_low > 0.05


def test_rows_with_blank_logged_action_are_evaluated():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"z": rng.integers(2, size=1000), "age": rng.uniform(20, 60, 1000)})
    table["state"] = rng.normal(size=1000)
    table["action"] = np.where(table["age"] > 40, rng.integers(2, size=1000), np.nan)
    panel = cfstat.Panel(table, id=None, t=None, covariates="age", reward=None)
    fairness = cfstat.cf_metric(lambda rows: rows["z"] * (rows["age"] <= 40), panel, draws=10)
    assert fairness.plug_in == pytest.approx((table["age"] <= 40).mean())


def test_closing_rows_are_not_decision_points():
    rows = cfstat.Panel(cfstat.simulate(RARE_DRUG, people=50, seed=0)).rows
    np.testing.assert_array_equal(rows.decision_points, np.flatnonzero(rows.step < 6))


def test_shown_rate_gap_raises_lower_limit_and_is_reported():
    rng = np.random.default_rng(0)
    z = np.repeat([0, 1], 2400)
    called = np.concatenate([np.arange(2400) < 155, np.arange(2400) < 232])
    table = pd.DataFrame({"z": z, "state": rng.normal(size=4800), "action": called})
    result = cfstat.audit(cfstat.Panel(table, id=None, t=None, reward=None))
    gap = result.fairness["logged"].by_action.query("action and lower").iloc[0]
    assert result.fairness["logged"].conf_low > 0.01
    assert gap["ratio_low"] < 155 / 232 < gap["ratio_high"] < 1
    assert "shown to be a real gap" in result.reasons["logged"]


def test_ratio_interval_agrees_with_delta_method_for_precise_rates():
    samples = np.random.default_rng(0).normal([[0.3, 0.7], [0.5, 0.5]], 0.002, size=(5000, 2, 2))
    row = ActionRates(samples, np.array([100, 100])).build_table(RARE_DRUG.schema, 0.95).iloc[0]
    margin = 2.2414 * 0.6 * np.hypot(0.002 / 0.3, 0.002 / 0.5)  # Bonferroni's critical value for two actions
    assert (row["ratio_low"], row["ratio_high"]) == pytest.approx((0.6 - margin, 0.6 + margin), abs=5e-4)


def test_results_do_not_depend_on_batch_size(monkeypatch):
    table = cfstat.simulate(cfstat.clinic_design(), people=150, horizon=5, seed=0)
    table = table[table["t"] <= 1 + table["id"] % 5]
    panel = cfstat.Panel(table, state=["pain", "sleep"])
    policy = cfstat.fit_policy(panel, tolerance=None)
    batched = cfstat.cf_metric(policy, panel, draws=10)
    monkeypatch.setattr(simulation, "MAX_BATCH_ENTRIES", 1)
    single = cfstat.cf_metric(policy, panel, draws=10)
    assert batched.cumulative.estimate > 0
    assert single.numbers() == pytest.approx(batched.numbers())
    assert single.cumulative.numbers() == pytest.approx(batched.cumulative.numbers())


@pytest.mark.slow
def test_sampled_replicates_match_simulating_everyone(monkeypatch):
    panel = cfstat.Panel(cfstat.simulate(cfstat.linear_design(), people=500, seed=3))
    policies = {"fair": cfstat.fit_policy(panel, tolerance=None), "threshold": treat_above_threshold}
    for policy in policies.values():
        sampled = cfstat.cf_metric(policy, panel)
        with monkeypatch.context() as patch:
            patch.setattr(tuning, "REPLICATE_ROWS", (10**6, 10**6))
            complete = cfstat.cf_metric(policy, panel)
        for metric, reference in ((sampled, complete), (sampled.cumulative, complete.cumulative)):
            assert metric.estimate == pytest.approx(reference.estimate, abs=reference.std_error / 3)
            assert metric.std_error == pytest.approx(reference.std_error, rel=0.25)


def treat_after_high_state(rows):
    return (rows.groupby("id")["state"].cummax() > 1.5).astype(int)


def treat_by_last_row(rows):
    return (rows.groupby("id")["state"].transform("last") > 0.5).astype(int)


def treat_one_person_by_history(rows):
    return treat_above_threshold(rows).where(rows["id"] != 7, rows.groupby("id").cumcount() % 2)


def treat_unless_just_treated(rows):
    return treat_above_threshold(rows) * (rows.groupby("id")["action"].shift().fillna(0) == 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        treat_above_threshold,
        treat_after_high_state,
        treat_by_last_row,
        treat_one_person_by_history,
        treat_unless_just_treated,
    ],
)
def test_trial_on_current_rows_changes_no_result(function, monkeypatch):
    table = cfstat.simulate(cfstat.linear_design(), people=80, horizon=3, seed=0)
    fairness = cfstat.cf_metric(function, table, draws=10)
    monkeypatch.setattr(FunctionActor, "_try_shortcut", lambda *arguments, **options: None)
    reference = cfstat.cf_metric(function, table, draws=10)
    assert fairness.estimate > 0.1
    assert (fairness.numbers(), fairness.cumulative.numbers()) == (reference.numbers(), reference.cumulative.numbers())


def test_agent_gets_no_blank_state_in_cumulative_worlds():
    class ThresholdAgent:
        def act(self, xt, **unused):
            assert not np.isnan(xt).any()
            return (xt[:, 0] > 0).astype(int)

    table = cfstat.simulate(cfstat.linear_design(), people=80, horizon=4, seed=0)
    table["state"] = table["state"].mask(table.index % 7 == 3)
    assert cfstat.cf_metric(ThresholdAgent(), table, draws=10).cumulative.estimate > 0.1


@pytest.mark.slow
@pytest.mark.parametrize(("gap", "blockers"), [(0.0, []), (0.2, ["logged behaviour"])])
def test_logged_gap_at_one_step_fails_behaviour_check(gap, blockers):
    table = simulate_independent_states(1200, 30)
    probability = 0.5 + gap * (table["t"] == 12) * (table["z"] - 0.5)
    table["action"] = 1 * (np.random.default_rng(1).random(len(table)) < probability)
    assert cfstat.audit(cfstat.Panel(table, reward=None), draws=10).blockers["logged"] == blockers


def test_published_metric_does_not_depend_on_simulating_the_cumulative_one():
    panel = cfstat.Panel(cfstat.simulate(cfstat.linear_design(), people=80, horizon=3, seed=0))
    context = AnalysisContext(panel, 0)
    arguments = context.get_evaluation_model([]), [context.wrap_policy(treat_above_threshold)], 10, 0.95
    (published,) = estimate_published_metrics(*arguments, max_rows=200)
    (both,) = estimate_fairness_on_data(*arguments, max_rows=200)
    assert published.estimate > 0.1
    assert published.numbers() == pytest.approx(both.numbers())
