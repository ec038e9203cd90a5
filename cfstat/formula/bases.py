"""Basis functions for poly(), ns(), normal() and scale().

Each transform is fitted once to obtain its constants, and is then a fixed function of `x`, of shape (n,). `counts`, of
shape (n,), holds the frequency weight of each training value, or is None if all weights are 1.
"""

from functools import lru_cache
from itertools import combinations_with_replacement
from statistics import NormalDist

import numpy as np

from cfstat.data.trajectories import Array

_NORMAL = NormalDist()
_KNOT_PROBABILITIES = np.array([0, *map(_NORMAL.cdf, np.linspace(-2.25, 2.25, 37)), 1])
_INTERPOLATION_NODES = np.array([1, 3, 5, 7]) / 8  # four points in an interval determine a cubic
_VALUES_TO_COEFFICIENTS = np.linalg.inv(np.vander(_INTERPOLATION_NODES, increasing=True)).T


def convert_to_counts(weights: Array) -> Array | None:
    """Convert positive `weights`, shape (n,), to frequency weights with minimum 1, or to None if all are equal.

    The result is invariant to the scale of `weights`, and an integer weight is equivalent to repeating the row.
    """
    # a larger weight ratio would lose too much precision in the sums
    min_weight = max(weights.min(), 1e-9 * weights.max())
    counts = np.maximum(weights / min_weight, 1).round(9)
    return counts if counts.max() > 1 else None


def _sort_with_ranks(counts: Array | None, x: Array) -> tuple[Array, Array]:
    """Return `x` sorted, shape (n,), and its cumulative `counts` from 0 to the total, shape (n + 1,)."""
    if counts is None:
        return np.sort(x), np.arange(len(x) + 1.0)
    order = x.argsort()
    return x[order], np.concatenate([[0], counts[order].cumsum()])


def compute_quantiles(counts: Array | None, x: Array, interval_count: int) -> Array:
    """Return `interval_count` + 1 evenly spaced quantiles of `x`, as np.quantile does on `x` repeated by `counts`."""
    sorted_values, cumulative_counts = _sort_with_ranks(counts, x)
    ranks = np.column_stack(
        [cumulative_counts[:-1], cumulative_counts[1:] - 1]
    ).ravel()  # first and last rank of each value
    inner_quantiles = np.interp(
        np.arange(1, interval_count) * (cumulative_counts[-1] - 1) / interval_count, ranks, sorted_values.repeat(2)
    )
    return np.concatenate([sorted_values[:1], inner_quantiles, sorted_values[-1:]])


def fit_scale(counts: Array | None, x: Array, ddof: int = 1) -> tuple[Array, ...]:
    """Return a 1-tuple with the array [mean, standard deviation] of `x`, or [x[0], 1] if `x` is constant."""
    if x.min() == x.max():
        return (np.array([x[0], 1.0]),)
    mean = np.average(x, weights=counts)
    squared_deviations = (x - mean) ** 2
    row_count = len(x) if counts is None else counts.sum()
    sum_of_squares = (squared_deviations if counts is None else counts * squared_deviations).sum()
    return (np.array([mean, np.sqrt(sum_of_squares / (row_count - ddof))]),)


def apply_center(x: Array, moments: Array) -> Array:
    """Subtract the training mean, `moments[0]`, from `x`."""
    return x - moments[0]


def apply_scale(x: Array, moments: Array) -> Array:
    """Standardize `x` with `moments`, the training mean and standard deviation."""
    return (x - moments[0]) / moments[1]


def fit_normal_scores(counts: Array | None, x: Array) -> tuple[Array, ...]:
    """Return quantile knots of `x` and their normal scores, both of shape (knots,). Ties use their midrank."""
    sorted_values, cumulative_counts = _sort_with_ranks(counts, x)
    ranks = np.rint(_KNOT_PROBABILITIES * (cumulative_counts[-1] - 1))
    knots = np.unique(sorted_values[cumulative_counts[1:-1].searchsorted(ranks + 0.5, "right")])
    probabilities = (
        cumulative_counts[sorted_values.searchsorted(knots, "left")]
        + cumulative_counts[sorted_values.searchsorted(knots, "right")]
    ) / (2 * cumulative_counts[-1])
    return knots, np.array([_NORMAL.inv_cdf(probability) for probability in probabilities.tolist()])


