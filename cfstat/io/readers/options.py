"""Reader options, and the lookup of header rows, columns and sheets."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cfstat.core.errors import DataError, format_list
from cfstat.data.columns import parse_number
from cfstat.data.input_table import format_missing_column_error
from cfstat.data.schema import Label

HEADER_SEARCH_ROWS = 200  # number of leading rows that are searched for the header
ValueMarkers = Mapping[str | None, tuple[str, ...]]  # column name (None for all columns) to values as text


@dataclass(frozen=True)
class ReadOptions:
    """The columns to read and the reader options. Empty `roles` selects every column."""

    roles: Mapping[str, str] = field(default_factory=dict)  # column name to role
    optional: frozenset[str] = frozenset()
    labels: Mapping[str, Sequence[Label]] = field(default_factory=dict)  # column name to its labels in a fit
    encoding: str | None = None
    sep: str | None = None
    decimal: str | None = None
    sheet: str | int | None = None
    skip: int | None = None
    na: ValueMarkers = field(default_factory=dict)
    real: ValueMarkers = field(default_factory=dict)
    date_format: str | None = None

    @property
    def has_fitted_labels(self) -> bool:
        """True if the file is read for a fitted schema."""
        return bool(self.labels)

    def get_na_values(self, name: str) -> tuple[str, ...] | None:
        """Return the missing-value markers of column `name`, or None if `na` has no entry that applies to it."""
        return self.na.get(name, self.na.get(None))

    def get_real_values(self, name: str) -> tuple[str, ...]:
        """Return the values of column `name` that `real` declares valid."""
        return self.real.get(name, self.real.get(None, ()))

    def count_matches(self, names: Iterable[Any]) -> int:
        """Count the requested columns that occur in `names`."""
        return len(set(map(casefold_name, self.roles)) & set(map(casefold_name, names)))

    def find_header_row(self, head: Sequence[Sequence[Any]]) -> int:
        """Return the index of the header in `head`, the leading rows of a file.

        This is `skip` if given, else the row that names the most requested columns, else the first row with no empty
        cell, which excludes titles and notes.
        """
        if self.skip is not None:
            return self.skip
        match_counts = [self.count_matches(row) for row in head]
        if max(match_counts, default=0) > 1:
            return match_counts.index(max(match_counts))
        cell_counts = [sum(map(is_nonempty, row)) for row in head]
        max_cell_count = max(cell_counts, default=0)
        # R and pandas write an empty name for the column of row names.
        is_complete = [
            count and count + (not is_nonempty(row[0])) >= max_cell_count for count, row in zip(cell_counts, head)
        ]
        first_complete = next((index for index, complete in enumerate(is_complete) if complete), 0)
        # Rows that contain numbers are data if they follow a row of text that names at least half of the columns.
        for index in range(first_complete, -1, -1) if head else ():
            if 2 * cell_counts[index] < max_cell_count:
                break
            if not _has_number(head[index]):
                return index
        return first_complete

    def locate_columns(self, header: Sequence[Any]) -> dict[str, int]:
        """Return the index in `header` of each requested column. Matching ignores letter case and whitespace."""
        names = [normalise_text(str(name)) if is_nonempty(name) else "" for name in header]
        keys = [casefold_name(name) for name in names]
        indices = {}
        for name in self.roles or filter(None, names):
            matches = [index for index, candidate in enumerate(names) if candidate == name]
            matches = matches or [
                index for index, key in enumerate(keys) if key == casefold_name(name) and names[index] not in self.roles
            ]
            if len(matches) > 1:
                raise DataError(
                    f"The file has several columns named {name!r}: {format_list(names[index] for index in matches)}."
                )
            if matches:
                indices[name] = matches[0]
            elif name not in self.optional:
                raise DataError(format_missing_column_error(name, self.roles[name], list(filter(None, names))))
        return dict(sorted(indices.items(), key=lambda item: item[1]))

    def select_table(self, scores: Mapping[str, int], description: str) -> str:
        """Return the key of `scores` that `sheet` selects, or else the unique key with the highest score.

        `description` names the candidates in the error for a tie.
        """
        names = list(scores)
        if self.sheet is not None:
            if str(self.sheet) in names:
                return str(self.sheet)
            if str(self.sheet).isdecimal() and 1 <= int(self.sheet) <= len(names):
                return names[int(self.sheet) - 1]
            raise DataError(
                f"sheet={self.sheet!r} is not in the file. Give one of {format_list(names, 20)}, or 1 for the first."
            )
        best_names = [name for name in names if scores[name] == max(scores.values())]
        if not best_names:
            raise DataError("The file contains no table.")
        if len(best_names) > 1:
            raise DataError(f"The file has several {description}: {format_list(best_names, 20)}. Name one with sheet=.")
        return best_names[0]


def _has_number(row: Sequence[Any]) -> bool:
    return any(is_nonempty(cell) and parse_number(str(cell).strip().replace(",", ".")) is not None for cell in row)


def matches_marker(value: Label, marks: Sequence[str]) -> bool:
    """Return True if `value` equals one of `marks`. Numbers are compared by value, so "-99" matches -99.0."""
    if isinstance(value, str):
        return value.strip() in marks
    return not isinstance(value, bool) and any(parse_number(mark) == value for mark in marks)


def is_nonempty(cell: Any) -> bool:
    """Return True if `cell` is neither None nor whitespace."""
    return cell is not None and bool(str(cell).strip())


def normalise_text(text: str) -> str:
    """Return `text` in NFC form, without zero-width characters, outer whitespace or a formula-escaping apostrophe."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\xa0", " ").replace("\u200b", "").replace("\ufeff", "")
    text = text.strip()
    return text[1:] if text[:2] in ("'=", "'+", "'-", "'@") else text


def casefold_name(name: Any) -> str:
    """Return the case-folded, whitespace-normalized form of the column name `name`."""
    return " ".join(normalise_text(str(name)).casefold().split())
