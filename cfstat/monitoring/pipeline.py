"""The entry point `monitor`, which runs every check on a batch of logs."""

from typing import Any

import pandas as pd

from cfstat.core.checks import build_check_table
from cfstat.core.errors import DataError, require_count, require_proportion
from cfstat.core.progress import show_progress
from cfstat.data import Panel, encode_panel
from cfstat.data.description import format_accepted_differences
from cfstat.monitoring.drift_checks import run_drift_checks
from cfstat.monitoring.fairness import check_fairness
from cfstat.monitoring.labels import exclude_unseen_labels
from cfstat.monitoring.overrides import check_overrides
from cfstat.monitoring.result import COLUMNS, Monitoring
from cfstat.policies import Policy


@show_progress("Monitoring")
def monitor(
    policy: Policy, data: Any, *, tolerance: float | None = None, new: Any = False, draws: int = 100, seed: int = 0
) -> Monitoring:
    """Check the logs of a deployed policy for deviations from its training table.

    It checks the inputs, the residuals, the overrides, the outcomes and the CF metric. The policy's own actions,
    and the states that they lead to, do not count as drift. If nothing has changed, at most 5 batches in 100 fail any.

    Parameters
    ----------
    policy : Policy
    data : Panel or DataFrame
        Each person's rows from their first, with the actions that were really taken. Rewards are optional. People
        who hold a label that the training table lacks are excluded, and reported by a further check, "labels".
    tolerance : float, optional
        The CF metric above which its check fails; by default the one that the policy was held to. If there is neither,
        that check can only warn.
    new : bool or list of ids
        As for `Policy.predict`.
    draws : int
        Resamples of people, for the CF metric.
    seed : int

    Returns
    -------
    Monitoring

    Raises
    ------
    DataError
        If the training data rule out a number, if everyone has an unseen label, or if first rows are absent.

    Examples
    --------
    >>> import cfstat
    >>> design = cfstat.linear_design()
    >>> policy = cfstat.fit_policy(cfstat.simulate(design, people=300, seed=0), tolerance=None)
    >>> cfstat.monitor(policy, cfstat.simulate(design, people=200, policy=policy, seed=1), draws=20).alarm
    False
    """
    if not isinstance(policy, Policy):
        raise DataError(f"monitor() takes a Policy as `policy` and its logs as `data`; got a {type(policy).__name__}.")
    if tolerance is not None:
        require_proportion("tolerance", tolerance, zero=True)
    require_count("draws", draws, minimum=10)
    require_count("seed", seed, minimum=0)
    data, exclusion = exclude_unseen_labels(data, policy.schema)
    # Whole histories are required even if the policy reads none, since first rows are compared with first rows.
    panel = policy.domain.validate_panel(encode_panel(data, policy.schema), new)
    policy.require_supported_rows(panel, panel.rows.step, panel.rows.observations.time)
    if policy.schema.cluster is not None and panel.rows.cluster is None and not isinstance(data, Panel):
        raise DataError(
            f"The training table was clustered by {policy.schema.cluster!r}, and the logs have no such column. Add it, "
            "since without it chance differences between clusters would look like drift."
        )
    *drifts, outcomes = run_drift_checks(policy, panel, seed)
    tested = (*drifts, check_overrides(policy, panel), outcomes)
    results = [(check, [finding.to_record() for finding in findings]) for check, findings in tested]
    results.append(check_fairness(policy, panel, tolerance, draws, seed))
    table = pd.DataFrame([{"check": check.check} | row for check, rows in results for row in rows], columns=COLUMNS)
    # The training table has no expected override rate.
    table.loc[table["check"] == "overrides", "expected"] = float("nan")
    table = table.astype(dict.fromkeys(COLUMNS[3:], float))
    checks = [check for check, _ in results]
    if exclusion is not None:
        upper_limits = table[table["check"] == "cf_metric"].groupby("check")["conf_high"].max()
        checks = [exclusion.qualify_check(check, upper_limits.get(check.check)) for check in checks]
        checks.append(exclusion.to_check())
    return Monitoring(
        build_check_table(checks), policy.method, panel.rows.people, table, format_accepted_differences(panel.schema)
    )
