"""Tests of off-policy value estimates against known returns."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import cfstat
from cfstat.estimation.value.subsampling import draw_stratified_subsample
from cfstat.policies.rules import FixedRule
from tests.tables import compute_observed_return, get_check, simulate_randomised_table

STATES = ["state", "a", "b", "c", "d"]


def audit_random_policy(data, **options):
    return cfstat.audit(data, policies={"random": cfstat.fit_policy(data, method="random")}, draws=10, **options)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "rollout", "fqe"])
@pytest.mark.parametrize("ending", ["all at once", "some early"])
def test_terminal_hazard_depends_on_time_since_entry(method, ending):
    table = simulate_randomised_table(800, 8)
    ends_early = np.random.default_rng(1).random(800) < 0.3
    lengths = (np.full(800, 5) if ending == "all at once" else np.where(ends_early, 1, 99))[table["id"]]
    table = table.assign(done=table["t"] == lengths - 1)[table["t"] < lengths]
    audit = audit_random_policy(cfstat.Panel(table, terminal="done"), method=method)
    assert audit.values["random"].estimate == pytest.approx(
        compute_observed_return(table), abs=0.12
    )  # it is the logged policy
    assert method == "auto" or get_check(audit, "logged value")["status"] == "pass"
    assert audit.values["random"].doubts == ()


def test_value_is_in_doubt_if_logged_value_check_fails():
    table = simulate_randomised_table(600)
    table["action"] = (table["state"] + np.random.default_rng(1).normal(size=len(table)) > 0.7).astype(int)
    table["reward"] = 1 + 2 * (table["state"] - 0.7) * table["action"]
    assert get_check(audit_random_policy(table, method="rollout"), "logged value")["status"] == "pass"
    audit = audit_random_policy(
        table, method="rollout", behaviour="~ z"
    )  # This behaviour model omits the state, on which treatment and its benefit both depend.
    assert get_check(audit, "logged value")["status"] == "fail"
    assert "logged value" in audit.values["random"].doubts
    assert "IN DOUBT" in audit.summary()


@pytest.mark.slow
def test_group_values_are_accurate_under_measurement_error():
    """Without history features in each cell of z and action, the estimated gap between groups is 0.27, not 0.79."""
    design = cfstat.measurement_error_design()
    table = cfstat.simulate(design, 12_000, seed=1)
    never_treat = replace(cfstat.fit_policy(table, method="random"), rule=FixedRule(np.array([1.0, 0.0])))
    value = cfstat.policy_value(never_treat, table, draws=10)
    truth = cfstat.policy_value(never_treat, design, people=100_000)
    assert np.ptp(value.by_group["estimate"]) == pytest.approx(np.ptp(truth.by_group["estimate"]), abs=0.25)


def test_outlying_time_does_not_set_horizon():
    table = simulate_randomised_table(300)
    audit = audit_random_policy(table.assign(t=table["t"].mask(table.index == 4, 44)))
    assert audit.horizon == 5
    assert "horizon of 5 " in audit.summary()
    assert audit.values["random"].estimate == pytest.approx(compute_observed_return(table), abs=0.15)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::cfstat.CfstatWarning")
@pytest.mark.parametrize("method", ["auto", "rollout", "fqe"])
def test_value_excludes_times_without_observations(method):
    table = simulate_randomised_table(300, 10)
    table["t"] += 2 * (table["t"] >= 5)  # a weekend
    assert audit_random_policy(table, method=method).values["random"].estimate == pytest.approx(
        compute_observed_return(table), abs=0.25
    )


def simulate_noise_table(people, seed):
    """Simulate a table with pure-noise rewards, in which every policy has value 0."""
    table = simulate_randomised_table(people, seed=seed, actions=6)
    rng = np.random.default_rng(seed + 100)
    return table.assign(**{name: rng.normal(size=len(table)) for name in ["reward", *STATES]})


def estimate_optimism(policy, table):
    """Return the mean over 3 seeds, since one assignment of folds has an error of about half the optimism."""
    panel = cfstat.Panel(table, state=STATES)
    return np.mean([cfstat.policy_value(policy, panel, seed=seed).optimism for seed in range(3)])


@pytest.fixture(scope="module")
def overfitted_case():
    table = simulate_noise_table(101, 0)
    training_table = table[table["id"] < 100]
    policy = cfstat.fit_policy(cfstat.Panel(training_table, state=STATES), method="unaware", history="none")
    return table, training_table, policy, estimate_optimism(policy, training_table)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["rounded", "one more person", "other ids", "a subset"])
def test_optimism_applies_to_modified_training_tables(overfitted_case, change):
    table, training_table, policy, training_optimism = overfitted_case
    variants = {
        "rounded": training_table.round(8),
        "one more person": table,
        "other ids": training_table.assign(id=[f"p{999 - person_id}" for person_id in training_table["id"]]),
        "a subset": training_table[training_table["id"] < 80],
    }
    optimism = estimate_optimism(policy, variants[change])
    assert training_optimism > 0.1
    assert 0.5 * training_optimism < optimism < 2 * training_optimism


@pytest.mark.slow
def test_optimism_correction_removes_bias_on_noise_rewards():
    values = []
    for seed in range(48):
        rng = np.random.default_rng(seed)
        columns = {"id": np.arange(60).repeat(4), "t": np.tile(range(4), 60), "z": np.arange(60).repeat(4) % 2}
        table = pd.DataFrame(columns | {"state": rng.normal(size=240), "action": rng.integers(6, size=240)})
        table["reward"] = rng.normal(size=240)  # so every policy is worth 0
        values.append(cfstat.policy_value(cfstat.fit_policy(table, method="full"), table, draws=10))
    corrected, optimism = np.mean([[value.estimate, value.optimism] for value in values], axis=0)
    std_error = np.std([value.estimate for value in values], ddof=1) / np.sqrt(len(values))
    assert abs(corrected) < 3 * std_error < corrected + optimism


@pytest.mark.slow
def test_subsampled_optimism_matches_full_sample(monkeypatch):
    def compute_corrections():
        return np.array([cfstat.policy_value(policy, table, draws=10).optimism for policy, table in fits])

    tables = [
        simulate_noise_table(600, seed).query("t <= 2").assign(state=lambda d: d[STATES[0]]) for seed in range(10)
    ]
    fits = [(cfstat.fit_policy(table, method="full", history="none"), table) for table in tables]
    full_sample = compute_corrections()
    monkeypatch.setattr("cfstat.tuning.VALUE_SUBSAMPLE_ROWS", len(tables[0]) / 6)
    monkeypatch.setattr("cfstat.tuning.VALUE_SUBSAMPLE_PEOPLE", 1)
    monkeypatch.setattr("cfstat.tuning.MIN_SUPPORT_ROWS", 10)
    subsampled = compute_corrections()
    assert ((subsampled != full_sample) | (full_sample == 0)).all()  # a constant policy has no optimism
    assert 0.6 < subsampled.mean() / full_sample.mean() < 1.6  # unscaled, it would be 2.4


def test_subsampling_is_skipped_for_clusters_and_rare_levels(monkeypatch):
    monkeypatch.setattr("cfstat.tuning.VALUE_SUBSAMPLE_ROWS", 1000)
    table = cfstat.simulate(cfstat.linear_design(), 2000, seed=0)

    def draw_subsample(cluster=None, **columns):
        return draw_stratified_subsample(cfstat.Panel(table.assign(**columns), cluster=cluster).rows, 0)

    is_early = table["id"] < 50
    assert 600 <= draw_subsample().sum() < 700
    assert draw_subsample("site", site=table["id"] % 40) is None
    assert draw_subsample(z=table["z"].mask(is_early, 2)) is None
    assert draw_subsample(action=table["action"].mask(is_early & (table["t"] == 0), 2)) is None


@pytest.mark.slow
@pytest.mark.parametrize(("cap", "horizon", "best"), [(4, 10, 0), (100, 10, 0), (100, 5, 1)])
def test_constant_that_leaves_logged_support_is_excluded(cap, horizon, best):
    """A dose increase always raises the reward, but the logged policy stops at `cap`, which few patients reach.

    Without a cap, 10 steps up still lead beyond every logged dose, and 5 do not.
    """
    design = cfstat.Environment(
        lambda z, u: 0.3 * u,
        lambda s, a, z, u: s + a - 0.15 + 0.1 * u,
        lambda s, a, z, u: 0.5 * s + u,
        behaviour=lambda s, z: 0.2 * expit(3 * (cap - 1 - s)),
        horizon=10,
    )
    table = cfstat.simulate(design, 1000, seed=0)
    audit = cfstat.audit(
        table, policies={"up": lambda history: np.ones(len(history), dtype=int)}, draws=10, horizon=horizon
    )
    assert audit.comparisons["against"].iloc[-1] == f"always {best}"
    assert (audit.checks.set_index("check").loc["value support", "status"] == "fail") == (best == 0)


def test_new_people_with_training_ids_have_zero_optimism(overfitted_case):
    assert estimate_optimism(overfitted_case[2], simulate_noise_table(100, 1)) == 0


def predict_zero(ridge, target, inverse_grams):
    return np.zeros((len(inverse_grams), 2, inverse_grams.shape[1] // 2))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "dr"])
@pytest.mark.parametrize("missingness", ["dropout", "missed visits", "rewards", "actions"])
def test_doubly_robust_value_is_unbiased_with_wrong_q_and_missing_data(missingness, method, monkeypatch):
    table = simulate_randomised_table(12_000, 3)
    rng = np.random.default_rng(1)
    table["reward"] += table["state"]
    is_missing = pd.Series(rng.random(len(table)) > expit(0.8 + table["state"]))
    if missingness in ("rewards", "actions"):
        table.loc[is_missing, ["reward", "action"][: 1 + (missingness == "actions")]] = np.nan
    else:
        missed = is_missing.groupby(table["id"]).shift(fill_value=False)
        table = table[~(missed.groupby(table["id"]).cummax() if missingness == "dropout" else missed)]
    panel = cfstat.Panel(table)
    truth = 1.5 * 2.71
    # This Q function predicts 0 everywhere.
    monkeypatch.setattr("cfstat.estimation.value.regression.CrossFittedRidge.fit_coefficients", predict_zero)
    value = cfstat.policy_value(lambda history: 0, panel, method=method)
    assert value.estimate == pytest.approx(truth, abs=0.1)


@pytest.mark.parametrize("method", ["auto", "dr", "fqe"])
def test_dropout_does_not_inflate_terminal_hazard(method):
    table = simulate_randomised_table(6000, 3)
    rng = np.random.default_rng(1)
    table = table.assign(reward=1.0 + 0.1 * rng.normal(size=len(table)), done=rng.random(len(table)) < 0.3)
    is_last_row = table["done"] | (rng.random(len(table)) < 0.4)
    panel = cfstat.Panel(
        table[is_last_row.groupby(table["id"]).cumsum() <= is_last_row].assign(p=0.5), terminal="done", propensity="p"
    )
    value = cfstat.policy_value(lambda history: 0, panel, method=method)
    assert value.estimate == pytest.approx(1 + 0.63 + 0.63**2, abs=0.06)
