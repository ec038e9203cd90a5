"""Codecs for a table's column roles, labels, time settings and training domain."""

from dataclasses import dataclass
from typing import Any

from cfstat.data.fingerprint import CountSketch
from cfstat.data.history_features import ACTION_SOURCE, ROW_SOURCE, HistoryFeature, HistoryFeatures
from cfstat.data.schema import Schema, Variable
from cfstat.data.time_index import TimeIndex
from cfstat.data.validation.domain import ColumnBounds, TrainingDomain
from cfstat.data.validation.entry import EntryContrast
from cfstat.io.serialization.codecs import (
    ARRAY,
    BOOLEAN,
    INTEGER,
    LABEL,
    NUMBER,
    TEXT,
    Codec,
    CodecScope,
    Converted,
    ListOf,
    Nullable,
    Record,
    TextOr,
    TupleOf,
    read_key,
    require_type,
)

_LABELS = ListOf(LABEL)
VARIABLE = Record(Variable, {"name": TEXT, "labels": Nullable(_LABELS), "ordered": BOOLEAN})
TIME_INDEX = Record(
    TimeIndex,
    {"step": ("increment", NUMBER), "unit": TEXT},
    optional={
        "visits": ("visit_names", ListOf(TEXT)),
        "weekdays": ListOf(INTEGER),
        "windows": ListOf(TupleOf(NUMBER, NUMBER, NUMBER)),
        "rounds": ("is_rounded", BOOLEAN),
    },
)
SCHEMA = Record(
    Schema,
    {
        "id": TEXT,
        "t": TEXT,
        "z": ListOf(TEXT),
        "states": ListOf(VARIABLE),
        "covariates": ListOf(VARIABLE),
        "action": TEXT,
        "reward": TEXT,
        "terminal": Nullable(TEXT),
        "levels": ListOf(_LABELS),
        "merged_levels": ListOf(TupleOf(_LABELS, INTEGER)),
        "actions": _LABELS,
        "allowed_by_column": ("availability", ListOf(TupleOf(INTEGER, TEXT))),
        "allowed_by_rule": ("rules", ListOf(TupleOf(INTEGER, TEXT))),
        "timing": TEXT,
        "clock": ("time_index", TIME_INDEX),
    },
    optional={
        "cluster": Nullable(TEXT),
        "weights": Nullable(TEXT),
        "terminal_reward": Nullable(NUMBER),
        "na": ListOf(TupleOf(TEXT, _LABELS)),
        "real": ListOf(TupleOf(TEXT, _LABELS)),
        "context": ListOf(TEXT),
        "parents": ListOf(TupleOf(TEXT, ListOf(TEXT))),
        "resolving": ListOf(TEXT),
        "single_decision": ("is_single_decision", BOOLEAN),
        "implied": ListOf(TEXT),
        "fixed_arms": ("has_fixed_arms", BOOLEAN),
        "stage_actions": ListOf(ListOf(INTEGER)),
        "stage_origin": Nullable(NUMBER),
    },
)
COLUMN_BOUNDS = Record(
    ColumnBounds,
    {"column": ("name", TEXT)}
    | {
        "median": NUMBER,
        "low": NUMBER,
        "high": NUMBER,
        "fall": ("low_slope", NUMBER),
        "rise": ("high_slope", NUMBER),
        "code_low": ("sentinel_low", NUMBER),
        "code_high": ("sentinel_high", NUMBER),
    },
)
ENTRY_CONTRAST = Record(
    EntryContrast,
    dict.fromkeys(("level", "column", "sign", "first_count"), INTEGER)
    | dict.fromkeys(("threshold", "first_share", "later_share"), NUMBER),
)
DOMAIN = Record(
    TrainingDomain,
    {
        "fences": ("column_bounds", ListOf(COLUMN_BOUNDS)),
        "follow_up": INTEGER,
        "last_time": NUMBER,
        "enrolment_end": NUMBER,
        "late_entries": ListOf(NUMBER),
    },
    optional={"max_entry_time": NUMBER, "entry_contrasts": ListOf(ENTRY_CONTRAST)},
)
SKETCH = Record(CountSketch, {"scales": ARRAY, "buckets": ARRAY, "decisions": ("squared_norm", NUMBER)})

_SOURCES = {"action": ACTION_SOURCE, "rows": ROW_SOURCE}
_SOURCE = Converted(
    TextOr(INTEGER),
    lambda source: next((name for name, code in _SOURCES.items() if code == source), source),
    lambda stored: _SOURCES[stored] if isinstance(stored, str) else stored,
)
HISTORY_FEATURE = Record(
    HistoryFeature, {"function": TEXT, "of": ("source", _SOURCE), "label": ("code", INTEGER), "span": NUMBER}
)
HISTORY_FEATURES = Record(HistoryFeatures, {"summaries": ("history_terms", ListOf(HISTORY_FEATURE))})


@dataclass(frozen=True)
class Section:
    """A fit or policy with its lists of shared components. It has a "data" key only if its schema differs."""

    codec: Codec

    def write(self, value: Any, scope: CodecScope) -> Any:
        section_scope = CodecScope(value.schema)
        # Compare repr(): equal schemas may still differ in cluster, weights or label types.
        data = (
            {}
            if repr(section_scope.schema) == repr(scope.schema)
            else {"data": SCHEMA.write(section_scope.schema, section_scope)}
        )
        return data | self.codec.write(value, section_scope) | section_scope.shared_lists

    def read(self, node: Any, scope: CodecScope) -> Any:
        schema = read_key(node, "data", SCHEMA, scope) if "data" in require_type(node, dict) else scope.schema
        return self.codec.read(node, CodecScope(schema, scope.loaded_objects, shared_lists=node))
