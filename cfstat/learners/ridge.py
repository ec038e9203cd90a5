"""Ridge regression with one coefficient vector per action, shrunk towards a shared vector.

    b_a = s + d_a,    minimising  sum(w (y - x' b_a)^2) + sum(shared penalty * s^2) + sum(deviation penalty * d_a^2).

Each feature group has both penalties, so an irrelevant state is shrunk to 0, and a state with the same effect under
every action does not affect the decisions.
"""

from functools import cached_property

import numpy as np
lazy from scipy.linalg import eigh

from cfstat import tuning
from cfstat.data.trajectories import Array
from cfstat.learners.linear_algebra import invert_regularised, multiply_matrices
from cfstat.limits import BLOCK_ROWS, MAX_ITERATIONS

# Share of the mean weight below which a row, such as a held-out one, adds no degree of freedom.
_MIN_RELATIVE_WEIGHT = 1e-4
_EDF_TOLERANCE = 0.05  # convergence threshold for the change in each group's effective degrees of freedom


def build_preconditioner(gram: Array, is_linear: Array) -> Array:
    """Return the matrix that centres and scales the features and orthogonalises nonlinear ones against linear ones.

    Feature 0 is the intercept. `gram`, shape (features, features), holds the mean cross-products.
    """
    transform = np.eye(len(gram))
    linear = np.flatnonzero(is_linear)
    curved = np.flatnonzero(~is_linear)
    transform[linear[1:], 0] = -gram[linear[1:], 0]
    regularised = gram[np.ix_(linear, linear)] + 1e-8 * np.eye(len(linear))
    transform[np.ix_(curved, linear)] = -np.linalg.solve(regularised, gram[np.ix_(linear, curved)]).T
    variances = ((transform @ gram) * transform).sum(axis=1)
    return transform / np.sqrt(np.maximum(variances, tuning.RIDGE_MIN_VARIANCE))[:, None]


