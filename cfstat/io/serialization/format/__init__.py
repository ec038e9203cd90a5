"""The schema of a saved file, as specified in docs/saved-files.md.

The keys are part of the format. When a class or field is renamed or moved, update the Python name and keep the key.
"""

from typing import Any

from cfstat import __version__
from cfstat.core.errors import DataError, format_list
from cfstat.io.serialization.codecs import TEXT, Codec, CodecScope, ListOf, read_key
from cfstat.io.serialization.format.data import SCHEMA
from cfstat.io.serialization.format.history import HISTORY
from cfstat.io.serialization.format.policy import POLICY
from cfstat.io.serialization.format.transitions import TRANSITIONS
from cfstat.policies import History, Policy
from cfstat.transitions import TransitionFit

SavedObject = TransitionFit | Policy | History

# Valid entries of "requires". Every key that affects decisions has an entry, so an older reader cannot ignore it.
_SCHEMA_REQUIREMENTS = {
    "context": "context",
    "parents": "parents",
    "resolving": "resolving",
    "single_decision": "is_single_decision",
    "implied": "implied",
    "fixed_arms": "has_fixed_arms",
    "stage_actions": "stage_actions",
}
SUPPORTED_FEATURES: frozenset[str] = frozenset({"stages", *_SCHEMA_REQUIREMENTS})
_ROOT_CODECS: dict[str, tuple[type, Codec]] = {
    "transitions": (TransitionFit, TRANSITIONS),
    "policy": (Policy, POLICY),
    "history": (History, HISTORY),
}


class UnsupportedFileError(DataError):
    """Raised for a valid file that requires a feature this version does not support."""


def serialise_object(saved: SavedObject) -> dict[str, Any]:
    """Return `saved` as a nested dict of JSON values and arrays."""
    scope = CodecScope(None if isinstance(saved, History) else saved.schema)
    data = {} if scope.schema is None else {"data": SCHEMA.write(scope.schema, scope)}
    content = {key: codec.write(saved, scope) for key, (cls, codec) in _ROOT_CODECS.items() if isinstance(saved, cls)}
    requires = ["stages"] if isinstance(saved, Policy) and saved.horizon is not None else []
    fit = saved.transitions if isinstance(saved, Policy) else None
    schemas = [schema for schema in (scope.schema, fit and fit.schema) if schema is not None]
    requires += [key for key, name in _SCHEMA_REQUIREMENTS.items() if any(getattr(schema, name) for schema in schemas)]
    return {"cfstat": __version__, "requires": requires} | data | content


def deserialise_objects(description: dict[str, Any]) -> list[Any]:
    """Deserialize `description`, and return every object in it, components first and the root last."""
    scope = CodecScope()
    if unknown := sorted(set(read_key(description, "requires", ListOf(TEXT), scope)) - SUPPORTED_FEATURES):
        raise UnsupportedFileError(
            f"it requires {format_list(unknown)}, which this cfstat ({__version__}) lacks. Upgrade cfstat."
        )
    root_keys = [key for key in _ROOT_CODECS if key in description]
    if len(root_keys) != 1:
        raise DataError(f"The file has root keys {root_keys}; expected exactly one fit, policy or history.")
    if root_keys != ["history"]:
        scope.schema = read_key(description, "data", SCHEMA, scope)
    read_key(description, root_keys[0], _ROOT_CODECS[root_keys[0]][1], scope)
    return scope.loaded_objects
