"""The feature map of a linear Q function.

The counterfactual copies of a state are nearly collinear, so they enter as their mean over the worlds, with
nonlinear terms, and as a few principal components of their deviations from that mean. The averaged reward is a sum
over the worlds, so if there are few copies each also gets its own nonlinear terms. A policy that reads z has
separate linear and nonlinear terms for each level.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from cfstat import tuning
from cfstat.data.binning import compute_quantiles
from cfstat.data.history_features import ROW_SOURCE
from cfstat.data.schema import Variable
from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.learners.linear_algebra import multiply_matrices
from cfstat.limits import BLOCK_ROWS

_MAX_FLOAT64_ELEMENTS = 2**27  # 1 GiB
_MAX_BLOCK_ELEMENTS = 2**18  # features that are scored at once, so that they fit in the CPU cache
_MIN_BLOCK_ROWS = 512


def count_categories(variables: tuple[Variable, ...]) -> tuple[int, ...]:
    """Return the category count of each of `variables` that is nominal, and 0 for the others."""
    return tuple(len(variable.labels or ()) if variable.is_nominal else 0 for variable in variables)


def expand_indicators(values: Array, category_counts: tuple[int, ...]) -> Array:
    """Convert `values` from (..., rows, columns) to (..., encoded columns, rows), one-hot encoding nominal columns."""
    values = values.swapaxes(-1, -2)[..., : len(category_counts), :]
    if not any(category_counts):
        return values
    parts = [
        values[..., j : j + 1, :] == np.arange(count)[:, None] if count else values[..., j : j + 1, :]
        for j, count in enumerate(category_counts)
    ]
    return np.concatenate(parts, axis=-2).astype(float)


def _stack_inputs(
    worlds: Array, observations: ObservationBatch, category_counts: tuple[int, ...], covariates: tuple[int, ...]
) -> Array:
    """Stack the encoded states of each world and then the encoded covariates; return shape (inputs, rows)."""
    return np.vstack(
        [
            expand_indicators(worlds, category_counts).reshape(-1, len(observations)),
            expand_indicators(observations.covariates, covariates),
        ]
    )


@dataclass(frozen=True, eq=False)
class QFeatures:
    """A feature map of the inputs u = projection x - centre: 1, linear terms, pairwise products and hinges |u -
    knot|.

    If z is read, the `level_specific` features are repeated for each level. Products and hinges are constant outside
    the training range.
    """

    category_counts: tuple[int, ...]  # category count of each input column: the states, then any history features
    covariate_category_counts: tuple[int, ...]
    projection: Array  # (inputs, numbers)
    centre: Array  # (inputs, 1), as are `low` and `high`
    low: Array
    high: Array
    linear_inputs: Array  # indices of the inputs that enter linearly
    product_pairs: Array  # (2, products)
    hinge_inputs: Array  # the input index of each hinge
    knots: Array  # (hinges, 1)
    level_count: int  # number of levels of z, or 0 if z is not read
    level_specific: Array  # indices of the features that are repeated for each level
    ignored_states: tuple[int, ...] = ()  # the states on which no feature depends

    def __call__(self, worlds: Array, observations: ObservationBatch) -> Array:
        """Return the features, shape (features, rows), for the states `worlds` of shape (worlds, rows, columns)."""
        table = self._compute_common_features(worlds, observations)
        if not self.level_count:
            return table
        level_indicators = observations.z == np.arange(self.level_count)[:, None, None]
        return np.concatenate([table, (level_indicators * table[self.level_specific]).reshape(-1, len(observations))])

    def compute_scores(self, coefficients: Array, worlds: Array, observations: ObservationBatch) -> Array:
        """Return `coefficients @ features`, shape (actions, rows), without building the per-level features."""
        block_size = max(_MAX_BLOCK_ELEMENTS // self.shared_feature_count, _MIN_BLOCK_ROWS)
        if len(observations) > block_size:
            blocks = (slice(start, start + block_size) for start in range(0, len(observations), block_size))
            return np.hstack(
                [self.compute_scores(coefficients, worlds[:, rows], observations.slice_rows(rows)) for rows in blocks]
            )
        table = self._compute_common_features(worlds, observations)
        if not self.level_count:
            return multiply_matrices(coefficients, table)
        level_coefficients = np.repeat(coefficients[None, :, : self.shared_feature_count], self.level_count, axis=0)
        level_coefficients[:, :, self.level_specific] += (
            coefficients[:, self.shared_feature_count :].reshape(len(coefficients), self.level_count, -1).swapaxes(0, 1)
        )
        by_level = level_coefficients.swapaxes(0, 1).reshape(-1, self.shared_feature_count) @ table
        flat_indices = observations.z.astype(np.intp) * len(observations) + np.arange(len(observations))
        return by_level.reshape(len(coefficients), -1).take(flat_indices, axis=1)

    def _compute_common_features(self, worlds: Array, observations: ObservationBatch) -> Array:
        """Return the features that all levels share, shape (`shared_feature_count`, rows)."""
        inputs = (
            self.projection @ _stack_inputs(worlds, observations, self.category_counts, self.covariate_category_counts)
            - self.centre
        )
        clipped = np.minimum(np.maximum(inputs, self.low), self.high)
        table = np.empty((self.shared_feature_count, len(observations)))
        product_start = 1 + len(self.linear_inputs)
        products = table[product_start : product_start + self.product_pairs.shape[1]]
        hinges = table[product_start + self.product_pairs.shape[1] :]
        table[0] = 1
        table[1:product_start] = inputs[self.linear_inputs]
        np.multiply(clipped[self.product_pairs[0]], clipped[self.product_pairs[1]], out=products)
        clipped.take(self.hinge_inputs, axis=0, out=hinges, mode="clip")  # mode="raise" would buffer the output
        np.abs(np.subtract(hinges, self.knots, out=hinges), out=hinges)
        return table

    def build_matrix(self, worlds: Array, observations: ObservationBatch) -> Array:
        """Return the features as `__call__` does, computed in blocks to avoid a second copy of a large table.

        Above _MAX_FLOAT64_ELEMENTS they are stored as float32, which rounds the features but not later arithmetic.
        """
        shape = self.shared_feature_count + self.level_count * len(self.level_specific), len(observations)
        table = np.empty(shape, dtype=float if shape[0] * shape[1] <= _MAX_FLOAT64_ELEMENTS else np.float32)
        for start in range(0, len(observations), BLOCK_ROWS):
            index = np.arange(start, min(start + BLOCK_ROWS, len(observations)))
            table[:, start : start + BLOCK_ROWS] = self(worlds[:, start : start + BLOCK_ROWS], observations.take(index))
        return table

    @property
    def shared_feature_count(self) -> int:
        """The number of features that precede the per-level features."""
        return 1 + len(self.linear_inputs) + self.product_pairs.shape[1] + len(self.hinge_inputs)

    @property
    def learner_features(self) -> Array:
        """The indices of the features passed to a flexible learner: the linear terms and the level indicators."""
        return np.r_[
            1 : 1 + len(self.linear_inputs),
            self.shared_feature_count + len(self.level_specific) * np.arange(self.level_count),
        ]


def fit_features(
    worlds: Array,
    observations: ObservationBatch,
    weights: Array,
    world_weights: Array,
    category_counts: tuple[tuple[int, ...], tuple[int, ...]],
    level_count: int = 0,
    sources: tuple[int, ...] = (),
    ignored: tuple[int, ...] = (),
) -> tuple[QFeatures, Array]:
    """Fit the feature map; return it with each feature's penalty group for `ActionRidge`.

    `weights` has one value per row and `world_weights` one per world.
    `category_counts` holds the category counts of the states and of
    the covariates. History features, whose source states are `sources`, follow the states and enter linearly. A row
    counter is excluded.
    """
    state_count = len(category_counts[0])
    columns = category_counts[0] + (0,) * len(sources)
    raw_inputs = _stack_inputs(worlds, observations, columns, category_counts[1])
    state_index, covariate_index = (
        np.repeat(np.arange(len(counts)), np.maximum(counts, 1).astype(int)) for counts in (columns, category_counts[1])
    )
    identity = np.eye(len(raw_inputs))
    copies = identity[: len(world_weights) * len(state_index)].reshape(len(world_weights), len(state_index), -1)
    mean = np.tensordot(world_weights, copies, 1)
    is_read = ~np.isin(np.r_[:state_count, sources].astype(int)[state_index], (*ignored, ROW_SOURCE))
    centre = raw_inputs @ weights / weights.sum()
    centred = raw_inputs - centre[:, None]

    def compute_sd(projections: Array) -> Array:
        """Return the SD of each of `projections`; infinity for a constant, so that scaling sets it to 0."""
        sd = np.sqrt((projections @ centred) ** 2 @ weights / weights.sum())
        return np.where(sd > 1e-12 * np.abs(projections @ centre), sd, np.inf)[..., None]

    is_current = np.r_[state_index < state_count, np.ones(len(covariate_index), dtype=bool)]
    base_projection = np.vstack([mean, identity[copies[..., 0].size :]])
    variable_index = np.r_[state_index, len(columns) + covariate_index]
    base_projection = (
        base_projection / compute_sd(base_projection) * np.r_[is_read, np.ones(len(covariate_index))][:, None]
    )
    deviations = ((copies - mean) / compute_sd(mean) * np.sqrt(world_weights)[:, None, None])[
        :, is_read & (state_index < state_count)
    ]
    deviations = deviations.reshape(-1, len(raw_inputs))
    variances, directions = np.linalg.eigh(np.atleast_2d(np.cov(deviations @ centred, aweights=weights, ddof=0)))
    components = (
        (directions[:, variances > 1e-8].T @ deviations)[-tuning.MAX_STATE_COPIES :] if len(deviations) else deviations
    )
    copy_projection = copies[world_weights > 0][:, is_read & (state_index < state_count)].reshape(-1, len(raw_inputs))
    copy_projection = (copy_projection / compute_sd(copy_projection))[
        : len(copy_projection) if len(world_weights) > 1 and len(copy_projection) <= tuning.MAX_STATE_COPIES else 0
    ]
    projection = np.vstack([base_projection, components, copy_projection])
    inputs = projection @ centred
    first_copy = len(base_projection) + len(components)
    low = inputs.min(axis=1, keepdims=True)
    high = inputs.max(axis=1, keepdims=True)

    is_smooth = ((inputs > low + 1e-9) & (inputs < high - 1e-9)).any(axis=1)
    current_inputs = [j for j in np.flatnonzero(is_current) if base_projection[j].any()]
    nonlinear_inputs = [j for j in (*current_inputs, *range(first_copy, len(inputs))) if is_smooth[j]]
    products = [(i, j) for i, j in combinations(current_inputs, 2) if variable_index[i] != variable_index[j]] * (
        len(current_inputs) <= tuning.MAX_STATE_COPIES
    )
    linear_inputs = [j for j in range(first_copy) if projection[j].any()]
    pairs = [*((j, j) for j in nonlinear_inputs), *products]
    # Each action and level has its own coefficients. If there are too few rows, first reduce the number of knots, and
    # then let only the linear terms in current values differ by level.
    max_feature_count = len(observations) / (
        tuning.ROWS_PER_COLUMN * max(int(observations.action.max()) + 1, 1) * (1 + level_count)
    )
    spare_feature_count = max_feature_count - len(linear_inputs) - len(pairs)
    knot_count = int(np.clip(spare_feature_count // max(len(nonlinear_inputs), 1), 0, tuning.Q_KNOTS))
    knots = {
        j: np.unique(compute_quantiles(inputs[j], (np.arange(knot_count) + 1 / 2) / max(knot_count, 1), weights))
        for j in nonlinear_inputs
    }
    hinges = [(j, knot) for j in nonlinear_inputs for knot in knots[j] if low[j] < knot < high[j]]

    # Penalty groups: one linear and one nonlinear per variable, one for all components, and one for all products.
    group_offset = len(inputs) + len(raw_inputs) + 1
    groups = np.array(
        [0, *(1 + variable_index[j] if j < len(base_projection) else -group_offset for j in linear_inputs)]
        + [-1 - i if i == j else -group_offset - 1 for i, j in pairs]
        + [-1 - j for j, _ in hinges]
    )
    crossed = np.arange(len(groups) if level_count else 0)
    if level_count and spare_feature_count < 0:
        crossed = np.flatnonzero([True, *(j in current_inputs for j in linear_inputs)])
    level_groups = np.where(groups >= 0, groups + group_offset + 2, groups - group_offset - 2)[crossed]
    features = QFeatures(
        columns,
        category_counts[1],
        projection,
        projection @ centre[:, None],
        low,
        high,
        np.array(linear_inputs, dtype=np.intp),
        np.array(pairs, dtype=np.intp).reshape(-1, 2).T,
        np.array([j for j, _ in hinges], dtype=np.intp),
        np.array([knot for _, knot in hinges]).reshape(-1, 1),
        level_count,
        crossed,
        ignored,
    )
    return features, np.concatenate([groups, np.tile(level_groups, level_count)])
