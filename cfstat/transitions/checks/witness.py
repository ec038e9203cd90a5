"""A cross-fitted test that targets are independent of a binary group, given any number of inputs.

On one half of the units, the targets and the group are regressed on the inputs, and a witness function is fitted: the
difference between the groups' mean targets, as a function of the inputs. On the other half, the statistic is the
covariance of the targets' residuals with the group's residual times the witness. Its mean is 0 if either regression is
correct, so the inputs may predict the group, and the targets may depend on the inputs alike in both groups.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
lazy from scipy.special import chdtri, stdtr

from cfstat import tuning
from cfstat.data.trajectories import Array


class Partition(NamedTuple):
    """The rows' cells by the quantiles of zero, one or two inputs."""

    input_names: tuple[str, ...]
    cell: Array  # (rows,) integer codes below `cell_count`
    cell_count: int
    basis: Array | None = None  # (rows,) multiplies each cell's coefficient; None for a constant


class GroupDifference(NamedTuple):
    size: float  # root mean square difference between the groups along the witness, in SDs of the targets
    p_value: float
    input_names: tuple[str, ...]  # inputs of the partition that contributes most to the witness


def build_partitions(inputs: Mapping[str, Array]) -> list[Partition]:
    """Return partitions of the rows from coarse to fine. `inputs` are of shape (rows,), the most important first."""
    by_input = [list(_bin_input(name, values)) for name, values in inputs.items() if np.ptp(values)]
    row_count = len(next(iter(inputs.values())))
    partitions = [partition for resolutions in by_input for partition in resolutions]
    pairs = [
        (first[:resolution_count][-1], second[:resolution_count][-1])
        for resolution_count, input_count in enumerate(tuning.WITNESS_PAIRED_INPUTS, 1)
        for first, second in combinations(by_input[:input_count], 2)
        if resolution_count <= max(len(first), len(second))
    ]
    crossed = [
        Partition(
            left.input_names + right.input_names,
            left.cell * right.cell_count + right.cell,
            left.cell_count * right.cell_count,
        )
        for left, right in pairs
    ]
    ordered = sorted([*partitions, *crossed], key=lambda partition: partition.cell_count)
    max_cells = row_count / (2 * tuning.MIN_PATTERN_ROWS)
    constant = Partition((), np.zeros(row_count, dtype=np.intp), 1)
    # A trend has one degree of freedom, so it detects a weak monotone effect that bins miss.
    trends = [
        constant._replace(input_names=(name,), basis=(values - values.mean()).clip(-3 * sd, 3 * sd) / sd)
        for name, values in inputs.items()
        if np.ptp(values) and (sd := values.std())
    ]
    return [constant, *trends, *(partition for partition in ordered if partition.cell_count <= max_cells)]


def _bin_input(name: str, values: Array) -> Iterator[Partition]:
    """Yield quantile bins at each of `tuning.WITNESS_BINS`, until every distinct value has its own bin."""
    _, code, counts = np.unique(values, return_inverse=True, return_counts=True)
    midrank = (np.cumsum(counts) - counts / 2) / len(values)
    for bin_count in tuning.WITNESS_BINS:
        if len(counts) <= bin_count:
            yield Partition((name,), code, len(counts))
            return
        yield Partition((name,), (midrank * bin_count).astype(np.intp)[code], bin_count)


def measure_group_difference(
    targets: Array, in_group: Array, partitions: list[Partition], weights: Array, unit: Array, fold: Array
) -> GroupDifference:
    """Test whether `targets`, of shape (targets, rows) and variance 1, differ by `in_group` within `partitions`.

    The other arrays have shape (rows,): sampling `weights`, the independent `unit`, and that unit's `fold`, 0 or 1.
    """
    covariance, group_variance, witness_norm = np.zeros((3, len(unit)))
    gains = np.zeros(len(partitions))
    for held_out_fold in (0, 1):
        train = np.flatnonzero(fold != held_out_fold)
        test = np.flatnonzero(fold == held_out_fold)
        if not len(train) or not len(test):
            return GroupDifference(0.0, 1.0, ())
        residuals, group_residual = _compute_residuals(targets, in_group, partitions, weights, train)
        witness, fold_gains = _fit_cell_slopes(residuals, group_residual, partitions, weights, train)
        gains += fold_gains
        covariance[test] = (weights * group_residual * (residuals * witness).sum(axis=0))[test]
        group_variance[test] = (weights * group_residual**2)[test]
        witness_norm[test] = (witness**2).sum(axis=0)[test]
    if covariance.sum() <= 0:
        return GroupDifference(0.0, 1.0, ())
    size = covariance.sum() / np.sqrt(group_variance.sum() * (group_variance @ witness_norm))
    by_unit = np.bincount(unit, covariance)[np.unique(unit)]
    return GroupDifference(float(size), _compute_p_value(by_unit), partitions[gains.argmax()].input_names)


