"""The length of follow-up, the times without decisions, and the observed returns."""

import numpy as np

from cfstat import tuning
from cfstat.core.errors import DataError, emit_warning, format_list
from cfstat.data.gaps import split_unobserved_times
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories

_MIN_DISCOUNT = 1e-7  # steps with a smaller discount are not computed


def count_effective_steps(gamma: float, horizon: int) -> int:
    """Return the number of steps within `horizon` whose discount under `gamma` is not negligible."""
    return horizon if gamma == 1 else min(horizon, 1 + int(np.log(_MIN_DISCOUNT) / np.log(gamma + 1e-300)))


def infer_horizon(rows: Trajectories) -> int:
    """Return the number of steps up to the last one with enough rewards that an outlying row cannot determine it."""
    has_reward = rows.has_action & ~np.isnan(rows.reward)
    if not has_reward.any():
        raise DataError("No row has both an action and a reward; at least one is required to estimate a value.")
    if not rows.step[rows.has_action].any() and not np.isnan(rows.reward[rows.step > 0]).all():
        emit_warning(
            "Only each person's first row has an action, so the rewards on later rows are ignored. If the action is "
            "an arm that is assigned at entry, repeat it on each of the person's rows."
        )
    reward_counts = np.bincount(rows.step[has_reward])
    terminal_counts = np.bincount(rows.step[rows.is_terminal & rows.has_action], minlength=len(reward_counts))[
        : len(reward_counts)
    ]
    at_risk_counts = rows.people - (np.cumsum(terminal_counts) - terminal_counts)
    min_counts = np.minimum(
        np.maximum(tuning.MIN_CELL_SIZE, tuning.MIN_FOLLOWED_SHARE * at_risk_counts), reward_counts.max()
    )
    reward_counts = reward_counts[: np.flatnonzero(reward_counts >= min_counts)[-1] + 1]
    decision_counts = np.bincount(rows.step[rows.has_action])[: len(reward_counts)]
    if len(unobserved_steps := np.flatnonzero((reward_counts == 0) & (decision_counts >= tuning.MIN_GROUP_SIZE))):
        emit_warning(
            f"Nobody has a reward at the steps {format_list(unobserved_steps)} after entry. A missing reward counts as "
            "unknown, so values include the model's prediction for it. If the reward at those steps is 0, set it to 0."
        )
    return len(reward_counts)


def find_closed_times(rows: Trajectories) -> Array:
    """Return the times at which the schedule has no decision, such as weekends."""
    return split_unobserved_times(rows)[0]


def format_closed_times_note(rows: Trajectories, schema: Schema) -> str:
    """Return a note on how the value treats times without decisions and times without rows; empty if there are none."""
    closed_times, missing_times = split_unobserved_times(rows)
    closed_text, missing_text = (
        format_list(str(time).removesuffix("T00:00:00.000") for time in schema.time_index.decode_times(times)).replace(
            "'", ""
        )
        for times in (closed_times, missing_times)
    )
    note = f" Nothing is earned at {schema.t} {closed_text}, when nobody has a decision." * bool(len(closed_times))
    return note + f" Nobody has a row at {schema.t} {missing_text}; the model predicts those rewards." * bool(
        len(missing_times)
    )


def is_open(time: Array, closed_times: Array) -> Array | bool:
    """Return a mask of the entries of `time` that are not in `closed_times`, or True if there are no such times."""
    return ~np.isin(time.round(6), closed_times) if len(closed_times) else True


def compute_observed_returns(rows: Trajectories, gamma: float, horizon: int) -> tuple[Array, Array]:
    """Return each person's discounted sum of observed rewards, and a mask of the people with no missing reward."""
    has_reward = (rows.step < horizon) & ~np.isnan(rows.reward)
    returns = np.bincount(rows.person, np.where(has_reward, rows.reward * gamma**rows.step, 0.0))
    expected_counts = np.full(rows.people, horizon)
    np.minimum.at(expected_counts, rows.person[rows.is_terminal], (rows.step + rows.has_action)[rows.is_terminal])
    is_closed = (rows.step < horizon) & ~np.asarray(is_open(rows.observations.time, find_closed_times(rows)))
    return returns, np.bincount(rows.person, has_reward | is_closed) >= expected_counts


def estimate_observed_value(rows: Trajectories, gamma: float, horizon: int, weights: Array) -> tuple[float, float]:
    """Return the model-free logged value, under data missing completely at random, and its observed share.

    The value is the sum over steps t of gamma^t * S(t) * the mean observed reward at t, where S is the Kaplan-Meier
    estimate of having had no terminal event. At a step whose rows are missing for everyone, the hazard and the mean
    reward are interpolated. Other steps without an observed reward contribute 0.
    """
    row_weights = weights[rows.person]
    is_within_horizon = rows.step < horizon

    def sum_by_step(mask: Array, values: Array | float = 1.0) -> Array:
        return np.bincount(
            rows.step[mask & is_within_horizon], (row_weights * values)[mask & is_within_horizon], horizon
        )

    has_reward = rows.has_action & ~np.isnan(rows.reward)
    hazard = sum_by_step(rows.has_action & rows.is_terminal) / (sum_by_step(rows.has_action) + 1e-300)
    mean_reward = sum_by_step(has_reward, np.nan_to_num(rows.reward)) / (sum_by_step(has_reward) + 1e-300)
    is_observed = sum_by_step(has_reward) > 0
    is_missing_step = ~is_observed & (
        sum_by_step(np.isin(rows.observations.time.round(6), split_unobserved_times(rows)[1])) > 0
    )
    for values in (hazard, mean_reward) if is_observed.any() else ():
        values[is_missing_step] = np.interp(
            np.flatnonzero(is_missing_step), np.flatnonzero(is_observed), values[is_observed]
        )
    discounted_survival = gamma ** np.arange(horizon) * np.cumprod(np.r_[1, 1 - hazard[:-1]])
    value = discounted_survival @ mean_reward
    return float(value), float(
        gamma ** np.arange(horizon) @ sum_by_step(has_reward) / (weights.sum() * discounted_survival.sum())
    )
