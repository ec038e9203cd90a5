"""The training statistics that a policy stores: for each measure and group, a regression and its covariance."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cfstat import tuning
from cfstat.core.errors import DataError
from cfstat.core.random import create_rng
from cfstat.data import Panel
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.drift.adjustment import CovariateAdjustment
from cfstat.drift.measures import ENTRY_KINDS, Measure, compute_measures
from cfstat.limits import MIN_CLUSTERS
from cfstat.transitions import TransitionFit


@dataclass(frozen=True, eq=False)
class ReferenceRegression:
    """The regression of one measure in the training table. All statistics of a group with too few people are 0."""

    kind: str
    name: str
    label: str
    scale: float  # the measure's standard deviation
    is_covered: Array  # (groups, actions, or else 1): True where there are enough people
    coefficients: Array  # (groups, columns)
    covariance_factor: Array  # (any, groups, columns): its cross-product is the coefficients' covariance
    variance: Array  # (groups,) of the residuals
    effective_row_counts: Array  # (groups,) Kish's effective number
    degrees_of_freedom: Array  # (groups,)

    def has_shape(self, group_count: int, cell_count: int, column_count: int) -> bool:
        """Return True if all arrays are finite, and have the shapes that these counts imply."""
        by_group = self.variance, self.effective_row_counts, self.degrees_of_freedom
        return (
            (self.is_covered.shape, self.is_covered.dtype) == ((group_count, cell_count), bool)
            and self.coefficients.shape == self.covariance_factor.shape[1:] == (group_count, column_count)
            and all(array.shape == (group_count,) for array in by_group)
            and all(
                np.isfinite(array).all() for array in (self.scale, self.coefficients, self.covariance_factor, *by_group)
            )
        )


@dataclass(frozen=True, eq=False)
class DriftBaseline:
    """The `references` of all measures in a training table, and the `adjustment` that they share."""

    adjustment: CovariateAdjustment
    references: tuple[ReferenceRegression, ...]
    information: Array  # (groups, columns, columns): the penalised X'WX of the training decisions

    @classmethod
    def from_panel(cls, panel: Panel, fit: TransitionFit | None, seed: int) -> DriftBaseline:
        """Fit the references on `panel`, with residuals under `fit` if one is given. `seed` draws the folds."""
        rows, measures = compute_measures(panel, fit, seed)
        adjustment = CovariateAdjustment.from_trajectories(rows, panel.schema)
        table = DriftDesign(rows, panel.schema, adjustment)
        fold = rows.sampling_design.assign_folds(tuning.DRIFT_JACKKNIFE_FOLDS, create_rng(seed, "jackknife"))
        measures_by_rows: dict[tuple[bool, bool, bytes], list[Measure]] = {}
        for measure in measures:  # measures on the same rows share their cross-products
            measures_by_rows.setdefault(
                (measure.kind == "group", measure.kind in ENTRY_KINDS, measure.row_index.tobytes()), []
            ).append(measure)
        # Training residuals are orthogonal to the fit's flexible terms, so the largest penalty would hide their error.
        ridges = (
            tuning.DRIFT_NONLINEAR_RIDGES[:-1]
            if fit is not None and _has_flexible_terms(fit)
            else tuning.DRIFT_NONLINEAR_RIDGES
        )
        batches = (_fit_references(table, batch, fold, ridges) for batch in measures_by_rows.values())
        return cls(
            adjustment, tuple(reference for batch in batches for reference in batch), _compute_information(table)
        )

    def build_design(self, rows: Trajectories, schema: Schema) -> DriftDesign:
        """Return the `DriftDesign` of later `rows` under the training standardisation, and validate the stored
        shapes.
        """
        try:
            table = DriftDesign(rows, schema, self.adjustment)
            group_count, _, column_count = table.get_shape("residual")
            is_valid = np.linalg.cholesky(self.information).shape == (group_count, column_count, column_count)
            if is_valid and all(reference.has_shape(*table.get_shape(reference.kind)) for reference in self.references):
                return table
        except ValueError:
            pass
        raise DataError("The policy's baseline is damaged: its arrays do not match its schema. Fit the policy again.")


class DriftDesign:
    """The rows of a table, with their adjustment design matrix."""

    def __init__(self, rows: Trajectories, schema: Schema, adjustment: CovariateAdjustment) -> None:
        self.rows = rows
        self.schema = schema
        self.design, self.is_nonlinear = adjustment.build_design_matrix(rows, schema)

    def get_shape(self, kind: str) -> tuple[int, int, int]:
        """Return the counts of groups, of cells in each group, and of design columns, for a measure of this `kind`."""
        group_count = 1 if kind == "group" else len(self.schema.levels)
        return (
            (group_count, 1, 1)
            if kind in ENTRY_KINDS
            else (group_count, len(self.schema.actions), len(self.is_nonlinear))
        )

    def get_regression_inputs(self, measure: Measure) -> tuple[Array, Array, Array]:
        """Return the group code, the cell code and the design row of each value of `measure`."""
        row = measure.row_index
        observations = self.rows.observations
        zeros = np.zeros(len(measure.row_index), dtype=np.intp)
        group = zeros if measure.kind == "group" else observations.z[row]
        if measure.kind in ENTRY_KINDS:
            return group, zeros, np.ones((len(row), 1))
        return group, observations.action[row], self.design[row]


def compute_effective_size(weights: Array) -> float:
    """Return Kish's effective sample size for `weights`."""
    return float(weights.sum() ** 2 / (weights @ weights))


