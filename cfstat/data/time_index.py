"""Parsing of time columns, and their mapping to a regular numeric index."""

import datetime
import re
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from cfstat.core.errors import DataError, format_list
from cfstat.data.columns import factorize_column, map_codes, parse_number, read_numbers, to_python_scalar
from cfstat.data.trajectories import Array

MICROSECONDS_PER_DAY = 86_400_000_000
STEP_TOLERANCE = 1e-3  # as a fraction of a step; covers float32 rounding
ISO_DATE = re.compile(r"\s*\d{4}-\d\d(-\d\d([T ]\d\d:.*)?)?\s*")
MONTHS_PER_UNIT = {"month": 1, "quarter": 3, "year": 12}
DAYS_PER_UNIT = {"second": 1 / 86400, "minute": 1 / 1440, "hour": 1 / 24, "day": 1.0, "week": 7.0}
DAY_NAMES = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
WEEKDAYS = (0, 1, 2, 3, 4)
UNIT_ABBREVIATIONS = {"s": "second", "min": "minute", "h": "hour", "d": "day", "w": "week", "dai": "day"}


@dataclass(frozen=True)
class TimeColumn:
    """A parsed time column: numbers, durations in days, or dates in days since 1970 in local time."""

    name: str
    kind: str  # "numbers", "durations" or "dates"
    values: Array
    instants: Array  # equal to `values`, but in UTC for dates with a time zone
    visit_names: tuple[str, ...] = ()  # if not empty, `values` are indices into it

    def take(self, order: Array) -> TimeColumn:
        values = self.values[order]
        instants = values if self.instants is self.values else self.instants[order]
        return TimeColumn(self.name, self.kind, values, instants, self.visit_names)


