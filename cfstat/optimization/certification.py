"""The first candidate that beats the constant and meets the bound, under refits that the search did not see.

The candidates are fixed beforehand, and these refits only accept or reject them in turn.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cfstat import tuning
from cfstat.core.progress import track_progress
from cfstat.core.results import Estimate
from cfstat.data.trajectories import Array
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.bootstrap import ReplicateId, Stream, list_replicates
from cfstat.estimation.fairness.bootstrap import MetricBootstrap
from cfstat.estimation.fairness.rates import MIN_RATE_RATIO, ActionRates
from cfstat.estimation.intervals import (
    compute_percentile_interval,
    compute_percentile_limits,
    compute_step_limits,
    compute_upper_bound,
)
from cfstat.optimization.candidates.decision_sample import DecisionSample, list_world_pairs
from cfstat.optimization.candidates.generator import CandidateFamily, list_candidate_families
from cfstat.optimization.search import ConstrainedPolicySearch
from cfstat.policies.search_record import CONSTANT_CANDIDATE_INDEX


@dataclass(frozen=True, eq=False)
class CandidateMetric:
    """One candidate's published or cumulative CF metric under the certification refits."""

    action_source: str  # whose actions the worlds follow, in words
    replicates: Array  # (refits,)
    rates: ActionRates
    compute_plug_in: Callable[[], float]  # the metric under the best fit
    compute_replicates_among: Callable[[Array], Array]  # under the first refits, among the worlds where a mask is True
    margin: float  # standard deviations over the refits by which the bound allows for a later audit
    step_limit: float = 0.0  # what an audit might show a single step to reach; measured with the cumulative metric

    @cached_property
    def upper_limit(self) -> float:
        """The upper end of the 95% interval."""
        return float(compute_percentile_limits(self.replicates, tuning.CERTIFICATION_LEVEL)[1])

    @cached_property
    def required_tolerance(self) -> float:
        """The least tolerance within which a later audit would find the candidate too."""
        return max(self.upper_limit, float(compute_upper_bound(self.replicates, self.margin)))

    def satisfies_four_fifths_rule(self) -> bool:
        """Return True unless a later audit might show a gap in action rates with a ratio under four fifths."""
        means = self.rates.samples.mean(axis=0)
        is_short = means[:, None] < MIN_RATE_RATIO * means
        evidence = self.rates.compute_shortfall_statistics(tuning.CERTIFICATION_LEVEL, 1.0)
        return not (is_short & (evidence > tuning.RATE_GAP_EVIDENCE)).any()

    def is_within(self, tolerance: float) -> bool:
        return max(self.required_tolerance, self.step_limit) <= tolerance and self.satisfies_four_fifths_rule()

    def compute_share_among_worlds(self, is_kept: Array) -> float:
        """Return the share of the metric's upper bound that would remain with only the worlds where `is_kept`."""
        remaining = self.compute_replicates_among(is_kept)
        return float(compute_upper_bound(remaining) / (compute_upper_bound(self.replicates[: len(remaining)]) + 1e-12))

    def build_estimate(self, level: float) -> Estimate:
        interval = compute_percentile_interval(self.replicates[:, None], np.array([self.compute_plug_in()]), level)
        method = (
            f"On data, along {self.action_source} actions; {len(self.replicates)} refits of the evaluation model that "
            "the search did not use."
        )
        estimate = Estimate("cf_metric", level=level, method=method, **interval.iloc[0].astype(float).to_dict())
        # Too few refits have no percentile so far out, so the upper bound stands in for it.
        return (
            estimate
            if len(self.replicates) >= tuning.MIN_CERTIFICATION_REPLICATES
            else replace(estimate, conf_high=self.required_tolerance)
        )


class Certification(NamedTuple):
    candidate_index: int | None  # None if no candidate is certified
    bound: Estimate | None
    unbounded_metric: CandidateMetric  # the metric that rejected the unbounded rule, if either did


