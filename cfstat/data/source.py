"""Decoding of factual and counterfactual rows to the input table's own values and dtypes, for external policies."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd

from cfstat.core.random import create_rng
from cfstat.data.columns import build_label_array, factorize_column, is_categorical
from cfstat.data.input_table import InputTable
from cfstat.data.schema import Label, Schema
from cfstat.data.time_index import TimeColumn, read_times
from cfstat.data.trajectories import MISSING_CODE, Array, ObservationBatch, Trajectories

_RELATIVE_TOLERANCE = 1e-11  # rounding error of a reconstructed factual value, relative to the column maximum


def attach_source(rows: Trajectories, table: InputTable, position: Array, schema: Schema) -> Trajectories:
    """Return `rows` with observations that refer to `table`, whose row i is `rows[position[i]]` under `schema`."""
    detached = rows.with_observations(rows.observations.replace_fields(person=None, source=None))
    source = SourceTable(table, schema, detached, position)
    return rows.with_observations(rows.observations.replace_fields(person=detached.person, source=source))


def is_visit(observations: ObservationBatch) -> Array:
    """Return whether each row of `observations` has a known state or is a row of the user's table."""
    if observations.source is None or not np.isnan(observations.state).any():
        return np.ones(len(observations), bool)
    is_recorded = observations.source.find_input_rows(observations) != MISSING_CODE
    return np.asarray(is_recorded | ~np.isnan(observations.state).all(axis=1))


def has_logged_action(observations: ObservationBatch) -> Array:
    """Return whether each row of `observations` has an action, or had one in the user's table."""
    source = observations.source
    if source is None:
        return observations.action != MISSING_CODE
    index = source.find_rows(observations)
    return np.asarray((observations.action != MISSING_CODE) | ((index != MISSING_CODE) & source.rows.has_action[index]))


