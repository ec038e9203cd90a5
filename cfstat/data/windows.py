"""Rounding of irregular times to planned visits."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from cfstat.core.errors import DataError
from cfstat.data.columns import parse_number, to_python_scalar
from cfstat.data.time_index import TimeColumn, TimeIndex, parse_time_index
from cfstat.data.trajectories import Array

DAYS_IN_MONTH = 365.25 / 12
WINDOWS_USAGE = (
    "Give the spacing of the visits (7, or for dates 'week'), their times ([0, 4, 12]), or their times and bounds "
    "({0: (-1, 1), 4: (2, 6)})."
)


def build_window_index(windows: Any, times: TimeColumn) -> TimeIndex:
    """Return the TimeIndex that the argument `windows` defines for the column `times`."""
    if times.visit_names:
        raise DataError(
            f"Column {times.name!r} holds the names of visits, but windows= requires numeric times or dates."
        )
    if isinstance(windows, Iterable) and not isinstance(windows, str | Mapping):
        windows = list(windows)
        # the command line passes a spacing as a list of one
        windows = windows[0] if len(windows) == 1 else windows
    if isinstance(windows, str) and "," in windows:
        windows = windows.split(",")
    if isinstance(windows, list | Mapping):
        if times.kind != "numbers":
            raise DataError(
                f"A list of windows needs numbers, and {times.name!r} holds {times.kind}. Give t= a column of days "
                "since each person's baseline, or give windows= a spacing such as '4 weeks'."
            )
        return TimeIndex(1.0, "number", windows=_parse_window_bounds(windows))
    try:
        time_index = parse_time_index(windows, times)
    except DataError:
        time_index = None
    if time_index is None or time_index.unit == "visit":
        raise DataError(f"windows={windows!r} does not suit the {times.kind} in {times.name!r}. {WINDOWS_USAGE}")
    return replace(time_index, is_rounded=True)


def _parse_window_bounds(windows: list[Any] | Mapping[Any, Any]) -> tuple[tuple[float, float, float], ...]:
    """Return the sorted (planned time, earliest, latest) of each of `windows`. A list is split at the midpoints."""

    def parse_time(value: Any) -> float:
        time = None if (label := to_python_scalar(value)) is None else parse_number(label)
        if time is None or not np.isfinite(time):
            raise DataError(f"windows= holds {value!r}, which is not a time. {WINDOWS_USAGE}")
        return time

    planned_times = sorted(map(parse_time, windows))
    if len(set(planned_times)) < max(len(planned_times), 2):
        raise DataError(
            f"windows= has the times {planned_times}; expected at least two times, all different. {WINDOWS_USAGE}"
        )
    if not isinstance(windows, Mapping):
        edges = [(earlier + later) / 2 for earlier, later in pairwise(planned_times)]
        edges = [2 * planned_times[0] - edges[0], *edges, 2 * planned_times[-1] - edges[-1]]
        return tuple(zip(planned_times, edges, edges[1:]))
    if any(np.shape(pair) != (2,) for pair in windows.values()):
        raise DataError(f"Each window in windows={windows!r} needs its earliest and its latest time. {WINDOWS_USAGE}")
    bounds = sorted((parse_time(time), parse_time(low), parse_time(high)) for time, (low, high) in windows.items())
    if any(not low <= time <= high for time, low, high in bounds) or any(
        earlier[2] > later[1] or earlier[2] == later[0] for earlier, later in pairwise(bounds)
    ):
        raise DataError(f"Each window in windows={windows!r} must contain its planned time and not overlap the next.")
    return tuple(bounds)


def assign_windows(times: TimeColumn, first_rows: Array, time_index: TimeIndex, is_fitted: bool) -> tuple[Array, Array]:
    """Return each row's time under `time_index` (NaN outside all windows) and its distance from the planned time.

    `first_rows`, of shape (rows,), indexes the first row of each row's person. A time on the boundary of two windows is
    assigned to the earlier one.
    """
    if time_index.windows:
        planned_times, low, high = np.array(time_index.windows).T
        window_index = np.minimum(np.searchsorted(high, times.values), len(planned_times) - 1)
        time = np.where(
            (times.values >= low[window_index]) & (times.values <= high[window_index]), window_index, np.nan
        )
        if is_fitted:  # simulated times continue after the last window, at the last spacing
            extra_steps = np.round((times.values - planned_times[-1]) / (planned_times[-1] - planned_times[-2]), 6)
            time = np.where((extra_steps > 0) & (extra_steps % 1 == 0), len(planned_times) - 1 + extra_steps, time)
        return time, np.abs(times.values - planned_times[window_index])
    if times.kind == "dates":  # each person's schedule starts at their first visit
        origin = time_index.encode_times(times)[first_rows]
        days = times.instants
        elapsed = (days - days[first_rows]) / (DAYS_IN_MONTH if time_index.unit == "months" else 1)
    else:
        origin = np.zeros(len(first_rows))
        elapsed = time_index.encode_times(times)
    steps = np.ceil(elapsed / time_index.increment - 1 / 2)
    return origin + steps * time_index.increment, np.abs(elapsed / time_index.increment - steps)
