"""Conversion of codes with value labels (Stata, SPSS and R's haven) to labels or numbers."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from cfstat.core.errors import DataError, format_list
from cfstat.data.columns import BOOLEAN_LABELS, factorize_column, find_label, map_codes, to_python_scalar
from cfstat.io.readers.options import ReadOptions, matches_marker
from cfstat.io.readers.typed_column import TypedColumn, widen_float32

NONRESPONSE_LABEL = re.compile(
    r"\b(?:refus(?:ed|al)|declined to|missing|unknown|inapplicable|skip(?:ped)?|n/a|do(?:n.?t| not|es not) know"
    r"|no (?:answer|response|data)|prefer not"
    r"|not (?:applicable|answered|ascertained|asked|assessed|available|done|known|measured|recorded|reported|stated))\b"
    r"|^(?:na|dk|nr)$",
    re.IGNORECASE,
)
SENTINEL_PATTERN = re.compile(r"-\d+|9*[789]|9+6|7{2,}|8{2,}")
SCALE_ENDPOINTS = (0, 10, 100)


def apply_value_labels(name: str, typed_column: TypedColumn, read_options: ReadOptions) -> pd.Series:
    """Return column `name` with its missing-value codes masked, as labels if it is categorical and else as numbers."""
    column = widen_float32(typed_column.values)
    role = read_options.roles.get(name)
    labels = {
        to_python_scalar(code): text.strip()
        for code, text in typed_column.labels.items()
        if to_python_scalar(code) is not None and text.strip()
    }
    if not labels and not typed_column.missing_ranges and not typed_column.tags:
        return column
    unique_values: list[Any]
    codes, unique_values = factorize_column(column)

    def select_codes(markers: tuple[str, ...]) -> set[Any]:
        return {
            code
            for code in unique_values
            if matches_marker(code, markers) or labels.get(code) in markers or typed_column.tags.get(code) in markers
        }

    real_codes = select_codes(read_options.get_real_values(name))
    missing_codes = set() if role in ("id", "t", "cluster") else select_codes(read_options.get_na_values(name) or ())
    real_tags = {code: tag for code, tag in typed_column.tags.items() if code in real_codes - missing_codes}
    missing_codes |= typed_column.tags.keys() - real_tags.keys()
    labels = real_tags | labels
    is_missing = map_codes(codes, [code in missing_codes for code in unique_values], False)
    for low, high in typed_column.missing_ranges:
        is_missing |= column.between(low, high).to_numpy() & ~map_codes(
            codes, [code in real_codes for code in unique_values], False
        )
    column = column.mask(is_missing)
    codes, unique_values = factorize_column(column)
    labels = _disambiguate_labels(labels)
    is_categorical = _is_categorical_column(name, unique_values, labels, read_options)
    if real_tags and not is_categorical:
        raise DataError(
            f"real= includes {format_list(real_tags.values())}, but column {name!r} is read as numbers, and a special "
            "missing value has no numeric value. Recode it in the file, or remove it from real=."
        )
    if not labels or role in ("id", "t", "cluster"):
        return column

    texts = [labels.get(code, code) for code in unique_values]
    if role in ("terminal", "allowed") and all(str(text).lower() in BOOLEAN_LABELS for text in texts):
        return _decode_codes(codes, texts)  # 1 may be "yes" and 2 "no"
    # A table that is read for a fitted schema may have too few rows to determine the range of the scale.
    nonresponse_codes = [code for code in unique_values if NONRESPONSE_LABEL.search(labels.get(code, ""))]
    if not read_options.has_fitted_labels and role != "action":
        nonresponse_codes += [
            code for code in _find_outlying_codes(unique_values, labels) if code not in nonresponse_codes
        ]
    # "Unknown" is a valid category of a group or of a nominal variable.
    is_nominal = is_categorical and role != "action" and (typed_column.is_nominal or role != "state")
    if (
        (undeclared := sorted(set(nonresponse_codes) - real_codes))
        and not is_nominal
        and not (is_categorical and read_options.has_fitted_labels)
    ):
        if role is None:
            # The column has no role yet. If it gets one, Panel rejects the mixture of text and numbers.
            return _decode_codes(codes, [labels[code] if code in undeclared else code for code in unique_values])
        raise DataError(
            f"Column {name!r} contains {', '.join(f'{code!r} ({labels[code]})' for code in undeclared)}, which by the "
            f"file's labels may be nonresponse codes. Give na={ {name: undeclared}!r} for missing values, "
            f"or real={ {name: undeclared}!r} for valid values."
        )
    if not is_categorical:
        return column
    order = sorted(range(len(unique_values)), key=lambda index: unique_values[index])
    is_ordered = not (
        typed_column.is_nominal
        or nonresponse_codes
        or role not in ("state", None)
        or any(isinstance(code, str) for code in unique_values)
    )
    categories = pd.Index([texts[index] for index in order], dtype=object)
    return pd.Series(pd.Categorical.from_codes(map_codes(codes, np.argsort(order)), categories, ordered=is_ordered))


def _decode_codes(codes: Any, cells: list[Any]) -> pd.Series:
    return pd.Series(np.array([*cells, None], dtype=object)[codes])


def _disambiguate_labels(labels: Mapping[Any, str]) -> dict[Any, str]:
    """Return `labels` with the code appended to each label that several codes share."""
    label_counts = Counter(text.casefold() for text in labels.values())
    return {code: text if label_counts[text.casefold()] == 1 else f"{text} ({code})" for code, text in labels.items()}


def _is_categorical_column(
    name: str, unique_values: list[Any], labels: Mapping[Any, str], read_options: ReadOptions
) -> bool:
    """Return True if column `name` is read as its `labels`, and False if it is read as numeric codes."""
    role = read_options.roles.get(name)
    if read_options.has_fitted_labels:
        # Use the representation of the training data, regardless of which values this file contains.
        fitted_labels = read_options.labels.get(name, ())
        code_match_count = sum(find_label(code, fitted_labels) is not None for code in unique_values)
        label_match_count = sum(find_label(labels.get(code, code), fitted_labels) is not None for code in unique_values)
        return label_match_count >= code_match_count and any(isinstance(label, str) for label in fitted_labels)
    if role in ("z", "action") or any(isinstance(code, str) for code in unique_values):
        return True
    # A partly labelled score (0 "none", 10 "worst") is numeric.
    return role in ("state", "covariates", None) and all(code in labels for code in unique_values)


def _find_outlying_codes(unique_values: list[Any], labels: Mapping[Any, str]) -> list[Any]:
    """Return the labelled codes in `unique_values` that lie outside the scale, regardless of their label's text."""
    if any(isinstance(code, str) for code in unique_values):
        return []
    scale = sorted(code for code in unique_values if code not in labels)
    if not scale:
        # Categories may have arbitrary codes, so only conventional nonresponse codes can be outliers.
        scale = sorted(code for code in labels if not SENTINEL_PATTERN.fullmatch(str(code)) and abs(code) < 2**30)
    if not scale:
        return []
    stride = max([1, *np.diff(scale)])
    span = scale[-1] - scale[0]
    outliers = []
    for sign, boundary in ((1, scale[-1]), (-1, scale[0])):
        for code in sorted((code for code in labels if sign * (code - boundary) > 0), key=lambda code: sign * code):
            max_gap = max(stride, span) if code in SCALE_ENDPOINTS else stride
            # A scale extends below zero only if it is symmetric, such as -1, 0, 1.
            if abs(code - boundary) > max_gap or (code < 0 <= boundary and -min(labels) < scale[-1]):
                outliers.append(code)
            else:
                boundary = code
    return [code for code in outliers if code in unique_values]
