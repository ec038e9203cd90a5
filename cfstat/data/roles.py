"""The assignment of columns to roles."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cfstat.core.errors import DataError, require_choice
from cfstat.data.causal_order import Parents, parse_causal_order, parse_state_names
from cfstat.data.schema import Label, Schema
from cfstat.limits import MAX_STATES

_IMPLIED_NAMES = {"id": "row", "t": "time", "action": "action"}
_REWARD_FROM_STATE = " If the reward is the state at the next time, add a column that holds that value."


@dataclass(frozen=True)
class ColumnRoles:
    """The column names of each role; None if it has no column. A role in `implied` names a generated column."""

    id: str
    t: str
    z: tuple[str, ...]
    state: tuple[str, ...]
    action: str | None
    reward: str | None
    timing: str
    terminal: str | None
    covariates: tuple[str, ...]
    propensity: str | None
    availability: tuple[tuple[Label, str], ...]  # (action, column)
    rules: tuple[tuple[Label, str], ...]  # (action, condition)
    cluster: str | None = None
    weights: str | None = None
    context: tuple[str, ...] = ()
    parents: Parents = ()
    resolving: tuple[str, ...] = ()
    implied: tuple[str, ...] = ()

    def list_role_columns(self) -> list[tuple[str, str]]:
        """Return a (role, column name) pair for each input column in use."""
        single_columns = [(role, getattr(self, role)) for role in ("action", "reward", "terminal", "propensity")]
        design_columns = [(role, getattr(self, role)) for role in ("cluster", "weights")]
        pairs = [
            ("id", self.id),
            ("t", self.t),
            *((role, name) for role in ("z", "state", "covariates", "context") for name in getattr(self, role)),
            *((role, name) for role, name in single_columns if name is not None),
            *(("allowed", name) for _, name in self.availability),
            *((role, name) for role, name in design_columns if name is not None and name not in self.covariates),
        ]
        return [(role, name) for role, name in pairs if role not in self.implied]


def parse_roles(
    columns: list[str],
    id: Any,
    t: Any,
    z: Any,
    state: Any,
    action: Any,
    reward: Any,
    timing: Any,
    terminal: Any,
    covariates: Any,
    allowed: Any,
    propensity: Any,
    cluster: Any = None,
    weights: Any = None,
    context: Any = None,
    order: Any = None,
    resolving: Any = None,
    **settings: Any,
) -> ColumnRoles:
    """Validate the role arguments of Panel against the table's `columns`.

    `settings` are the arguments that name no columns. They are ignored here and validated where they are used.
    """
    require_choice("timing", timing, ("same", "previous"))
    state = _parse_column_names("state", state)
    covariates = _parse_column_names("covariates", covariates)
    context = _parse_column_names("context", context)
    allowed = {} if allowed is None else allowed
    if not isinstance(allowed, Mapping) or not all(isinstance(text, str) and text.strip() for text in allowed.values()):
        raise DataError(
            f"Invalid allowed={allowed!r}: allowed= maps an action to a column or a rule, "
            "such as {'up': 'dose < 32'}."
        )
    availability_columns = {label: text for label, text in allowed.items() if text in columns and text not in state}
    key_names = {"id": id, "t": t, "action": action}
    implied = tuple(role for role, name in key_names.items() if name is None)
    key_names = {role: "" if name is None else _parse_column_name(role, name) for role, name in key_names.items()}
    roles = ColumnRoles(
        id=key_names["id"],
        t=key_names["t"],
        z=_parse_column_names("z", z),
        state=state,
        action=key_names["action"],
        reward=None if reward is None else _parse_column_name("reward", reward),
        timing=timing,
        terminal=None if terminal is None else _parse_column_name("terminal", terminal),
        covariates=covariates,
        propensity=None if propensity is None else _parse_column_name("propensity", propensity),
        availability=tuple(availability_columns.items()),
        rules=tuple((label, text) for label, text in allowed.items() if label not in availability_columns),
        # Clustering by id is the same as no clustering.
        cluster=None if cluster is None or _parse_column_name("cluster", cluster) == key_names["id"] else str(cluster),
        weights=None if weights is None else _parse_column_name("weights", weights),
        context=context,
        parents=parse_causal_order(order, state),
        resolving=parse_state_names(
            "resolving", resolving, (*state, *covariates, *context), "states, covariates and context"
        ),
        implied=implied,
    )
    for role in ("z", "state"):
        if not getattr(roles, role):
            raise DataError(f"{role}= needs at least one column.")
    role_by_name: dict[str, str] = {}
    for role, name in roles.list_role_columns():
        if name in role_by_name and not (role == "allowed" and role_by_name[name] in ("allowed", "covariates")):
            advice = _REWARD_FROM_STATE if {role, role_by_name[name]} == {"state", "reward"} else ""
            raise DataError(
                f"Column {name!r} is given for both {role_by_name[name]}= and {role}=. "
                f"A column can have only one role.{advice}"
            )
        role_by_name[name] = role
    if "action" in implied and (allowed or propensity is not None):
        raise DataError("allowed= and propensity= require an action column, but action=None.")
    generated_names: dict[str, Any] = {role: create_unique_name(_IMPLIED_NAMES[role], role_by_name) for role in implied}
    return replace(roles, **generated_names)


def create_unique_name(name: str, existing_names: Container[str]) -> str:
    """Return `name`, with underscores appended until it is not in `existing_names`."""
    return create_unique_name(f"{name}_", existing_names) if name in existing_names else name


def get_fitted_roles(schema: Schema, names: list[str]) -> ColumnRoles:
    """Return the roles of the fitted `schema`, without the optional ones whose columns are not in `names`."""
    return ColumnRoles(
        id=schema.id,
        t=schema.t,
        z=schema.z,
        state=schema.state_names,
        action=schema.action if schema.action in names or "action" in schema.implied else None,
        reward=schema.reward if schema.reward in names else None,
        timing=schema.timing,
        terminal=schema.terminal if schema.terminal in names else None,
        covariates=tuple(variable.name for variable in schema.baseline_covariates),
        propensity=None,
        availability=tuple((schema.actions[code], name) for code, name in schema.availability),
        rules=(),
        cluster=schema.cluster if schema.cluster in names else None,
        weights=schema.weights if schema.weights in names else None,
        context=schema.context,
        parents=schema.parents,
        resolving=schema.resolving,
        implied=schema.implied,
    )


def _parse_column_names(role: str, names: Any) -> tuple[str, ...]:
    """Return `names`, the argument `role`, as a tuple. It may be one name, an iterable or None."""
    if names is None:
        return ()
    if isinstance(names, str) or not isinstance(names, Iterable):
        return (_parse_column_name(role, names),)
    name_list = sorted(names, key=str) if isinstance(names, set | frozenset) else list(names)
    if len(name_list) > MAX_STATES:
        raise DataError(
            f"{role}= names {len(name_list):,} columns; the limit is {MAX_STATES}. It takes names, not values."
        )
    return tuple(_parse_column_name(role, name) for name in name_list)


def _parse_column_name(role: str, name: Any) -> str:
    if name is None or (isinstance(name, Iterable) and not isinstance(name, str)):
        raise DataError(f"{role}= takes the name of one column, not {type(name).__name__}.")
    return str(name)
