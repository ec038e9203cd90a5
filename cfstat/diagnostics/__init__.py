"""Checks of the assumptions, sensitivity analyses and verdicts. They return tables; drawing is done elsewhere."""

from cfstat.diagnostics.transitions import check_transitions

__all__ = ["check_transitions"]
