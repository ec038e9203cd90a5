"""A policy's training table as its rule sees it, and its Q function under any weights on people."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from cfstat import tuning
from cfstat.core.random import create_rng
from cfstat.data.history_features import HistoryFeature, HistoryFeatures
from cfstat.data.trajectories import Array, ObservationBatch, Trajectories
from cfstat.estimation.context import AnalysisContext
from cfstat.estimation.fairness.world_tables import concatenate_trajectories
from cfstat.estimation.value.follow_up import infer_horizon
from cfstat.optimization.candidates.decision_sample import DecisionSample
from cfstat.policies import Policy
from cfstat.policies.allowed_actions import compute_allowed_actions
from cfstat.policies.features import QFeatures, fit_features
from cfstat.policies.history_selection import get_history_sources
from cfstat.policies.qlearning import QLearning, QLearningResult
from cfstat.policies.rules import DecisionRule, GreedyRule
from cfstat.policies.views import CounterfactualView, PreprocessedView


class TrainingTable:
    """The table of `context`, which is encoded by the schema of `policy`. The policy must have a Q function."""

    def __init__(self, policy: Policy, context: AnalysisContext) -> None:
        assert policy.q_function is not None
        self.policy = policy
        self.context = context
        self.panel = context.panel
        self.q_function = policy.q_function
        self._q_fits: dict[bytes, QLearningResult] = {}
        terms = policy.history_features.history_terms
        self._q_history = HistoryFeatures.from_terms(term for term in terms if term.function != "origin")

    @cached_property
    def horizon(self) -> int:
        return self.policy.horizon or infer_horizon(self.panel.rows)

    @cached_property
    def sample(self) -> tuple[Array, Trajectories]:
        """The indices and rows of the people on whom rules are searched: all, or a random part of a large table."""
        design = self.panel.rows.sampling_design
        people, rows = design.sample_people(tuning.SAMPLE_ROWS, create_rng(self.policy.seed, "search"))
        order = np.argsort(design.person_rank[people])  # so that systematic samples do not depend on the ids
        return people[order], rows.select_people(order)

    @cached_property
    def logged_decisions(self) -> DecisionSample:
        """The logged decisions of `sample`."""
        rows = self.sample[1]
        return self.build_decisions([rows], rows.sampling_design.weights)

    @cached_property
    def decision_index(self) -> Array:
        """The row index of each of `logged_decisions` in the whole table."""
        people, rows = self.sample
        return self.panel.rows.get_row_indices(people)[rows.decision_rows]

    @cached_property
    def discounts(self) -> Array:
        """The weight of each of `logged_decisions` in a value."""
        step = self.panel.rows.step[self.decision_index]
        return self.policy.gamma**step * (step < self.horizon) + 1e-12

    @cached_property
    def world_weights(self) -> Array:
        view = self.policy.view
        return view.compute_world_weights(self.panel.rows) if isinstance(view, CounterfactualView) else np.ones(1)

    def build_decisions(self, tables: list[Trajectories], weights: Array, gamma: float = 1.0) -> DecisionSample:
        """Return the logged decisions of the same people in each of `tables`, with `weights` discounted by `gamma`."""
        inputs = self._input_policy.compute_rule_inputs(concatenate_trajectories(tables))
        return self._select_decisions(tables, tables[0].decision_rows, inputs, weights, gamma)

    def build_decision_batches(self, samples: Sequence[tuple[list[Trajectories], Array]]) -> list[DecisionSample]:
        """Return the decision points of each pair of world tables and person weights, from one pass through time."""
        all_tables = [table for tables, _ in samples for table in tables]
        inputs = self._input_policy.compute_rule_inputs(concatenate_trajectories(all_tables))
        boundaries = np.cumsum([len(tables) * len(tables[0]) for tables, _ in samples])[:-1]
        return [
            self._select_decisions(tables, tables[0].decision_points, sample_inputs, weights)
            for (tables, weights), sample_inputs in zip(samples, np.split(inputs, boundaries, axis=1))
        ]

    def fit_q_function(self, person_weights: Array | None) -> QLearningResult:
        """Return the cached Q fit under `person_weights`, with its errors at `logged_decisions`."""
        if (key := get_cache_key(person_weights)) not in self._q_fits:
            self._q_fits[key] = self._q_learning.fit(person_weights, self.decision_index)
        return self._q_fits[key]

    def compute_corrections(self, person_weights: Array | None) -> Array:
        """Return 1{logged action} * error / propensity, of shape (actions, decisions), which makes Q doubly robust."""
        errors = self.fit_q_function(person_weights).errors
        logged_actions = self.panel.rows.observations.action[self.decision_index]
        is_logged = logged_actions == np.arange(len(self.panel.schema.actions))[:, None]
        return is_logged * (errors - errors.mean()) / np.fmax(self._propensity, tuning.MIN_PROPENSITY)

    def build_search_features(self) -> tuple[QFeatures, Array]:
        """Return the features of searched scores, and whether each is constant within every person."""
        decisions = self.logged_decisions
        q_features = self.q_function.features
        state_count = len(q_features.category_counts) - len(self._q_history.history_terms)
        features = fit_features(
            decisions.states,
            decisions.observations,
            decisions.weights,
            self.world_weights,
            (q_features.category_counts[:state_count], q_features.covariate_category_counts),
            0,
            get_history_sources(self._input_policy.history_features),
            q_features.ignored_states,
        )[0]
        matrix = decisions.get_feature_matrix(features)
        rows = self.sample[1]
        person = rows.person[rows.decision_rows]
        has_next = np.flatnonzero(person[1:] == person[:-1])
        return features, np.asarray(np.isclose(matrix[:, has_next], matrix[:, has_next + 1]).all(axis=1))

    def get_history_features(self, rule: DecisionRule) -> HistoryFeatures:
        """Return the history features that `rule` reads. Only searched scores read the states at entry."""
        q_width = len(self.q_function.features.category_counts)
        is_searched = isinstance(rule, GreedyRule) and len(rule.features.category_counts) > q_width
        return self._input_policy.history_features if is_searched else self._q_history

    def _select_decisions(
        self, tables: list[Trajectories], row_indices: Array, inputs: Array, weights: Array, gamma: float = 1.0
    ) -> DecisionSample:
        """Return the rows `row_indices` of each table; `inputs` holds the rule's inputs for all rows of all tables."""
        rows = tables[0]
        stacked_indices = (len(rows) * np.arange(len(tables))[:, None] + row_indices).ravel()
        observations = ObservationBatch.concatenate([table.observations.take(row_indices) for table in tables])
        weights = weights[rows.person[row_indices]] * (1.0 if gamma == 1 else gamma ** rows.step[row_indices])
        return DecisionSample(
            np.array([world.take(stacked_indices, axis=0) for world in inputs]),
            observations,
            compute_allowed_actions(self.panel.schema, observations),
            weights / weights.sum(),
            len(tables),
        )

    @cached_property
    def _input_policy(self) -> Policy:
        """A policy that computes the inputs of every candidate. Terms are sorted, so the values at entry come last."""
        has_origins = not (isinstance(self.policy.view, PreprocessedView) or self.panel.schema.has_fixed_arms)
        states = enumerate(self.panel.schema.states) if has_origins else ()
        origins = [HistoryFeature("origin", index) for index, state in states if not state.is_nominal]
        history_features = HistoryFeatures.from_terms([*self._q_history.history_terms, *origins])
        return replace(self.policy, history_features=history_features)

    @cached_property
    def _q_learning(self) -> QLearning:
        policy = self.policy
        inputs = self.panel.rows, policy.schema, policy.view, self._q_history, policy.method == "full"
        ignored_states = self.q_function.features.ignored_states
        return QLearning(*inputs, policy.settings, policy.gamma, policy.seed, ignored_states, policy.horizon)

    @cached_property
    def _propensity(self) -> Array:
        """The probability of the logged action at each of `logged_decisions`."""
        if self.panel.propensity is not None:
            return self.panel.propensity[self.decision_index]
        rows = self.sample[1]
        probabilities = self.context.behaviour.policy.compute_probabilities(rows)
        return probabilities[rows.observations.action[rows.decision_rows], rows.decision_rows]


def get_cache_key(person_weights: Array | None) -> bytes:
    return b"" if person_weights is None else person_weights.tobytes()
