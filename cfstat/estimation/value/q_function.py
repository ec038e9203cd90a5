"""Cross-fitted sequential regression for one target policy.

    Q_t(h, a) = discount_t * E[reward | h, a] + E[V_(t+1)(h') | h, a],
    V_t(h) = sum over a of policy(a | h) * Q_t(h, a).

Both regressions pool the rows of all steps. They are linear in their targets, so one pass over the rows gives the
matrix that maps the coefficients of step t + 1 to those of step t, and further steps cost no pass.
"""

from typing import NamedTuple

import numpy as np

from cfstat import tuning
from cfstat.data.trajectories import Array
from cfstat.estimation.value.nuisance import NuisanceModels
from cfstat.estimation.value.regression import gather_rows


class TargetPolicy(NamedTuple):
    """A policy along the logged histories."""

    probabilities: Array  # (actions, rows)
    ratios: Array  # (rows,): its probability of the logged action, times `NuisanceModels.action_weights`
    is_logged: bool = False

    @classmethod
    def from_probabilities(cls, models: NuisanceModels, probabilities: Array) -> TargetPolicy:
        rows = models.rows
        if rows.has_fixed_arms:  # only the policy's own arm reaches a later row, and it keeps that arm
            arm = np.maximum.reduceat(rows.observations.action, rows.first_rows)[rows.person]
            is_arm = arm == np.arange(len(probabilities))[:, None]
            probabilities = np.where((rows.step > 0) & is_arm.any(axis=0), is_arm, probabilities)
        return cls(probabilities, models.select_logged_action(probabilities) * models.action_weights)

    @classmethod
    def from_logged_actions(cls, models: NuisanceModels) -> TargetPolicy:
        """Return the policy that takes each logged action, whose value needs no propensity."""
        is_taken = models.mark_logged_actions()
        return cls(
            np.where(models.rows.has_action, is_taken, models.behaviour), models.recording_weights, is_logged=True
        )


class QFunction:
    """The coefficients of Q and of its continuation term, of shape (folds, steps, actions, features)."""

    def __init__(self, models: NuisanceModels, policy: TargetPolicy) -> None:
        self.models = models
        self.policy = policy
        self.step_count = len(models.discounts)
        self.penalties = models.reward_penalties
        self.coefficients = models.discounts[:, None, None] * models.reward_coefficients[:, None]
        if self.step_count > 1:
            self._fit_continuation()

    def predict_values(self, fold: int, positions: Array, step: Array | int) -> Array:
        """Return V at `step` for the rows at `positions`, by the model that was fitted without `fold`."""
        features = gather_rows(self.models.features.values, positions)
        action_values = np.matvec(self.coefficients[fold, step], features)
        return np.asarray(np.vecdot(action_values, self.policy.probabilities[:, positions].T))

    def predict_initial_values(self) -> Array:
        """Return each person's out-of-fold V at entry."""
        rows, folds = self.models.rows, self.models.folds
        values = np.empty(rows.people)
        for fold in range(folds.fold_count):
            people = np.flatnonzero(folds.person_fold == fold)
            values[people] = self.predict_values(fold, rows.first_rows[people], 0)
        return values

    def sum_initial_features(self) -> Array:
        """Return the training sums of the entry features by policy action, of shape (folds, actions, features)."""
        models = self.models
        folds = models.folds
        sums = np.zeros((folds.fold_count, folds.action_count, models.width))
        for fold in range(folds.fold_count):
            first = models.rows.first_rows[folds.person_fold == fold]
            weights = self.policy.probabilities[:, first] * folds.row_weights[first]
            sums[fold] = weights @ models.features.values[first]
        return folds.sum_training_folds(sums)

    def _fit_continuation(self) -> None:
        models, ridge = self.models, self.models.continuation_ridge
        cross_moments = self._compute_cross_moments()
        pilot_operator = ridge.invert_grams(ridge.weak_penalties)[0] @ cross_moments[0]
        reward = pilot = models.reward_coefficients.mean(axis=0)
        for _ in range(min(tuning.Q_TUNING_STEPS, self.step_count - 1) - 1):
            pilot = reward + (pilot_operator @ pilot.ravel()).reshape(len(reward), -1)[:, : models.width]
        successors = np.minimum(ridge.tuning_positions + 1, len(models.rows) - 1)
        target = np.vecdot(models.features.values[successors] @ pilot.T, self.policy.probabilities[:, successors].T)
        penalties = ridge.tune_penalties(target * ~models.rows.is_terminal[ridge.tuning_positions])
        self.penalties = np.minimum(self.penalties, penalties[:, : models.width])
        self.inverse_grams = ridge.invert_grams(penalties)
        self.operator = self.inverse_grams @ cross_moments

        fold_count, _, action_count, _ = self.coefficients.shape
        self.continuation = np.zeros((fold_count, self.step_count, action_count, penalties.shape[1]))
        for step in reversed(range(self.step_count - 1)):
            next_coefficients = self.coefficients[:, step + 1].reshape(fold_count, -1)
            self.continuation[:, step] = np.matvec(self.operator, next_coefficients).reshape(
                fold_count, action_count, -1
            )
            self.coefficients[:, step] += self.continuation[:, step, :, : models.width]

    def _compute_cross_moments(self) -> Array:
        """Return the training sums of features(row, logged action) x features(next row, policy), for each fold."""
        models, folds = self.models, self.models.folds
        features, weights = models.continuation_features, models.continuation_ridge.weights
        shape = folds.fold_count, folds.action_count, features.shape[1], folds.action_count, models.width
        moments = np.zeros(shape)
        for fold, action, positions in folds.iterate_blocks((weights > 0) & ~models.rows.is_terminal):
            for next_action, probabilities in enumerate(self.policy.probabilities[:, positions + 1]):
                index = positions[probabilities > 0]
                scale = weights[index] * probabilities[probabilities > 0]
                current = gather_rows(features, index) * scale[:, None]
                moments[fold, action, :, next_action] += current.T @ gather_rows(models.features.values, index + 1)
        return folds.sum_training_folds(moments).reshape(folds.fold_count, -1, folds.action_count * models.width)
