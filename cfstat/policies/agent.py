"""An adapter for objects with PyCFRL's method ``act(z, xt, xtm1, atm1, uat)``."""

import copy
from typing import Any

import numpy as np

from cfstat.core.errors import DataError
from cfstat.core.random import create_rng
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, ObservationBatch, Trajectories
from cfstat.policies.output_validation import encode_one_hot
from cfstat.policies.padded_arrays import (
    PaddedArrays,
    convert_action_codes,
    decode_recorded_levels,
    decode_recorded_states,
    get_action_numbers,
)
from cfstat.policies.views import ObservedView


class AgentActor:
    """An actor that calls `agent.act` with the same `uat` in every world.

    A missing state is imputed with its last observed value, or with 0 if there is none.
    """

    def __init__(self, agent: Any, schema: Schema, seed: int) -> None:
        self._agent = agent
        self._schema = schema
        self._seed = seed
        self._imputer = ObservedView(np.zeros(len(schema.states)))

    def compute_probabilities(self, rows: Trajectories) -> Array:
        imputed = rows.observations.replace_fields(state=self._imputer.compute_states(rows)[0])
        padded = PaddedArrays(rows, decode_recorded_states(self._schema, imputed), self._schema)
        z = decode_recorded_levels(self._schema, rows.observations.take(rows.first_rows))
        agent, rng = self._start_run()
        by_step = []
        for step in range(padded.states.shape[1]):
            previous_arrays = (padded.states[:, step - 1], padded.actions[:, step - 1]) if step else (None, None)
            by_step.append(self._call_agent(agent, rng, z, padded.states[:, step], *previous_arrays))
        return np.array(by_step)[rows.step, :, rows.person].T

    def advance(
        self, previous: ObservationBatch | None, policy_state: Any, current: ObservationBatch
    ) -> tuple[Any, Array]:
        schema = self._schema
        agent, rng, last_imputed, last_states = (*self._start_run(), None, None) if previous is None else policy_state
        imputed = self._imputer.advance(previous, last_imputed, current).reported
        states = decode_recorded_states(schema, current.replace_fields(state=imputed[0]))
        last_actions = None if previous is None else convert_action_codes(schema, previous.action)
        z = decode_recorded_levels(schema, current)
        return (agent, rng, imputed, states), self._call_agent(agent, rng, z, states, last_states, last_actions)

    def _start_run(self) -> tuple[Any, np.random.Generator]:
        """Return a copy of the agent, which may keep a buffer, and the stream of `uat`."""
        return copy.deepcopy(self._agent), create_rng(self._seed, "agent")

    def _call_agent(self, agent: Any, rng: np.random.Generator, z: Array, xt: Array, xtm1: Any, atm1: Any) -> Array:
        last_states = None if xtm1 is None else xtm1.copy()
        actions = np.ravel(agent.act(z=z, xt=xt.copy(), xtm1=last_states, atm1=atm1, uat=rng.random(len(z))))
        if len(actions) != len(z):
            raise DataError(f"act() returned {len(actions)} actions for {len(z)} people; expected one per person.")
        is_labelled = actions.dtype.kind in "OU"
        return encode_one_hot(actions, self._schema.actions if is_labelled else tuple(get_action_numbers(self._schema)))
