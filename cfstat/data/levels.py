"""Encoding and merging of the levels of the sensitive attribute."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cfstat import tuning
from cfstat.core.errors import DataError, format_list, require_count
from cfstat.data.columns import encode_labels, encode_with_labels, find_label, is_categorical, to_python_scalar
from cfstat.data.input_table import InputTable
from cfstat.data.layout import RowLayout
from cfstat.data.schema import Label, Schema
from cfstat.data.trajectories import MISSING_CODE, Array
from cfstat.limits import MAX_LEVELS

Level = tuple[Label, ...]
GROUPING_ADVICE = "z must be categorical, not an id or a continuous measure. Discretize it first, as with pandas.qcut."


def get_person_values(
    table: InputTable, layout: RowLayout, name: str, values: Array, is_known: Array, advice: str
) -> Array:
    """Return each person's value of the column `name`, of shape (people,), from the `values` where `is_known`.

    Raise DataError with `advice` if the value changes within a person.
    """
    person_values = np.empty(len(layout.ids), dtype=values.dtype)
    is_complete = is_known.all()
    person_values[layout.person if is_complete else layout.person[is_known]] = (
        values if is_complete else values[is_known]
    )
    is_inconsistent = (values != person_values[layout.person]) & is_known
    table.reject_rows(np.flatnonzero(is_inconsistent), f"Column {name!r} changes within a person", advice)
    return person_values


def _get_person_codes(table: InputTable, layout: RowLayout, name: str, codes: Array) -> Array:
    """Return each person's code in the z column `name`. Raise DataError if it is missing or changes."""
    is_known = codes != MISSING_CODE
    if not is_known.all():
        has_value = np.bincount(layout.person[is_known], minlength=len(layout.ids)) > 0
        table.reject_rows(
            np.flatnonzero(~has_value[layout.person]),
            f"Column {name!r} is blank on all of a person's rows",
            "Fill it in, or give it a label such as 'unknown'.",
        )
    return get_person_values(table, layout, name, codes, is_known, "z= must be constant within a person.")


