"""Parsing of numbers in regional formats: 1,234.5, 1.234,5, 1 234,5 and (12.5)."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np

from cfstat.data.trajectories import Array

NUMBER_CHARACTERS = "-+0123456789.,eE\n"
NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(?:(?:[1-9]\d{{0,2}}(?:[{group} '’]\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:e[+-]?\d+)?|[+-]?inf(?:inity)?",
        re.IGNORECASE,
    )
    for mark, group in (".,", ",.")
}
SEPARATOR_TRANSLATIONS = {".": str.maketrans("", "", ", '’"), ",": str.maketrans(",", ".", ". '’")}


@dataclass(frozen=True)
class ParsedNumbers:
    """Cells parsed with a decimal point and with a decimal comma. A cell that does not parse is NaN."""

    point: Array
    comma: Array

    @property
    def decimal_mark(self) -> str | None:
        """The decimal mark with which more cells parse, or None for a tie."""
        count_difference = int(np.isnan(self.comma).sum() - np.isnan(self.point).sum())
        return None if count_difference == 0 else "." if count_difference > 0 else ","

    @property
    def ambiguous_indices(self) -> Array:
        """The indices of the cells, such as 1.234, whose value depends on the decimal mark."""
        return np.flatnonzero((self.point < self.comma) | (self.point > self.comma))

    def get_values(self, mark: str) -> Array:
        return self.point if mark == "." else self.comma


def has_only_characters(text: str, characters: str) -> bool:
    """Return True if `text` contains only the ASCII `characters`. Deletion is faster than a regular expression."""
    return text.isascii() and not text.encode().translate(None, characters.encode())


def parse_numbers(cells: list[Any]) -> ParsedNumbers:
    """Parse `cells` with each decimal mark."""
    if ungrouped := _parse_ungrouped_numbers(cells):
        return ungrouped
    return ParsedNumbers(*(np.array([_parse_number(cell, mark) for cell in cells], dtype=float) for mark in ".,"))


def _parse_ungrouped_numbers(cells: list[Any]) -> ParsedNumbers | None:
    """Parse `cells` in one vectorized call, or return None unless all are numbers without thousands separators."""
    try:
        joined = "\n".join(cells)
        if not has_only_characters(joined, NUMBER_CHARACTERS) or ("." in joined and "," in joined):
            return None
        values = np.array(joined.replace(",", ".").split("\n") if "," in joined else cells, dtype=object).astype(float)
    except TypeError, ValueError:
        return None
    if len(values) != len(cells):
        return None
    if "." not in joined and "," not in joined:
        return ParsedNumbers(values, values)
    other_mark = "." if "," in joined else ","
    if all(NUMBER_PATTERNS[other_mark].fullmatch(cell) for cell in cells):
        return None
    all_nan = np.full(len(values), np.nan)
    return ParsedNumbers(values, all_nan) if other_mark == "," else ParsedNumbers(all_nan, values)


def _parse_number(cell: Any, mark: str) -> float:
    """Parse `cell` with the decimal mark `mark`, or return NaN."""
    if not isinstance(cell, str):
        return float(cell) if isinstance(cell, int | float) and not isinstance(cell, bool) else np.nan
    if not cell.isascii():
        # Normalize full-width digits and thin spaces, but not superscripts or fractions, whose value would change.
        cell = "".join(
            char if unicodedata.category(char) == "No" else unicodedata.normalize("NFKC", char) for char in cell
        )
        cell = cell.replace("−", "-").replace("–", "-")
    if cell.startswith("(") and cell.endswith(")"):
        cell = "-" + cell[1:-1]
    elif cell.endswith("-"):
        cell = "-" + cell[:-1]
    return float(cell.translate(SEPARATOR_TRANSLATIONS[mark])) if NUMBER_PATTERNS[mark].fullmatch(cell) else np.nan
