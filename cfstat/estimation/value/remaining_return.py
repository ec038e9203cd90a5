"""The remaining return from each logged decision if a policy makes the later ones, and its residual variance.

With e the errors of fitted Q evaluation, it is Q_t + R_t, with the cumulative residual R_t = e_t + gamma * R_(t+1).
This replaces each later action's expected effect by the policy's, and retains a person's persistent residuals.
"""

from typing import NamedTuple

import numpy as np

from cfstat.data.trajectories import Array, Trajectories
from cfstat.estimation.value.fitted_q import StepPredictions


class Outcome(NamedTuple):
    values: Array  # the remaining return, of shape (rows,); NaN where it is undefined
    residual_sd: Array  # for each step, the SD of `values` given the observed history and the action


class RemainingReturn(NamedTuple):
    total: Outcome
    continuation: Outcome  # all but this step's reward
    reward: Outcome


def compute_remaining_return(rows: Trajectories, steps: StepPredictions, gamma: float, horizon: int) -> RemainingReturn:
    """Return the remaining return of each row, and its two components, from the fitted Q predictions `steps`.

    Var(R_t) = E[e_t^2] + 2 gamma E[e_t R_(t+1)] + gamma^2 P(no terminal event) Var(R_(t+1)). Each term is estimated on
    the rows where it is observed, so that missing values and dropout do not bias it towards 0.
    """
    reward_errors, continuation_errors = np.nan_to_num(steps.errors)
    cumulative_residual = reward_errors + continuation_errors
    later_residual = np.zeros(len(rows))
    for _, index in reversed(list(rows.iterate_steps())):
        index = index[rows.has_next_row[index] & ~rows.is_terminal[index]]
        later_residual[index] = gamma * cumulative_residual[index + 1]
        cumulative_residual[index] += later_residual[index]

    def average_by_step(values: Array, mask: Array) -> Array:
        """Return the weighted mean of `values` within `mask` at each step, interpolated at steps without rows."""
        step = rows.step[mask]
        weights = rows.sampling_design.weights[rows.person[mask]]
        if not len(observed_steps := np.unique(step)):
            return np.zeros(horizon)
        means = np.bincount(step, weights * values[mask])[observed_steps] / np.bincount(step, weights)[observed_steps]
        return np.asarray(np.interp(np.arange(horizon), observed_steps, means))

    has_reward, has_successor = ~np.isnan(steps.errors)
    has_successor &= rows.step < horizon - 1
    reward_variance = average_by_step(reward_errors**2, has_reward)
    cross_term = average_by_step(2 * reward_errors * (continuation_errors + later_residual), has_reward & has_successor)
    continuation_term = average_by_step(
        continuation_errors**2 + 2 * continuation_errors * later_residual, has_successor
    )
    survival = 1 - average_by_step(rows.is_terminal, has_successor)
    total_variance = reward_variance.copy()
    continuation_variance = np.zeros(horizon)
    for step in range(horizon - 2, -1, -1):
        continuation_variance[step] = max(
            continuation_term[step] + gamma**2 * survival[step] * total_variance[step + 1], 0
        )
        total_variance[step] = max(reward_variance[step] + cross_term[step] + continuation_variance[step], 0)
    return RemainingReturn(
        Outcome(
            np.where(has_reward, steps.expected.sum(axis=0) + cumulative_residual, np.nan), np.sqrt(total_variance)
        ),
        Outcome(
            np.where(has_successor, steps.expected[1] + continuation_errors + later_residual, np.nan),
            np.sqrt(continuation_variance),
        ),
        Outcome(np.where(has_reward, rows.reward, np.nan), np.sqrt(reward_variance)),
    )
