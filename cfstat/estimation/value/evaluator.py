"""Off-policy evaluation: the values of several policies on one logged table, from one set of nuisance models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256

import numpy as np

from cfstat import tuning
from cfstat.core.checks import Status
from cfstat.core.parallel import SERIAL, Executor, map_in_threads
from cfstat.data import encode_panel
from cfstat.data.panel import select_people
from cfstat.data.trajectories import Array
from cfstat.estimation.audited_policy import DESIGN_CHECK, AuditedPolicy
from cfstat.estimation.context import AnalysisContext
from cfstat.estimation.value.advantage import compute_advantage_scores
from cfstat.estimation.value.bounds import bound_value_differences
from cfstat.estimation.value.follow_up import compute_observed_returns, format_closed_times_note, infer_horizon
from cfstat.estimation.value.nuisance import NuisanceModels
from cfstat.estimation.value.out_of_fold import FoldPolicies, PolicyLearner, estimate_training_share
from cfstat.estimation.value.q_function import QFunction, TargetPolicy
from cfstat.estimation.value.result import JointValueEstimate, compute_score_covariance
from cfstat.estimation.value.rollout import estimate_rollout_optimism, estimate_rollout_values
from cfstat.estimation.value.rollout_estimator import RolloutEstimator, compute_level_means
from cfstat.estimation.value.scores import ESTIMATOR_AGREEMENT, ESTIMATORS, PolicyScores, is_disagreement
from cfstat.estimation.value.subsampling import draw_stratified_subsample
from cfstat.policies import Policy
from cfstat.policies.adapters import Actor, ConstantActor, as_actor
from cfstat.policies.views import CounterfactualView
from cfstat.transitions import TransitionFit

_COUNTERFACTUAL_CHECKS = ("z predictable", "counterfactual range")  # they do not bear on the factual model


@dataclass(frozen=True)
class EvaluationConfig:
    """`method` is a key of `ESTIMATORS`. A `horizon` of None is that of the data."""

    method: str = "auto"
    gamma: float = 0.9
    horizon: int | None = None
    seed: int = 0


@dataclass(frozen=True, eq=False)
class _ScoredPolicy:
    scores: Array  # (people,)
    reference: Array  # (people,): the doubly robust scores with which `scores` are compared
    doubts: tuple[str, ...]


class OffPolicyEvaluator:
    """Estimates values on the table of `context`.

    `get_learner` gives the procedure that relearns a policy without each fold. The method "rollout" uses an evaluation
    model that can express `policy_fits`. `behaviour` replaces the context's model of the logged actions.
    """

    def __init__(
        self,
        context: AnalysisContext,
        config: EvaluationConfig,
        get_learner: Callable[[Policy, AnalysisContext], PolicyLearner],
        policy_fits: Sequence[TransitionFit] = (),
        behaviour: Policy | None = None,
    ) -> None:
        self._context = context
        self._panel = panel = context.panel
        self._config = config
        self._get_learner = get_learner
        self._policy_fits = policy_fits
        self._behaviour = behaviour or context.behaviour.policy
        self._horizon = config.horizon or infer_horizon(panel.rows)
        self._level_count = len(panel.schema.levels)
        self._scored: dict[tuple[bytes, TransitionFit | None], _ScoredPolicy] = {}
        self._world_models: dict[TransitionFit, NuisanceModels] = {}

    @cached_property
    def models(self) -> NuisanceModels:
        behaviour = as_actor(self._behaviour, self._panel.schema, self._config.seed)
        return NuisanceModels(self._panel, behaviour, self._config.gamma, self._horizon, self._config.seed)

    @property
    def rollouts(self) -> RolloutEstimator:
        return self._context.get_rollouts(self._policy_fits, self._config.gamma, self._horizon)

    def estimate_values(self, policies: list[AuditedPolicy], replicate_count: int = 50) -> JointValueEstimate:
        """Return the joint estimate for `policies`. Only the method "rollout" uses `replicate_count`."""
        rows = self._panel.rows
        # Each distinct rule is evaluated once. A rule that equals a constant was not fitted to anybody.
        executor = self._context.executor if all(policy.is_thread_safe for policy in policies) else SERIAL
        decisions = map_in_threads(self._compute_decisions, policies, executor)
        keys = map_in_threads(self._hash_decisions, decisions, executor)
        shares = [
            0.0
            if probabilities is None or self._is_constant(probabilities)
            else estimate_training_share(policy, self._panel)
            for policy, probabilities in zip(policies, decisions)
        ]
        representative = {keys[index]: int(index) for index in np.argsort(shares, kind="stable")}
        distinct = sorted(representative.values())
        position = [distinct.index(representative[key]) for key in keys]

        self.models  # noqa: B018 (fitted once here, and not in each thread)
        scored = map_in_threads(
            lambda index: self._score_policy(decisions[index], policies[index].transitions),
            distinct,
            self._context.executor,
        )
        scores = np.array([scored_policy.scores for scored_policy in scored])
        doubts = [scored_policy.doubts for scored_policy in scored]
        degrees_of_freedom = self._count_degrees_of_freedom()
        if self._config.method == "rollout":
            scores, covariance = self._simulate([policies[i] for i in distinct], doubts, replicate_count)
            degrees_of_freedom = 1 / (1 / (replicate_count - 1) + 1 / degrees_of_freedom)
        else:
            covariance = np.zeros((1 + self._level_count, len(distinct), len(distinct)))
        in_sample = self._average_by_level(scores)
        variances = covariance[0].diagonal()
        for index, scored_policy in enumerate(scored):
            if is_disagreement(rows, scores[index], scored_policy.reference, variances[index]):
                doubts[index] += (ESTIMATOR_AGREEMENT,)

        optimism = np.zeros(in_sample.shape)
        if any(shares):
            learned = [(policies[index], shares[index], decisions[index]) for index in distinct]
            optimism, learning_covariance = self._hold_out(learned, scores, executor)
            covariance = covariance + learning_covariance
        if self._config.method != "rollout":
            covariance += compute_score_covariance(rows, scores, self._level_count)
        return JointValueEstimate(
            self._panel.schema,
            (in_sample - optimism)[position] + rows.compute_value_offset(self._config.gamma, self._horizon),
            covariance[:, position][:, :, position],
            optimism[position, 0],
            degrees_of_freedom,
            self._describe_method(),
            tuple(
                doubts[index] + (DESIGN_CHECK,) * bool(policy.override_share)
                for index, policy in zip(position, policies)
            ),
            bound_value_differences(rows, self._level_count, decisions, self._config.gamma, self._horizon),
        )

    def estimate_model_value(self, actor: Actor) -> float:
        """Return the point estimate for `actor`, treated as a fixed policy."""
        if self._config.method == "rollout":
            return float(self._average_by_level(self.rollouts.estimate_returns([actor])[0])[0, 0])
        return float(
            self._average_by_level(self._score_policy(actor.compute_probabilities(self._panel.rows)).scores)[0]
        )

    def estimate_advantage(self, policy: Policy, baseline: Actor) -> tuple[float, float]:
        """Return the out-of-fold advantage over `baseline` of a `policy` learned from this table, and its error."""
        if self._subsample is not None:
            return self._subsample.estimate_advantage(policy, baseline)
        rows = self._panel.rows
        target = TargetPolicy.from_probabilities(self.models, baseline.compute_probabilities(rows))
        q_function = QFunction(self.models, target)
        fold_policies = FoldPolicies(policy, self._panel, self._get_learner(policy, self._context), self._config.seed)
        scores = compute_advantage_scores(q_function, fold_policies.predict_probabilities())
        differences = compute_advantage_scores(q_function, policy.compute_probabilities(rows)) - scores
        variances = compute_score_covariance(rows, np.array([scores, differences]), 0)[0].diagonal()
        error = np.sqrt(variances[0] + tuning.LEARNING_VARIANCE_SHARE * variances[1])
        return float(self._average_by_level(scores)[0]), float(error)

    def _compute_decisions(self, policy: AuditedPolicy) -> Array | None:
        """Return the probabilities of `policy`, of shape (actions, rows), or None for the logged behaviour."""
        return None if policy.behaviour is not None else _compress(policy.actor.compute_probabilities(self._panel.rows))

    def _get_models(self, transitions: TransitionFit | None) -> NuisanceModels:
        """Return the models for a policy that reads the states which `transitions` rebuilds, if any."""
        if transitions is None:
            return self.models
        if transitions not in self._world_models:
            rows = encode_panel(self._panel, transitions.schema).rows
            worlds = CounterfactualView(transitions).compute_states(rows)
            self._world_models[transitions] = self.models.with_world_states(worlds)
        return self._world_models[transitions]

    def _score_policy(self, probabilities: Array | None, transitions: TransitionFit | None = None) -> _ScoredPolicy:
        """`probabilities` has shape (actions, rows), or is None for the logged behaviour."""
        if transitions is not None and (
            self._horizon == 1
            or self._panel.rows.has_fixed_arms
            or transitions.schema.states != self._panel.schema.states
            or probabilities is None
            or self._is_constant(probabilities)
        ):
            transitions = None  # no later decision reads rebuilt states, or they are not this table's states
        if (key := (self._hash_decisions(probabilities), transitions)) in self._scored:
            return self._scored[key]
        if probabilities is None and self._complete_returns is not None:
            return _ScoredPolicy(self._complete_returns, self._complete_returns, ())
        models = self._get_models(transitions)
        if probabilities is None:
            policy = TargetPolicy.from_logged_actions(models)
        else:
            policy = TargetPolicy.from_probabilities(models, probabilities)
        scores = PolicyScores(QFunction(models, policy))
        method = self._config.method
        self._scored[key] = _ScoredPolicy(
            ESTIMATORS[method].compute_scores(scores),
            scores.cumulative if method == "auto" else scores.doubly_robust,
            tuple(scores.list_support_doubts()),
        )
        return self._scored[key]

    @cached_property
    def _complete_returns(self) -> Array | None:
        """Each person's observed return, or None if any reward within the horizon is unknown."""
        returns, is_complete = compute_observed_returns(self._panel.rows, self._config.gamma, self._horizon)
        return returns if is_complete.all() else None

    def _simulate(
        self, policies: list[AuditedPolicy], doubts: list[tuple[str, ...]], replicate_count: int
    ) -> tuple[Array, Array]:
        """Return rollout returns and their covariance, and add the evaluation model's failed checks to `doubts`."""
        returns = self._complete_returns
        observed = {
            i: returns for i, policy in enumerate(policies) if policy.behaviour is not None and returns is not None
        }
        failed = [
            result.check
            for result in self._context.get_evaluation_model(self._policy_fits).checks
            if result.status == Status.FAIL
        ]
        for index in set(range(len(policies))) - set(observed):
            doubts[index] += tuple(name for name in failed if name not in _COUNTERFACTUAL_CHECKS)
        rows, seed = self._panel.rows, self._config.seed
        return estimate_rollout_values(
            self.rollouts, rows, self._level_count, policies, observed, replicate_count, seed, self._context.executor
        )

    def _hold_out(
        self, learned: list[tuple[AuditedPolicy, float, Array | None]], scores: Array, executor: Executor
    ) -> tuple[Array, Array]:
        """Return the optimism by level and the covariance due to learning, and make `scores` out of fold in place.

        Each fold both trains and tests, which correlates the folds' scores. That covariance is estimated by
        `LEARNING_VARIANCE_SHARE` of the variance of the difference between in-sample and out-of-fold scores. A large
        table relearns on a subsample, scaled by the square root of its share, the slowest rate at which optimism falls.
        """
        evaluator = self._subsample or self
        rows = evaluator._panel.rows
        scale = np.sqrt(rows.people / self._panel.rows.people)
        differences, optimism = np.zeros((2, len(learned), rows.people))

        def compare_policy(index: int) -> None:
            audited, share, decisions = learned[index]
            if share and audited.policy is not None:
                in_sample_decisions = decisions if audited.is_in_sample and evaluator is self else None
                comparison = evaluator._compare_with_fold_policies(audited.policy, in_sample_decisions)
                differences[index], optimism[index] = share * scale * np.array(comparison)

        # Rollouts share the evaluation model's regression caches, which are not thread-safe.
        map_in_threads(compare_policy, range(len(learned)), SERIAL if self._config.method == "rollout" else executor)
        variance_share = tuning.LEARNING_VARIANCE_SHARE
        if evaluator is self:
            scores -= differences
        else:  # the noise of the subsample's estimate is not in `scores`
            variance_share += 1
        covariance = variance_share * compute_score_covariance(rows, differences, self._level_count)
        return evaluator._average_by_level(optimism), covariance

    def _compare_with_fold_policies(self, policy: Policy, decisions: Array | None) -> tuple[Array, Array]:
        """Return each person's in-sample less out-of-fold score, and the same difference by the configured method.

        `decisions` are those of `policy` if it was learned from exactly this table. Otherwise it is relearned here.
        """
        panel, seed = self._panel, self._config.seed
        learner = self._get_learner(policy, self._context)
        fold_policies = FoldPolicies(policy, panel, learner, seed)
        in_sample = policy if decisions is not None else learner.refit_policy(policy, np.ones(panel.rows.people))
        actor = as_actor(in_sample, panel.schema, seed)
        in_sample_result = self._score_policy(
            actor.compute_probabilities(panel.rows) if decisions is None else decisions, policy.transitions
        )
        out_of_fold_result = self._score_policy(fold_policies.predict_probabilities(), policy.transitions)
        difference = in_sample_result.scores - out_of_fold_result.scores
        if self._config.method == "rollout":
            return difference, estimate_rollout_optimism(self.rollouts, actor, fold_policies)
        return difference, difference

    @cached_property
    def _subsample(self) -> OffPolicyEvaluator | None:
        """An evaluator on a random part of a large table, or None if the table is not large."""
        if (is_selected := draw_stratified_subsample(self._panel.rows, self._config.seed)) is None:
            return None
        context = AnalysisContext(select_people(self._panel, is_selected), self._context.seed)
        config = replace(self._config, horizon=self._horizon)
        return OffPolicyEvaluator(context, config, self._get_learner, self._policy_fits, self._behaviour)

    def _hash_decisions(self, probabilities: Array | None) -> bytes:
        if probabilities is None:
            return b"logged"
        return sha256(np.ascontiguousarray(probabilities[:, self._panel.rows.has_action], dtype=np.float32)).digest()

    def _is_constant(self, probabilities: Array) -> bool:
        counts = probabilities[:, self._panel.rows.has_action].sum(axis=1)
        constant = ConstantActor(
            self._panel.schema, tuple(np.argsort(-1.0 * counts)[: np.count_nonzero(counts)].tolist())
        )
        return self._hash_decisions(constant.compute_probabilities(self._panel.rows)) == self._hash_decisions(
            probabilities
        )

    def _average_by_level(self, scores: Array) -> Array:
        return compute_level_means(
            scores, self._panel.rows.level, self._level_count, self._panel.rows.sampling_design.weights
        )

    def _count_degrees_of_freedom(self) -> Array:
        units = self._panel.rows.sampling_design
        effective = np.pad(units.effective_sizes, (0, self._level_count - len(units.effective_sizes)))
        return np.asarray(np.r_[units.degrees_of_freedom, np.maximum(effective - 1, 1)])

    def _describe_method(self) -> str:
        panel, config = self._panel, self._config
        span = (
            "one decision a person"
            if panel.schema.is_single_decision
            else f"{self._horizon} steps, gamma = {config.gamma:g}"
        )
        note = format_closed_times_note(panel.rows, panel.schema)
        return f"On data, by {ESTIMATORS[config.method].description}; {span}.{note}"


def _compress(probabilities: Array) -> Array:
    """Return deterministic probabilities as 8-bit integers, which saves memory on a large table."""
    indicators = probabilities.astype(np.uint8)
    return indicators if np.array_equal(indicators, probabilities) else probabilities
