"""Data classes for a fitted model of the initial state, the next state and the reward."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cfstat.data.history_features import HistoryFeatures
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.learners.base import PredictionInputs
from cfstat.learners.stacking import SharedEnsemble
from cfstat.transitions.noise.base import StructuralEquation
from cfstat.transitions.response_types import ResponseType


@dataclass(frozen=True, eq=False)
class EquationSystem:
    """The responses generated from one row: jointly, or tier by tier if some depend on others."""

    names: tuple[str, ...]
    response_types: tuple[ResponseType, ...]
    equations: tuple[StructuralEquation, ...]
    tiers: tuple[tuple[int, ...], ...] = ()  # as `Schema.tiers`
    resolving: tuple[int, ...] = ()  # the responses that are the same in every world
    shifts: Array | None = None  # (levels, responses), in noise SDs: a hypothesised bias in the effect of z

    @classmethod
    def from_schema(
        cls,
        names: tuple[str, ...],
        response_types: tuple[ResponseType, ...],
        equations: tuple[StructuralEquation, ...],
        schema: Schema,
    ) -> EquationSystem:
        """Create a stage; if `names` are the states, it takes the tiers and resolving states of `schema`."""
        if names != schema.state_names:
            return cls(names, response_types, equations)
        resolving = tuple(j for j, name in enumerate(names) if name in schema.resolving)
        return cls(names, response_types, equations, schema.tiers, resolving)

    def predict_parameters(self, observations: ObservationBatch, responses: Sequence[int] | None = None) -> list[Array]:
        """Return the parameters of each of `responses` (default: all), for a `observations` with no missing inputs."""
        return self.compute_parameters(
            PredictionInputs(observations), range(len(self.equations)) if responses is None else responses
        )

    def compute_parameters(self, inputs: PredictionInputs, responses: Sequence[int]) -> list[Array]:
        """Return an array of shape (parameters, rows) for each index in `responses`."""
        parameters = [self.equations[j].predict_parameters(inputs) for j in responses]
        if self.shifts is None:
            return parameters
        shifts = self.shifts[inputs.observations.z]
        return [self.equations[j].shift_parameters(values, shifts[:, j]) for j, values in zip(responses, parameters)]

    def iterate_causal_order(
        self,
        observations: ObservationBatch,
        covariates: Array | None,
        compute_parameters: Callable[[ObservationBatch, Sequence[int]], list[Array]] | None = None,
    ) -> Iterator[tuple[int, Array, Array | None]]:
        """Yield (response index, parameters, output column) in dependency order.

        Unless the output column is None, the caller must write the response's values to it. `covariates` are those
        of the step after `observations`, or None for the initial states. `compute_parameters` overrides `parameters`.
        """
        state_count = observations.state.shape[1]
        step_values = None
        if self.tiers and covariates is None:
            observations = observations.replace_fields(state=(step_values := np.zeros(observations.state.shape)))
        elif self.tiers and covariates is not None:
            observations = observations.replace_fields(
                lead=(step_values := np.hstack([observations.state, covariates]))
            )
        for tier in self.tiers or (range(len(self.equations)),):
            for j, parameters in zip(tier, (compute_parameters or self.predict_parameters)(observations, tier)):
                yield j, parameters, None if step_values is None or j >= state_count else step_values[:, j]

    def clip_to_support(self, values: Array) -> Array:
        """Project `values`, shape (..., responses), onto the nearest valid values of each response."""
        if all(response_type == ResponseType() for response_type in self.response_types):
            return values
        return np.stack(
            [response_type.clip_to_support(values[..., j]) for j, response_type in enumerate(self.response_types)],
            axis=-1,
        )


class MixedWorld(NamedTuple):
    """The world of `level`, except that `state` takes its values from the world of the level `source`."""

    level: int
    state: int
    source: int


@dataclass(frozen=True, eq=False)
class StructuralModel:
    initial: EquationSystem
    state: EquationSystem
    reward: EquationSystem
    action_shares: Array  # (levels, actions): the distribution used to impute a missing action
    # the history features that the formulas read
    history_features: HistoryFeatures = field(default_factory=HistoryFeatures)
    exact_states: tuple[int, ...] = ()  # states that propagate their point value, not their expectation
    ensembles: tuple[SharedEnsemble, ...] = ()  # the learners in its equations
    mixed_worlds: tuple[MixedWorld, ...] = ()  # additional worlds, indexed after those of the levels

    @property
    def world_levels(self) -> Array:
        return np.array([*range(len(self.action_shares)), *(mixed_world.level for mixed_world in self.mixed_worlds)])

    def get_equation_system(self, name: str, schema: Schema) -> EquationSystem:
        """Return the system that models `name`: reward, transition, or initial state for single decisions."""
        return self.reward if name in self.reward.names else self.initial if schema.is_single_decision else self.state

    @property
    def joint(self) -> EquationSystem:
        """A single stage of the next states and then the reward, so that shared terms are evaluated once."""
        state = self.state
        reward = self.reward
        parts = (
            state.names + reward.names,
            state.response_types + reward.response_types,
            state.equations + reward.equations,
        )
        tiers = ((*state.tiers[0], len(state.names)), *state.tiers[1:]) if state.tiers else ()
        return EquationSystem(*parts, tiers, state.resolving)
