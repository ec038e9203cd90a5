"""Columns of typed file formats, and conversions of their stored numbers and dates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd


@dataclass(frozen=True, eq=False)
class TypedColumn:
    """The values of a column and its metadata from the file."""

    values: pd.Series
    labels: Mapping[Any, str] = field(default_factory=dict)  # code to value label
    missing_ranges: Sequence[tuple[Any, Any]] = ()  # closed ranges of codes that the file declares missing
    is_nominal: bool = False
    tags: Mapping[int, str] = field(default_factory=dict)  # code to the special missing value it represents, as ".a"


def widen_float32(column: pd.Series) -> pd.Series:
    """Convert single-precision values in `column` to their shortest decimals, so that a stored 0.7 equals 0.7."""
    if column.dtype.kind != "f":
        return column
    values = column.to_numpy(dtype=float, na_value=np.nan)
    with np.errstate(over="ignore"):
        narrowed = values.astype(np.float16 if column.dtype.itemsize == 2 else np.float32)
    if not np.array_equal(narrowed, values, equal_nan=True):
        return column
    unique_values, codes = np.unique(narrowed, return_inverse=True)
    # Integers may be ids, so they are not rounded.
    is_fractional = unique_values != np.floor(unique_values)
    decimals = np.where(is_fractional, unique_values.astype(str).astype(float), unique_values)
    # A float64 column is treated as widened float32 only if every value has at most 6 significant digits.
    if column.dtype.itemsize == 8 and any(
        float(f"{x:.6g}") != x for x in decimals[is_fractional & ~np.isnan(unique_values)]
    ):
        return column
    return pd.Series(decimals[codes], index=column.index, name=column.name)


def convert_to_dates(counts: Any, epoch: str, seconds_per_unit: int) -> pd.Series:
    """Convert `counts` of units since `epoch`, each `seconds_per_unit` long, to dates. NaN becomes NaT."""
    counts = np.asarray(counts, dtype=float)
    # Round to milliseconds, since a float64 count of seconds over centuries has little more precision.
    elapsed = np.rint(np.where(np.isfinite(counts), counts, np.nan) * (seconds_per_unit * 1000)).astype(
        "timedelta64[ms]"
    )
    return pd.Series(np.datetime64(epoch, "ms") + elapsed)
