"""An audit as plain text."""

import pandas as pd

from cfstat.core.checks import Status
from cfstat.core.errors import format_list
from cfstat.core.results import format_table
from cfstat.data.description import format_accepted_differences
from cfstat.estimation.value.follow_up import format_closed_times_note
from cfstat.report.protocols import AuditView


def describe_verdicts(audit: AuditView) -> list[str]:
    """Return a heading, and a line with each policy's verdict and reason."""
    heading = f"Audit of {audit.panel.rows.people:,} people, at a tolerance of {audit.options.tolerance:g}"
    accepted = filter(None, [format_accepted_differences(audit.panel.schema)])
    verdicts = (f"{name}: {verdict}. {audit.reasons[name]}" for name, verdict in audit.verdicts.items())
    return [heading, *accepted, *verdicts]


def format_summary(audit: AuditView) -> str:
    """Return the text of `Audit.summary`."""
    estimates = audit.estimates
    if not audit.panel.schema.is_single_decision:
        order = list(audit.policies).index
        estimates = pd.concat([estimates, audit.cumulative.assign(metric="cumulative")])
        estimates = estimates.sort_values("policy", key=lambda names: names.map(order), kind="stable")
    open_checks = audit.checks[audit.checks["status"] != Status.PASS]
    notes = [f"{row.status}: {row.check}. {row.message}" for row in open_checks.itertuples()] or ["Every check passed."]
    notes += [f"evaluation model: {sentence}" for sentence in audit.repairs]
    notes += [f"note: {note}" for note in audit.panel.notes]
    return "\n".join([*describe_verdicts(audit), "", *_describe_values(audit), format_table(estimates), "", *notes])


def _describe_values(audit: AuditView) -> list[str]:
    """Return lines that say what the values measure, and which are in doubt."""
    panel = audit.panel
    if not audit.values:
        return ["The table has no reward, so no policy is valued."]
    source = "as in the data" if audit.options.horizon is None else "as specified"
    definition = f"Values have a horizon of {audit.horizon:,} ({source}) and a discount of {audit.options.gamma:g}."
    if panel.schema.is_single_decision:
        definition = "A value is the mean reward of one decision."
    lines = [definition + format_closed_times_note(panel.rows, panel.schema)]
    if doubted := [name for name, value in audit.values.items() if value.doubts]:
        doubts = dict.fromkeys(doubt for name in doubted for doubt in audit.values[name].doubts)
        lines.append(f"IN DOUBT: {format_list(doubted, 20)}, whose values failed {format_list(doubts, 20)}.")
    return lines
