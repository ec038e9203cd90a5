"""The doubly robust estimator with marginalised importance weights (Xie, Ma and Wang 2019), for long horizons.

A row's weight at step t is its one-step importance ratio times density_t(h), the ratio of the target policy's
distribution of histories at step t to that of all logged rows. density_t is linear in the features for each of the
policy's actions, and is chosen so that the weighted rows of each action have the mean features that they have under the
policy at step t. No weights are multiplied across steps.
"""

from typing import NamedTuple

import numpy as np

from cfstat import tuning
from cfstat.data.trajectories import Array
from cfstat.estimation.value.features import RECENT
from cfstat.estimation.value.pooled import LinearWeights, compute_pooled_scores
from cfstat.estimation.value.q_function import QFunction
from cfstat.estimation.value.regression import build_action_penalty, gather_rows


class MarginalScores(NamedTuple):
    scores: Array  # (people,)
    mean_features: Array  # (steps, features): under the target policy; column 0 is the probability of no terminal event


def compute_marginal_scores(q_function: QFunction) -> MarginalScores:
    """Return each person's doubly robust score, for a `q_function` of two or more steps."""
    models, folds, rows = q_function.models, q_function.models.folds, q_function.models.rows
    ratios = _stabilise_ratios(q_function)
    reward_multipliers = ratios * models.reward_weights
    # Only the actions that the policy takes have coefficients, so a constant policy costs no more than one action.
    actions: list[int] = np.flatnonzero(q_function.policy.probabilities.any(axis=1)).tolist()
    size = len(actions) * models.width
    blocks = {action: slice(index * models.width, (index + 1) * models.width) for index, action in enumerate(actions)}
    reward_gram, follow_up_gram, cross = np.zeros((3, folds.fold_count, size, size))
    for fold, action, positions in folds.iterate_blocks(ratios > 0):
        block = blocks[action]
        features = gather_rows(models.features.values, positions)
        weighted = features.T * (ratios[positions] * folds.row_weights[positions])
        reward_gram[fold, block, block] += (weighted * models.reward_weights[positions]) @ features
        weighted *= models.follow_up_weights[positions]
        follow_up_gram[fold, block, block] += weighted @ features
        weighted *= ~rows.is_terminal[positions]
        successors = np.minimum(positions + 1, len(rows) - 1)
        for next_action, next_block in blocks.items():
            probabilities = q_function.policy.probabilities[next_action, successors]
            index = np.flatnonzero(probabilities)
            next_features = gather_rows(models.features.values, successors[index])
            cross[fold, block, next_block] += (weighted[:, index] * probabilities[index]) @ next_features

    penalty = _build_balance_penalty(q_function, reward_multipliers * folds.row_weights, len(actions))

    def average_training_folds(sums: Array) -> Array:
        return np.asarray(folds.sum_training_folds(sums) / folds.training_weight[:, None, None])

    def invert_gram(sums: Array) -> Array:
        gram = average_training_folds(sums)
        total_weight = gram[:, :: models.width, :: models.width].sum(axis=(1, 2), keepdims=True)
        return np.linalg.inv(gram + total_weight * penalty + 1e-9 * np.eye(size))

    def split_by_action(coefficients: Array) -> Array:
        by_action = np.zeros((*coefficients.shape[:2], folds.action_count, models.width))
        by_action[:, :, actions] = coefficients.reshape(*coefficients.shape[:2], -1, models.width)
        return by_action

    follow_up_inverse = invert_gram(follow_up_gram)
    transition = average_training_folds(cross).mT @ follow_up_inverse
    means = np.empty((folds.fold_count, q_function.step_count, size))
    initial_means = q_function.sum_initial_features() / folds.training_weight[:, None, None]
    means[:, 0] = initial_means[:, actions].reshape(-1, size)
    for step in range(1, q_function.step_count):
        means[:, step] = np.matvec(transition, means[:, step - 1])
    reward = LinearWeights(split_by_action(means @ invert_gram(reward_gram)), reward_multipliers)
    continuation = LinearWeights(split_by_action(means[:, :-1] @ follow_up_inverse), ratios * models.is_successor_due)
    mean_features = split_by_action(means).sum(axis=2).mean(axis=0)
    return MarginalScores(compute_pooled_scores(q_function, reward, continuation), mean_features)


def _build_balance_penalty(q_function: QFunction, weights: Array, action_count: int) -> Array:
    """Return the penalty matrix on density_t's coefficients for `action_count` actions, for rows with `weights`.

    A feature is balanced as far as it matters to Q, and the current states, covariates and z always are. The floor
    grows with the features per effective row, since exact balance on few rows gives explosive weights. Half of a
    coefficient's prior variance is shared by the actions, so that a rare action borrows from the others.
    """
    models = q_function.models
    effective_count = max(weights.sum() ** 2 / (weights @ weights + 1e-300), 1.0)
    tuned = np.count_nonzero(models.reward_weights) / (1 / q_function.penalties).sum(axis=0)
    penalties = tuning.BALANCE_PENALTY_SHARE * tuned * (models.features.roles >= RECENT)
    penalties += tuning.MIN_BALANCE_PENALTY * models.width
    deviation = np.r_[1.0, 2 * penalties[1:]]
    shared = np.r_[0.0, deviation[1:]]
    return build_action_penalty(shared, deviation, action_count) / effective_count


def _stabilise_ratios(q_function: QFunction) -> Array:
    """Return the one-step ratios, scaled down at histories where their conditional mean square is large.

    The scale is a function of the history alone, so it leaves the actions unconfounded, and density_t allows for it.
    """
    models = q_function.models
    probabilities, ratios, is_logged = q_function.policy
    limit = max(tuning.MAX_RATIO_MEAN_SQUARE, 2 * len(probabilities))
    if not is_logged:
        mean_squares = (np.square(probabilities) / np.maximum(models.behaviour, 1e-6)).sum(axis=0)
        ratios = ratios * np.minimum(limit / mean_squares, 1)
    return np.minimum(ratios, max(np.sqrt(len(ratios)), limit))
