"""Type inference for the cells of a text file or sheet. Ambiguities in one column are resolved from the others."""

import re
import string
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from cfstat.core.errors import DataError, format_list
from cfstat.data.columns import build_label_array, map_codes, parse_number, to_python_scalar
from cfstat.data.trajectories import Array
from cfstat.io.readers.numerals import ParsedNumbers, has_only_characters, parse_numbers
from cfstat.io.readers.options import ReadOptions, normalise_text

QUOTED_NA = "\ue000NA"  # sentinel for a quoted "NA", which the CSV reader does not distinguish from NA
ALWAYS_MISSING = {"NaN", "nan", "#N/A", "<NA>", "NaT", "\\N"}
MISSING_MARKERS = {"NA", "N/A", "n/a", "na", "NULL", "null", ".", *(f".{letter}" for letter in string.ascii_lowercase)}
# R writes 100000 as 1e+05
INTEGER_PATTERN = re.compile(r"(?:0|-?[1-9]\d{0,30})(?:\.0)?|[1-9](?:\.\d+)?e\+0\d", re.ASCII)
PLAIN_CHARACTERS = f"-+.,_{string.ascii_letters}{string.digits}"
# #DIV/0! and #NAME? in any language, #N/A in others, a column too narrow for its number, and LibreOffice's codes.
SPREADSHEET_ERROR = re.compile(r"#[¡¿]?[^\W\d][\w/]+[!?]|#(?:NV|N/[BD]|GETTING_DATA)|#{3,}|Err:\d{3}")
ZERO_PADDED = re.compile(r"0\d")


@dataclass(frozen=True)
class CellTable:
    """The untyped cells of the requested columns of a text file or sheet."""

    columns: dict[str, Array]  # object arrays of strings; a sheet may also contain numbers, dates and None
    sep: str | None = None
    quotes_text: bool = False  # text is quoted as by R, so an unquoted NA is a missing value


@dataclass(frozen=True, eq=False)
class CellColumn:
    """A factorized column: `codes` index its distinct `cells`."""

    name: str
    role: str | None
    codes: Array
    cells: list[Any]  # the non-missing values, followed by `missing_markers`
    missing_markers: list[str]  # cells such as NA, which may be labels or missing-value markers
    has_empty: bool

    @cached_property
    def values(self) -> list[Any]:
        return self.cells[: len(self.cells) - len(self.missing_markers)]

    @cached_property
    def parsed_numbers(self) -> ParsedNumbers:
        return parse_numbers(self.values)

    @cached_property
    def is_numeric(self) -> bool:
        """True if all values are numbers. A measurement needs only a majority, and Panel reports the others."""
        if self.role in ("id", "cluster"):
            return False
        is_number = ~np.isnan(self.parsed_numbers.get_values(self.parsed_numbers.decimal_mark or "."))
        if self.role in ("z", "action"):
            return bool(len(is_number) and is_number.all()) and not self._is_padded
        if self.role is None and self._is_padded:
            return False
        return bool(is_number.all() or (self.role is not None and is_number.mean() > 0.5))

    @property
    def _is_padded(self) -> bool:
        """True if a value is a zero-padded code such as 007, or an integer too long for a float."""
        texts = (cell for cell in self.values if isinstance(cell, str))
        return any(ZERO_PADDED.match(text) or (len(text) > 15 and text.isdecimal()) for text in texts)


