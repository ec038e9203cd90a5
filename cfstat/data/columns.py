"""Conversion of a column of any dtype to numbers, booleans or label codes."""

import math
import re
import sys
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from cfstat.core.errors import DataError, format_list
from cfstat.data.trajectories import MISSING_CODE, Array
lazy from cfstat.data.schema import Label

NUMBER = re.compile(r"\s*[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|inf|infinity|nan)\s*", re.IGNORECASE)
FORMATTED_NUMBER = re.compile(r"\s*[(+−-]?[$€£]?\s?[+−-]?\d[\d.,'’\s]*(?:[eE][+-]?\d+)?[%$€£)]?\s*")
BOOLEAN_LABELS = {"true": 1.0, "t": 1.0, "yes": 1.0, "y": 1.0, "false": 0.0, "f": 0.0, "no": 0.0, "n": 0.0}


def is_categorical(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype)


def to_python_scalar(value: Any) -> Label | None:
    """Return `value` as a Python scalar or None. Integral floats become int, as missing values cast ints to float."""
    if isinstance(value, str):
        return str(value) if value.strip() else None
    if isinstance(value, bytes):
        return to_python_scalar(value.decode(errors="backslashreplace"))
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, int | np.integer):
        return int(value)
    if isinstance(value, float | np.floating | Decimal):
        number = float(str(value))  # convert via str, so that float32 0.1 stays 0.1
        return None if math.isnan(number) else int(number) if number.is_integer() else number
    return None if value is None or value is pd.NA or value is pd.NaT else str(value)


def factorize_column(column: pd.Series) -> tuple[Array, list[Label]]:
    """Return the codes of `column` (MISSING_CODE if missing) and its observed labels, in category order if any."""
    if is_categorical(column):
        codes = column.array.codes
        values = column.array.categories
        is_used = np.bincount(codes.astype(np.intp) + 1, minlength=len(values) + 1)[1:] > 0
        labels = [to_python_scalar(value) if keep else None for value, keep in zip(values, is_used)]
    else:
        try:
            codes, values = pd.factorize(column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array)
        except TypeError, NotImplementedError:
            raise DataError(f"Column {column.name!r} holds lists or other containers; expected scalars.") from None
        labels = [to_python_scalar(value) for value in (values if values.dtype.kind in "fMm" else values.tolist())]
    code_by_label: dict[Label, int] = {}
    new_codes = [
        MISSING_CODE if value is None else code_by_label.setdefault(value, len(code_by_label)) for value in labels
    ]
    return map_codes(codes, new_codes), list(code_by_label)


def map_codes(codes: Array, values: Any, fill_value: Any = MISSING_CODE) -> Array:
    """Return `values[code]` for each of `codes`, and `fill_value` for MISSING_CODE."""
    return np.append(np.asarray(values, dtype=type(fill_value)), fill_value)[codes]


def get_label_sort_key(label: Label) -> tuple[bool, Label]:
    return isinstance(label, str), label


def encode_labels(column: pd.Series, max_labels: float = math.inf, advice: str = "") -> tuple[Array, tuple[Label, ...]]:
    """Return the codes and sorted labels of `column`. Raise DataError with `advice` if it exceeds `max_labels`."""
    if max_labels < len(column) and (label_count := _count_sampled_labels(column, int(max_labels))) > max_labels:
        raise DataError(
            f"Column {column.name!r} has at least {label_count:,} different values; the limit is {max_labels}. {advice}"
        )
    codes, labels = factorize_column(column)
    if len(labels) > max_labels:
        raise DataError(
            f"Column {column.name!r} has {len(labels):,} different values; the limit is {max_labels}. {advice}"
        )
    non_string_labels = [label for label in labels if not isinstance(label, str)]
    if math.inf in non_string_labels or -math.inf in non_string_labels:
        raise DataError(f"Column {column.name!r} holds an infinite value. Correct it or leave it blank.")
    if len(non_string_labels) < len(labels) and (ambiguous_labels := set(labels) & set(map(str, non_string_labels))):
        raise DataError(
            f"Column {column.name!r} holds {format_list(sorted(ambiguous_labels))} both as text and not as text; "
            "expected one type."
        )
    if is_categorical(column):
        return codes, tuple(labels)
    order = sorted(range(len(labels)), key=lambda code: get_label_sort_key(labels[code]))
    return map_codes(codes, np.argsort(order)), tuple(labels[code] for code in order)


