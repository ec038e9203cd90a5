"""Migration from format 1, a flat list of objects and their fields, to the nested description of format 2."""

from typing import Any

from cfstat.io.serialization.arrays import get_entry
from cfstat.io.serialization.migrations.common import Format1Record, migrate_schema
from cfstat.io.serialization.migrations.policy import migrate_policy
from cfstat.io.serialization.migrations.transitions import migrate_transitions


def migrate_format_1(description: dict[str, Any]) -> dict[str, Any]:
    """Convert the format-1 `description` to format 2."""
    objects: list[Format1Record] = []

    def resolve_references(value: Any) -> Any:
        if isinstance(value, list):
            return [resolve_references(item) for item in value]
        return get_entry(objects, value["object"]) if isinstance(value, dict) else value

    for entry in description["objects"]:  # an object references only earlier objects
        objects.append(
            Format1Record(
                {name: resolve_references(value) for name, value in entry["fields"].items()}, type=entry["class"]
            )
        )
    root = objects[-1]
    content = {"policy": migrate_policy, "transitions": migrate_transitions}[root["type"]](root)
    return {"requires": [], "data": migrate_schema(root["schema"]), root["type"]: content}
