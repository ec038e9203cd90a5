"""Reader for CSV, TSV and other delimited text files."""

import csv
import gzip
import io
import re
from collections import Counter
from itertools import islice
from operator import methodcaller
from pathlib import Path
from typing import Any

import pandas as pd

from cfstat.core.errors import DataError
from cfstat.io.readers.cells import QUOTED_NA, CellTable
from cfstat.io.readers.options import HEADER_SEARCH_ROWS, ReadOptions, is_nonempty

SEPARATORS = ",;\t|"


def read_delimited(path: Path, read_options: ReadOptions) -> CellTable:
    """Read the requested columns of the text file `path` as strings."""
    data = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    encoding = read_options.encoding or "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        raise DataError(
            f"{path.name} is not {encoding} text ({error}). Give its encoding, such as encoding='cp1252' "
            "(Excel on Windows) or encoding='utf-16' (Excel's Unicode text)."
        ) from None
    if "\0" in text:
        line_number = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(
            f"Line {line_number:,} of {path.name} contains a NUL byte, so the file is corrupt or is not {encoding} "
            "text. Export it again, or give its encoding, such as encoding='utf-16-le'."
        )
    text = text.removeprefix("\ufeff")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not text or text.isspace():
        raise DataError(f"{path.name} is empty.")

    head_text = "\n".join(
        text.split("\n", HEADER_SEARCH_ROWS + (read_options.skip or 0))[: HEADER_SEARCH_ROWS + (read_options.skip or 0)]
    )
    # Values may contain spaces, so a space is a candidate only with names to match, or between quoted names.
    separators = SEPARATORS + " " * bool(read_options.roles or re.match(r'"[^"]*" "', head_text))
    sep = read_options.sep or max(separators, key=lambda sep: _score_separator(head_text, sep, read_options))
    reader = _create_csv_reader(head_text, sep)
    head = [(row, reader.line_num) for row in reader]
    header_index = read_options.find_header_row([row for row, _ in head])
    if header_index >= len(head):
        raise DataError(f"skip={header_index} is past the end of {path.name}.")
    header, line_number = head[header_index]
    indices = read_options.locate_columns(header)
    *header_lines, body = (text + "\n").split("\n", line_number)
    del text, data

    # Quoting distinguishes the label "NA" from a missing value, unless numbers are also quoted.
    sep_pattern = re.escape(sep)
    has_unquoted_numbers = (
        re.search(rf"(?:^|{sep_pattern})-?[\d.]+(?:{sep_pattern}|$)", body[:100_000], re.MULTILINE) is not None
    )
    if has_unquoted_numbers and '"' in body and '"NA"' in body:
        body = re.sub(rf'(?<![^{sep_pattern}\n])"NA"(?![^{sep_pattern}\n])', QUOTED_NA, body)
    is_header_quoted = header_lines[-1].startswith('"') and header_lines[-1].endswith('"')
    quotes_text = has_unquoted_numbers and is_header_quoted
    is_from_r = quotes_text or (
        is_header_quoted and re.match(rf'"1"{sep_pattern}.*\n"2"{sep_pattern}', body) is not None
    )

    width, offset = _measure_width(body, sep, header, line_number, is_from_r)
    if not body or body.isspace():
        raise DataError(f"{path.name} has a header but no rows.")
    table = pd.read_csv(
        io.BytesIO((sep.join(["x"] * width) + "\n" + body).encode()),
        sep=sep,
        usecols=[index + offset for index in indices.values()],
        index_col=False,
        dtype=object,
        na_filter=False,
        skipinitialspace=True,
    )
    return CellTable({name: table.iloc[:, index].to_numpy() for index, name in enumerate(indices)}, sep, quotes_text)


def _create_csv_reader(text: str, sep: str, strict: bool = False) -> Any:
    lines = io.TextIOWrapper(io.BytesIO(text.encode()), encoding="utf-8")  # StringIO uses 4 bytes per character
    return csv.reader(lines, delimiter=sep, skipinitialspace=True, strict=strict)


def _score_separator(head_text: str, sep: str, read_options: ReadOptions) -> tuple[int, float, int]:
    """Score `sep` on `head_text`: (requested names matched, fraction of rows of regular width, header width)."""
    try:
        rows = list(_create_csv_reader(head_text, sep))
    except csv.Error:
        return -1, 0, 0
    rows = [row for row in rows[read_options.find_header_row(rows) :] if row]
    if not rows or len(rows[0]) < 2:
        return 0, 0, 0
    header, *records = rows
    widths = Counter(map(len, records))
    regular_count = 1 + max(widths[len(header)], widths[len(header) + 1])  # R's row names add one field
    return read_options.count_matches(header), regular_count / len(rows), len(header)


def _measure_width(body: str, sep: str, header: list[str], line_number: int, is_from_r: bool) -> tuple[int, int]:
    """Return (field count of the widest row of `body`, number of fields before the first named column).

    Raises DataError for irregular rows, which pandas would pad or truncate with values in the wrong columns.
    `line_number` is that of `header`, and `is_from_r` permits one leading field of row names.
    """
    if (
        sep != " "
        and '"' not in body
        and set(map(methodcaller("count", sep), filter(None, body.split("\n")))) == {len(header) - 1}
    ):
        return len(header), 0
    # Parse strictly: an unclosed quote would merge rows. Spaces after a closing quote are valid.
    reader = _create_csv_reader(
        body if sep == " " else re.sub(rf'" +(?=[{re.escape(sep)}\n])', '"', body), sep, strict=True
    )
    try:
        widths = Counter(map(len, reader))
    except csv.Error as error:
        raise DataError(
            f"A quote on or before line {line_number + reader.line_num:,} is not closed at the end of its value "
            f"({error}). Remove it, or quote the entire value and double the quotes inside it."
        ) from None
    del widths[0]
    if set(widths) <= {len(header)}:
        return len(header), 0
    first_rows = [row for row in islice(_create_csv_reader(body, sep), HEADER_SEARCH_ROWS) if row]
    if is_from_r and set(widths) == {len(header) + 1} and any(is_nonempty(row[-1]) for row in first_rows):
        return len(header) + 1, 1  # R's write.table writes no header field for the row names
    named_width = max(index for index, name in enumerate(header) if is_nonempty(name)) + 1
    expected_width = None
    reader = _create_csv_reader(body, sep)
    for row in reader:
        if not any(map(is_nonempty, row)):
            continue
        expected_width = expected_width or len(row)
        if len(row) != expected_width or len(row) < named_width or any(map(is_nonempty, row[len(header) :])):
            raise DataError(
                f"Line {line_number + reader.line_num:,} has {len(row)} fields, "
                f"but the header has {len(header)}: {sep.join(row)[:80]!r}. Remove notes from the table, put quotes "
                f"around values that contain {sep!r}, and check that the file is complete. If the first field is a "
                "row name from R, write the file with row.names = FALSE."
            )
    return max(len(header), *widths), 0