class LoggedMetrics:
    """The published metric of all candidates of `search`. They share each refit's worlds, so many are cheap."""

    def __init__(self, search: ConstrainedPolicySearch) -> None:
        self._search = search
        self._results: list[list[tuple[float, Array]]] = [[] for _ in search.candidates]

    def extend(self, replicate_count: int, indices: Sequence[int]) -> dict[int, CandidateMetric]:
        """Measure the candidates at `indices`, which have had the same refits, up to `replicate_count` refits."""
        rules = [self._search.candidates[index] for index in indices]
        replicates = list_replicates(replicate_count, Stream.CERTIFICATION)[len(self._results[indices[0]]) :]
        for decisions in track_progress(self._iterate_decisions(replicates), len(replicates), "Bound"):
            by_rule = {rule: decisions.compute_metric_and_rates(rule) for rule in dict.fromkeys(rules)}
            for index, rule in zip(indices, rules):
                self._results[index].append(by_rule[rule])
        return {index: self._build_metric(index) for index in indices}

    def _build_metric(self, index: int) -> CandidateMetric:
        rule = self._search.candidates[index]
        replicates, rates = map(np.array, zip(*self._results[index]))

        def compute_replicates_among(is_kept: Array) -> Array:
            refits = self._iterate_decisions(list_replicates(tuning.SCREENING_REPLICATES, Stream.CERTIFICATION))
            return np.array([decisions.compute_cf_metric(rule, is_kept)[0] for decisions in refits])

        return CandidateMetric(
            "the logged",
            replicates,
            ActionRates(rates, np.bincount(self._search.panel.rows.level)),
            lambda: float(self._best_fit.compute_cf_metric(rule)[0]),
            compute_replicates_among,
            tuning.BOUND_MARGIN,
        )

    @cached_property
    def _best_fit(self) -> DecisionSample:
        return next(self._iterate_decisions([None]))

    def _iterate_decisions(self, replicates: Sequence[ReplicateId | None]) -> Iterator[DecisionSample]:
        refits = self._search.refits
        return refits.iterate_refit_decisions(self._search.panel.rows, replicates, refits.rows_per_refit)


def certify_candidates(search: ConstrainedPolicySearch, tolerance: float) -> Certification:
    """Return the most valuable candidate of `search` whose two metrics are within `tolerance`."""
    logged = _screen_candidates(search, tolerance)
    families = list_candidate_families(search.specification.depth)
    remaining = [index for index, metric in logged.items() if metric.is_within(tolerance)]
    unbounded_metric = logged[0]
    while remaining:
        index = _select_most_valuable(search, remaining, families)
        remaining.remove(index)
        if index and search.estimate_value(index) <= search.estimate_value(CONSTANT_CANDIDATE_INDEX):
            continue
        # With one decision a person there are no earlier actions, so the two metrics are the same.
        is_single = search.panel.schema.is_single_decision or search.panel.schema.has_fixed_arms
        cumulative = logged[index] if is_single else _measure_cumulative_metric(search, index, tolerance)
        if cumulative.is_within(tolerance) and _satisfies_budget_on_policy(search, index):
            bounds = (metric.build_estimate(tuning.CERTIFICATION_LEVEL) for metric in (logged[index], cumulative))
            return Certification(index, max(bounds, key=lambda bound: bound.conf_high), unbounded_metric)
        # Within a family, the cumulative metric is about the same multiple of the published one.
        ratio = cumulative.required_tolerance / (logged[index].required_tolerance + 1e-12)
        remaining = [
            other
            for other in remaining
            if families[other] != families[index]
            or ratio * logged[other].required_tolerance <= tuning.MAX_PREDICTED_METRIC * tolerance
        ]
        unbounded_metric = cumulative if index == 0 else unbounded_metric
    return Certification(None, None, unbounded_metric)


