"""Doubly robust pseudo-outcomes: for each decision and action, a number whose mean given the history is Q(h, a).

    pseudo-outcome(a) = Q(h, a) + [a was logged] / P(a | h) * residual,
    residual = (reward - R) / P(reward observed) + (gamma * next return - C) / P(next visit attended).

R and C are the reward and continuation terms of the logged behaviour's Q, and an unobserved term is 0. Later actions
are as logged, so no propensities are multiplied.
"""

import numpy as np

from cfstat import tuning
from cfstat.data.trajectories import Array
from cfstat.estimation.value.follow_up import find_closed_times, is_open
from cfstat.estimation.value.missingness import mark_due_rows
from cfstat.estimation.value.nuisance import NuisanceModels
from cfstat.estimation.value.q_function import QFunction, TargetPolicy
from cfstat.estimation.value.regression import gather_rows
from cfstat.limits import BLOCK_ROWS


def compute_pseudo_outcomes(models: NuisanceModels, propensities: Array, gamma: float, horizon: int) -> Array:
    """Return the pseudo-outcomes, of shape (actions, rows). `models` must be fitted for `gamma` and `horizon`."""
    predictions = np.empty(propensities.shape)
    for positions in _split_positions(np.arange(len(models.rows))):
        coefficients = models.reward_coefficients[models.folds.row_fold[positions]]
        predictions[:, positions] = np.matvec(coefficients, gather_rows(models.features.values, positions)).T
    residuals = models.reward_weights * models.reward_residuals
    if len(models.discounts) > 1:
        _add_continuation(models, predictions, residuals, gamma, horizon)
    weights = models.mark_logged_actions() / np.maximum(propensities, tuning.MIN_SUPPORTED_PROPENSITY)
    return np.asarray(predictions + weights * residuals)


def _add_continuation(models: NuisanceModels, predictions: Array, residuals: Array, gamma: float, horizon: int) -> None:
    """Add the later rewards' terms to `predictions` (actions, rows) and `residuals` (rows,), in place."""
    rows = models.rows
    time = rows.observations.time
    # This mask must not depend on the action or its outcome, which rules out `models.is_successor_due`.
    has_continuation = (rows.step < horizon - 1) & (time < time.max())
    has_continuation &= is_open(time + models.schema.time_index.increment, find_closed_times(rows))
    continuation, reward_adjustment = _predict_continuation(models, has_continuation, gamma, horizon)
    predictions += continuation
    logged_continuation = models.select_logged_action(continuation) + reward_adjustment
    logged_predictions = models.select_logged_action(predictions)
    state_values = np.vecdot(predictions, models.behaviour, axis=0)
    is_visit = mark_due_rows(rows, models.schema, horizon)[0][0]
    follow_up_weights = models.follow_up_weights * has_continuation
    returns = np.zeros(len(rows) + 1)
    for _, index in reversed(list(rows.iterate_steps())):
        next_returns = gamma * returns[index + 1] * ~rows.is_terminal[index]
        residuals[index] += reward_adjustment[index]
        residuals[index] += follow_up_weights[index] * (next_returns - logged_continuation[index])
        errors = logged_predictions[index] + residuals[index] - state_values[index]
        returns[index] = is_visit[index] * (state_values[index] + models.recording_weights[index] * errors)


def _predict_continuation(models: NuisanceModels, mask: Array, gamma: float, horizon: int) -> tuple[Array, Array]:
    """Return C, of shape (actions, rows), and its term in the logged reward's residual, of shape (rows,).

    Both are discounted to the row's own step, and are 0 where `mask` is false.
    """
    rows = models.rows
    q_function = QFunction(models, TargetPolicy.from_logged_actions(models))
    # Q omits steps of negligible discount, so a row uses the step that has as many remaining steps as the row has.
    model_step = np.maximum(q_function.step_count - horizon + rows.step, 0)
    continuation = np.zeros(models.behaviour.shape)
    reward_adjustment = np.zeros(len(rows))
    for positions in _split_positions(np.flatnonzero(mask)):
        step = model_step[positions]
        features = gather_rows(models.continuation_features, positions) / gamma ** step[:, None]
        terms = q_function.continuation[models.folds.row_fold[positions], step] * features[:, None]
        continuation[:, positions] = terms[..., : models.width].sum(axis=2).T
        logged_terms = terms[np.arange(len(positions)), rows.observations.action[positions]]
        reward_adjustment[positions] = logged_terms[:, models.width :].sum(axis=1)
    return continuation, reward_adjustment


def _split_positions(positions: Array) -> list[Array]:
    """Split `positions` into blocks that are small enough to gather coefficients for each row."""
    return np.array_split(positions, 8 * len(positions) // BLOCK_ROWS + 1)
