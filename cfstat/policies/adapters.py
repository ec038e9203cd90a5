"""Adapters that give every kind of policy the `Actor` interface, on rows encoded with a given schema."""

from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from cfstat.core.errors import DataError, format_list
from cfstat.data.schema import Schema, Variable
from cfstat.data.trajectories import MISSING_CODE, Array, ObservationBatch, Trajectories
from cfstat.policies.agent import AgentActor
from cfstat.policies.allowed_actions import (
    compute_allowed_actions,
    extend_entry_decisions,
    keep_arm,
    restrict_probabilities,
)
from cfstat.policies.classifier import ClassifierAdapter
from cfstat.policies.constants import Constant
from cfstat.policies.function import FunctionActor
from cfstat.policies.policy import Policy
from cfstat.policies.rules import FixedRule


class Actor(Protocol):
    """A policy that acts on encoded rows. Probabilities have shape (actions, rows)."""

    def compute_probabilities(self, rows: Trajectories) -> Array:
        """Return the action probabilities of each of `rows`, given the person's logged history."""

    def advance(
        self, previous: ObservationBatch | None, policy_state: Any, current: ObservationBatch
    ) -> tuple[Any, Array]:
        """Return the new policy state and the probabilities for `current`. Every step has the same people."""


def as_actor(policy: Any, schema: Schema, seed: int) -> Actor:
    """Return `policy` as an `Actor` that is restricted to the actions that `schema` allows."""
    if isinstance(policy, Policy):
        return policy if policy.schema == schema else _MaskedActor(_RecodedActor(policy, schema), schema)
    if hasattr(policy, "act"):
        return _MaskedActor(AgentActor(policy, schema, seed), schema)
    if hasattr(policy, "predict") or hasattr(policy, "predict_proba"):
        return _MaskedActor(ClassifierAdapter(policy, schema), schema)
    if callable(policy):
        return _MaskedActor(FunctionActor(policy, schema), schema)
    if is_action_label(policy, schema):
        return ConstantActor(schema, schema.actions.index(policy))
    raise DataError(
        f"A policy must be one of the actions {format_list(schema.actions, 10)}, a cfstat Policy, a function of the "
        f"history table, a fitted classifier, or an object with an act() method; got a {type(policy).__name__}."
    )


def is_action_label(policy: Any, schema: Schema) -> bool:
    """Return True if `policy` is the label of one of `schema.actions`, which stands for always taking it."""
    return bool(np.isscalar(policy) and policy in schema.actions)


class ConstantActor:
    """An actor that takes the action code `action` wherever it is allowed, or the first allowed one of several."""

    def __init__(self, schema: Schema, action: int | Constant) -> None:
        self._schema = schema
        self._rule = FixedRule.from_constant(action if isinstance(action, tuple) else (action,), len(schema.actions))

    def compute_probabilities(self, rows: Trajectories) -> Array:
        return self.advance(None, None, rows.observations)[1]

    def advance(
        self, previous: ObservationBatch | None, policy_state: Any, current: ObservationBatch
    ) -> tuple[Any, Array]:
        return None, self._rule.compute_probabilities(
            current.state, current, compute_allowed_actions(self._schema, current)
        )


class _MaskedActor:
    """An actor whose probabilities are restricted to the actions and the design of `schema`."""

    def __init__(self, actor: Actor, schema: Schema) -> None:
        self._actor = actor
        self._schema = schema

    def compute_probabilities(self, rows: Trajectories) -> Array:
        if self._schema.has_fixed_arms and len(rows) > rows.people:
            return extend_entry_decisions(self.compute_probabilities(rows.select_first_rows()), rows)
        return restrict_probabilities(
            self._actor.compute_probabilities(rows), compute_allowed_actions(self._schema, rows.observations)
        )

    def advance(
        self, previous: ObservationBatch | None, policy_state: Any, current: ObservationBatch
    ) -> tuple[Any, Array]:
        if self._schema.has_fixed_arms and previous is not None:
            return (probabilities := keep_arm(policy_state, previous.action)), probabilities
        policy_state, probabilities = self._actor.advance(previous, policy_state, current)
        probabilities = restrict_probabilities(probabilities, compute_allowed_actions(self._schema, current))
        return probabilities if self._schema.has_fixed_arms else policy_state, probabilities

    def compute_override_share(self, rows: Trajectories) -> float:
        """Return the share of people in `rows` for whom the design overrides a decision of the wrapped actor."""
        schema = self._schema
        undesigned = replace(schema, has_fixed_arms=False, stage_actions=())
        probabilities = _MaskedActor(self._actor, undesigned).compute_probabilities(rows)
        is_permitted = self.compute_probabilities(rows) > 0
        if schema.has_fixed_arms:  # repeating the logged arm is not a switch
            is_permitted |= rows.observations.action == np.arange(len(schema.actions))[:, None]
        overridden = (probabilities * ~is_permitted).sum(axis=0) * rows.has_action
        return float(np.average(np.maximum.reduceat(overridden, rows.first_rows), weights=rows.sampling_design.weights))


def compute_override_share(actor: Actor, schema: Schema, rows: Trajectories) -> float:
    """Return the share of people for whom `actor`, from `as_actor`, would depart from the design of `schema`."""
    return actor.compute_override_share(rows) if schema.has_design and isinstance(actor, _MaskedActor) else 0.0


