"""The sampling design, which defines every resample, fold, split, subsample and standard error."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cfstat import tuning
lazy from cfstat.data.trajectories import Trajectories

Array = NDArray[Any]


class SamplingDesign:
    """The sampling weights of the people in `rows`, and their independent units: clusters, or else people.

    Random draws depend on the seed and the measured values, but not on ids, labels, units of measurement or row order.
    """

    def __init__(self, rows: Trajectories) -> None:
        self._rows = rows
        self.is_clustered = rows.cluster is not None
        self.weights: Array = np.ones(rows.people) if rows.weights is None else rows.weights / rows.weights.mean()
        self.unit_index: Array = (
            np.arange(rows.people) if rows.cluster is None else np.unique(rows.cluster, return_inverse=True)[1]
        )
        self.unit_count = int(self.unit_index.max()) + 1

    def sum_by_unit(self, person: Array, values: Array) -> Array:
        """Return the weighted sum of `values` in each unit. `person` is the person index of each value."""
        return np.bincount(self.unit_index[person], values * self.weights[person], self.unit_count)

    @cached_property
    def level_shares(self) -> Array:
        return np.bincount(self._rows.level, self.weights) / self._rows.people

    @cached_property
    def effective_sizes(self) -> Array:
        """Kish's effective number of units in each level: (sum of weights)^2 / sum of squared weights."""
        level_weights = (
            np.bincount(self.unit_index, self.weights * (self._rows.level == k)) for k in range(len(self.level_shares))
        )
        return np.array(
            [
                unit_weights.sum() ** 2 / (unit_weights @ unit_weights) if unit_weights.any() else 0.0
                for unit_weights in level_weights
            ]
        )

    @cached_property
    def degrees_of_freedom(self) -> float:
        """The degrees of freedom of a mean over all people: the effective number of units minus 1."""
        unit_weights = np.bincount(self.unit_index, self.weights)
        return max(float(unit_weights.sum() ** 2 / (unit_weights @ unit_weights)) - 1, 1.0)

    def assign_folds(self, fold_count: int, rng: np.random.Generator) -> Array:
        """Return each person's random fold in range(`fold_count`), stratified by level or grouped by cluster."""
        return self._draw_ranks(rng)[0] % fold_count

    def draw_validation_set(self, share: float, rng: np.random.Generator) -> Array:
        """Return a mask over people that selects about `share` of each level, or of the clusters."""
        ranks, sizes = self._draw_ranks(rng)
        return ranks + 0.5 < share * sizes

    def draw_test_set(self, share: float, rng: np.random.Generator) -> Array:
        """Return a mask over people that selects about `share` of the units. The draw depends on the id order.

        A stratum with at least two units has one in the test set and one outside it.
        """
        strata = np.zeros(self.unit_count, dtype=np.intp) if self.is_clustered else self._rows.level
        permutation = rng.permutation(self.unit_count)
        is_test = np.zeros(self.unit_count, dtype=bool)
        for stratum in np.unique(strata):
            members = permutation[strata[permutation] == stratum]
            is_test[members[: min(max(round(share * len(members)), 1), len(members) - 1)]] = True
        return is_test[self.unit_index]

    def draw_bootstrap_weights(self, rng: np.random.Generator) -> Array:
        """Return each person's weight in one Bayesian bootstrap replicate, which omits no unit and so no level.

        A unit's weight is gamma with mean 1 and variance n / (n - 3), for the n effective units of its level. That
        widens a percentile interval about as a t distribution would. Clusters span levels, so they use the smallest n
        among the levels with at least tuning.MIN_SUBSAMPLE_PEOPLE people.
        """
        return (rng.standard_gamma(self._gamma_shape) / self._gamma_shape + 1e-9)[self.unit_index]

    @cached_property
    def _gamma_shape(self) -> Array:
        sizes = self.effective_sizes[self._rows.level]
        if self.is_clustered:
            person_counts = np.bincount(self._rows.level)
            sizes = np.full(
                self.unit_count,
                self.effective_sizes[person_counts >= min(tuning.MIN_SUBSAMPLE_PEOPLE, int(person_counts.max()))].min(),
            )
        return np.maximum(1 - 3 / sizes, 0.25)

    def sample_people(self, max_rows: float, rng: np.random.Generator) -> tuple[Array, Trajectories]:
        """Return the indices and reweighted trajectories of random people who have about `max_rows` rows in total.

        Small levels are oversampled. People are drawn from all clusters, so that few clusters are dropped.
        """
        rows = self._rows
        if len(rows) <= max_rows:
            return np.arange(rows.people), rows
        level_sizes = np.bincount(rows.level)
        share = max_rows / len(rows)
        min_sample_size = max(tuning.MIN_SUBSAMPLE_PEOPLE, share * rows.people / (2 * len(level_sizes)))
        sample_sizes = np.minimum(np.ceil(np.maximum(level_sizes * share, min_sample_size)), level_sizes)
        people = np.flatnonzero(self._draw_ranks_within_level(rng) < sample_sizes[rows.level])
        weights = (self.weights * (level_sizes / np.maximum(sample_sizes, 1))[rows.level])[people]
        return people, replace(rows.select_people(people), weights=weights / weights.mean())

    def _draw_ranks(self, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return each person's rank in a random permutation of their level or of the clusters, and its length."""
        if not self.is_clustered:
            return self._draw_ranks_within_level(rng), np.bincount(self._rows.level)[self._rows.level]
        min_person_rank = np.full(self.unit_count, self._rows.people)
        np.minimum.at(min_person_rank, self.unit_index, self.person_rank)
        return rng.permutation(self.unit_count)[min_person_rank.argsort().argsort()][self.unit_index], np.full(
            len(self.unit_index), self.unit_count
        )

    def _draw_ranks_within_level(self, rng: np.random.Generator) -> Array:
        level = self._rows.level
        person_count = self._rows.people
        (permutation, ranks) = np.empty((2, person_count), dtype=np.intp)
        level_sizes = np.bincount(level)
        permutation[rng.permutation(person_count)[self.person_rank]] = np.arange(person_count)
        order = permutation[
            np.argsort(level.astype(np.int16)[permutation], kind="stable")
        ]  # a radix sort, in linear time
        ranks[order] = np.arange(person_count) - np.repeat(np.cumsum(level_sizes) - level_sizes, level_sizes)
        return ranks

    @cached_property
    def person_rank(self) -> Array:
        """Each person's rank in an order that is invariant to increasing transformations of the states and reward."""
        rows = self._rows
        keys = []
        multipliers = np.random.default_rng(0).integers(1, 2**62, size=int(rows.lengths.max()))[rows.step]
        for column in (rows.reward, *rows.observations.state.T):
            change_codes = np.zeros(len(rows), dtype=np.int64)
            change_codes[:-1] = (1 + (column[1:] > column[:-1]) + 2 * (column[1:] < column[:-1])) * rows.has_next_row[
                :-1
            ]
            keys += [np.add.reduceat(change_codes * multipliers, rows.first_rows), column[rows.first_rows]]
        rank = np.empty(rows.people, dtype=np.intp)
        rank[np.lexsort(keys)] = np.arange(rows.people)
        return rank
