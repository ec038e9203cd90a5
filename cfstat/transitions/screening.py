"""Residual-based screening of candidate terms, so that the search need not fit a model for each.

A nonlinear term or interaction that is not significant at the screening level is within a few standard errors of 0.
Omitting it adds less error than estimating the many linear terms already does.
"""

import numpy as np
lazy from scipy.special import chdtri, ndtri

from cfstat import tuning
from cfstat.data.trajectories import Array


def screen_curvature(x: Array, residuals: Array, cell: Array) -> tuple[float, bool]:
    """Test `residuals` for nonlinearity in `x`; return the between-bin sum of squares within `cell`, and the result.

    The result is True if that sum, or the one for finer bins pooled over cells, is significant beyond a linear fit.
    """
    fine_bins = np.searchsorted(np.quantile(x, np.arange(1, tuning.SPLINE_DF) / tuning.SPLINE_DF), x)
    is_significant = False
    for bins, line_count in (
        (fine_bins, 1),
        (cell * tuning.SPLINE_DF + fine_bins // 2, np.count_nonzero(np.bincount(cell))),
    ):
        counts = np.bincount(bins)
        between_sum_of_squares = float((np.bincount(bins, residuals) ** 2 / np.maximum(counts, 1)).sum())
        degrees_of_freedom = max(np.count_nonzero(counts) - 2 * line_count, 1)
        is_significant |= between_sum_of_squares > residuals.var() * chdtri(degrees_of_freedom, tuning.SCREENING_LEVEL)
    return between_sum_of_squares, bool(is_significant)


def screen_interactions(columns: Array, residuals: Array, factors: list[Array]) -> Array:
    """Return a (variables, variables) mask of the pairs of `columns` whose product correlates with `residuals`.

    `columns` has shape (variables, rows). The correlation may be overall, or an interaction with one of `factors`.
    """
    centred = columns - columns.mean(axis=1, keepdims=True)
    centred /= np.abs(centred).max(axis=1, keepdims=True) + 1e-300
    # Use a Bonferroni threshold, since held-out data cannot reject a product that they were used to select.
    squares = centred**2
    z_threshold = -ndtri(tuning.SCREENING_LEVEL / (len(columns) ** 2 * (1 + len(factors))))
    is_significant = np.zeros((len(columns),) * 2, dtype=bool)
    for weights in (residuals, *(residuals * (factor - factor.mean()) for factor in factors)):
        is_significant |= ((centred * weights) @ centred.T) ** 2 > z_threshold**2 * (squares * weights**2) @ squares.T
    return is_significant
