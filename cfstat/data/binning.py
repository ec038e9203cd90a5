"""Aggregate summaries that disclose no individual and account for sampling weights and clusters."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
lazy from scipy.special import stdtrit

from cfstat import tuning
from cfstat.data.trajectories import Array, Trajectories


def get_sampling_weights(rows: Trajectories, person: Array) -> Array:
    """Return the sampling weight of each person index in `person`, or ones if `rows` is unweighted."""
    return np.ones(len(person)) if rows.weights is None else rows.weights[person]


def compute_binned_means(
    values: Array, cell: Array, person: Array, rows: Trajectories, level: float = 0.95, **extra_columns: Array
) -> pd.DataFrame:
    """Return the weighted mean of `values` per cell with its interval at `level`, and the means of `extra_columns`.

    `values`, `cell` and `person` have shape (n,); `person` indexes the people of `rows`. The result is indexed by cell.
    Cells with fewer than tuning.MIN_CELL_SIZE people are omitted, and a cell with only one cluster has no interval.
    """
    weights = get_sampling_weights(rows, person)
    person_counts = np.bincount(_factorize_cell_units(cell, person)[1])
    reported_cells = np.flatnonzero(person_counts >= tuning.MIN_CELL_SIZE)
    total_weights = np.bincount(cell, weights)

    def compute_cell_means(column: Array) -> Array:
        return np.asarray(np.bincount(cell, weights * column) / np.where(total_weights > 0, total_weights, 1))

    # Sandwich variance over a cell's G clusters: var = G / (G - 1) * sum_g (sum_i w_i (y_i - mean))^2 / (sum w)^2
    cell_means = compute_cell_means(values)
    pair_codes, pair_cells = _factorize_cell_units(cell, person if rows.cluster is None else rows.cluster[person])
    residual_sums = np.bincount(pair_codes, weights * (values - cell_means[cell]))
    sums_of_squares = np.bincount(pair_cells, residual_sums**2)[reported_cells]
    cluster_counts = np.bincount(pair_cells)[reported_cells]
    degrees_of_freedom = np.where(cluster_counts > 1, cluster_counts - 1, np.nan)
    estimate = cell_means[reported_cells]
    std_error = np.sqrt(sums_of_squares * cluster_counts / degrees_of_freedom) / total_weights[reported_cells]
    half_width = stdtrit(degrees_of_freedom, (1 + level) / 2) * std_error
    columns = {
        "estimate": estimate,
        "std_error": std_error,
        "conf_low": estimate - half_width,
        "conf_high": estimate + half_width,
    }
    columns |= {name: compute_cell_means(column)[reported_cells] for name, column in extra_columns.items()}
    return pd.DataFrame(columns | {"people": person_counts[reported_cells]}, index=reported_cells)


def _factorize_cell_units(cell: Array, unit: Array) -> tuple[Array, Array]:
    """Return a code for each row's (cell, unit) pair, shape (n,), and the cell of each code, shape (pairs,)."""
    unit_count = int(unit.max(initial=0)) + 1
    pair_codes, unique_pairs = pd.factorize(cell.astype(np.int64) * unit_count + unit)
    return pair_codes, unique_pairs // unit_count


def compute_quantiles(values: Array, probabilities: Array | Sequence[float], weights: Array) -> Array:
    """Return the weighted quantiles of `values` at `probabilities`, by inverting the empirical CDF."""
    # The offset absorbs rounding error in the cumulative weights.
    probabilities = np.clip(np.asarray(probabilities) - 1e-9, 0, 1)
    return np.asarray(np.quantile(values, probabilities, weights=weights, method="inverted_cdf"))


def assign_equal_weight_bins(values: Array, bin_count: int, weights: Array) -> Array:
    """Assign `values` to at most `bin_count` bins of about equal total weight. Tied values share a bin."""
    bin_edges = np.unique(compute_quantiles(values, np.arange(1, bin_count) / bin_count, weights))
    return np.searchsorted(bin_edges[bin_edges < values.max()], values)


def compute_midranks(values: Array, weights: Array) -> Array:
    """Return the weighted midrank of each of `values` in (0, 1): the weight fraction below it plus half its ties."""
    unique_indices = np.unique(values, return_inverse=True)[1]
    tie_weights = np.bincount(unique_indices, weights)
    # Round, so that rescaling the weights cannot move a rank across a bin edge.
    return (
        np.asarray((np.cumsum(tie_weights) - tie_weights / 2)[unique_indices] / tie_weights.sum())
        .round(9)
        .clip(1e-9, 1 - 1e-9)
    )


def compute_standard_deviation(values: Array, weights: Array) -> float:
    """Return the weighted standard deviation of `values`, with ddof=0."""
    return float(np.sqrt(np.cov(values, aweights=weights, ddof=0)))


def concatenate_tables(tables: Iterable[pd.DataFrame], columns: Sequence[str]) -> pd.DataFrame:
    """Concatenate `columns` of `tables`. Return an empty table with those columns if there are no rows."""
    non_empty = [table[list(columns)] for table in tables if len(table)]
    return pd.concat(non_empty, ignore_index=True) if non_empty else pd.DataFrame(columns=list(columns))
