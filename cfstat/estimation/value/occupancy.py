"""A policy's occupancy measure, as weights on the logged decisions.

This is marginalised importance sampling (Xie, Ma and Wang 2019), with a regression in place of a table of states:

    density_(t+1)(x') = E[density_t(x) * policy(a | x) / (logged(a | x) * P(attended | x, a)) | x'].

Unlike a product of ratios, it does not degenerate as the number of steps grows.
"""

import numpy as np

from cfstat import tuning
from cfstat.data.trajectories import Array, Trajectories
from cfstat.estimation.value.observed_history import HistoryColumns, solve_least_squares


def estimate_occupancy(
    rows: Trajectories,
    current_columns: HistoryColumns,
    probabilities: Array,
    propensities: Array,
    attendance_probability: Array,
    step_weights: Array,
) -> Array:
    """Return the sum over steps t of step_weights[k, t] * P(the policy reaches the row at t), of shape (k, rows).

    `probabilities` and `propensities` have shape (actions, rows). After the last logged step, the state distribution is
    held constant.
    """
    logged_action_index = np.maximum(rows.observations.action, 0), np.arange(len(rows))
    ratio = probabilities[logged_action_index] / np.maximum(
        propensities[logged_action_index] * attendance_probability, tuning.MIN_PROPENSITY
    )
    columns = current_columns.append_columns(probabilities[1:]).append_columns(propensities[1:])
    weights = rows.sampling_design.weights[rows.person]
    occupancy = np.zeros((len(step_weights), len(rows)))
    propagated_density = np.full(len(rows), np.nan)
    last_step = min(int(rows.step[rows.has_action].max()), step_weights.shape[1] - 1)
    survival = 1.0
    for step, (_, index) in zip(range(last_step + 1), rows.iterate_steps()):
        if not len(index := index[rows.has_action[index] & rows.has_known_state[index]]):
            continue
        density = weights[index]
        incoming_density = np.nan_to_num(propagated_density[index - 1], nan=-1) if step else -np.ones(len(index))
        if (incoming_density > 0).any():
            values = columns.standardise_columns(index, density).values
            has_predecessor = incoming_density >= 0
            if has_predecessor.sum() >= tuning.ROWS_PER_COLUMN * len(values):
                density = density * np.maximum(
                    solve_least_squares(values, incoming_density, density * has_predecessor) @ values, 0
                )
        density = density / density.sum()
        propagated_density[index] = density / weights[index] * ratio[index]
        outgoing_density = density * ratio[index] + 1e-300
        step_survival = 1 - outgoing_density @ rows.is_terminal[index] / outgoing_density.sum()
        remaining_weights = step_weights[:, step : step + 1 if step < last_step else None]
        occupancy[:, index] = survival * np.outer(
            remaining_weights @ step_survival ** np.arange(remaining_weights.shape[1]), density
        )
        survival *= step_survival
    return occupancy
