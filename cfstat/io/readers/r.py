"""Reader for R's .rds and .RData files.

rdata parses the file. Only the requested columns are converted, so an unsupported type in another has no effect.
"""

import zoneinfo
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cfstat.core.errors import DataError
from cfstat.data.columns import map_codes
from cfstat.io.readers.options import ReadOptions
from cfstat.io.readers.typed_column import TypedColumn, convert_to_dates
lazy from cfstat.io.readers.r_parser import parse_r_file

NA_INTEGER64 = np.iinfo(np.int64).min
SAVE_RDS_ADVICE = "In R, save only the table: saveRDS(as.data.frame(table), 'table.rds')."
# In order of preference. Where offsets differ by 24 hours, this selects Hawaii (-10) and New Zealand (+12 and +13).
_ZONE_REGIONS = ("Europe/", "America/", "Asia/", "Australia/", "Africa/", "Pacific/", "Atlantic/")


@dataclass(frozen=True)
class RNode:
    """An object in rdata's parse tree."""

    parsed: Any
    encoding: str  # applies to strings without an encoding flag

    @property
    def kind(self) -> str:
        return str(self.parsed.info.type.name)

    def wrap_child(self, parsed: Any) -> RNode:
        return RNode(parsed.referenced_object or parsed, self.encoding)

    def iterate_members(self) -> Iterator[tuple[str, RNode]]:
        """Yield (name, item) for a list, or for a pairlist such as a workspace."""
        if self.kind == "VEC":
            yield from zip(
                self.get_attribute_values("names") or map(str, range(1, len(self.parsed.value) + 1)),
                self._iterate_items(),
            )
        pair = self
        while pair.kind == "LIST":
            yield (
                self._decode_string(self.wrap_child(pair.parsed.tag).parsed.value) or "",
                self.wrap_child(pair.parsed.value[0]),
            )
            pair = self.wrap_child(pair.parsed.value[1])

    def get_attribute(self, name: str) -> RNode | None:
        return (
            dict(self.wrap_child(self.parsed.attributes).iterate_members()).get(name)
            if self.parsed.attributes
            else None
        )

    def get_attribute_values(self, name: str) -> list[Any]:
        """Return the values of the attribute `name`, or an empty list if it is absent."""
        attribute = self.get_attribute(name)
        return [] if attribute is None else list(attribute.to_series().tolist())

    def to_series(self) -> pd.Series:
        if self.kind == "STR":
            return pd.Series([self._decode_string(char) for char in self.parsed.value], dtype=object)
        column = pd.Series(np.ma.getdata(self.parsed.value))
        column = column.astype("int64") if self.kind == "INT" else column
        # R's NA is a signalling NaN, which causes a NumPy warning in every operation.
        return column.mask(np.ma.getmaskarray(self.parsed.value) | column.isna())

    def _iterate_items(self) -> Iterator[RNode]:
        return map(self.wrap_child, self.parsed.value)

    def _decode_string(self, char: Any) -> str | None:
        # Flag bit 3 marks UTF-8. Bit 2 marks Latin-1, which R treats as cp1252.
        encoding = "utf-8" if char.info.gp & 8 else "cp1252" if char.info.gp & 4 else self.encoding
        try:
            return None if char.value is None else str(char.value.decode(encoding))
        except UnicodeError:
            raise DataError(
                f"{char.value!r} is not {encoding} text. Give its encoding, such as encoding='cp1252'."
            ) from None