def infer_column_types(cells: CellTable, read_options: ReadOptions) -> pd.DataFrame:
    """Convert each column of `cells` to numbers or labels."""
    columns = _factorize_columns(cells, read_options)
    if not columns or not len(columns[0].codes):
        raise DataError("The file has a header but no rows.")
    numeric_columns = [
        column
        for column in columns
        if column.is_numeric and not any(isinstance(label, str) for label in read_options.labels.get(column.name, ()))
    ]
    decimal_marks = {column.parsed_numbers.decimal_mark for column in numeric_columns} - {None}
    numeric_markers = {mark for column in numeric_columns for mark in column.missing_markers}
    has_empty = any(column.has_empty for column in columns)
    table = {}
    for column in columns:
        if column in numeric_columns:
            table[column.name] = _convert_numbers(
                column, _infer_decimal_mark(column, read_options, decimal_marks, cells.sep), read_options
            )
        else:
            marks = [
                _resolve_marker(mark, column, read_options, cells, numeric_markers, has_empty)
                for mark in column.missing_markers
            ]
            table[column.name] = _convert_labels(column, marks)
    return pd.DataFrame(table)


def _factorize_columns(cells: CellTable, read_options: ReadOptions) -> list[CellColumn]:
    """Factorize each column of `cells`, and drop the rows that are empty in all columns."""
    factorized = {}
    for name, raw_cells in cells.columns.items():
        codes, unique_cells = pd.factorize(raw_cells)
        # Most distinct cells are plain numbers, which need no normalization.
        if cells.sep is None or not has_only_characters("".join(unique_cells.tolist()), PLAIN_CHARACTERS):
            unique_cells = np.array(
                [normalise_text(cell) if isinstance(cell, str) else cell for cell in unique_cells], dtype=object
            )
            _reject_error_cells(name, unique_cells, read_options)
        # Numeric markers such as 99 are masked after parsing, and never in id or time columns.
        missing_markers = (
            ALWAYS_MISSING
            | {mark for mark in read_options.get_na_values(name) or () if parse_number(mark) is None}
            | {""}
        )
        special_indices = np.flatnonzero(
            pd.Index(unique_cells, dtype=object).isin(missing_markers | MISSING_MARKERS | {QUOTED_NA})
        )
        marks = [index for index in special_indices if unique_cells[index] not in missing_markers]
        order = np.r_[np.delete(np.arange(len(unique_cells)), special_indices), marks].astype(np.intp)
        code_map = np.full(len(unique_cells), -1)
        code_map[order] = np.arange(len(order))
        is_empty = np.zeros(len(unique_cells), dtype=bool)
        is_empty[special_indices] = unique_cells[special_indices] == ""
        factorized[name] = (
            map_codes(codes, code_map),
            unique_cells[order].tolist(),
            unique_cells[marks].tolist(),
            map_codes(codes, is_empty, True),
        )
    is_nonempty_row = ~np.all([is_empty_row for *_, is_empty_row in factorized.values()], axis=0)
    return [
        CellColumn(
            name,
            read_options.roles.get(name),
            codes[is_nonempty_row],
            ordered_cells,
            marks,
            bool(is_empty_row[is_nonempty_row].any()),
        )
        for name, (codes, ordered_cells, marks, is_empty_row) in factorized.items()
    ]


def _reject_error_cells(name: str, unique_cells: Array, read_options: ReadOptions) -> None:
    """Raise DataError if `unique_cells` of column `name` include a spreadsheet error that is not declared."""
    declared_markers = (*(read_options.get_na_values(name) or ()), *read_options.get_real_values(name))
    if errors := [
        cell
        for cell in unique_cells
        if isinstance(cell, str) and SPREADSHEET_ERROR.fullmatch(cell) and cell not in declared_markers
    ]:
        raise DataError(
            f"Column {name!r} contains {format_list(errors)}, which is a spreadsheet error value. "
            f"Correct those cells, or give na={errors!r} if they are missing values."
        )


