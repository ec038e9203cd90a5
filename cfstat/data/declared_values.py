"""The values that the user declares missing (`na=`) or valid (`real=`)."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from cfstat.core.errors import DataError, format_list
from cfstat.data.columns import factorize_column, map_codes, parse_number, to_python_scalar
from cfstat.data.input_table import InputTable
from cfstat.data.roles import ColumnRoles
from cfstat.data.schema import DeclaredValues, Label
from cfstat.data.trajectories import Array


def parse_declared_values(argument: str, declaration: Any, roles: ColumnRoles) -> DeclaredValues:
    """Return `declaration`, the value, list or dict by column passed as `argument`, as (column, values) pairs."""
    names = [name for role, name in roles.list_role_columns() if role not in ("id", "t")]
    if not isinstance(declaration, Mapping):
        # 99 is a plausible cluster label, and neither a cluster nor a weight can be missing.
        exempt_names = (roles.cluster, roles.weights) if argument == "na" else ()
        declaration = {name: declaration for name in names if name not in exempt_names}
    if unknown_names := [name for name in declaration if str(name) not in names]:
        raise DataError(
            f"{argument}= names {format_list(unknown_names)}, but expected one of {format_list(names, 20)}."
        )
    declared_values = ((str(name), _parse_values(argument, values)) for name, values in declaration.items())
    return tuple((name, values) for name, values in declared_values if values)


def _parse_values(argument: str, values: Any) -> tuple[Label, ...]:
    """Return the distinct non-missing labels in `values`, a scalar or a flat iterable."""

    def is_collection(item: Any) -> bool:
        return isinstance(item, Iterable) and not isinstance(item, str | bytes)

    items = list(values) if is_collection(values) else [values]
    if any(map(is_collection, items)):
        raise DataError(
            f"{argument}= has nested values {items!r}; expected a value, a list, or a dict by column, "
            "such as {'score': [98, 99]}."
        )
    return tuple(dict.fromkeys(label for item in items if (label := to_python_scalar(item)) is not None))


def get_declared_values(declared_values: DeclaredValues, name: str) -> tuple[Label, ...]:
    return dict(declared_values).get(name, ())


def get_declared_numbers(declared_values: DeclaredValues, name: str) -> list[float]:
    """Return the declared values of the column `name` as floats, since the command line passes them as text.

    The float32 rounding of each non-integer is included, because a float32 column stores 99.9 inexactly.
    """
    numbers = [
        number for value in get_declared_values(declared_values, name) if (number := parse_number(value)) is not None
    ]
    with np.errstate(over="ignore"):
        return [*numbers, *(float(np.float32(number)) for number in numbers if not number.is_integer())]


def mask_missing_values(table: InputTable, na: DeclaredValues) -> InputTable:
    """Return `table` with the values in `na` set to missing."""
    columns = dict(table.columns)
    for name, _ in na:
        if name in columns and (is_missing := _is_declared_missing(columns[name], na, name)).any():
            columns[name] = columns[name].mask(is_missing)
    return replace(table, columns=columns)


def _is_declared_missing(column: pd.Series, na: DeclaredValues, name: str) -> Array:
    numbers = get_declared_numbers(na, name)
    if column.dtype.kind in "iuf":
        return np.isin(column.to_numpy(dtype=float, na_value=np.nan), numbers) & column.notna().to_numpy()
    texts = {str(value).strip() for value in get_declared_values(na, name)}
    codes, labels = factorize_column(column)
    is_missing = [
        str(label).strip() in texts or (not isinstance(label, bool) and parse_number(label) in numbers)
        for label in labels
    ]
    return map_codes(codes, is_missing, False)
