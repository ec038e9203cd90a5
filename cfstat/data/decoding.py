"""Decoding of encoded rows to the labels of the input table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from cfstat.data.columns import build_label_array
from cfstat.data.schema import Label, Schema, Variable
from cfstat.data.trajectories import MISSING_CODE, Array, ObservationBatch, Trajectories


def decode_labels(codes: Array, labels: Sequence[Label]) -> Any:
    """Return the label of each of `codes`. If any is MISSING_CODE, integers and booleans take nullable dtypes."""
    values = build_label_array(labels)[codes]
    is_missing = codes == MISSING_CODE
    if not is_missing.any():
        return values
    if values.dtype.kind in "ib":
        return (pd.arrays.IntegerArray if values.dtype.kind == "i" else pd.arrays.BooleanArray)(values, is_missing)
    values[is_missing] = np.nan
    return values


def decode_variable(values: Array, variable: Variable) -> Any:
    """Decode `values` of `variable`, as a Categorical if its order or labels would otherwise be lost on re-encoding."""
    if variable.labels is None:
        return values
    labels = variable.labels
    codes = np.where(np.isnan(values), MISSING_CODE, np.rint(values)).astype(np.intp)
    if variable.ordered or not _can_round_trip(labels):
        return pd.Categorical.from_codes(codes, list(labels), ordered=variable.ordered)
    return decode_labels(codes, labels)


def _can_round_trip(labels: tuple[Label, ...]) -> bool:
    """Return True if a plain column of `labels` would be encoded with the same labels in the same order."""
    if all(isinstance(label, bool) for label in labels):
        return labels != (True, False)
    return list(labels) == sorted(label for label in labels if isinstance(label, str) and label[0].isalpha())


def decode_recorded_columns(
    observations: ObservationBatch, schema: Schema, ids: Array, names: Sequence[str] | None = None
) -> pd.DataFrame:
    """Return the columns `names` of `observations` in their input form; by default all that a policy may read.

    Simulated observations have no source table, so they take the labels of `schema`, and `ids`, of shape (rows,).
    """
    if names is None:
        variable_names = [variable.name for variable in (*schema.covariates, *schema.states)]
        availability_names = [name for _, name in schema.availability]
        names = list(
            dict.fromkeys([schema.id, schema.t, *schema.z, *variable_names, *availability_names, schema.action])
        )
    if observations.source is not None:
        return observations.source.decode_columns(observations, names)
    row_count = len(observations)
    return decode_trajectories(
        Trajectories(observations, np.full(row_count, np.nan), np.zeros(row_count, bool), np.ones(row_count, int), ids),
        schema,
    )[names]


def decode_trajectories(rows: Trajectories, schema: Schema) -> pd.DataFrame:
    """Return `rows` as a long table with timing "same". Rows that fill a gap are included, with missing values."""
    observations = rows.observations
    table = {schema.id: np.repeat(rows.ids, rows.lengths), schema.t: schema.time_index.decode_times(observations.time)}
    for name, labels in zip(schema.z, zip(*schema.levels)):
        table[name] = decode_labels(observations.z, labels)
    for variables, values in ((schema.covariates, observations.covariates), (schema.states, observations.state)):
        for index, variable in enumerate(variables):
            table[variable.name] = decode_variable(values[:, index], variable)
    for index, (_, name) in enumerate(schema.availability):
        table.setdefault(name, observations.available[:, index])
    table[schema.action] = decode_labels(observations.action, schema.actions)
    table[schema.reward] = rows.recorded_reward
    return pd.DataFrame(table)
