"""The rate at which logged actions differ from the recommended ones, and its dependence on the group."""

from dataclasses import replace

import numpy as np

from cfstat import tuning
from cfstat.core.checks import Check, Status
from cfstat.core.errors import format_list
from cfstat.data import Panel
from cfstat.drift.comparison import DriftComparison, create_zero_reference
from cfstat.monitoring.comparisons import (
    SHARE_THRESHOLD,
    ComparisonResult,
    create_inconclusive_check,
    grade_comparisons,
    iterate_between_group_contrasts,
    iterate_overall_contrast,
    iterate_within_group_contrasts,
)
from cfstat.policies import Policy

_CHECK_NAME = "overrides"
_TERM = "share overridden"


def check_overrides(policy: Policy, panel: Panel) -> tuple[Check, list[ComparisonResult]]:
    """Return the check "overrides" of `policy` on the logs in `panel`, and its findings."""
    rows = panel.rows
    worlds = panel.schema.world_labels
    decision_index = rows.decision_rows
    if not len(decision_index):
        return create_inconclusive_check(_CHECK_NAME, "This cannot be checked: the logs hold no action."), []
    recommendation_probability = policy.compute_probabilities(rows)[
        rows.observations.action[decision_index], decision_index
    ]
    if ((recommendation_probability > 0) & (recommendation_probability < 1)).any():
        return create_inconclusive_check(
            _CHECK_NAME, "This cannot be checked: the policy is stochastic, so it may choose any action."
        ), []
    is_overridden = 1 - recommendation_probability
    zeros = np.zeros(len(decision_index), dtype=np.intp)
    regression_inputs = rows.observations.z[decision_index], zeros, np.ones((len(decision_index), 1))
    comparison = DriftComparison(
        create_zero_reference(len(worlds), is_overridden.var()), rows, decision_index, is_overridden, regression_inputs
    )
    rates = [*iterate_overall_contrast(comparison), *iterate_within_group_contrasts(comparison, worlds)]
    findings = [
        ComparisonResult(_TERM, group, f"the {_TERM} {phrase}", contrast, 1.0, SHARE_THRESHOLD, sides)
        for sides, contrasts in ((0, rates), (2, iterate_between_group_contrasts(comparison, worlds)))
        for group, phrase, contrast in contrasts
    ]
    advice = "The decisions taken can then be unfair although the advice is not. Ask why it is set aside."
    check = grade_comparisons(_CHECK_NAME, findings, "No difference between the groups is shown.", advice, against="")
    if not rates:
        return check, findings
    share = rates[0][2].observed
    message = f"The advice was overridden in {100 * share:.1f} of 100 decisions. {check.message}"
    if omitted_groups := [world for code, world in enumerate(worlds) if code not in comparison.groups]:
        message += f" In {format_list(omitted_groups)} there are too few to tell."
    if share > tuning.MAX_OVERRIDE_SHARE and check.status != Status.FAIL:
        check = replace(check, status=Status.WARN)
        message = f"{message} Check that these are this policy's logs."
    return replace(check, message=message), findings
