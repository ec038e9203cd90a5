"""Fitted Q iteration (Ernst, Geurts and Wehenkel 2005)."""

from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from cfstat import tuning
from cfstat.core.errors import DataError
from cfstat.core.random import create_rng
from cfstat.data.history_features import ROW_SOURCE, HistoryFeature, HistoryFeatures
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.learners.base import Learner, ModelSettings
from cfstat.learners.stacking import ResidualEnsemble, fit_residual_ensemble
from cfstat.policies.allowed_actions import compute_allowed_actions
from cfstat.policies.arm_returns import compute_arm_returns
from cfstat.policies.bellman import BellmanIteration
from cfstat.policies.features import count_categories, expand_indicators, fit_features
from cfstat.policies.history_selection import append_history_features, get_history_sources
from cfstat.policies.rules import GreedyRule
from cfstat.policies.support import fit_support
from cfstat.policies.views import PreprocessedView, StateView
from cfstat.transitions.training import draw_learner_splits

STAGE_FEATURE = HistoryFeature("cumcount", ROW_SOURCE)


class QLearningResult(NamedTuple):
    rule: GreedyRule
    iterations: int
    converged: bool
    errors: Array  # temporal difference errors of the requested rows


class QLearning:
    """Fitted Q iteration on the states of `view`, repeatable with different bootstrap weights.

    With fixed arms it is one regression of each person's return on their first row.
    """

    def __init__(
        self,
        rows: Trajectories,
        schema: Schema,
        view: StateView,
        history_features: HistoryFeatures,
        reads_z: bool,
        settings: ModelSettings,
        gamma: float,
        seed: int,
        ignored: tuple[int, ...] = (),
        horizon: int | None = None,
    ) -> None:
        self._action_count = len(schema.actions)
        self._settings = settings
        self._gamma = gamma
        self._seed = seed
        self._horizon = horizon
        states, self._reward, world_weights = view.build_training_data(rows)
        states = append_history_features(history_features, states, rows)
        has_reward = rows.has_known_state & rows.has_action & ~np.isnan(self._reward)
        if not has_reward.any():
            raise DataError(
                f"No row has a state, an action and a reward ({schema.reward!r}), so nothing can be learned."
            )
        self._stage_column = (
            states.shape[2] - history_features.column_count + history_features.column_index.get(STAGE_FEATURE, 0)
        )
        state_category_counts = (
            (0,) * (states.shape[2] - history_features.column_count)
            if isinstance(view, PreprocessedView)
            else count_categories(schema.states)
        )
        category_counts = (state_category_counts, count_categories(schema.covariates))
        self._follow_up: tuple[Trajectories, Array] | None = None  # all rows and their regressors, with fixed arms
        if schema.has_fixed_arms:
            blocks = [
                expand_indicators(world[:, : len(state_category_counts)], state_category_counts) for world in states
            ]
            covariates = expand_indicators(rows.observations.covariates, category_counts[1])
            levels = rows.observations.z == np.arange(1, len(schema.levels))[:, None]
            self._follow_up = rows, np.vstack([np.average(blocks, axis=0, weights=world_weights), covariates, levels])
            states = states[:, rows.first_rows]
            has_reward = np.logical_or.reduceat(has_reward, rows.first_rows) & rows.has_action[rows.first_rows]
            rows = replace(rows.select_first_rows(), is_terminal=np.zeros(rows.people, dtype=bool))
        self._rows = rows
        level_count = len(schema.levels) if reads_z else 0
        people, sample = rows.sampling_design.sample_people(tuning.SAMPLE_ROWS, create_rng(seed, "features"))
        sample_states = states[:, rows.get_row_indices(people)]
        weights = sample.sampling_design.weights[sample.person]
        self._features, self._groups = fit_features(
            sample_states,
            sample.observations,
            weights,
            world_weights,
            category_counts,
            level_count,
            get_history_sources(history_features),
            ignored,
        )
        self._feature_matrix = self._features.build_matrix(states, rows.observations)
        is_logged = np.bincount(rows.observations.action[has_reward], minlength=self._action_count) > 0
        self._support = fit_support(
            sample,
            schema,
            sample_states,
            world_weights,
            category_counts,
            level_count,
            is_logged,
            len(rows.decision_rows),
        )
        self._is_supported = self._support.get_supported_actions(
            states, rows.observations, compute_allowed_actions(schema, rows.observations)
        )

    def fit(self, bootstrap_weights: Array | None = None, index: Array | None = None) -> QLearningResult:
        """Fit with `bootstrap_weights`, shape (people,). The result has the errors of the rows `index`."""
        index = np.empty(0, dtype=np.intp) if index is None else index
        if self._follow_up is not None:
            return self._fit_arms(*self._follow_up, bootstrap_weights, index)
        if self._horizon is not None:
            return self._fit_stages(self._horizon, bootstrap_weights, index)
        return self._fit_stationary(self._reward, self._gamma, bootstrap_weights, index)

    def _fit_arms(
        self, rows: Trajectories, regressors: Array, bootstrap_weights: Array | None, index: Array
    ) -> QLearningResult:
        """Fit the value of each arm at entry. `rows` are the full trajectories, to which `index` refers."""
        weights = rows.sampling_design.weights * (1.0 if bootstrap_weights is None else bootstrap_weights)
        returns = compute_arm_returns(
            rows, regressors, self._reward, weights, self._gamma, self._horizon, self._settings.ridge
        )
        result = self._fit_stationary(returns, 0.0, bootstrap_weights, rows.person[index])
        if self._horizon is None:
            return result
        offsets = np.zeros((self._horizon, *result.rule.coefficients.shape))  # their length records the horizon
        return result._replace(rule=replace(result.rule, stage_coefficients=offsets, stage_column=self._stage_column))

    def _fit_stationary(
        self, reward: Array, gamma: float, bootstrap_weights: Array | None, index: Array
    ) -> QLearningResult:
        bellman = self._create_iteration(self._feature_matrix, self._groups, reward, gamma, bootstrap_weights)
        iterations, converged = self._run_to_convergence(bellman)
        if (ensemble := self._fit_ensemble(bellman)) is not None:
            extra_iterations, converged = self._run_to_convergence(bellman)
            iterations += extra_iterations
        errors = bellman.compute_errors(index, bellman.compute_continuation()[index] if len(index) else np.empty(0))
        if bellman.offset is not None:
            errors -= bellman.offset[self._rows.observations.action[index], index] * bellman.has_successor[index]
        rule = GreedyRule(self._features, bellman.coefficients, self._support, ensemble)
        return QLearningResult(rule, iterations, converged, errors)

    def _fit_stages(self, horizon: int, bootstrap_weights: Array | None, index: Array) -> QLearningResult:
        """Fit one rule per stage by backward induction.

        Each stage's regressions use all rows, with stage-specific terms that are shrunk to 0 if the stages are equal.
        """
        step = self._rows.step
        feature_count = len(self._feature_matrix)
        errors = np.zeros(len(index))
        group_offset = np.abs(self._groups).max() + 1
        groups = np.r_[self._groups, self._groups + np.where(self._groups < 0, -group_offset, group_offset)]
        stages = np.empty((horizon, self._action_count, feature_count))
        next_stage = None
        for stage in reversed(range(horizon)):
            bellman = self._create_iteration(
                np.vstack([self._feature_matrix, self._feature_matrix * (step == stage)]),
                groups,
                self._reward,
                self._gamma,
                bootstrap_weights,
            )
            if next_stage is not None:
                bellman.resume_from(next_stage)
            continuation = bellman.compute_continuation()
            in_stage = step[index] == stage
            next(bellman.iterate())
            errors[in_stage] = bellman.compute_errors(index[in_stage], continuation[index[in_stage]])
            stages[stage] = bellman.coefficients[:, :feature_count] + bellman.coefficients[:, feature_count:]
            next_stage = bellman
        rule = GreedyRule(self._features, np.zeros(stages.shape[1:]), self._support, None, stages, self._stage_column)
        return QLearningResult(rule, horizon, True, errors)

    def _create_iteration(
        self, feature_matrix: Array, groups: Array, reward: Array, gamma: float, bootstrap_weights: Array | None
    ) -> BellmanIteration:
        return BellmanIteration(
            feature_matrix,
            groups,
            self._rows,
            reward,
            self._compute_greedy_values,
            action_count=self._action_count,
            gamma=gamma,
            ridge=self._settings.ridge,
            is_infinite_horizon=self._horizon is None,
            bootstrap_weights=bootstrap_weights,
        )

    def _fit_ensemble(self, bellman: BellmanIteration) -> ResidualEnsemble | None:
        """Fit the learner to the linear Q function's residuals, and set its out-of-fold prediction as the offset."""
        rows = self._rows
        learner = self._settings
        train_index = np.flatnonzero(
            bellman.has_reward & bellman.has_successor if bellman.has_successor.any() else bellman.has_reward
        )
        if not len(train_index) or not isinstance(learner, Learner):
            return None
        (splits, fold) = draw_learner_splits(learner, rows, self._seed)
        inputs = self._feature_matrix[self._features.learner_features].T
        weights = (rows.observations.action[train_index, None] == np.arange(self._action_count)) * bellman.weights[
            train_index, None
        ]
        residuals = (
            (bellman.reward + bellman.compute_continuation())[train_index]
            - bellman.coefficients @ self._feature_matrix[:, train_index]
        ).T
        # Iteration stops before the mean of Q converges. The remaining shift is equal for all actions, so remove it.
        residuals = (residuals - np.average(residuals, weights=weights)) * (weights > 0)
        held_out = [split[rows.person[train_index]] for split in splits]
        rng = create_rng(self._seed, "Q learner")
        ensemble = fit_residual_ensemble(learner, inputs[train_index], residuals, weights, held_out, rng)
        bellman.offset = ensemble.predict(inputs, None if fold is None else fold[rows.person]).T
        return ensemble

    def _compute_greedy_values(self, q_values: Array, block: slice) -> Array:
        return (
            q_values if self._is_supported is None else np.where(self._is_supported[:, block], q_values, -np.inf)
        ).max(axis=0)

    def _run_to_convergence(self, bellman: BellmanIteration) -> tuple[int, bool]:
        """Iterate `bellman` until its change is within tolerance; return the iteration count and whether it was."""
        rewards = bellman.reward[bellman.has_reward]
        tolerance = tuning.Q_CONVERGENCE_TOLERANCE * rewards.std() + 1e-9 * np.abs(rewards).max()
        for iteration_count, change in enumerate(islice(bellman.iterate(), self._settings.iterations), start=1):
            if change <= tolerance and (iteration_count > 1 or bellman.gamma == 0):
                return iteration_count, True
        return self._settings.iterations, False
