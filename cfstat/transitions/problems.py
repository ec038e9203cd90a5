"""The regression problems of a table: for each response, the rows on which it is fitted."""

import hashlib
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cfstat.core.errors import DataError
from cfstat.data.history_features import HistoryFeatures
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, ObservationBatch, Trajectories
from cfstat.formula import Design, build_design
from cfstat.learners.linear import FactoredRegression
from cfstat.transitions.noise.base import ResponseData

_REGRESSION_CACHE_SIZE = 48  # factorisations, evicted least recently used first


class ObservedSubset(NamedTuple):
    """The source rows in which a response is observed; shared by responses with the same missingness pattern."""

    position: Array
    observations: ObservationBatch
    person: Array
    weights: Array
    regressions: dict[str, FactoredRegression]


class PredictorRows:
    """The predictor rows of several responses, which share its designs and their factorisations."""

    def __init__(
        self,
        rows: Trajectories,
        schema: Schema,
        index: Array,
        observations: ObservationBatch,
        with_action: bool,
        smoothing: float = 1.0,
    ) -> None:
        self.rows = rows
        self.schema = schema
        self.index = index
        self.observations = observations
        self.with_action = with_action
        self.smoothing = smoothing
        self.weights = rows.sampling_design.weights[rows.person[index]]
        self.cache: dict[Hashable, Any] = {}
        self._designs: dict[str, Design] = {}
        self._subsets: dict[bytes, ObservedSubset] = {}

    def get_design(self, formula: str) -> Design:
        """Return the cached design of `formula` on these rows, building it on first use."""
        if formula not in self._designs:
            self._designs[formula] = build_design(
                formula, self.schema, self.observations, with_action=self.with_action, weights=self.weights
            )
        return self._designs[formula]

    def create_problem(self, name: str, values: Array) -> RegressionProblem:
        """Return the problem of predicting the non-missing `values`, shape (source rows,), of the response `name`."""
        is_observed = ~np.isnan(values)
        if (key := np.packbits(is_observed).tobytes()) not in self._subsets:
            position = np.flatnonzero(is_observed)
            person = self.rows.person[self.index[is_observed]]
            observations, weights = (
                (self.observations, self.weights)
                if is_observed.all()
                else (self.observations.take(position), self.weights[position])
            )
            self._subsets[key] = ObservedSubset(position, observations, person, weights, {})
        return RegressionProblem(self, name, values[is_observed], self._subsets[key])

    @cached_property
    def distinct_counts(self) -> Array:
        """The number of distinct values of each state, each covariate, and then their next-step values."""
        return np.array([len(pd.unique(column)) for column in list_input_columns(self.observations)])


def compute_digest(*arrays: Array | None) -> bytes:
    """Return the SHA-256 digest of the contents of `arrays`, skipping None."""
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(b"" if array is None else np.ascontiguousarray(array).data)
    return hasher.digest()


def list_input_columns(observations: ObservationBatch) -> list[Array]:
    """Return the columns of `observations`: the states, the covariates, then any next-step values."""
    return [
        *observations.state.T,
        *observations.covariates.T,
        *(() if observations.lead is None else observations.lead.T),
    ]


