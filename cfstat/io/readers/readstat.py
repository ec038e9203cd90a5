"""Conversion of pyreadstat's output for Stata, SPSS and SAS files to `TypedColumn` columns."""

import codecs
from collections.abc import Callable
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import pandas as pd
lazy import pyreadstat

from cfstat.core.errors import DataError
from cfstat.io.readers.options import ReadOptions
from cfstat.io.readers.typed_column import TypedColumn

type DateConverter = Callable[[pd.Series, str], pd.Series | None]

# Codes for the special missing values ._ and .a to .z. They exceed every Stata integer and are exact in float32.
_TAG_CODES = {tag: 2**31 + 256 * index for index, tag in enumerate("_" + ascii_lowercase)}
_ICONV_PREFIXES = {"iso8859": "iso-8859", "euc_": "euc-", "mac-roman": "macintosh", "utf-8-sig": "utf-8"}


def read_columns(
    reader: Any, path: Path, read_options: ReadOptions, convert_dates: DateConverter, **options: Any
) -> dict[str, TypedColumn]:
    """Read the requested columns of `path` with the pyreadstat function `reader`, which also receives `options`.

    `convert_dates(values, display_format)` returns dates, or None if the display format is not a date format.
    """
    options |= {
        "encoding": read_options.encoding and _get_iconv_name(read_options.encoding),
        "disable_datetime_conversion": True,
    }
    try:
        file_names = reader(str(path), metadataonly=True, **options)[1].column_names
        names = {name: file_names[index] for name, index in read_options.locate_columns(file_names).items()}
        table, metadata = reader(str(path), usecols=list(names.values()), **options)
    except (pyreadstat.ReadstatError, UnicodeError) as error:
        raise DataError(
            f"{path.name} cannot be read ({error}). Export it again or, if its text is not in the encoding that it "
            "declares, give the encoding, such as encoding='cp1252'."
        ) from error
    return {name: _convert_column(table[file_name], metadata, convert_dates) for name, file_name in names.items()}


def _get_iconv_name(encoding: str) -> str:
    """Return the name by which iconv, and therefore pyreadstat, knows the Python codec `encoding`."""
    name = codecs.lookup(encoding).name
    for python_prefix, iconv_prefix in _ICONV_PREFIXES.items():
        name = name.replace(python_prefix, iconv_prefix)
    return name.upper()


def _convert_column(column: pd.Series, metadata: Any, convert_dates: DateConverter) -> TypedColumn:
    """Combine `column` with its labels, missing values, storage type and display format from `metadata`."""
    name = column.name
    labels = metadata.variable_value_labels.get(name, {})
    missing = [(bounds["lo"], bounds["hi"]) for bounds in metadata.missing_ranges.get(name, ())]
    is_nominal = metadata.variable_measure.get(name) == "nominal"
    storage_type = metadata.readstat_variable_types[name]
    if storage_type == "string":
        return TypedColumn(column, labels, missing, is_nominal)

    # pyreadstat represents a special missing value by its letter, both in the column and in its labels.
    tag_codes = {tag: _TAG_CODES[tag.lower()] for tag in metadata.missing_user_values.get(name, ())}
    if column.dtype == object:
        column = column.replace(tag_codes).astype(float)
    labels = {_TAG_CODES[code.lower()] if isinstance(code, str) else code: text for code, text in labels.items()}
    display_format = metadata.original_variable_types.get(name) or ""
    if (dates := convert_dates(column.mask(column.isin(tag_codes.values())), display_format)) is not None:
        ranges = (convert_dates(pd.Series(bounds, dtype=float), display_format) for bounds in missing)
        return TypedColumn(dates, missing_ranges=[tuple(bounds) for bounds in ranges if bounds is not None])
    tags = {code: f".{tag}" for tag, code in tag_codes.items()}
    return TypedColumn(
        column.astype("float32") if storage_type == "float" else column, labels, missing, is_nominal, tags
    )
