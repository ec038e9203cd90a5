"""A copy of the input table's role columns, and error messages that identify its rows."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from cfstat.core.errors import DataError, format_list
from cfstat.data.columns import to_python_scalar
from cfstat.data.roles import ColumnRoles
from cfstat.data.trajectories import Array

_OPTIONAL_ROLE_HINTS = {
    **dict.fromkeys(("id", "t"), " If each row is another person, give id=None and t=None."),
    "reward": " If there is no reward, give reward=None.",
}


@dataclass(frozen=True, eq=False)
class InputTable:
    """The role columns by name, with the names of the `id` and `t` columns."""

    columns: Mapping[str, pd.Series]
    id: str
    t: str
    implied: tuple[str, ...] = ()  # names of generated columns, which the input lacks

    @classmethod
    def from_columns(cls, columns: Mapping[str, pd.Series], roles: ColumnRoles) -> InputTable:
        """Build a table from `columns`, generating for `roles.implied` a unique id and a constant time or action."""
        index = next(iter(columns.values())).index
        default_values = {"id": np.arange(1, len(index) + 1), "t": 0, "action": 0}
        generated_columns = {
            (name := getattr(roles, role)): pd.Series(default_values[role], index, name=name) for role in roles.implied
        }
        return cls({**columns, **generated_columns}, roles.id, roles.t, tuple(generated_columns))

    def __len__(self) -> int:
        return len(self.columns[self.id])

    def __getitem__(self, name: str) -> pd.Series:
        return self.columns[name]

    def take(self, rows: Array) -> InputTable:
        return replace(self, columns={name: column.iloc[rows] for name, column in self.columns.items()})

    def with_time(self, column: pd.Series) -> InputTable:
        return replace(self, columns={**self.columns, self.t: column})

    def reject_rows(self, rows: Array, problem: str, advice: str) -> None:
        """Raise DataError with `problem`, the first 3 input indices in `rows` and `advice`, unless `rows` is empty."""
        if not len(rows):
            return
        locations = []
        for row in rows[:3]:
            person, time = (
                None if key in self.implied else to_python_scalar(self[key].iloc[row]) for key in (self.id, self.t)
            )
            location = f"row {row + 1:,}" if person is None else f"{self.id} {person!r}"
            locations.append(
                location if time is None else f"{location} at {self.t} {str(time).removesuffix(' 00:00:00')}"
            )
        suffix = f" and {len(rows) - 3:,} more" if len(rows) > 3 else ""
        raise DataError(f"{problem}: {'; '.join(locations)}{suffix}. {advice}")

    def require_finite_values(self, name: str, values: Array) -> Array:
        """Return `values`, or raise DataError if any value of the column `name` is infinite."""
        self.reject_rows(
            np.flatnonzero(np.isinf(values)), f"Column {name!r} is infinite", "Expected finite or missing values."
        )
        return values


def get_column_names(df: Any) -> list[str]:
    is_polars = type(df).__module__.partition(".")[0] == "polars" and type(df).__name__ == "DataFrame"
    if not isinstance(df, pd.DataFrame) and not is_polars:
        raise DataError(
            f"The data must be a pandas or polars DataFrame, not {type(df).__name__}. For a file, use read_panel."
        )
    return [str(name) for name in (df.columns if is_polars else df.columns.tolist())]


def copy_columns(df: Any, roles: Iterable[tuple[str, str]]) -> dict[str, pd.Series]:
    """Copy the columns of `df` that the (role, name) pairs in `roles` name, in the column order of `df`."""
    names = get_column_names(df)
    role_by_name = {name: role for role, name in roles}
    for name, role in role_by_name.items():
        if name not in names:
            raise DataError(
                format_missing_column_error(name, role, names, getattr(getattr(df, "index", None), "names", ()))
            )
        if names.count(name) > 1:
            raise DataError(f"The table has {names.count(name)} columns named {name!r}; expected one.")
    if not len(df):
        raise DataError("The table has no rows; expected at least one.")
    column_keys = [(name, key) for name, key in zip(names, df.columns) if name in role_by_name]
    if isinstance(df, pd.DataFrame):
        return {name: _copy_column(df[key], name) for name, key in column_keys}
    return {name: _convert_polars_column(df[key]) for name, key in column_keys}


def _copy_column(column: pd.Series, name: str) -> pd.Series:
    """Return a dense deep copy of `column`. Encoded arrays are views, which pandas' copy-on-write does not track."""
    column = column.sparse.to_dense() if isinstance(column.dtype, pd.SparseDtype) else column.copy()
    column.name = name
    return column


def _convert_polars_column(column: Any) -> pd.Series:
    converted = column.to_pandas()
    if str(column.dtype).startswith("Categorical"):  # polars orders categories by first appearance
        return converted.cat.reorder_categories(sorted(converted.cat.categories))
    return converted


def format_missing_column_error(name: str, role: str, names: list[str], index_names: Iterable[Any] = ()) -> str:
    """Return the error message for the column `name` of `role`, which is not in `names`, with the likely cause."""
    problem = f"The table has no column {name!r} (for {role}=)."
    if name in index_names:
        return f"{problem} It is in the index: use df.reset_index()."
    stem_by_name = {other: match[1] for other in names if (match := re.fullmatch(r"(.*?)[_. ]?\d+", other))}
    stem_counts = Counter(stem_by_name.values())
    wide_columns = [
        other for other, stem in stem_by_name.items() if stem_counts[stem] > 1 and (role == "t" or stem == name)
    ]
    column_list = f"Its columns are {format_list(names, 20)}."
    hint = _OPTIONAL_ROLE_HINTS.get(role, "")
    if wide_columns:
        return (
            f"{problem} {column_list} If {format_list(wide_columns, 3)} are one measure at several times, "
            "the table is wide: reshape it to one row for each person and time "
            f"(pandas.wide_to_long, or pivot_longer in R).{hint}"
        )
    normalized_names = {other.casefold().strip(): other for other in names}
    close_matches = difflib.get_close_matches(name.casefold(), normalized_names, n=1, cutoff=0.75)
    return (
        f"{problem} Did you mean {normalized_names[close_matches[0]]!r}?"
        if close_matches
        else f"{problem} {column_list}{hint}"
    )
