"""Weighted least squares on a design, factored once so that cross-validation and resamples are cheap."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.linalg.lapack import dgetrf, dgetrs

from cfstat import tuning
from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.formula import Design
from cfstat.learners.base import PredictionInputs
from cfstat.learners.linear_algebra import compute_qr, multiply_matrices
from cfstat.limits import BLOCK_ROWS

_ALIASING_TOLERANCE = 1e-10  # a column is aliased if its residual on earlier columns has a smaller relative norm
_EQUATION_CACHE_SIZE = 4  # sufficient for the folds on which noise models are compared
# up to this count, predicting every row in every cell is faster than gathering coefficients by row
_MAX_DENSE_CELLS = 24


@dataclass(frozen=True, eq=False)
class LinearPredictor:
    """A design and its coefficients. `bounds` clips predictions so that a nonlinear recursion cannot diverge."""

    design: Design
    coefficients: Array  # (columns,), 0 where aliased
    bounds: tuple[float, float] | None = None

    @cached_property
    def cell_coefficients(self) -> Array:
        """The coefficients of the design's basis in each cell of z and action, of shape (cells, basis columns)."""
        index = self.design.basis_index
        return (self.design.cell_weights * self.coefficients) @ (index[:, None] == np.arange(index.max() + 1))

    def predict(self, inputs: PredictionInputs) -> Array:
        basis, cell = inputs.get_basis(self.design)
        if len(self.cell_coefficients) > _MAX_DENSE_CELLS:
            predicted = np.einsum("ij,ij->j", self.cell_coefficients.T.take(cell, axis=1), basis)
        else:
            predicted = (self.cell_coefficients @ basis).take(
                inputs.get_or_compute(self.design.with_action, self._locate_cells)
            )
        return self.clip_to_bounds(predicted)

    def clip_to_bounds(self, predicted: Array) -> Array:
        return predicted if self.bounds is None else np.minimum(np.maximum(predicted, self.bounds[0]), self.bounds[1])

    def _locate_cells(self, observations: ObservationBatch) -> Array:
        """Return the index of each row's own cell in a flattened table of shape (cells, rows)."""
        return self.design.compute_cell_index(observations) * len(observations) + np.arange(len(observations))


class Solution(NamedTuple):
    coordinates: Array
    smoothing_strength: float  # multiplier of the smoothing penalty


class NormalEquations:
    """LU-factored normal equations. In the null space of `gram`, the solution takes the value of `fallback`."""

    def __init__(self, gram: Array) -> None:
        # Call LAPACK directly: on small systems, argument validation dominates scipy's lu_factor and lu_solve.
        self._jitter = 1e-12 * np.trace(gram) / max(len(gram), 1) + 1e-300
        self._factors = dgetrf(gram + self._jitter * np.eye(len(gram)))[:2] if len(gram) else None

    def solve(self, moment: Array, fallback: Array | float = 0.0) -> Array:
        right_hand_side = moment + self._jitter * fallback
        return right_hand_side if self._factors is None else np.asarray(dgetrs(*self._factors, right_hand_side)[0])