@dataclass(frozen=True, eq=False, repr=False)
class SourceTable:
    """The table from which `rows` were encoded, with z as it was recorded before any merge of levels.

    An ObservationBatch refers to it only by `person` and `time`, so its states, level and actions can be replaced.
    """

    table: InputTable
    schema: Schema
    rows: Trajectories
    position: Array  # (input rows,) the index of each in `rows`
    _decoders: dict[str, _ColumnDecoder] = field(default_factory=dict, init=False)

    def find_rows(self, observations: ObservationBatch) -> Array:
        """Return the index in `rows` of each row of `observations`, or MISSING_CODE after follow-up."""
        steps = self._count_steps(observations)
        return np.where(
            steps < self.rows.lengths[observations.person],
            self.rows.first_rows[observations.person] + steps,
            MISSING_CODE,
        )

    def find_input_rows(self, observations: ObservationBatch) -> Array:
        """Return the index in `table` of each row of `observations`, or MISSING_CODE if it has no input row."""
        index = self.find_rows(observations)
        return np.where(index == MISSING_CODE, MISSING_CODE, self._input_rows[index])

    def decode_columns(self, observations: ObservationBatch, names: Sequence[str]) -> pd.DataFrame:
        """Return the columns `names` of `observations` with the dtypes, spellings, ids and times of `table`."""
        schema = self.schema
        input_rows = self.find_input_rows(observations)
        encoded = _get_encoded_columns(observations, schema)
        if not set(schema.z).isdisjoint(names):
            encoded |= dict(zip(schema.z, self._recorded.codes[self.find_recorded_levels(observations)].T))
        columns: dict[str, Any] = {}
        for name in names:
            if name == schema.id:
                columns[name] = _take_unindexed(self._person_ids, np.asarray(observations.person))
            elif name == schema.t:
                columns[name] = self._decode_times(observations, input_rows)
            else:
                columns[name] = self._get_decoder(name).decode_values(encoded[name], input_rows)
        table = pd.DataFrame(dict(enumerate(columns.values())), copy=False)
        table.columns = _get_column_index(tuple(columns)).view()
        return table

    @property
    def recorded_levels(self) -> tuple[tuple[Label, ...], ...]:
        """The combinations of the z columns before any merge, sorted by the level that contains them."""
        return self._recorded.levels

    def find_recorded_levels(self, observations: ObservationBatch) -> Array:
        """Return the index in `recorded_levels` of each row of `observations`.

        In the factual level, it is the person's recorded level. In a counterfactual level it is sampled, once per
        person, from the recorded levels of that level's people.
        """
        recorded = self._recorded
        if len(recorded.levels) == len(self.schema.levels):
            return observations.z
        sampled_levels = np.searchsorted(
            recorded.cumulative_shares, observations.z + self._uniform[observations.person]
        )
        return np.where(
            observations.z == self.rows.level[observations.person],
            recorded.by_person[observations.person],
            sampled_levels,
        )

    @property
    def has_dates(self) -> bool:
        """Whether the time column holds dates."""
        return self._times.kind == "dates"

    def find_recorded_times(self, observations: ObservationBatch) -> Array:
        """Return the recorded time of each row of `observations`, as a number or days; NaN without an input row."""
        return np.append(self._times.instants, np.nan)[self.find_input_rows(observations)]

    @cached_property
    def _times(self) -> TimeColumn:
        return read_times(self.table[self.schema.t])

    @cached_property
    def _input_rows(self) -> Array:
        input_rows = np.full(len(self.rows), MISSING_CODE)
        input_rows[self.position] = np.arange(len(self.position))
        return input_rows

    @cached_property
    def _person_ids(self) -> pd.Series:
        return _take_cells(self.table[self.schema.id], self._input_rows[self.rows.first_rows])

    @cached_property
    def _time_column(self) -> pd.Series:
        return self.table[self.schema.t]

    @cached_property
    def _uniform(self) -> Array:
        return create_rng(0, "recorded levels").uniform(1e-9, 1 - 1e-9, self.rows.people)[
            self.rows.sampling_design.person_rank
        ]

    @cached_property
    def _recorded(self) -> _RecordedLevels:
        return _RecordedLevels(self)

    def _count_steps(self, observations: ObservationBatch) -> Array:
        entry_times = self.rows.observations.time[self.rows.first_rows[observations.person]]
        return np.rint((observations.time - entry_times) / self.schema.time_index.increment).astype(np.intp)

    def _get_decoder(self, name: str) -> _ColumnDecoder:
        if name not in self._decoders:
            schema = self.schema
            column = self.table[name]
            labels: dict[str, Sequence[Label] | None] = {flag: (False, True) for _, flag in schema.availability}
            labels |= {variable.name: variable.labels for variable in (*schema.states, *schema.covariates)}
            labels[schema.action] = schema.actions
            if name in schema.z:
                codes = factorize_column(column)[0]
                encoded = np.where(codes == MISSING_CODE, np.nan, codes)
                labels[name] = self._recorded.labels[schema.z.index(name)]
            else:
                shift = int(name == schema.action and schema.timing == "previous")
                encoded = np.roll(_get_encoded_columns(self.rows.observations, schema)[name], shift)[self.position]
                # a covariate is also encoded on rows where its cell is missing
                if column.dtype.kind not in "iuf":
                    encoded = np.where(factorize_column(column)[0] == MISSING_CODE, np.nan, encoded)
            self._decoders[name] = _ColumnDecoder(column, encoded, labels[name])
        return self._decoders[name]

    def _decode_times(self, observations: ObservationBatch, input_rows: Array) -> pd.Series | Array:
        """Return the recorded times; in a gap or after follow-up, the scheduled ones in the column's own type."""
        column = self._time_column
        is_absent = input_rows == MISSING_CODE
        if not is_absent.any():
            return _take_unindexed(column, input_rows)
        cells = _take_cells(column, input_rows)
        absent = observations.take(np.flatnonzero(is_absent))
        time_index = self.schema.time_index
        time = absent.time
        if time_index.unit == "visit":  # visits continue from the person's last at the median spacing
            lengths = self.rows.lengths[absent.person]
            recorded_times = self._times.instants[self._input_rows]
            spacings = np.diff(recorded_times)[self.rows.has_next_row[:-1]]
            spacing = np.quantile(spacings, 0.5, method="lower") if len(spacings) else 1.0
            time = recorded_times[self.rows.first_rows[absent.person] + lengths - 1]
            time = time + spacing * (self._count_steps(absent) - lengths + 1)
            time_index = time_index.to_recorded_scale(self._times.kind)
        return _replace_cells(
            cells, is_absent, _convert_times(time_index.decode_times(time), column, time_index.unit == "instants")
        )


