"""Times at which nobody in follow-up has a row: closures of the schedule, or data that were lost."""

import numpy as np

from cfstat import tuning
from cfstat.data.trajectories import Array, Trajectories

_WEEK = 7
# Calendar periods by time unit: a day and a week, 12 months, or for plain numbers both 7 and 12.
_PERIODS = {"number": (_WEEK, 12), "months": (12,)} | dict.fromkeys(
    ("days", "duration", "instants", "local"), (1, _WEEK)
)


def split_unobserved_times(rows: Trajectories) -> tuple[Array, Array]:
    """Return the closed times and the lost times, rounded to 6 decimals, among those at which nobody has a decision.

    A time is closed if its phase in a calendar period recurs and never has a decision, or if it is in a weekend: two
    days without decisions after five with them.
    """
    if rows.has_action[rows.has_next_row].all():
        return np.empty(0), np.empty(0)
    time = rows.observations.time.round(6)
    decision_times = np.unique(time[rows.has_action])
    times, person_counts = np.unique(time[rows.has_next_row & ~rows.has_known_state], return_counts=True)
    unobserved = np.setdiff1d(times[person_counts >= tuning.MIN_GROUP_SIZE], decision_times)
    unit = "number" if rows.observations.source is None else rows.observations.source.schema.time_index.unit
    is_closed = np.zeros(len(unobserved), dtype=bool)
    for period in _PERIODS.get(unit, ()):
        phases, decision_phases = ((values % period).round(4) % period for values in (unobserved, decision_times))
        _, phase_index, phase_counts = np.unique(phases, return_inverse=True, return_counts=True)
        is_unused = ~np.isin(phases, decision_phases)
        is_closed |= is_unused & (phase_counts[phase_index] > 1)
        if period == _WEEK:
            is_after_workweek = np.isin(unobserved[:, None] - np.arange(1, 6), decision_times).all(axis=1)
            starts = unobserved[is_unused & is_after_workweek & np.isin(unobserved + 1, unobserved[is_unused])]
            is_closed |= np.isin(unobserved, [starts, starts + 1])
    return unobserved[is_closed], unobserved[~is_closed]
