"""The bound that the disagreement of two policies places on the difference of their values."""

from itertools import combinations

import numpy as np

from cfstat.data.trajectories import Array, Trajectories
from cfstat.estimation.value.follow_up import infer_horizon


def bound_value_differences(
    rows: Trajectories, level_count: int, decisions: list[Array | None], gamma: float, horizon: int
) -> Array:
    """Return the greatest possible difference of each pair's values, of shape (1 + level_count, policies, policies).

    `decisions` holds each policy's probabilities, of shape (actions, rows), or None for no bound. Two policies earn the
    same until they first disagree. Afterwards their rewards differ by at most the range of the observed rewards, which
    includes 0 if there are terminal events. The share of disagreement at each step is that along the logged histories.
    """
    bounds = np.full((1 + level_count, len(decisions), len(decisions)), np.inf)
    if horizon > infer_horizon(rows):
        return bounds
    reward_range = np.ptp(np.r_[np.nanmin(rows.reward), np.nanmax(rows.reward), [0.0] * bool(rows.is_terminal.any())])
    remaining_discount = np.cumsum(gamma ** np.arange(horizon)[::-1])[::-1]
    weights = rows.sampling_design.weights[rows.person] * (rows.has_action & (rows.step < horizon))
    cell = rows.observations.z.astype(np.intp) * horizon + np.minimum(rows.step, horizon - 1)

    def sum_by_level_and_step(index: Array | slice, values: Array | float) -> Array:
        sums = np.bincount(cell[index], weights[index] * values, level_count * horizon).reshape(level_count, -1)
        return np.vstack([sums.sum(axis=0), sums])

    totals = np.maximum(sum_by_level_and_step(slice(None), 1.0), 1e-300)
    for (first, first_decisions), (second, second_decisions) in combinations(enumerate(decisions), 2):
        if first_decisions is not None and second_decisions is not None:
            index = np.flatnonzero((first_decisions != second_decisions).any(axis=0))
            shares = (
                sum_by_level_and_step(index, np.maximum(first_decisions, second_decisions).sum(axis=0)[index] - 1.0)
                / totals
            )
            bounds[:, first, second] = bounds[:, second, first] = reward_range * (shares @ remaining_discount)
    return bounds
