"""Times at which nobody has a row, and serial dates."""

import numpy as np
import pandas as pd
import pytest

import cfstat
from cfstat import DataError, Panel
from cfstat.data.gaps import split_unobserved_times
from cfstat.estimation.value.follow_up import estimate_observed_value


def simulate_table(times, person_count=20):
    """Return a table with a decision at each of `times`, whose reward has mean 5 under every action."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": np.repeat(range(person_count), len(times)), "t": np.tile(times, person_count)})
    size = len(table)
    return table.assign(
        z=table.id % 2, state=rng.normal(size=size), action=rng.integers(2, size=size), reward=rng.normal(5, 1, size)
    )


@pytest.mark.parametrize("method", ["rollout", "fqe", "dr"])
def test_value_includes_lost_wave(method):
    panel = Panel(simulate_table([0, 2, 3, 4, 5], person_count=400))
    value = cfstat.policy_value(lambda rows: 0, panel, method=method, draws=10)
    assert value.estimate == pytest.approx(5 * (0.9 ** np.arange(6)).sum(), abs=0.6)
    assert "Nobody has a row at t 1" in value.method


def test_observed_value_includes_lost_wave():
    rows = Panel(simulate_table([0, 2, 3, 4, 5], person_count=400)).rows
    assert estimate_observed_value(rows, 1.0, 6, rows.sampling_design.weights)[0] == pytest.approx(30, abs=0.4)


@pytest.mark.parametrize(
    ("length", "absent", "closed"),
    [(8, [1, 2], []), (10, [2, 5], []), (12, [5, 6], [5, 6]), (16, [3, 6, 13], [6, 13]), (26, [7, 19], [7, 19])],
)
def test_only_calendar_patterns_are_closed(length, absent, closed):
    closed_times, lost_times = split_unobserved_times(Panel(simulate_table(np.delete(range(length), absent))).rows)
    assert closed_times.tolist() == closed
    assert lost_times.tolist() == [time for time in absent if time not in closed]


@pytest.mark.parametrize("origin", ["1899-12-30", "1960-01-01", "1970-01-01"])
def test_panel_rejects_serial_weekdays(origin):
    table = simulate_table((pd.bdate_range("2024-01-03", periods=6) - pd.Timestamp(origin)).days)
    with pytest.raises(DataError, match=r"serial day numbers.*Convert them to dates.*step=1"):
        Panel(table)
    assert len(Panel(table, step=1).rows) == 20 * 8
    assert len(Panel(simulate_table(table.t[0] + 7 * np.arange(6))).rows) == 20 * 6
