"""The rule that maps a policy's metrics and failed checks to "fair", "unfair" or "inconclusive"."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from cfstat.core.errors import format_list
from cfstat.data.schema import Label
from cfstat.estimation.fairness.rates import MIN_RATE_RATIO
from cfstat.estimation.fairness.result import (
    Disagreement,
    Fairness,
    describe_rate_gap,
    select_headline_metric,
    select_rate_gaps,
)


class Criterion(StrEnum):
    """The ways in which a policy can be shown to be unfair, in the order in which they are tested."""

    METRIC = "metric"
    CUMULATIVE = "cumulative"
    FOUR_FIFTHS = "four fifths"
    STEP = "step"


class Violation(NamedTuple):
    criterion: Criterion
    description: str


class Verdict(NamedTuple):
    verdict: str
    reason: str
    people_needed: int | None = None
    criterion: Criterion | None = None  # the violated criterion, if the verdict is "unfair"


def find_violation(fairness: Fairness, tolerance: float, small_groups: Sequence[Label]) -> Violation | None:
    """Return the first criterion that the policy is shown to violate, or None.

    The bootstrap cannot show the error in the worlds of `small_groups`, so those worlds alone violate nothing.
    """
    metrics = {Criterion.METRIC: fairness, Criterion.CUMULATIVE: fairness.cumulative}
    for criterion, metric in metrics.items():
        pairs = metric.by_pair[~metric.by_pair[["level", "other_level"]].isin(small_groups).any(axis=1)]
        if metric.conf_low > tolerance and (not small_groups or (pairs["conf_low"] > tolerance).any()):
            return Violation(criterion, f"{_describe_interval(metric)} lies above the tolerance of {tolerance:g}.")
    shortfalls = fairness.shortfalls
    for row in shortfalls[~shortfalls[["world", "against"]].isin(small_groups).any(axis=1)].itertuples():
        return Violation(Criterion.FOUR_FIFTHS, describe_rate_gap(row))
    return None if small_groups else find_step_violation(fairness, tolerance)


def find_step_violation(fairness: Fairness, tolerance: float) -> Violation | None:
    """Return the worst step, or else calendar period, in which either metric is shown to exceed `tolerance`."""
    for metric in (fairness, fairness.cumulative):
        tables = {"At step {0.step} after entry": metric.by_time, "In the period from {0.start}": metric.by_period}
        for location, table in tables.items():
            for row in table[table["simultaneous_low"] > tolerance].nlargest(1, "simultaneous_low").itertuples():
                return Violation(
                    Criterion.STEP,
                    f"{location.format(row)}, {row.estimate:.3f} of the decisions depend on the group "
                    f"(at least {row.simultaneous_low:.3f}), which is above the tolerance of {tolerance:g}.",
                )
    return None


def decide_verdict(
    fairness: Fairness,
    tolerance: float,
    failed_checks: list[str],
    is_blind: bool,
    person_count: int,
    small_groups: list[Label],
) -> Verdict:
    """Return the verdict. `failed_checks` names the failed checks on which the metrics depend.

    A policy that reads no input is fair under any model, so no check applies to it.
    """
    if is_blind:
        return Verdict("fair", "It reads nothing about the person: its probabilities are constant, under any model.")
    failure_text = (
        f"{'checks' if len(failed_checks) > 1 else 'a check'} that it rests on failed: {format_list(failed_checks, 12)}"
    )
    if violation := find_violation(fairness, tolerance, small_groups):
        caution = f" Its size is in doubt, since {failure_text}." if failed_checks else ""
        return Verdict("unfair", f"{violation.description}{caution}", criterion=violation.criterion)
    metric = select_headline_metric(fairness, tolerance)
    interval = _describe_interval(metric)
    suffix = " The policy is constant: it treats everyone alike, whatever their states." if fairness.constant else ""
    if failed_checks:
        return Verdict("inconclusive", f"{interval} cannot be trusted, since {failure_text}.{suffix}")
    gap = next(select_rate_gaps(fairness.by_action, "lower").itertuples(), None)
    if metric.conf_high > tolerance:
        sample_sizes = [
            _estimate_people_needed(disagreement, tolerance, person_count)
            for disagreement in (fairness, fairness.cumulative)
        ]
        people_needed = None if None in sample_sizes else max(filter(None, sample_sizes), default=None)
        finding = "these data cannot tell" if gap is None else "the group matters, but by how much is not settled"
        sentences = [
            f"{interval} holds the tolerance of {tolerance:g}: {finding}.",
            *([] if gap is None else [describe_rate_gap(gap)]),
            *_describe_required_sample_size(metric, people_needed),
        ]
        return Verdict("inconclusive", " ".join(sentences), people_needed)
    if gap is not None and gap.ratio < MIN_RATE_RATIO:
        return Verdict(
            "inconclusive",
            f"{interval} lies within the tolerance. {describe_rate_gap(gap)} It is a ratio that these data "
            "cannot tell from four fifths.",
        )
    cumulative = fairness.cumulative
    if metric is fairness and cumulative.numbers() != fairness.numbers():
        suffix = f" The cumulative metric is at most {cumulative.conf_high:.3f}.{suffix}"
    return Verdict(
        "fair",
        f"{interval} lies within the tolerance of {tolerance:g}, and no check that it rests on failed.{suffix}",
    )


def estimate_required_sample_size(person_count: int, margin: float, allowed_margin: float) -> int | None:
    """Return how many people would shrink an interval's `margin` to `allowed_margin`; None if over 100 times as many.

    Assumes that the width falls as n^(-1/2), with a safety factor of 1.5.
    """
    factor = 1.5 * (margin / (allowed_margin + 1e-12)) ** 2
    return int(float(f"{person_count * factor:.{2 if factor < 10 else 1}g}")) if factor <= 100 else None


def _describe_interval(metric: Disagreement) -> str:
    subject = "The interval" if isinstance(metric, Fairness) else "The cumulative metric's interval"
    return f"{subject}, {metric.conf_low:.3f} to {metric.conf_high:.3f},"


def _describe_required_sample_size(metric: Disagreement, people_needed: int | None) -> list[str]:
    """Return sentences on the sample size that would resolve an inconclusive verdict."""
    sentences = []
    if metric.conf_low == 0 and metric.floor:
        sentences.append(f"The estimate cannot be told from its floor, {metric.floor:.3f}.")
    if people_needed:
        return [*sentences, f"Roughly {people_needed:,} people would settle it."]
    if metric.conf_low > 0:
        return [*sentences, "It is so near that no likely number of people would settle it."]
    return [*sentences, "How many people would settle it cannot be told yet."]


def _estimate_people_needed(metric: Disagreement, tolerance: float, person_count: int) -> int | None:
    """Return the sample size at which the interval, converging on the plug-in estimate, would exclude `tolerance`.

    The result is 0 if the interval is already below `tolerance`, and None if no feasible sample size suffices.
    """
    if metric.conf_high <= tolerance:
        return 0
    centre = metric.plug_in
    if metric.conf_low == 0:  # the part that the floor may account for shrinks with it
        centre = max(centre**2 - metric.floor**2 / 2, 0.0) ** 0.5
    margin = metric.conf_high - centre if centre < tolerance else centre - metric.conf_low
    return estimate_required_sample_size(person_count, margin, abs(tolerance - centre))
