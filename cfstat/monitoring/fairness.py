"""Both CF metrics on the deployed histories, under an evaluation model that is fitted to the logs alone.

The training model cannot detect a change in the effect of z. The logs have no overlap between actions, but a fair
policy needs none: it takes the same actions in every world, so each group's logs identify their transitions.
"""

from typing import Any

import numpy as np

from cfstat.core.checks import Check, Status
from cfstat.core.errors import DataError, format_list
from cfstat.core.results import TIDY_COLUMNS
from cfstat.data import Panel
from cfstat.data.schema import Label
from cfstat.diagnostics.coverage import check_availability
from cfstat.diagnostics.proxies import ProxyDiagnostics
from cfstat.diagnostics.verdicts import Violation, find_step_violation, find_violation
from cfstat.drift.baseline import has_enough_people
from cfstat.estimation.audited_policy import AuditedPolicy, list_transition_fits
from cfstat.estimation.evaluation_model import EvaluationModel
from cfstat.estimation.fairness.on_data import estimate_fairness_on_data
from cfstat.estimation.fairness.rates import MIN_RATE_RATIO
from cfstat.estimation.fairness.result import (
    Disagreement,
    Fairness,
    describe_rate_gap,
    select_headline_metric,
    select_rate_gaps,
)
from cfstat.limits import MIN_CLUSTERS
from cfstat.monitoring.comparisons import OVERALL_LABEL, SMALL_SAMPLE_MESSAGE, create_inconclusive_check
from cfstat.policies import Policy
from cfstat.transitions.fitting import require_levels

_CHECK_NAME = "cf_metric"
DEFAULT_TOLERANCE = 0.05  # as in fit_policy; a policy fitted without a tolerance can only get a warning


def check_fairness(
    policy: Policy, panel: Panel, tolerance: float | None, draws: int, seed: int
) -> tuple[Check, list[dict[str, Any]]]:
    """Return the check "cf_metric" of `policy` on the logs in `panel`, and its rows for `Monitoring.tidy`."""
    rows = panel.rows
    schema = panel.schema
    audited = [AuditedPolicy.from_policy(policy, panel, seed)]
    if tolerance is None and policy.search_specification is not None:
        tolerance = policy.search_specification.tolerance
    limit = DEFAULT_TOLERANCE if tolerance is None else tolerance
    person = rows.person[rows.decision_rows]
    small_groups = [
        world
        for code, world in enumerate(schema.world_labels)
        if not has_enough_people(rows, person[rows.level[person] == code])
    ]
    if len(small_groups) > len(schema.world_labels) - 2 or rows.sampling_design.unit_count < MIN_CLUSTERS:
        return create_inconclusive_check(_CHECK_NAME, SMALL_SAMPLE_MESSAGE), []
    if audited[0].is_input_independent:
        message = "The policy reads nothing about a person, so its advice is the same in every group."
        return Check(_CHECK_NAME, Status.PASS, message, 0.0, limit, True), _build_rows(
            [dict.fromkeys(TIDY_COLUMNS[1:], 0.0)] * 2
        )
    try:
        require_levels(panel)
        evaluation_model = EvaluationModel(rows, schema, list_transition_fits(audited), seed, rewards=False)
        fairness = estimate_fairness_on_data(evaluation_model, audited, draws, 0.95)[0]
    except DataError as error:
        return create_inconclusive_check(
            _CHECK_NAME, f"Too few to tell, since the logs cannot be modelled. {error}"
        ), []
    intervals = [_select_interval(metric, small_groups) for metric in (fairness, fairness.cumulative)]
    is_cumulative = select_headline_metric(fairness, limit) is not fairness
    if intervals[is_cumulative]["conf_high"] <= limit < intervals[not is_cumulative]["conf_high"]:
        is_cumulative = not is_cumulative  # the headline was selected with the worlds of small_groups
    headline_interval = intervals[is_cumulative]
    failed_checks = [check.check for check in evaluation_model.checks if check.status == Status.FAIL and check.decisive]
    status, explanation = _grade_metric(
        headline_interval, find_violation(fairness, limit, small_groups), limit, tolerance is not None, failed_checks
    )
    if status == Status.PASS:
        proxies = ProxyDiagnostics(rows, schema, evaluation_model.model, {policy.method: audited[0]}, limit, seed)
        data_checks = [proxies.create_check(), check_availability(rows, schema)]
        doubts = [check.message for check in data_checks if check.status == Status.FAIL and check.decisive]
        doubts += _describe_unresolved_gaps(fairness, limit, small_groups)
        if doubts:
            status = Status.INCONCLUSIVE
            explanation = " ".join([explanation, "But that does not show the policy to be fair.", *doubts])
    floor = (fairness.cumulative if is_cumulative else fairness).floor
    message = f"{_describe_estimate(headline_interval, floor)} {explanation}"
    message += f" In {format_list(small_groups)} there are too few to tell." * bool(small_groups)
    return Check(_CHECK_NAME, status, message, headline_interval["estimate"], limit, True), _build_rows(intervals)


