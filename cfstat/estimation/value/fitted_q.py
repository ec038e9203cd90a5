"""The in-sample predictions and residuals of fitted Q evaluation, for the analysis of hidden bias."""

from typing import NamedTuple

import numpy as np

from cfstat import tuning
from cfstat.core.random import create_rng
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.estimation.value.follow_up import count_effective_steps
from cfstat.estimation.value.observed_history import build_time_indicators
from cfstat.learners.linear_algebra import multiply_matrices
from cfstat.policies.bellman import BellmanIteration
from cfstat.policies.features import count_categories, fit_features
from cfstat.policies.history_selection import append_history_features, get_history_sources, select_history_features
from cfstat.policies.views import ObservedView


class StepPredictions(NamedTuple):
    """Predictions and residuals of each row's reward and continuation within the horizon, of shape (2, rows)."""

    expected: Array
    errors: Array  # NaN where it was not observed


class FittedQEstimator:
    """Regressions of the reward and the continuation on the states, their history, z and time indicators."""

    def __init__(self, rows: Trajectories, schema: Schema, gamma: float, horizon: int, seed: int = 0) -> None:
        self._rows = rows
        self._gamma = gamma
        self._horizon = count_effective_steps(gamma, horizon)
        history_features = select_history_features(rows, schema, seed)
        states = append_history_features(
            history_features, ObservedView.from_trajectories(rows).compute_states(rows), rows
        )
        people, sample = rows.sampling_design.sample_people(tuning.SAMPLE_ROWS, create_rng(seed, "features"))
        category_counts = count_categories(schema.states), count_categories(schema.covariates)
        weights = sample.sampling_design.weights[sample.person]
        features, groups = fit_features(
            states[:, rows.get_row_indices(people)],
            sample.observations,
            weights,
            np.ones(1),
            category_counts,
            len(schema.levels),
            get_history_sources(history_features),
        )
        self._blocks = [(features.build_matrix(states, rows.observations), groups)]
        # Rewards, transitions and terminal events may all change with the time, or with the time since entry.
        self._blocks += [(table, np.ones(len(table), dtype=int)) for table in build_time_indicators(rows)]
        self._penalties: dict[int, Array] | None = None

    def predict_steps(self, probabilities: Array) -> StepPredictions:
        """Return Q's predictions and residuals for the policy's `probabilities`, of shape (actions, rows).

        They describe the noise and give no value, so all policies share the penalties of the first.
        """
        rows = self._rows
        table, groups = _stack_blocks([*self._blocks, (probabilities[1:], np.full(len(probabilities) - 1, -1))])
        bellman = BellmanIteration(
            table,
            groups,
            rows,
            rows.reward,
            lambda values, block: np.einsum("ai,ai->i", values, probabilities[:, block]),
            action_count=len(probabilities),
            gamma=self._gamma,
            ridge=1e-6,
            is_infinite_horizon=False,
            penalties=self._penalties,
        )
        action = rows.observations.action.clip(0)
        expected, errors = np.full((2, 2, len(rows)), np.nan)
        continuation = np.zeros(len(rows))
        for step, _ in zip(reversed(range(self._horizon)), bellman.iterate()):
            if step == self._horizon - 1:
                expected[0] = bellman.compute_q_values()[action, np.arange(len(rows))]
            index = rows.first_rows[rows.lengths > step] + step
            action_values = multiply_matrices(bellman.coefficients, table.take(index, axis=1))
            expected[1, index] = action_values[action[index], np.arange(len(index))] - expected[0, index]
            is_observed = np.array([bellman.has_reward[index], bellman.has_successor[index]])
            targets = np.array([rows.reward[index], continuation[index]])
            errors[:, index] = np.where(is_observed, targets - expected[:, index], np.nan)
            continuation = bellman.compute_continuation()
        self._penalties = bellman.penalties
        return StepPredictions(expected, errors)


def _stack_blocks(blocks: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Return one table of features and its groups, in which no two of `blocks` share a group."""
    offset = 2 * max(np.abs(groups).max(initial=0) for _, groups in blocks)
    groups = np.concatenate([groups + np.sign(groups) * offset * i for i, (_, groups) in enumerate(blocks)])
    return np.vstack([table for table, _ in blocks]), groups
