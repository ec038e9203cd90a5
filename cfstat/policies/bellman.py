"""Bellman iteration, shared by policy learning and policy evaluation.

    Q_h(x, a) = E[reward | x, a] + gamma * E[V_(h-1)(x') | x, a],    V_h(x) = compute_values(Q_h(x, .)),    V_0 = 0.

The two expectations are separate regressions, so that a missing reward or successor drops the row from only one.
"""

import copy
from collections.abc import Callable, Iterator

import numpy as np

from cfstat import tuning
from cfstat.data.trajectories import Array, Trajectories
from cfstat.learners.linear_algebra import multiply_matrices
from cfstat.learners.ridge import ActionRidge
from cfstat.limits import BLOCK_ROWS


class BellmanIteration:
    """Linear Bellman updates. `compute_values` maps a block of Q values, shape (actions, rows), to state values.

    `offset` is a fixed additive part of Q. With `is_infinite_horizon` the update is made a contraction, so that it
    converges.
    """

    def __init__(
        self,
        features: Array,
        groups: Array,
        rows: Trajectories,
        reward: Array,
        compute_values: Callable[[Array, slice], Array],
        *,
        action_count: int,
        gamma: float,
        ridge: float,
        is_infinite_horizon: bool,
        bootstrap_weights: Array | None = None,
        penalties: dict[int, Array] | None = None,
    ) -> None:
        self.features = features
        self._rows = rows
        self._compute_values = compute_values
        self.gamma = gamma
        has_state = rows.has_known_state
        self.has_reward = has_state & rows.has_action & ~np.isnan(reward)
        self.has_successor = (
            has_state & rows.has_action & (rows.is_terminal | (rows.has_next_row & np.roll(has_state, -1)))
        )
        self.weights = (rows.sampling_design.weights * (1.0 if bootstrap_weights is None else bootstrap_weights))[
            rows.person
        ]
        self.reward = np.where(self.has_reward, reward, 0.0)
        reward_ridge = ActionRidge(
            features, groups, rows.observations.action, action_count, self.has_reward * self.weights, ridge
        )
        untuned = copy.copy(reward_ridge)
        self.penalties = dict(penalties or {})  # keyed by the horizon at which they were tuned
        self.penalties[0] = reward_ridge.tune_penalties(self.reward, self.penalties.get(0))
        self._reward_coefficients = reward_ridge.fit(self.reward)
        continuation_weights = self.has_successor * self.weights
        if (rows.is_terminal & ~rows.has_next_row & rows.has_action).any():
            # A terminal event is observed even where a survivor would have been censored. To avoid overestimating the
            # event rate, weight each event by the probability that such a survivor is followed up.
            survived = has_state & rows.has_action & ~rows.is_terminal
            follow_up_ridge = ActionRidge(
                features, groups, rows.observations.action, action_count, survived * self.weights, ridge
            )
            terminal_index = np.flatnonzero(rows.is_terminal & self.has_successor)
            follow_up_probability = (
                follow_up_ridge.fit(1.0 * self.has_successor)[rows.observations.action[terminal_index]]
                * features[:, terminal_index].T
            ).sum(axis=1)
            continuation_weights[terminal_index] *= (
                np.clip(follow_up_probability, tuning.MIN_PROPENSITY, 1) if survived.any() else 1.0
            )
        has_same_weights = np.array_equal(continuation_weights, self.has_reward * self.weights)
        self._continuation_ridge = (
            untuned
            if has_same_weights
            else ActionRidge(features, groups, rows.observations.action, action_count, continuation_weights, ridge)
        )
        self._is_infinite_horizon = is_infinite_horizon
        self._reward_range = np.array([reward[self.has_reward].min(), reward[self.has_reward].max()])
        self._has_terminal_rows = bool(rows.is_terminal.any())
        self._step_count = 0
        self._retuning_horizons: tuple[int, ...] = tuning.RETUNING_HORIZONS
        self.offset: Array | None = None
        self.coefficients = self._reward_coefficients
        self.values = np.zeros(len(rows))

    def compute_q_values(self, block: slice = slice(None)) -> Array:
        q_values = multiply_matrices(self.coefficients, self.features[:, block])
        return q_values if self.offset is None else q_values + self.offset[:, block]

    def compute_continuation(self, values: Array | None = None) -> Array:
        """Return the discounted `values` (default: the current ones) of each row's successor; 0 for terminal rows."""
        next_values = np.roll(self.values if values is None else values, -1)
        next_values *= self.gamma
        next_values[self._rows.is_terminal] = 0
        return next_values

    def compute_errors(self, index: Array, continuation: Array) -> Array:
        """Return the temporal difference errors of the rows `index`, omitting a missing reward or continuation."""
        logged_index = (self._rows.observations.action[index], np.arange(len(index)))
        features = self.features.take(index, axis=1)
        expected_reward, expected_continuation = (
            multiply_matrices(coefficients, features)[logged_index]
            for coefficients in (self._reward_coefficients, self.coefficients - self._reward_coefficients)
        )
        return (self.reward[index] - expected_reward) * self.has_reward[index] + (
            continuation - expected_continuation
        ) * self.has_successor[index]

    def resume_from(self, previous: BellmanIteration) -> None:
        """Continue from the values of `previous`, an iteration on other features."""
        self.values = previous.values.copy()
        self._step_count = previous._step_count
        self._retuning_horizons = (previous._step_count,)

    def iterate(self) -> Iterator[float]:
        """Extend the horizon by one step per iteration, and yield the span (max - min) of the change in the values."""
        while True:
            if self._step_count:
                target = self.compute_continuation()
                if self.offset is not None:
                    target -= self.offset[np.maximum(self._rows.observations.action, 0), np.arange(len(target))]
                if self._step_count in self._retuning_horizons:
                    self.penalties[self._step_count] = self._continuation_ridge.tune_penalties(
                        target, self.penalties.get(self._step_count)
                    )
                    if self._is_infinite_horizon:
                        self._continuation_ridge.enforce_contraction(self.gamma)
                self.coefficients = self._reward_coefficients + self._continuation_ridge.fit(target)
            self._step_count += 1
            return_bounds = self._compute_return_bounds()
            min_change, max_change = (0.0, 0.0) if self._has_terminal_rows else (np.inf, -np.inf)
            for start in range(0, len(self.values), BLOCK_ROWS):
                block = slice(start, start + BLOCK_ROWS)
                values = np.clip(self._compute_values(self.compute_q_values(block), block), *return_bounds)
                change = values - self.values[block]
                min_change = min(min_change, change.min())
                max_change = max(max_change, change.max())
                self.values[block] = values
            yield float(max_change - min_change)

    def _compute_return_bounds(self) -> tuple[float, float]:
        """Return the lowest and highest possible return at this horizon; clipping to them stabilises the iteration."""
        returns = np.outer(
            self._reward_range, [np.sum(self.gamma ** np.arange(self._step_count)), 1][: 1 + self._has_terminal_rows]
        )
        return returns.min(), returns.max()