def read_r(path: Path, read_options: ReadOptions) -> dict[str, TypedColumn]:
    """Read the requested columns of a data frame in the R file `path`."""
    try:
        parsed = parse_r_file(path)
    except (KeyError, NotImplementedError, RecursionError, ValueError) as error:
        raise DataError(
            f"{path.name} cannot be read as R data ({error}): it is corrupt, or contains objects that only R can read. "
            f"{SAVE_RDS_ADVICE}"
        ) from error
    declared_encoding = None if parsed.extra.encoding == "ANSI_X3.4-1968" else parsed.extra.encoding
    root = RNode(parsed.object, read_options.encoding or declared_encoding or "utf-8")
    tables = {name: list(table.iterate_members()) for name, table in _find_data_frames(root, "")}
    if not tables:
        raise DataError(f"{path.name} contains no data frame. {SAVE_RDS_ADVICE}")
    scores = {
        name: read_options.count_matches(member_name for member_name, _ in table) for name, table in tables.items()
    }
    table = tables[read_options.select_table(scores, "data frames")]
    columns = {}
    for name, index in read_options.locate_columns([member_name for member_name, _ in table]).items():
        node = table[index][1]
        if node.kind in ("LGL", "INT", "REAL", "STR") and all(
            size == 1 for size in node.get_attribute_values("dim")[1:]
        ):
            columns[name] = _convert_column(node)
        elif read_options.roles:
            raise DataError(
                f"Column {name!r} is a list or a matrix. In R, make it a plain vector (a POSIXlt with as.POSIXct)."
            )
    return columns


def _find_data_frames(node: RNode, name: str) -> Iterator[tuple[str, RNode]]:
    """Yield (path, data frame) under `node`, whose path is `name`. Classed objects such as models are not searched."""
    classes = node.get_attribute_values("class")
    if node.kind == "VEC" and "data.frame" in classes:
        yield name, node
    elif not classes:
        for member_name, member in node.iterate_members():
            if member.kind == "VEC":
                yield from _find_data_frames(member, f"{name}${member_name}" if name else member_name)


def _convert_column(node: RNode) -> TypedColumn:
    """Convert the atomic vector `node` according to its R class."""
    classes = node.get_attribute_values("class")
    values = node.to_series()
    if "factor" in classes:
        # A level may itself be NA.
        level_codes, levels = pd.factorize(np.array(node.get_attribute_values("levels"), dtype=object))
        codes = map_codes(values.fillna(0).to_numpy(dtype=int) - 1, level_codes)
        return TypedColumn(pd.Series(pd.Categorical.from_codes(codes, levels, ordered="ordered" in classes)))
    if "integer64" in classes:
        integers = np.asarray(node.parsed.value, dtype=np.float64).view(np.int64)
        return TypedColumn(pd.Series(pd.arrays.IntegerArray(integers, integers == NA_INTEGER64)))
    if "Date" in classes:
        return TypedColumn(convert_to_dates(np.floor(values), "1970-01-01", 86400))
    if "POSIXct" in classes:
        zone = next(iter(node.get_attribute_values("tzone")), None)
        instants = convert_to_dates(values, "1970-01-01", 1).dt.tz_localize("UTC")
        return TypedColumn(instants.dt.tz_convert(zone or _infer_time_zone(instants)))
    # The haven package stores Stata and SPSS value labels and missing-value codes in attributes.
    labels = node.get_attribute("labels")
    missing = [(code, code) for code in node.get_attribute_values("na_values")]
    if bounds := node.get_attribute_values("na_range"):
        missing.append((bounds[0], bounds[1]))
    return TypedColumn(
        values,
        dict(zip(node.get_attribute_values("labels"), labels.get_attribute_values("names"))) if labels else {},
        missing,
    )


def _infer_time_zone(instants: pd.Series) -> str:
    """Return a time zone in which all `instants` are midnights, or "UTC" if there is none.

    `as.POSIXct` of a date gives midnight in the session's time zone, which R does not store.
    """
    timestamps = [timestamp.to_pydatetime() for timestamp in instants.dropna().unique()]
    available_zones = sorted(zoneinfo.available_timezones())
    for name in ("UTC", *(name for region in _ZONE_REGIONS for name in available_zones if name.startswith(region))):
        zone = zoneinfo.ZoneInfo(name)
        if all(timestamp.astimezone(zone).time() == time.min for timestamp in timestamps):
            return name
    return "UTC"
