"""Weighted shares of a table's decisions: overall, at each step, in each period and in each observed group."""

from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array, vstack

from cfstat import tuning
from cfstat.data.trajectories import Array, Trajectories
from cfstat.transitions.metric import compute_pair_distances


class Shares(NamedTuple):
    """One metric's statistics, with any leading axes, such as the replicates."""

    disagreement: Array  # (..., pairs of levels, cells): the share of decisions that differ, in the cells of `Cells`
    rates: Array  # (..., levels, actions): the share of decisions that each action gets in each world


class Cells(NamedTuple):
    """The subsets of decisions for which a share is reported: all, each step, each period, each observed group."""

    step_count: int
    period_starts: Array  # ascending encoded times; empty if everyone enters together, since periods are then steps
    level_count: int

    @classmethod
    def from_trajectories(cls, rows: Trajectories, level_count: int) -> Cells:
        """Return the cells of `rows`. Periods start at `tuning.MAX_PERIODS` quantiles of the decisions' times."""
        time = rows.observations.time
        starts = np.empty(0)
        if np.ptp(time[rows.first_rows]) > 0 and len(rows) > rows.people:
            shares = np.arange(tuning.MAX_PERIODS) / tuning.MAX_PERIODS
            starts = np.unique(np.quantile(time[rows.decision_points], shares, method="lower"))
        return cls(int(rows.lengths.max()), starts, level_count)

    @property
    def size(self) -> int:
        return self.groups.start + self.level_count

    @property
    def steps_and_periods(self) -> slice:
        return slice(1, 1 + self.step_count + len(self.period_starts))

    @property
    def groups(self) -> slice:
        return slice(self.steps_and_periods.stop, None)

    def build_matrix(self, rows: Trajectories, weights: Array) -> csr_array:
        """Return each decision's weight in each cell, of shape (cells, rows), from `weights` of shape (people,)."""
        index = rows.decision_points
        cells = [0 * index, 1 + rows.step[index], self.groups.start + rows.observations.z[index]]
        if len(self.period_starts):
            period = np.searchsorted(self.period_starts[1:], rows.observations.time[index], side="right")
            cells.append(1 + self.step_count + period)
        entries = np.tile(weights[rows.person[index]], len(cells))
        return csr_array((entries, (np.concatenate(cells), np.tile(index, len(cells)))), shape=(self.size, len(rows)))


def sum_by_cell(matrix: csr_array, values: Array) -> Array:
    """Return the weighted sums, of shape (..., cells), of `values` of shape (..., rows)."""
    return np.asarray((matrix @ values.reshape(-1, values.shape[-1]).T).T.reshape(*values.shape[:-1], -1))


class PersonTotals:
    """Each person's contribution to the `Shares` under one model, so that any reweighting of people is one product."""

    def __init__(self, probabilities: Array, rows: Trajectories, cells: Cells) -> None:
        """`probabilities` has shape (levels, actions, rows)."""
        matrix = cells.build_matrix(rows, rows.sampling_design.weights)
        to_person = csr_array((np.ones(len(rows)), rows.person, np.arange(len(rows) + 1)))
        self._weights = matrix @ to_person
        self._disagreement = vstack(
            [(matrix * distance) @ to_person for distance in compute_pair_distances(probabilities)]
        )
        self._rates = np.add.reduceat(probabilities * matrix[[0]].toarray(), rows.first_rows, axis=2)

    def count_people(self) -> Array:
        """Return the number of people with a decision in each cell."""
        return np.diff(self._weights.indptr)

    def compute_shares(self, bootstrap_weights: Array) -> Shares:
        """Return the shares for each row of `bootstrap_weights`, shape (replicates, people); NaN if empty."""
        totals = (self._weights @ bootstrap_weights.T).T
        sums = (self._disagreement @ bootstrap_weights.T).T.reshape(len(totals), -1, totals.shape[1])
        with np.errstate(invalid="ignore"):
            disagreement = sums / totals[:, None]
        return Shares(disagreement, np.moveaxis(self._rates @ bootstrap_weights.T / totals[:, 0], -1, 0))
