"""Weighted least squares of an action's pseudo-effects on a design, and the test that the slopes are all 0."""

from typing import NamedTuple

import numpy as np
lazy from scipy.special import fdtrc
lazy from statsmodels.stats.sandwich_covariance import cov_cluster

from cfstat.data.disclosure import find_suppressed_coefficients
from cfstat.data.trajectories import Array
from cfstat.learners.linear_algebra import compute_qr

_RANK_TOLERANCE = 1e-10  # an eigenvalue of a scaled Gram matrix below this counts as 0


class EffectSample(NamedTuple):
    """The decisions at which one action is compared with the reference. Each field has shape (decisions,)."""

    pseudo_effects: Array
    weights: Array
    person: Array
    unit: Array  # the cluster, or else the person
    arm_masks: tuple[Array, Array]  # whether the action, or the reference, was logged with a reward


class Projection(NamedTuple):
    """Each field has shape (columns,), and is NaN for a column that is aliased or suppressed."""

    estimate: Array
    std_error: Array
    degrees_of_freedom: Array


class ModificationTest(NamedTuple):
    """An F test that no effect varies with the formula's terms. `p_value` is NaN if there is nothing to test."""

    statistic: float
    df: int
    df_denominator: int
    p_value: float


def project_effects(sample: EffectSample, matrix: Array, is_estimable: Array) -> Projection:
    """Regress `sample` on the columns of `matrix` (decisions, columns) that `is_estimable` selects.

    Errors are clustered by unit. A coefficient's degrees of freedom are one less than Kish's effective number of units,
    by their shares of its squared regression weights.
    """
    results = np.full((3, len(is_estimable)), np.nan)
    column_count = np.count_nonzero(is_estimable)
    unit = np.unique(sample.unit, return_inverse=True)[1]
    if not 0 < column_count < len(matrix) or not unit.any():
        return Projection(*results)
    root_weights = np.sqrt(sample.weights)
    q, r = compute_qr(matrix[:, is_estimable] * root_weights[:, None])
    r_inverse = np.linalg.inv(r)
    response = root_weights * sample.pseudo_effects
    coordinates = q.T @ response
    # This is the covariance of OLS.fit(cov_type="cluster"), whose module takes five times as long to import.
    covariance = cov_cluster((q * (response - q @ coordinates)[:, None], np.eye(column_count)), unit)
    shares = np.array([np.bincount(unit, (root_weights * (q @ row)) ** 2) for row in r_inverse])
    columns = [
        r_inverse @ coordinates,
        np.sqrt(np.maximum(np.vecdot(r_inverse @ covariance, r_inverse), 0)),
        shares.sum(axis=1) ** 2 / np.vecdot(shares, shares) - 1,
    ]
    is_suppressed = [
        _find_unsupported_coefficients(q[mask], r_inverse, sample.person[mask]) for mask in sample.arm_masks
    ]
    results[:, is_estimable] = np.where(np.any(is_suppressed, axis=0), np.nan, columns)
    return Projection(*results)


def compute_slope_scores(sample: EffectSample, matrix: Array, unit_count: int) -> Array:
    """Return each unit's score for each non-constant column of `matrix` under a constant effect: (columns, units)."""
    shares = sample.weights / sample.weights.sum()
    residuals = shares * (sample.pseudo_effects - shares @ sample.pseudo_effects)
    columns = (column - shares @ column for column in matrix.T if np.ptp(column) > 1e-12 * np.abs(column).max())
    scores = [np.bincount(sample.unit, residuals * column, unit_count) for column in columns]
    return np.reshape(scores, (-1, unit_count))


def compute_modification_test(scores: Array) -> ModificationTest:
    """Return Hotelling's test that the mean of `scores`, of shape (columns, units), is 0.

    A Wald test on the clustered covariance rejects too often when few units carry a term, and this score test does not.
    """
    scores = scores[np.ix_(scores.any(axis=1), scores.any(axis=0))]
    scores = scores / np.linalg.norm(scores, axis=1, keepdims=True)
    eigenvalues, directions = np.linalg.eigh(scores @ scores.T)
    is_retained = eigenvalues > _RANK_TOLERANCE
    rank = int(is_retained.sum())
    residual_df = scores.shape[1] - rank
    if not rank or not residual_df:
        return ModificationTest(np.nan, rank, residual_df, np.nan)
    explained = np.sum((scores.sum(axis=1) @ directions[:, is_retained]) ** 2 / eigenvalues[is_retained])
    statistic = float(explained / rank * residual_df / max(scores.shape[1] - explained, 1e-300))
    return ModificationTest(statistic, rank, residual_df, float(fdtrc(rank, residual_df, statistic)))


def _find_unsupported_coefficients(arm_rows: Array, r_inverse: Array, person: Array) -> Array:
    """Return the mask of coefficients that one arm identifies only through a small cell, or not at all.

    `arm_rows` are that arm's rows of the orthonormalised design, and `person` their person indices.
    """
    eigenvalues, directions = np.linalg.eigh(arm_rows.T @ arm_rows)
    is_identified = eigenvalues > _RANK_TOLERANCE
    null_loadings = np.linalg.norm(r_inverse @ directions[:, ~is_identified], axis=1)
    whitening = directions * is_identified / np.sqrt(np.maximum(eigenvalues, _RANK_TOLERANCE))
    is_suppressed = find_suppressed_coefficients(arm_rows @ whitening, r_inverse @ whitening, person)
    return np.asarray(is_suppressed | (null_loadings > 1e-4 * np.linalg.norm(r_inverse, axis=1)))
