"""The bootstrap distribution of both CF metrics, from simulations of small samples of people.

A replicate reweights the people and refits the evaluation model. Simulating everyone under every refit would be slow,
so a replicate's share is found by a difference estimator:

    the best fit's share among all people, under the replicate's weights
    + (the refit's share - the best fit's share), on a sample of people and the same noise.

The sample adds variance that a larger one would not. Its two halves measure that variance, and the replicates are
rescaled about their mean to the variance that they would have if everyone were simulated.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import batched
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array

from cfstat import tuning
from cfstat.core.parallel import SERIAL, Executor
from cfstat.core.random import create_rng
from cfstat.data.trajectories import Array, Trajectories
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.bootstrap import ReplicateId, Stream, map_replicates
from cfstat.estimation.evaluation_model import EvaluationModel
from cfstat.estimation.fairness.shares import Cells, PersonTotals, Shares, sum_by_cell
from cfstat.estimation.fairness.simulation import Replicate, get_batch_size, simulate_decisions
from cfstat.transitions.metric import compute_pair_distances, has_variation
from cfstat.transitions.model import StructuralModel

_MIN_THREADED_ROWS = 100_000  # from this table size, refits dominate and release the GIL; it changes no result


class MetricSamples(NamedTuple):
    """One policy's metric under the best fit and under each replicate, which is the first axis of the other arrays."""

    best_fit: Shares
    replicates: Shares
    errors: Array  # (replicates, pairs, cells): the metric of the difference between a refit and the best fit
    floor: float  # the mean metric of the difference between two refits
    varies: bool  # whether the policy's probabilities ever differ, between rows or worlds


class _Group(NamedTuple):
    """One metric under some refits. Each `*_noise` is half the difference between the two halves of the sample."""

    disagreement: Array
    disagreement_noise: Array
    rates: Array
    rates_noise: Array
    errors: Array
    errors_noise: Array
    floors: Array
    varies: Array