class FactoredRegression:
    """Minimises sum(w m (y - X b)^2) + strength * |S b|^2 on fixed rows.

    w are the sampling weights, m the row weights of one fold or resample, and |S b|^2 the roughness of any bend().
    With the QR decomposition [sqrt(w) X; S] = [Q1; Q2] R and coordinates c = R b, rotated so that Q2'Q2 is diagonal,

        (Q1' diag(m) Q1 + strength * Q2'Q2) c = Q1' (m sqrt(w) y),

    which is well conditioned whatever X is. X is never formed: within a cell of z and action it is a linear map of
    the few basis columns, so each cell's basis is factored, and then the stacked triangles (tall-and-skinny QR).
    """

    def __init__(self, design: Design, observations: ObservationBatch, weights: Array, smoothing: float = 1.0) -> None:
        self.design = design
        self.row_count = len(observations)
        self.weights = weights
        self._smoothing = smoothing
        cell = design.compute_cell_index(observations)
        basis = design.evaluate_basis(observations) if len(observations) <= BLOCK_ROWS else None
        order = np.argsort(cell.astype(np.uint16), kind="stable")
        self._cells: list[tuple[Array, Array, slice]] = []
        self._fold_cache: tuple[tuple[int, float] | None, list[NormalEquations]] = None, []
        self._equation_cache: dict[tuple[int, float], NormalEquations] = {}
        triangles = []
        start = 0
        for cell_index, cell_rows in enumerate(np.split(order, np.cumsum(np.bincount(cell))[:-1])):
            for index in (cell_rows[offset : offset + BLOCK_ROWS] for offset in range(0, len(cell_rows), BLOCK_ROWS)):
                block = design.evaluate_basis(observations.take(index)) if basis is None else basis.take(index, axis=1)
                sqrt_weights = np.sqrt(weights[index])
                q, r = compute_qr((block * sqrt_weights).T)
                triangles.append(r[:, design.basis_index] * design.cell_weights[cell_index])
                self._cells.append((index, np.divide(q.T, sqrt_weights, order="C"), slice(start, start + len(r))))
                start += len(r)
        if design.is_penalised.any() and smoothing:
            roughness = 1.0 * (np.flatnonzero(design.is_penalised)[:, None] == design.basis_index)
            triangles += [roughness * cell_weights for cell_weights in design.cell_weights]
        self.estimable_columns, rotation, triangle = _select_independent_columns(np.vstack(triangles))
        self.rank = len(self.estimable_columns)
        self._rotation = rotation[:start]
        self._to_coefficients = np.linalg.inv(triangle)
        self._prior_precision = np.zeros(self.rank)  # the diagonal of Q2'Q2, which equals I - Q1'Q1
        self.is_smoothed = len(rotation) > start
        if self.is_smoothed:
            self._prior_precision, eigenvectors = np.linalg.eigh(rotation[start:].T @ rotation[start:])
            self._rotation = self._rotation @ eigenvectors
            self._to_coefficients = self._to_coefficients @ eigenvectors

    def fit(self, response: Array, row_weights: Array | None = None) -> LinearPredictor:
        return self.build_predictor(self.solve(response, row_weights), response)

    def compute_gram(self, row_weights: Array, strength: float = 1.0) -> Array:
        """Return the left-hand side of the normal equations under `row_weights`, shape (rank, rank)."""
        weights = row_weights * self.weights
        blocks = []
        for index, q, segment in self._cells:
            block_weights = weights.take(index)
            scaled = (
                q * np.sqrt(block_weights)
                if block_weights.all()
                else q.take(nonzero := np.flatnonzero(block_weights), axis=1) * np.sqrt(block_weights[nonzero])
            )
            blocks.append(multiply_matrices(scaled, scaled.T) @ self._rotation[segment])
        return self._rotation.T @ np.vstack(blocks) + np.diag(self._prior_precision * strength * row_weights.mean())

    def compute_moment(self, values: Array) -> Array:
        """Return the right-hand side of the normal equations for `values` of shape (rows,) or (rows, targets)."""
        values = values.T * self.weights
        return self._rotation.T @ np.concatenate([q.dot(values.take(index, axis=-1).T) for index, q, _ in self._cells])

    def compute_binned_moments(self, values: Array, bins: Array, bin_count: int) -> Array:
        """Return the moment of `values` within each of the `bins`, shape (rank, bin_count)."""
        parts = []
        values = values * self.weights
        for index, q, _ in self._cells:
            flat_indices = bin_count * np.arange(len(q))[:, None] + bins[index]
            parts.append(
                np.bincount(flat_indices.ravel(), (q * values[index]).ravel(), bin_count * len(q)).reshape(
                    -1, bin_count
                )
            )
        return self._rotation.T @ np.concatenate(parts)

    def compute_fitted_values(self, coordinates: Array) -> Array:
        """Return the fitted values of the training rows for `coordinates` of shape (rank,) or (rank, targets)."""
        rotated = self._rotation @ coordinates
        fitted = np.empty((self.row_count, *coordinates.shape[1:]))
        for index, q, segment in self._cells:
            fitted[index] = q.T @ rotated[segment]
        return fitted

    def solve(self, response: Array, row_weights: Array | None = None) -> Array:
        """Return the coordinates of the fit to `response`, shape (rank,), optionally under `row_weights`."""
        full_solution = self.solve_full_sample(response)
        return full_solution.coordinates if row_weights is None else self.refit(response, full_solution, row_weights)

    def solve_full_sample(self, response: Array) -> Solution:
        """Return the coordinates and smoothing strength of the fit to `response` on all rows."""
        moment = self.compute_moment(response)
        strength = self._select_strength(response, moment)
        return Solution(moment / (1 + (strength - 1) * self._prior_precision), strength)

    def refit(self, response: Array, full_solution: Solution, row_weights: Array) -> Array:
        """Return the coordinates under `row_weights`, with the smoothing strength of `full_solution`."""
        key = hash(row_weights.tobytes()), full_solution.smoothing_strength
        # the factorisation is shared between responses
        if (equations := (cache := self._equation_cache).get(key)) is None:
            equations = NormalEquations(self.compute_gram(row_weights, full_solution.smoothing_strength))
            self._equation_cache = dict([*cache.items(), (key, equations)][-_EQUATION_CACHE_SIZE:])
        return equations.solve(self.compute_moment(response * row_weights), full_solution.coordinates)

    def _select_strength(self, response: Array, moment: Array) -> float:
        """Return the smoothing strength that maximises the marginal likelihood (Wahba 1985), times `smoothing`.

        With prior precision p and data precision d = 1 - p, a moment is N(0, s^2 d (1 + d / (strength p))).
        """
        is_penalised = (self._prior_precision > 1e-12) & (self._prior_precision < 1 - 1e-9)
        if not is_penalised.any():
            return 1.0
        residuals = response - self.compute_fitted_values(moment / np.maximum(1 - self._prior_precision, 1e-9))
        variance = self.weights @ residuals**2 / max(self.row_count - self.rank, 1) + 1e-300
        prior = self._prior_precision[is_penalised]
        inflation = 1 + (1 - prior) / (prior * tuning.SMOOTHING_GRID[:, None])
        deviance = np.log(inflation) + moment[is_penalised] ** 2 / (variance * (1 - prior) * inflation)
        return self._smoothing * float(tuning.SMOOTHING_GRID[deviance.sum(axis=1).argmin()])

    def compute_held_out_residuals(self, response: Array, fold: Array, precision: Array | None = None) -> Array:
        """Return each row's residual under the fit that excludes its `fold`, shape (rows,)."""
        precision = np.ones(self.row_count) if precision is None else precision
        fold_weights = precision * (fold == np.arange(fold.max() + 1)[:, None])
        # Sum the training folds directly: subtracting from the total leaves rounding error where only the held-out fold
        # has rows.
        training_masks = 1 - np.eye(len(fold_weights)) if len(fold_weights) > 1 else np.ones((1, 1))
        key = (
            hash((fold.tobytes(), precision.tobytes())),
            self.solve_full_sample(response).smoothing_strength if self.is_smoothed else 1.0,
        )
        if (cached := self._fold_cache)[0] != key:  # the factorisations are shared between responses
            grams = np.array([self.compute_gram(weights, key[1]) for weights in fold_weights])
            self._fold_cache = cached = key, [NormalEquations(gram) for gram in np.tensordot(training_masks, grams, 1)]
        fallback, *moments = self.compute_moment(
            np.vstack([np.full(self.row_count, response.mean()), training_masks @ fold_weights * response]).T
        ).T
        fits = [equations.solve(moment, fallback) for equations, moment in zip(cached[1], moments)]
        return response - self.compute_fitted_values(np.array(fits).T)[np.arange(self.row_count), fold]

    def build_predictor(self, coordinates: Array, response: Array | None = None) -> LinearPredictor:
        """Return the predictor for `coordinates`; if the design is nonlinear, bound it near the range of `response`."""
        coefficients = np.zeros(len(self.design.names))
        coefficients[self.estimable_columns] = self._to_coefficients @ coordinates
        if response is None or not self.design.is_curved:
            return LinearPredictor(self.design, coefficients)
        low = float(response.min())
        high = float(response.max())
        margin = (high - low) * tuning.EXTRAPOLATION_MARGIN
        return LinearPredictor(self.design, coefficients, (low - margin, high + margin))

    def compute_penalty(self, response: Array) -> Array:
        """Return the smoothing penalty on each coordinate for `response`, shape (rank,)."""
        return np.maximum(self._prior_precision, 0) * self._select_strength(response, self.compute_moment(response))


