"""Covariates and context that carry z into a policy's action rates block a verdict of "fair"."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit, ndtr

import cfstat
from cfstat.diagnostics.proxies import PROXY_CHECK, ProxyDiagnostics
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.evaluation_model import EvaluationModel
from cfstat.estimation.fairness.intervention import simulate_with_covariates
from cfstat.policies.adapters import as_actor

SINGLE_ROLES = {"id": None, "t": None}


def simulate_table(shift, person_count=2000, step_count=1, level_count=2, state_slope=0.0, seed=0):
    """The last level shifts `income` and `weather` by `shift` SDs. `noise` and the state's noise do not depend on z."""
    rng = np.random.default_rng(seed)
    z = rng.integers(level_count, size=person_count)
    offset = shift * (z == level_count - 1)
    baseline = {"id": range(person_count), "z": z, "income": offset + rng.normal(size=person_count)}
    baseline["noise"] = rng.normal(size=person_count)
    steps = []
    for t in range(step_count):
        state = state_slope * baseline["income"] + rng.normal(size=person_count)
        action = rng.integers(2, size=person_count)
        reward = action * (state + baseline["income"] - shift / 2) + rng.normal(size=person_count)
        weather = offset + rng.normal(size=person_count)
        columns = {"t": t, "state": state, "weather": weather, "action": action, "reward": reward}
        steps.append(pd.DataFrame(baseline | columns))
    return pd.concat(steps, ignore_index=True)


def find_proxies(table, policy, **roles):
    panel = cfstat.Panel(table, reward=None, **roles)
    policy = cfstat.fit_behaviour(panel) if policy == "logged" else policy
    model = EvaluationModel(panel.rows, panel.schema, [], 0, rewards=False).model
    audited = {"policy": AuditedPolicy.from_policy(policy, panel, 0)}
    return ProxyDiagnostics(panel.rows, panel.schema, model, audited, 0.05, 0).findings["policy"]


def create_threshold_rule(column, threshold=0.0):
    return lambda rows: 1 * (rows[column] > threshold)


@pytest.mark.slow
@pytest.mark.parametrize(("step_count", "level_count"), [(1, 2), (4, 2), (1, 4)])
@pytest.mark.parametrize("column", ["income", "weather"])
def test_gap_matches_truth_and_names_only_column_read(column, step_count, level_count):
    table = simulate_table(0.5, 3000, step_count, level_count)
    finding = find_proxies(table, create_threshold_rule(column), covariates=["income", "noise"], context="weather")
    assert finding.columns == (column,)
    assert finding.gap.size == pytest.approx(ndtr(0.5) - 0.5, abs=3 * finding.gap.std_error)
    assert finding.gap.std_error < 0.03


@pytest.mark.parametrize("column", ["noise", "state"])
def test_proxy_that_policy_does_not_read_passes(column):
    table = simulate_table(2.0, step_count=3)
    assert not find_proxies(table, create_threshold_rule(column), covariates=["income", "noise"]).columns


def test_proxy_acting_through_state_fails_unless_state_is_resolving():
    table = simulate_table(1.0, step_count=3, state_slope=1.0)
    rule = create_threshold_rule("state")
    finding = find_proxies(table, rule, covariates="income")
    assert finding.columns == ("income",)
    assert finding.gap.size == pytest.approx(ndtr(2**-0.5) - 0.5, abs=0.04)
    assert not find_proxies(table, rule, covariates="income", resolving="state").columns


def test_rare_action_fails_by_four_fifths_rule():
    finding = find_proxies(simulate_table(0.6, 12_000), create_threshold_rule("income", 2.6), covariates="income")
    assert finding.gap.size + 2 * finding.gap.std_error < 0.05
    assert finding.columns == ("income",)


def test_logged_enrolment_by_proxy_fails_although_it_is_one_step_of_thirty():
    table = simulate_table(0.6, 800, 30)
    table["action"] = 1 * (table["income"] + table["noise"] > 0)
    finding = find_proxies(table, "logged", covariates="income")
    assert finding.columns == ("income",)


def test_sampling_weights_define_gap():
    table = simulate_table(0.0, 4000)
    table["weight"] = np.where((table["z"] == 1) & (table["income"] > 0), 3.0, 1.0)
    finding = find_proxies(table, create_threshold_rule("income"), covariates="income", weights="weight")
    assert finding.gap.size == pytest.approx(0.25, abs=0.05)


def test_standard_error_counts_clusters():
    table = simulate_table(0.0)
    table["site"] = table["id"] % 40
    table["z"] = table["site"] % 2
    table["income"] = np.random.default_rng(1).normal(size=40)[table["site"]]
    finding = find_proxies(table, create_threshold_rule("income"), covariates="income", cluster="site")
    assert finding.gap.std_error == pytest.approx(np.sqrt(2 * 0.25 / 20), rel=0.2)
    assert not finding.columns