def _map_label_codes(labels: tuple[Any, ...], fitted_labels: tuple[Any, ...], role: str) -> Array:
    """Return the index in `fitted_labels` of each of `labels`; `role` names them in the error."""
    if unknown_labels := [label for label in labels if label not in fitted_labels]:
        raise DataError(
            f"The policy was fitted without the {role} {format_list(unknown_labels)}; "
            f"expected one of {format_list(fitted_labels)}."
        )
    return np.array([fitted_labels.index(label) for label in labels], dtype=np.intp)


class _RecodedActor:
    """A Policy fitted with another schema: states and covariates are matched by name, actions and levels by label."""

    def __init__(self, policy: Policy, schema: Schema) -> None:
        policy_schema = policy.schema
        if policy_schema.is_single_decision and not schema.is_single_decision and policy.transitions is not None:
            raise DataError(
                "The policy was fitted for one decision a person, but the table has several per person. Pass a table "
                "with one row for each person, or fit the policy on a table with id= and t=."
            )
        self._policy = policy
        self._actions = policy_schema.actions
        self._levels = schema.levels
        self._merged = {merged_label: policy_schema.levels[code] for merged_label, code in policy_schema.merged_levels}
        self._action_codes = np.append(_map_label_codes(schema.actions, policy_schema.actions, "action"), MISSING_CODE)
        self._states = [self._locate_variable(variable, schema.states, "state") for variable in policy_schema.states]
        self._covariates = [
            self._locate_variable(variable, schema.covariates, "covariate") for variable in policy_schema.covariates
        ]
        columns = [Variable(name) for _, name in schema.availability]
        self._available = [
            self._locate_variable(Variable(name), columns, "availability")[0] for _, name in policy_schema.availability
        ]

    @staticmethod
    def _locate_variable(expected: Variable, variables: Any, role: str) -> tuple[int, Array | None]:
        """Return the index of `expected` in `variables`, and the map to its label codes (None if it is numeric)."""
        names = [variable.name for variable in variables]
        if expected.name not in names:
            raise DataError(
                f"The policy reads the {role} {expected.name!r}, but the table has only {format_list(names)}."
            )
        actual = variables[names.index(expected.name)]
        if (actual.labels is None) != (expected.labels is None):
            raise DataError(
                f"{expected.name!r} has labels in only one of the training data and this table; expected the same type."
            )
        codes = (
            None
            if expected.labels is None
            else _map_label_codes(actual.labels, expected.labels, f"{expected.name!r} label")
        )
        return names.index(expected.name), codes

    def _recode_observations(self, observations: ObservationBatch, step: Array) -> ObservationBatch:
        def select_columns(values: Array, sources: list[tuple[int, Array | None]]) -> Array:
            selected = values[:, [column for column, _ in sources]]
            for j, (_, codes) in enumerate(sources):
                if codes is not None:
                    is_observed = ~np.isnan(selected[:, j])
                    selected[is_observed, j] = codes[selected[is_observed, j].astype(np.intp)]
            return selected

        state = select_columns(observations.state, self._states)
        covariates = select_columns(observations.covariates, self._covariates)
        available = observations.available[:, self._available]
        return ObservationBatch(
            state,
            self._action_codes[observations.action],
            self._translate_levels(observations),
            observations.time,
            covariates,
            available,
            step=step if self._policy.schema.stage_actions else None,
        )

    def _translate_levels(self, observations: ObservationBatch) -> Array:
        """Return the policy's code of each row's z: of the label before any merge, if the policy knows all of those."""
        fitted_levels = self._policy.schema.levels
        levels = self._levels
        z = observations.z
        if observations.source is not None and set(observations.source.recorded_levels) <= {
            *fitted_levels,
            *self._merged,
        }:
            levels = observations.source.recorded_levels
            z = observations.source.find_recorded_levels(observations)
        return np.asarray(
            _map_label_codes(tuple(self._merged.get(level, level) for level in levels), fitted_levels, "level")[z]
        )

    def _reorder_probabilities(self, probabilities: Array) -> Array:
        """Return `probabilities` in the table's action order; raise DataError if they use an action that it lacks."""
        absent_actions = np.delete(np.arange(len(probabilities)), self._action_codes[:-1])
        if probabilities[absent_actions].any():
            names = format_list(self._actions[code] for code in absent_actions)
            raise DataError(f"The policy chooses {names}, which never occurs in the table, so it cannot be evaluated.")
        return probabilities[self._action_codes[:-1]]

    def compute_probabilities(self, rows: Trajectories) -> Array:
        return self._reorder_probabilities(
            self._policy.compute_probabilities(
                rows.with_observations(self._recode_observations(rows.observations, rows.step))
            )
        )

    def advance(
        self, previous: ObservationBatch | None, policy_state: Any, current: ObservationBatch
    ) -> tuple[Any, Array]:
        step, policy_state = (np.zeros(len(current), dtype=np.intp), None) if previous is None else policy_state
        recoded_previous = None if previous is None else self._recode_observations(previous, step - 1)
        policy_state, probabilities = self._policy.advance(
            recoded_previous, policy_state, self._recode_observations(current, step)
        )
        return (step + 1, policy_state), self._reorder_probabilities(probabilities)