class _RecordedLevels:
    """The combinations of the z columns in a SourceTable. A level that has no people contributes its own labels."""

    def __init__(self, source: SourceTable) -> None:
        rows = source.rows
        schema = source.schema
        empty_levels = np.setdiff1d(np.arange(len(schema.levels)), rows.level)
        keys = [np.r_[rows.level, empty_levels]]
        self.labels: list[list[Label]] = []  # one list of labels for each z column
        for index, name in enumerate(schema.z):
            codes, labels = factorize_column(source.table[name])
            person_codes = np.full(rows.people, MISSING_CODE)
            np.maximum.at(person_codes, rows.person[source.position], codes)
            empty_labels = [schema.levels[level][index] for level in empty_levels]
            labels = list(dict.fromkeys([*labels, *empty_labels]))
            keys.append(np.r_[person_codes, [labels.index(label) for label in empty_labels]].astype(np.intp))
            self.labels.append(labels)
        combinations, self.by_person = np.unique(np.column_stack(keys), axis=0, return_inverse=True)
        self.codes = combinations[:, 1:].astype(float)  # (recorded levels, z columns) indices in `labels`
        self.levels = tuple(
            tuple(labels[code] for labels, code in zip(self.labels, codes)) for codes in combinations[:, 1:]
        )
        weights = np.bincount(self.by_person, np.r_[rows.sampling_design.weights, np.ones(len(empty_levels))])
        # The recorded levels of level k divide the interval from k to k + 1 by their weights.
        self.cumulative_shares = np.cumsum(weights / np.bincount(combinations[:, 0], weights)[combinations[:, 0]])


class _ColumnDecoder:
    """Converts encoded values to cells of `column`, whose encoding is `encoded`: indices into `labels`, if given."""

    def __init__(self, column: pd.Series, encoded: Array, labels: Sequence[Label] | None) -> None:
        self._column = column
        self._encoded = np.append(encoded, np.inf)  # so that the index MISSING_CODE matches no value
        self._labels = labels
        self._tolerance = _RELATIVE_TOLERANCE * np.nanmax(np.abs(encoded), initial=0.0)

    def decode_values(self, values: Array, input_rows: Array) -> Any:
        """Return a cell for each of `values`: that of its row in `input_rows` wherever the value is the logged one."""
        logged = self._encoded[input_rows]
        is_logged = (np.abs(values - logged) <= self._tolerance) | (np.isnan(values) & np.isnan(logged))
        if self._labels is None and self._column.dtype.kind in "iuf":
            return self._cast_numbers(np.where(is_logged, logged, values))
        keys, key_rows = self._keys
        nearest = np.searchsorted((keys[1:] + keys[:-1]) / 2, values)
        cell_rows = np.where(is_logged, input_rows, key_rows[nearest])
        is_new = ~is_logged & (np.abs(values - keys[nearest]) > (self._tolerance if self._labels is None else 0.49))
        is_missing = ~is_logged & np.isnan(values)
        if not is_new.any() and not is_missing.any():
            return _take_unindexed(self._column, cell_rows)
        if not is_new.any() and isinstance(self._column.dtype, np.dtype) and self._column.dtype.kind in "iuf":
            numbers = self._column.to_numpy().take(cell_rows)
            is_float = numbers.dtype.kind == "f"
            return np.where(is_missing, np.nan, numbers) if is_float else pd.arrays.IntegerArray(numbers, is_missing)
        cells = _take_cells(self._column, cell_rows)
        if self._labels is not None and is_new.any():
            codes = np.rint(values[is_new]).clip(0, len(self._labels) - 1).astype(np.intp)
            cells = _replace_cells(cells, is_new, pd.Series(build_label_array(self._labels)[codes]))
        # Integers stored as text may be codes, so they are restricted to the observed values.
        elif is_new.any() and (keys % 1 > 0).any():
            new_numbers = pd.Series(values[is_new])
            is_text = isinstance(self._column.iloc[key_rows[0]], str)
            cells = _replace_cells(cells, is_new, new_numbers.astype(str) if is_text else new_numbers)
        if not is_missing.any():
            return cells
        return (cells.convert_dtypes() if cells.dtype.kind in "iub" else cells).mask(is_missing)

    @cached_property
    def _keys(self) -> tuple[Array, Array]:
        """The distinct encoded values in ascending order, and an input row that holds each."""
        known_rows = np.flatnonzero(np.isfinite(self._encoded))
        if not len(known_rows):
            return np.array([-1.0]), np.array([0])
        keys, index = np.unique(self._encoded[known_rows], return_index=True)
        return keys, known_rows[index]

    def _cast_numbers(self, values: Array) -> pd.Series | Array:
        dtype = self._column.dtype
        if dtype.kind in "iu":
            bounds = np.iinfo(getattr(dtype, "numpy_dtype", dtype))
            values = np.rint(values).clip(bounds.min, bounds.max)
            if isinstance(dtype, np.dtype) and np.isnan(values).any():
                return values
        return values.astype(dtype, copy=False) if isinstance(dtype, np.dtype) else pd.Series(values).astype(dtype)


