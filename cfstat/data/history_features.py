"""History features, updated one row at a time so that each counterfactual world has its own values.

A feature uses what is known at the time of a decision: the states up to and including the current row, and the actions
before it. Missing values are skipped.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cfstat.data.trajectories import MISSING_CODE, Array, ObservationBatch, Trajectories

# sources other than a state: the action, and a 1 for every row, filler included
ACTION_SOURCE = -1
ROW_SOURCE = -2


@dataclass(frozen=True, order=True)
class HistoryFeature:
    """One summary of a person's history, such as lag(pain, 2) or cumsum(care == "drug")."""

    function: str  # "lag", "cumsum", "cumcount", "cummean", "ewm", or for a policy "origin": the value at entry
    source: int  # the position of a state, ACTION_SOURCE or ROW_SOURCE
    code: int = MISSING_CODE  # if set, the input is the indicator that the source equals this code
    span: float = 0.0  # the steps of a lag, or the half-life of an ewm

    @property
    def auxiliary_column_count(self) -> int:
        """The number of extra columns that updates need: a lag's more recent values, or a mean's total weight."""
        if self.function == "lag":
            return int(self.span) - (self.source == ACTION_SOURCE)
        return int(self.function in ("cummean", "ewm"))


@dataclass(frozen=True)
class HistoryFeatures:
    """A set of history features.

    `ObservationBatch.history_values` has one column for each feature, followed by their auxiliary columns.
    """

    history_terms: tuple[HistoryFeature, ...] = ()

    @classmethod
    def from_terms(cls, features: Iterable[HistoryFeature]) -> HistoryFeatures:
        return cls(tuple(sorted(set(features))))

    def __bool__(self) -> bool:
        return bool(self.history_terms)

    @cached_property
    def column_index(self) -> dict[HistoryFeature, int]:
        return {feature: j for j, feature in enumerate(self.history_terms)}

    @cached_property
    def column_count(self) -> int:
        return sum(1 + feature.auxiliary_column_count for feature in self.history_terms)

    @property
    def reads_actions(self) -> bool:
        return any(feature.source == ACTION_SOURCE for feature in self.history_terms)

    @property
    def reads_history(self) -> bool:
        """Whether any feature depends on states or actions, as opposed to the row count alone."""
        return any(feature.source != ROW_SOURCE for feature in self.history_terms)

    def update_values(
        self, history_values: Array | None, action: Array | None, state: Array, is_observed: Array | None = None
    ) -> Array:
        """Return the history values of n rows with `state`, of shape (n, column_count).

        `history_values` and `action` are those of the previous rows, and are None at entry. If `state` is imputed,
        `is_observed`, of shape (n, states), marks the recorded values.
        """
        previous_values = (
            np.zeros((self.column_count, len(state)))
            if history_values is None
            else np.ascontiguousarray(history_values.T)
        )
        updated_values = np.empty(previous_values.shape)
        offset = len(self.history_terms)
        source_values: dict[tuple[int, int], _SourceValues] = {}
        for j, feature in enumerate(self.history_terms):
            column_indices = [j, *range(offset, offset + feature.auxiliary_column_count)]
            offset += feature.auxiliary_column_count
            if (key := (feature.source, feature.code)) not in source_values:
                source_values[key] = _read_source(feature, action, state, is_observed)
            for column_index, values in zip(
                column_indices,
                _update_feature(
                    feature, [previous_values[i] for i in column_indices], source_values[key], history_values is None
                ),
            ):
                updated_values[column_index] = values
        return updated_values.T

    def attach_to_trajectories(self, rows: Trajectories) -> Trajectories:
        """Return `rows` with the history values of the logged states and actions."""
        if not self:
            return rows
        observations = rows.observations
        history_values = np.empty((len(rows), self.column_count))
        latest_values = np.empty(0)
        for step, (people, index) in enumerate(rows.iterate_steps()):
            previous_values = (
                None if not step else latest_values if len(latest_values) == len(people) else history_values[index - 1]
            )
            history_values[index] = latest_values = self.update_values(
                previous_values, observations.action[index - 1] if step else None, observations.state[index]
            )
        return rows.with_observations(observations.replace_fields(history_values=history_values, history_features=self))

    def attach_to_next_step(self, previous: ObservationBatch | None, current: ObservationBatch) -> ObservationBatch:
        """Return `current` with history values, updated from the same people's `previous` rows (None at entry)."""
        if not self:
            return current
        history_values, action = (None, None) if previous is None else (previous.history_values, previous.action)
        return current.replace_fields(
            history_values=self.update_values(history_values, action, current.state), history_features=self
        )


class _SourceValues(NamedTuple):
    value: Any
    is_known: Any  # the scalar True if all rows are known, which avoids masking
    default: Any  # used until the first value is observed

    def select_known(self, values: Any, fallback: Any) -> Any:
        return values if self.is_known is True else np.where(self.is_known, values, fallback)


def _read_source(
    feature: HistoryFeature, action: Array | None, state: Array, is_observed: Array | None
) -> _SourceValues:
    """Return the current values of the source of `feature`, and where they are known."""
    if feature.source == ROW_SOURCE:
        return _SourceValues(1.0, True, 1.0)
    if feature.source == ACTION_SOURCE:
        if action is None:
            return _SourceValues(0.0, False, 0.0)
        is_known = action != MISSING_CODE
        return _SourceValues(1.0 * (action == feature.code), bool(is_known.all()) or is_known, 0.0)
    value = np.ascontiguousarray(state[:, feature.source])
    is_known = ~np.isnan(value) if is_observed is None else is_observed[:, feature.source]
    if feature.code != MISSING_CODE:  # round a fractional code to the nearest label; NaN propagates
        value = (np.rint(np.maximum(value, 0)) == feature.code) + 0 * value
    return _SourceValues(value, bool(is_known.all()) or is_known, value)


def _update_feature(
    feature: HistoryFeature, previous: list[Array], current: _SourceValues, is_entry: bool
) -> list[Any]:
    """Return the value and auxiliary columns of `feature`, updated from `previous` with the `current` source values."""
    if feature.function == "lag":
        # Columns are ordered oldest first. A state's first value is carried backward, and its last observed value
        # forward. The recent values stay NaN until one is observed, so that an imputed state is never stored.
        if is_entry or np.isnan(previous[-1]).any():
            initial_value = (
                current.default if feature.source == ACTION_SOURCE else current.select_known(current.value, np.nan)
            )
            previous = [np.where(is_entry | np.isnan(column), initial_value, column) for column in previous]
        oldest, *recent = *previous[1:], current.select_known(current.value, previous[-1])
        return [oldest if current.is_known is True else np.where(np.isnan(oldest), current.default, oldest), *recent]
    if feature.function == "origin":
        return [current.value if is_entry else previous[0]]
    if feature.function in ("cumsum", "cumcount"):
        return [
            previous[0]
            + (current.select_known(current.value, 0.0) if feature.function == "cumsum" else current.is_known)
        ]
    # weight = decay * weight + 1 and mean += (value - mean) / weight, which is pandas' ewm(halflife=).mean().
    weight = previous[1] * (0.5 ** (1 / feature.span) if feature.function == "ewm" else 1.0) + current.is_known
    mean = previous[0] if previous[1].all() else np.where(previous[1] > 0, previous[0], current.default)
    return [mean + current.select_known((current.value - mean) / np.maximum(weight, 1.0), 0.0), weight]
