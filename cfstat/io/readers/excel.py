"""Reader for Excel workbooks."""

import io
import re
import warnings
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
lazy from openpyxl.reader.excel import ExcelReader
lazy from openpyxl.utils.cell import coordinate_to_tuple, get_column_letter, range_boundaries

from cfstat.core.errors import DataError, format_list
from cfstat.io.readers.cells import CellTable
from cfstat.io.readers.options import HEADER_SEARCH_ROWS, ReadOptions, is_nonempty

FORMULA_OR_MERGE = re.compile(rb"[<:](?:f|mergeCell)[\s/>]")
NOT_CALCULATED = re.compile(rb"fullCalcOnLoad=.(?:1|true)")
FormulaCells = dict[int, dict[int, str | None]]  # column index to row index to cached value


def read_excel(path: Path, read_options: ReadOptions) -> CellTable:
    """Read the requested columns of one sheet of the workbook `path`."""
    # pandas.read_excel is not used, because it converts errors such as #DIV/0! to missing values.
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # they concern styles and extensions, not data
        reader = ExcelReader(file, read_only=True, data_only=True)
        reader.read()
        title = read_options.select_table(
            {sheet.title: _score_sheet(sheet, read_options) for sheet in reader.wb.worksheets},
            "sheets that could be the table",
        )
        rows = list(reader.wb[title].values)
        sheet_paths = {sheet.name: link.target for sheet, link in reader.parser.find_sheets()}
        formulas, merged_ranges = _parse_formulas_and_merges(reader.archive.read(sheet_paths[title]))
        is_stale = bool(NOT_CALCULATED.search(reader.archive.read(reader.parser.workbook_part_name)))
    header_index = read_options.find_header_row(rows[:HEADER_SEARCH_ROWS])
    if header_index >= len(rows):
        raise DataError(f"The sheet of {path.name} is empty{' after skip=' if header_index else ''}.")
    columns = {}
    for name, column_index in read_options.locate_columns(rows[header_index]).items():
        _require_cached_values(
            name,
            column_index,
            {row: value for row, value in formulas.get(column_index, {}).items() if row > header_index},
            is_stale,
        )
        cells = np.array([row[column_index] if column_index < len(row) else None for row in rows], dtype=object)
        # A vertically merged cell applies to all of its rows, but is stored only in the first.
        for left, top, _, bottom in merged_ranges:
            if left == column_index + 1 and header_index + 1 < top <= len(cells):
                cells[top:bottom] = cells[top - 1]
        columns[name] = cells[header_index + 1 :]
    return CellTable(columns)


def _score_sheet(sheet: Any, read_options: ReadOptions) -> int:
    """Return the number of requested columns that one row of `sheet` names, plus 1 if the sheet is tabular."""
    sheet.reset_dimensions()  # some writers store incorrect dimensions
    head = list(islice(sheet.values, HEADER_SEARCH_ROWS))
    is_table = sum(sum(map(is_nonempty, row)) > 1 for row in head) > 1
    return max(map(read_options.count_matches, head), default=0) + is_table


def _parse_formulas_and_merges(xml: bytes) -> tuple[FormulaCells, list[tuple[int, int, int, int]]]:
    """Return the cached formula results and the merged ranges in the sheet `xml`.

    openpyxl's read-only mode omits merges, and returns None for empty cells, empty strings and missing results alike.
    """
    formulas: FormulaCells = {}
    merged_ranges: list[tuple[int, int, int, int]] = []
    if not FORMULA_OR_MERGE.search(xml):
        return formulas, merged_ranges
    row = 0
    for _, element in ElementTree.iterparse(io.BytesIO(xml)):
        if element.tag.endswith("}mergeCell"):
            merged_ranges.append(range_boundaries(element.attrib["ref"]))
        elif element.tag.endswith("}row"):
            row = int(element.get("r", row + 1))
            column = 0
            for cell in element:
                column = coordinate_to_tuple(cell.attrib["r"])[1] if "r" in cell.attrib else column + 1
                if cell.find("{*}f") is not None:
                    value = cell.findtext("{*}v")
                    formulas.setdefault(column - 1, {})[row - 1] = value if cell.get("t") == "str" else value or None
            element.clear()
    return formulas, merged_ranges


def _require_cached_values(name: str, column_index: int, cached_values: dict[int, str | None], is_stale: bool) -> None:
    """Raise DataError if a formula in column `name` has no calculated result in `cached_values`."""
    # XlsxWriter, which pandas uses, stores 0 for every formula and sets fullCalcOnLoad.
    are_placeholders = is_stale and set(cached_values.values()) == {"0"}
    if rows := [row for row, value in cached_values.items() if value is None or are_placeholders]:
        cells = format_list([f"{get_column_letter(column_index + 1)}{row + 1}" for row in rows], 3)
        raise DataError(
            f"Column {name!r} contains formulas that were never calculated, in cells {cells}. "
            "Open the workbook in a spreadsheet, recalculate and save it, or write values instead of formulas."
        )