def _count_sampled_labels(column: pd.Series, max_labels: int) -> int:
    """Count the labels in a sample of a long `column`, so that rejection needs no full pass; 0 for a short one."""
    if len(column) <= 200 * max_labels:
        return 0
    return len(factorize_column(column.iloc[np.random.default_rng(0).integers(len(column), size=20 * max_labels)])[1])


def parse_number(label: Label) -> float | None:
    """Return `label` as a float, or None if it is non-numeric text."""
    if isinstance(label, str):
        return float(label) if NUMBER.fullmatch(label) else None
    return float(label) if abs(label) <= sys.float_info.max else math.inf


def find_label(label: Label, labels: Sequence[Label]) -> int | None:
    """Return the index of `label` in `labels`, or None.

    Files and command lines lose types, so 1 matches "1", and "TRUE" matches True.
    """
    if label in labels:
        return labels.index(label)

    def parse_value(item: Label) -> float | None:
        return (
            BOOLEAN_LABELS[item.lower()]
            if isinstance(item, str) and item.lower() in ("true", "false")
            else parse_number(item)
        )

    if (target_value := parse_value(label)) is None:
        return None
    matches = [
        code
        for code, candidate in enumerate(labels)
        if not (isinstance(candidate, str) and isinstance(label, str)) and parse_value(candidate) == target_value
    ]
    return matches[0] if len(matches) == 1 else None


def encode_with_labels(column: pd.Series, labels: Sequence[Label], label_kind: str) -> Array:
    """Return the index in `labels` of each cell of `column`. `label_kind` names an unknown label in the DataError."""
    codes, observed_labels = factorize_column(column)
    new_codes = []
    for label in observed_labels:
        if (code := find_label(label, labels)) is None:
            raise DataError(
                f"Column {column.name!r} holds the {label_kind} {label!r}, which the fitted data did not. "
                f"Known: {format_list(labels, 10)}. Recode it, or fit again on data that include it."
            )
        new_codes.append(code)
    return map_codes(codes, new_codes)


def is_numeric_column(column: pd.Series) -> bool:
    """Return True if `column` has a numeric dtype or mostly numeric cells or labels."""
    if is_categorical(column) or column.dtype.kind == "b":
        return False
    if column.dtype.kind in "iufcMm":
        return True
    codes, labels = factorize_column(column)
    is_numeric = np.array([_is_number_like(label) for label in labels], dtype=bool)
    cell_counts = np.bincount(codes + 1, minlength=len(labels) + 1)[1:]
    return bool(2 * cell_counts[is_numeric].sum() >= cell_counts.sum() or is_numeric.sum() > max(2, len(labels) / 2))


def _is_number_like(label: Label) -> bool:
    if isinstance(label, str):
        return bool(NUMBER.fullmatch(label) or FORMATTED_NUMBER.fullmatch(label))
    return not isinstance(label, bool)


def read_numbers(column: pd.Series, advice: str = "") -> Array:
    """Return `column` as floats, NaN if missing. Raise DataError with `advice` if a cell is not numeric."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iufb":
        return column.to_numpy().astype(float, copy=False)
    if column.dtype.kind in "iuf":
        return column.to_numpy(dtype=float, na_value=np.nan)
    if column.dtype.kind in "cMm":
        raise DataError(f"Column {column.name!r} has type {column.dtype}. Convert it to real numbers.")
    codes, labels = factorize_column(column)
    values = [parse_number(label) for label in labels]
    if None in values:
        invalid_labels = [label for label, value in zip(labels, values) if value is None]
        raise DataError(
            f"Column {column.name!r} should hold numbers, but holds {format_list(invalid_labels)}. "
            f"Correct these values or leave them blank. {advice}".strip()
        )
    return map_codes(codes, values, np.nan)


def read_booleans(column: pd.Series) -> Array:
    """Return `column` as floats: 1 for true, 0 for false and NaN if missing."""
    codes, labels = factorize_column(column)
    values = [BOOLEAN_LABELS.get(str(label).strip().lower(), parse_number(label)) for label in labels]
    if invalid_labels := [label for label, value in zip(labels, values) if value not in (0, 1)]:
        raise DataError(
            f"Column {column.name!r} must be true or false (or 1 or 0), but holds {format_list(invalid_labels)}."
        )
    return map_codes(codes, values, np.nan)


def build_label_array(labels: Sequence[Label]) -> Array:
    """Return `labels` as an array whose dtype preserves every value."""
    label_types = set(map(type, labels))
    if label_types == {int} and max(abs(int(label)) for label in labels) >= 2**63:
        return np.array(labels, dtype=object)
    return np.array(labels, dtype=None if label_types <= {int, float} or label_types == {bool} else object)
