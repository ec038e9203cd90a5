"""Score tests that account for sampling weights and clusters. Each returns an effect size and a p-value."""

import numpy as np
import pandas as pd
lazy from scipy.sparse import csr_array
lazy from scipy.special import betainc, stdtr

from cfstat.data.sampling_design import SamplingDesign
from cfstat.data.trajectories import Array


def assign_quantile_bins(values: Array, bin_count: int) -> Array:
    """Return the code of each of `values` in at most `bin_count` bins of about equal size; ties share a bin."""
    cutpoints = np.unique(np.quantile(values, np.arange(1, bin_count) / bin_count, method="lower"))
    return np.searchsorted(cutpoints[cutpoints < values.max()], values)


def _compute_p_value(by_unit: Array, min_squares: Array | float = 0.0) -> float:
    """Return the p-value of Hotelling's test that the contributions `by_unit`, shape (units, dimensions), have mean 0.

    For G contributions u of rank k, (sum u)' (sum u u')^-1 (sum u) / G is Beta(k / 2, (G - k) / 2), which is valid with
    few clusters. `min_squares` is a lower bound on each sum of squares.
    """
    cross_products = by_unit.T @ by_unit
    np.fill_diagonal(cross_products, np.maximum(cross_products.diagonal(), min_squares))
    eigenvalues, eigenvectors = np.linalg.eigh(cross_products)
    is_nonzero = eigenvalues > 1e-10 * eigenvalues.max()
    unit_count = len(by_unit)
    rank = int(is_nonzero.sum())
    total = by_unit.sum(axis=0)
    if not rank or unit_count < 2:
        return 1.0
    statistic = ((total @ eigenvectors[:, is_nonzero]) ** 2 / eigenvalues[is_nonzero]).sum()
    p_value = (
        float(betainc((unit_count - rank) / 2, rank / 2, max(1 - statistic / unit_count, 0.0)))
        if rank < unit_count
        else 1.0
    )
    if rank == 1 or unit_count > 10 * rank:
        return p_value
    # Hotelling's test has no power with few units per dimension, so also test whether each unit's contribution is
    # aligned with the sum of the others. Each product of two units is counted twice, which doubles the variance.
    agreement = (by_unit * (total - by_unit)).sum(axis=1)
    t = agreement.mean() / (agreement.std(ddof=1) * np.sqrt(2 / unit_count) + 1e-300)
    return min(1.0, 2 * min(p_value, float(stdtr(unit_count - 1, -t))))


class ScoreTests:
    """Score tests on a fixed set of rows, whose level `z` and `person` have shape (rows,)."""

    def __init__(self, z: Array, person: Array, sampling_design: SamplingDesign) -> None:
        self._z = z
        self._person = person
        self._sampling_design = sampling_design
        self.weights = sampling_design.weights[person]
        level_count = int(z.max()) + 1
        self._unit_level, member_keys = pd.factorize(
            sampling_design.unit_index[person] * level_count + z
        )  # one code per (unit, level)
        self._unit = pd.factorize(member_keys // level_count)[0]
        level = member_keys % level_count
        self._level_members = [np.flatnonzero(level == code) for code in np.unique(level)]

    def select_rows(self, index: Array) -> ScoreTests:
        return ScoreTests(self._z[index], self._person[index], self._sampling_design)

    def centre_values(self, values: Array) -> Array:
        return values - self.weights @ values / self.weights.sum()

    def test_bin_means(self, values: Array, bins: Array | None = None) -> tuple[float, float]:
        """Test that `values` have mean 0 in each of `bins` in each level; return the size and the p-value.

        The size is the largest level-wise root mean square of the bin means, minus the sampling variance so that a
        small level does not inflate it. Each level is also tested separately, so that larger levels do not mask a small
        one.
        """
        bin_count = 1 if bins is None else int(bins.max()) + 1
        cell = self._unit_level if bins is None else self._unit_level * bin_count + bins
        sums, weight_sums = (
            np.bincount(cell, summand, len(self._unit) * bin_count).reshape(-1, bin_count)
            for summand in (values * self.weights, self.weights)
        )
        sizes = []
        p_values = []
        null_variances = self._compute_null_variances(values, cell, bin_count)
        for members, min_squares in zip(self._level_members, null_variances):
            level_sums = sums[members]
            level_weights = weight_sums[members]
            bin_weights = level_weights.sum(axis=0) + 1e-100
            means = level_sums.sum(axis=0) / bin_weights
            sampling_variance = ((level_sums - level_weights * means) ** 2).sum(axis=0) / bin_weights**2
            sizes.append(np.sqrt(max(float(bin_weights @ (means**2 - sampling_variance)) / bin_weights.sum(), 0)))
            p_values.append(_compute_p_value(level_sums, min_squares))
        joint_p_value = 1.0
        if len(sizes) * bin_count <= 24:
            by_unit = np.zeros((self._unit.max() + 1, len(sizes), bin_count))
            for level_index, members in enumerate(self._level_members):
                by_unit[self._unit[members], level_index] = sums[members]
            joint_p_value = _compute_p_value(by_unit.reshape(len(by_unit), -1), null_variances.ravel())
        significant_sizes = [size for size, p_value in zip(sizes, p_values) if p_value <= max(min(p_values), 0.01)]
        return float(max(significant_sizes)), min(1.0, 2 * min(joint_p_value, len(sizes) * min(p_values)))

    def _compute_null_variances(self, values: Array, cell: Array, bin_count: int) -> Array:
        """Return the null variance of each (level, bin) sum if `values` is a centred indicator, and zeros otherwise.

        A small level with no events has an empirical variance of 0, and would otherwise always be significant.
        """
        low = values.min()
        high = values.max()
        if not ((values == low) | (values == high)).all():
            return np.zeros((len(self._level_members), bin_count))
        squares = np.bincount(cell, self.weights**2, len(self._unit) * bin_count).reshape(-1, bin_count)
        return np.array([-low * high * squares[members].sum(axis=0) for members in self._level_members])

    def test_correlation(self, values: Array, columns: Array) -> tuple[float, float]:
        """Test `values` for correlation with `columns`; return the adjusted multiple correlation and p-value."""
        sqrt_weights = np.sqrt(self.weights)
        values = self.centre_values(values) * sqrt_weights
        columns = self.centre_values(columns) * sqrt_weights[:, None]
        total_sum_of_squares = float(values @ values)
        moments = values @ columns
        if not total_sum_of_squares or not columns.any():
            return 0.0, 1.0
        coefficients, _, rank, _ = np.linalg.lstsq(columns.T @ columns, moments, rcond=1e-12)
        adjusted_r_squared = float(moments @ coefficients) / total_sum_of_squares - rank / len(values)
        by_unit = csr_array((values, (self._unit[self._unit_level], np.arange(len(values))))) @ columns
        return float(np.sqrt(max(adjusted_r_squared, 0))), _compute_p_value(by_unit)