def test_new_covariate_shifts_state_by_true_slope_and_keeps_blanks():
    table = simulate_table(0.0, step_count=3, state_slope=2.0)
    table["state"] = table["state"].mask((table["t"] == 1) & (table["id"] % 7 == 0))
    panel = cfstat.Panel(table[(table["t"] < 2) | (table["id"] % 5 > 0)], covariates="income")
    rows = panel.rows
    model = EvaluationModel(rows, panel.schema, [], 0, rewards=False).model

    def encode_state(history):
        probability = expit(history["state"]).fillna(0.0)
        return np.column_stack([1 - probability, probability])

    actor = as_actor(encode_state, panel.schema, 0)
    covariates = rows.observations.covariates + 1
    state = logit(simulate_with_covariates(model, rows, covariates, actor, np.random.default_rng(0))[1])
    logged_state = rows.observations.state[:, 0]
    assert np.array_equal(np.isinf(state), np.isnan(logged_state))
    assert np.nanmean(np.abs(state - logged_state - 2)) < 0.1


def test_small_gap_in_hazard_of_absorbing_action_accumulates():
    table = simulate_table(0.0, person_count=1000, step_count=12)
    table["district"] = 1 * (table["id"] % 10 < 1 + 8 * table["z"])
    table["action"] = (table["weather"] > 1).astype(int).groupby(table["id"]).cummax()

    def decide_enrolment(history):
        was_enrolled = history.groupby("id")["action"].shift().fillna(0) == 1
        return 1 * (was_enrolled | (history["state"] > 2.2 - 0.4 * history["district"]))

    finding = find_proxies(table, decide_enrolment, covariates="district")
    rates = 1 - np.mean(ndtr([[2.2], [1.8]]) ** np.arange(1, 13), axis=1)
    assert finding.columns == ("district",)
    assert finding.gap.size == pytest.approx(0.8 * (rates[1] - rates[0]), abs=0.03)


def test_audit_blocks_only_policy_that_reads_proxy_until_it_is_resolving(tmp_path):
    table = simulate_table(1.0)
    policies = {"by income": create_threshold_rule("income"), "by noise": create_threshold_rule("noise")}
    roles = SINGLE_ROLES | {"reward": None, "covariates": ["income", "noise"]}
    audit = cfstat.audit(cfstat.Panel(table, **roles), policies=policies, draws=10)
    assert (audit.verdicts["by income"], audit.verdicts["by noise"]) == ("inconclusive", "fair")
    assert audit.blockers["by income"] == [PROXY_CHECK]
    assert all(text in audit.reasons["by income"] for text in ("from 'income',", "make it a state", "resolving="))
    accepted = cfstat.audit(cfstat.Panel(table, **roles, resolving="income"), policies=policies, draws=10)
    assert accepted.verdicts["by income"] == "fair"
    accepted.to_html(tmp_path / "audit.html")
    assert "income" in (tmp_path / "audit.html").read_text().partition('id="accepted"')[2][:100]


@pytest.mark.slow
@pytest.mark.parametrize("role", ["covariates", "context"])
def test_bounded_policy_drops_proxy_unless_it_is_resolving(role, tmp_path):
    table = simulate_table(1.0, 3000)
    roles = SINGLE_ROLES | {role: "income"}
    panel = cfstat.Panel(table, **roles)
    policy = cfstat.fit_policy(panel)
    assert policy.ignored == ["income"]
    assert (policy.predict(table.drop(columns="income")) == (table["state"] > 0)).mean() > 0.8
    assert cfstat.audit(panel, policies=[policy], draws=20).blockers["fair"] == []
    accepted = cfstat.fit_policy(cfstat.Panel(table, **roles, resolving="income"))
    assert accepted.predict(table).astype(float).groupby(table["z"]).mean().diff().iloc[-1] > 0.15
    for original in (policy, accepted):
        cfstat.save(original, path := tmp_path / f"{len(original.ignored)}.cfstat")
        assert cfstat.load(path).schema == original.schema
        assert cfstat.load(path).predict(table).equals(original.predict(table))


def test_rows_with_blank_logged_action_are_tested():
    table = simulate_table(1.0, 1000, step_count=3)
    table["action"] = table["action"].mask(table["t"] == 1)
    finding = find_proxies(table, lambda rows: 1 * ((rows["income"] > 0) & (rows["t"] == 1)), covariates="income")
    assert finding.columns == ("income",)
