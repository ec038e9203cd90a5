"""The checks that compare the logs with the training table: inputs, residuals and outcomes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cfstat import tuning
from cfstat.core.checks import Check
from cfstat.core.errors import format_list
from cfstat.data import Panel
from cfstat.data.disclosure import is_small_cell
from cfstat.drift.baseline import ReferenceRegression
from cfstat.drift.comparison import DriftComparison
from cfstat.drift.measures import compute_measures
from cfstat.monitoring.comparisons import (
    MEAN_THRESHOLD,
    SHARE_THRESHOLD,
    SPREAD_THRESHOLD,
    ComparisonResult,
    create_inconclusive_check,
    grade_comparisons,
    iterate_between_group_contrasts,
    iterate_overall_contrast,
    iterate_within_group_contrasts,
)
from cfstat.policies import Policy

# For each kind of measure: the name of its check, its term, and its effect-size threshold.
_KINDS = {
    "group": ("inputs", "the share of group {}", SHARE_THRESHOLD),
    "covariate": ("inputs", "the mean {}", MEAN_THRESHOLD),
    "first": ("inputs", "the first {}", MEAN_THRESHOLD),
    "first spread": ("inputs", "the spread of the first {}", SPREAD_THRESHOLD),
    "blank": ("inputs", "the share of blank states", SHARE_THRESHOLD),
    "residual": ("residuals", "the residual of {}", MEAN_THRESHOLD),
    "next": ("residuals", "the next {}", MEAN_THRESHOLD),
    "spread": ("residuals", "the spread of the residual of {}", SPREAD_THRESHOLD),
    "reward": ("outcomes", "the mean {}", MEAN_THRESHOLD),
}
_MESSAGES = {
    "inputs": (
        "No change is shown in who enters, or in what is recorded.",
        "Look for a change in who enters or in how they are measured. If it is real, fit the policy again.",
    ),
    "residuals": (
        "No change is shown in how the states respond.",
        "The states no longer respond as in training. Look for a change in measurement or in care, and fit again.",
    ),
    "outcomes": (
        "No shortfall is shown against what the training data promised for these states and actions.",
        "The actions pay less than the training data promised. Check how the reward is recorded, and fit again.",
    ),
}
_NO_BASELINE = (
    "This cannot be checked: the policy holds no summaries of its training table, as it comes from an older file or "
    "from fit_behaviour. A policy that fit_policy learns now has them."
)
_NO_DATA_MESSAGES = {
    "residuals": "This cannot be checked: the logs or the training table hold no next state with any noise in it.",
    "outcomes": "This cannot be checked: the logs hold no reward.",
}


def run_drift_checks(policy: Policy, panel: Panel, seed: int) -> Iterator[tuple[Check, list[ComparisonResult]]]:
    """Yield the checks "inputs", "residuals" and "outcomes" of the logs in `panel`, each with its findings."""
    if policy.drift_baseline is None:
        yield from ((create_inconclusive_check(name, _NO_BASELINE), []) for name in _MESSAGES)
        return
    # The seed differs from that of training, since a jump model's residuals are randomised.
    rows, measures = compute_measures(panel, policy.transitions, policy.seed + 1 + seed)
    table = policy.drift_baseline.build_design(rows, panel.schema)
    measures_by_key = {measure[:3]: measure for measure in measures}
    comparisons: dict[str, list[tuple[ReferenceRegression, DriftComparison]]] = {name: [] for name in _MESSAGES}
    for reference in policy.drift_baseline.references:
        if (measure := measures_by_key.get((reference.kind, reference.name, reference.label))) is not None:
            # The expected reward refers to the decisions as taken, so outcome means use no overlap weights.
            name = _KINDS[reference.kind][0]
            information = policy.drift_baseline.information if name == "residuals" else None
            comparison = DriftComparison(
                reference, rows, measure.row_index, measure.values, table.get_regression_inputs(measure), information
            )
            comparisons[name].append((reference, comparison))
    for name, pairs in comparisons.items():
        findings = [finding for pair in pairs for finding in _generate_findings(*pair, panel)]
        check = (
            grade_comparisons(name, findings, *_MESSAGES[name])
            if pairs
            else create_inconclusive_check(name, _NO_DATA_MESSAGES.get(name, _NO_BASELINE))
        )
        yield replace(check, message=check.message + _describe_omissions(pairs, panel) * bool(findings)), findings


def _generate_findings(
    reference: ReferenceRegression, comparison: DriftComparison, panel: Panel
) -> Iterator[ComparisonResult]:
    """Yield the findings of one measure: overall, within groups and between groups, as its kind requires."""
    kind = reference.kind
    worlds = panel.schema.world_labels
    _, term, threshold = _KINDS[kind]
    column = " = ".join(repr(name) for name in (reference.name, reference.label) if name)
    term = term.format(column)
    is_reported = True
    if kind == "group":
        contrasts = list(iterate_overall_contrast(comparison))
        # The other groups' shares would disclose the size of a small cell.
        training_sizes = [round(contrast.expected * reference.effective_row_counts[0]) for *_, contrast in contrasts]
        is_reported = not is_small_cell(np.r_[np.bincount(panel.rows.level), training_sizes]).any()
    else:
        between_groups = (
            iterate_between_group_contrasts(comparison, worlds) if kind in ("first", "residual", "next") else []
        )
        contrasts = [
            *(iterate_overall_contrast(comparison) if kind == "reward" else ()),
            *iterate_within_group_contrasts(comparison, worlds),
            *between_groups,
        ]
    threshold = SHARE_THRESHOLD if reference.label else threshold
    scale = _compute_effect_scale(reference) if threshold is MEAN_THRESHOLD and contrasts else 1.0
    for group, phrase, contrast in contrasts:
        if reference.label and max(abs(contrast.expected), abs(contrast.observed)) < 1e-8:
            continue  # the label is absent or pooled in both tables
        sides = 1 if kind == "reward" else 2
        yield ComparisonResult(
            term.removeprefix("the "), group, f"{term} {phrase}", contrast, scale, threshold, sides, is_reported
        )


def _compute_effect_scale(reference: ReferenceRegression) -> float:
    """Return the unit of the effect size: the noise SD for a next state or a residual, or else the measure's SD."""
    if reference.kind == "residual" or not reference.scale:
        return 1.0
    noise_sd = float(np.sqrt(np.average(reference.variance, weights=reference.effective_row_counts)))
    return (
        max(noise_sd, tuning.DRIFT_MIN_NOISE_SHARE * reference.scale) if reference.kind == "next" else reference.scale
    )


def _describe_omissions(pairs: list[tuple[ReferenceRegression, DriftComparison]], panel: Panel) -> str:
    """Return sentences that name the groups and the share of decisions that `pairs` could not compare."""
    by_group = [comparison for reference, comparison in pairs if reference.kind != "group"]
    compared_codes = {code for comparison in by_group for code in comparison.groups}
    message = ""
    if omitted_groups := [world for code, world in enumerate(panel.schema.world_labels) if code not in compared_codes]:
        message += f" In {format_list(omitted_groups)} there are too few to tell."
    if (share := max((comparison.uncovered for comparison in by_group), default=0)) > SHARE_THRESHOLD.limit:
        message += f" {share:.0%} of the decisions are left out, since the training table has too few like them."
    return message
