"""Comparison of a later table's means with the training regression's predictions for the same rows.

In group g the drift is d = mean(y) - mean(x)'b, over the later rows, with b from the training table. Its variance is
that of the later mean, over independent units, plus mean(x)' Cov(b) mean(x).

A deployed policy takes actions that were rare in training, where b is least sure and most likely wrong. So the means
may have overlap weights w (1 - X (X'WX + the training X'WX)^-1 X'w). Then d is the later table's coefficient in an
analysis of covariance of both tables, which is the most precise estimate of a constant shift.
"""

from typing import NamedTuple

import numpy as np

from cfstat.data.trajectories import Array, Trajectories
from cfstat.drift.baseline import ReferenceRegression, compute_effective_size, has_enough_people


class Contrast(NamedTuple):
    """A weighted mean as expected from training and as observed, with the standard error of the difference."""

    expected: float
    observed: float
    std_error: float
    degrees_of_freedom: float


class DriftComparison:
    """The group means of one measure. `groups` lists the groups with enough people in both tables.

    The arrays are aligned with `groups`. `parts` holds each value's group, cell and design row. If the training
    `information` is given, the means use overlap weights.
    """

    def __init__(
        self,
        reference: ReferenceRegression,
        rows: Trajectories,
        row: Array,
        values: Array,
        parts: tuple[Array, Array, Array],
        information: Array | None = None,
    ) -> None:
        group, cell, design = parts
        person = rows.person[row]
        members = [np.flatnonzero((group == code) & covered[cell]) for code, covered in enumerate(reference.is_covered)]
        self.groups = [code for code, index in enumerate(members) if has_enough_people(rows, person[index])]
        self.uncovered = float(
            np.mean(~reference.is_covered[group, cell] & (reference.effective_row_counts[group] > 0))
        )
        group_count = len(self.groups)
        self.group_weights, self._expected, self._observed = np.zeros((3, group_count))
        # For the later table and then the training table:
        self._error_terms = (
            np.zeros((group_count, rows.sampling_design.unit_count)),
            np.zeros((group_count, len(reference.covariance_factor))),
        )
        self._min_variances, self._degrees_of_freedom = np.zeros((2, 2, group_count))
        for group_index, code in enumerate(self.groups):
            index = members[code]
            weights = rows.sampling_design.weights[person[members[code]]]
            columns = design[index]
            shares = weights
            if information is not None:
                pooled_information = (columns.T * weights) @ columns + information[code]
                shares = weights * (1 - columns @ np.linalg.solve(pooled_information, weights @ columns))
            shares = shares / shares.sum()
            expected = columns @ reference.coefficients[code]
            self.group_weights[group_index] = weights.sum()
            self._expected[group_index] = shares @ expected
            self._observed[group_index] = shares @ values[index]
            residuals = values[index] - expected - (self._observed[group_index] - self._expected[group_index])
            unit_count = max(
                compute_effective_size(np.bincount(rows.sampling_design.unit_index[person[index]], weights)), 2
            )
            unit_totals = np.bincount(
                rows.sampling_design.unit_index[person[index]], shares * residuals, rows.sampling_design.unit_count
            )
            self._error_terms[0][group_index] = unit_totals * np.sqrt(unit_count / (unit_count - 1))
            self._error_terms[1][group_index] = reference.covariance_factor[:, code] @ (shares @ columns)
            # A sample without rare or extreme values understates its variance, so the other table sets a minimum.
            self._min_variances[:, group_index] = (
                reference.variance[code] / compute_effective_size(shares),
                np.average(residuals**2, weights=weights) / reference.effective_row_counts[code],
            )
            self._degrees_of_freedom[:, group_index] = unit_count - 1, reference.degrees_of_freedom[code]

    def compute_contrast(self, weights: Array) -> Contrast:
        """Return the sum of the group means under `weights`, with Satterthwaite's degrees of freedom."""
        variances = np.array([((weights @ errors) ** 2).sum() for errors in self._error_terms])
        variances = np.maximum(variances, self._min_variances @ weights**2) + 1e-100
        degrees_of_freedom = (
            variances.sum() ** 2 / (variances**2 / self._degrees_of_freedom[:, weights != 0].min(axis=1)).sum()
        )
        statistics = weights @ self._expected, weights @ self._observed, np.sqrt(variances.sum()), degrees_of_freedom
        return Contrast(*map(float, statistics))


def create_zero_reference(group_count: int, variance: float) -> ReferenceRegression:
    """Return an exact reference of 0 with this `variance`, for a measure that the training table lacks."""
    covered = np.ones((group_count, 1), dtype=bool)
    infinite = np.full(group_count, np.inf)
    statistics = np.zeros((group_count, 1)), np.zeros((0, group_count, 1)), np.full(group_count, variance)
    return ReferenceRegression("", "", "", 1.0, covered, *statistics, infinite, infinite)
