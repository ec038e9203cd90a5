"""Encoded rows as the rectangular arrays that preprocessors and agents with an `act` method expect."""

import numpy as np
import pandas as pd

from cfstat.data.schema import Label, Schema
from cfstat.data.trajectories import Array, ObservationBatch, Trajectories


def build_level_array(schema: Schema, z: Array) -> Array:
    """Return the labels of the level codes `z`, of shape (people, z columns)."""
    return _stack_levels(schema.levels)[z]


def decode_recorded_levels(schema: Schema, observations: ObservationBatch) -> Array:
    """Return the labels of z before any merge of levels, of shape (rows, z columns)."""
    if observations.source is None:
        return build_level_array(schema, observations.z)
    return _stack_levels(observations.source.recorded_levels)[observations.source.find_recorded_levels(observations)]


def decode_recorded_states(schema: Schema, observations: ObservationBatch) -> Array:
    """Return the states as the user gave them, of shape (rows, states): floats, or objects if any is not a number."""
    if observations.source is None:
        return observations.state
    table = observations.source.decode_columns(observations, schema.state_names)
    dtypes = (dtype.categories.dtype if isinstance(dtype, pd.CategoricalDtype) else dtype for dtype in table.dtypes)
    is_numeric = all(dtype.kind in "iufb" for dtype in dtypes)
    return np.asarray((table.astype(float) if is_numeric else table.astype(object)).to_numpy())


def _stack_levels(levels: tuple[tuple[Label, ...], ...]) -> Array:
    is_numeric = not any(isinstance(label, str) for level in levels for label in level)
    return np.array(levels, dtype=None if is_numeric else object)


def get_action_numbers(schema: Schema) -> Array:
    """Return the action labels if they are integers, and otherwise their indices."""
    is_numbered = all(isinstance(label, int) for label in schema.actions)
    return np.array(schema.actions, dtype=int) if is_numbered else np.arange(len(schema.actions))


def convert_action_codes(schema: Schema, action: Array) -> Array:
    """Return the number of each code in `action`. A missing action maps to the first, since integers have no NaN."""
    return get_action_numbers(schema)[np.maximum(action, 0)]


class PaddedArrays:
    """Trajectories padded by repeating each person's last row; `extra_step` adds a step for a final reward."""

    def __init__(self, rows: Trajectories, state: Array, schema: Schema, extra_step: bool = False) -> None:
        length = int(rows.lengths.max())
        length += extra_step and bool((~np.isnan(rows.reward[rows.step == length - 1])).any())
        index = rows.first_rows[:, None] + np.minimum(np.arange(length), rows.lengths[:, None] - 1)
        self.z = build_level_array(schema, rows.level)
        self.states = state[index]
        self.actions = convert_action_codes(schema, rows.observations.action[index[:, :-1]])
        self.rewards = np.nan_to_num(rows.recorded_reward[index[:, :-1]])