@dataclass(frozen=True)
class TimeIndex:
    """The mapping from the time column to `ObservationBatch.time`, in which one step has length `increment`.

    `unit` is "number" (the column's unit), "visit" (a person's rows, counted from 0), "duration" (days), or for dates
    "days", "weekdays" or "months" (calendar units since January 1970), or "instants" or "local" (fractional days since
    then, in UTC or local time). With `visit_names` or `windows`, a time is an index into them.
    """

    increment: float = 1.0
    unit: str = "number"
    visit_names: tuple[str, ...] = ()  # in chronological order
    weekdays: tuple[int, ...] = ()  # the days that "weekdays" counts; 0 is Monday
    windows: tuple[tuple[float, float, float], ...] = ()  # (planned time, earliest, latest)
    is_rounded: bool = False  # True if times are rounded to the nearest step

    def encode_times(self, times: TimeColumn) -> Array:
        """Return `times` in this index's unit. For unit "visit", the caller counts each person's rows instead."""
        expected = {"number": "numbers", "duration": "durations"}.get(self.unit, "dates")
        if times.kind != expected:
            raise DataError(f"Column {times.name!r} holds {times.kind}, but the fitted data had {expected}.")
        if self.unit == "months":
            return _convert_to_dates(times.values).astype("datetime64[M]").astype(float)
        if self.unit == "weekdays":
            return np.busday_count(self._first_day, _convert_to_dates(times.values), self._weekmask).astype(float)
        if self.unit == "local":
            return times.values
        return np.floor(times.values) if self.unit == "days" else times.instants

    @property
    def _weekmask(self) -> list[bool]:
        return [day in self.weekdays for day in range(7)]

    @property
    def _first_day(self) -> np.datetime64:
        return np.busday_offset("1970-01-01", 0, "forward", self._weekmask)

    def align_times(self, time: Array, expected_time: Array) -> Array:
        """Align `time`, of rows passed without their history, with each person's next `expected_time`."""
        if self.unit == "visit":
            return expected_time
        return (
            np.where(np.abs(time - expected_time) <= self.increment / 2, expected_time, time)
            if self.is_rounded
            else time
        )

    def to_recorded_scale(self, kind: str) -> TimeIndex:
        """Return the index that decodes the `TimeColumn.instants` of a column of this `kind`."""
        return TimeIndex(
            1.0, {"numbers": "number", "durations": "duration", "dates": "instants"}[kind], self.visit_names
        )

    def to_panel_arguments(self) -> dict[str, Any]:
        """Return the `step` or `windows` keyword argument with which a Panel has this index."""
        if self.windows:
            return {"windows": {planned_time: (low, high) for planned_time, low, high in self.windows}}
        step = {"number": self.increment, "visit": "visit"}.get(self.unit, self.describe_step())
        return {"windows" if self.is_rounded else "step": step}

    def decode_times(self, time: Array) -> Array:
        """Convert the encoded `time` to numbers, visit names, dates or durations. A month becomes its first day."""
        if self.unit == "number" and (self.visit_names or self.windows):
            visit_index = np.rint(time).astype(np.intp)
            extra_steps = np.arange(1, visit_index.max(initial=0) + 2 - len(self.visit_names or self.windows))
            if self.visit_names:
                return np.array(
                    [*self.visit_names, *(f"{self.visit_names[-1]} + {step}" for step in extra_steps)], dtype=object
                )[visit_index]
            planned_times = [window[0] for window in self.windows]
            return TimeIndex().decode_times(
                np.append(planned_times, planned_times[-1] + extra_steps * (planned_times[-1] - planned_times[-2]))[
                    visit_index
                ]
            )
        if self.unit == "weekdays":
            days = np.busday_offset(self._first_day, np.rint(time).astype(np.int64), weekmask=self._weekmask)
            return np.asarray(days.astype("datetime64[ms]"))
        if self.unit in ("number", "visit"):
            is_integer = float(self.increment).is_integer() and (np.abs(time) < 2**63).all() and (time % 1 == 0).all()
            return time.astype(np.int64) if is_integer else time
        if self.unit == "months":
            return np.rint(time).astype(np.int64).astype("datetime64[M]").astype("datetime64[ms]")
        return np.rint(time * 86_400_000).astype("timedelta64[ms]" if self.unit == "duration" else "datetime64[ms]")

    def describe_step(self) -> str:
        """Return the length of one step as text, such as "2 weeks"."""
        if self.visit_names or self.windows:
            return "one visit"
        if self.unit == "weekdays":
            return "weekday" if self.weekdays == WEEKDAYS else " ".join(DAY_NAMES[day] for day in self.weekdays)
        if self.unit in ("number", "visit"):
            return "one visit" if self.unit == "visit" else f"{self.increment:g}"
        unit_sizes = MONTHS_PER_UNIT if self.unit == "months" else DAYS_PER_UNIT
        exact_units = [
            unit_name for unit_name, size in unit_sizes.items() if round(self.increment / size, 6).is_integer()
        ] or ["second"]
        count = round(self.increment / unit_sizes[exact_units[-1]], 6)
        return f"{count:g} {exact_units[-1]}{'' if count == 1 else 's'}"


def read_times(column: pd.Series) -> TimeColumn:
    """Parse a `column` of numbers, dates, periods, durations or ordered visit names. Missing values become NaN."""
    name = str(column.name)
    if names := get_visit_names(column):
        values = map_codes(column.array.codes, range(len(names)), np.nan)
        return TimeColumn(name, "numbers", values, values, names)
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = pd.Series(np.asarray(column), name=name).infer_objects()
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    if column.dtype.kind == "m":
        days = pd.to_timedelta(column).to_numpy(dtype="timedelta64[us]", na_value=np.timedelta64("NaT", "us"))
        days = days / np.timedelta64(1, "D")
        return TimeColumn(name, "durations", days, days)
    if column.dtype.kind == "M":
        dates = pd.DatetimeIndex(column)
        local_days = _convert_to_days(dates if dates.tz is None else dates.tz_localize(None))
        return TimeColumn(
            name, "dates", local_days, local_days if dates.tz is None else _convert_to_days(dates.tz_convert(None))
        )
    if column.dtype.kind not in "iufb":
        codes, labels = factorize_column(column)
        if any(ISO_DATE.fullmatch(str(label)) for label in labels):
            timestamps = [_parse_timestamp(str(label), name) for label in labels]
            local_days = _convert_to_days(pd.DatetimeIndex([timestamp.tz_localize(None) for timestamp in timestamps]))
            utc_days = _convert_to_days(pd.to_datetime(timestamps, utc=True).tz_convert(None))
            return TimeColumn(name, "dates", map_codes(codes, local_days, np.nan), map_codes(codes, utc_days, np.nan))
    values = read_numbers(
        column,
        "Time is a number or a date: write dates as 2024-01-31, or use pandas.to_datetime. For names of visits, make "
        "the column an ordered Categorical.",
    )
    return TimeColumn(name, "numbers", values, values)