def evaluate_normal_scores(x: Array, knots: Array, scores: Array) -> Array:
    """Map `x` to normal scores by interpolating `scores` at `knots`, with linear extrapolation."""
    # Extrapolate with the overall slope: that of an end segment is estimated from few rows and can be very large.
    slope = (scores[-1] - scores[0]) / (knots[-1] - knots[0]) if len(knots) > 1 else 0.0
    return np.interp(x, knots, scores) + slope * (x - np.minimum(np.maximum(x, knots[0]), knots[-1]))


def fit_spline(counts: Array | None, x: Array, df: int, nonlinear_only: bool) -> tuple[Array, ...]:
    """Fit a natural cubic spline basis to `x`: B-splines with zero second derivative at both boundary knots.

    Return the k + 1 knots and the coefficients, shape (columns, 3k + 2), that `evaluate_spline` takes. There are at
    most `df` columns. With `nonlinear_only`, the basis is also zero at both boundary knots, which excludes the linear
    term. If no column remains, the basis is a single column of zeros.
    """
    breakpoints = compute_quantiles(counts, x, df)
    low = breakpoints[0]
    inner_knots = breakpoints[1:-1]
    high = breakpoints[-1]
    tie_tolerance = 1e-10 * (high - low)
    knots = np.concatenate(
        [
            [low],
            inner_knots[(np.diff(inner_knots, prepend=low) > tie_tolerance) & (high - inner_knots > tie_tolerance)],
            [high],
        ]
    )
    if low == high or (nonlinear_only and len(knots) == 2):
        return np.array([0.0, 1.0]), np.zeros((1, 5))
    # drop the first B-spline, which the intercept makes redundant
    cubics = _build_b_splines((knots - low) / (high - low))[1 : -1 if nonlinear_only else None]
    curvature = np.stack([cubics[:, 0, 2], cubics[:, -1, 2] + 3 * cubics[:, -1, 3]], axis=1)
    # Set exact zeros; otherwise rounding error would determine the signs in the QR decomposition.
    curvature[2:, 0] = curvature[: -2 if nonlinear_only else -3, 1] = 0
    cubics = np.tensordot(np.linalg.qr(curvature, mode="complete")[0][:, 2:].T, cubics, axes=1)
    if nonlinear_only:
        cubics = _normalize_roughness(cubics)
    slopes = [cubics[:, 0, 1], cubics[:, -1, 1:] @ [1, 2, 3]]
    return knots, np.column_stack([cubics[:, :, 1], cubics[:, :, 2], cubics[:, :, 3], *slopes])


def _normalize_roughness(cubics: Array) -> Array:
    """Transform `cubics`, shape (splines, intervals, 4), to a basis of the same span with an identity roughness
    penalty.

    Roughness is the integral of the squared second derivative, with every knot interval rescaled to width 1.
    """
    penalty_root = np.hstack([2 * cubics[:, :, 2] + 3 * cubics[:, :, 3], np.sqrt(3) * cubics[:, :, 3]])
    return np.tensordot(np.linalg.inv(np.linalg.cholesky(penalty_root @ penalty_root.T)), cubics, axes=1)


def _build_b_splines(knots: Array) -> Array:
    """Return the cubic B-splines on `knots` as polynomial coefficients, shape (splines, intervals, 4).

    The polynomial's argument is the relative position within the interval, from 0 to 1.
    """
    x = (knots[:-1, None] + np.diff(knots)[:, None] * _INTERPOLATION_NODES).ravel()
    padded_knots = np.concatenate([knots[[0, 0, 0]], knots, knots[[-1, -1, -1]]])[:, None]
    values = ((padded_knots[:-1] <= x) & (x < padded_knots[1:])).astype(float)
    for degree in (1, 2, 3):
        widths = padded_knots[degree:] - padded_knots[:-degree]
        rising_term = values * (x - padded_knots[:-degree]) / np.where(widths > 0, widths, 1)
        values = rising_term[:-1] + (values - rising_term)[1:]
    return values.reshape(len(values), -1, 4) @ _VALUES_TO_COEFFICIENTS


