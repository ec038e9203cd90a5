"""The training table in every world under refits of the evaluation model, and simulations of a policy in that model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import batched

import numpy as np

from cfstat import tuning
from cfstat.core.random import create_rng
from cfstat.data.trajectories import Array, Trajectories
from cfstat.estimation.bootstrap import ReplicateId
from cfstat.estimation.evaluation_model import EvaluationModel
from cfstat.estimation.fairness.world_tables import MAX_STACKED_ROWS, compute_row_budget
from cfstat.estimation.value.rollout_estimator import RolloutEstimator
from cfstat.optimization.candidates.decision_sample import DecisionSample
from cfstat.optimization.training_table import TrainingTable
from cfstat.policies import Policy
from cfstat.policies.adapters import Actor
from cfstat.transitions.worlds import sample_worlds


class ModelRefits:
    """Simulations for the search on `table`. The evaluation model is fitted only if one is needed."""

    def __init__(self, table: TrainingTable) -> None:
        self._table = table
        self._context = table.context
        self._rows = table.panel.rows
        self._level_count = len(table.panel.schema.levels)
        self._policy_fits = [] if table.policy.transitions is None else [table.policy.transitions]

    @property
    def evaluation_model(self) -> EvaluationModel:
        return self._context.get_evaluation_model(self._policy_fits)

    @property
    def rollouts(self) -> RolloutEstimator:
        return self._context.get_rollouts(
            self._policy_fits, self._table.policy.gamma, self._table.horizon, tuning.MAX_SEARCH_ROLLOUTS
        )

    @cached_property
    def rows_per_refit(self) -> float:
        return min(compute_row_budget(self.evaluation_model), max(len(self._rows), tuning.SEARCH_ROWS))

    def iterate_refit_decisions(
        self, rows: Trajectories, replicates: Sequence[ReplicateId | None], max_rows: float
    ) -> Iterator[DecisionSample]:
        """Yield the decisions of at most `max_rows` of `rows` in every world under each refit; None is the fit."""
        batch_size = max(int(MAX_STACKED_ROWS / (min(len(rows), max_rows) * self._level_count)), 1)
        self.evaluation_model.prefetch_replicates(list(filter(None, replicates)), self._context.executor)
        for batch in batched(replicates, batch_size, strict=False):
            samples = [self._sample_worlds(rows, replicate, max_rows) for replicate in batch]
            yield from self._table.build_decision_batches(samples)

    def simulate_on_policy(self, policy: Policy, purpose: str) -> Trajectories:
        """Return simulated people for whom `policy` decides, with about three times the rows of one refit."""
        rows = self._rows
        design = rows.sampling_design
        rng = create_rng(self._table.policy.seed, "own actions", purpose)
        person_count = int(max(3 * self.rows_per_refit / self._table.horizon, 10 * self._level_count))
        people = design.sample_people(len(rows) * person_count / rows.people, rng)[0]
        people = np.tile(people[np.argsort(design.person_rank[people])], max(person_count // len(people), 1))
        levels = rows.level[people]
        weights = design.weights[people]
        weights = weights * (design.level_shares / np.bincount(levels, weights))[levels]
        simulated = self.rollouts.simulate_trajectories(policy, people, rng)
        return replace(simulated, weights=weights / weights.mean(), cluster=None)

    def estimate_value(self, actor: Actor) -> float:
        """Return the value of `actor` by rollouts in the evaluation model."""
        returns = self.rollouts.estimate_returns([actor])[0][0]
        return float(np.average(returns, weights=self._rows.sampling_design.weights))

    def _sample_worlds(
        self, rows: Trajectories, replicate: ReplicateId | None, max_rows: float
    ) -> tuple[list[Trajectories], Array]:
        """Return a sample of `rows` in each level's world, and its people's weights."""
        evaluation_model = self.evaluation_model
        rng = create_rng(evaluation_model.seed, "worlds", *(("best fit",) if replicate is None else replicate.key))
        people, sample = rows.sampling_design.sample_people(max_rows, rng)
        weights = sample.sampling_design.weights
        if replicate is None:
            return sample_worlds(evaluation_model.model, sample, rng), weights
        bootstrap_weights = evaluation_model.draw_bootstrap_weights(replicate)
        if rows is self._rows:  # logged people are reweighted with the model, and simulated ones are not
            weights = weights * bootstrap_weights[people]
        return sample_worlds(evaluation_model.fit_replicate(replicate, bootstrap_weights), sample, rng), weights
