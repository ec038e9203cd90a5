"""The transition model under which policies are evaluated on data.

Under its own transition model, a fair policy scores exactly 0 whatever the truth. So the evaluation model is selected
from the data on its own, widened to contain each policy's model, and refitted in every bootstrap replicate.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from cfstat import tuning
from cfstat.core.cache import TransientCache
from cfstat.core.checks import Check
from cfstat.core.errors import FormulaError
from cfstat.core.parallel import Executor, map_in_threads
from cfstat.data.causal_order import merge_parents
from cfstat.data.history_features import HistoryFeature, HistoryFeatures
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.estimation.bootstrap import ReplicateId, draw_bootstrap_weights
from cfstat.formula import find_history_terms
from cfstat.learners.base import LM, Learner, ModelSettings
from cfstat.learners.mlp import NN
from cfstat.transitions import TransitionFit
from cfstat.transitions.candidates import FormulaCandidates
from cfstat.transitions.checks.residuals import run_model_checks
from cfstat.transitions.checks.standardised import ModelResiduals
from cfstat.transitions.model import StructuralModel
from cfstat.transitions.problems import RegressionProblem, RegressionProblems
from cfstat.transitions.selection import select_model_specification
from cfstat.transitions.specification import ModelSpecification, ResponseSpecification, SelectionConfig
from cfstat.transitions.training import ModelTrainer, attach_folds, draw_learner_splits

EVALUATION_CONFIG = SelectionConfig(
    reward_noise="additive", threshold_scale=tuning.EVALUATION_THRESHOLD_SCALE, keeps_interactions=True
)


class EvaluationModel:
    """A model of `rows` that can express each of `policy_fits`. Without `rewards`, the table needs no rewards."""

    def __init__(
        self,
        rows: Trajectories,
        schema: Schema,
        policy_fits: Sequence[TransitionFit],
        seed: int,
        *,
        rewards: bool,
        config: SelectionConfig = EVALUATION_CONFIG,
    ) -> None:
        if rows.terminal_reward:  # values are computed from net rewards, so the reward model is fitted to those
            rows = replace(rows, terminal_reward=0.0)
        if not rewards:
            rows = replace(rows, reward=np.zeros(len(rows)))
            config = replace(config, formulas={**config.formulas, schema.reward: "1"})
        # A policy's model may have been given a causal order, which this model must be able to express.
        declared_parents = [*schema.parents, *(pair for fit in policy_fits for pair in fit.schema.parents)]
        self.schema = replace(schema, parents=merge_parents(schema.state_names, declared_parents))
        settings = _select_settings(policy_fits)
        learner_seed = seed + 1  # so that its learner does not share the errors of a policy's
        self.rows = attach_folds(rows, draw_learner_splits(settings, rows, learner_seed, tuning.EVALUATION_FOLDS)[1])
        self.policy_fits = policy_fits
        self.seed = seed
        self.has_rewards = rewards
        self.specification, self.problems = self._select_specification(config)
        self.trainer = ModelTrainer(
            self.problems, self.specification, settings, False, learner_seed, tuning.EVALUATION_FOLDS
        )
        self.model = self.trainer.fit()
        self.cache = TransientCache()  # holds results that workers do not need
        self._refits: dict[ReplicateId, StructuralModel] = {}

    def fit_replicate(self, replicate: ReplicateId, bootstrap_weights: Array | None = None) -> StructuralModel:
        """Return the cached refit of `replicate`. Pass its `bootstrap_weights` if they have been drawn already."""
        if replicate not in self._refits:
            weights = self.draw_bootstrap_weights(replicate) if bootstrap_weights is None else bootstrap_weights
            self._refits[replicate] = self.trainer.fit(weights, (*replicate.key, "refit"))
        return self._refits[replicate]

    def prefetch_replicates(self, replicates: Sequence[ReplicateId], executor: Executor) -> None:
        """Cache the refits of `replicates` in the threads of `executor`, unless they fit a flexible learner."""
        if executor.process_count > 1 and not self.model.ensembles:
            map_in_threads(self.fit_replicate, replicates, executor)

    def cache_replicates(self, refits: dict[ReplicateId, StructuralModel]) -> None:
        """Keep the `refits` that workers made."""
        self._refits.update({key: refit for key, refit in refits.items() if key not in self._refits})

    def draw_bootstrap_weights(self, replicate: ReplicateId) -> Array:
        """Return the weights of `replicate`, of shape (people,)."""
        return draw_bootstrap_weights(self.rows, self.seed, replicate)

    @property
    def residuals(self) -> ModelResiduals:
        arguments = self.model, self.specification, self.rows, self.schema, self.seed
        return self.cache.get_or_compute("residuals", lambda: ModelResiduals(*arguments))

    @cached_property
    def checks(self) -> list[Check]:
        return run_model_checks(self.residuals)

    def _select_specification(self, config: SelectionConfig) -> tuple[ModelSpecification, RegressionProblems]:
        """Select formulas and noise from the data, and widen them so that the bootstrap has little bias to miss."""
        specification, problems = select_model_specification(self.rows, self.schema, config)
        if self.has_rewards:
            specification, problems = _adjust_reward_for_history(specification, problems)
        for fit in self.policy_fits:
            specification, problems = _nest_policy_model(specification, problems, fit.specification)
        designs = (
            problems.steps.get_design(response.formula) for response in (*specification.state, specification.reward)
        )
        if any(design.is_penalised.any() for design in designs):
            history_features = specification.build_history_features(self.schema)
            problems = RegressionProblems(self.rows, self.schema, history_features, tuning.EVALUATION_SMOOTHING)
        initial = tuple(map(_unpool_noise, specification.initial))
        state = tuple(map(_unpool_noise, specification.state))
        reward = replace(specification.reward, reason="a value needs its mean alone")
        return ModelSpecification(initial, state, reward), problems


def _select_settings(policy_fits: Sequence[TransitionFit]) -> ModelSettings:
    """Return the default settings of a network if a policy has one, and otherwise a policy's own learner, if any."""
    learner = next((fit.settings for fit in policy_fits if isinstance(fit.settings, Learner)), None)
    return LM() if learner is None else NN() if isinstance(learner, NN) else learner