class RegressionProblem:
    def __init__(self, source: PredictorRows, name: str, values: Array, subset: ObservedSubset) -> None:
        self.source = source
        self.name = name
        self.position, self.observations, person, weights, self._regressions = subset
        person_count = source.rows.people
        level_count = len(source.schema.levels)
        offset = np.broadcast_to(0.0, len(values))
        self.response = ResponseData(values, self.observations.z, person, person_count, level_count, weights, offset)

    @property
    def state(self) -> int | None:
        """The index of the state whose next value is the response, or None for other responses."""
        names = self.source.schema.state_names
        return names.index(self.name) if self.source.with_action and self.name in names else None

    @property
    def parents(self) -> list[int]:
        """The indices, in `list_input_columns`, of the same-step states that the response may depend on."""
        schema = self.source.schema
        return [
            j + self.source.with_action * len((*schema.states, *schema.covariates))
            for j in schema.get_parent_indices(self.name)
        ]

    def get_regression(self, formula: str) -> FactoredRegression:
        """Return the factorised regression for `formula`, from an LRU cache."""
        cache = self._regressions
        source = self.source
        cached = cache.pop(formula, None)
        cache[formula] = cached or FactoredRegression(
            source.get_design(formula), self.observations, self.response.weights, source.smoothing
        )
        if len(cache) > _REGRESSION_CACHE_SIZE:
            del cache[next(iter(cache))]
        return cache[formula]

    def get_or_compute[Result](self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Return the result cached for this problem under `key`, calling `compute` on a cache miss."""
        cache = self.source.cache
        key = (self._identity, key)
        if key not in cache:
            cache[key] = compute()
        return cache[key]

    @cached_property
    def _identity(self) -> Hashable:
        return self.name, self.source.with_action, compute_digest(self.position, self.response.values)

    def select_rows(self, mask: Array) -> RegressionProblem:
        """Return the problem restricted to the rows in the boolean `mask`."""
        values = np.full(len(self.source.index), np.nan)
        values[self.position[mask]] = self.response.values[mask]
        return self.source.create_problem(self.name, values)


class RegressionProblems:
    """A table's regression problems: one per state in `initial` and `state`, and `reward`. Formulas may read
    `history_features`.
    """

    def __init__(
        self,
        rows: Trajectories,
        schema: Schema,
        history_features: HistoryFeatures | None = None,
        smoothing: float = 1.0,
    ) -> None:
        self.rows = rows
        self.schema = schema
        self.history_features = history_features or HistoryFeatures()
        initial_observations = rows.observations.take(rows.first_rows)
        is_parent = np.isin(schema.state_names, [name for _, parents in schema.parents for name in parents])
        initial_source = PredictorRows(
            rows,
            schema,
            rows.first_rows,
            initial_observations.replace_fields(state=_fill_missing(initial_observations.state) * is_parent),
            with_action=False,
        )
        index = np.flatnonzero(rows.is_complete & rows.has_action)
        observations = self.history_features.attach_to_trajectories(rows).observations.take(index)
        next_values = rows.get_next_values(index)
        if schema.tiers:
            observations = observations.replace_fields(lead=_fill_missing(next_values))
        self.steps = PredictorRows(rows, schema, index, observations, with_action=True, smoothing=smoothing)
        self.initial = _build_state_problems(initial_source, initial_observations.state)
        self.state = _build_state_problems(self.steps, next_values)
        self.reward = self.steps.create_problem(schema.reward, rows.recorded_reward[index])

    @property
    def all(self) -> list[RegressionProblem]:
        """All problems, in the order of `ModelSpecification.responses`."""
        return [*self.initial, *self.state, self.reward]

    @property
    def reported(self) -> list[RegressionProblem]:
        """The reported problems in the order of `ModelSpecification.reported`, including those with no rows."""
        return [*(self.initial if self.schema.is_single_decision else self.state), self.reward]

    @cached_property
    def action_counts(self) -> Array:
        """The number of logged decisions, shape (levels, actions)."""
        return self._sum_by_level_and_action(None)

    @cached_property
    def action_shares(self) -> Array:
        totals = (
            self._sum_by_level_and_action(self.rows.sampling_design.weights[self.rows.person[self.rows.has_action]])
            + 1e-9
        )
        return totals / totals.sum(axis=1, keepdims=True)

    def _sum_by_level_and_action(self, weights: Array | None) -> Array:
        rows = self.rows
        shape = (len(self.schema.levels), len(self.schema.actions))
        cells = (rows.observations.z.astype(np.intp) * shape[1] + rows.observations.action)[rows.has_action]
        return np.bincount(cells, weights, shape[0] * shape[1]).reshape(shape)

    def require_every_level(self, rewards: bool = True) -> None:
        """Raise DataError unless every response, including the reward if `rewards`, has rows in every level."""
        transition_problems = [] if self.schema.is_single_decision else self.state
        requirements = [
            *((problem, "a first row in which it is known") for problem in self.initial),
            *(
                (problem, "a row with all states and an action, then one where it is known")
                for problem in transition_problems
            ),
            *[(self.reward, "a row with all states, an action and a reward")] * rewards,
        ]
        for problem, requirement in requirements:
            counts = np.bincount(problem.response.z, minlength=len(self.schema.levels))
            if not counts.any():
                lag_hint = " If it holds an earlier value, leave out the first rows." * (problem in self.initial)
                raise DataError(f"{problem.name!r} cannot be modelled: no person has {requirement}.{lag_hint}")
            if not counts.all():
                raise DataError(
                    f"{problem.name!r} cannot be modelled for the level {self.schema.world_labels[counts.argmin()]!r}: "
                    f"no person in it has {requirement}. Merge it with another level (Panel.merge_levels)."
                )


def _build_state_problems(source: PredictorRows, values: Array) -> list[RegressionProblem]:
    """Return one problem per state, on the rows where the state and its same-step parents are observed."""
    schema = source.schema
    return [
        source.create_problem(
            name, np.where(np.isnan(values[:, schema.get_parent_indices(name)]).any(axis=1), np.nan, values[:, j])
        )
        for j, name in enumerate(schema.state_names)
    ]


def _fill_missing(values: Array) -> Array:
    """Fill missing `values` with observed ones: no fit uses them, but a design computes knots from all source rows."""
    if not np.isnan(values).any():
        return values
    return pd.DataFrame(values).ffill().bfill().fillna(0.0).to_numpy()
