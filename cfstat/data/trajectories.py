"""Encoded data: flat float64 arrays and integer codes, sorted by person and time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cfstat.core.cache import TransientCache
from cfstat.data.sampling_design import SamplingDesign
lazy from cfstat.data.history_features import HistoryFeature, HistoryFeatures
lazy from cfstat.data.source import SourceTable

Array = NDArray[Any]
MISSING_CODE = -1


@dataclass(frozen=True, eq=False, slots=True)
class ObservationBatch:
    """The inputs of a formula or a policy for n rows."""

    state: Array  # (n, states) float; NaN if missing; a labelled state holds its codes
    action: Array  # (n,) integer codes, or MISSING_CODE
    z: Array  # (n,) integer codes of the levels
    time: Array  # (n,) float, in the units of schema.time_index
    covariates: Array  # (n, covariates) float, never missing; a labelled covariate holds its codes
    available: Array  # (n, len(schema.availability)) bool
    history_values: Array | None = None  # (n, history_features.column_count)
    fold: Array | None = None  # (n,) for training rows, the fold in which each is held out
    lead: Array | None = None  # (n, states + covariates): those of the next row, for a formula's lead()
    person: Array | None = None  # (n,) the index of each row's person in `source`
    replicate: Array | None = None  # (n,) in a batch of bootstrap replicates, the index of the row's replicate
    step: Array | None = None  # (n,) steps since the person's first row, if the schema has `stage_actions`
    history_features: HistoryFeatures | None = None  # defines the columns of `history_values`
    source: SourceTable | None = None  # the input table, for factual or counterfactual rows of its people

    def __len__(self) -> int:
        return len(self.z)

    def take(self, index: Array) -> ObservationBatch:
        """Return the rows at the integer positions `index`."""
        arrays: list[Any] = [None if array is None else _take_rows(array, index) for array in self._arrays]
        return ObservationBatch(*arrays, history_features=self.history_features, source=self.source)  # type: ignore[misc]

    def slice_rows(self, rows: slice) -> ObservationBatch:
        """Return a view of the consecutive `rows`, without copying."""
        arrays: list[Any] = [None if array is None else array[rows] for array in self._arrays]
        return ObservationBatch(*arrays, history_features=self.history_features, source=self.source)  # type: ignore[misc]

    def replace_fields(self, **fields: Any) -> ObservationBatch:
        """Return a batch with `fields` replaced, like `dataclasses.replace` but faster."""
        if not _BATCH_FIELDS.issuperset(fields):
            raise TypeError(f"ObservationBatch has no fields {sorted(fields.keys() - _BATCH_FIELDS)}.")
        return ObservationBatch(*map(fields.get, self.__slots__, (*self._arrays, self.history_features, self.source)))

    def tile_rows(self, repeat_count: int, **fields: Any) -> ObservationBatch:
        """Return the rows tiled `repeat_count` times. `fields` replace the tiled arrays of the same names."""
        arrays: list[Any] = [
            fields[name] if name in fields else None if array is None else np.concatenate([array] * repeat_count)
            for name, array in zip(self.__slots__, self._arrays)
        ]
        features = fields.get("history_features", self.history_features)
        return ObservationBatch(*arrays, history_features=features, source=self.source)  # type: ignore[misc]

    def get_history_feature(self, feature: HistoryFeature) -> Array:
        """Return the value of the history `feature` in each row, of shape (n,)."""
        assert self.history_values is not None and self.history_features is not None
        return self.history_values[:, self.history_features.column_index[feature]]

    @staticmethod
    def concatenate(batches: list[ObservationBatch]) -> ObservationBatch:
        """Concatenate the rows of `batches`. An optional field is None unless every batch has it."""
        field_arrays = zip(*(batch._arrays for batch in batches))
        arrays: list[Any] = [
            None if any(part is None for part in parts) else np.concatenate(parts) for parts in field_arrays
        ]
        source = batches[0].source if all(batch.source is not None for batch in batches) else None
        return ObservationBatch(*arrays, history_features=batches[0].history_features, source=source)  # type: ignore[misc]

    @property
    def _arrays(self) -> tuple[Any, ...]:
        return (
            self.state,
            self.action,
            self.z,
            self.time,
            self.covariates,
            self.available,
            self.history_values,
            self.fold,
            self.lead,
            self.person,
            self.replicate,
            self.step,
        )


_BATCH_FIELDS = frozenset(ObservationBatch.__slots__)


def _take_rows(array: Array, index: Array) -> Array:
    """Return the rows `index` of `array`, skipping NumPy's pass over `index` in the common case of no columns."""
    return array.take(index, axis=0) if array.shape[1:] != (0,) else np.empty((len(index), 0), array.dtype)