def _get_encoded_columns(observations: ObservationBatch, schema: Schema) -> dict[str, Array]:
    """Return the availability columns, covariates, states and action of `observations` by name; NaN if missing."""
    columns = {name: 1.0 * values for (_, name), values in zip(schema.availability, observations.available.T)}
    columns |= {variable.name: values for variable, values in zip(schema.covariates, observations.covariates.T)}
    columns |= dict(zip(schema.state_names, observations.state.T))
    return columns | {schema.action: np.where(observations.action == MISSING_CODE, np.nan, observations.action)}


@lru_cache(maxsize=16)
def _get_column_index(names: tuple[str, ...]) -> pd.Index:
    """Return `names` as a cached Index, since building one and its hash table costs more than a small table does."""
    return pd.Index(names)


def _take_cells(column: pd.Series, index: Array) -> pd.Series:
    return pd.Series(column.array.take(index), dtype=column.dtype, copy=False)


def _take_unindexed(column: pd.Series, index: Array) -> pd.Series | Array:
    """Return the cells `index` of `column`: as an array if they are NumPy numbers, since a Series is slow to build."""
    is_plain = isinstance(column.dtype, np.dtype) and column.dtype.kind in "iufb"
    return column.to_numpy().take(index) if is_plain else _take_cells(column, index)


def _replace_cells(cells: pd.Series, mask: Array, replacements: pd.Series) -> pd.Series:
    """Return `cells` with `replacements` where `mask` is true, in the dtype of `cells` if it can hold them."""
    if is_categorical(cells):
        categories = pd.Index(replacements.unique())
        cells = cells.cat.add_categories(categories[~categories.isin(cells.cat.categories)])
    if cells.dtype.kind not in "iuf" or cells.dtype.kind == "f" or replacements.dtype.kind in "iu":
        replacements = replacements.astype(cells.dtype)
    return pd.concat([cells[~mask], replacements.set_axis(np.flatnonzero(mask))]).sort_index().reset_index(drop=True)


def _convert_times(times: Array, column: pd.Series, is_utc: bool) -> pd.Series:
    """Convert decoded `times` to the type of the cells of `column`. Dates are in UTC if `is_utc`, or else local."""
    first_cell: Any = column.iloc[0]
    converted = pd.Series(times)
    if isinstance(first_cell, str):
        return converted.astype(str)
    if isinstance(first_cell, pd.Period):
        return converted.dt.to_period(first_cell.freq)
    if isinstance(first_cell, datetime.datetime):
        if first_cell.tzinfo is None:
            return converted
        if is_utc:
            return converted.dt.tz_localize("UTC").dt.tz_convert(first_cell.tzinfo)
        return converted.dt.tz_localize(first_cell.tzinfo, ambiguous=False, nonexistent="shift_forward")
    return converted.dt.date if isinstance(first_cell, datetime.date) else converted
