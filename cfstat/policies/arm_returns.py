"""Each person's discounted return in their arm, from which a policy that decides at entry is learned."""

import numpy as np

from cfstat.data.trajectories import Array, Trajectories
from cfstat.learners.ridge import ActionRidge


def compute_arm_returns(
    rows: Trajectories, features: Array, reward: Array, weights: Array, gamma: float, horizon: int | None, ridge: float
) -> Array:
    """Return each person's return over `horizon` steps, of shape (people,); None means all steps with a reward.

    Going back in time, a missing reward, or the return after dropout, is imputed by a regression within that step on
    the arm, `features` of shape (columns, rows) and the rewards so far. `weights` has shape (people,).
    """
    arm = np.maximum.reduceat(rows.observations.action, rows.first_rows)
    is_rewarded = ~np.isnan(reward)
    step_count = min(int(rows.step[is_rewarded].max()) + 1, horizon or len(rows))
    centred = np.where(is_rewarded, reward - np.nanmean(reward), 0.0)
    totals = np.cumsum(centred) - centred
    earlier_mean = (totals - totals[rows.first_rows[rows.person]]) / np.maximum(rows.step, 1)
    scale = centred.std() or 1.0

    def impute_values(values: Array, index: Array, reward_columns: list[Array]) -> Array:
        person = rows.person[index]
        is_known = ~np.isnan(values)
        if is_known.all() or not is_known.any():
            return np.nan_to_num(values)
        columns = np.vstack([np.ones(len(index)), features[:, index], np.array(reward_columns) / scale])
        groups = np.r_[0, np.ones(len(features), dtype=np.intp), np.full(len(reward_columns), 2)]
        action = np.maximum(arm[person], 0)
        regression = ActionRidge(columns, groups, action, int(arm.max()) + 1, weights[person] * is_known, ridge)
        target = np.nan_to_num(values)
        regression.tune_penalties(target)
        return np.where(is_known, values, np.vecdot(regression.fit(target)[action], columns.T))

    returns = np.full(rows.people, np.nan)
    for step, (people, index) in reversed(list(zip(range(step_count), rows.iterate_steps()))):
        has_ended = (rows.is_terminal & ~rows.has_action)[index]  # the row only records the event
        people, index = people[~has_ended], index[~has_ended]
        continues = ~rows.is_terminal[index] & (step + 1 < step_count)
        later = np.zeros(len(index))
        followed = index[continues]
        later[continues] = impute_values(
            returns[people[continues]], followed, [earlier_mean[followed], centred[followed]]
        )
        returns[people] = impute_values(reward[index], index, [earlier_mean[index]]) + gamma * later
    return returns