def has_enough_people(rows: Trajectories, person: Array, min_people: int | None = None) -> bool:
    """Return True if `person` holds at least `min_people` distinct people, in enough clusters for a test."""
    min_people = tuning.DRIFT_MIN_GROUP_SIZE if min_people is None else min_people
    people = np.flatnonzero(np.bincount(person))
    return len(people) >= min_people and len(np.unique(rows.sampling_design.unit_index[people])) >= MIN_CLUSTERS // 2


def _find_covered_cells(rows: Trajectories, person: Array, cell: Array, cell_count: int) -> tuple[Array, Array]:
    """Return masks of the cells with enough people and of their rows. Both are all False if the group is too small."""
    covered = np.array(
        [
            has_enough_people(rows, person[cell == code], tuning.DRIFT_MIN_PEOPLE_PER_ACTION)
            for code in range(cell_count)
        ]
    )
    covered &= has_enough_people(rows, person[covered[cell]])
    return covered, covered[cell]


def _compute_information(table: DriftDesign) -> Array:
    """Return the penalised X'WX of each group's covered decisions, in shape (groups, columns, columns)."""
    rows = table.rows
    matrices = []
    for code in range(len(table.schema.levels)):
        index = np.flatnonzero(rows.is_complete & rows.has_action & (rows.observations.z == code))
        index = index[
            _find_covered_cells(rows, rows.person[index], rows.observations.action[index], len(table.schema.actions))[1]
        ]
        design = table.design[index] * np.sqrt(rows.sampling_design.weights[rows.person[index], None])
        matrices.append(
            design.T @ design
            + np.diag(np.where(table.is_nonlinear, tuning.DRIFT_NONLINEAR_RIDGES[1], tuning.DRIFT_LINEAR_RIDGE))
        )
    return np.array(matrices)


def _has_flexible_terms(fit: TransitionFit) -> bool:
    """Return True if a state model of `fit` has history features, a learner, or nonlinear terms."""
    model = fit.models[0]
    states = (mean for mean in fit.mean_fits if mean.response != fit.schema.reward)
    return bool(model.history_features or model.ensembles) or any(mean.predictor.design.is_curved for mean in states)


