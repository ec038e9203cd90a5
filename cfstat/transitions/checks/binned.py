"""Binned summaries of a model's standardised residuals, for the diagnostic figures."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
lazy from scipy.special import ndtri

from cfstat.data.binning import (
    assign_equal_weight_bins,
    compute_binned_means,
    compute_midranks,
    compute_standard_deviation,
    concatenate_tables,
    get_sampling_weights,
)
from cfstat.data.trajectories import Array, Trajectories
from cfstat.transitions.checks.standardised import ModelResiduals, ResponseResiduals

_NUMERIC_COLUMNS = ["estimate", "conf_low", "conf_high", "expected", "people"]
_QUANTILE_EDGES = np.array([0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 0.975, 0.99])
_MAX_LAG = 4


def bin_residuals(model_residuals: ModelResiduals, level: float = 0.95) -> pd.DataFrame:
    """Return binned residuals with intervals at confidence `level`: up to six panels per state, two for the reward."""
    tables = (
        table.assign(panel=panel, response=residuals.problem.name, expected=expected)
        for residuals in model_residuals.reported
        for panel, table, expected in _generate_panels(residuals, model_residuals, level)
    )
    return concatenate_tables(tables, ["panel", "response", "x", *_NUMERIC_COLUMNS])


def summarise_by_group(model_residuals: ModelResiduals, level: float) -> pd.DataFrame:
    """Return each group's mean residual and relative spread per response, with intervals at confidence `level`."""
    tables = []
    for residuals in model_residuals.reported:
        response = residuals.problem.response
        spread = _compute_relative_spread(residuals.scores, get_sampling_weights(model_residuals.rows, response.person))
        measures = [("mean", residuals.scores, 0.0)] + [("spread", spread, 1.0)] * (
            residuals not in model_residuals.reward
        )
        for measure, values, expected in measures:
            table = compute_binned_means(values, response.z, response.person, model_residuals.rows, level)
            groups = [model_residuals.schema.world_labels[code] for code in table.index]
            tables.append(
                table.assign(measure=measure, response=residuals.problem.name, group=groups, expected=expected)
            )
    return concatenate_tables(tables, ["measure", "response", "group", *_NUMERIC_COLUMNS])


def _generate_panels(
    residuals: ResponseResiduals, model_residuals: ModelResiduals, level: float
) -> Iterator[tuple[str, pd.DataFrame, float | pd.Series]]:
    """Yield the title, binned table and expected value of each diagnostic panel of `residuals`."""
    rows = model_residuals.rows
    values = residuals.scores
    person = residuals.problem.response.person
    weights = get_sampling_weights(rows, person)
    bin_count = int(np.clip(len(values) // 60, 3, 10))

    def bin_against(measure: Array, predictor: Array) -> pd.DataFrame:
        cell = assign_equal_weight_bins(predictor, bin_count, weights)
        return compute_binned_means(measure, cell, person, rows, level, x=100 * compute_midranks(predictor, weights))

    yield "Against fitted values", bin_against(values, residuals.fitted), 0.0
    step = rows.step[residuals.row_index]
    if not model_residuals.schema.is_single_decision:
        yield (
            "Over time",
            compute_binned_means(values, step * 12 // max(step.max() + 1, 12), person, rows, level, x=step),
            0.0,
        )
    if residuals in model_residuals.reward:  # only the mean of the reward model is used
        return
    if (state := residuals.problem.state) is not None:
        yield "Against the state before", bin_against(values, residuals.problem.observations.state[:, state]), 0.0
    yield "Scale-location", bin_against(_compute_relative_spread(values, weights), residuals.fitted), 1.0
    # Bin means replace quantiles, because a quantile would disclose one person's residual.
    ranks = compute_midranks(values, weights)
    quantile_means = compute_binned_means(
        values, np.searchsorted(_QUANTILE_EDGES, ranks), person, rows, level, x=ndtri(ranks)
    )
    yield (
        "Normal Q-Q",
        quantile_means.assign(conf_low=quantile_means["estimate"], conf_high=quantile_means["estimate"]),
        quantile_means["x"],
    )
    if not model_residuals.schema.is_single_decision:
        yield "Autocorrelation", _compute_autocorrelation(residuals, rows, weights, level), 0.0


def _compute_relative_spread(values: Array, weights: Array) -> Array:
    """Return the absolute `values` divided by their weighted mean."""
    return np.asarray(np.abs(values) / np.average(np.abs(values), weights=weights))


def _compute_autocorrelation(
    residuals: ResponseResiduals, rows: Trajectories, weights: Array, level: float
) -> pd.DataFrame:
    """Return the within-person autocorrelation of `residuals` at lags 1 to _MAX_LAG."""
    row_scores = np.full(len(rows), np.nan)
    centred = residuals.scores - np.average(residuals.scores, weights=weights)
    row_scores[residuals.row_index] = centred / (compute_standard_deviation(centred, weights) or 1.0)
    lags = np.arange(1, _MAX_LAG + 1)[:, None]
    products = np.where(
        rows.step[residuals.row_index] >= lags,
        row_scores[residuals.row_index] * row_scores[np.maximum(residuals.row_index - lags, 0)],
        np.nan,
    )
    lag, position = np.nonzero(~np.isnan(products))
    person = residuals.problem.response.person[position]
    return compute_binned_means(products[lag, position], lag, person, rows, level, x=lag + 1.0)
