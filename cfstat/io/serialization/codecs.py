"""Codecs that declare the file format. Each one serializes a value, and deserializes it with a type check."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from cfstat.core.errors import DataError
from cfstat.io.serialization.arrays import get_entry


@dataclass
class CodecScope:
    """Serialization state shared by the components of one fit or policy."""

    schema: Any = None
    # every deserialized object, components first, for validation
    loaded_objects: list[Any] = field(default_factory=list)
    shared_lists: dict[str, Any] = field(default_factory=dict)  # serialized shared components, by list name
    # cache of shared components (reading) or indices (writing)
    shared_cache: dict[tuple[str, int], Any] = field(default_factory=dict)


class Codec(Protocol):
    """Converts between a Python value and its JSON-compatible node."""

    def write(self, value: Any, scope: CodecScope) -> Any: ...

    def read(self, node: Any, scope: CodecScope) -> Any: ...


class WrongTypeError(Exception):
    """Raised by a codec for a node of the wrong type; `read_key` converts it to a DataError that names the key."""


def require_type(node: Any, *types: type) -> Any:
    """Return `node` if it is an instance of one of `types`; otherwise raise WrongTypeError."""
    if not isinstance(node, types):
        raise WrongTypeError
    return node


class Primitive:
    """A value of one of `types`, stored unchanged."""

    def __init__(self, *types: type) -> None:
        self._types = types

    def write(self, value: Any, scope: CodecScope) -> Any:
        return value

    def read(self, node: Any, scope: CodecScope) -> Any:
        if float in self._types and str not in self._types and isinstance(node, int) and abs(node) >= 2**63:
            raise WrongTypeError
        return require_type(node, *self._types)


TEXT = Primitive(str)
INTEGER = Primitive(int)
NUMBER = Primitive(int, float)
ARRAY = Primitive(np.ndarray)
BOOLEAN = Primitive(bool, int)
LABEL = Primitive(str, int, float)


@dataclass(frozen=True)
class Nullable:
    """An optional value, stored with `codec` or as null."""

    codec: Codec

    def write(self, value: Any, scope: CodecScope) -> Any:
        return None if value is None else self.codec.write(value, scope)

    def read(self, node: Any, scope: CodecScope) -> Any:
        return None if node is None else self.codec.read(node, scope)


@dataclass(frozen=True)
class ListOf:
    """A variable-length tuple, stored as a list with `codec` applied to each item."""

    codec: Codec

    def write(self, value: Any, scope: CodecScope) -> Any:
        return [self.codec.write(item, scope) for item in value]

    def read(self, node: Any, scope: CodecScope) -> Any:
        return tuple(self.codec.read(item, scope) for item in require_type(node, list))


class TupleOf:
    """A fixed-length tuple, stored as a list with one codec per item."""

    def __init__(self, *codecs: Codec) -> None:
        self._codecs = codecs

    def write(self, value: Any, scope: CodecScope) -> Any:
        return [codec.write(item, scope) for codec, item in zip(self._codecs, value, strict=True)]

    def read(self, node: Any, scope: CodecScope) -> Any:
        if len(require_type(node, list)) != len(self._codecs):
            raise WrongTypeError
        return tuple(codec.read(item, scope) for codec, item in zip(self._codecs, node))


@dataclass(frozen=True)
class TextOr:
    """A string, stored unchanged, or any other value, stored with `codec`."""

    codec: Codec

    def write(self, value: Any, scope: CodecScope) -> Any:
        return value if isinstance(value, str) else self.codec.write(value, scope)

    def read(self, node: Any, scope: CodecScope) -> Any:
        return node if isinstance(node, str) else self.codec.read(node, scope)


@dataclass(frozen=True)
class Converted:
    """A value that is converted by `serialise` before writing and by `deserialise` after reading."""

    codec: Codec
    serialise: Callable[[Any], Any]
    deserialise: Callable[[Any], Any]

    def write(self, value: Any, scope: CodecScope) -> Any:
        return self.codec.write(self.serialise(value), scope)

    def read(self, node: Any, scope: CodecScope) -> Any:
        return self.deserialise(self.codec.read(node, scope))


KeyCodecs = dict[str, Codec | tuple[str, Codec]]


class Record:
    """An instance of `cls`, stored as a JSON object. Each key maps to a codec or to a (field name, codec) pair.

    An absent `optional` key leaves its field at the default, and an unknown key is ignored. `derived` lists the fields
    without a key: the schema, fields passed to `read`, and fields that keep their default.
    """

    def __init__(
        self, cls: type, keys: KeyCodecs, optional: KeyCodecs | None = None, derived: tuple[str, ...] = ()
    ) -> None:
        self.cls = cls
        self.derived = derived
        self._required = tuple(keys)
        all_keys = (keys | (optional or {})).items()
        self.keys = {key: entry if isinstance(entry, tuple) else (key, entry) for key, entry in all_keys}

    def write(self, value: Any, scope: CodecScope) -> dict[str, Any]:
        return {key: codec.write(getattr(value, field_name), scope) for key, (field_name, codec) in self.keys.items()}

    def read(self, node: Any, scope: CodecScope, **field_values: Any) -> Any:
        """Construct the instance from `node` and the derived `field_values`, and register it in `scope`."""
        for key, (field_name, codec) in self.keys.items():
            if key in require_type(node, dict) or key in self._required:
                field_values[field_name] = read_key(node, key, codec, scope)
        if "schema" in self.derived:
            field_values["schema"] = scope.schema
        scope.loaded_objects.append(self.cls(**field_values))
        return scope.loaded_objects[-1]


def read_key(node: Any, key: str, codec: Codec, scope: CodecScope) -> Any:
    """Deserialize `node[key]` with `codec`. Raise DataError if `key` is missing or has the wrong type."""
    if key not in require_type(node, dict):
        raise DataError(f"The required key {key!r} is missing.")
    try:
        return codec.read(node[key], scope)
    except WrongTypeError:
        raise DataError(f"The key {key!r} holds the wrong type of value: {repr(node[key])[:60]}.") from None


class TaggedUnion:
    """A tagged union of records, discriminated by the key "type"."""

    def __init__(self, **records: Record) -> None:
        self.records = records

    def write(self, value: Any, scope: CodecScope) -> Any:
        for name, record in self.records.items():
            if type(value) is record.cls:  # exact type only: a subclass may override behaviour
                return {"type": name} | record.write(value, scope)
        unsupported = getattr(value, "preprocessor", getattr(value, "estimator", value))
        raise DataError(
            f"Cannot save an object that depends on {type(unsupported).__name__}: saved files cannot contain code. "
            "Use pickle, or refit with model='lm' or 'nn' and no Preprocessor."
        )

    def read(self, node: Any, scope: CodecScope) -> Any:
        name = read_key(node, "type", TEXT, scope)
        if name not in self.records:
            raise DataError(f"Unknown type={name[:60]!r}; expected one of {list(self.records)}.")
        return self.records[name].read(node, scope)


@dataclass(frozen=True)
class SharedReference:
    """A component with several owners, stored once in the list `name` and referenced by index."""

    name: str
    codec: Codec

    def write(self, value: Any, scope: CodecScope) -> Any:
        key = (self.name, id(value))
        entries = scope.shared_lists.setdefault(self.name, [])
        if key not in scope.shared_cache:
            entries.append(self.codec.write(value, scope))
            scope.shared_cache[key] = len(entries) - 1
        return scope.shared_cache[key]

    def read(self, node: Any, scope: CodecScope) -> Any:
        entry = get_entry(scope.shared_lists.get(self.name, []), node)
        if (self.name, node) not in scope.shared_cache:
            scope.shared_cache[self.name, node] = self.codec.read(entry, scope)
        return scope.shared_cache[self.name, node]