def _screen_candidates(search: ConstrainedPolicySearch, tolerance: float) -> dict[int, CandidateMetric]:
    """Return the published metric of the unbounded rule and of each candidate not clearly beyond `tolerance`."""
    clearly_within, clearly_beyond = (tolerance * multiple for multiple in tuning.UNDECIDED_METRIC)
    logged = LoggedMetrics(search)
    metrics = logged.extend(tuning.SCREENING_REPLICATES, range(len(search.candidates)))
    indices = [index for index, metric in metrics.items() if not index or metric.required_tolerance <= clearly_beyond]
    metrics = logged.extend(tuning.MIN_CERTIFICATION_REPLICATES, indices)
    is_settled = metrics[0].required_tolerance <= clearly_within
    return metrics if is_settled else logged.extend(tuning.MAX_CERTIFICATION_REPLICATES, indices)


def _measure_cumulative_metric(search: ConstrainedPolicySearch, index: int, tolerance: float) -> CandidateMetric:
    """Return a candidate's cumulative metric as an audit computes it, with more refits if it is near `tolerance`."""
    policy = search.build_candidate_policy(index)
    bootstrap = MetricBootstrap(search.refits.evaluation_model, [AuditedPolicy(policy, policy)])
    replicates = list_replicates(tuning.MIN_CERTIFICATION_REPLICATES, Stream.CERTIFICATION)
    clearly_within, clearly_beyond = (tolerance * multiple for multiple in tuning.UNDECIDED_METRIC)
    for batch in (replicates[: tuning.SCREENING_REPLICATES], replicates[tuning.SCREENING_REPLICATES :]):
        bootstrap.extend(batch, search.context.executor, "Bound")
        metric = _summarise_cumulative_metric(bootstrap, np.bincount(search.panel.rows.level))
        if not clearly_within < metric.required_tolerance <= clearly_beyond:
            break
    return metric


def _summarise_cumulative_metric(bootstrap: MetricBootstrap, level_sizes: Array) -> CandidateMetric:
    logged, cumulative = bootstrap.get_samples(0)
    by_pair = cumulative.replicates.disagreement[:, :, 0]
    first, second = list_world_pairs(len(level_sizes))
    # An audit starts from the lower end of each step's interval, so the lower quartile leaves a margin.
    both = np.array([logged.replicates.disagreement, cumulative.replicates.disagreement])
    by_step = np.quantile(np.nan_to_num(both[..., bootstrap.cells.steps_and_periods]).max(axis=2), 0.25, axis=1).max(
        axis=0
    )
    unit_counts = np.maximum(bootstrap.count_effective_units(logged), bootstrap.count_effective_units(cumulative))
    return CandidateMetric(
        "each world's own",
        by_pair.max(axis=1),
        ActionRates(cumulative.replicates.rates, level_sizes),
        lambda: float(cumulative.best_fit.disagreement[:, 0].max()),
        lambda is_kept: by_pair[:, is_kept[first] & is_kept[second]].max(axis=1),
        tuning.CUMULATIVE_BOUND_MARGIN,
        float(compute_step_limits(by_step, unit_counts, tuning.CERTIFICATION_LEVEL).max()),
    )


def _satisfies_budget_on_policy(search: ConstrainedPolicySearch, index: int) -> bool:
    """Return True if there is no budget, or the candidate keeps it in the states to which its own actions lead."""
    if not search.specification.budget:
        return True
    rule = search.candidates[index]
    rows = search.simulate_on_policy(rule, "bound")
    return search.satisfies_budget(rule, search.table.build_decisions([rows], rows.sampling_design.weights))


def _select_most_valuable(search: ConstrainedPolicySearch, indices: list[int], families: list[CandidateFamily]) -> int:
    """Return 0 if the unbounded rule is among `indices`, and otherwise the better of each family's first."""
    firsts = sorted({families[index]: index for index in reversed(indices)}.values())
    return firsts[0] if firsts[0] == 0 or len(firsts) == 1 else max(firsts, key=search.estimate_value)
