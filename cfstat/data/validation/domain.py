"""Validation of a new table against the training data: out-of-range values, and first rows that are later visits."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from cfstat import tuning
from cfstat.core.errors import DataError, format_list
from cfstat.data.declared_values import get_declared_numbers
from cfstat.data.encoding import get_numeric_columns
from cfstat.data.schema import Schema
from cfstat.data.time_index import STEP_TOLERANCE
from cfstat.data.trajectories import Array, Trajectories
from cfstat.data.validation.entry import EntryContrast, find_entry_contrasts, find_max_entry_time, stack_entry_columns
from cfstat.data.validation.sentinels import NINE_SENTINELS
from cfstat.data.validation.tails import compute_prediction_limit
lazy from cfstat.data.panel import Panel

_ADVICE = (
    "Decisions depend on a person's history: pass the earlier rows too, or pass history= to step(). If these people "
    "are new, give new=True, or new=[ids] for some of them."
)


@dataclass(frozen=True)
class ColumnBounds:
    """The bounds of one numeric column, and their outward slopes per step beyond the training follow-up."""

    name: str
    median: float
    low: float
    high: float
    low_slope: float = 0.0
    high_slope: float = 0.0
    sentinel_low: float = -math.inf  # tighter bounds, applied to NINE_SENTINELS
    sentinel_high: float = math.inf


@dataclass(frozen=True)
class TrainingDomain:
    """The value bounds and entry times of the training data, without ids or rows.

    Times are in the units of the schema's time index. The default instance accepts every table.
    """

    column_bounds: tuple[ColumnBounds, ...] = ()
    follow_up: int = 0  # the maximum number of steps after a person's first row
    last_time: float = math.inf
    enrolment_end: float = math.inf
    late_entries: tuple[float, ...] = ()  # the observed entry times after `enrolment_end`
    max_entry_time: float = math.inf  # under step="visit", as the table records it
    entry_contrasts: tuple[EntryContrast, ...] = ()

    @property
    def is_unbounded_in_time(self) -> bool:
        """True for the default domain, which records no training period and so accepts any step and time."""
        return math.isinf(self.last_time)

    @classmethod
    def from_trajectories(cls, rows: Trajectories, schema: Schema) -> TrainingDomain:
        """Estimate the domain from the training `rows`."""
        column_bounds = []
        for name, values in get_numeric_columns(rows, schema).items():
            if np.fmax.reduce(values) > np.fmin.reduce(values):  # a constant column has no scale
                (low, sentinel_low) = _compute_upper_bounds(-values, rows)
                (high, sentinel_high) = _compute_upper_bounds(values, rows)
                # If all training values are non-negative, -99 is a sentinel, and so is -9 if their minimum is 0 or 1.
                minimum = np.nanmin(values)
                sentinel_low = 0.0 if minimum in (0, 1) else -min(sentinel_low, 10.0 if minimum > 0 else math.inf)
                median = float(np.nanmedian(values))
                low_slope = _estimate_bound_slope(-values, rows)
                high_slope = _estimate_bound_slope(values, rows)
                column_bounds.append(
                    ColumnBounds(name, median, -low, high, low_slope, high_slope, sentinel_low, sentinel_high)
                )
        entry_times = rows.observations.time[rows.first_rows]
        last_time = float(rows.observations.time.max())
        enrolment_end = _estimate_enrolment_end(entry_times, last_time) if len(rows) > rows.people else math.inf
        late_entries = tuple(np.unique(entry_times[entry_times > enrolment_end]).tolist())
        entry_evidence = find_max_entry_time(rows, schema), find_entry_contrasts(rows, schema)
        return cls(
            tuple(column_bounds), int(rows.lengths.max()) - 1, last_time, enrolment_end, late_entries, *entry_evidence
        )

    def require_within_bounds(self, panel: Panel, times: Array | None = None) -> None:
        """Raise DataError if a numeric value of `panel` is outside its column's bounds.

        `times` overrides the rows' times when visits are counted from a stored history.
        """
        rows = panel.rows
        schema = panel.schema
        time = rows.observations.time if times is None else times
        extra_steps = np.maximum(
            rows.step - self.follow_up, (time - self.last_time) / schema.time_index.increment
        ).clip(0)
        columns = get_numeric_columns(rows, schema)
        for bounds in self.column_bounds:
            values = columns[bounds.name]
            adjusted_for_low = values + bounds.low_slope * extra_steps
            adjusted_for_high = values - bounds.high_slope * extra_steps
            is_outside = (adjusted_for_low < bounds.sentinel_low) | (adjusted_for_high > bounds.sentinel_high)
            is_outside[is_outside] = np.isin(values[is_outside], NINE_SENTINELS)
            is_outside |= (adjusted_for_low < bounds.low) | (adjusted_for_high > bounds.high)
            if is_outside.any():
                is_outside &= ~_is_continuation(values, rows, bounds) & ~np.isin(
                    values, get_declared_numbers(schema.real, bounds.name)
                )
                panel.reject_rows(
                    is_outside,
                    f"Column {bounds.name!r} holds {format_list(_list_distinct_values(values[is_outside]), 3)}, "
                    f"which the fitted data rule out (their median is {bounds.median:.4g})",
                    "Correct these values or make them blank. If they are right, pass a Panel that lists them in "
                    "real=, or fit again on data that include them.",
                )

    def validate_panel(self, panel: Panel, new: Any) -> Panel:
        """Return `panel` after validating its values and its first rows. `new` declares people to be new."""
        self.require_within_bounds(panel)
        self.require_first_visits(panel, np.arange(panel.rows.people), new)
        return panel

    def require_first_visits(self, panel: Panel, people: Array, new: Any) -> None:
        """Raise DataError if the first rows of `people`, indices in `panel`, are later visits and not in `new`."""
        rows = panel.rows
        schema = panel.schema
        self.require_valid_entry(rows.ids[people], rows.observations.time[rows.first_rows[people]], schema, new)
        people = people[_is_undeclared(rows.ids[people], new)]
        if not len(people) or (math.isinf(self.max_entry_time) and not self.entry_contrasts):
            return
        columns = stack_entry_columns(rows, schema)[rows.first_rows[people]]
        is_late = np.isin(np.arange(len(rows)), rows.first_rows[people[columns[:, -1] > self.max_entry_time]])
        panel.reject_rows(
            is_late,
            f"Some people's first rows have a {schema.t!r} later than any first visit in the fitted data",
            _ADVICE,
        )
        for contrast in self.entry_contrasts:
            p_value = contrast.compute_p_value(columns[rows.level[people] == contrast.level, contrast.column])
            if p_value < tuning.ENTRY_FALSE_ALARM_RATE / len(self.entry_contrasts):
                raise DataError(
                    f"In level {schema.world_labels[contrast.level]!r}, the values of "
                    f"{(*schema.state_names, schema.t)[contrast.column]!r} in people's first rows resemble later "
                    f"visits in the fitted data, not first visits. {_ADVICE}"
                )

    def require_valid_entry(self, ids: Array, times: Array, schema: Schema, new: Any = False) -> None:
        """Raise DataError if any of `ids` that is not in `new` enters at `times` when no training person did."""
        tolerance = STEP_TOLERANCE * schema.time_index.increment
        late_entries = np.array([*self.late_entries, np.inf])
        is_late = (times > self.enrolment_end + tolerance) & (
            late_entries[np.searchsorted(late_entries, times - tolerance)] > times + tolerance
        )
        is_late &= _is_undeclared(ids, new)
        if is_late.any():
            time_labels = [
                str(time).removesuffix("T00:00:00.000")
                for time in schema.time_index.decode_times(np.unique(times[is_late]))
            ]
            raise DataError(
                f"The first row of {schema.id} {format_list(np.asarray(ids)[is_late])} is at {schema.t} "
                f"{', '.join(time_labels[:3])}, when nobody entered the fitted data. {_ADVICE}"
            )


def _is_undeclared(ids: Array, new: Any) -> Array:
    """Return whether each of `ids` is not declared new by `new`, a boolean or a list of ids."""
    if is_list_like(new):
        return np.asarray(~pd.Index(ids).isin(list(new)))
    if not isinstance(new, bool | np.bool_):
        raise DataError(f"new={new!r} must be True, False or a list of ids.")
    return np.full(len(ids), not new)


def _list_distinct_values(values: Array) -> list[float]:
    return [int(value) if value.is_integer() and abs(value) < 1e15 else value for value in np.unique(values).tolist()]


def _compute_upper_bounds(values: Array, rows: Trajectories) -> tuple[float, float]:
    """Return the upper bound for any of `values`, and the tighter upper bound for sentinel codes."""
    maximum = np.nanmax(values)
    minimum = np.nanmin(values)
    is_count = not (values % 1 > 0).any() and ((values > minimum) & (values < maximum)).any()
    span = max(maximum - minimum, tuning.DOMAIN_MIN_COUNT_RANGE if is_count else 0)
    upper_bound = max(
        maximum + tuning.DOMAIN_MIN_MARGIN * span,
        compute_prediction_limit(values, rows.first_rows, tuning.DOMAIN_FALSE_REJECTION_RATE),
    )
    sentinel_bound = max(
        maximum + (maximum - minimum),
        compute_prediction_limit(values, rows.first_rows, tuning.DOMAIN_FALSE_SENTINEL_RATE),
    )
    return float(upper_bound), float(sentinel_bound)


def _estimate_bound_slope(values: Array, rows: Trajectories) -> float:
    """Return the upper bound's increase per step: 0 unless `values` grow during follow-up, as counts and trends do."""
    known_rows = np.flatnonzero(~np.isnan(values))
    starts = np.flatnonzero(np.diff(rows.person[known_rows], prepend=-1))
    first_rows = known_rows[starts]
    last_rows = known_rows[np.append(starts[1:], len(known_rows)) - 1]
    centre = np.median(values[first_rows])
    increase = np.maximum(values[last_rows], centre) - np.maximum(values[first_rows], centre)
    is_monotone = (np.diff(values[known_rows])[np.diff(rows.person[known_rows]) == 0] >= 0).all()
    is_binary = np.isin(values[known_rows], (values[known_rows].min(), values[known_rows].max())).all()
    has_drift = not is_binary and increase.mean() > tuning.DOMAIN_GROWTH_Z * increase.std() / math.sqrt(len(increase))
    if not increase.any() or not (is_monotone or has_drift):
        return 0.0
    return float(
        tuning.DOMAIN_MIN_MARGIN
        * ((values[last_rows] - values[first_rows]) / np.maximum(last_rows - first_rows, 1)).max()
    )


def _is_continuation(values: Array, rows: Trajectories, bounds: ColumnBounds) -> Array:
    """Return whether each of `values` is no farther from the person's previous value than that is from the median.

    This accepts compound growth of up to a factor of 2 per observation.
    """
    previous_index = np.roll(np.maximum.accumulate(np.where(np.isnan(values), -1, np.arange(len(values)))), 1)
    has_previous = (rows.step > 0) & (previous_index >= rows.first_rows[rows.person])
    return np.asarray(
        has_previous & (np.abs(values - values[previous_index]) <= np.abs(values[previous_index] - bounds.median))
    )


def _estimate_enrolment_end(entry_times: Array, last_time: float) -> float:
    """Return the last regular entry time, or inf if enrolment spans more than half of the period up to `last_time`."""
    first_entry = entry_times.min()
    cutoff = first_entry + 2 * (np.quantile(entry_times, tuning.ENROLMENT_QUANTILE, method="lower") - first_entry)
    return math.inf if cutoff > last_time else float(entry_times[entry_times <= cutoff].max())
