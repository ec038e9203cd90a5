"""Name resolution for the columns that a formula or rule may reference."""

from collections.abc import Collection
from difflib import get_close_matches
from functools import lru_cache

import numpy as np

from cfstat.core.errors import FormulaError, format_list
from cfstat.data.history_features import ACTION_SOURCE, ROW_SOURCE, HistoryFeature
from cfstat.data.schema import Label, Schema, Variable
from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.formula.compiled import CompiledExpression, Growth, Input
from cfstat.formula.syntax import quote_name, truncate_text

_LEAD_PREFIX = "\0lead "  # no column name starts with this prefix


def get_lead_key(name: str) -> str:
    """Return the input key for the next-step value of column `name`."""
    return _LEAD_PREFIX + name


def list_lead_columns(dependencies: Collection[Input]) -> list[str]:
    """Return the names of the columns whose next-step value is in `dependencies`."""
    return [
        dependency.removeprefix(_LEAD_PREFIX)
        for dependency in dependencies
        if isinstance(dependency, str) and dependency.startswith(_LEAD_PREFIX)
    ]


class ColumnIndex:
    """A schema indexed by column name. `get_column_index` interns instances, so other caches can key on their
    identity.
    """

    def __init__(self, schema: Schema, with_action: bool) -> None:
        self.schema = schema
        self.with_action = with_action
        stored_variables = (*schema.states, *schema.covariates)
        self.variables = {variable.name: variable for variable in stored_variables}
        self.leads = {get_lead_key(variable.name): j for j, variable in enumerate(stored_variables)}
        self.variables |= dict(zip(self.leads, stored_variables))
        self.variables.setdefault(schema.t, Variable(schema.t))
        self.states = {name: j for j, name in enumerate(schema.state_names)}
        self.covariates = {variable.name: j for j, variable in enumerate(schema.covariates)}
        has_action = with_action and "action" not in schema.implied
        self.dot_expansion = (
            *(variable.name for variable in stored_variables),
            *[schema.action] * has_action,
            *schema.z,
        )
        self.names = tuple(dict.fromkeys((*self.dot_expansion, schema.t)))

    def has_column(self, name: str) -> bool:
        """Return True if `name` has a role in the table, even one that a formula cannot reference."""
        return name in (*self.names, self.schema.id, self.schema.action, self.schema.reward)

    def list_table_columns(self, dependencies: Collection[Input]) -> tuple[str, ...]:
        """Return the columns in `dependencies`, including the sources of history features, in schema order."""
        schema = self.schema
        sources = {dependency.source for dependency in dependencies if isinstance(dependency, HistoryFeature)} - {
            ROW_SOURCE
        }
        names = {
            *dependencies,
            *list_lead_columns(dependencies),
            *(schema.action if source == ACTION_SOURCE else schema.state_names[source] for source in sources),
        }
        ordered_names = dict.fromkeys((*self.states, *self.covariates, schema.action, *schema.z, schema.t))
        return tuple(name for name in ordered_names if name in names)

    def list_inputs(self, dependencies: Collection[Input]) -> tuple[Input, ...]:
        """Return the numeric `dependencies` in order: states, covariates, next values, time, history features."""
        history_features = sorted({dependency for dependency in dependencies if isinstance(dependency, HistoryFeature)})
        return (*(name for name in self.variables if name in dependencies), *history_features)

    def read_column(self, name: Input, observations: ObservationBatch) -> Array:
        """Return the values of input `name` in `observations`, shape (n,)."""
        if isinstance(name, HistoryFeature):
            return observations.get_history_feature(name)
        if name in self.leads:
            assert observations.lead is not None
            return observations.lead[:, self.leads[name]]
        if name in self.states:
            return observations.state[:, self.states[name]]
        return observations.covariates[:, self.covariates[name]] if name in self.covariates else observations.time

    def compile_column(self, name: str) -> CompiledExpression:
        """Compile a reference to column `name`. Raise FormulaError if the column is unavailable."""
        schema = self.schema
        text = quote_name(name)
        if name in self.variables:
            variable = self.variables[name]
            text = f"lead({quote_name(variable.name)})" if name in self.leads else text
            kind = "number" if variable.labels is None else "labelled"
            has_numeric_codes = kind == "labelled" and variable.name in self.states and not variable.is_nominal
            labels = variable.labels or ()
            ordered = variable.ordered
            return CompiledExpression(
                kind,
                text,
                lambda scope: scope.inputs[name],
                labels,
                ordered,
                has_numeric_codes,
                growth=Growth.AFFINE,
                is_input=True,
            )
        if name in schema.z:
            labels, codes = self._encode_z_column(schema.z.index(name))
            return CompiledExpression("labelled", text, lambda scope: codes.take(scope.z), labels, is_cell_factor=True)
        if name == schema.action and self.with_action:
            return CompiledExpression(
                "labelled", text, lambda scope: scope.action.astype(float), schema.actions, is_cell_factor=True
            )
        raise FormulaError(self._format_unavailable_message(name))

    def _encode_z_column(self, column_index: int) -> tuple[tuple[Label, ...], Array]:
        """Return the labels of z column `column_index` and its code in each joint level, shape (levels,)."""
        levels = self.schema.levels
        column = [level[column_index] for level in levels]
        labels = list(dict.fromkeys(column))
        # If some combinations are absent, a later column's order of first appearance differs from its sort order.
        sort_keys = [[(isinstance(label, str), label) for label in level] for level in levels]
        if sort_keys == sorted(sort_keys):
            labels.sort(key=lambda label: (isinstance(label, str), label))
        return tuple(labels), np.array([labels.index(label) for label in column], dtype=float)

    def _format_unavailable_message(self, name: str) -> str:
        """Return the error message for a reference to the unavailable column `name`, with a spelling suggestion."""
        display_name = truncate_text(quote_name(name))
        roles = {self.schema.id: "id", self.schema.reward: "reward"}
        if name == self.schema.action:
            return f"{display_name} is the action, which cannot be read here because it has not been chosen yet."
        available_message = f"The columns that can be read are {format_list(self.names, 12)}."
        if name in roles:
            return (
                f"{display_name} is the {roles[name]} column, which a formula or rule cannot read. {available_message}"
            )
        names_by_casefold = {column_name.casefold(): quote_name(column_name) for column_name in self.names}
        suggestions = [
            names_by_casefold[match] for match in get_close_matches(name[:200].casefold(), names_by_casefold, n=1)
        ]
        suggestions += [
            quote_name(column_name)
            for column_name in self.names
            if column_name.startswith(name) and quote_name(column_name) != column_name
        ]
        for labels in (
            self.schema.actions,
            *self.schema.levels,
            *(variable.labels or () for variable in self.variables.values()),
        ):
            if name in labels:
                suggestions.insert(0, f'the label "{name}", in quotes')
        hint = f" Did you mean {suggestions[0]}?" if suggestions else ""
        return f"{display_name} is not a state, covariate, action, z or time column.{hint} {available_message}"


def get_column_index(schema: Schema, with_action: bool) -> ColumnIndex:
    """Return the interned column index of `schema`; `with_action` says whether the action may be referenced."""
    # Key the cache on repr(schema) too: labels 1, 1.0 and True compare equal but give different column names.
    return _get_cached_columns(schema, with_action, repr(schema))


@lru_cache(maxsize=64)
def _get_cached_columns(schema: Schema, with_action: bool, schema_repr: str) -> ColumnIndex:
    return ColumnIndex(schema, with_action)