@dataclass(frozen=True, eq=False)
class OrthonormalDesign:
    """A regression's orthonormal columns, scaled to a mean square of 1, for a fit by maximum likelihood."""

    regression: FactoredRegression

    @property
    def weights(self) -> Array:
        return self.regression.weights

    @property
    def column_count(self) -> int:
        return self.regression.rank

    def multiply(self, coefficients: Array) -> Array:
        return self.regression.compute_fitted_values(coefficients * self._sqrt_row_count)

    def compute_moment(self, values: Array) -> Array:
        return self.regression.compute_moment(values) * self._sqrt_row_count

    def compute_binned_moments(self, values: Array, bins: Array, bin_count: int) -> Array:
        return self.regression.compute_binned_moments(values, bins, bin_count) * self._sqrt_row_count

    def compute_gram(self, row_weights: Array) -> Array:
        return self.regression.compute_gram(row_weights, 0.0) * self.regression.row_count

    def build_predictor(self, coefficients: Array) -> LinearPredictor:
        return self.regression.build_predictor(coefficients * self._sqrt_row_count)

    def compute_penalty(self, response: Array) -> Array:
        """Return the ridge penalty on the coefficients that equals the bend() smoothing selected for `response`."""
        return self.regression.compute_penalty(response) * self.regression.row_count

    @property
    def _sqrt_row_count(self) -> float:
        return float(np.sqrt(self.regression.row_count))


def _select_independent_columns(matrix: Array) -> tuple[Array, Array, Array]:
    """Return the indices of the linearly independent columns, selected as R's lm does, and their Q and R factors."""
    norms = np.linalg.norm(matrix, axis=0)
    kept_indices = np.arange(matrix.shape[1])
    q, r = compute_qr(matrix)
    if len(r) == len(kept_indices) and (np.abs(np.diag(r)) > _ALIASING_TOLERANCE * norms).all():
        return kept_indices, q, r
    orthonormal_basis = np.empty((min(matrix.shape), len(matrix)))
    independent: list[int] = []
    for column_index, column in enumerate(matrix.T):
        current_basis = orthonormal_basis[: len(independent)]
        for _ in range(2):  # one pass of Gram-Schmidt loses orthogonality
            column = column - (current_basis @ column) @ current_basis
        residual_norm = np.linalg.norm(column)
        if residual_norm > _ALIASING_TOLERANCE * norms[column_index] and len(independent) < len(orthonormal_basis):
            orthonormal_basis[len(independent)] = column / residual_norm
            independent.append(column_index)
    kept_indices = np.array(independent, dtype=np.intp)
    q, r = compute_qr(matrix[:, kept_indices])
    return kept_indices, q, r
