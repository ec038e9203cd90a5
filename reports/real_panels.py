"""Study of real panels: the checks and verdicts of the default audit of each table in real_tables.py.

python reports/real_panels.py [--jobs 2] writes real_panels.md beside this file.
"""

from typing import Any

import pandas as pd
import studies
from real_tables import TABLES

import cfstat

DATA_CHECKS = ("overlap", "small groups", "covariates by group", "availability by group", "dropout by group")
DATA_CHECKS += ("blanks by group",)


def format_interval(estimate: cfstat.Estimate) -> str:
    return f"{estimate.estimate:.4g} ({estimate.conf_low:.4g} to {estimate.conf_high:.4g})"


def audit_table(name: str) -> list[dict[str, Any]]:
    """Audit the table `name`; return its summary row, which includes the Markdown of its section."""
    panel = TABLES[name]()
    audit = cfstat.audit(panel)
    first_order_fit = cfstat.fit_transitions("auto", panel, history="none")
    first_order_failures = cfstat.check_transitions(first_order_fit, panel).query("status == 'fail' and decisive")[
        "check"
    ]
    blocking = audit.checks.query("status == 'fail' and decisive")["check"]
    policies = [
        {"policy": label, "verdict": audit.verdicts[label], "CF metric": format_interval(audit.fairness[label])}
        | {"value": format_interval(value) + ", in doubt" * bool(value.doubts)}
        for label, value in audit.values.items()
    ]
    flagged_checks = audit.checks.query("status != 'pass'")
    summary_row = {"table": name, "people": f"{panel.rows.people:,}", "rows": f"{len(panel):,}"}
    summary_row["first-order model fails"] = ", ".join(first_order_failures) or "none"
    summary_row["default model fails"] = ", ".join(blocking[~blocking.isin(DATA_CHECKS)]) or "none"
    summary_row["data fail"] = ", ".join(blocking[blocking.isin(DATA_CHECKS)]) or "none"
    lines = [f"- {row.status}: {row.check}. {row.message}" for row in flagged_checks.itertuples()]
    section = [f"## {name}", TABLES[name].__doc__, studies.format_markdown(pd.DataFrame(policies).set_index("policy"))]
    return [summary_row | {"section": "\n\n".join(filter(None, [*section, " ".join(audit.repairs), "\n".join(lines)]))}]


def format_page(results: pd.DataFrame) -> str:
    sections = "\n\n".join(results.pop("section"))
    return f"""# Study of real panels

Written by `python reports/real_panels.py`. Each table gets `cfstat.audit(panel)` with its defaults, under the roles in
[real_tables.py](real_tables.py), which were fixed before any was audited. None was collected to learn a policy, so nothing
here is a finding about wages, schools or medicine.

The table lists the failed checks that block a verdict of "fair". The first-order model is that of `history="none"`. The
default model's are those of the evaluation model and of the fair policy's own model.

{studies.format_markdown(results.set_index("table"))}

{sections}
"""


if __name__ == "__main__":
    arguments = studies.parse_arguments(__doc__, 1)
    studies.write_page(
        "real_panels", format_page(studies.run_study("real_panels", audit_table, list(TABLES), arguments))
    )
