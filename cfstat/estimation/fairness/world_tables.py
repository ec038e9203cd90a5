"""Policies' decisions in tables of several worlds, and the number of rows that a replicate is evaluated on."""

import numpy as np

from cfstat import tuning
from cfstat.data.trajectories import Array, ObservationBatch, Trajectories
from cfstat.estimation.evaluation_model import EvaluationModel
from cfstat.policies import Policy
from cfstat.policies.adapters import Actor

_MAX_STACKED_STEP_ENTRIES = 10_000  # with more states in one step of a table, stacking costs memory and saves no time
MAX_STACKED_ROWS = 50_000


def compute_world_probabilities(actor: Actor, tables: list[Trajectories]) -> Array:
    """Return the probabilities, of shape (worlds, actions, rows), for one table of the same people in each world."""
    step_entries = tables[0].people * tables[0].observations.state.shape[1]
    is_large = tables[0].people * len(tables) > MAX_STACKED_ROWS // 10 or step_entries > _MAX_STACKED_STEP_ENTRIES
    if not isinstance(actor, Policy) or is_large:
        return np.array([actor.compute_probabilities(table) for table in tables])
    return (
        actor.compute_probabilities(concatenate_trajectories(tables))
        .reshape(-1, len(tables), len(tables[0]))
        .swapaxes(0, 1)
    )


def concatenate_trajectories(tables: list[Trajectories]) -> Trajectories:
    """Concatenate the people of `tables`, without their clusters and weights."""
    parts = zip(*((rows.reward, rows.is_terminal, rows.lengths, rows.ids) for rows in tables))
    observations = ObservationBatch.concatenate([rows.observations for rows in tables])
    reward, is_terminal, lengths, ids = map(np.concatenate, parts)
    return Trajectories(observations, reward, is_terminal, lengths, ids, has_fixed_arms=tables[0].has_fixed_arms)


def compute_row_budget(evaluation_model: EvaluationModel) -> float:
    """Return the rows for each replicate. A fair policy costs levels squared a row; fewer rows widen the interval."""
    cost = (len(evaluation_model.schema.levels) / 2) ** 1.5 * max(1.0, len(evaluation_model.schema.states) / 3) ** 0.5
    return max(
        float(np.clip(len(evaluation_model.rows) / 3, tuning.MIN_WORLD_TABLE_ROWS, tuning.MAX_WORLD_TABLE_ROWS)) / cost,
        tuning.MIN_WORLD_TABLE_ROWS / 4,
    )
