"""The result type of `monitor`."""

from dataclasses import dataclass

import pandas as pd

from cfstat.core.checks import Status
from cfstat.core.errors import format_list
from cfstat.core.results import TIDY_COLUMNS, Result
from cfstat.data.disclosure import format_count
from cfstat.io.writers import StrPath
lazy from cfstat.report.monitoring import write_page

COLUMNS = ["check", "term", "group", "expected", "observed", *TIDY_COLUMNS[1:], "p_value"]


@dataclass(frozen=True, eq=False, repr=False)
class Monitoring(Result):
    """What the logs of a deployed policy show. Made by `monitor`. It holds no ids or rows.

    Attributes
    ----------
    checks : DataFrame
        One row for each check, with the columns of `Audit.checks`. Besides "pass", "warn" and "fail", the `status` may
        be "inconclusive": there are too few to tell, or the check cannot be made, as the `message` says.
    method : str
        That of the policy.
    people : int
        In the logs.

    Examples
    --------
    >>> import cfstat
    >>> design = cfstat.linear_design()
    >>> policy = cfstat.fit_policy(cfstat.simulate(design, people=300, seed=0), tolerance=None)
    >>> set(cfstat.monitor(policy, cfstat.simulate(design, people=2, policy=policy)).checks["status"])
    {'inconclusive'}
    """

    checks: pd.DataFrame
    method: str
    people: int
    _table: pd.DataFrame
    _accepted: str = ""  # the sentence that names the resolving variables

    @property
    def alarm(self) -> bool:
        """Whether any check failed."""
        return bool(self._find_checks(Status.FAIL))

    def tidy(self) -> pd.DataFrame:
        """One row for each comparison: its `check`, `term` and `group`, and what was `expected` and `observed`.

        The `estimate` is their difference, or where nothing is expected, what was observed. Its 95% interval and its
        `p_value` make no allowance for the number of comparisons, as the checks do.
        """
        return self._table.copy()

    def to_html(self, path: StrPath, *, title: str | None = None) -> None:
        """Write one page, which needs neither a network nor JavaScript, and shows no id and no small cell.

        Parameters
        ----------
        path : str or path
        title : str, optional
        """
        write_page(path, title, self._format_headline(), self._format_scope(), self.checks, self._table)

    def _find_checks(self, status: str) -> list[str]:
        """Return the names of the checks that have this `status`."""
        return list(self.checks.loc[self.checks["status"] == status, "check"])

    def _format_headline(self) -> str:
        if self.alarm:
            return "Alarm: this policy needs attention."
        if len(self._find_checks(Status.INCONCLUSIVE)) == len(self.checks):
            return "No verdict: there are too few to tell."
        reasons = ["there is a warning"] * bool(self._find_checks(Status.WARN))
        reasons += ["these logs cannot answer every question"] * bool(self._find_checks(Status.INCONCLUSIVE))
        return f"No alarm, but {', and '.join(reasons)}." if reasons else "No alarm: the logs show nothing amiss."

    def _format_scope(self) -> str:
        person_count = format_count(self.people)
        return (
            f"The logs of {person_count} people, under a policy of the method {self.method!r}. {self._accepted}".strip()
        )

    def _format_summary_lines(self) -> list[str]:
        failed = f" It failed {format_list(self._find_checks('fail'))}." * self.alarm
        lines = (f"{row.check} ({row.status}): {row.message}" for row in self.checks.itertuples())
        return [self._format_headline() + failed, self._format_scope(), *lines]
