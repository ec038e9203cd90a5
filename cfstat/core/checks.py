"""One check, and the rule by which its status follows from the size and the p-value of a deviation."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np
import pandas as pd

from cfstat import tuning


class Status(StrEnum):
    PASS = "pass"
    WARN = "warn"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"  # in monitoring: too few people to tell

    @property
    def severity(self) -> int:
        """0 for a pass or an inconclusive check, 1 for a warning and 2 for a failure."""
        return {Status.WARN: 1, Status.FAIL: 2}.get(self, 0)


@dataclass(frozen=True)
class Check:
    """A check that fails if `size` is shown to exceed `limit`. If it is `decisive`, a failure prevents "fair"."""

    check: str
    status: Status
    message: str
    size: float
    limit: float
    decisive: bool
    policies: tuple[str, ...] = ()  # the policies that a failure applies to; empty for all
    column: str = ""  # the state with the worst deviation, if one can be named
    failed_columns: tuple[str, ...] = ()  # every state with a deviation that fails


class Deviation(NamedTuple):
    size: float
    p_value: float
    location: str
    column: str = ""


def grade_check(
    name: str,
    deviations: list[Deviation],
    limit: float,
    measure: str,
    advice: str,
    decisive: bool = True,
    fail_level: float | None = None,
) -> Check:
    """Return the check of the worst of `deviations`, with Bonferroni's correction for their number.

    It fails if a size exceeds `limit` and its p-value is under `fail_level`, and warns at half of `limit`. `measure`
    is a format string for the size, and `advice` is appended unless the check passes. `fail_level` defaults to
    `tuning.CHECK_FAILURE_LEVEL`.
    """

    def grade_deviation(deviation: Deviation) -> Status:
        p_value = deviation.p_value * len(deviations)
        fails = deviation.size > limit and p_value < (fail_level or tuning.CHECK_FAILURE_LEVEL)
        return get_status(fails, deviation.size > limit / 2 and p_value < tuning.CHECK_WARNING_LEVEL)

    if not deviations:
        return Check(name, Status.PASS, "These data have nothing for this check to look at.", 0.0, limit, decisive)
    worst = max(deviations, key=lambda deviation: (grade_deviation(deviation).severity, deviation.size))
    finding = f"{measure.format(worst.size)} ({worst.location}; the limit is {limit:g})"
    if (status := grade_deviation(worst)) == Status.PASS:
        reason = "which chance can explain" if worst.size > limit / 2 else "which is small"
        return Check(name, status, f"{finding}, {reason}. Nothing to do.", worst.size, limit, decisive)
    failed_columns = dict.fromkeys(item.column for item in deviations if grade_deviation(item) == Status.FAIL)
    return Check(
        name, status, f"{finding}. {advice}", worst.size, limit, decisive, (), worst.column, (*failed_columns,)
    )


def get_status(fails: bool | np.bool_, warns: bool | np.bool_) -> Status:
    return Status.FAIL if fails else Status.WARN if warns else Status.PASS


def build_check_table(checks: Iterable[Check]) -> pd.DataFrame:
    """Return one row for each check, with its status as plain text."""
    records = [asdict(check) | {"status": str(check.status)} for check in checks]
    return pd.DataFrame(records).drop(columns=["policies", "column", "failed_columns"])
