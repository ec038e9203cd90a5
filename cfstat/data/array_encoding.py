"""Validate array-like inputs and encode them as rows."""

from typing import Any

import numpy as np

from cfstat.core.errors import DataError, format_list
from cfstat.data.columns import to_python_scalar
from cfstat.data.schema import Label, Schema, Variable
from cfstat.data.trajectories import MISSING_CODE, Array, ObservationBatch, Trajectories
from cfstat.limits import MAX_LEVELS, MAX_STATES

Shape = tuple[int | str, ...]  # a string entry matches any positive length


def _convert_with_shape(name: str, array_like: Any, shape: Shape, dtype: Any) -> Array:
    """Copy `array_like` to an array of `shape` and `dtype`, or raise a DataError that names parameter `name`.

    A column vector is accepted for a one-dimensional `shape`.
    """
    try:
        values = np.array(array_like, dtype=dtype)
    except TypeError, ValueError:
        raise DataError(
            f"{name} must be a rectangular list or array of numbers, of shape {_format_shape(shape)}."
        ) from None
    if values.shape == shape:
        return values
    if len(shape) == 1 and values.shape == (*shape, 1):
        return values[:, 0]
    if values.ndim != len(shape) or any(
        actual == 0 if isinstance(expected, str) else actual != expected
        for actual, expected in zip(values.shape, shape)
    ):
        raise DataError(f"{name} must have shape {_format_shape(shape)}, but has shape {values.shape}.")
    return values


def _format_shape(shape: Shape) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"


def read_float_array(name: str, array_like: Any, shape: Shape) -> Array:
    """Return a float copy of `array_like`. Raise DataError, naming `name`, unless it is finite and has `shape`."""
    values = _convert_with_shape(name, array_like, shape, float)
    if not np.isfinite(values).all():
        first_index = np.argwhere(~np.isfinite(values))[0].tolist()
        raise DataError(f"{name}{first_index} is NaN or infinite. Use cfstat.Panel for missing values.")
    return values


def read_action_codes(name: str, array_like: Any, shape: Shape, action_count: int) -> Array:
    """Return `array_like` as integer action codes of `shape`, each from 0 to `action_count` - 1."""
    values = read_float_array(name, array_like, shape)
    codes = np.minimum(np.abs(values), action_count - 1).astype(np.intp)
    if (codes != values).any():
        invalid_actions = (f"{value:g}" for value in np.unique(values[codes != values])[:5])
        raise DataError(
            f"{name} holds the action {', '.join(invalid_actions)}, but the actions are 0 to {action_count - 1}."
        )
    return codes


def _convert_labels(name: str, array_like: Any, shape: Shape) -> Array:
    """Convert `array_like` to a label array of `shape`, preserving each label's type."""
    values = _convert_with_shape(name, array_like, shape, None)
    # Use object dtype if any label is a string; otherwise NumPy would convert numeric labels to strings.
    return _convert_with_shape(name, array_like, shape, object) if values.dtype.kind in "US" else values


class LevelEncoder:
    """The levels of z in the user's order, as an array of shape (levels, z columns)."""

    def __init__(self, name: str, array_like: Any) -> None:
        self.name = name
        self.array = _convert_labels(name, array_like, ("levels", "z columns"))
        self.labels: tuple[Any, ...] = tuple(tuple(map(to_python_scalar, row)) for row in self.array.tolist())
        if len(self) > MAX_LEVELS:
            raise DataError(f"{name} has {len(self):,} levels, and the limit is {MAX_LEVELS}.")
        if any(None in level for level in self.labels) or len(set(self.labels)) < len(self):
            raise DataError(
                f"{name} must list each level once, without missing values; got {format_list(map(list, self.labels))}."
            )

    def __len__(self) -> int:
        return len(self.array)

    def encode_levels(self, name: str, array_like: Any) -> Array:
        """Return the level index of each row of `array_like`, shape (people, z columns); `name` is for errors."""
        values = _convert_labels(name, array_like, ("people", self.array.shape[1]))
        matches = (values[:, None] == self.array).all(axis=2)
        if np.count_nonzero(matches) < len(values):
            unknown_level = values[~matches.any(axis=1)][0].tolist()
            raise DataError(
                f"{name} holds the level {unknown_level}, but {self.name} is {format_list(self.array.tolist(), 10)}."
            )
        return matches.argmax(axis=1)

    def build_schema(self, states: tuple[Variable, ...], actions: tuple[Label, ...]) -> Schema:
        """Return a schema with these levels, `states` and `actions`, and default column names."""
        return Schema(
            "id", "t", _generate_names("z", self.array.shape[1]), states, "action", "reward", self.labels, actions
        )