def get_visit_names(column: pd.Series) -> tuple[str, ...]:
    """Return the categories of `column` if it is an ordered Categorical of neither numbers nor dates, or else ()."""
    if not isinstance(column.dtype, pd.CategoricalDtype) or not column.dtype.ordered:
        return ()
    categories = column.dtype.categories
    texts = [category for category in categories if isinstance(category, str | pd.Interval)]
    is_named = any(parse_number(str(category)) is None and not ISO_DATE.fullmatch(str(category)) for category in texts)
    return tuple(str(to_python_scalar(category)) for category in categories) if is_named else ()


def compute_day_of_week(days: Array) -> Array:
    """Return the weekday (0 is Monday) of `days` since 1970-01-01, which was a Thursday."""
    return (np.floor(days).astype(np.int64) + 3) % 7


def _parse_timestamp(text: str, name: str) -> pd.Timestamp:
    try:
        if ISO_DATE.fullmatch(text):
            return pd.Timestamp(text.strip())
    except ValueError:
        pass
    raise DataError(f"Column {name!r} holds dates, but also {text!r}. Use the ISO format, as in 2024-01-31.")


def _convert_to_days(dates: pd.DatetimeIndex) -> Array:
    return (dates.to_numpy().astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(
        MICROSECONDS_PER_DAY, "us"
    )


def _convert_to_dates(days: Array) -> Array:
    return np.floor(days).astype(np.int64).astype("datetime64[D]")


def parse_time_index(step: Any, times: TimeColumn) -> TimeIndex:
    """Return the TimeIndex for `step`: "visit", a number (of days, for dates), a timedelta, or text like "2 weeks"."""
    increment = None
    is_monthly = False
    if isinstance(step, str):
        if step == "visit":
            return TimeIndex(1.0, "visit", times.visit_names)
        increment = parse_number(step)
        match = re.fullmatch(r"\s*(\d+\.?\d*)?\s*([a-z]{2,}?|[shdw])(?:s|ly)?\s*", step.lower())
        if match and times.kind != "numbers":
            unit_name = UNIT_ABBREVIATIONS.get(match[2], match[2])
            is_monthly = unit_name in MONTHS_PER_UNIT and times.kind == "dates"
            increment = float(match[1] or 1) * (
                MONTHS_PER_UNIT[unit_name] if is_monthly else DAYS_PER_UNIT.get(unit_name, 0)
            )
    elif isinstance(step, datetime.timedelta | np.timedelta64):
        if times.kind != "numbers" and not str(step).endswith(("months", "years")):
            increment = pd.Timedelta(step) / pd.Timedelta(days=1)
    elif isinstance(step, Real) and not isinstance(step, bool):
        increment = float(step)
    if increment is None or not 0 < increment < np.inf or (is_monthly and not increment.is_integer()):
        expected = "a positive number" if times.kind == "numbers" else "a length such as 'day', '2 weeks' or 'month'"
        raise DataError(f"step={step!r} does not suit the {times.kind} in {times.name!r}. Give {expected}, or 'visit'.")
    if times.visit_names and increment != 1:
        raise DataError(
            f"Column {times.name!r} holds the names of visits, which are one step apart. Omit step={step!r}."
        )
    if times.kind == "dates":
        return TimeIndex(increment, "months" if is_monthly else "days" if increment.is_integer() else "instants")
    return TimeIndex(increment, "number" if times.kind == "numbers" else "duration", times.visit_names)


def infer_time_index(times: TimeColumn, is_same_person: Array) -> TimeIndex:
    """Infer the TimeIndex of the sorted `times`. `is_same_person[i]` is True if rows i and i + 1 share a person."""
    if times.visit_names:
        return TimeIndex(visit_names=times.visit_names)
    unit = _infer_unit(times, is_same_person)
    spacings = np.diff(TimeIndex(1.0, unit).encode_times(times))[is_same_person]
    if not len(spacings):
        return TimeIndex(1.0, unit)
    min_spacing = spacings.min()
    is_single_step = spacings <= min_spacing * (1 + STEP_TOLERANCE)
    time_index = TimeIndex(
        _round_to_fraction(
            float(spacings.mean(where=is_single_step)), 86400 if unit in ("instants", "duration") else 1
        ),
        unit,
    )
    if is_single_step.all():
        return time_index
    _reject_integer_dates(times, is_same_person)
    multiples, counts = np.unique(np.round(spacings[~is_single_step] / min_spacing, 2), return_counts=True)
    # With missed visits the minimum spacing is still the most frequent; with a mistyped time it is rare.
    single_step_share = is_single_step.mean()
    if single_step_share < 1 / 2 and (single_step_share < 1 / 3 or is_single_step.sum() <= counts.max()):
        raise UnevenTimesError(
            time_index, TimeIndex(_round_to_fraction(min_spacing * multiples[counts.argmax()], 1), unit)
        )
    return time_index


class UnevenTimesError(Exception):
    """Raised if the minimum spacing is too rare to be the step. The caller reports the affected rows."""

    def __init__(self, min_spacing: TimeIndex, modal_spacing: TimeIndex) -> None:
        self.min_spacing = min_spacing
        self.modal_spacing = modal_spacing


def _infer_unit(times: TimeColumn, is_same_person: Array) -> str:
    """Return the coarsest `TimeIndex.unit` in which each person's `times` are regular."""
    if times.kind != "dates":
        return "number" if times.kind == "numbers" else "duration"
    spacings = np.diff(times.values)[is_same_person]
    if (np.abs(spacings - np.rint(spacings)) > 1e-7).any() or (spacings < 0.5).any():
        return "instants"
    if not len(spacings) or spacings.min() < 27.5:
        return "days"
    dates = _convert_to_dates(times.values)
    months = dates.astype("datetime64[M]")
    day_of_month = (dates - months).astype(int)
    is_month_end = (dates + np.timedelta64(1, "D")).astype("datetime64[M]") != months
    # A month's last day matches any later day number, as February 28 matches January 31.
    day_change = np.diff(day_of_month)
    is_same_day = (day_change == 0) | ((day_change < 0) & is_month_end[1:]) | ((day_change > 0) & is_month_end[:-1])
    return "months" if (is_same_day & (months[1:] != months[:-1]))[is_same_person].all() else "days"


def _round_to_fraction(spacing: float, subdivisions: int) -> float:
    """Return the simple fraction of 1 / `subdivisions` that is within rounding error of `spacing`, if there is one."""
    fraction = float(Fraction(spacing * subdivisions).limit_denominator(1000) / subdivisions)
    return fraction if abs(fraction - spacing) < 1e-5 * spacing else float(spacing)


def _reject_integer_dates(times: TimeColumn, is_same_person: Array) -> None:
    """Raise DataError if `times` look like YYYYMM or YYYYMMDD, where 202012 to 202101 would be a gap of 88 steps."""
    low = times.values.min()
    high = times.values.max()
    if times.kind != "numbers" or not (190001 <= low <= high <= 210012 or 19000101 <= low <= high <= 21001231):
        return
    month = (times.values if high < 1e6 else times.values // 100) % 100
    if ((month >= 1) & (month <= 12)).all() and np.diff(times.values // 100)[is_same_person].any():
        raise DataError(
            f"Column {times.name!r} seems to hold dates written as numbers, such as "
            f"{format_list([int(low), int(high)])}. "
            f"Convert them to dates, with format {'%Y%m' if high < 1e6 else '%Y%m%d'!r} (date_format= for a file)."
        )
