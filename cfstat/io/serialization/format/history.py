"""Codecs for a `History`: the person ids and each person's last row."""

import datetime
from collections.abc import Callable
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd

from cfstat.core.errors import DataError
from cfstat.data.trajectories import ObservationBatch
from cfstat.io.serialization.codecs import ARRAY, LABEL, TEXT, CodecScope, ListOf, Nullable, Record, require_type
from cfstat.policies import History

# Id types that JSON lacks, as (type, encoder, decoder). datetime subclasses date, so it must come first.
_STRING_ENCODED_ID_TYPES: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "uuid": (UUID, str, UUID),
    "decimal": (Decimal, str, Decimal),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "datetime": (datetime.datetime, lambda value: value.isoformat(), pd.Timestamp),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
}


class _IdCodec:
    """One person id: a JSON scalar, a tuple of ids, or a tagged string."""

    def write(self, value: Any, scope: CodecScope) -> Any:
        if isinstance(value, str | int | float | np.number | np.bool_):
            return value
        if isinstance(value, tuple):
            return ListOf(self).write(value, scope)
        for name, (cls, to_string, _) in _STRING_ENCODED_ID_TYPES.items():
            if isinstance(value, cls):
                return {name: to_string(value)}
        raise DataError(f"Cannot save ids of type {type(value).__name__}. Convert them to str, or use pickle.")

    def read(self, node: Any, scope: CodecScope) -> Any:
        if isinstance(node, dict):
            ((name, text),) = node.items()
            return _STRING_ENCODED_ID_TYPES[name][2](require_type(text, str))
        return ListOf(self).read(node, scope) if isinstance(node, list) else LABEL.read(node, scope)


class _IdIndexCodec:
    """An index of person ids, stored as an array if numeric and otherwise as a list."""

    def write(self, value: pd.Index, scope: CodecScope) -> Any:
        return value.to_numpy() if value.dtype.kind in "iufb" else ListOf(_IdCodec()).write(value, scope)

    def read(self, node: Any, scope: CodecScope) -> pd.Index:
        return pd.Index(
            node if isinstance(node, np.ndarray) else np.fromiter(ListOf(_IdCodec()).read(node, scope), object)
        )


LAST_ROWS = Record(
    ObservationBatch,
    {"states": ("state", ARRAY)} | dict.fromkeys(("action", "z", "time", "covariates", "available"), ARRAY),
    # "carried" has the history features
    derived=("history_values", "fold", "lead", "person", "replicate", "step", "history_features", "source"),
)
HISTORY = Record(
    History,
    {
        "policy_digest": ("policy_identity", TEXT),
        "ids": _IdIndexCodec(),
        "last_rows": ("last_observations", LAST_ROWS),
        "times": ("timestamps", ARRAY),
        "carried": ("carried_states", ARRAY),
        "seen": ("rule_inputs", ARRAY),
    },
    optional={"steps": Nullable(ARRAY), "arms": Nullable(ARRAY)},
)
