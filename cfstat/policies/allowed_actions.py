"""Action masks from a Panel's design, availability columns and rules."""

from dataclasses import replace

import numpy as np

from cfstat.core.errors import DataError
from cfstat.data.schema import Schema
from cfstat.data.study_design import compute_stage_mask
from cfstat.data.trajectories import Array, ObservationBatch, Trajectories
from cfstat.formula import evaluate_rule, list_rule_variables


def compute_allowed_actions(schema: Schema, observations: ObservationBatch) -> Array | None:
    """Return the mask of allowed actions, shape (actions, rows), or None if there are no restrictions.

    Rules are evaluated on the observed states. A rule that reads a missing state disallows its action, unless no
    action would remain.
    """
    if not schema.availability and not schema.rules and not schema.stage_actions:
        return None
    allowed = _evaluate_rules(schema, observations, if_missing=False)
    if len(rows_without_action := np.flatnonzero(~allowed.any(axis=0))):
        allowed[:, rows_without_action] = _evaluate_rules(
            schema, observations.take(rows_without_action), if_missing=True
        )
    if not allowed.any(axis=0).all():
        raise DataError(
            f"In {np.count_nonzero(~allowed.any(axis=0)):,} rows no action is allowed; expected at least one per row. "
            "Leave one action, such as doing nothing, without a rule in allowed=."
        )
    return allowed


def _evaluate_rules(schema: Schema, observations: ObservationBatch, if_missing: bool) -> Array:
    """Return the mask of allowed actions; a rule that reads a missing state evaluates to `if_missing`."""
    allowed = np.ones((len(schema.actions), len(observations)), dtype=bool)
    if schema.stage_actions:
        allowed &= compute_stage_mask(schema, observations)
    for column, (code, _) in enumerate(schema.availability):
        allowed[code] &= observations.available[:, column]
    for code, expression in schema.rules:
        allowed[code] &= evaluate_rule(expression, schema, observations, if_missing)
    return allowed


def find_person_restricted_actions(schema: Schema) -> frozenset[int]:
    """Return the codes of the actions whose availability depends on the person, and not only on the stage or time."""
    rules = [(code, text) for code, text in schema.rules if not set(list_rule_variables(text, schema)) <= {schema.t}]
    return frozenset(code for code, _ in (*schema.availability, *rules))


def list_action_sets(schema: Schema, rows: Trajectories) -> list[frozenset[int]]:
    """Return the distinct sets of action codes that the stages of `rows` allow, apart from personal restrictions."""
    personal = find_person_restricted_actions(schema)
    schema = replace(schema, availability=(), rules=tuple(rule for rule in schema.rules if rule[0] not in personal))
    if not schema.rules and not schema.stage_actions:
        return [frozenset(range(len(schema.actions)))]
    allowed = _evaluate_rules(schema, rows.observations.take(rows.decision_rows), if_missing=False)
    bit_masks = (1 << np.arange(len(allowed))) @ allowed
    first_indices = np.sort(np.unique(bit_masks, return_index=True)[1])
    return [frozenset(np.flatnonzero(mask).tolist()) for mask in allowed.T[first_indices]]


def keep_arm(probabilities: Array, arm: Array) -> Array:
    """Return `probabilities` of the decision at entry, shape (actions, rows), conditional on the action codes `arm`.

    They are unchanged where `arm` is missing or has probability 0, so a deterministic policy keeps its own decision.
    """
    is_arm = arm == np.arange(len(probabilities))[:, None]
    return np.where((probabilities * is_arm).any(axis=0), is_arm, probabilities)


def extend_entry_decisions(probabilities: Array, rows: Trajectories) -> Array:
    """Return probabilities of shape (actions, rows), from those at entry, of shape (actions, people)."""
    extended = keep_arm(probabilities, rows.observations.action[rows.first_rows])[:, rows.person]
    extended[:, rows.first_rows] = probabilities
    return extended


def restrict_probabilities(probabilities: Array, allowed: Array | None) -> Array:
    """Renormalise `probabilities`, shape (actions, rows), over `allowed`; uniformly if the allowed ones are all 0."""
    if allowed is None:
        return probabilities
    probabilities = probabilities * allowed
    probabilities = np.where(probabilities.any(axis=0), probabilities, allowed)
    return probabilities / probabilities.sum(axis=0)
