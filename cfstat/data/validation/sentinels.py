"""Detection of sentinel codes for missing values, such as 999 and -99."""

from collections.abc import Iterator

import numpy as np

from cfstat import tuning
from cfstat.core.errors import format_list
from cfstat.data.columns import to_python_scalar
from cfstat.data.declared_values import get_declared_numbers
from cfstat.data.input_table import InputTable
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.data.validation.tails import compute_prediction_limit

_MULTI_DIGIT_CODES = [
    code
    for digit_count in range(2, 10)
    for repunit in [int("1" * digit_count)]
    for code in (
        7 * repunit,
        8 * repunit,
        *range(9 * repunit - 3, 9 * repunit + 1),
        9 * repunit + 0.9,
        9 * repunit + 0.99,
    )
]
_SIGNED_CODES = np.array([*_MULTI_DIGIT_CODES, *(-code for code in _MULTI_DIGIT_CODES), -7, -8, -9])
SENTINELS = np.union1d(_SIGNED_CODES, _SIGNED_CODES[np.abs(_SIGNED_CODES) < 10**5].astype(np.float32))
# The most common sentinels, which are rejected even as a single value.
NINE_SENTINELS = SENTINELS[[f"{abs(code):f}".startswith("9") for code in SENTINELS]]
_SINGLE_DIGIT_CODES = (7, 8, 9)  # sentinels only on a short scale, such as 0 to 1 or 1 to 5


def reject_sentinels(
    table: InputTable, position: Array, rows: Trajectories, schema: Schema, columns: dict[str, Array]
) -> None:
    """Raise DataError if `columns`, arrays over `rows` by name, hold a sentinel that `schema.real` does not list."""
    for name, values in columns.items():
        if codes := find_sentinels(values, rows.first_rows, get_declared_numbers(schema.real, name)):
            labels = [to_python_scalar(np.float32(code) if code % 1 else code) for code in codes]
            is_sentinel = np.isin(values, codes)
            if name == schema.reward and schema.timing == "previous":
                is_sentinel = np.roll(is_sentinel, 1)
            table.reject_rows(
                np.flatnonzero(is_sentinel[position]),
                f"Column {name!r} holds {format_list(labels)}, which is far from its other values and looks like "
                "a code for missing",
                f"Give Panel na={ {name: labels} } to make them blank, or real={ {name: labels} } if they are real.",
            )


def find_sentinels(values: Array, first_rows: Array, real: list[float]) -> list[float]:
    """Return the sentinel codes, other than `real`, that a gap separates from the rest of `values` at either end."""
    if real:
        values = np.where(np.isin(values, real), np.nan, values)
    candidates = np.append(SENTINELS, _SINGLE_DIGIT_CODES)
    if not np.isin([np.fmin.reduce(values), np.fmax.reduce(values)], candidates).any():
        return []
    # Test each end without the candidates at the other end, so that sentinels cannot mask each other.
    regular_values = values[~np.isin(values, candidates) & ~np.isnan(values)]
    if not len(regular_values):
        return []
    high_codes = _find_separated_codes(
        np.where(values >= regular_values.min(), values, np.nan), first_rows, regular_values.max(), 1
    )
    low_codes = _find_separated_codes(
        np.where(values <= regular_values.max(), -values, np.nan), first_rows, -regular_values.min(), -1
    )
    return sorted([*next(low_codes, []), *next(high_codes, [])])


def _find_separated_codes(values: Array, first_rows: Array, regular_max: float, sign: int) -> Iterator[list[float]]:
    """Yield each set of candidates above `regular_max` that is separated from the rest, the largest set first.

    `values` have been multiplied by `sign`.
    """
    candidates = np.unique(values[values > regular_max])
    for index, min_code in enumerate(candidates):
        other_values = np.where(values < min_code, values, np.nan)
        low = np.nanmin(other_values)
        high = np.nanmax(other_values)
        codes = (sign * candidates[index:]).tolist()
        if (values < min_code).sum() < tuning.SENTINEL_MIN_VALUES or low == high:
            continue
        person_count = int(np.logical_or.reduceat(values >= min_code, first_rows).sum())
        spacings = np.diff(np.unique(other_values[values < min_code]))
        if min_code <= 0 or min_code - high < 2 * np.median(spacings):  # 97 may follow the years 95 and 96
            continue
        if sign == -1 and high <= 0:  # nothing else is negative
            yield codes
        if sign == 1 and min_code in _SINGLE_DIGIT_CODES:
            is_scale = low in (0, 1) and (spacings == 1).all()
            if not is_scale or 9 not in codes or person_count < tuning.SENTINEL_MIN_PEOPLE:
                continue
        gap = (min_code - high) / (high - low)
        # Of n people, at least m exceed a limit of tail probability p with probability at most (n p)^m.
        probability = tuning.SENTINEL_TAIL_LEVEL ** (1 / person_count) / len(first_rows)
        if gap >= tuning.SENTINEL_DECISIVE_GAP or (
            gap >= tuning.SENTINEL_MIN_GAP
            and min_code > compute_prediction_limit(other_values, first_rows, probability)
        ):
            yield codes
