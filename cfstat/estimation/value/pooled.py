"""Scores in which every row's residuals count at every step, with weights that are linear in the features."""

from typing import NamedTuple

import numpy as np

from cfstat.data.trajectories import Array
from cfstat.estimation.value.q_function import QFunction
from cfstat.estimation.value.regression import gather_rows


class LinearWeights(NamedTuple):
    """The weight of a row at step t is its multiplier times features @ coefficients[fold, t, logged action]."""

    coefficients: Array  # (folds, steps, actions, features)
    multipliers: Array  # (rows,)


def compute_pooled_scores(q_function: QFunction, reward: LinearWeights, continuation: LinearWeights | None) -> Array:
    """Return each person's V at entry plus their weighted residuals. `continuation` is None for a single step.

    The sum over steps is taken on the coefficients, so the cost for each row does not depend on the horizon.
    """
    models, rows, width = q_function.models, q_function.models.rows, q_function.models.width
    corrections = np.zeros(len(rows))
    discounted = np.tensordot(reward.coefficients, models.discounts, (1, 0))
    for fold, action, positions in models.folds.iterate_blocks(reward.multipliers > 0):
        weights = gather_rows(models.features.values, positions) @ discounted[fold, action]
        corrections[positions] = weights * reward.multipliers[positions] * models.reward_residuals[positions]
    if continuation is not None:
        for fold, action, positions in models.folds.iterate_blocks(continuation.multipliers > 0):
            by_step = continuation.coefficients[fold, :, action]
            features = gather_rows(models.continuation_features, positions)
            weight_features = features[:, : by_step.shape[1]]
            terms = weight_features @ (by_step.T @ q_function.continuation[fold, :-1, action]) * features
            successors = np.minimum(positions + 1, len(rows) - 1)
            next_features = gather_rows(models.features.values, successors)
            next_values = np.zeros(len(positions))
            for next_action, probabilities in enumerate(q_function.policy.probabilities[:, successors]):
                if probabilities.any():
                    form = by_step.T @ q_function.coefficients[fold, 1:, next_action]
                    next_values += probabilities * np.vecdot(weight_features @ form, next_features)
            residuals = models.follow_up_weights[positions] * (
                next_values * ~rows.is_terminal[positions] - terms.sum(axis=1)
            )
            corrections[positions] += continuation.multipliers[positions] * (terms[:, width:].sum(axis=1) + residuals)
    return np.asarray(q_function.predict_initial_values() + np.add.reduceat(corrections, rows.first_rows))
