"""Decision rules, which map states to action probabilities of shape (actions, rows).

The input has shape (worlds, rows, columns); the columns are the states followed by any history features.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from cfstat.data.history_features import HistoryFeatures
from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.learners.base import PredictionInputs
from cfstat.learners.stacking import ResidualEnsemble
from cfstat.policies.allowed_actions import restrict_probabilities
from cfstat.policies.constants import Constant
from cfstat.policies.features import QFeatures
from cfstat.policies.support import ActionSupport
from cfstat.transitions.noise.categorical import CategoricalEquation


class DecisionRule(Protocol):
    def compute_probabilities(self, states: Array, observations: ObservationBatch, allowed: Array | None) -> Array: ...


@dataclass(frozen=True, eq=False)
class FixedRule:
    """A rule with the constant action probabilities `probabilities`.

    Where none of those actions is allowed, it takes the first allowed one of the action codes `substitutes`.
    """

    probabilities: Array
    substitutes: tuple[int, ...] = ()

    @classmethod
    def from_constant(cls, constant: Constant, action_count: int) -> FixedRule:
        return cls(np.eye(action_count)[constant[0]], constant[1:])

    @property
    def constant(self) -> Constant:
        """The most probable action, followed by `substitutes`."""
        return int(self.probabilities.argmax()), *self.substitutes

    def compute_probabilities(self, states: Array, observations: ObservationBatch, allowed: Array | None) -> Array:
        probabilities = self.probabilities[:, None].repeat(len(observations), axis=1)
        for code in () if allowed is None else self.substitutes:
            probabilities[code, ~(probabilities * allowed).any(axis=0)] = 1
        return restrict_probabilities(probabilities, allowed)


@dataclass(frozen=True, eq=False)
class LogitRule:
    """A multinomial logit model of the logged actions."""

    model: CategoricalEquation

    @cached_property
    def history_features(self) -> HistoryFeatures:
        return HistoryFeatures.from_terms(self.model.logits[0].design.history_terms)

    def compute_probabilities(self, states: Array, observations: ObservationBatch, allowed: Array | None) -> Array:
        state, history_values = np.split(states[0], [observations.state.shape[1]], axis=1)
        inputs = PredictionInputs(
            observations.replace_fields(
                state=state, history_values=history_values, history_features=self.history_features
            )
        )
        return restrict_probabilities(self.model.predict_parameters(inputs), allowed)


def select_best_actions(values: Array, is_supported: Array | None = None) -> Array:
    """Return each row's first maximising action among `is_supported`, for `values` of shape (actions, rows).

    This uses pairwise comparisons, because argmax is slow along a short axis.
    """
    values = values if is_supported is None else np.where(is_supported, values, -np.inf)
    # uint8 holds MAX_ACTIONS
    best_value = values[0]
    action = np.zeros(values.shape[1:], dtype=np.uint8)
    for code in range(1, len(values)):
        np.maximum(action, (values[code] > best_value).view(np.uint8) * np.uint8(code), out=action)
        if code + 1 < len(values):
            best_value = np.maximum(best_value, values[code])
    return action


class ScoreRule:
    """A rule that takes the supported action with the highest score."""

    support: ActionSupport

    def compute_scores(self, states: Array, observations: ObservationBatch) -> Array:
        raise NotImplementedError

    def compute_probabilities(self, states: Array, observations: ObservationBatch, allowed: Array | None) -> Array:
        values = self.compute_scores(states, observations)
        action = select_best_actions(values, self.support.get_supported_actions(states, observations, allowed))
        return 1.0 * (action == np.arange(len(values))[:, None])


@dataclass(frozen=True, eq=False)
class GreedyRule(ScoreRule):
    """A greedy rule whose scores are Q values, possibly adjusted by the constrained search."""

    features: QFeatures
    coefficients: Array  # (actions, features)
    support: ActionSupport
    ensemble: ResidualEnsemble | None = None  # the flexible learner's residual term of Q
    stage_coefficients: Array | None = None  # (stages, actions, features): per-stage offsets to the coefficients
    stage_column: int = 0  # index of the state column that holds the stage number

    def compute_scores(self, states: Array, observations: ObservationBatch) -> Array:
        if self.stage_coefficients is None and (self.ensemble is None or not self.ensemble.shrinkage.any()):
            return self.features.compute_scores(self.coefficients, states, observations)
        table = self.features(states, observations)
        return self.coefficients @ table + self.compute_offset(table, states)

    def compute_offset(self, table: Array, states: Array) -> Array | float:
        """Return the score terms not in `coefficients`. Stages after the last one use the last stage's offsets."""
        if self.stage_coefficients is None:
            return 0.0 if self.ensemble is None else self.ensemble.predict(table[self.features.learner_features].T).T
        stage = np.minimum(states[0, :, self.stage_column] - 1, len(self.stage_coefficients) - 1)
        offset = np.empty((len(self.coefficients), len(stage)))
        for stage_index in np.unique(stage):
            offset[:, stage == stage_index] = self.stage_coefficients[int(stage_index)] @ table[:, stage == stage_index]
        return offset
