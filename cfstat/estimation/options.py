"""Validation of the options that intervals and values share."""

from cfstat.core.errors import DataError, require_choice, require_count, require_proportion
from cfstat.data import Panel
from cfstat.estimation.value.scores import ESTIMATORS


def require_interval_options(level: float, draws: int) -> None:
    require_proportion("level", level)
    require_count("draws", draws, minimum=10)


def require_value_options(method: str, gamma: float, horizon: int | None) -> None:
    require_choice("method", method, tuple(ESTIMATORS))
    require_proportion("gamma", gamma, zero=True, one=True)
    if horizon is not None:
        require_count("horizon", horizon)


def require_transitions(panel: Panel, horizon: int | None) -> None:
    """Raise a DataError if `horizon` exceeds 1 and `panel` has one decision a person."""
    if panel.schema.is_single_decision and horizon not in (None, 1):
        raise DataError(f"horizon={horizon} needs transitions, and everyone in this table has one row.")
