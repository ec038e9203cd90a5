"""Parsing of numeric, date and visit times, and inference of the step."""

import datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cfstat.core.errors import DataError
from cfstat.data import Panel, decode_trajectories, encode_panel
from cfstat.data.time_index import TimeIndex
from tests.tables import make_schedule_table


def create_dates_with_gap(start, freq, **options):
    """Return 5 dates from `start` at frequency `freq`, with the fourth removed."""
    return pd.date_range(start, periods=5, freq=freq, **options).delete(3)


@pytest.mark.parametrize(
    ("times_by_person", "time_index"),
    [
        ([[1980, 1982, 1984, 1988], [1981, 1983, 1985, 1989]], TimeIndex(2.0)),
        ([np.float32([0.1, 0.2, 0.3, 0.5])], TimeIndex(0.1)),
        ([np.array([0, 1, 2, 4]) / 12 + 2020], TimeIndex(1 / 12)),
        (
            [create_dates_with_gap("2024-01-01", "7D"), create_dates_with_gap("2024-01-04", "7D")],
            TimeIndex(7.0, "days"),
        ),
        ([create_dates_with_gap("2024-02-01", "28D")], TimeIndex(28.0, "days")),
        ([create_dates_with_gap("2024-03-08 09:00", "D", tz="America/New_York")], TimeIndex(1.0, "days")),
        ([create_dates_with_gap("2024-11-03 00:00", "h", tz="America/New_York")], TimeIndex(1 / 24, "instants")),
        (
            [create_dates_with_gap("2024-01-31", "ME"), create_dates_with_gap("2023-12-01", "MS")],
            TimeIndex(1.0, "months"),
        ),
        ([["2023-01-30", "2023-02-28", "2023-03-30", "2023-05-30"]], TimeIndex(1.0, "months")),
        ([["2023-11", "2023-12", "2024-01", "2024-03"]], TimeIndex(1.0, "months")),
        ([create_dates_with_gap("1960-01-01", "YS").date], TimeIndex(12.0, "months")),
        ([create_dates_with_gap("2024-01-01", "QS").to_period("Q")], TimeIndex(3.0, "months")),
        ([pd.to_timedelta([0, 6, 12, 24], unit="h")], TimeIndex(0.25, "duration")),
    ],
)
def test_spacing_is_inferred_within_people(times_by_person, time_index):
    panel = Panel(make_schedule_table(*times_by_person))
    assert panel.schema.time_index == time_index
    assert_array_equal(panel.rows.step[panel.position], [0, 1, 2, 4] * len(times_by_person))
    assert_allclose(
        np.diff(panel.rows.observations.time)[panel.rows.has_next_row[:-1]], time_index.increment, rtol=1e-6
    )
    round_tripped = encode_panel(decode_trajectories(panel.rows, panel.schema), panel.schema)
    assert_allclose(round_tripped.rows.observations.time, panel.rows.observations.time, rtol=1e-12)


@pytest.mark.parametrize("dtype", ["timestamp[us][pyarrow]", "date32[pyarrow]", "category", "datetime64[s]", object])
def test_dates_are_read_from_any_dtype(dtype):
    panel = Panel(make_schedule_table(create_dates_with_gap("1970-01-08", "7D")).astype({"t": dtype}))
    assert_array_equal(panel.rows.observations.time, [7, 14, 21, 28, 35])


@pytest.mark.parametrize(
    "times_by_person",
    [
        [[0, 2, 4, 6]] * 5 + [[0, 2, 3, 4]],
        [[0, 7, 14, 21]] * 5 + [[0, 7, 15, 21]],
        [[0, 1, 2, 3.5]],
        [[0, 1, 2, 4, 8, 12]],
        [create_dates_with_gap("2024-01-01", "MS")] * 5 + [pd.to_datetime(["2024-01-01", "2024-01-02"])],
    ],
)
def test_irregular_times_require_visit_step(times_by_person):
    with pytest.raises(DataError, match=r"irregular.*id \d at t.*step='visit'"):
        Panel(make_schedule_table(*times_by_person))
    panel = Panel(make_schedule_table(*times_by_person).iloc[::-1], step="visit")
    assert_array_equal(
        panel.rows.observations.time, np.concatenate([np.arange(len(times)) for times in times_by_person])
    )


@pytest.mark.parametrize(
    ("times", "step", "expected_positions"),
    [
        ([0, 1, 2, 4, 8, 12], 1, [0, 1, 2, 4, 8, 12]),
        ([0, 4], "2", [0, 2]),
        (["2024-01-03", "2024-02-09", "2024-04-01"], "monthly", [0, 1, 3]),
        (["2024-01-01 09:30", "2024-01-02 08:10"], "daily", [0, 1]),
        (["2024-01-01", "2024-01-29"], "2 weeks", [0, 2]),
        (["2024-01-01", "2024-01-29"], "7D", [0, 4]),
        (["2024-01-01", "2024-01-02"], datetime.timedelta(hours=12), [0, 2]),
    ],
)
def test_explicit_step_determines_positions(times, step, expected_positions):
    assert_array_equal(Panel(make_schedule_table(times), step=step).position, expected_positions)


@pytest.mark.parametrize(
    ("times", "step", "message"),
    [
        ([0, 1, 2, 1e15], None, "the limit is"),
        ([202011, 202012, 202101, 202102], None, "dates written as numbers"),
        ([0, 1], "week", "does not suit"),
        ([0, 1], 0, "does not suit"),
        (["2024-01-01", "2024-01-02"], "5ms", "does not suit"),
        ([0, 3], 2, "not a whole number of steps"),
        (["2024-01-01", "2024-02-30"], None, "'2024-02-30'"),
        (["baseline", "week 1"], None, "Time is a number or a date"),
    ],
)
def test_invalid_times_are_rejected(times, step, message):
    with pytest.raises(DataError, match=message):
        Panel(make_schedule_table(times), step=step)