def _compute_residuals(
    targets: Array, in_group: Array, partitions: list[Partition], weights: Array, train: Array
) -> tuple[Array, Array]:
    """Return all rows' residuals of `targets` and of `in_group`, from regressions fitted on the `train` rows.

    The group is regressed only on inputs that predict a target, since adjusting for any other only costs power. It is
    constant within a person, so it gets only coarse partitions, which do not overfit it.
    """
    ones = np.ones(len(weights))
    means, gains = _fit_cell_slopes(targets, ones, partitions, weights, train)
    predictors = {name for index in np.flatnonzero(gains) for name in partitions[index].input_names}
    coarse = [
        partition
        for partition in partitions
        if partition.cell_count <= tuning.WITNESS_GROUP_CELLS and predictors.issuperset(partition.input_names)
    ]
    share = np.average(in_group[train], weights=weights[train])
    propensity = share + _fit_cell_slopes((in_group - share)[None], ones, coarse, weights, train)[0][0]
    return targets - means, in_group - propensity.clip(0, 1)


def _compute_p_value(by_unit: Array) -> float:
    """Return the one-sided p-value of the units' contributions, with Satterthwaite's degrees of freedom.

    Each fold's witness is fitted on the other fold, so their statistics are correlated, which at most doubles the
    variance.
    """
    scaled = by_unit / np.abs(by_unit).max()
    t = scaled.sum() / (np.sqrt(2 * len(scaled)) * scaled.std(ddof=1) + 1e-12)
    degrees_of_freedom = (scaled**2).sum() ** 2 / (scaled**4).sum()
    return float(stdtr(max(degrees_of_freedom - 1, 1), -t))


@cache
def _compute_critical_value(degrees_of_freedom: int, level: float) -> float:
    return float(chdtri(degrees_of_freedom, level))


def _sum_by_cell(cell: Array, values: Array, cell_count: int) -> Array:
    """Return the sum of `values` in each cell. With a single cell, a plain sum is several times as fast."""
    return values.sum(keepdims=True) if cell_count == 1 else np.bincount(cell, values, cell_count)


def _fit_cell_slopes(
    targets: Array, regressor: Array, partitions: list[Partition], weights: Array, train: Array
) -> tuple[Array, Array]:
    """Fit targets = slope(inputs) * regressor on the `train` rows, by one stagewise pass through the partitions.

    A partition adds its cells' slopes, shrunk by James-Stein, for each target whose chi-squared statistic is
    significant at `tuning.WITNESS_LEVEL`. Return the slopes of all rows, of the shape of `targets`, and each
    partition's chi-squared statistic in excess of its degrees of freedom.
    """
    slopes = np.zeros(targets.shape)
    gains = np.zeros(len(partitions))
    weighted = (weights * regressor)[train]
    information = weighted * regressor[train]
    squares = weighted**2
    scores = targets.take(train, axis=1) * weighted
    variances = targets[:, train].var(axis=1) + 1e-12
    for index, partition in enumerate(partitions):
        cell = partition.cell[train]
        basis = 1.0 if partition.basis is None else partition.basis[train]
        projected = scores if partition.basis is None else scores * basis
        sums = np.array([_sum_by_cell(cell, score, partition.cell_count) for score in projected])
        cell_squares = _sum_by_cell(
            cell, squares if partition.basis is None else squares * basis**2, partition.cell_count
        )
        degrees_of_freedom = max(int(np.count_nonzero(cell_squares)), 1)
        statistics = sums**2 @ (1 / (cell_squares + 1e-100)) / variances
        for target in np.flatnonzero(statistics > _compute_critical_value(degrees_of_freedom, tuning.WITNESS_LEVEL)):
            # One average row is added to each cell, so that a cell with a regressor near 0 gets no extreme slope.
            cell_information = np.bincount(cell, information * basis**2, partition.cell_count) + information.mean()
            coefficients = sums[target] / cell_information * (1 - degrees_of_freedom / statistics[target])
            step = coefficients[partition.cell] * (1.0 if partition.basis is None else partition.basis)
            slopes[target] += step
            scores[target] -= step[train] * information
            gains[index] += statistics[target] - degrees_of_freedom
    return slopes, gains
