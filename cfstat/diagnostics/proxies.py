"""Whether covariates and context that differ between groups move a policy's action rates.

The CF metric holds these columns fixed, so it counts nothing that passes through them. Here each person keeps their z
and their noise, and receives the columns of a random donor; their states are rebuilt from those and from the policy's
own earlier actions. If the columns are independent of z, then no policy's action rates depend on the donor's group.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array
lazy from scipy.special import stdtr

from cfstat import tuning
from cfstat.core.checks import Check, Status, get_status
from cfstat.core.errors import format_list
from cfstat.core.random import create_rng
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.fairness.intervention import simulate_with_covariates
from cfstat.estimation.fairness.rates import MIN_RATE_RATIO
from cfstat.policies.adapters import Actor
from cfstat.transitions.checks.statistics import ScoreTests, assign_quantile_bins
from cfstat.transitions.model import StructuralModel

PROXY_CHECK = "covariates by group"


class RateGap(NamedTuple):
    """An action's rate under the covariates of donors from two levels, at one `step`, or at all if that is None."""

    is_failure: bool
    size: float
    std_error: float
    action: int
    high_level: int
    low_level: int
    high_rate: float
    step: int | None


class ProxyFinding(NamedTuple):
    """One policy's worst gap, and if that is a failure, the columns that cause it."""

    gap: RateGap
    columns: tuple[str, ...]
    message: str


class _Exchange(NamedTuple):
    """Donors' covariates, of shape (rows, covariates). For each row in `row_indices`, `donor` supplied them."""

    covariates: Array
    row_indices: Array
    donor: Array


