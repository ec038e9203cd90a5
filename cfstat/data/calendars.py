"""Schedules that are irregular in elapsed time: working days, and local times across daylight saving changes."""

import re
from dataclasses import replace

import numpy as np

from cfstat import tuning
from cfstat.core.errors import DataError
from cfstat.data.time_index import DAY_NAMES, STEP_TOLERANCE, WEEKDAYS, TimeColumn, TimeIndex, compute_day_of_week
from cfstat.data.trajectories import Array

_SERIAL_OFFSETS = (25_569, 3653, 0)  # the serial number of 1970-01-01 in spreadsheets, in Stata and SAS, and in R
_SERIAL_RANGE = (3653, 73_050)  # from 1980 in R to 2099 in spreadsheets


def parse_weekly_index(step: object, times: TimeColumn) -> TimeIndex | None:
    """Return the TimeIndex for step="weekday" or for day names such as "Mon Wed Fri", or None for another `step`."""
    if not isinstance(step, str) or times.kind != "dates":
        return None
    if re.fullmatch(r"\s*(1 )?(week|working |business )days?\s*", step.lower()):
        return TimeIndex(1.0, "weekdays", weekdays=WEEKDAYS)
    day_names = step.title().replace(",", " ").split()
    if day_names and set(day_names) <= set(DAY_NAMES):
        return TimeIndex(
            1.0, "weekdays", weekdays=tuple(day for day, name in enumerate(DAY_NAMES) if name in day_names)
        )
    return None


def infer_weekly_index(times: TimeColumn, is_same_person: Array) -> TimeIndex | None:
    """Return a weekday TimeIndex if `times` fall only on some days of the week, and otherwise None."""
    if (day_spacings := _compute_day_spacings(times, is_same_person)) is None:
        return None
    start_days, spacings = day_spacings
    unused_weekdays = set(range(7)) - set(np.unique(compute_day_of_week(times.values)).tolist())
    skipped_dates = np.unique(
        np.concatenate([start_days[(spacings > offset) & (spacings < 7)] + offset for offset in range(1, 6)])
    )
    skip_counts = np.bincount(compute_day_of_week(skipped_dates), minlength=7)
    # A weekday that is skipped on only one date may be a holiday, unless it is part of a weekend.
    excluded_weekdays = {
        day
        for day in unused_weekdays
        if skip_counts[day] > 1 or (day > 4 and unused_weekdays >= {5, 6} and skip_counts[day])
    }
    time_index = TimeIndex(1.0, "weekdays", weekdays=tuple(day for day in range(7) if day not in excluded_weekdays))
    return (
        time_index
        if excluded_weekdays and (np.diff(time_index.encode_times(times))[is_same_person] == 1).mean() > 1 / 2
        else None
    )


def reject_serial_dates(times: TimeColumn, is_same_person: Array) -> None:
    """Raise DataError if `times` are serial day numbers of a working week, whose days off would be read as gaps."""
    if times.kind != "numbers" or not _SERIAL_RANGE[0] <= times.values.min() <= times.values.max() <= _SERIAL_RANGE[1]:
        return
    for offset in _SERIAL_OFFSETS:
        days = times.values - offset
        if infer_weekly_index(TimeColumn(times.name, "dates", days, days), is_same_person):
            raise DataError(
                f"Column {times.name!r} seems to hold dates as serial day numbers, such as {times.values[0]:g}: it "
                "skips the same days of each week. Convert them to dates, so that those days do not count as steps: "
                "for a spreadsheet, pandas.to_datetime(column, unit='D', origin='1899-12-30'). If they are not dates, "
                "give step=1."
            )


def find_weekend_outliers(times: TimeColumn, is_same_person: Array) -> Array:
    """Return the mask of weekend rows if they are rare and `times` otherwise skip from Friday to Monday."""
    if (day_spacings := _compute_day_spacings(times, is_same_person)) is None:
        return np.zeros(len(times.values), dtype=bool)
    start_days, spacings = day_spacings
    is_weekend = compute_day_of_week(times.values) > 4
    skipped_weekend_count = ((compute_day_of_week(start_days) == 4) & (spacings == 3)).sum()
    return np.asarray(is_weekend & (is_weekend.sum() < tuning.MAX_WEEKEND_ROW_RATE * skipped_weekend_count))


def _compute_day_spacings(times: TimeColumn, is_same_person: Array) -> tuple[Array, Array] | None:
    """Return the day of each non-final row and the days to the next row; None if `times` cannot be working days."""
    if times.kind != "dates" or not is_same_person.any():
        return None
    spacings = np.diff(times.values)[is_same_person]
    day_counts = np.rint(spacings)
    min_spacing = day_counts.min()
    if (
        np.abs(spacings - day_counts).max() > 1e-7
        or not 1 <= min_spacing < 7
        or (min_spacing > 1 and not (day_counts % min_spacing).any())
    ):
        return None
    return np.floor(times.values[:-1][is_same_person]), day_counts


def infer_local_time_index(times: TimeColumn, is_same_person: Array, time_index: TimeIndex | None) -> TimeIndex | None:
    """Return a local TimeIndex if `times` are regular in local time (08:00, 20:00) but not in UTC, or else None."""
    if (
        times.instants is times.values
        or not is_same_person.any()
        or (time_index is not None and time_index.unit != "instants")
    ):
        return None
    spacings = np.diff(times.values)[is_same_person]
    time_index = time_index or TimeIndex(round(spacings.min() * 86400) / 86400, "instants")
    if time_index.increment <= 0 or (
        (np.abs(spacings - np.rint(spacings)) < 1e-7).all() and time_index.increment.is_integer()
    ):
        return None
    is_local = _is_regular(times.values, is_same_person, time_index) and not _is_regular(
        times.instants, is_same_person, time_index
    )
    return replace(time_index, unit="local") if is_local else None


def convert_local_or_utc(times: TimeColumn, is_same_person: Array, time_index: TimeIndex) -> Array:
    """Encode `times` under the fitted `time_index`, in local time if they are regular only in it.

    Training data that span no daylight saving change cannot distinguish local time from UTC.
    """
    time = time_index.encode_times(times)
    if time_index.unit == "instants" and infer_local_time_index(times, is_same_person, time_index):
        first_rows = np.maximum.accumulate(np.where(np.append(True, ~is_same_person), np.arange(len(time)), 0))
        return np.asarray(times.values + (time - times.values)[first_rows])
    return time


def _is_regular(time: Array, is_same_person: Array, time_index: TimeIndex) -> bool:
    """Return True if each person's consecutive values of `time` differ by a positive integer number of steps."""
    steps = np.diff(time)[is_same_person] / time_index.increment
    return bool(((np.abs(steps - np.rint(steps)) <= STEP_TOLERANCE) & (steps > 1 / 2)).all())
