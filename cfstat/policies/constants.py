"""Constant policies, which take one action at each stage whatever the person's states."""

from collections.abc import Container, Iterator, Sequence
from itertools import groupby, islice

import numpy as np

from cfstat.core.errors import DataError, format_list
from cfstat.data.schema import Label, Schema
from cfstat.data.trajectories import Trajectories
from cfstat.limits import MAX_CONSTANTS
from cfstat.policies.allowed_actions import list_action_sets

# Action codes in order of priority: a stage takes the first that it allows. There is one unless the stages differ.
Constant = tuple[int, ...]


def list_constants(schema: Schema, rows: Trajectories, actions: Sequence[int]) -> list[Constant]:
    """Return the distinct constants that use only `actions`, in that order; none if a stage allows none of them."""
    action_sets = list_action_sets(schema, rows)
    if not all(action_set.intersection(actions) for action_set in action_sets):
        return []
    visited: set[tuple[int | None, ...]] = set()

    def extend_constant(prefix: Constant, choices: tuple[int | None, ...]) -> Iterator[Constant]:
        """Yield the completions of `prefix`, whose action for each action set is in `choices`, or None if undecided."""
        if None not in choices:
            yield prefix
        for action in actions:
            extended = tuple(
                action if choice is None and action in action_set else choice
                for choice, action_set in zip(choices, action_sets)
            )
            if extended != choices and extended not in visited:
                visited.add(extended)
                yield from extend_constant((*prefix, action), extended)

    return list(islice(extend_constant((), (None,) * len(action_sets)), MAX_CONSTANTS))


def resolve_action_label(schema: Schema, rows: Trajectories, code: int) -> Constant:
    """Return the constant that takes the action `code` at every stage that has it.

    Raise DataError if another stage leaves a choice between several actions.
    """
    other_sets = [action_set for action_set in list_action_sets(schema, rows) if code not in action_set]
    for action_set in other_sets:
        if len(action_set) > 1:
            raise DataError(
                f"The action {schema.actions[code]!r} is not a complete policy, because one stage has only "
                f"{format_list((schema.actions[other] for other in sorted(action_set)), 10)}. Give a function that "
                "returns an action for each stage; as reference=, give that policy's name."
            )
    return code, *sorted(frozenset().union(*other_sets))


def format_constant(schema: Schema, constant: Constant) -> Label:
    """Return the action's label, or for several actions a text such as "drug, then switch"."""
    if len(constant) == 1:
        return schema.actions[constant[0]]
    if not schema.stage_actions:
        return ", else ".join(str(schema.actions[code]) for code in constant)
    by_stage = (_select_first(constant, action_set) for action_set in schema.stage_actions)
    return ", then ".join(str(schema.actions[code]) for code, _ in groupby(by_stage))


def _select_first(constant: Constant, action_set: Container[int]) -> int:
    return constant[int(np.argmax([code in action_set for code in constant]))]