def _select_interval(metric: Disagreement, small_groups: list[Label]) -> dict[str, float]:
    """Return the estimate and interval without `small_groups`, in whose worlds the bootstrap cannot show the error."""
    if not small_groups:
        return metric.numbers()
    pairs = metric.by_pair[~metric.by_pair[["level", "other_level"]].isin(small_groups).any(axis=1)]
    interval = {name: float(pairs.loc[pairs["estimate"].idxmax(), name]) for name in metric.numbers()}
    return interval | {"conf_high": float(pairs["conf_high"].max())}


def _describe_unresolved_gaps(fairness: Fairness, limit: float, small_groups: list[Label]) -> list[str]:
    """Return a sentence for each finding that prevents a pass although `find_violation` returned None."""
    gaps = select_rate_gaps(fairness.by_action, "lower")
    gaps = gaps[(gaps["ratio"] < MIN_RATE_RATIO) & ~gaps[["world", "against"]].isin(small_groups).any(axis=1)]
    sentences = [describe_rate_gap(gap) for gap in gaps.head(1).itertuples()]
    if find_step_violation(fairness, limit):
        sentences.append("The metric exceeds the tolerance at one step, possibly only in the world of a small group.")
    return sentences


def _describe_estimate(interval: dict[str, float], floor: float) -> str:
    estimate, low, high = (f"{100 * interval[name]:.1f}" for name in ("estimate", "conf_low", "conf_high"))
    if interval["conf_low"] <= 0:
        return f"It is not shown that any advice would change in another group; at most {high} in 100 would."
    return (
        f"In another group, {estimate} of 100 decisions would have had other advice (95% interval {low} to {high}; "
        f"estimation error alone would give {100 * floor:.1f})."
    )


def _grade_metric(
    interval: dict[str, float], violation: Violation | None, limit: float, is_bounded: bool, failed_checks: list[str]
) -> tuple[Status, str]:
    """Return the status and its explanation. Only a policy that was held to a tolerance (`is_bounded`) can fail."""
    tolerance = f"tolerance of {100 * limit:g} in 100"
    caveat = (
        f" The model of the logs failed {format_list(failed_checks, len(failed_checks))}, so the size is in doubt."
        * bool(failed_checks)
    )
    if violation is not None:
        finding = f"That is above the {tolerance}." if interval["conf_low"] > limit else violation.description
        if is_bounded:
            return Status.FAIL, f"{finding} Fit the policy again on recent data, and audit it.{caveat}"
        return Status.WARN, f"{finding} But this policy was held to no tolerance.{caveat}"
    if failed_checks:
        return Status.INCONCLUSIVE, caveat.strip()
    if interval["conf_high"] > limit:
        return Status.INCONCLUSIVE, f"There are too few to tell whether it is within the {tolerance}."
    return Status.PASS, f"That is within the {tolerance}."


def _build_rows(metrics: list[dict[str, float]]) -> list[dict[str, Any]]:
    return [
        {"term": term, "group": OVERALL_LABEL, "expected": np.nan, "observed": interval["estimate"]} | interval
        for term, interval in zip(("CF metric", "cumulative CF metric"), metrics)
    ]