def _infer_decimal_mark(
    column: CellColumn, read_options: ReadOptions, file_decimal_marks: set[str | None], sep: str | None
) -> str:
    """Return the decimal mark of `column`, or raise DataError if it is ambiguous given `file_decimal_marks`."""
    if mark := read_options.decimal or column.parsed_numbers.decimal_mark:
        return mark
    ambiguous_indices = column.parsed_numbers.ambiguous_indices
    if not len(ambiguous_indices):
        return "."
    if len(file_decimal_marks) == 1:
        return str(next(iter(file_decimal_marks)))
    if not file_decimal_marks and sep != ";" and not any("," in column.values[index] for index in ambiguous_indices):
        return "."
    point = column.parsed_numbers.point[ambiguous_indices[0]]
    comma = column.parsed_numbers.comma[ambiguous_indices[0]]
    raise DataError(
        f"Column {column.name!r} contains {column.values[ambiguous_indices[0]]!r}, which may be {point:g} or "
        f"{comma:g}. Give decimal='.' or decimal=','."
    )


def _convert_numbers(column: CellColumn, decimal: str, read_options: ReadOptions) -> Array:
    """Return `column` as numbers under the mark `decimal`. Invalid cells stay text, for Panel to report."""
    values = column.parsed_numbers.get_values(decimal)
    if np.isnan(values).any():
        invalid_cells = [cell for cell, value in zip(column.values, values) if np.isnan(value)]
        if read_options.decimal and not np.isnan(column.parsed_numbers.get_values(",."[decimal == ","])).any():
            raise DataError(
                f"Column {column.name!r} contains {invalid_cells[0]!r}, which decimal={decimal!r} does not match."
            )
        mixed_values = [cell if np.isnan(value) else value for cell, value in zip(column.values, values.tolist())]
        return np.array([*mixed_values, *[None] * (len(column.missing_markers) + 1)], dtype=object)[column.codes]
    values = map_codes(column.codes, np.append(values, [np.nan] * len(column.missing_markers)), np.nan)
    return values.astype(np.int64) if (np.abs(values) < 2**53).all() and (values % 1 == 0).all() else values


def _resolve_marker(
    mark: str,
    column: CellColumn,
    read_options: ReadOptions,
    cells: CellTable,
    numeric_markers: set[str],
    has_empty: bool,
) -> str | None:
    """Return the label that `mark` (such as NA) denotes in a categorical `column`, or None if it is missing."""
    if mark == QUOTED_NA:
        return "NA"
    if column.role == "t" or _is_boolean_column(column.values):
        return None
    if read_options.get_na_values(column.name) is not None:
        return mark
    if cells.quotes_text and mark == "NA":
        return None
    if column.name in read_options.labels:
        is_fitted_label = mark in read_options.labels[column.name]
        if not (is_fitted_label and mark in numeric_markers and column.role != "z"):
            return mark if is_fitted_label else None
    elif mark in numeric_markers:
        if column.role not in ("id", "z", "cluster") and not column.has_empty:
            return None
    elif has_empty or cells.quotes_text or column.role in ("id", "z", "cluster"):
        return mark
    raise DataError(
        f"Column {column.name!r} contains {mark!r}, which may be a label or a missing value. "
        f"Give na={mark!r} if it is a missing value, or na='' if it is a label."
    )


def _is_boolean_column(values: list[Any]) -> bool:
    return bool(values) and all(str(cell).lower() in ("true", "false") for cell in values)


def _convert_labels(column: CellColumn, marks: list[str | None]) -> Any:
    """Return `column` as labels, ids or booleans. `marks` are the resolved values of its markers."""
    values = column.values
    is_complete = not marks and (column.codes >= 0).all()
    if _is_boolean_column(values) and not any(marks):
        values = [str(cell).lower() == "true" for cell in values]
    elif column.role in ("id", "cluster"):
        # A sheet may store one id both as a number and as text.
        values = [str(to_python_scalar(cell)) for cell in values]
        if not any(marks) and all(INTEGER_PATTERN.fullmatch(text) for text in values):
            values = [int(float(text)) if "e" in text else int(text.removesuffix(".0")) for text in values]
    else:
        values = [
            cell if isinstance(cell, str) else str(to_python_scalar(cell)).removesuffix(" 00:00:00") for cell in values
        ]
    return (build_label_array(values) if is_complete else np.array([*values, *marks, None], dtype=object))[column.codes]
