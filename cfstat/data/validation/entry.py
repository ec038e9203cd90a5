"""Tests that a table's first rows are later visits, for time indices in which the entry time does not show it."""

import math
from dataclasses import dataclass

import numpy as np
lazy from scipy.stats import betabinom

from cfstat import tuning
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories


@dataclass(frozen=True)
class EntryContrast:
    """A condition, ``sign * value > threshold``, that holds more often in later rows than in first rows.

    `column` is the index of a state, or the number of states for the recorded time. The counts and shares are those of
    the training rows in `level`.
    """

    level: int
    column: int
    sign: int
    threshold: float
    first_count: int
    first_share: float
    later_share: float

    def compute_p_value(self, values: Array) -> float:
        """Return the p-value of the hypothesis that `values` are from first rows; 1 if their share is close to that."""
        values = values[~np.isnan(values)]
        count = int((self.sign * values > self.threshold).sum())
        if count <= len(values) * (self.first_share + tuning.ENTRY_MARGIN * (self.later_share - self.first_share)):
            return 1.0
        # The predictive distribution under a uniform prior allows for the error of `first_share`.
        successes = self.first_count * self.first_share
        return float(betabinom.sf(count - 1, len(values), 1 + successes, 1 + self.first_count - successes))


def find_max_entry_time(rows: Trajectories, schema: Schema) -> float:
    """Return the latest recorded time of a first visit under step="visit"; inf unless times count from entry."""
    source = rows.observations.source
    if schema.time_index.unit != "visit" or source is None or source.has_dates or len(rows) == rows.people:
        return math.inf
    times = stack_entry_columns(rows, schema)[:, -1]
    usual_first = np.quantile(times[rows.first_rows], 0.9)
    usual_second = np.quantile(times[rows.step == 1], 0.1)
    if usual_first >= usual_second:
        return math.inf
    return float(max((usual_first + usual_second) / 2, times[rows.first_rows].max()))


def find_entry_contrasts(rows: Trajectories, schema: Schema) -> tuple[EntryContrast, ...]:
    """Return the strongest significant contrast of each level and column; none if everyone enters at one time."""
    if len(rows) == rows.people or (
        schema.time_index.unit != "visit" and not np.ptp(rows.observations.time[rows.first_rows])
    ):
        return ()
    columns = stack_entry_columns(rows, schema)
    column_count = len(schema.states) + math.isfinite(find_max_entry_time(rows, schema))
    contrasts = []
    for level in np.unique(rows.level).tolist():
        first_rows = rows.first_rows[rows.level == level]
        later_rows = np.flatnonzero((rows.observations.z == level) & (rows.step > 0))
        later_rows = later_rows[:: 1 + len(later_rows) // tuning.SAMPLE_ROWS]
        follower_count = len(np.unique(rows.person[later_rows]))
        for column in range(column_count):
            first, later = (
                values[~np.isnan(values)] for values in (columns[first_rows, column], columns[later_rows, column])
            )
            if not len(first) or not len(later):
                continue
            candidates = [(*_find_threshold(sign * first, sign * later), sign) for sign in (1, -1)]
            difference, threshold, first_share, sign = max(candidates)
            pooled_share = first_share + difference / 2
            variance = pooled_share * (1 - pooled_share) * (1 / len(first) + 1 / follower_count)
            if difference > max(tuning.ENTRY_MIN_DIFFERENCE, tuning.ENTRY_Z * math.sqrt(variance)):
                later_share = first_share + difference
                contrasts.append(EntryContrast(level, column, sign, threshold, len(first), first_share, later_share))
    return tuple(contrasts)


def stack_entry_columns(rows: Trajectories, schema: Schema) -> Array:
    """Return the states and then the recorded time, of shape (rows, states + 1)."""
    observations = rows.observations
    if schema.time_index.unit != "visit" or observations.source is None:
        return np.column_stack([observations.state, observations.time])
    return np.column_stack([observations.state, observations.source.find_recorded_times(observations)])


def _find_threshold(first: Array, later: Array) -> tuple[float, float, float]:
    """Return (share difference, threshold, share of `first`) at the threshold that best separates the samples.

    The difference is the share of `later` above the threshold minus the share of `first` above it.
    """
    thresholds = np.quantile(first, tuning.ENTRY_QUANTILES)
    first_shares, later_shares = ((values > thresholds[:, None]).mean(axis=1) for values in (first, later))
    best = np.argmax(later_shares - first_shares)
    return float(later_shares[best] - first_shares[best]), float(thresholds[best]), float(first_shares[best])
