"""Single comparisons, and the check that aggregates them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.special import stdtr, stdtrit

from cfstat import tuning
from cfstat.core.checks import Check, Status, get_status
from cfstat.data.schema import Label
from cfstat.drift.comparison import Contrast, DriftComparison
from cfstat.limits import MIN_CLUSTERS

# The significance level of each check. Of the total 0.05, 0.01 is reserved for the CF metric. The residuals get the
# largest part, since their drift is what invalidates a fair policy.
FALSE_ALARM_RATES = {"inputs": 0.01, "residuals": 0.02, "overrides": 0.005, "outcomes": 0.005}
OVERALL_LABEL = "everyone"
SMALL_SAMPLE_MESSAGE = (
    f"Too few to tell: a group needs {tuning.DRIFT_MIN_GROUP_SIZE} people with the values in question, in the logs "
    f"and in the training table, and if there are clusters, {MIN_CLUSTERS // 2} of those. "
    "Pool these logs with the next."
)


class EffectSizeThreshold(NamedTuple):
    """An effect-size threshold. A difference below `limit` raises no alarm, however significant it is."""

    limit: float
    is_share: bool = False

    def format_size(self, size: float) -> str:
        """Format the effect `size` as a share or in standard deviations."""
        return f"{100 * size:.0f} in 100" if self.is_share else f"{size:.2f} SD"


# MEAN is a third of the target shift of 0.3 SD, so an estimate of that shift almost always exceeds it. SPREAD allows
# for greater model error, and SHARE equals the default tolerance.
MEAN_THRESHOLD = EffectSizeThreshold(0.1)
SPREAD_THRESHOLD = EffectSizeThreshold(0.2)
SHARE_THRESHOLD = EffectSizeThreshold(0.05, is_share=True)


@dataclass(frozen=True)
class ComparisonResult:
    """One comparison of the logs with their expectation. `scale` is the unit of its effect size."""

    term: str
    group: str
    subject: str  # `term` and `group`, as the subject of a sentence
    contrast: Contrast
    scale: float
    threshold: EffectSizeThreshold
    sides: int = 2  # 2 for a two-sided test, 1 to test only for a shortfall, 0 to report without testing
    is_shown: bool = True

    @property
    def difference(self) -> float:
        return self.contrast.observed - self.contrast.expected

    @property
    def effect_size(self) -> float:
        return (max(-self.difference, 0) if self.sides == 1 else abs(self.difference)) / self.scale

    @property
    def p_value(self) -> float:
        # The 1e-9 term keeps rounding error from being significant when the measure is constant.
        t_statistic = self.difference / (self.contrast.std_error + 1e-9 * self.scale)
        return float(
            self.sides * stdtr(self.contrast.degrees_of_freedom, t_statistic if self.sides == 1 else -abs(t_statistic))
            if self.sides
            else np.nan
        )

    @property
    def half_width(self) -> float:
        """The half-width of the 95% confidence interval."""
        return float(stdtrit(min(self.contrast.degrees_of_freedom, 1e6), 0.975) * self.contrast.std_error)

    def to_record(self) -> dict[str, Any]:
        """Return the row for `Monitoring.tidy`, without statistics unless `is_shown`."""
        statistics = {
            "expected": self.contrast.expected,
            "observed": self.contrast.observed,
            "estimate": self.difference,
        }
        statistics |= {"std_error": self.contrast.std_error}
        statistics |= {"conf_low": self.difference - self.half_width, "conf_high": self.difference + self.half_width}
        if not self.sides:  # an untested share, whose interval lies in [0, 1]
            statistics |= {name: float(np.clip(statistics[name], 0, 1)) for name in ("conf_low", "conf_high")}
        statistics = {name: 0.0 if abs(value) < 1e-8 * self.scale else value for name, value in statistics.items()}
        return {"term": self.term, "group": self.group} | (
            statistics | {"p_value": self.p_value} if self.is_shown else {}
        )


def iterate_within_group_contrasts(
    comparison: DriftComparison, worlds: Sequence[Label]
) -> Iterator[tuple[str, str, Contrast]]:
    """Yield each group's table label, sentence phrase and contrast."""
    for code, weights in zip(comparison.groups, np.eye(len(comparison.groups))):
        yield str(worlds[code]), f"in group {worlds[code]!r}", comparison.compute_contrast(weights)


def iterate_between_group_contrasts(
    comparison: DriftComparison, worlds: Sequence[Label]
) -> Iterator[tuple[str, str, Contrast]]:
    """Yield the label, phrase and contrast of each group minus the others; with two groups, of the second only."""
    groups = comparison.groups
    for group_index in range(len(groups)) if len(groups) > 2 else range(1, len(groups)):
        is_selected = np.arange(len(groups)) == group_index
        weights = is_selected - comparison.group_weights * ~is_selected / comparison.group_weights[~is_selected].sum()
        world = worlds[groups[group_index]]
        other = worlds[groups[0]]
        names = ("the others",) * 2 if len(groups) > 2 else (str(other), f"group {other!r}")
        yield (
            f"{world} less {names[0]}",
            f"in group {world!r}, relative to {names[1]},",
            comparison.compute_contrast(weights),
        )


def iterate_overall_contrast(comparison: DriftComparison) -> Iterator[tuple[str, str, Contrast]]:
    """Yield the label, phrase and contrast of all compared groups together, if there are any."""
    if comparison.groups:
        yield (
            OVERALL_LABEL,
            "overall",
            comparison.compute_contrast(comparison.group_weights / comparison.group_weights.sum()),
        )


def create_inconclusive_check(name: str, message: str) -> Check:
    """Return the inconclusive check `name`, with this `message`."""
    return Check(name, Status.INCONCLUSIVE, message, np.nan, np.nan, True)


def grade_comparisons(
    name: str, findings: list[ComparisonResult], pass_message: str, advice: str, against: str = " than expected"
) -> Check:
    """Return the check `name`, which fails if a finding exceeds its threshold and is significant under Bonferroni.

    `pass_message` and `advice` are the messages for a pass and a failure. `against` names the comparison's baseline.
    """
    tested = [finding for finding in findings if finding.sides]
    if not tested:
        return create_inconclusive_check(name, SMALL_SAMPLE_MESSAGE)

    def grade_finding(finding: ComparisonResult) -> Status:
        p_value_ratio = finding.p_value * len(tested) / FALSE_ALARM_RATES[name]
        is_large = finding.effect_size > finding.threshold.limit
        return get_status(is_large and p_value_ratio < 1, is_large and p_value_ratio < tuning.MONITORING_WARNING_FACTOR)

    worst = max(tested, key=lambda item: (grade_finding(item).severity, item.effect_size / item.threshold.limit))
    status = grade_finding(worst)
    threshold = worst.threshold
    description = (
        f"{worst.subject} is {threshold.format_size(worst.effect_size)} "
        f"{'higher' if worst.difference > 0 else 'lower'}{against}"
    )
    if status == Status.FAIL:
        message = f"{description[0].upper()}{description[1:]}. {advice}"
    elif status == Status.WARN:
        message = (
            f"{description[0].upper()}{description[1:]}, which may be chance. See whether the next logs show it too."
        )
    elif worst.effect_size < threshold.limit / 10:
        message = pass_message
    else:
        reason = "chance can explain" if worst.effect_size > threshold.limit else "is small"
        message = f"{pass_message} In the largest difference, {description}, which {reason}."
    return Check(name, status, message, worst.effect_size, threshold.limit, True)
