"""Clusters and sampling weights, in fits, metrics and values."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from pandas.testing import assert_frame_equal

import cfstat
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.evaluation_model import EvaluationModel
from cfstat.estimation.fairness.on_data import estimate_fairness_on_data
from cfstat.transitions.fit import assign_folds
from cfstat.transitions.specification import SelectionConfig
from tests.tables import add_next_state, simulate_randomised_table, treat_everyone, treat_positive_state

FORMULA = "~ state + action + z"


@pytest.fixture(scope="module")
def site_table():
    """Thirty sites that differ in the level of the state and of the reward."""
    table = simulate_randomised_table(600)
    site = table["id"] // 20
    effects = np.random.default_rng(1).normal(size=(2, 30))
    return table.assign(site=site, state=table["state"] + effects[0, site], reward=table["reward"] + effects[1, site])


def test_folds_splits_and_bootstrap_preserve_clusters(site_table):
    panel = cfstat.Panel(site_table, cluster="site")
    rng = np.random.default_rng(0)
    sampling_design = panel.rows.sampling_design
    site = site_table.groupby("id")["site"].first()[panel.rows.ids].to_numpy()
    folds = assign_folds(panel.rows, panel.schema, 5, 0)
    assert np.bincount(folds).tolist() == [120] * 5
    for assignment in (
        folds,
        sampling_design.draw_validation_set(0.2, rng),
        sampling_design.draw_test_set(0.2, rng),
        sampling_design.draw_bootstrap_weights(rng),
    ):
        assert len(set(assignment)) > 1
        assert (pd.Series(assignment).groupby(site).nunique() == 1).all()


@pytest.mark.parametrize("cluster", [None, "site"])
def test_standard_errors_match_statsmodels_cluster_robust(site_table, cluster):
    tidy = cfstat.fit_transitions(FORMULA, cfstat.Panel(site_table, cluster=cluster), noise="additive").tidy()
    for response, left_side, rows in (("state", "after", add_next_state(site_table)), ("reward", "reward", site_table)):
        options = {"cov_type": "cluster", "cov_kwds": {"groups": rows[cluster or "id"]}, "use_t": True}
        expected = smf.ols(left_side + FORMULA, rows).fit(**options)
        actual = tidy[tidy["response"] == response].set_index("term").loc["state"]
        expected_values = expected.params["state"], expected.bse["state"], *expected.conf_int().loc["state"]
        assert actual[["estimate", "std_error", "conf_low", "conf_high"]].tolist() == pytest.approx(expected_values)


def test_clustering_widens_value_interval(site_table):
    unclustered, clustered = (
        cfstat.policy_value(cfstat.fit_behaviour(panel, formula="~ 1"), panel)
        for panel in (cfstat.Panel(site_table), cfstat.Panel(site_table, cluster="site"))
    )
    by_site = (site_table["reward"] * 0.9 ** site_table["t"]).groupby(site_table["site"]).sum() / 20
    assert clustered.std_error == pytest.approx(by_site.sem(), rel=0.3)
    assert clustered.std_error > 2.5 * unclustered.std_error


@pytest.mark.slow
def test_clustering_widens_cf_metric_interval(site_table):
    z = site_table["site"] % 2  # so that the sites' errors do not cancel between the groups
    shifted = site_table.assign(z=z, state=site_table["state"] + z)
    unclustered, clustered = (
        cfstat.cf_metric(treat_positive_state, cfstat.Panel(shifted, cluster=cluster), draws=30)
        for cluster in (None, "site")
    )
    assert clustered.std_error > 1.5 * unclustered.std_error


@pytest.fixture(scope="module")
def weighted_table():
    table = simulate_randomised_table(200)
    return table.assign(w=1 + table["id"] % 3 + 2 * (table.groupby("id")["state"].transform("last") > 1))


def replicate_people(table):
    copies = table.loc[table.index.repeat(table["w"])]
    return copies.assign(id=10 * copies["id"] + copies.groupby(level=0).cumcount()).reset_index(drop=True)


@pytest.mark.parametrize("state", ["continuous", "binary"])
def test_integer_weights_give_fit_of_replicated_people(weighted_table, state):
    table = (
        weighted_table
        if state == "continuous"
        else weighted_table.assign(state=(weighted_table["state"] > 0.5).astype(int))
    )
    noise, tolerance = ("additive", 1e-8) if state == "continuous" else ("auto", 0.01)  # a probit has a slight prior
    weighted_fit, replicated_fit, unweighted_fit = (
        cfstat.fit_transitions(FORMULA, data, noise=noise)
        for data in (cfstat.Panel(table, weights="w"), replicate_people(table), table)
    )
    np.testing.assert_allclose(
        weighted_fit.tidy()["estimate"][:4], replicated_fit.tidy()["estimate"][:4], atol=tolerance
    )
    assert not np.allclose(unweighted_fit.tidy()["estimate"][:4], replicated_fit.tidy()["estimate"][:4], atol=0.02)
    if state == "continuous":
        assert_frame_equal(weighted_fit.counterfactuals(table), replicated_fit.counterfactuals(table), atol=tolerance)
        assert_frame_equal(weighted_fit.transform(table), replicated_fit.transform(table), atol=tolerance)


def test_integer_weights_give_cf_metric_of_replicated_people(weighted_table):
    config = SelectionConfig(
        {"state": FORMULA[2:], "reward": "1"}, {"state": "z"}, "additive", "additive", history=False
    )

    def compute_plug_in(panel):
        evaluation_model = EvaluationModel(panel.rows, panel.schema, [], 0, rewards=False, config=config)
        return estimate_fairness_on_data(
            evaluation_model, [AuditedPolicy.from_policy(treat_positive_state, panel, 0)], 10, 0.95
        )[0].plug_in

    expected = compute_plug_in(cfstat.Panel(replicate_people(weighted_table)))
    assert compute_plug_in(cfstat.Panel(weighted_table, weights="w")) == pytest.approx(expected)
    assert compute_plug_in(cfstat.Panel(weighted_table)) != pytest.approx(expected, abs=0.002)


@pytest.mark.slow
def test_audit_is_invariant_to_weight_scale(weighted_table):
    unit_scale, large_scale = (
        cfstat.audit(cfstat.Panel(weighted_table.assign(w=weighted_table["w"] * scale), weights="w"), draws=10)
        for scale in (1, 1000)
    )
    assert_frame_equal(unit_scale.tidy(), large_scale.tidy(), atol=1e-6)
    assert_frame_equal(unit_scale.checks, large_scale.checks, atol=1e-6)
    assert unit_scale.verdicts == large_scale.verdicts


@pytest.mark.parametrize("method", ["rollout", "fqe", "dr"])
def test_weights_correct_value_for_oversampled_subgroup(method):
    table = simulate_randomised_table(800, 3)
    is_responder = table["id"] % 4 < 2  # half of the sample, and a tenth of the population
    reward = 2 * is_responder * table["action"] + 0.3 * np.random.default_rng(1).normal(size=len(table))
    table = table.assign(reward=reward, w=np.where(is_responder, 1, 9))
    unweighted_value, weighted_value = (
        cfstat.policy_value(treat_everyone, cfstat.Panel(table, weights=weights), method=method, draws=10)
        for weights in (None, "w")
    )
    assert weighted_value.estimate == pytest.approx(0.2 * 2.71, abs=0.12)
    assert unweighted_value.estimate == pytest.approx(2.71, abs=0.3)