class ActionRidge:
    """Ridge regression by action, with features (features, rows) and coefficients (actions, features).

    Rows of weight 0 are excluded. `groups` holds each feature's group: 0 for the intercept, positive for linear
    features and negative for nonlinear ones. No array is mutated, so a shallow copy can be tuned for another target.
    """

    def __init__(self, features: Array, groups: Array, action: Array, action_count: int, weights: Array, ridge: float):
        self._features = features
        self._action = action
        self._weights = weights / (weights.sum() + 1e-300)
        self._action_codes = np.arange(action_count)[:, None]
        self._row_count = max(int(np.count_nonzero(weights > _MIN_RELATIVE_WEIGHT * weights.mean())), 1)
        self._blocks = [slice(start, start + BLOCK_ROWS) for start in range(0, len(action), BLOCK_ROWS)]
        grams = np.zeros((action_count, len(features), len(features)))
        for block in self._blocks:
            for code in range(action_count):
                index = np.flatnonzero(action[block] == code)
                x = features[:, block].take(index, axis=1).astype(float, copy=False)
                x *= np.sqrt(self._weights[block][index])
                grams[code] += x @ x.T
        self._transform = build_preconditioner(grams.sum(axis=0), groups >= 0)
        self._grams = self._transform @ grams @ self._transform.T
        self._group = np.unique(groups, return_inverse=True)[1]
        self._is_constant = groups == 0
        self._damping = np.eye(len(groups))
        self._min_penalty = ridge * np.where(groups < 0, tuning.CURVE_RIDGE, 1)
        self._factorise_system(np.array([self._min_penalty, self._min_penalty]))

    def enforce_contraction(self, gamma: float) -> None:
        """Damp the fit so that regressing gamma * f(next row) on the current row is non-expansive at these
        penalties.

        If a state only increases, as a count does, the next rows lie outside the training range, and each Q
        iteration would amplify the previous extrapolation. Let T_a map f's coefficients to action a's, in
        coordinates in which the features have unit covariance. A direction in which (gamma T_a)^2 has a singular
        value s > 1 is divided by sqrt(s), for all actions equally, so that none is favoured. The two-step operator
        is used because a persistent difference, such as one between levels, can expand a single step without
        divergence.
        """
        operators = np.add(*self._solve_system(self._cross_moments))[:, 1:, 1:]
        cholesky_factor = np.linalg.cholesky((self._grams.sum(axis=0) + np.diag(self._min_penalty))[1:, 1:]).T
        inverse_factor = np.linalg.inv(cholesky_factor)
        expansion = np.eye(len(cholesky_factor))
        for two_step_operator in (
            np.linalg.matrix_power(gamma * cholesky_factor @ operators @ inverse_factor, 2)
            if len(cholesky_factor)
            else ()
        ):
            eigenvalues, eigenvectors = eigh(two_step_operator @ two_step_operator.T, subset_by_value=(1, np.inf))
            expansion += eigenvectors * (eigenvalues**0.25 - 1) @ eigenvectors.T
        self._damping = np.eye(len(self._min_penalty))
        self._damping[1:, 1:] = inverse_factor @ np.linalg.solve(expansion, cholesky_factor)

    def tune_penalties(self, target: Array, fixed_penalties: Array | None = None) -> Array:
        """Select the penalties by marginal likelihood, at Fellner and Schall's fixed point:

        penalty_g = variance * edf_g / |b_g|^2.

        Return them, shape (2, features). A resample passes those of the full data as `fixed_penalties`.
        """
        if fixed_penalties is not None:
            return self._factorise_system(fixed_penalties)
        target = target - self._weights @ target
        moments = self._compute_moments(target)
        mean_square = float(self._weights @ target**2) + 1e-300
        penalties = np.array([self._min_penalty, self._min_penalty])
        previous_edf: Array | float = np.inf
        for _ in range(MAX_ITERATIONS):
            applied_penalties = self._factorise_system(penalties)
            shared, deviations = (solution[..., 0] for solution in self._solve_system(moments[:, :, None]))
            coefficients = shared + deviations
            mean_squared_error = (
                mean_square
                - 2 * (coefficients * moments).sum()
                + (coefficients[:, None] @ self._grams @ coefficients[:, :, None]).sum()
            )
            # the negated derivative of d_a with respect to s
            sensitivity = np.eye(len(self._shared_inverse)) - self._action_inverses * applied_penalties[1]
            deviation_variance = np.einsum("aii->i", self._action_inverses) + (
                (sensitivity @ self._shared_inverse) * sensitivity
            ).sum(axis=(0, 2))
            degrees_of_freedom = [
                1 - applied_penalties[0] * np.diag(self._shared_inverse),
                len(deviations) - applied_penalties[1] * deviation_variance,
            ]
            edf, squared_norms = (
                np.array([np.bincount(self._group, values) for values in pair])
                for pair in (degrees_of_freedom, (shared**2, (deviations**2).sum(axis=0)))
            )
            if np.abs(edf - previous_edf).max() < _EDF_TOLERANCE:
                break
            variance = (max(mean_squared_error, 0) + 1e-9 * mean_square) / max(self._row_count - edf.sum(), 1)
            updated_penalties = variance * np.maximum(edf, 1e-12) / (squared_norms + 1e-12 * variance)
            penalties = np.clip(updated_penalties[:, self._group], self._min_penalty, self._row_count)
            previous_edf = edf
        return applied_penalties

    def fit(self, target: Array) -> Array:
        """Return the coefficients for `target`, shape (actions, features)."""
        mean = self._weights @ target
        coefficients = (self._damping @ np.add(*self._solve_system(self._compute_moments(target - mean)[:, :, None])))[
            ..., 0
        ] @ self._transform
        coefficients[:, 0] += mean
        return coefficients

    @cached_property
    def _cross_moments(self) -> Array:
        """The mean cross-products of each row's features with the next row's, shape (actions, features, features)."""
        cross_products = np.zeros(self._grams.shape)
        for block in self._blocks:
            for code, total in enumerate(cross_products):
                index = block.start + np.flatnonzero((self._action[block] == code) & (self._weights[block] > 0))
                next_features = self._features.take(index + 1, axis=1, mode="clip")
                total += (self._features.take(index, axis=1) * self._weights[index]) @ next_features.T
        return self._transform @ cross_products @ self._transform.T

    def _compute_moments(self, target: Array) -> Array:
        """Return the weighted cross-products of the transformed features with `target`, shape (actions, features)."""
        moments = np.zeros(self._grams.shape[:2])
        for block in self._blocks:
            by_action = (self._action[block] == self._action_codes) * (target[block] * self._weights[block])
            moments += multiply_matrices(by_action, self._features[:, block].T)
        return moments @ self._transform.T

    def _factorise_system(self, penalties: Array) -> Array:
        """Factorise the system for `penalties`, shape (2, features), and return the penalties applied.

        Eliminating each d_a (a Schur complement) leaves a system of the size of one coefficient vector.
        """
        shared_penalty, deviation_penalty = applied_penalties = np.where(self._is_constant, 1e-10, penalties)
        self._action_inverses = np.array([invert_regularised(gram, deviation_penalty) for gram in self._grams])
        self._elimination = deviation_penalty[:, None] * self._action_inverses
        # With penalties D, D (G + D)^-1 G = D - D (G + D)^-1 D.
        self._shared_inverse = invert_regularised(
            -self._elimination.sum(axis=0) * deviation_penalty,
            len(self._action_inverses) * deviation_penalty + shared_penalty,
        )
        return applied_penalties

    def _solve_system(self, moments: Array) -> tuple[Array, Array]:
        """Return s and every d_a for `moments` of shape (actions, features, targets)."""
        shared = self._shared_inverse @ (self._elimination @ moments).sum(axis=0)
        return shared, self._action_inverses @ (moments - self._grams @ shared)