@dataclass(frozen=True, eq=False)
class ProxyDiagnostics:
    """Tests the covariates and context of `schema` that are not resolving. `model` rebuilds the states."""

    table: Trajectories
    schema: Schema
    model: StructuralModel
    audited: Mapping[str, AuditedPolicy]
    tolerance: float
    seed: int

    @cached_property
    def findings(self) -> dict[str, ProxyFinding]:
        """By policy name. Empty if there is no column to test, or fewer than two groups of `MIN_GROUP_SIZE` people."""
        actors = {name: policy.actor for name, policy in self.audited.items() if not policy.is_input_independent}
        if not self._columns or not actors:
            return {}
        exchanges = self._exchange_columns(self._columns)
        findings = {}
        for name, actor in actors.items():
            baseline = self._simulate_probabilities(actor, self._rows.observations.covariates)
            if gaps := list(self._estimate_gaps(actor, baseline, exchanges)):
                # The largest of many steps' gaps is mostly noise, so one is reported only if it alone fails.
                gap = max(gaps, key=lambda gap: (gap.is_failure, gap.step is None, gap.size))
                columns = self._attribute_gap(actor, baseline, gap) if gap.is_failure else ()
                findings[name] = ProxyFinding(gap, columns, self._format_message(name, gap, columns))
        return findings

    def create_check(self) -> Check:
        """Return the check, which reports the worst policy and blocks only those that fail."""
        if not self.findings:
            message = "These data have nothing for this check to look at."
            return Check(PROXY_CHECK, Status.PASS, message, 0.0, self.tolerance, True)
        gap, _, message = max(self.findings.values(), key=lambda finding: finding.gap[:2])
        blocked = tuple(name for name, finding in self.findings.items() if finding.gap.is_failure)
        status = get_status(gap.is_failure, self._is_warning(gap))
        return Check(PROXY_CHECK, status, message, gap.size, self.tolerance, True, blocked)

    @cached_property
    def _columns(self) -> tuple[int, ...]:
        return tuple(
            index for index, variable in enumerate(self.schema.covariates) if variable.name not in self.schema.resolving
        )

    @cached_property
    def _rows(self) -> Trajectories:
        max_rows = np.clip(
            tuning.PROXY_MIN_DONORS * self.table.lengths.mean(), tuning.SAMPLE_ROWS, tuning.PROXY_MAX_ROWS
        )
        return self.table.sample_people(float(max_rows), create_rng(self.seed, "proxy rows"))

    def _exchange_columns(self, columns: tuple[int, ...]) -> list[_Exchange]:
        """Return covariates with `columns` permuted among people. Context is matched by the step since entry."""
        rows = self._rows
        rng = create_rng(self.seed, "proxy donors")
        has_context = max(columns) >= len(self.schema.baseline_covariates)
        exchanges = []
        for _ in range(int(np.clip(tuning.SAMPLE_ROWS // len(rows), 1, tuning.PROXY_MAX_PERMUTATIONS))):
            donor = np.argsort(rows.sampling_design.person_rank)[
                rng.permutation(rows.people)[rows.sampling_design.person_rank]
            ][rows.person]
            source = rows.first_rows[donor] + np.minimum(rows.step, rows.lengths[donor] - 1)
            covariates = rows.observations.covariates.copy()
            covariates[:, columns] = covariates[source][:, columns]
            is_observed = (rows.step < rows.lengths[donor]) & rows.has_known_state[source]
            index = rows.decision_points[is_observed[rows.decision_points]] if has_context else rows.decision_points
            exchanges.append(_Exchange(covariates, index, donor[index]))
        return exchanges

    def _simulate_probabilities(self, actor: Actor, covariates: Array) -> Array:
        """Return the probabilities along the actor's own actions, with the same random numbers for any `covariates`."""
        return simulate_with_covariates(self.model, self._rows, covariates, actor, create_rng(self.seed, "proxy noise"))

    def _estimate_gaps(self, actor: Actor, baseline: Array, exchanges: list[_Exchange]) -> Iterator[RateGap]:
        """Yield each action's worst gap over all steps, and then at each step, since one decision can persist.

        `baseline` holds the probabilities under people's own covariates, of shape (actions, rows).
        """
        rows = self._rows
        index = np.concatenate([exchange.row_indices for exchange in exchanges])
        donor = np.concatenate([exchange.donor for exchange in exchanges])
        probabilities = np.hstack(
            [
                self._simulate_probabilities(actor, exchange.covariates)[:, exchange.row_indices]
                for exchange in exchanges
            ]
        )
        weights = rows.sampling_design.weights[rows.person[index]] * rows.sampling_design.weights[donor]
        steps, stratum = np.unique(np.minimum(rows.step[index], tuning.PROXY_LAST_TESTED_STEP), return_inverse=True)
        tests: list[tuple[int | None, Array]] = [(None, np.arange(len(index)))]
        tests += [(int(step), np.flatnonzero(stratum == i)) for i, step in enumerate(steps) if len(steps) > 1]
        action_count = 1 if len(probabilities) == 2 else len(probabilities)  # two actions have the same gap
        for action in range(len(probabilities)):
            adjusted = _adjust_for_baseline(probabilities[action], baseline[action, index], stratum, weights)
            for step, selected in tests:
                mean = np.average(probabilities[action, selected], weights=weights[selected])
                rates = _estimate_rates(rows, mean + adjusted[selected], donor[selected], weights[selected])
                level = tuning.PROXY_LEVEL if step is None else tuning.PROXY_LEVEL / 2 / len(steps)
                if len(rates.levels) > 1:
                    yield self._find_worst_gap(rates, action, step, level / action_count)

    def _find_worst_gap(self, rates: _DonorRates, action: int, step: int | None, level: float) -> RateGap:
        """Return the largest gap between two levels of `rates`, preferring one that fails.

        A gap fails if it differs from 0 at significance `level`, and its interval reaches the tolerance or four fifths.
        """
        gaps, errors = rates.compute_contrasts(1.0)
        degrees_of_freedom = np.maximum(self._rows.sampling_design.effective_sizes[rates.levels] - 1, 1)
        p_values = (
            stdtr(np.minimum.outer(degrees_of_freedom, degrees_of_freedom), -gaps / errors)
            * len(degrees_of_freedom)
            * (len(degrees_of_freedom) - 1)
        )
        is_material = gaps + tuning.PROXY_UPPER_LIMIT_Z * errors > self.tolerance
        if step is None:
            shortfalls, shortfall_errors = rates.compute_contrasts(MIN_RATE_RATIO)
            is_material |= shortfalls + tuning.PROXY_UPPER_LIMIT_Z * shortfall_errors > 0
        is_failure = (gaps > 0) & (p_values < level) & is_material
        high, low = np.unravel_index(np.argmax(gaps + 2 * is_failure), gaps.shape)
        return RateGap(
            bool(is_failure[high, low]),
            float(min(gaps[high, low], 1)),
            float(errors[high, low]),
            action,
            int(rates.levels[high]),
            int(rates.levels[low]),
            float(rates.means[high]),
            step,
        )

    def _attribute_gap(self, actor: Actor, baseline: Array, gap: RateGap) -> tuple[str, ...]:
        """Return the group-dependent columns that each cause `gap` on their own; if none does, all tested columns."""
        candidate_columns = self._associated_columns or self._columns

        def has_effect(column: int) -> bool:
            gaps = self._estimate_gaps(actor, baseline, self._exchange_columns((column,)))
            column_gap = next(
                (candidate for candidate in gaps if (candidate.action, candidate.step) == (gap.action, gap.step)), None
            )
            is_significant = (
                column_gap is not None and column_gap.size > tuning.PROXY_UPPER_LIMIT_Z * column_gap.std_error
            )
            return (
                is_significant and column_gap is not None and column_gap.size > gap.size / (4 * len(candidate_columns))
            )

        effective_columns = list(filter(has_effect, candidate_columns)) if len(candidate_columns) > 1 else []
        return tuple(self.schema.covariates[column].name for column in effective_columns or candidate_columns)

    @cached_property
    def _associated_columns(self) -> tuple[int, ...]:
        """The tested columns whose mean, or whose distribution over five bins or over labels, differs by group."""
        rows = self._rows
        tests = ScoreTests(np.zeros_like(rows.person), rows.person, rows.sampling_design)
        indicators = [tests.centre_values(1.0 * (rows.observations.z == code)) for code in np.unique(rows.level)[1:]]

        def is_associated(column: int) -> bool:
            values = rows.observations.covariates[:, column]
            is_discrete = self.schema.covariates[column].is_nominal or len(np.unique(values)) <= 5
            bins = np.unique(values, return_inverse=True)[1] if is_discrete else assign_quantile_bins(values, 5)
            return (
                min(tests.test_bin_means(indicator, bins)[1] for indicator in indicators) * len(indicators)
                < tuning.PROXY_ATTRIBUTION_LEVEL
            )

        return tuple(filter(is_associated, self._columns))

    def _is_warning(self, gap: RateGap) -> bool:
        """Return True if the estimate exceeds the tolerance, and is at least two standard errors."""
        return gap.size > max(self.tolerance, 2 * gap.std_error)

    def _format_message(self, name: str, gap: RateGap, columns: tuple[str, ...]) -> str:
        schema = self.schema
        high, low = (repr(schema.world_labels[level]) for level in (gap.high_level, gap.low_level))
        high_rate, low_rate = np.clip([gap.high_rate, gap.high_rate - gap.size], 0, 1)
        lower, upper = np.clip(gap.size + tuning.PROXY_UPPER_LIMIT_Z * gap.std_error * np.array([-1, 1]), 0, 1)
        decisions = "decisions" if gap.step is None else f"decisions at step {gap.step}"
        message = (
            f"With z held fixed, {name!r} gives {schema.actions[gap.action]!r} in {high_rate:.1%} of {decisions} under "
            f"the covariates and context of group {high}, and in {low_rate:.1%} under those of group {low} (a gap of "
            f"{gap.size:.3f}, 95% interval {lower:.3f} to {upper:.3f} given the fitted models)."
        )
        if gap.is_failure:
            return (
                f"{message} The gap comes from {format_list(columns, 20)}, and the CF metric does not count it. If z "
                "affects such a column, make it a state. To accept its association with z, name it in resolving=."
            )
        if self._is_warning(gap):
            return f"{message} Chance could explain it. If z affects one of these columns, make it a state."
        return f"{message} Nothing to do."


class _DonorRates(NamedTuple):
    """An action's mean probability for each of the donors' `levels`, and the covariance matrix of these means."""

    levels: Array
    means: Array
    covariance: Array

    def compute_contrasts(self, ratio: float) -> tuple[Array, Array]:
        """Return ratio * means[i] - means[j] and its standard error, each of shape (levels, levels)."""
        variances = self.covariance.diagonal()
        variance = ratio**2 * variances[:, None] + variances - 2 * ratio * self.covariance
        return ratio * self.means[:, None] - self.means, np.sqrt(np.maximum(variance, 0)) + 1e-9


def _adjust_for_baseline(probabilities: Array, baseline: Array, stratum: Array, weights: Array) -> Array:
    """Return the residuals of `probabilities` on `stratum` and `baseline`, a control variate for the recipient."""
    totals = np.bincount(stratum, weights)
    probabilities, baseline = (
        x - (np.bincount(stratum, weights * x) / totals)[stratum] for x in (probabilities, baseline)
    )
    return np.asarray(
        probabilities - baseline * (weights @ (probabilities * baseline)) / (weights @ baseline**2 + 1e-300)
    )


def _estimate_rates(rows: Trajectories, values: Array, donor: Array, weights: Array) -> _DonorRates:
    """Average `values` by the level of `donor`, with a covariance that is clustered by the donors' units.

    No level's variance is below that implied by all donors, since a small level may have no case of a rare action.
    """
    level = rows.level
    design = rows.sampling_design
    donor_weights = np.bincount(donor, weights, rows.people)
    donor_sums = np.bincount(donor, weights * values, rows.people)
    totals = np.bincount(level, donor_weights) + 1e-300
    means = np.bincount(level, donor_sums) / totals
    residuals = donor_sums - donor_weights * means[level]
    correction = np.sqrt(design.effective_sizes / np.maximum(design.effective_sizes - 1, 1))
    influence = csr_array((residuals * (correction / totals)[level], (design.unit_index, level)))
    covariance = (influence.T @ influence).toarray()
    pooled = np.bincount(level, donor_weights**2) * (residuals @ residuals) / (donor_weights @ donor_weights)
    np.fill_diagonal(covariance, np.maximum(covariance.diagonal(), pooled / totals / totals))
    levels = np.flatnonzero(np.bincount(level, donor_weights > 0) >= tuning.MIN_GROUP_SIZE)
    return _DonorRates(levels, means[levels], covariance[np.ix_(levels, levels)])
