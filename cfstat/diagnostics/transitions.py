"""The public function that checks a transition model's assumptions."""

from typing import Any

import pandas as pd

from cfstat.core.checks import build_check_table
from cfstat.core.progress import show_progress
from cfstat.transitions import TransitionFit
from cfstat.transitions.checks.residuals import run_model_checks


@show_progress("Checking")
def check_transitions(fit: TransitionFit, data: Any, *, seed: int = 0) -> pd.DataFrame:
    """Check a transition model's assumptions on a table.

    Parameters
    ----------
    fit : TransitionFit
        If it is cross-fitted, the first fold's model is checked.
    data : Panel or DataFrame
    seed : int

    Returns
    -------
    DataFrame
        One row for each check: its `status` ("pass", "warn" or "fail"), a `message` that says what to do, the `size`
        of the departure and its `limit`, and whether a failure is `decisive` for a verdict.

    Examples
    --------
    >>> import cfstat
    >>> trial = cfstat.simulate(cfstat.root_design(), people=500, seed=0)
    >>> linear_fit = cfstat.fit_transitions("~ state + action + z", trial, noise="additive")
    >>> cfstat.check_transitions(linear_fit, trial).set_index("check").loc["residual mean", "status"]
    'fail'
    """
    return build_check_table(run_model_checks(fit.compute_residuals(data, seed)))
