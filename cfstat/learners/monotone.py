"""Increasing piecewise-linear transformations, and estimation of the one that normalises regression errors."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
lazy from scipy.special import ndtr, ndtri

from cfstat import tuning
from cfstat.data.trajectories import Array
from cfstat.learners.linear import FactoredRegression, NormalEquations
from cfstat.limits import MAX_ITERATIONS

_EXTRAPOLATION_WIDTHS = 1e4  # length of the linear extrapolation, in widths of the end segment


@dataclass(frozen=True, eq=False)
class MonotoneMap:
    """A piecewise-linear function through increasing knots (`x`, `y`), extrapolated linearly."""

    x: Array
    y: Array

    @cached_property
    def _extended_knots(self) -> tuple[Array, Array]:
        x, y = (
            np.r_[
                knots[0] - _EXTRAPOLATION_WIDTHS * (knots[1] - knots[0]),
                knots,
                knots[-1] + _EXTRAPOLATION_WIDTHS * (knots[-1] - knots[-2]),
            ]
            for knots in (self.x, self.y)
        )
        return x, y

    def __call__(self, x: Array) -> Array:
        return np.interp(x, *self._extended_knots)

    def apply_inverse(self, y: Array) -> Array:
        return np.interp(y, *self._extended_knots[::-1])

    def compute_log_slope(self, x: Array) -> Array:
        """Return the log of the derivative at `x`."""
        return np.log(np.diff(self.y) / np.diff(self.x))[np.searchsorted(self.x[1:-1], x)]


def build_normal_grid(sample_size: int, point_count: int) -> tuple[Array, Array]:
    """Return evenly spaced normal scores, over the range estimable from `sample_size` rows, and their probabilities."""
    max_score = min(
        -float(ndtri(tuning.MIN_PATTERN_ROWS / 2 / (sample_size + 2 * tuning.MIN_PATTERN_ROWS))),
        tuning.MAX_NORMAL_SCORE,
    )
    scores = np.linspace(-max_score, max_score, max(point_count, 2) | 1)
    return scores, ndtr(scores)


def compute_weighted_quantiles(values: Array, weights: Array, ranks: Array) -> Array:
    """Return the interpolated quantiles of `values` under `weights` at the probabilities `ranks`."""
    order = np.argsort(values)
    order = order[weights[order] > 0]
    sorted_weights = weights[order]
    return np.interp(ranks * sorted_weights.sum(), np.cumsum(sorted_weights) - sorted_weights / 2, values[order])


class TransformFitter:
    """Estimates the increasing h that maximises the likelihood of h(y) = linear predictor + normal noise.

    This is Box and Cox's (1964) likelihood with a piecewise-linear h. Write h(y) = D r, where r holds the rise of each
    segment and D how much of each lies below y. With the predictor profiled out, and n_k rows in segment k,

        loglik(r) = -r' D'(I - H) D r / 2 + sum(n_k log r_k),

    which is concave and needs only cross-products, so a refit costs little.
    """

    def __init__(self, regression: FactoredRegression, response: Array) -> None:
        self._regression = regression
        ranks = build_normal_grid(len(response), int(np.sqrt(min(len(response), tuning.SAMPLE_ROWS)) / 2))[1]
        self._knots = np.unique(np.quantile(response, ranks, method="nearest"))
        if len(self._knots) < 2:
            self._knots = np.array([response.min(), response.max()])
        self._segment = np.searchsorted(self._knots[1:-1], response)
        self._segment_fraction = (response - self._knots[self._segment]) / np.diff(self._knots)[self._segment]

    def fit(self, row_weights: Array, precision: Array) -> MonotoneMap:
        """Return the maximum likelihood transformation under `row_weights` and `precision`, both of shape (rows,)."""
        regression = self._regression
        segment = self._segment
        segment_count = len(self._knots) - 1
        scaled = row_weights * precision
        lower_triangle = np.tri(segment_count, k=-1)
        segment_moments, partial_moments = (
            regression.compute_binned_moments(scaled * x, segment, segment_count) for x in (1, self._segment_fraction)
        )
        moments = segment_moments @ lower_triangle + partial_moments  # X'D
        explained = moments.T @ NormalEquations(regression.compute_gram(scaled)).solve(moments)  # D'HD
        weighted = scaled * regression.weights
        mass, first_moment, second_moment = (
            np.bincount(segment, weighted * self._segment_fraction**power, segment_count) for power in (0, 1, 2)
        )
        total = (
            (lower_triangle.T * mass) @ lower_triangle
            + lower_triangle.T * first_moment
            + first_moment[:, None] * lower_triangle
            + np.diag(second_moment)
        )  # D'D
        residual_gram = total - explained + 1e-10 * np.trace(total) * np.eye(segment_count)
        counts = np.bincount(segment, row_weights * regression.weights, segment_count) + 1 / 2
        increments = np.full(segment_count, np.sqrt(counts.sum() / residual_gram.sum()))
        for _ in range(MAX_ITERATIONS):  # Newton's method, damped to keep every increment positive
            step = np.linalg.solve(
                residual_gram + np.diag(counts / increments**2), counts / increments - residual_gram @ increments
            )
            increments = increments + step / max(1.0, 2 * float((-step / increments).max()))
            if np.abs(step / increments).max() < 1e-8:
                break
        return MonotoneMap(self._knots, np.concatenate([[0], np.cumsum(increments)]))