@dataclass(frozen=True, eq=False)
class Trajectories:
    """The trajectories of all people. Gaps hold filler rows of missing values, so consecutive rows are one step apart.

    Row t holds the state at t, the action taken in it and the reward for that action, whatever the table's timing.
    """

    observations: ObservationBatch
    reward: Array  # (n,) float; NaN if missing
    is_terminal: Array  # (n,) bool: a terminal event follows this row's reward, and nothing is earned afterwards
    lengths: Array  # (people,) rows of each person, at least 1
    ids: Array  # (people,) the user's ids
    cluster: Array | None = None  # (people,) integer codes, if people were sampled in clusters
    weights: Array | None = None  # (people,) sampling weights, if people were sampled unequally
    terminal_reward: float = 0.0  # already subtracted from `reward`, so that each step after a terminal event earns 0
    has_fixed_arms: bool = False  # as in the schema: only each person's first row is a decision

    def __len__(self) -> int:
        return len(self.reward)

    @property
    def people(self) -> int:
        return len(self.lengths)

    @cached_property
    def recorded_reward(self) -> Array:
        """The rewards on the table's own scale, of shape (n,)."""
        return self.reward + self.terminal_reward if self.terminal_reward else self.reward

    def compute_value_offset(self, gamma: float, horizon: int) -> float:
        """Return the value of `recorded_reward` minus that of `reward`, over `horizon` steps discounted by `gamma`."""
        return self.terminal_reward * (horizon if gamma == 1 else (1 - gamma**horizon) / (1 - gamma))

    @cached_property
    def first_rows(self) -> Array:
        """The index of each person's first row, of shape (people,)."""
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def person(self) -> Array:
        return np.repeat(np.arange(self.people), self.lengths)

    @cached_property
    def step(self) -> Array:
        """The number of steps since the person's first row, of shape (n,)."""
        return np.arange(len(self)) - np.repeat(self.first_rows, self.lengths)

    @cached_property
    def has_next_row(self) -> Array:
        """Whether the next row belongs to the same person, of shape (n,)."""
        has_next = np.ones(len(self), dtype=bool)
        has_next[self.first_rows + self.lengths - 1] = False
        return has_next

    @cached_property
    def level(self) -> Array:
        """Each person's level of z."""
        return self.observations.z[self.first_rows]

    @cached_property
    def is_complete(self) -> Array:
        """Whether every state of the row is known."""
        return np.asarray(~np.isnan(self.observations.state).any(axis=1))

    @cached_property
    def has_action(self) -> Array:
        """Whether the row holds a logged decision."""
        return self.observations.action != MISSING_CODE

    @cached_property
    def has_known_state(self) -> Array:
        """Whether any state of the row is known."""
        return np.asarray(~np.isnan(self.observations.state).all(axis=1))

    @cached_property
    def decision_rows(self) -> Array:
        """Indices of the logged decisions, including those with no known state, which may still depend on z."""
        return np.flatnonzero(self.has_action & (self.step == 0) if self.has_fixed_arms else self.has_action)

    @cached_property
    def decision_points(self) -> Array:
        """Indices of the rows on which fairness is measured: those with a decision, whether or not it was logged.

        A row with a blank action counts, unless it fills a gap, follows a terminal event, or only records a person's
        final state at a step or time at which no action is ever logged.
        """
        if self.has_fixed_arms:
            return self.first_rows
        has_action = self.has_action
        time = self.observations.time
        if has_action.all() or not has_action.any():
            return self.decision_rows
        is_due = np.isin(self.step, np.flatnonzero(np.bincount(self.step, has_action))) & np.isin(
            time, time[has_action]
        )
        is_recorded = self.has_known_state | (self.step == 0)
        follows_terminal = np.roll(self.is_terminal & self.has_next_row, 1)
        return np.flatnonzero(has_action | (is_recorded & ~follows_terminal & (self.has_next_row | is_due)))

    @cached_property
    def cache(self) -> TransientCache:
        """The results of model searches on these rows, which several fits of one table share."""
        return TransientCache()

    @cached_property
    def sampling_design(self) -> SamplingDesign:
        # Pass a copy, because a reference cycle would keep a large table alive until the next garbage collection.
        return SamplingDesign(replace(self))

    def sample_people(self, max_rows: float, rng: np.random.Generator) -> Trajectories:
        """Return these trajectories, or a reweighted random sample of people if they exceed `max_rows` rows."""
        return self if len(self) <= max_rows else self.sampling_design.sample_people(max_rows, rng)[1]

    def iterate_steps(self) -> Iterator[tuple[Array, Array]]:
        """Yield, for each step since entry, the indices of the people still in follow-up and of their rows."""
        people = np.arange(self.people)
        first_rows = self.first_rows
        min_length = int(self.lengths.min())
        for step in range(int(self.lengths.max())):
            if step >= min_length:
                people = people[self.lengths[people] > step]
                first_rows = self.first_rows[people]
            yield people, first_rows + step

    def get_next_values(self, index: Array) -> Array:
        """Return the states and covariates of the row after each of `index`; NaN after a person's last row."""
        next_index = np.minimum(index + 1, len(self) - 1)
        values = np.hstack([self.observations.state[next_index], self.observations.covariates[next_index]])
        values[~self.has_next_row[index]] = np.nan
        return values

    def get_row_indices(self, people: Array) -> Array:
        """Return the concatenated row indices of the person indices `people`."""
        lengths = self.lengths[people]
        return np.repeat(self.first_rows[people] - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())

    def select_people(self, people: Array) -> Trajectories:
        """Return the trajectories of the person indices `people`, in that order. Indices may repeat."""
        index = self.get_row_indices(people)
        cluster, weights = (None if array is None else array[people] for array in (self.cluster, self.weights))
        observations = self.observations.take(index)
        lengths = self.lengths[people]
        ids = self.ids[people]
        return Trajectories(
            observations,
            self.reward[index],
            self.is_terminal[index],
            lengths,
            ids,
            cluster,
            weights,
            self.terminal_reward,
            self.has_fixed_arms,
        )

    def select_first_rows(self) -> Trajectories:
        """Return the trajectories truncated to each person's first row."""
        index = self.first_rows
        return replace(
            self,
            observations=self.observations.take(index),
            reward=self.reward[index],
            is_terminal=self.is_terminal[index],
            lengths=np.ones(self.people, dtype=np.intp),
        )

    def with_observations(self, observations: ObservationBatch) -> Trajectories:
        return replace(self, observations=observations)
