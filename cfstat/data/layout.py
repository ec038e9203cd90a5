"""The mapping of input rows to encoded rows, which are sorted by id and time and include filler rows for gaps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cfstat.core.errors import DataError
from cfstat.data import calendars
from cfstat.data.columns import build_label_array, encode_labels, is_categorical
from cfstat.data.input_table import InputTable
from cfstat.data.time_index import (
    STEP_TOLERANCE,
    TimeColumn,
    TimeIndex,
    UnevenTimesError,
    compute_day_of_week,
    infer_time_index,
    parse_time_index,
    read_times,
)
from cfstat.data.trajectories import MISSING_CODE, Array
from cfstat.data.validation.spelling import reject_inconsistent_ids
from cfstat.data.windows import assign_windows, build_window_index
from cfstat.limits import MAX_FILLER_PER_ROW, MAX_FILLER_ROWS

VISIT_ADVICE = "step='visit' to count each person's rows in time order, or windows= to round them to planned visits"
RejectRows = Callable[[Array, str, str], None]  # takes a mask over the sorted rows, the problem and the advice


@dataclass(frozen=True, eq=False)
class RowLayout:
    """The index (`position`) and `person` of each input row, and the `time` of each encoded row."""

    ids: Array  # (people,)
    lengths: Array  # (people,) rows, filler included
    person: Array  # (input rows,)
    position: Array  # (input rows,)
    time: Array  # (rows,)
    time_index: TimeIndex
    is_identity: bool  # the input was sorted and had no gaps

    @property
    def last_rows(self) -> Array:
        return np.cumsum(self.lengths) - 1

    @property
    def first_rows(self) -> Array:
        return np.cumsum(self.lengths) - self.lengths

    def scatter_values(self, values: Array, fill_value: Any) -> Array:
        """Return the `values` of the input rows in encoded row order, with `fill_value` in the gaps."""
        if self.is_identity:
            return values
        scattered = np.full((len(self.time), *values.shape[1:]), fill_value, dtype=values.dtype)
        scattered[self.position] = values
        return scattered

    def find_input_rows(self, mask: Array) -> Array:
        """Return the indices of the input rows at which `mask`, over the encoded rows, is true."""
        return np.flatnonzero(mask if self.is_identity else mask[self.position])


def build_layout(
    table: InputTable, step: Any = None, fitted: TimeIndex | None = None, windows: Any = None
) -> RowLayout:
    """Validate the ids and times of `table`, and return its layout.

    The time index is `fitted` if given, or else is built from `step` or `windows`, or else is inferred.
    """
    person, ids = _encode_ids(table)
    times = read_times(table[table.t])
    table.reject_rows(
        np.flatnonzero(np.isnan(times.values)), f"Column {table.t!r} is blank", "t= requires a value in every row."
    )
    table.require_finite_values(table.t, times.values)
    table.reject_rows(
        np.flatnonzero(np.abs(times.values) > 2**63),
        f"Column {table.t!r} is too large",
        "Expected absolute values of at most 2**63.",
    )

    order = _find_sort_order(person, times.instants)
    is_same_person = np.diff(person if order is None else person[order]) == 0
    if order is not None:
        times = times.take(order)

    def reject_rows(mask: Array, problem: str, advice: str) -> None:
        table.reject_rows(np.flatnonzero(mask) if order is None else order[mask], problem, advice)

    def reject_pairs(pair_mask: Array, problem: str, advice: str) -> None:
        reject_rows(np.append(False, pair_mask & is_same_person), problem, advice)

    reject_pairs(
        times.instants[1:] == times.instants[:-1],
        f"The table has duplicate rows for one {table.id!r} and {table.t!r}",
        "Keep one row for each person and time. If ids are unique only within a site, combine the site and the id.",
    )
    try:
        time_index = fitted or _resolve_time_index(times, is_same_person, step, windows, reject_rows)
    except UnevenTimesError as error:
        reject_pairs(
            np.diff(error.min_spacing.encode_times(times)) <= error.min_spacing.increment * (1 + STEP_TOLERANCE),
            f"The times in {table.t!r} are irregular. Rows are often {error.modal_spacing.describe_step()} apart, "
            f"but the step would have to be {error.min_spacing.describe_step()} or less, which makes most steps gaps",
            f"Correct these times, or give {VISIT_ADVICE}, or give the step (such as step=1 or, for dates, "
            f"step='month').",
        )
        raise

    row_counts = np.bincount(person)
    first_rows = np.cumsum(row_counts) - row_counts
    position = np.arange(len(person))
    if time_index.unit == "visit":
        time = (position - np.repeat(first_rows, row_counts)).astype(float)
        lengths = row_counts
    else:
        time = _encode_times(times, is_same_person, time_index, fitted is not None, reject_rows)
        lengths = row_counts
        steps = np.diff(time)
        steps /= time_index.increment
        steps[~is_same_person] = 1
        if len(steps) and not 1 - STEP_TOLERANCE <= steps.min() <= steps.max() <= 1 + STEP_TOLERANCE:
            step_counts = np.rint(steps)
            reject_pairs(
                (np.abs(steps - step_counts) > STEP_TOLERANCE) | (step_counts < 1),
                f"The times in {table.t!r} are irregular. Some are not a whole number of steps of "
                f"{time_index.describe_step()} after the person's row before",
                "Give times with the spacing of the fitted data."
                if fitted
                else f"Correct them, or give {VISIT_ADVICE}, or give a step= that divides every spacing.",
            )
            if (filler_count := step_counts.sum() - len(step_counts)) > (
                max_filler_count := max(MAX_FILLER_ROWS, MAX_FILLER_PER_ROW * len(person))
            ):
                reject_pairs(
                    step_counts == step_counts.max(),
                    f"With a step of {time_index.describe_step()}, the gaps in {table.t!r} span "
                    f"{filler_count:,.0f} rows; the limit is {max_filler_count:,}. The longest ends here",
                    f"Correct the times, or give a longer step=, or {VISIT_ADVICE}.",
                )
            position[1:] = np.cumsum(step_counts)
            lengths = np.diff(position[first_rows], append=position[-1] + 1)
            time = _fill_gap_times(time, position, time_index.increment)

    is_identity = order is None and len(time) == len(person)
    if order is not None:
        position[order] = position.copy()
    return RowLayout(ids, lengths, person, position, time, time_index, is_identity)


def _resolve_time_index(
    times: TimeColumn, is_same_person: Array, step: Any, windows: Any, reject_rows: RejectRows
) -> TimeIndex:
    """Return the TimeIndex that `windows` or `step` specifies, or infer it from `times` if both are None."""
    if windows is not None:
        if step is not None:
            raise DataError(f"Give either step={step!r} or windows={windows!r}, not both: each window is one step.")
        return build_window_index(windows, times)
    if step is not None:
        time_index = calendars.parse_weekly_index(step, times) or parse_time_index(step, times)
        return calendars.infer_local_time_index(times, is_same_person, time_index) or time_index
    calendars.reject_serial_dates(times, is_same_person)
    if calendar_index := calendars.infer_weekly_index(times, is_same_person) or calendars.infer_local_time_index(
        times, is_same_person, None
    ):
        return calendar_index
    reject_rows(
        calendars.find_weekend_outliers(times, is_same_person),
        f"The dates in {times.name!r} are weekdays, but for a few",
        "Correct these or leave them out, so that weekends do not count as steps, or give step='day' if they should.",
    )
    return infer_time_index(times, is_same_person)


def _encode_times(
    times: TimeColumn, is_same_person: Array, time_index: TimeIndex, is_fitted: bool, reject_rows: RejectRows
) -> Array:
    """Encode the sorted `times` under `time_index`, whose unit is not "visit", rounding them to any windows."""
    if times.visit_names and not time_index.visit_names:
        raise DataError(f"Column {times.name!r} holds the names of visits, but the fitted data had times.")
    time = calendars.convert_local_or_utc(times, is_same_person, time_index)
    if time_index.unit == "weekdays":
        reject_rows(
            ~np.isin(compute_day_of_week(times.values), time_index.weekdays),
            f"The step is {time_index.describe_step()!r}, but {times.name!r} has other days of the week",
            "Correct these dates or leave them out, or fit on a Panel with step='day'.",
        )
    if not time_index.windows and not time_index.is_rounded:
        return time
    first_rows = np.maximum.accumulate(np.where(np.append(True, ~is_same_person), np.arange(len(time)), 0))
    time, distance = assign_windows(times, first_rows, time_index, is_fitted)
    reject_rows(
        np.isnan(time), f"Some times in {times.name!r} are in no window", "Remove these rows, or extend windows=."
    )
    # Dropping a row would discard its action and reward, so the user must resolve the conflict.
    shares_window = (np.diff(time) == 0) & is_same_person
    is_next_closer = np.diff(distance) < 0
    reject_rows(
        np.append(shares_window & is_next_closer, False) | np.append(False, shares_window & ~is_next_closer),
        f"Some rows share a window with a row of the same person whose {times.name!r} is nearer to the planned time",
        "Remove these rows, merge each with the other row (summing the rewards), or narrow windows=.",
    )
    return time


def _encode_ids(table: InputTable) -> tuple[Array, Array]:
    """Return the person index of each row of `table`, and the sorted ids."""
    column = table[table.id]
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iu":
        values = column.to_numpy(dtype=None if column.dtype == np.uint64 else np.int64)
        if (values[1:] >= values[:-1]).all():
            is_new_person = np.concatenate([[True], values[1:] != values[:-1]])
            return np.cumsum(is_new_person) - 1, values[is_new_person]
        return pd.factorize(values, sort=True)
    person, ids = encode_labels(column.astype(object) if is_categorical(column) else column)
    table.reject_rows(
        np.flatnonzero(person == MISSING_CODE), f"Column {table.id!r} is blank", "id= requires a value in every row."
    )
    reject_inconsistent_ids(table.id, ids)
    return person, build_label_array(ids)


def _find_sort_order(person: Array, time: Array) -> Array | None:
    """Return the permutation that sorts rows by `person` and `time`, or None if they are already sorted."""
    if ((person[1:] > person[:-1]) | ((person[1:] == person[:-1]) & (time[1:] >= time[:-1]))).all():
        return None
    key, unique_times = pd.factorize(time, sort=True)
    key += person * len(unique_times)  # one integer key sorts several times faster than two
    return np.argsort(key)


def _fill_gap_times(time: Array, position: Array, increment: float) -> Array:
    """Return the time of every encoded row. Filler rows advance by `increment` from the preceding input row."""
    spans = np.diff(position, append=position[-1] + 1)
    return np.repeat(time, spans) + (np.arange(position[-1] + 1) - np.repeat(position, spans)) * increment
