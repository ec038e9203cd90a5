"""The causal order of the states within one step, and the states through which z's effect is accepted."""

from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pandas.api.types import is_list_like

from cfstat.core.errors import DataError, format_list

Parents = tuple[tuple[str, tuple[str, ...]], ...]  # (state, its parents within the same step)


def parse_causal_order(order: Any, states: tuple[str, ...]) -> Parents:
    """Return each state's parents from the argument `order`.

    `order` is a mapping from states to parents, or a list with causes first, in which an inner list holds states that
    do not depend on each other.
    """
    if order is None:
        return ()
    if isinstance(order, Mapping):
        dependencies = [
            (parse_state_names("order", [child], states)[0], parse_state_names("order", order[child], states))
            for child in order
        ]
        return merge_parents(states, dependencies)
    if isinstance(order, set | frozenset) or not is_list_like(order):
        raise DataError(f"order={order!r} must be a list of states, causes first, such as ['need', 'score'].")
    tiers = [parse_state_names("order", tier, states) for tier in order]
    listed_names = [name for tier in tiers for name in tier]
    if duplicates := [name for name in states if listed_names.count(name) > 1]:
        raise DataError(f"order= lists {format_list(duplicates)} twice, which is a cycle. List each state once.")
    return merge_parents(states, [(name, sum(tiers[:i], ())) for i, tier in enumerate(tiers) for name in tier])


def parse_state_names(argument: str, value: Any, states: tuple[str, ...], roles: str = "states") -> tuple[str, ...]:
    """Return the names in `value` (a name, a list or None) in the order of `states`.

    An unknown name raises a DataError that cites the parameter `argument` and describes `states` as `roles`.
    """
    names = [] if value is None else [str(name) for name in (value if is_list_like(value) else [value])]
    if unknown_names := [name for name in names if name not in states]:
        raise DataError(
            f"{argument}= names {format_list(unknown_names)}, but the {roles} are {format_list(states, 20)}."
        )
    return tuple(name for name in states if name in names)


def merge_parents(states: tuple[str, ...], dependencies: Iterable[tuple[str, Iterable[str]]]) -> Parents:
    """Merge the (child, parents) pairs of `dependencies` in the order of `states`. Raise DataError on a cycle."""
    parent_sets: dict[str, set[str]] = {}
    for child, parents in dependencies:
        parent_sets.setdefault(child, set()).update(parents)
    sorted_parents = ((child, tuple(name for name in states if name in parent_sets.get(child, ()))) for child in states)
    merged_parents = tuple((child, parents) for child, parents in sorted_parents if parents)
    compute_tiers(merged_parents, states)
    return merged_parents


def compute_tiers(parents: Parents, states: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
    """Return the indices of `states` in topological tiers, each of which has `parents` only in earlier tiers."""
    sorter = TopologicalSorter(dict.fromkeys(states, ()) | dict(parents))
    tiers = []
    try:
        sorter.prepare()
    except CycleError as error:
        raise DataError(
            f"Within one step the states form a cycle: {' -> '.join(map(repr, error.args[1]))}; expected an acyclic "
            "graph. Remove one of these dependences from order= or the formulas."
        ) from None
    while ready_states := sorter.get_ready():
        tiers.append(tuple(sorted(map(states.index, ready_states))))
        sorter.done(*ready_states)
    return tuple(tiers)
