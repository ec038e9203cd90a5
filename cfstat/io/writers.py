"""Atomic file output, and table writers that escape spreadsheet formulas."""

import datetime
import gzip
import importlib.util
import io
import math
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy import openpyxl
lazy from openpyxl.cell import WriteOnlyCell

from cfstat.core.errors import DataError
from cfstat.core.signals import defer_termination, unwind_on_signal
from cfstat.io.file_types import HEADER_BYTES, TABLE_FILE, detect_file_type

StrPath = str | os.PathLike[str]
TABLE_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".xlsx", ".parquet")
WRITERS = {".xlsx": "openpyxl", ".parquet": "pyarrow"}
SPREADSHEET_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
NEGATIVE_NUMBER = re.compile(r"-(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
INVALID_XML_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
MAX_EXCEL_ROWS, MAX_EXCEL_COLUMNS, MAX_EXCEL_CHARACTERS = 1_048_576, 16_384, 32_767


def check_writable(path: StrPath, kind: str | None = None) -> None:
    """Raise DataError if `path` is unwritable or contains a file of another `kind`. Call it before computing."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
        raise DataError(f"{path!r} is not the path of a file.")
    target = _resolve_target(path)
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            target.stat()  # exists() would suppress other errors, such as a name that is too long
        if target.is_dir() or os.fspath(path).endswith(os.sep):
            raise _create_write_error(path, "it is a directory. Give the name of a file")
        if not target.parent.is_dir():
            raise _create_write_error(path, f"there is no directory {str(target.parent)!r}")
        if target.exists() and not os.access(target, os.W_OK):
            raise _create_write_error(path, "the file is read-only")
        if not _is_stream(target):
            if kind is not None and target.exists():
                _require_kind(path, kind)
            with _reserve_temporary_path(target) as probe_path:
                probe_path.touch(exist_ok=False)
    except OSError as error:
        raise _create_write_error(path, error.strerror) from error


def write_atomically(path: StrPath, data: bytes) -> None:
    """Write `data` to `path` atomically. A replaced file keeps its permissions, and a symbolic link is followed."""
    check_writable(path, detect_file_type(data[:HEADER_BYTES], os.fspath(path)))
    target = _resolve_target(path)
    try:
        if _is_stream(target):
            target.write_bytes(data)
            return
        with _reserve_temporary_path(target) as temporary_path:
            with temporary_path.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, temporary_path)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(target)
    except OSError as error:
        raise _create_write_error(path, error.strerror) from error


@contextmanager
def _reserve_temporary_path(target: Path) -> Iterator[Path]:
    """Yield an unused path in the directory of `target`, and delete it on exit, including on SIGTERM."""
    path = target.parent / f".cfstat-{secrets.token_hex(8)}.partial"
    with unwind_on_signal():
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)


def _require_kind(path: StrPath, kind: str) -> None:
    """Raise DataError if the file `path` is not empty and is not of `kind`."""
    target = _resolve_target(path)
    with target.open("rb") as file:
        head = file.read(HEADER_BYTES)
    existing_kind = detect_file_type(head, target.name) or "data of another kind"
    if head and existing_kind != kind:
        raise _create_write_error(
            path, f"it contains {existing_kind}, which {kind} would replace. Choose another name, or delete it first"
        )


def is_same_file(*paths: StrPath) -> bool:
    """Return True if the two `paths` refer to one file, including through symbolic or hard links."""
    first, second = (os.path.realpath(os.path.expanduser(path)) for path in paths)
    return first == second or (os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second))


def _resolve_target(path: StrPath) -> Path:
    expanded_path = Path(os.path.expanduser(path))
    return expanded_path if _is_stream(expanded_path) else Path(os.path.realpath(expanded_path))


def _is_stream(path: Path) -> bool:
    """Return True if `path` is a pipe or a device, which is written in place."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _create_write_error(path: StrPath, reason: str | None) -> DataError:
    return DataError(f"Cannot write {os.fspath(path)!r}: {reason}.")


def check_table_path(path: StrPath) -> str:
    """Return the table suffix of `path`, or raise DataError if `write_table` cannot write it."""
    check_writable(path, TABLE_FILE)
    suffix = next((suffix for suffix in TABLE_SUFFIXES if os.fspath(path).lower().endswith(suffix)), None)
    if suffix is None:
        raise _create_write_error(path, f"its name must end in one of {', '.join(TABLE_SUFFIXES)}")
    if suffix in WRITERS and importlib.util.find_spec(WRITERS[suffix]) is None:
        raise _create_write_error(path, "this format requires an optional dependency (pip install 'cfstat[files]')")
    return suffix


def write_table(df: pd.DataFrame, path: StrPath) -> None:
    """Write a table, without its index, as CSV, TSV (gzipped too), Excel or Parquet, by the path's suffix.

    In CSV and TSV, text that a spreadsheet would run as a formula is prefixed with an apostrophe, which
    `read_table` removes. In Excel it is stored as text, unchanged.
    """
    suffix = check_table_path(path)
    if suffix == ".xlsx":
        data = _encode_excel(df)
    elif suffix == ".parquet":
        data = _encode_parquet(df)
    else:
        data = _encode_delimited(df, "\t" if suffix.startswith(".tsv") else ",")
    write_atomically(path, gzip.compress(data, compresslevel=6, mtime=0) if suffix.endswith(".gz") else data)


def _escape_formula(cell: Any) -> Any:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    text = str(cell)
    is_number = isinstance(cell, int | float | np.number)
    return (
        f"'{text}"
        if not is_number and SPREADSHEET_FORMULA.match(text) and not NEGATIVE_NUMBER.fullmatch(text)
        else cell
    )


def _encode_delimited(df: pd.DataFrame, sep: str) -> bytes:
    columns = [
        column
        if column.dtype.kind in "iufbM"
        else pd.Series([_escape_formula(cell) for cell in column.tolist()], dtype=object)
        for _, column in df.reset_index(drop=True).items()
    ]
    header = [_escape_formula(str(name)) for name in df.columns]
    # With this line terminator, a cell that contains CR or LF is quoted, so it cannot start a row.
    return (
        pd.DataFrame(dict(enumerate(columns)))
        .to_csv(sep=sep, header=header, index=False, lineterminator="\r\n")
        .encode()
    )


def _encode_parquet(df: pd.DataFrame) -> bytes:
    df = df.rename(columns=str)
    # A Parquet column has one type, and labels may mix numbers with text.
    for name, column in df.items():
        if column.dtype.kind == "O" and pd.api.types.infer_dtype(column.astype(object)) in ("mixed", "mixed-integer"):
            df[name] = column.astype("string")
    return df.to_parquet(index=False)


def _encode_excel(df: pd.DataFrame) -> bytes:
    if len(df) >= MAX_EXCEL_ROWS or df.shape[1] > MAX_EXCEL_COLUMNS:
        raise DataError(f"A table of {len(df):,} rows and {df.shape[1]:,} columns is too large for Excel. Use CSV.")
    rows = [[_convert_excel_value(str(name)) for name in df.columns]]
    rows += [[_convert_excel_value(value) for value in row] for row in df.itertuples(index=False, name=None)]
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("data")

    def create_text_cell(text: str) -> Any:
        cell = WriteOnlyCell(sheet, text)
        cell.data_type = "s"  # by default openpyxl stores "=..." as a formula and "#N/A" as an error
        if SPREADSHEET_FORMULA.match(text):
            cell.quotePrefix = True  # keeps the value as text when the cell is edited
        return cell

    buffer = io.BytesIO()
    with defer_termination():  # openpyxl buffers the rows in a temporary file, which `save` deletes
        for row in rows:
            sheet.append([create_text_cell(value) if isinstance(value, str) else value for value in row])
        workbook.save(buffer)
    return buffer.getvalue()


def _convert_excel_value(value: Any) -> Any:
    """Return `value` if Excel can store it exactly, and otherwise its text."""
    if pd.isna(value) is True:
        return None
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if (isinstance(value, int) and abs(value) < 10**15) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, datetime.date) and getattr(value, "tzinfo", None) is None:
        return value
    text = str(value)
    if len(text) > MAX_EXCEL_CHARACTERS or INVALID_XML_CHARACTER.search(text):
        raise DataError(f"Excel cannot store {text[:40]!r}, which is too long or has a control character. Use CSV.")
    return text
