"""The ordered candidate rules for one search specification, which can be learned again under any weights on people."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np

from cfstat import tuning
from cfstat.core.cache import TransientCache
from cfstat.core.random import create_rng
from cfstat.data.trajectories import Array, Trajectories
from cfstat.estimation.bootstrap import Stream, list_replicates
from cfstat.estimation.context import AnalysisContext
from cfstat.estimation.value.evaluator import EvaluationConfig, OffPolicyEvaluator
from cfstat.optimization.candidates.decision_sample import DecisionSample
from cfstat.optimization.candidates.generator import CandidateGenerator, CandidateProblem, SearchData
from cfstat.optimization.candidates.score_generator import OptimisedScoreGenerator
from cfstat.optimization.candidates.shifted_generator import ShiftedThresholdGenerator
from cfstat.optimization.candidates.tree_generator import TreeGenerator
from cfstat.optimization.refits import ModelRefits
from cfstat.optimization.training_table import TrainingTable, get_cache_key
from cfstat.policies import Policy
from cfstat.policies.adapters import Actor, ConstantActor
from cfstat.policies.constants import Constant
from cfstat.policies.features import count_categories
from cfstat.policies.rules import DecisionRule, ScoreRule
from cfstat.policies.search_record import CONSTANT_CANDIDATE_INDEX, SearchSpecification
from cfstat.policies.tree import TreeFeatures
from cfstat.transitions import TransitionFit


def get_value_evaluator(
    context: AnalysisContext, config: EvaluationConfig, policy_fits: Sequence[TransitionFit] = ()
) -> OffPolicyEvaluator:
    """Return the context's evaluator for `config`, which relearns cfstat's own policies by their search."""
    policy_fits = tuple(policy_fits) if config.method == "rollout" else ()
    return context.cache.get_or_compute(
        ("evaluator", config, policy_fits),
        lambda: OffPolicyEvaluator(context, config, ConstrainedPolicySearch.from_policy, policy_fits),
    )


class ConstrainedPolicySearch:
    """Candidate 0 is the unbounded rule, and later candidates are increasingly cautious. It is a `PolicyLearner`."""

    def __init__(self, table: TrainingTable, specification: SearchSpecification) -> None:
        self.table = table
        self.specification = specification
        self.refits = ModelRefits(table)
        self.context = table.context
        self.policy = table.policy
        self.panel = table.panel
        self.q_function = table.q_function
        self._cache = TransientCache()

    @classmethod
    def from_policy(cls, policy: Policy, context: AnalysisContext) -> ConstrainedPolicySearch:
        """Return the context's search for the Q function and search specification of `policy`."""
        context = context.with_schema(policy.schema)
        table = context.cache.get_or_compute(("table", policy.q_function), lambda: TrainingTable(policy, context))
        return cls._get_or_create(table, policy.search_specification or SearchSpecification(table.q_function))

    def with_fallback_action(self, action: Constant) -> ConstrainedPolicySearch:
        """Return the same search with `action` as the constant that cautious rules fall back on."""
        return self._get_or_create(self.table, self.specification.with_fallback(action))

    @cached_property
    def candidates(self) -> list[ScoreRule]:
        return [self.fit_unbounded_rule(), *islice(self._iterate_candidates(None), 1, None)]

    def fit_unbounded_rule(self, person_weights: Array | None = None) -> ScoreRule:
        """Return the rule that keeps to the tree depth and the budget, but to no bound on the CF metric."""
        if not self.specification.depth and not self.specification.budget:
            return self.q_function if person_weights is None else self.table.fit_q_function(person_weights).rule
        return self._cache.get_or_compute(
            ("unbounded", get_cache_key(person_weights)),
            lambda: next(self._generate_candidates(person_weights, self._budget_samples)),
        )

    def build_policy(self, rule: DecisionRule, candidate_index: int = 0) -> Policy:
        """Return a policy that acts by `rule`, and records that it is the candidate at `candidate_index`."""
        unbounded_rule = self.fit_unbounded_rule() if candidate_index else None
        specification = replace(self.specification, candidate_index=candidate_index, unbounded_rule=unbounded_rule)
        history_features = self.table.get_history_features(rule)
        return replace(self.policy, rule=rule, search_specification=specification, history_features=history_features)

    def build_candidate_policy(self, candidate_index: int) -> Policy:
        return self.build_policy(self.candidates[candidate_index], candidate_index)

    def refit_policy(self, policy: Policy, person_weights: Array) -> Policy:
        """Return the candidate at the index of `policy` when the search is repeated under `person_weights`."""
        index = 0 if policy.search_specification is None else policy.search_specification.candidate_index
        if index:
            # Candidates are generated only as far as they are needed.
            rules, remaining = self._cache.get_or_compute(
                ("candidates", get_cache_key(person_weights)),
                lambda: (list[ScoreRule](), self._iterate_candidates(person_weights)),
            )
            rules.extend(islice(remaining, max(index + 1 - len(rules), 0)))
        rule = rules[index] if index else self.fit_unbounded_rule(person_weights)
        return replace(policy, rule=rule, history_features=self.table.get_history_features(rule))

    def estimate_value(self, candidate_index: int) -> float:
        """Return the value of the candidate at `candidate_index`, by `estimate_actor_value`."""

        def compute_value() -> float:
            if candidate_index == CONSTANT_CANDIDATE_INDEX:
                return self.estimate_actor_value(ConstantActor(self.panel.schema, self.specification.fallback))
            return self.estimate_actor_value(self.build_candidate_policy(candidate_index))

        return self._cache.get_or_compute(("value", candidate_index), compute_value)

    def estimate_actor_value(self, actor: Actor) -> float:
        """Return the value of `actor` by rollouts in the evaluation model, or by doubly robust scores under a design.

        Under a design, late rewards depend on early decisions in ways that a model pooled over the steps can omit.
        """
        if not self.panel.schema.has_design:
            return self.refits.estimate_value(actor)
        config = EvaluationConfig("auto", self.policy.gamma, self.table.horizon, self.policy.seed)
        return get_value_evaluator(self.context, config).estimate_model_value(actor)

    def simulate_on_policy(self, rule: ScoreRule, purpose: str) -> Trajectories:
        """Return simulated people for whom `rule` decides. `purpose` names the random stream."""
        return self.refits.simulate_on_policy(self.build_policy(rule), purpose)

    def satisfies_budget(self, rule: ScoreRule, decisions: DecisionSample) -> bool:
        actions = decisions.select_actions(rule)
        return all(decisions.weights @ (actions == action) <= share for action, share in self.specification.budget)

    @classmethod
    def _get_or_create(cls, table: TrainingTable, specification: SearchSpecification) -> ConstrainedPolicySearch:
        settings = specification.depth, specification.budget, specification.fallback, specification.tolerance
        return table.context.cache.get_or_compute(("search", table, settings), lambda: cls(table, specification))

    def _iterate_candidates(self, person_weights: Array | None) -> Iterator[ScoreRule]:
        yield from self._generate_candidates(person_weights, self._budget_samples)

    def _generate_candidates(
        self, person_weights: Array | None, budget_samples: list[DecisionSample]
    ) -> Iterator[ScoreRule]:
        """Yield the rules of each family, in the order of `list_candidate_families`. The first is unbounded."""
        problem = self._create_problem(person_weights, budget_samples)
        generators: list[CandidateGenerator]
        if self.specification.depth:
            generators = [self._create_tree_generator(problem, person_weights)]
        else:
            generators = [ShiftedThresholdGenerator(problem), OptimisedScoreGenerator(problem)]
        for generator in generators:
            yield from generator.generate_candidates(lambda: self._search_data, self.specification.tolerance or 0.0)

    def _create_problem(self, person_weights: Array | None, budget_samples: list[DecisionSample]) -> CandidateProblem:
        """Return the problem whose budget holds on the logged decisions and on `budget_samples`."""
        table = self.table
        specification = self.specification
        person = self.panel.rows.person[table.decision_index]
        q_function = self.q_function if person_weights is None else table.fit_q_function(person_weights).rule
        discounts = table.discounts * (1.0 if person_weights is None else person_weights[person])
        # A person's share of an action varies about half as much as one decision does; one such error is held back.
        unit_count = self.panel.rows.sampling_design.degrees_of_freedom
        max_shares = {
            action: max(share - np.sqrt(share * (1 - share) / unit_count) / 2, 0.0)
            for action, share in specification.budget
        }
        samples = [table.logged_decisions, *budget_samples]
        return CandidateProblem(q_function, specification.fallback, max_shares, samples, discounts)

    def _create_tree_generator(self, problem: CandidateProblem, person_weights: Array | None) -> TreeGenerator:
        # Q's piecewise-linear terms cannot follow a step function, so a tree is grown on doubly robust values.
        features = self.q_function.features
        category_counts = count_categories(self.panel.schema.states), count_categories(self.panel.schema.covariates)
        columns = TreeFeatures(self.table.world_weights, *category_counts, features.level_count)
        return TreeGenerator(
            problem,
            depth=self.specification.depth,
            columns=columns,
            usable_columns=np.flatnonzero(~np.isin(columns.variable_indices, features.ignored_states)).tolist(),
            person=self.panel.rows.person[self.table.decision_index],
            corrections=self.table.compute_corrections(person_weights),
        )

    @cached_property
    def _budget_samples(self) -> list[DecisionSample]:
        """Samples of the states to which the rule's own actions lead, added until its budget holds on a new one."""
        samples: list[DecisionSample] = []
        for attempt in range(tuning.BUDGET_ROUNDS if self.specification.budget else 0):
            rule = next(self._generate_candidates(None, samples))
            rows = self.simulate_on_policy(rule, f"budget {attempt}")
            samples.append(self.table.build_decisions([rows], rows.sampling_design.weights))
            if self.satisfies_budget(rule, samples[-1]):
                return samples[:-1]
        return samples

    @cached_property
    def _search_data(self) -> SearchData:
        """The worlds of the search's refits, along the logged actions and along those of one or two pilot rules."""
        level_count = len(self.panel.schema.levels)
        rng = create_rng(self.policy.seed, "searched rows")
        replicates = list_replicates(tuning.SEARCH_REPLICATES, Stream.SEARCH)
        entries_per_row = len(replicates) * level_count * self.q_function.coefficients.shape[1]
        row_count = int(
            np.clip(tuning.SEARCH_ENTRIES / entries_per_row, tuning.SEARCH_ROWS / 8, tuning.SEARCH_ROWS / 2)
        )
        tolerance = self.specification.tolerance or 0.0
        max_worlds = level_count if self.specification.depth else tuning.SEARCH_WORLDS

        def sample_refit_decisions(rows: Trajectories) -> DecisionSample:
            refits = self.refits.iterate_refit_decisions(rows, replicates, tuning.SEARCH_ROWS)
            return DecisionSample.stack_refits([decisions.draw_subsample(row_count, rng) for decisions in refits])

        def sample_discounted_decisions(rows: Trajectories) -> DecisionSample:
            decisions = self.table.build_decisions([rows], rows.sampling_design.weights, self.policy.gamma)
            return decisions.draw_subsample(2 * tuning.SEARCH_ROWS, rng)

        logged = sample_refit_decisions(self.table.sample[1])
        problem = self._create_problem(None, self._budget_samples)
        pilot = ShiftedThresholdGenerator(problem).fit_pilot_rule(logged, tolerance)
        rows = self.simulate_on_policy(pilot, "search")
        logged = logged.select_worst_worlds(pilot, max_worlds)
        refits = [logged, sample_refit_decisions(rows).select_worst_worlds(pilot, max_worlds)]
        data = SearchData(refits, sample_discounted_decisions(rows), *self.table.build_search_features())
        if self.specification.depth:
            return data
        if (second_pilot := OptimisedScoreGenerator(problem).fit_pilot_rule(data, tolerance)) is None:
            return data
        rows = self.simulate_on_policy(second_pilot, "search")
        refits = [logged, sample_refit_decisions(rows).select_worst_worlds(second_pilot, max_worlds)]
        pooled = DecisionSample.pool_samples([data.on_policy_decisions, sample_discounted_decisions(rows)])
        return data._replace(refits=refits, on_policy_decisions=pooled)