def _generate_names(prefix: str, count: int) -> tuple[str, ...]:
    """Return (prefix,) if `count` is 1, and otherwise (prefix1, prefix2, ...)."""
    return (prefix,) if count == 1 else tuple(f"{prefix}{j + 1}" for j in range(count))


def create_numbered_states(state_count: int) -> tuple[Variable, ...]:
    """Return `state_count` numeric variables, named "state" or "state1", "state2", ..."""
    if state_count > MAX_STATES:
        raise DataError(f"There are {state_count:,} states, and the limit is {MAX_STATES}.")
    return tuple(Variable(name) for name in _generate_names("state", state_count))


def build_observations(state: Array, z: Array, action: Array | None = None) -> ObservationBatch:
    """Return observations at time 0 from `state` (n, d), level codes `z` (n,) and optional action codes (n,)."""
    row_count = len(z)
    action = np.full(row_count, MISSING_CODE) if action is None else action
    return ObservationBatch(
        state, action, z, np.zeros(row_count), np.empty((row_count, 0)), np.empty((row_count, 0), dtype=bool)
    )


def require_next_step(previous: ObservationBatch | None, current: ObservationBatch, xtm1: Any, atm1: Any) -> None:
    """Raise DataError unless `current` follows `previous`.

    Arrays have no ids, so the check compares z, and compares `xtm1` with the previous states.
    """
    if xtm1 is None or atm1 is None:
        raise DataError(
            "xtm1 or atm1 is None; expected both xtm1 and atm1, or none of xtm1, atm1 and rtm1 at the first step."
        )
    restart_hint = "To start new trajectories, pass their first step with xtm1=None and atm1=None."
    if previous is None:
        raise DataError(f"xtm1 is given, but no previous step is cached. {restart_hint}")
    if len(current) != len(previous) or (current.z != previous.z).any():
        raise DataError(f"z differs from the previous call; expected the same people in the same order. {restart_hint}")
    state = read_float_array("xtm1", xtm1, previous.state.shape)
    # Accept states that the caller rounded to float32 between calls.
    if (state != previous.state).any() and (state.astype(np.float32) != previous.state.astype(np.float32)).any():
        raise DataError(f"xtm1 differs from the previous call's xt: a step was skipped or repeated. {restart_hint}")


def build_trajectories(z: Array, states: Array, actions: Array, rewards: Array | None) -> Trajectories:
    """Convert validated `z` (N,), `states` (N, T + 1, d), `actions` and `rewards` (N, T) to rows.

    Each person's last row has no action and no reward.
    """
    person_count, time_count, state_dim = states.shape
    action = np.full((person_count, time_count), MISSING_CODE)
    reward = np.full((person_count, time_count), np.nan)
    action[:, :-1] = actions
    if rewards is not None:
        reward[:, :-1] = rewards
    observations = build_observations(states.reshape(-1, state_dim), z.repeat(time_count), action.ravel())
    observations.time.reshape(person_count, time_count)[:] = np.arange(time_count)
    return Trajectories(
        observations,
        reward.ravel(),
        np.zeros(len(observations), dtype=bool),
        np.full(person_count, time_count),
        np.arange(person_count),
    )