def _unpool_noise(response: ResponseSpecification) -> ResponseSpecification:
    """Give each level its own noise distribution where the noise is not additive, since pooling adds bias."""
    return replace(response, by_level=True) if response.noise == "quantile" else response


def _adjust_reward_for_history(
    specification: ModelSpecification, problems: RegressionProblems
) -> tuple[ModelSpecification, RegressionProblems]:
    """If any response reads the history, adjust the reward for it in each level and under each action.

    Those terms barely lower the held-out error, so the search leaves them out. But a policy repeats its actions, and a
    small error in their effect adds up over the steps. As in double selection (Belloni, Chernozhukov and Hansen 2014),
    what is kept without a test also has its variance counted.
    """
    schema = problems.schema
    candidates = FormulaCandidates(problems.reward)
    reads_history = specification.build_history_features(schema).reads_history
    if not reads_history or not (terms := candidates.build_adjustment_terms()):
        return specification, problems
    formula = f"{specification.reward.formula} + {candidates.format_terms(terms)}"
    specification = replace(specification, reward=replace(specification.reward, formula=formula))
    return specification, _add_history_terms(problems, specification.build_history_features(schema).history_terms)


def _add_history_terms(problems: RegressionProblems, terms: Collection[HistoryFeature]) -> RegressionProblems:
    known_terms = problems.history_features.history_terms
    if set(terms) <= set(known_terms):
        return problems
    return RegressionProblems(problems.rows, problems.schema, HistoryFeatures.from_terms([*terms, *known_terms]))


def _nest_policy_model(
    specification: ModelSpecification, problems: RegressionProblems, policy_specification: ModelSpecification
) -> tuple[ModelSpecification, RegressionProblems]:
    """Widen `specification` until it can express `policy_specification`."""
    formulas = [text for response in policy_specification.state for text in (response.formula, response.scale) if text]
    try:
        terms = {term for formula in formulas for term in find_history_terms(formula, problems.schema)}
    except FormulaError:  # the policy was fitted on columns of other names
        return specification, problems
    problems = _add_history_terms(problems, terms)
    state_count = len(specification.initial)
    stages = [policy_specification.initial] * state_count + [policy_specification.state] * state_count
    responses = map(_nest_response, specification.responses, problems.all, stages)
    return ModelSpecification.from_responses([*responses, specification.reward]), problems


def _nest_response(
    response: ResponseSpecification, problem: RegressionProblem, policy_stage: tuple[ResponseSpecification, ...]
) -> ResponseSpecification:
    """Widen the formula and noise of `response` to those of the response of the same name in `policy_stage`."""
    other = next((candidate for candidate in policy_stage if candidate.name == response.name), None)
    if other is None or response.is_deterministic or response.is_absent:
        return response
    problem = response.select_stochastic_rows(problem)
    joined_formula = f"({response.formula}) + ({other.formula})"
    try:
        rank = problem.get_regression(response.formula).rank
        may_be_wider = problem.get_regression(other.formula).rank > rank or not other.is_auto_selected
        is_wider = may_be_wider and problem.get_regression(joined_formula).rank > rank
        if response.noise == "additive" and other.noise in ("quantile", "ordered"):
            problem.get_regression(other.scale or response.formula)
            noise_fields = ("noise", "response_type", "scale", "has_transform", "by_level")
            noise = {name: getattr(other, name) for name in noise_fields}
            response = replace(response, **noise, reason="as in the policy's model")
    except FormulaError:
        return response
    if isinstance(other.declared_type, tuple):
        bounded = replace(response.response_type, low=other.response_type.low, high=other.response_type.high)
        response = replace(response, response_type=bounded)
    return replace(response, formula=joined_formula) if is_wider else response