def find_levels(table: InputTable, layout: RowLayout, names: tuple[str, ...]) -> tuple[Array, tuple[Level, ...]]:
    """Return each person's level index, and the observed combinations of the z columns `names`."""
    level = np.zeros(len(layout.ids), dtype=np.intp)
    levels: list[Level] = [()]
    for name in names:
        codes, labels = encode_labels(table[name], MAX_LEVELS, GROUPING_ADVICE)
        person_codes = _get_person_codes(table, layout, name, codes)
        if not is_categorical(table[name]) and _is_continuous(labels, np.bincount(person_codes)):
            raise DataError(
                f"Column {name!r} has {len(labels)} distinct numbers for {len(person_codes):,} people. "
                f"{GROUPING_ADVICE}"
            )
        combinations, level = np.unique(level * len(labels) + person_codes, return_inverse=True)
        if len(combinations) > MAX_LEVELS:
            raise DataError(
                f"The z columns {format_list(names)} form more than {MAX_LEVELS} groups, the limit. {GROUPING_ADVICE}"
            )
        levels = [(*levels[code // len(labels)], labels[code % len(labels)]) for code in combinations]
    if len({", ".join(map(str, level)) for level in levels}) < len(levels):
        raise DataError(
            f"Two levels of z={list(names)} have the same comma-joined label. Remove the commas from the labels."
        )
    return level, tuple(levels)


def _is_continuous(labels: tuple[Label, ...], person_counts: Array) -> bool:
    """Return True if the numeric `labels`, with `person_counts` people each, suggest a continuous variable or an id."""
    if any(isinstance(label, str) for label in labels):
        return False
    has_fractions = any(isinstance(label, float) for label in labels)
    is_sparse = np.median(person_counts) < tuning.MIN_GROUP_SIZE
    return bool(
        (len(labels) > 20 and (has_fractions or is_sparse)) or (len(labels) > 5 and has_fractions and is_sparse)
    )


def match_levels(table: InputTable, layout: RowLayout, schema: Schema) -> Array:
    """Return each person's level index under the fitted `schema`. Raise DataError for an unseen level."""
    code_by_level = dict(schema.merged_levels) | {level: code for code, level in enumerate(schema.levels)}
    combination = np.zeros(len(layout.ids), dtype=np.intp)
    observed_levels: list[Level] = [()]
    for column_index, name in enumerate(schema.z):
        labels = list(dict.fromkeys(level[column_index] for level in code_by_level))
        person_codes = _get_person_codes(table, layout, name, encode_with_labels(table[name], labels, "level"))
        codes, combination = np.unique(combination * len(labels) + person_codes, return_inverse=True)
        observed_levels = [(*observed_levels[code // len(labels)], labels[code % len(labels)]) for code in codes]
    if unseen_levels := [level for level in observed_levels if level not in code_by_level]:
        raise DataError(
            f"The columns {format_list(schema.z)} hold the level {format_list(unseen_levels)}, "
            "which the fitted data did not. Recode it, or fit again on data that include it."
        )
    return np.array([code_by_level[level] for level in observed_levels])[combination]


def map_levels(schema: Schema, mapping: Mapping[Any, Any]) -> list[Level]:
    """Return the target of each of `schema.levels` under `mapping`, whose keys are z labels or tuples for levels."""
    if not isinstance(mapping, Mapping):
        raise DataError(
            f"mapping has type {type(mapping).__name__}; expected a mapping from old labels to new ones, "
            "such as {'Refused': 'Other'}. Or give smallest=10."
        )
    merged_levels = [list(level) for level in schema.levels]
    for old_label, new_label in mapping.items():
        if isinstance(old_label, tuple):
            if old_label not in schema.levels:
                raise DataError(
                    f"The mapping key {old_label} is not a level. The levels are {format_list(schema.levels, 10)}."
                )
            merged_levels[schema.levels.index(old_label)] = list(_parse_level(new_label, schema))
            continue
        column_labels = [list(dict.fromkeys(labels)) for labels in zip(*schema.levels)]
        matches = [
            (column_index, labels[code])
            for column_index, labels in enumerate(column_labels)
            if (code := find_label(_parse_label(old_label), labels)) is not None
        ]
        if len(matches) != 1:
            raise DataError(
                f"{old_label!r} is a label of {'several' if matches else 'none'} of the z columns. "
                f"Name a label of one, or a whole level as a tuple: {format_list(schema.levels, 10)}."
            )
        column_index, label = matches[0]
        target = find_label(_parse_label(new_label), column_labels[column_index])
        for level, merged_level in zip(schema.levels, merged_levels):
            if level[column_index] == label:
                merged_level[column_index] = (
                    _parse_label(new_label) if target is None else column_labels[column_index][target]
                )
    return [tuple(level) for level in merged_levels]


def pool_levels(schema: Schema, person_counts: Array, min_size: int, into: Any) -> list[Level]:
    """Return the target of each of `schema.levels` when those with fewer than `min_size` people are pooled `into`."""
    require_count("smallest", min_size)
    size_order = np.argsort(person_counts, kind="stable")
    pooled_count = int((person_counts < min_size).sum())
    if into is None and pooled_count and person_counts[size_order[:pooled_count]].sum() < min_size:
        pooled_count += 1
    pooled_codes = sorted(size_order[:pooled_count])
    if into is None:
        column_labels = [list(dict.fromkeys(labels)) for labels in zip(*(schema.levels[code] for code in pooled_codes))]
        target = tuple(labels[0] if len(labels) == 1 else " + ".join(map(str, labels)) for labels in column_labels)
    else:
        target = _parse_level(into, schema)
    return [target if code in pooled_codes else level for code, level in enumerate(schema.levels)]


def _parse_level(level: Any, schema: Schema) -> Level:
    """Return `level` as a tuple with one label for each z column. A scalar is repeated."""
    labels = level if isinstance(level, tuple) else (level,) * len(schema.z)
    if len(labels) != len(schema.z):
        raise DataError(f"{level} must give one label for each of {format_list(schema.z)}.")
    return tuple(_parse_label(label) for label in labels)


def _parse_label(value: Any) -> Label:
    if isinstance(value, list | tuple | set | dict) or (label := to_python_scalar(value)) is None:
        raise DataError(f"{value!r} cannot be the label of a level; expected a string, number or boolean.")
    return label
