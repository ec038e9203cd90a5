"""Fitted Q evaluation, which uses no propensity. Its scores are the influence function of its regressions."""

import numpy as np

from cfstat.data.trajectories import Array
from cfstat.estimation.value.pooled import LinearWeights, compute_pooled_scores
from cfstat.estimation.value.q_function import QFunction


def compute_regression_scores(q_function: QFunction) -> Array:
    """Return each person's V at entry plus their residuals' first-order effect on the mean of V."""
    models, folds = q_function.models, q_function.models.folds
    initial = q_function.sum_initial_features()
    # gradients[:, t] is the derivative of the training people's total value in the coefficients of Q at step t.
    gradients = np.empty(q_function.coefficients.shape)
    gradients[:, 0] = initial
    continuation = None
    if q_function.step_count > 1:
        padded = np.zeros(q_function.continuation[:, :-1].shape)
        for step in range(q_function.step_count - 1):
            padded[:, step, :, : models.width] = gradients[:, step]
            flat = padded[:, step].reshape(folds.fold_count, -1)
            gradients[:, step + 1] = np.vecmat(flat, q_function.operator).reshape(initial.shape)
        continuation = LinearWeights(
            _solve_normal_equations(q_function.inverse_grams, padded), 1.0 * models.is_successor_due
        )
    reward = LinearWeights(
        _solve_normal_equations(models.reward_inverse_grams, gradients), 1.0 * (models.reward_weights > 0)
    )
    return compute_pooled_scores(q_function, reward, continuation)


def _solve_normal_equations(inverse_grams: Array, gradients: Array) -> Array:
    return np.asarray(gradients.reshape(*gradients.shape[:2], -1) @ inverse_grams).reshape(gradients.shape)