def evaluate_spline(x: Array, knots: Array, coefficients: Array) -> Array:
    """Evaluate the basis from `fit_spline` at `x`, and return an array of shape (columns, n).

    It sums one increment per interval, which, unlike truncated powers, is numerically stable for close `knots`.
    """
    interval_count = len(knots) - 1
    terms = np.empty((3 * interval_count + 2, len(x)))
    fractions = terms[:interval_count]
    squared = terms[interval_count : 2 * interval_count]
    np.subtract(x, knots[:-1, None], out=fractions)
    fractions *= (1 / (knots[1:] - knots[:-1]))[:, None]
    np.minimum(fractions[0], 0, out=terms[-2])
    np.maximum(fractions[-1] - 1, 0, out=terms[-1])
    fractions.clip(0, 1, out=fractions)
    np.multiply(fractions, fractions, out=squared)
    np.multiply(squared, fractions, out=terms[2 * interval_count : 3 * interval_count])
    return coefficients @ terms


def fit_polynomial(counts: Array | None, x: Array, degree: int) -> Array:
    """Return the shifts and norms, shape (degrees, 2), of the recurrence of polynomials orthonormal over `x`.

    There are fewer than `degree` rows if `x` has too few distinct values. A constant `x` gives one all-zero column.
    """
    if x.min() == x.max():
        return np.array([[x[0], 1.0]])
    mean = np.average(x, weights=counts)
    weights = 1.0 if counts is None else counts / counts.mean()
    centred = x - mean
    recurrence: list[tuple[float, float]] = []
    previous = np.zeros(1)
    current = np.ones(len(x))
    norm = 0.0
    for _ in range(degree):
        shift = (weights * centred * current) @ current / len(x)
        unnormalized = (centred - shift) * current - norm * previous
        norm = np.sqrt((weights * unnormalized) @ unnormalized / len(x))
        if recurrence and norm < 1e-6 * recurrence[0][1]:
            break
        recurrence.append((mean + shift, norm))
        previous = current
        current = unnormalized / norm
    return np.array(recurrence)


def evaluate_polynomial(x: Array, recurrence: Array) -> list[Array]:
    """Evaluate the orthonormal polynomials defined by `recurrence` at `x`, as one (n,) array per degree."""
    columns: list[Array] = []
    previous_norm = 0.0
    for shift, norm in recurrence.tolist():
        column = x - shift
        if columns:
            column *= columns[-1]
            column -= previous_norm * columns[-2] if len(columns) > 1 else previous_norm
        column /= norm
        columns.append(column)
        previous_norm = norm
    return columns


def compute_powers(x: Array, degree: int) -> list[Array]:
    """Return [x, x**2, ..., x**degree]."""
    columns = [x]
    for _ in range(degree - 1):
        columns.append(columns[-1] * x)
    return columns


def cross_polynomials(columns: list[list[Array]], degree: int) -> Array:
    """Return all products of the variables' polynomials up to total `degree`, shape (products, n).

    `columns[j][d]` is the polynomial of degree d + 1 in variable j. The first variable varies fastest.
    """
    if len(columns) == 1:
        return np.array(columns[0])
    stacked = np.array([np.ones(len(columns[0][0])), *(column for variable in columns for column in variable)])
    first_indices, *other_indices = _index_monomials(tuple(map(len, columns)), degree)
    product = stacked.take(first_indices, axis=0)
    for indices in other_indices:
        product *= stacked.take(indices, axis=0)
    return product


@lru_cache(maxsize=64)
def _index_monomials(degrees: tuple[int, ...], total_degree: int) -> Array:
    """Return each monomial's row indices into the stacked polynomials, shape (max variables per product, products).

    `degrees` holds each variable's maximum degree. Index 0 refers to a row of ones and is used as padding.
    """
    offsets = np.cumsum([0, *degrees]).tolist()
    monomials = []
    for degree in range(1, total_degree + 1):
        for variables in combinations_with_replacement(range(len(degrees)), degree):
            if all(variables.count(j) <= degrees[j] for j in variables):
                indices = sorted({offsets[j] + variables.count(j) for j in variables}, reverse=True)
                monomials.append(indices + [0] * (min(total_degree, len(degrees)) - len(indices)))
    return np.array(sorted(monomials)).T
