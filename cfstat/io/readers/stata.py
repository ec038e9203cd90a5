"""Reader for Stata files."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
lazy import pyreadstat

from cfstat.io.readers.options import ReadOptions
from cfstat.io.readers.readstat import read_columns
from cfstat.io.readers.typed_column import TypedColumn, convert_to_dates

_EPOCH = "1960-01-01"
# %tw is excluded: its last week of a year has 8 or 9 days, so weeks are evenly spaced only as Stata's own count.
_DATE_FORMAT = re.compile(r"%-?(?:t(?P<unit>[cCdmqhy])|d)")
_MONTHS_PER_UNIT = {"m": 1, "q": 3, "h": 6, "y": 12}
# The months that follow a leap second, as in R's .leap.seconds.
_LEAP_MONTHS = """
    1972-07 1973-01 1974-01 1975-01 1976-01 1977-01 1978-01 1979-01 1980-01 1981-07 1982-07 1983-07 1985-07 1988-01
    1990-01 1991-01 1992-07 1993-07 1994-07 1996-01 1997-07 1999-01 2006-01 2009-01 2012-07 2015-07 2017-01
"""


def read_stata(path: Path, read_options: ReadOptions) -> dict[str, TypedColumn]:
    """Read the requested columns of the .dta file `path`."""
    return read_columns(pyreadstat.read_dta, path, read_options, _convert_dates, user_missing=True)


def _convert_dates(counts: pd.Series, display_format: str) -> pd.Series | None:
    """Convert `counts` to dates, or return None if `display_format` is not a Stata date format."""
    if not (match := _DATE_FORMAT.match(display_format)):
        return None
    unit = match["unit"] or "d"
    values = counts.to_numpy(dtype=float)
    if unit in _MONTHS_PER_UNIT:
        months = np.floor(values - 1960 * (unit == "y")) * _MONTHS_PER_UNIT[unit]  # %ty stores the year itself
        return pd.Series((np.datetime64(_EPOCH, "M") + months.astype("timedelta64[M]")).astype("datetime64[ms]"))
    if unit == "d":
        return convert_to_dates(np.floor(values), _EPOCH, 86400)
    seconds = values / 1000
    if unit == "C":  # %tC counts leap seconds
        leap_times = (np.array(_LEAP_MONTHS.split(), dtype="datetime64[s]") - np.datetime64(_EPOCH)).astype(float)
        seconds -= np.searchsorted(leap_times + np.arange(len(leap_times)), seconds, side="right")
    return convert_to_dates(seconds, _EPOCH, 1)
