"""The cross-fitted models that do not depend on the target policy. They are fitted once for a table."""

import copy
from functools import cached_property

import numpy as np

from cfstat import tuning
from cfstat.core.random import create_rng
from cfstat.data import Panel
from cfstat.data.trajectories import Array
from cfstat.estimation.value.features import (
    STATE,
    append_world_shifts,
    build_feature_table,
    mark_followed_rows,
    mark_rewarded_rows,
)
from cfstat.estimation.value.follow_up import count_effective_steps, find_closed_times, infer_horizon, is_open
from cfstat.estimation.value.propensity import estimate_observation_probabilities, estimate_propensities
from cfstat.estimation.value.regression import CrossFittedRidge, CrossFitting, gather_rows
from cfstat.policies.adapters import Actor


class NuisanceModels:
    """The propensities, the observation probabilities and the reward regression of `panel`.

    Attributes
    ----------
    discounts : array of shape (steps,)
        The weight of each step's reward in a value.
    behaviour : array of shape (actions, rows)
        The estimated probability of each action.
    action_weights : array of shape (rows,)
        1 / P(the logged action is taken and recorded), with the known propensity if there is one; 0 without an action.
    reward_weights, follow_up_weights : arrays of shape (rows,)
        1 / P(observed) where the reward, or the successor, is observed, and 0 elsewhere.
    reward_coefficients : array of shape (folds, actions, features)
    reward_residuals : array of shape (rows,)
        Out of fold; 0 where the reward is blank.
    """

    def __init__(self, panel: Panel, behaviour: Actor, gamma: float, horizon: int, seed: int) -> None:
        self.rows = rows = panel.rows
        self.schema = schema = panel.schema
        self.discounts = self._compute_discounts(gamma, horizon)
        self.features = build_feature_table(rows, schema, seed)
        self.width = len(self.features.groups)
        is_small = len(schema.actions) * self.width <= tuning.MAX_COEFFICIENTS_FOR_MANY_FOLDS
        fold_count = tuning.NUISANCE_FOLDS[0 if is_small else 1]
        self.folds = CrossFitting(rows, len(schema.actions), fold_count, create_rng(seed, "nuisance folds"))
        self._fit_reward_model()

        fold = self.folds.row_fold
        observed = estimate_observation_probabilities(
            rows, schema, self.features, self._scaled_residuals, fold, infer_horizon(rows)
        )
        self.behaviour = behaviour.compute_probabilities(rows)
        propensity = panel.propensity
        if propensity is None:
            self.behaviour = estimate_propensities(rows, schema, self.features, self.behaviour, fold)
            propensity = self.select_logged_action(self.behaviour)
        self.recording_weights = (rows.has_action & rows.has_known_state) / observed.action
        self.action_weights = self.recording_weights / np.fmax(propensity, 1e-6)
        self.reward_weights = mark_rewarded_rows(rows) / observed.reward
        self.follow_up_weights = mark_followed_rows(rows) / observed.next_visit
        self.is_successor_due = observed.is_next_visit_due | (self.follow_up_weights > 0)

    def with_world_states(self, worlds: Array) -> NuisanceModels:
        """Return a copy whose outcome models also read the states `worlds`, of shape (worlds, rows, states)."""
        models = copy.copy(self)
        for name in ("continuation_features", "continuation_ridge"):
            vars(models).pop(name, None)
        models.features = append_world_shifts(self.features, self.rows, self.schema, worlds)
        models.width = len(models.features.groups)
        models._fit_reward_model()
        return models

    def select_logged_action(self, by_action: Array) -> Array:
        """Return each row's entry for its logged action, from an array of shape (actions, rows)."""
        return np.asarray(by_action[self.rows.observations.action, np.arange(len(self.rows))])

    def mark_logged_actions(self) -> Array:
        """Return whether each action was logged at each row, of shape (actions, rows)."""
        return np.asarray(self.rows.observations.action == np.arange(len(self.behaviour))[:, None])

    def compute_propensities(self) -> Array:
        """Return P(action | history), of shape (actions, rows), using the logged action's known propensity if given.

        The other actions share the remainder in the proportions of the behaviour model.
        """
        is_logged = self.mark_logged_actions()
        logged = np.divide(
            self.recording_weights, self.action_weights, out=np.zeros(len(self.rows)), where=self.action_weights > 0
        )
        others = np.maximum(self.behaviour, 1e-12) * ~is_logged
        return np.where(is_logged, logged, others * (1 - logged) / np.maximum(others.sum(axis=0), 1e-300))

    @cached_property
    def continuation_features(self) -> Array:
        """The features, followed by the current reward's residual if any successor is missing.

        Dropout may depend on the current reward. The continuation is therefore regressed on its residual too, whose
        mean given the features is 0, so that dropping those columns averages over stayers and leavers alike.
        """
        if (self.follow_up_weights[self.is_successor_due] > 0).all():
            return self.features.values
        residuals = [self._scaled_residuals, 3 * self._scaled_residuals / (self.rows.step + 2)]
        return np.hstack([self.features.values, np.array(residuals, dtype=self.features.values.dtype).T])

    @cached_property
    def continuation_ridge(self) -> CrossFittedRidge:
        extra_count = self.continuation_features.shape[1] - self.width
        groups = np.r_[self.features.groups, np.full(extra_count, np.abs(self.features.groups).max() + 1)]
        return CrossFittedRidge(self.folds, self.continuation_features, groups, self.follow_up_weights)

    @cached_property
    def state_range(self) -> Array:
        """The minimum and maximum of each standardised state, of shape (2, states)."""
        states = self.features.values[:, self.features.roles == STATE]
        return np.array([states.min(axis=0), states.max(axis=0)])

    def _compute_discounts(self, gamma: float, horizon: int) -> Array:
        """Return gamma^t times the share of people for whom step t is not at a time without decisions."""
        rows, steps = self.rows, np.arange(count_effective_steps(gamma, horizon))
        entry_times, entry = np.unique(rows.observations.time[rows.first_rows], return_inverse=True)
        times = entry_times[:, None] + steps * self.schema.time_index.increment
        is_counted = np.broadcast_to(is_open(times, find_closed_times(rows)), times.shape)
        return np.asarray(
            gamma**steps * np.average(is_counted, axis=0, weights=np.bincount(entry, rows.sampling_design.weights))
        )

    def _fit_reward_model(self) -> None:
        rows, values = self.rows, self.features.values
        is_rewarded = mark_rewarded_rows(rows)
        self.reward_ridge = ridge = CrossFittedRidge(self.folds, values, self.features.groups, 1.0 * is_rewarded)
        self.reward_penalties = ridge.tune_penalties(rows.reward[ridge.tuning_positions])
        self.reward_inverse_grams = ridge.invert_grams(self.reward_penalties)
        self.reward_coefficients = ridge.fit_coefficients(rows.reward, self.reward_inverse_grams)
        self.reward_residuals = np.zeros(len(rows))
        for fold, action, positions in self.folds.iterate_blocks(is_rewarded):
            fitted = gather_rows(values, positions) @ self.reward_coefficients[fold, action]
            self.reward_residuals[positions] = rows.reward[positions] - fitted
        self._scaled_residuals = self.reward_residuals / (self.reward_residuals.std() or 1.0)