def _fit_references(
    table: DriftDesign, measures: list[Measure], fold: Array, ridges: Sequence[float]
) -> list[ReferenceRegression]:
    """Fit a ridge regression of each measure within each group, with a jackknife covariance over `fold`.

    All groups share the folds, which preserves the covariance between groups in the same clusters.
    """
    rows = table.rows
    first_measure = measures[0]
    group_count, cell_count, column_count = table.get_shape(first_measure.kind)
    group, cell, design = table.get_regression_inputs(first_measure)
    person = rows.person[first_measure.row_index]
    values = np.column_stack([measure.values for measure in measures])
    weights = rows.sampling_design.weights[person]
    linear_penalties = np.where(np.arange(column_count) < cell_count, 1e-9, tuning.DRIFT_LINEAR_RIDGE)
    penalties = np.unique(
        [np.where(table.is_nonlinear[:column_count], ridge, linear_penalties) for ridge in ridges], axis=0
    )
    centre = np.average(values, axis=0, weights=weights)
    scale = np.sqrt(np.average((values - centre) ** 2, axis=0, weights=weights))
    covered = np.zeros((group_count, cell_count), dtype=bool)
    coefficients = np.zeros((group_count, column_count, len(measures)))
    fold_deviations = np.zeros((tuning.DRIFT_JACKKNIFE_FOLDS, *coefficients.shape))
    variance = np.zeros((group_count, len(measures)))
    effective_sizes, degrees_of_freedom = np.zeros((2, group_count))
    for code in range(group_count):
        index = np.flatnonzero(group == code)
        covered[code], is_covered = _find_covered_cells(rows, person[index], cell[index], cell_count)
        if not len(index := index[is_covered]):
            continue
        index = index[np.argsort(fold[person[index]], kind="stable")]
        augmented = np.hstack([design[index], values[index] - centre]) * np.sqrt(weights[index, None])
        blocks = np.split(
            augmented, np.cumsum(np.bincount(fold[person[index]], minlength=tuning.DRIFT_JACKKNIFE_FOLDS))[:-1]
        )
        solutions = _solve_jackknife(np.array([block[:, :column_count].T @ block for block in blocks]), penalties)
        coefficients[code] = solutions[0]
        fold_deviations[:, code] = solutions[1:] - solutions[0]
        coefficients[code, :cell_count] += centre
        variance[code] = ((augmented[:, column_count:] - augmented[:, :column_count] @ solutions[0]) ** 2).sum(
            axis=0
        ) / weights[index].sum()
        effective_sizes[code] = compute_effective_size(weights[index])
        degrees_of_freedom[code] = max(compute_effective_size(np.bincount(fold[person[index]], weights[index])) - 1, 1)
    # The QR factor has the same cross-product as `fold_deviations`, and discloses no single fold.
    roots = (
        np.linalg.qr(matrix.reshape(tuning.DRIFT_JACKKNIFE_FOLDS, -1), mode="r")
        for matrix in np.moveaxis(fold_deviations, -1, 0)
    )
    return [
        ReferenceRegression(
            *measure[:3],
            float(scale[measure_index]),
            covered,
            coefficients[..., measure_index].copy(),
            np.reshape(root, (-1, group_count, column_count)),
            variance[:, measure_index].copy(),
            effective_sizes,
            degrees_of_freedom,
        )
        for measure_index, (measure, root) in enumerate(zip(measures, roots))
    ]


def _solve_jackknife(products: Array, penalties: Array) -> Array:
    """Return the coefficients on all folds and then without each fold, under the best of `penalties`.

    `products` holds each fold's X'[X Y], in shape (folds, columns, columns + measures).
    """
    column_count = products.shape[1]
    totals = products.sum(axis=0) - np.concatenate([np.zeros_like(products[:1]), products])
    solutions = np.array(
        [
            np.linalg.solve(totals[..., :column_count] + np.diag(penalty), totals[..., column_count:])
            for penalty in penalties
        ]
    )
    # A fold's held-out squared error, less its y'y, is b'X'X b - 2 b'X'y.
    losses = (
        solutions[:, 1:] * (products[..., :column_count] @ solutions[:, 1:] - 2 * products[..., column_count:])
    ).sum(axis=(1, 2))
    return np.take_along_axis(solutions, losses.argmin(axis=0)[None, None, None], axis=0)[0]
