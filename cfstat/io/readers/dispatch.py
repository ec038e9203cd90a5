"""Entry points that read a file as a DataFrame or a Panel."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from cfstat.core.errors import DataError, format_list, require_choice, require_count
from cfstat.core.progress import show_progress
from cfstat.data.columns import factorize_column, map_codes, parse_number
from cfstat.data.panel import Panel
from cfstat.data.roles import get_fitted_roles, parse_roles
from cfstat.data.schema import Schema
from cfstat.io.readers.cells import CellTable, infer_column_types
from cfstat.io.readers.dates import parse_dates
from cfstat.io.readers.delimited import read_delimited
from cfstat.io.readers.excel import read_excel
from cfstat.io.readers.options import ReadOptions, ValueMarkers, matches_marker
from cfstat.io.readers.parquet import read_parquet
from cfstat.io.readers.r import read_r
from cfstat.io.readers.spss_sas import read_sas, read_spss, read_xport
from cfstat.io.readers.stata import read_stata
from cfstat.io.readers.typed_column import TypedColumn
from cfstat.io.readers.value_labels import apply_value_labels

READERS: dict[str, tuple[str, Callable[[Path, ReadOptions], CellTable | dict[str, TypedColumn]]]] = {
    **dict.fromkeys((".xlsx", ".xlsm"), ("an Excel workbook", read_excel)),
    **dict.fromkeys((".parquet", ".pq"), ("Parquet", read_parquet)),
    **dict.fromkeys((".rds", ".rda", ".rdata"), ("R data", read_r)),
    ".dta": ("Stata data", read_stata),
    **dict.fromkeys((".sav", ".zsav"), ("SPSS data", read_spss)),
    ".sas7bdat": ("SAS data", read_sas),
    ".xpt": ("a SAS transport file", read_xport),
}
UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".por", ".json", ".zip", ".feather", ".pkl", ".bz2", ".xz")
READ_OPTIONS = ("encoding", "sep", "decimal", "sheet", "skip", "na", "date_format", "real")


@show_progress("Reading")
def read_panel(path: str | os.PathLike[str], **roles: Any) -> Panel:
    """Read a CSV, TSV (gzipped too), Excel, Parquet, Stata, SPSS, SAS or R data file as a Panel.

    Parameters
    ----------
    path : str or path
        A file, or the directory of a Parquet dataset.
    **roles
        The arguments of `Panel`, and the options of `read_table`. Names in the file may differ from those given here
        in letter case and spaces. Columns without a role are not read.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = Path(directory, "trial.csv")
    ...     _ = path.write_text("ID;T;Z;Pain;Action;Reward\\n007;0;F;2,5;rest;1\\n007;1;F;3,0;NA;NA\\n")
    ...     read_panel(path, state="pain").table[["id", "pain", "reward"]]
        id  pain  reward
    0  007   2.5     1.0
    1  007   3.0     NaN
    """
    read_options = _create_read_options(**{name: roles[name] for name in READ_OPTIONS if name in roles})
    defaults = {
        name: parameter.default for name, parameter in inspect.signature(Panel).parameters.items() if name != "df"
    }
    if unknown_names := [name for name in roles if name not in defaults and name not in READ_OPTIONS]:
        raise DataError(
            f"read_panel has no argument {format_list(unknown_names)}. It takes "
            f"{', '.join(defaults | dict.fromkeys(READ_OPTIONS))}."
        )
    roles = {name: roles.get(name, default) for name, default in defaults.items()}
    parsed_roles = parse_roles([], **roles)
    required_columns = {name: role for role, name in parsed_roles.list_role_columns()}
    # A string in allowed= is a column name if the file has that column, and otherwise a rule.
    optional_columns = {text: "allowed" for _, text in parsed_roles.rules if text not in required_columns}
    return Panel(
        _read_dataframe(
            path, replace(read_options, roles=required_columns | optional_columns, optional=frozenset(optional_columns))
        ),
        **roles,
    )


@show_progress("Reading")
def read_table(
    path: str | os.PathLike[str],
    *,
    schema: Schema | None = None,
    encoding: str | None = None,
    sep: str | None = None,
    decimal: str | None = None,
    sheet: str | int | None = None,
    skip: int | None = None,
    na: Any = None,
    real: Any = None,
    date_format: str | None = None,
) -> pd.DataFrame:
    """Read a file as a DataFrame. Options that are None are inferred, and an ambiguous file raises DataError.

    Parameters
    ----------
    path : str or path
        A file, or the directory of a Parquet dataset.
    schema : Schema, optional
        Read only the columns of a fit or policy, under its names. The action, reward, terminal, cluster and
        weights may be absent.
    encoding : str, optional
        A Python codec name. The default is the encoding that the file declares, or UTF-8 for a text file.
    sep, decimal : str, optional
        The field separator, and the decimal mark ("." or ",").
    sheet : str or int, optional
        The sheet of a workbook or the data frame of an R data file, by name or 1-based index.
    skip : int, optional
        The number of rows above the header.
    na : str, number, list or dict, optional
        Missing-value markers, for all columns or by column: a value, or its label in the file. If given, NA and
        similar strings in a categorical column are labels unless listed.
    real : str, number, list or dict, optional
        Values that are valid although the file labels or declares them as nonresponse.
    date_format : str, optional
        The format of the dates in the schema's time column, such as "%d/%m/%Y".
    """
    read_options = _create_read_options(encoding, sep, decimal, sheet, skip, na, date_format, real)
    if schema is None:
        if date_format is not None:
            raise DataError("date_format= requires a time column. Use read_panel, or give schema=.")
        return _read_dataframe(path, read_options)
    optional_roles: tuple[str | None, ...] = (
        schema.action,
        schema.reward,
        schema.terminal,
        schema.cluster,
        schema.weights,
    )
    optional_roles = optional_roles["action" in schema.implied :]
    optional = [
        name
        for name in optional_roles
        if name is not None and name not in (variable.name for variable in schema.covariates)
    ]
    labels = {
        schema.action: schema.actions,
        **dict(zip(schema.z, zip(*schema.levels, *(level for level, _ in schema.merged_levels)))),
        **{
            variable.name: variable.labels
            for variable in (*schema.states, *schema.covariates)
            if variable.labels is not None
        },
    }
    roles = {name: role for role, name in get_fitted_roles(schema, optional).list_role_columns()}
    return _read_dataframe(
        path, replace(read_options, roles=roles, optional=frozenset(optional), labels=labels), schema
    )


def _create_read_options(
    encoding: str | None = None,
    sep: str | None = None,
    decimal: str | None = None,
    sheet: str | int | None = None,
    skip: int | None = None,
    na: Any = None,
    date_format: str | None = None,
    real: Any = None,
) -> ReadOptions:
    """Validate the options of `read_table` and return them as ReadOptions."""
    sep = "\t" if sep in ("\\t", "tab") else sep
    if sep is not None and (not isinstance(sep, str) or len(sep) != 1 or not sep.isascii() or sep in '"\r\n'):
        raise DataError(f"sep={sep!r} must be one character, such as ',' or ';', or 'tab'.")
    if encoding is not None:
        try:
            "".encode(encoding)
        except LookupError, TypeError:
            raise DataError(f"encoding={encoding!r} is not known. Try 'utf-8', 'cp1252' or 'utf-16'.") from None
    if decimal is not None:
        require_choice("decimal", decimal, ".,")
    if skip is not None:
        require_count("skip", skip, 0)
    return ReadOptions(
        encoding=encoding,
        sep=sep,
        decimal=decimal,
        sheet=sheet,
        skip=skip,
        na=_normalize_markers(na),
        real=_normalize_markers(real),
        date_format=date_format,
    )


def _normalize_markers(argument: Any) -> ValueMarkers:
    """Convert `argument` (a value, a list, or a dict from column name to either) to markers by column."""
    if argument is None:
        return {}
    markers: dict[str | None, tuple[str, ...]] = {}
    for name, values in argument.items() if isinstance(argument, Mapping) else [(None, argument)]:
        is_collection = isinstance(values, Iterable) and not isinstance(values, str)
        markers[name if name is None else str(name)] = tuple(
            str(marker).strip() for marker in (values if is_collection else [values])
        )
    return markers


def _read_dataframe(
    path: str | os.PathLike[str], read_options: ReadOptions, schema: Schema | None = None
) -> pd.DataFrame:
    """Read the columns of `path` that `read_options` selects, with the reader for its suffix."""
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"Give the path of a file, not {type(path).__name__}. For a DataFrame, use Panel.")
    file = Path(os.path.expanduser(path))
    if file.suffix.lower() in UNSUPPORTED_SUFFIXES:
        raise DataError(
            f"{file.suffix} files cannot be read. Save {file.name} as CSV, .xlsx, Parquet, Stata, SPSS, SAS or R data."
        )
    suffix = ".parquet" if os.path.isdir(file) else file.suffix.lower()
    format_name, reader = READERS.get(suffix, ("a text table", read_delimited))
    if not os.path.exists(file):
        raise DataError(f"There is no file {str(file)!r}.")
    try:
        content = reader(file, read_options)
    except DataError, MemoryError:
        raise
    except ImportError as error:
        raise DataError(
            f"Reading {format_name} requires an optional dependency: pip install 'cfstat[files]'."
        ) from error
    except Exception as error:  # the libraries raise undocumented exception types for a corrupt file
        raise DataError(f"{file.name} cannot be read as {format_name}: {' '.join(str(error).split())}") from error
    if isinstance(content, CellTable):
        table = infer_column_types(content, read_options)
    else:
        typed_options = read_options if schema is None else _add_schema_markers(read_options, schema)
        table = pd.DataFrame(
            {name: apply_value_labels(name, typed_column, typed_options) for name, typed_column in content.items()}
        )
    for option, markers in (("na", read_options.na), ("real", read_options.real)):
        if missing_names := [name for name in markers if name not in (None, *table.columns, *read_options.optional)]:
            raise DataError(
                f"{option}= names {format_list(missing_names)}, but the columns read are "
                f"{format_list(table.columns, 20)}."
            )
    for name in table.columns:
        if read_options.roles.get(name) == "t":
            table[name] = parse_dates(table[name], read_options.date_format)
        elif (na := read_options.get_na_values(name)) and read_options.roles.get(name) not in ("id", "cluster"):
            table[name] = _mask_markers(table[name], na)
    return table


def _add_schema_markers(read_options: ReadOptions, schema: Schema) -> ReadOptions:
    """Return `read_options` extended by the `na` and `real` values that were declared for `schema`."""
    na = _normalize_markers(dict(schema.na))
    real = _normalize_markers(dict(schema.real))
    return replace(
        read_options,
        na={name: (*na.get(name, ()), *(read_options.get_na_values(name) or ())) for name in read_options.roles},
        real={name: (*real.get(name, ()), *read_options.get_real_values(name)) for name in read_options.roles},
    )


def _mask_markers(column: pd.Series, na: tuple[str, ...]) -> pd.Series:
    """Return `column` with the values that match `na` set to missing."""
    if column.dtype.kind in "iuf":
        return column.mask(column.isin([number for marker in na if (number := parse_number(marker)) is not None]))
    codes, unique_values = factorize_column(column)
    return column.mask(map_codes(codes, [matches_marker(label, na) for label in unique_values], False))
