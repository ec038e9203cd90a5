"""The selection settings of a transition model, and the selected formula and noise model of each response."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from cfstat.core.errors import format_list
from cfstat.data.history_features import ROW_SOURCE, HistoryFeatures
from cfstat.data.schema import Schema
from cfstat.formula import find_history_terms
from cfstat.transitions.noise.additive import AbsentResponseFitter, AdditiveFitter
from cfstat.transitions.noise.base import EquationFitter, ResponseData
from cfstat.transitions.noise.categorical import CategoricalFitter
from cfstat.transitions.noise.deterministic import DeterministicFitter, DeterministicRules
from cfstat.transitions.noise.jumps import JumpFitter
from cfstat.transitions.noise.ordered import OrderedFitter
from cfstat.transitions.noise.quantile import QuantileFitter
from cfstat.transitions.problems import RegressionProblem
from cfstat.transitions.response_types import DeclaredType, ResponseType


@dataclass(frozen=True)
class SelectionConfig:
    """Model selection settings. A response without a formula uses "auto"; the evaluation model lowers
    `threshold_scale`.
    """

    formulas: Mapping[str, str] = field(default_factory=dict)
    initial: Mapping[str, str] = field(default_factory=dict)
    noise: str = "auto"
    reward_noise: str = "auto"
    kinds: Mapping[str, DeclaredType] = field(default_factory=dict)
    by_level: bool = False
    history: bool = True  # whether "auto" may add history and time terms, and extend a formula that fails a check
    cv_folds: int = 5
    threshold_scale: float = 1.0  # multiplier of the selection thresholds in tuning.py
    # keep interactions of z with an initial state's parents untested, so that their variance is included
    keeps_interactions: bool = False
    has_rewards: bool = True  # whether the table has rewards


@dataclass(frozen=True)
class ResponseSpecification:
    name: str
    formula: str
    noise: str  # "additive", "quantile", "ordered", "jumps" or "categorical"; "none" if the response is absent
    response_type: ResponseType
    reason: str
    scale: str | None = None
    has_transform: bool = False
    by_level: bool = False
    is_auto_selected: bool = False  # whether "auto" chose the formula
    declared_type: DeclaredType | None = None
    requested_noise: str = "auto"
    rules: DeterministicRules = ()
    repairs: tuple[str, ...] | None = None  # the failed checks that extended the formula; None if not extensible
    # clip a rule or a jump; None uses the bounds of `response_type`
    transition_bounds: tuple[float, float] | None = None

    @classmethod
    def from_absent_response(cls, name: str, response_type: ResponseType) -> ResponseSpecification:
        """Return the placeholder specification of a response that the table does not contain."""
        return cls(name, "1", "none", response_type, "the table has none")

    @property
    def is_absent(self) -> bool:
        """Whether the response is absent: a next state in single-decision data, or a reward that is not recorded."""
        return self.noise == "none"

    @property
    def is_deterministic(self) -> bool:
        return bool(self.rules) and all(self.rules)

    @property
    def bounds(self) -> tuple[float, float]:
        low = self.response_type.low
        high = self.response_type.high
        return self.transition_bounds or (-np.inf if low is None else low, np.inf if high is None else high)

    def describe_model(self) -> str:
        """Return a one-line description of the noise model and the reason for its selection."""
        if self.is_deterministic:
            return "none; it follows by rule from the states before and the action"
        models = {
            "ordered": "ordered probit",
            "jumps": "ordered probit of its change",
            "categorical": "multinomial logit",
        }
        parts = [models[self.noise]] if self.noise in models else []
        parts += ["transformed response"] * self.has_transform + ["own shape in each level"] * self.by_level
        parts += [] if self.scale is None else [f"log spread ~ {self.scale}"]
        model = "additive" if self.noise == "additive" else f"quantile ({', '.join(parts) or 'pooled shape'})"
        notes = ["under some actions it follows by rule"] * bool(self.rules)
        notes += [f"widened after failing {format_list(self.repairs, len(self.repairs))}"] if self.repairs else []
        return "; ".join([model, self.reason, *notes])

    def select_stochastic_rows(self, problem: RegressionProblem) -> RegressionProblem:
        """Return `problem` restricted to the rows without an exact rule; if none, all rows, for an unused model."""
        if not self.rules:
            return problem
        is_stochastic = np.array([not rule for rule in self.rules])[problem.observations.action]
        return problem.select_rows(is_stochastic) if is_stochastic.any() else problem

    def create_noise_fitter(self, problem: RegressionProblem, response: ResponseData | None = None) -> EquationFitter:
        """Return the fitter of the noise model; `problem` must already be restricted by `select_stochastic_rows`."""
        response = response or problem.response
        location = problem.get_regression(self.formula)
        scale = None if self.scale is None else problem.get_regression(self.scale)
        if self.noise == "categorical":
            return CategoricalFitter(response, location, int(self.bounds[1]) + 1)
        if self.noise == "additive" or np.ptp(response.values) == 0:
            return AdditiveFitter(response, location)
        if self.noise == "jumps" and (state := problem.state) is not None:
            return JumpFitter(response, location, scale, problem.observations.state[:, state], state, self.bounds)
        if self.noise == "ordered":
            return OrderedFitter(response, location, scale)
        return QuantileFitter(response, location, scale, self.has_transform, self.by_level)

    def create_fitter(self, problem: RegressionProblem, response: ResponseData | None = None) -> EquationFitter:
        """Return the fitter of the complete equation: the noise model and any exact rules."""
        if self.is_absent:
            return AbsentResponseFitter(problem.source.get_design(self.formula))
        fitter = self.create_noise_fitter(self.select_stochastic_rows(problem), response)
        return DeterministicFitter(fitter, self.rules, problem.state or 0, self.bounds) if self.rules else fitter


@dataclass(frozen=True)
class ModelSpecification:
    initial: tuple[ResponseSpecification, ...]
    state: tuple[ResponseSpecification, ...]
    reward: ResponseSpecification

    @classmethod
    def from_responses(cls, specifications: list[ResponseSpecification]) -> ModelSpecification:
        """Create an instance from `specifications`, ordered as initial states, next states, then the reward."""
        state_count = len(specifications) // 2
        return cls(tuple(specifications[:state_count]), tuple(specifications[state_count:-1]), specifications[-1])

    @property
    def responses(self) -> list[ResponseSpecification]:
        return [*self.initial, *self.state, self.reward]

    @property
    def counterfactual_responses(self) -> tuple[ResponseSpecification, ...]:
        """The specifications of the next states, or of the initial states in single-decision data."""
        return self.initial if self.state[0].is_absent else self.state

    @property
    def reported(self) -> tuple[ResponseSpecification, ...]:
        """The specifications that results report: those of the states, then of the reward unless it is absent."""
        return (*self.counterfactual_responses, *[self.reward] * (not self.reward.is_absent))

    def build_history_features(self, schema: Schema) -> HistoryFeatures:
        """Return the history features that any of the formulas reads."""
        formulas = (
            text for specification in self.responses for text in (specification.formula, specification.scale) if text
        )
        return HistoryFeatures.from_terms(
            history_term for text in formulas for history_term in find_history_terms(text, schema)
        )

    def describe_adaptations(self, schema: Schema) -> list[str]:
        """Return one sentence for each response whose model uses history, time, rules, jumps or an extended formula."""
        sentences = []
        for index, specification in enumerate(self.responses):
            sources = {history_term.source for history_term in find_history_terms(specification.formula, schema)}
            parts = ["reads the person's past"] * bool(sources - {ROW_SOURCE})
            parts += ["changes with the time since entry"] * (sources == {ROW_SOURCE})
            parts += ["follows a rule" + " under some actions" * (not specification.is_deterministic)] * bool(
                specification.rules
            )
            parts += ["moves by fixed amounts"] * (specification.noise == "jumps")
            parts += (
                [f"was widened after failing {format_list(specification.repairs, len(specification.repairs))}"]
                if specification.repairs
                else []
            )
            prefix = "the first " * (index < len(self.initial) and not self.state[0].is_absent)
            sentences += [f"The model of {prefix}{specification.name!r} {', and '.join(parts)}."] * bool(parts)
        return sentences

    @property
    def exact_states(self) -> tuple[int, ...]:
        """The indices of the states that a rule or a jump reads, which must have a valid value in every world."""
        rule_inputs = {
            j
            for specification in self.state
            for rule in specification.rules
            for j, slope in enumerate((rule or ())[1:])
            if slope
        }
        return tuple(
            sorted(rule_inputs | {j for j, specification in enumerate(self.state) if specification.noise == "jumps"})
        )

    def describe_caveat(self, schema: Schema) -> str:
        """Return a warning that discrete states leave residual unfairness, or "" if no rebuilt state is discrete."""
        rebuilt = (
            specification
            for specification in self.counterfactual_responses
            if specification.name not in schema.resolving
        )
        discrete_names = format_list(
            specification.name for specification in rebuilt if specification.noise not in ("additive", "quantile")
        )
        return (
            discrete_names
            and f"Discrete values ({discrete_names}) do not pin down other worlds, so some flips remain at any size."
        )
