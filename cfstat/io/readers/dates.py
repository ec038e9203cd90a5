"""Parsing of a time column that contains dates as text."""

import re
from datetime import datetime

import numpy as np
import pandas as pd

from cfstat.core.errors import DataError, format_list
from cfstat.data.columns import NUMBER, factorize_column, is_categorical
from cfstat.data.time_index import ISO_DATE

DATE_FORMATS = [
    *(f"%{a}{sep}%{b}{sep}%{year}" for a, b in ("dm", "md") for sep in "/-" for year in "Yy"),
    *(f"%d{sep}%{month}{sep}%{year}" for sep in (" ", "-", "") for month in "bB" for year in "Yy"),
    *("%d.%m.%Y", "%d.%m.%y", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d", "%y/%m/%d", "%y-%m-%d"),
    *("%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y", "%b %Y", "%B %Y", "%b-%Y", "%m/%Y", "%Y/%m", "%Ym%m"),
]
TIME_FORMATS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]


def parse_dates(column: pd.Series, date_format: str | None) -> pd.Series:
    """Return `column` with dates in ISO form, parsed by `date_format` or by the one format that matches all cells."""
    if column.dtype.kind in "Mm" or (date_format is None and column.dtype.kind in "iufb"):
        return column
    codes, unique_values = factorize_column(column)
    texts = [str(label) for label in unique_values]
    # A spreadsheet may already have converted some cells to dates.
    non_iso_texts = [text for text in texts if not ISO_DATE.fullmatch(text)]
    if date_format is not None:
        if invalid_texts := [text for text in non_iso_texts if _parse_date(text, date_format) is None]:
            raise DataError(
                f"Column {column.name!r} contains {format_list(invalid_texts)}, invalid for "
                f"date_format={date_format!r}."
            )
        matching_formats = [date_format]
    elif not non_iso_texts or any(NUMBER.fullmatch(text) for text in non_iso_texts):
        return column
    else:
        matching_formats = [
            day + hour
            for day in DATE_FORMATS
            for hour in TIME_FORMATS
            if all(_parse_date(text, day + hour) for text in non_iso_texts)
        ]
        if not matching_formats and is_categorical(column) and column.dtype.ordered:
            return column  # visit names
    formats_by_result = {
        tuple(_parse_date(text, pattern) or text for text in texts): pattern for pattern in matching_formats
    }
    if len(formats_by_result) != 1:
        suggestion = (
            " or ".join(f"date_format={pattern!r}" for pattern in formats_by_result.values())
            or "date_format=, such as '%d/%m/%Y'"
        )
        problem = (
            "which can be read in more than one way"
            if formats_by_result
            else "which are not numbers, or dates in one format"
        )
        raise DataError(
            f"Column {column.name!r} contains times such as {format_list(non_iso_texts, 3)}, {problem}. Give "
            f"{suggestion}."
        )
    dates = [str(date).removesuffix(" 00:00:00") for date in next(iter(formats_by_result))]
    return pd.Series(np.array([*dates, None], dtype=object)[codes], name=column.name)


def _parse_date(text: str, pattern: str) -> datetime | None:
    """Parse `text` with the strptime `pattern`, or return None if it does not match."""
    try:
        return datetime.strptime(text, pattern)
    except ValueError, re.error:
        return None
