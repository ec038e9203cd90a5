"""Display names for columns, groups, actions and policies."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from cfstat.core.errors import DataError, format_list
from cfstat.data.schema import Label, Schema, Variable
from cfstat.plots.palette import METHOD_NAMES

_UNINFORMATIVE_LABELS = ("yes", "no", "true", "false", "none", "other")  # shown together with their column name
_QUOTED = re.compile(r"(?<!\w)'(?:\\.|[^'\\])*'")


class DisplayLabels:
    """The display names in `given`, whose keys are matched as text. `methods` maps each policy to its method."""

    def __init__(self, given: Mapping[Any, Any] | None, schema: Schema, methods: Mapping[str, str | None]) -> None:
        if not isinstance(given := {} if given is None else given, Mapping):
            raise DataError(f"labels= must be a dict such as {{'lwage': 'Log wage'}}, not {type(given).__name__}.")
        columns = [schema.t, *schema.z, *(variable.name for variable in (*schema.states, *schema.covariates))]
        columns += [schema.action, schema.reward]
        values = {schema.action: schema.actions, **dict(zip(schema.z, zip(*schema.levels)))}
        # Each target that can be named, as (its column, its value), ("", a column) or (None, a policy).
        targets: list[tuple[str | None, str]] = [*(("", name) for name in columns), *((None, key) for key in methods)]
        targets += dict.fromkeys((column, str(label)) for column in values for label in values[column])
        self._display_names = {_resolve_key(key, targets): str(text) for key, text in _flatten_labels(given)}
        self.policies = {
            key: self._display_names.get((None, key), METHOD_NAMES.get(key, key) if method == key else key)
            for key, method in methods.items()
        }
        self._original = schema
        self.schema = self.relabel_schema(schema)
        self._worlds = dict(zip(schema.world_labels, self.schema.world_labels))
        self._actions = dict(zip(schema.actions, self.schema.actions))
        self._columns = {name: self.format_column(name) for name in columns}
        for names in (self.policies, self._worlds, self._actions, self._columns):
            if duplicates := [name for name in names.values() if list(names.values()).count(name) > 1]:
                raise DataError(f"labels= gives {duplicates[0]!r} to more than one key. Make the names unique.")

    def format_column(self, name: str) -> str:
        """Return the display name of the column `name`."""
        return self._display_names.get(("", name), name)

    def format_group(self, world: Label) -> str:
        """Return the phrase that names the group `world` in a sentence."""
        level = self._original.levels[self._original.world_labels.index(world)]
        return ", ".join(map(self._format_phrase, self._original.z, level))

    def format_action(self, action: Label) -> str:
        """Return the phrase that names `action` in a sentence."""
        return self._format_phrase(self._original.action, action)

    def relabel_text(self, text: str) -> str:
        """Return the message `text` with each quoted name replaced by its display name."""
        names: dict[Any, Any] = {**self.policies, **self._columns, **self._actions, **self._worlds}
        quoted = {repr(old): repr(new) for old, new in names.items()}
        return _QUOTED.sub(lambda match: quoted.get(match[0], match[0]), text)

    def relabel_table(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return a copy of `table` with display names in its label and message columns."""
        policies = {f"{key}, unbounded": f"{name}, unbounded" for key, name in self.policies.items()} | self.policies
        policies |= {f"always {old}": f"always {new}" for old, new in self._actions.items()}
        maps: dict[str, Mapping[Any, Any]] = {
            **dict.fromkeys(("policy", "audited policy", "of"), policies),
            **dict.fromkeys(("group", "world", "level", "other_level"), self._worlds),
            **dict.fromkeys(("action", "decision", "decision_in_world"), self._actions),
            **dict.fromkeys(("state", "response", "path", "benchmark"), self._columns),
            "against": self._worlds if "world" in table else policies,
            "measure": {f"rate of {old}": f"rate of {new}" for old, new in self._actions.items()},
        }
        table = table.copy()
        for index, column in enumerate(table.columns):
            if column in ("message", "reason", "sentence"):
                table.isetitem(index, [self.relabel_text(cell) for cell in table.iloc[:, index]])
            elif any(old != new for old, new in maps.get(column, {}).items()):
                table.isetitem(index, [maps[column].get(cell, cell) for cell in table.iloc[:, index]])
        return table

    def _format_phrase(self, column: str, value: Label) -> str:
        """Return `value` as a phrase, prefixed by `column` unless it is descriptive by itself."""
        if (column, str(value)) in self._display_names:
            return self._display_names[column, str(value)]
        is_descriptive = isinstance(value, str) and len(value) > 1 and value.lower() not in _UNINFORMATIVE_LABELS
        return str(value) if is_descriptive else f"{self._columns[column]}\N{NO-BREAK SPACE}=\N{NO-BREAK SPACE}{value}"

    def relabel_schema(self, schema: Schema) -> Schema:
        """Return `schema` with display names, for display only: its formulas and rules keep the column names."""

        column = self.format_column

        def get_display_label(name: str, label: Label) -> Label:
            return self._display_names.get((name, str(label)), label)

        def rename_variables(variables: tuple[Variable, ...]) -> tuple[Variable, ...]:
            return tuple(replace(variable, name=column(variable.name)) for variable in variables)

        return replace(
            schema,
            t=column(schema.t),
            z=tuple(map(column, schema.z)),
            states=rename_variables(schema.states),
            covariates=rename_variables(schema.covariates),
            action=column(schema.action),
            reward=column(schema.reward),
            context=tuple(map(column, schema.context)),
            resolving=tuple(map(column, schema.resolving)),
            parents=tuple((column(child), tuple(map(column, parents))) for child, parents in schema.parents),
            levels=tuple(tuple(map(get_display_label, schema.z, level)) for level in schema.levels),
            actions=tuple(get_display_label(schema.action, action) for action in schema.actions),
        )


def _flatten_labels(labels: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    """Return the (key, display name) pairs of `labels`. A nested dict gives keys of the form (column, value)."""
    nested = (
        {(key, value): text for value, text in entry.items()} if isinstance(entry, Mapping) else {key: entry}
        for key, entry in labels.items()
    )
    return [pair for entry in nested for pair in entry.items()]


def _resolve_key(key: Any, targets: list[tuple[str | None, str]]) -> tuple[str | None, str]:
    """Return the one of `targets` that `key` names, or raise DataError if there is none or it is ambiguous."""
    qualified_key = tuple(map(str, key)) if isinstance(key, tuple) else None
    matches = [target for target in targets if (target == qualified_key if qualified_key else target[1] == str(key))]
    if not matches:
        known = format_list(dict.fromkeys(name for _, name in targets), 30)
        raise DataError(f"labels= names {key!r}, which is not a column, group, action or policy. Expected {known}.")
    if len(matches) > 1 and not any(column == "" for column, _ in matches):
        column = next(column for column, _ in matches if column)
        raise DataError(f"In labels=, {key!r} is ambiguous. Name its column too, as in ({column!r}, {key!r}).")
    return matches[0]
