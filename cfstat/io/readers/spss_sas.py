"""Readers for SPSS and SAS files."""

import re
from functools import partial
from pathlib import Path

import pandas as pd
lazy import pyreadstat

from cfstat.core.errors import DataError
from cfstat.io.readers.options import ReadOptions
from cfstat.io.readers.readstat import read_columns
from cfstat.io.readers.typed_column import TypedColumn, convert_to_dates

# Pattern of date display formats to (epoch, seconds per unit). pyreadstat's own conversion omits month and quarter
# formats, and converts a duration to a time of day. In SAS, ???DF is a language prefix, as in EURDFDD or FRADFDT.
SPSS_DATES = {r"[AEJS]?DATE|DATETIME|YMDHMS|MOYR|QYR|WKYR": ("1582-10-14", 1)}
SAS_DATES = {
    r"DATETIME|DATEAMPM|MDYAMPM|NLDATM\w*|DT(DATE|MONYY|WKDATX|WEEKV|YEAR|YYQC)|[A-Z]{3}DFDT"
    r"|[BEI]S?8601(D[TNZX]|LX)": ("1960-01-01", 1),
    r"DATE|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|YYQZ|MONYY|YYMON|(WEEK|WORD)DAT[EX]|NLDATE\w*"
    r"|DAY|DOWNAME|WEEKDAY|(YY)?WEEK[UVW]|MONTH|MONNAME|QTRR?|YEAR|JULIAN|JULDAY|PDJUL[GI]|MINGUO|NENGO|H(EB)?DATE"
    r"|[A-Z]{3}DF(DD|DE|DN|DWN|MN|MY|WDX|WKX)|[BEI]S?8601DA": ("1960-01-01", 86400),
}
XPORT_MEMBER = re.compile(rb"HEADER RECORD\*{7}MEMB(?:ER|V8)")


def read_spss(path: Path, read_options: ReadOptions) -> dict[str, TypedColumn]:
    """Read the requested columns of the .sav or .zsav file `path`."""
    return read_columns(pyreadstat.read_sav, path, read_options, partial(_convert_dates, SPSS_DATES), user_missing=True)


def read_sas(path: Path, read_options: ReadOptions) -> dict[str, TypedColumn]:
    """Read the requested columns of the .sas7bdat file `path`."""
    return read_columns(
        pyreadstat.read_sas7bdat, path, read_options, partial(_convert_dates, SAS_DATES), user_missing=True
    )


def read_xport(path: Path, read_options: ReadOptions) -> dict[str, TypedColumn]:
    """Read the requested columns of the SAS transport file `path`."""
    # The format has no row count, so pyreadstat accepts a truncated file and reads a second table as further rows.
    data = path.read_bytes()
    if len(XPORT_MEMBER.findall(data)) > 1:
        raise DataError(f"{path.name} contains several tables. Export the required table to a separate file.")
    if len(data) % 80:
        raise DataError(f"{path.name} cannot be read: it is truncated or not a SAS transport file. Export it again.")
    return read_columns(pyreadstat.read_xport, path, read_options, partial(_convert_dates, SAS_DATES))


def _convert_dates(
    date_formats: dict[str, tuple[str, int]], counts: pd.Series, display_format: str
) -> pd.Series | None:
    """Convert `counts` to dates, or return None if no pattern in `date_formats` matches `display_format`."""
    format_name = display_format.upper().rstrip("0123456789.")
    for pattern, (epoch, seconds_per_unit) in date_formats.items():
        if re.fullmatch(pattern, format_name):
            return convert_to_dates(counts, epoch, seconds_per_unit)
    return None