class MetricBootstrap:
    """Replicates of the published and cumulative metrics of fixed `policies`, which can be extended."""

    def __init__(
        self,
        evaluation_model: EvaluationModel,
        policies: Sequence[AuditedPolicy],
        max_rows: float = np.inf,
        with_cumulative: bool = True,
    ) -> None:
        """`max_rows` limits the rows of each refit. Without `with_cumulative`, only the published metric is sampled."""
        self._evaluation_model = evaluation_model
        self._policies = policies
        self._with_cumulative = with_cumulative
        schema = evaluation_model.schema
        self.cells = Cells.from_trajectories(evaluation_model.rows, len(schema.levels))
        # A fair policy costs levels squared for each row.
        cost = (len(schema.levels) / 2) ** 1.5 * max(1.0, len(schema.states) / 3) ** 0.5
        min_rows, max_base_rows = tuning.REPLICATE_ROWS
        self._max_rows = min(
            max(np.clip(len(evaluation_model.rows) / 12, min_rows, max_base_rows) / cost, min_rows / 2), max_rows
        )
        base_rows = min(12 * max_base_rows / cost, 12 * max_rows)
        self._people, self.rows = evaluation_model.rows.sampling_design.sample_people(
            base_rows, create_rng(evaluation_model.seed, "best fit")
        )
        self._groups: list[list[list[_Group]]] = []  # by group, policy and metric

    def extend(
        self, replicate_ids: Sequence[ReplicateId], executor: Executor = SERIAL, label: str = "Fairness"
    ) -> None:
        """Add a replicate for each of `replicate_ids`."""
        groups = list(batched(replicate_ids, tuning.REFITS_PER_SAMPLE, strict=False))
        batch_size = get_batch_size(self.rows, self._evaluation_model.schema, self._max_rows, len(self._policies))
        self._best_fit  # noqa: B018 (computed once here, and not in each worker)
        group_count = max(batch_size // (1 + tuning.REFITS_PER_SAMPLE), 1)
        use_threads = (
            len(self._evaluation_model.rows) >= _MIN_THREADED_ROWS
            and not self._evaluation_model.model.ensembles
            and all(policy.is_thread_safe for policy in self._policies)
        )
        for models, results in map_replicates(self._simulate_groups, groups, group_count, executor, label, use_threads):
            self._evaluation_model.cache_replicates(models)
            self._groups.append(results)

    def get_samples(self, policy_index: int) -> list[MetricSamples]:
        """Return the published and the cumulative metric of one policy. Before any replicate, both are exact."""
        sampled_share = self._sample_people(ReplicateId(Stream.AUDIT, 0)).people / self.rows.people
        samples = []
        for metric, (totals, is_varied) in enumerate(self._best_fit[policy_index]):
            best_fit = totals.compute_shares(np.ones((2, self.rows.people)))
            plug_in = Shares(best_fit.disagreement[0], best_fit.rates[0])
            if not self._groups:
                samples.append(MetricSamples(plug_in, best_fit, 0 * best_fit.disagreement, 0.0, is_varied))
                continue
            combined = _Group(*map(np.concatenate, zip(*(group[policy_index][metric] for group in self._groups))))
            disagreement = _rescale_replicates(combined.disagreement, combined.disagreement_noise, sampled_share)
            # The contrasts between worlds have much less sampling noise than the rates have in common.
            parts = zip(_split_rates(combined.rates), _split_rates(combined.rates_noise))
            rates = sum(_rescale_replicates(values, noise, sampled_share) for values, noise in parts)
            errors = np.maximum(_rescale_replicates(combined.errors, combined.errors_noise, sampled_share), 0)
            replicates = Shares(disagreement.clip(0, 1), np.asarray(rates))
            is_varied = is_varied or bool(combined.varies.any())
            samples.append(MetricSamples(plug_in, replicates, errors, float(combined.floors.mean()), is_varied))
        return samples

    def count_effective_units(self, samples: MetricSamples) -> Array:
        """Return the effective number of independent decisions at each step and in each period, for `samples`.

        It is the size of the binomial sample that has the replicates' mean and variance. It is at least the number of
        independent units, and at most the number of people with a decision there.
        """
        counts = self._best_fit[0][0][0].count_people()[self.cells.steps_and_periods]
        shares = np.nan_to_num(samples.replicates.disagreement[:, :, self.cells.steps_and_periods]).max(axis=1)
        mean = shares.mean(axis=0)
        binomial_sizes = (mean * (1 - mean) + 1e-12) / (shares.var(axis=0, ddof=1) + 1e-24)
        unit_count = self.rows.sampling_design.degrees_of_freedom + 1
        return np.asarray(np.minimum(counts, np.maximum(binomial_sizes, unit_count)))

    @cached_property
    def _best_fit(self) -> list[list[tuple[PersonTotals, bool]]]:
        """For each policy and metric, the totals under the best fit, and whether the probabilities vary."""
        replicate = Replicate(
            self._evaluation_model.model,
            self.rows,
            None,
            create_rng(self._evaluation_model.seed, "noise of the best fit"),
        )
        return [
            [(PersonTotals(values, self.rows, self.cells), has_variation(values)) for values in metrics]
            for metrics in self._simulate_metrics([replicate])
        ]

    @cached_property
    def _cell_shares(self) -> Array:
        """Each cell's weighted number of decisions for each person."""
        return np.asarray(
            self.cells.build_matrix(self.rows, self.rows.sampling_design.weights).sum(axis=1) / self.rows.people
        )

    def _simulate_metrics(self, replicates: Sequence[Replicate]) -> list[tuple[Array, ...]]:
        """Return, for each policy and sampled metric, the probabilities of shape (levels, actions, rows)."""
        simulated = simulate_decisions(replicates, self._policies, self._with_cumulative)
        return [metrics if self._with_cumulative else (metrics.logged,) for metrics in simulated]

    def _sample_people(self, replicate_id: ReplicateId) -> Trajectories:
        return self.rows.sample_people(
            self._max_rows, replicate_id.create_rng(self._evaluation_model.seed, "people of the worlds")
        )

    def _simulate_groups(
        self, groups: Sequence[Sequence[ReplicateId]]
    ) -> list[tuple[dict[ReplicateId, StructuralModel], list[list[_Group]]]]:
        evaluation_model = self._evaluation_model
        replicates = []
        by_group = []
        for replicate_ids in groups:
            rows = self._sample_people(replicate_ids[0])
            weights = [evaluation_model.draw_bootstrap_weights(replicate_id) for replicate_id in replicate_ids]
            fits = list(zip(weights, map(evaluation_model.fit_replicate, replicate_ids, weights)))
            replicates += [
                Replicate(model, rows, bootstrap_weights, replicate_ids[0].create_rng(evaluation_model.seed, "worlds"))
                for bootstrap_weights, model in [(None, evaluation_model.model), *fits]
            ]
            by_group.append((rows, np.array([bootstrap_weights[self._people] for bootstrap_weights, _ in fits])))
        simulated = self._simulate_metrics(replicates)
        results = []
        start = 0
        for replicate_ids, (rows, bootstrap_weights) in zip(groups, by_group):
            stop = start + (1 + len(replicate_ids)) * len(rows)
            matrices = self._build_sample_matrices(rows)
            summaries = [
                [
                    _summarise_group(values[:, :, start:stop], totals.compute_shares(bootstrap_weights), *matrices)
                    for values, (totals, _) in zip(metrics, best_fits)
                ]
                for metrics, best_fits in zip(simulated, self._best_fit)
            ]
            results.append(
                (
                    {replicate_id: evaluation_model.fit_replicate(replicate_id) for replicate_id in replicate_ids},
                    summaries,
                )
            )
            start = stop
        return results

    def _build_sample_matrices(self, rows: Trajectories) -> tuple[Array, Array]:
        """Return the matrices that estimate each cell's share from the sample `rows`, and that contrast its halves."""
        signs = np.empty(rows.people)
        signs[np.lexsort([rows.sampling_design.person_rank, rows.lengths, rows.level])] = 1 - 2 * (
            np.arange(rows.people) % 2
        )
        scale = 1 / (rows.people * self._cell_shares[:, None] + 1e-300)
        weights = rows.sampling_design.weights
        share_matrix, contrast = (
            (self.cells.build_matrix(rows, person_weights) * scale).tocsr()
            for person_weights in (weights, weights * signs)
        )
        return share_matrix, contrast


def _summarise_group(probabilities: Array, reweighted: Shares, share_matrix: csr_array, contrast: csr_array) -> _Group:
    """Summarise `probabilities` of shape (levels, actions, rows), whose rows are the best fit's and then each refit's.

    `reweighted` holds the best fit's shares among all people under each refit's weights.
    """
    probabilities = probabilities.reshape(*probabilities.shape[:2], -1, share_matrix.shape[1])
    changes = probabilities[:, :, 1:] - probabilities[:, :, :1]
    disagreement = compute_pair_distances(probabilities).swapaxes(0, 1)
    disagreement = disagreement[1:] - disagreement[0]
    errors = compute_pair_distances(changes).swapaxes(0, 1)
    overall, overall_contrast = (matrix[[0]].toarray()[0] for matrix in (share_matrix, contrast))
    return _Group(
        reweighted.disagreement + sum_by_cell(share_matrix, disagreement),
        sum_by_cell(contrast, disagreement),
        reweighted.rates + np.moveaxis(changes @ overall, -1, 0),
        np.moveaxis(changes @ overall_contrast, -1, 0),
        sum_by_cell(share_matrix, errors),
        sum_by_cell(contrast, errors),
        (compute_pair_distances(np.diff(changes[:, :, :3], axis=2)) @ overall).max(axis=0),
        np.array([has_variation(probabilities.reshape(*probabilities.shape[:2], -1))]),
    )


def _split_rates(rates: Array) -> tuple[Array, Array]:
    """Split `rates` of shape (replicates, levels, actions) into their mean over the levels and the deviations."""
    mean = rates.mean(axis=1, keepdims=True)
    return mean, rates - mean


def _rescale_replicates(values: Array, noise: Array, sampled_share: float) -> Array:
    """Scale `values`, of shape (replicates, ...), about their mean to the variance that all people would give.

    With a share f of the people, and v the mean square of `noise`, sampling without replacement added (1 - f) v.
    Reweighting the people, which was not applied to the difference, would have added f v.
    """
    mean = values.mean(axis=0)
    excess = (1 - 2 * sampled_share) * np.mean(noise**2, axis=0)
    scale = np.sqrt(
        np.clip(
            1 - excess / (values.var(axis=0) + 1e-24), tuning.MIN_REPLICATE_SCALE**2, tuning.MIN_REPLICATE_SCALE**-2
        )
    )
    return np.asarray(mean + scale * (values - mean))
