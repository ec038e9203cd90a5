"""The binned tables follow sampling weights and clusters."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import cfstat
from cfstat.data.binning import compute_binned_means
from cfstat.report import provenance, states
from cfstat.transitions.checks.binned import bin_residuals, summarise_by_group
from cfstat.transitions.checks.standardised import ModelResiduals

PANEL = cfstat.Panel(cfstat.simulate(cfstat.linear_design(), people=600, horizon=5, seed=0))
INTEGER_WEIGHTS = 1 + 2 * (PANEL.rows.observations.state[PANEL.rows.first_rows, 0] > 0.5)


def build_binned_tables(fit, rows):
    scores = ModelResiduals(fit.models[0], fit.specification, rows, fit.schema, 0)
    index = np.flatnonzero(rows.has_action)
    probability = 1 / (1 + np.exp(-rows.observations.state[index, 0]))
    probabilities = np.array([1 - probability, probability])
    action_diagnostics = SimpleNamespace(
        rows=rows, schema=fit.schema, index=index, probabilities={"a": probabilities}, logged=probabilities
    )
    preprocessing = states.PreprocessingComparison(rows, fit.schema, fit.models, 0)
    # Replication can raise a rare bin above the minimum reported size, so rare bins are excluded.
    common_bins = preprocessing.compute_distributions().query("share > 0.03").reset_index(drop=True)
    binned_tables = [
        bin_residuals(scores),
        summarise_by_group(scores, 0.95),
        states.compute_action_curves(action_diagnostics),
    ]
    binned_tables += [
        states.compute_propensity_distributions(action_diagnostics).query("share > 0.03"),
        preprocessing.compute_gaps(),
        common_bins,
    ]
    return [table.drop(columns=["conf_low", "conf_high", "people"], errors="ignore") for table in binned_tables]


@pytest.mark.parametrize("scale", [1.0, 0.001])
def test_integer_weights_equal_replicated_people(scale):
    fit = cfstat.fit_transitions("~ state + action + z", PANEL, noise="additive")
    rows = PANEL.rows
    weighted = build_binned_tables(fit, replace(rows, weights=scale * INTEGER_WEIGHTS))
    repeated = build_binned_tables(fit, rows.select_people(np.arange(rows.people).repeat(INTEGER_WEIGHTS)))
    for actual, expected, unweighted in zip(weighted, repeated, build_binned_tables(fit, rows)):
        pd.testing.assert_frame_equal(actual, expected)
        assert not actual.equals(unweighted)


def test_intervals_match_weighted_clustered_regression():
    rows = replace(PANEL.rows, weights=1.0 * INTEGER_WEIGHTS, cluster=np.arange(600) % 8)
    values = rows.observations.state[:, 0]
    cluster = rows.cluster[rows.person]
    means = compute_binned_means(values, 1 * (cluster == 7), rows.person, rows)
    in_first_bin = cluster < 7
    model = sm.WLS(values[in_first_bin], np.ones(in_first_bin.sum()), rows.weights[rows.person][in_first_bin])
    fit = model.fit(cov_type="cluster", cov_kwds={"groups": cluster[in_first_bin]}, use_t=True)
    assert means.loc[0, ["conf_low", "conf_high"]].tolist() == pytest.approx(fit.conf_int()[0])
    assert means.loc[1, ["conf_low", "conf_high"]].isna().all()


def test_provenance_includes_clusters_and_weights():
    df = PANEL.table.assign(site=PANEL.table["id"] % 12, w=INTEGER_WEIGHTS[PANEL.table["id"]])
    panels = [cfstat.Panel(df, **roles) for roles in ({}, {"weights": "w"}, {"cluster": "site", "weights": "w"})]
    assert len({provenance.compute_data_hash(panel) for panel in panels}) == 3
    namespace = {"cfstat": cfstat, "df": df}
    exec(provenance._format_panel_call(panels[-1]), namespace)
    assert provenance.compute_data_hash(namespace["panel"]) == provenance.compute_data_hash(panels[-1])
