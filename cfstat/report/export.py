"""Export of an audit as JSON."""

import json
import math
from dataclasses import asdict
from typing import Any

import pandas as pd

from cfstat.io.file_types import JSON_FILE
from cfstat.io.writers import StrPath, check_writable, write_atomically
from cfstat.policies import Policy
from cfstat.policies.explanation import describe_certificate
from cfstat.report import provenance
from cfstat.report.protocols import AuditView
from cfstat.report.tables import AuditTables

_TABLES = ("estimates", "checks", "comparisons", "data", "cf_by_time", "cf_by_pair", "cf_by_group", "group_differences")


def export_json(audit: AuditView, path: StrPath | None) -> str:
    """Return `audit` as strict JSON, and write it to `path` unless that is None."""
    if path is not None:
        check_writable(path, JSON_FILE)
    tables = AuditTables(audit)
    content = {
        "verdicts": audit.verdicts,
        "reasons": audit.reasons,
        **{name: _to_records(tables[name]) for name in _TABLES},
        "floors": {name: fairness.floor for name, fairness in audit.fairness.items()},
        "cumulative": _to_records(tables["cumulative"]),
        "cf_by_action": _to_records(tables["cf_by_action"]),
        "hidden_bias": _to_records(tables["hidden_bias"]),
        "resolving": list(audit.panel.schema.resolving),
        "options": {name: _to_json_value(value) for name, value in asdict(audit.options).items()},
        "value_doubts": {name: list(value.doubts) for name, value in audit.values.items()},
        "policy_notes": {
            name: describe_certificate(policy) for name, policy in audit.policies.items() if isinstance(policy, Policy)
        },
        "repairs": audit.repairs,
        "notes": list(audit.panel.notes),
        "horizon": audit.horizon,
        "hidden_groups": [_to_json_value(group) for group in tables.suppressed_groups],
        "data_sha256": provenance.compute_data_hash(audit.panel),
        "versions": provenance.get_versions(),
    }
    text = json.dumps(content, indent=2, allow_nan=False) + "\n"
    if path is not None:
        write_atomically(path, text.encode())
    return text


def _to_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    return [{name: _to_json_value(value) for name, value in row.items()} for row in table.to_dict("records")]


def _to_json_value(value: Any) -> Any:
    """Return `value` as a Python scalar, or None for NaN and infinity, which JSON lacks."""
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
