"""Validation of `terminal_reward`, the reward of each step after a terminal event."""

import math
from numbers import Real
from typing import Any

import numpy as np

from cfstat import tuning
from cfstat.core.errors import DataError
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories


def parse_terminal_reward(terminal_reward: Any, terminal: str | None) -> float | None:
    """Return `terminal_reward` as a finite float, or None if it was not given. `terminal` is the event's column."""
    if terminal_reward is None:
        return None
    if isinstance(terminal_reward, bool) or not isinstance(terminal_reward, Real) or not math.isfinite(terminal_reward):
        raise DataError(f"terminal_reward={terminal_reward!r} must be a finite number, in the units of the reward.")
    if terminal is None:
        raise DataError(f"terminal_reward={terminal_reward!r} needs terminal=, the column that marks the event.")
    return float(terminal_reward)


def require_terminal_reward(rows: Trajectories, schema: Schema) -> None:
    """Raise DataError if `terminal_reward` is not given and its default of 0 exceeds the reward for continuing."""
    if schema.terminal_reward is not None or schema.is_single_decision or not rows.is_terminal.any():
        return
    is_counted = rows.has_action & ~rows.is_terminal & ~np.isnan(rows.reward)
    if not is_counted.any():
        return
    if rows.reward[is_counted].mean() < 0:
        population = "on average"
    elif _has_negative_subgroup(rows, is_counted):
        population = "for some states, covariates or levels of z"
    else:
        return
    raise DataError(
        f"Column {schema.reward!r} is negative {population}, so a reward of 0 after the terminal event "
        f"{schema.terminal!r} is worth more than continuing, and a policy would seek the event. Give terminal_reward=, "
        "the reward of each step after the event: at most the lowest reward if the event is adverse (death), or 0 if "
        "it ends a cost (discharge)."
    )


def _has_negative_subgroup(rows: Trajectories, is_counted: Array) -> bool:
    """Return True if the rows with the lowest predicted later rewards have a significantly negative mean of them.

    `is_counted` has shape (rows,) and selects the rewards. The prediction is cross-fitted over two folds of units.
    """
    rewards = np.where(is_counted, rows.reward, 0.0)
    if rewards.min() >= 0:
        return False
    later_rewards = np.zeros(len(rows))
    for _, index in reversed(list(rows.iterate_steps())):
        index = index[rows.has_next_row[index]]
        later_rewards[index] = rewards[index + 1] + tuning.CONTINUATION_DISCOUNT * later_rewards[index + 1]
    index = np.flatnonzero(rows.has_next_row & ~rows.is_terminal)
    index = index[:: 1 + len(index) // tuning.SAMPLE_ROWS]
    observations = rows.observations.take(index)
    inputs = np.ma.masked_invalid(np.hstack([observations.state, observations.covariates]))
    inputs = ((inputs - inputs.mean(axis=0)) / inputs.std(axis=0)).filled(0.0)
    design = np.hstack([inputs, inputs**2, observations.z[:, None] == np.unique(observations.z)])
    target = later_rewards[index]
    person = rows.person[index]
    is_first_fold = rows.sampling_design.assign_folds(2, np.random.default_rng(0))[person] == 0
    predicted = np.zeros(len(index))
    for is_held_out in (is_first_fold, ~is_first_fold):
        predicted[is_held_out] = design[is_held_out] @ np.linalg.lstsq(design[~is_held_out], target[~is_held_out])[0]
    for threshold in np.quantile(predicted, tuning.CONTINUATION_QUANTILES):
        totals = rows.sampling_design.sum_by_unit(person, target * (predicted <= threshold))
        if totals.sum() < -tuning.CONTINUATION_Z * np.linalg.norm(totals):
            return True
    return False
