"""Values by rollouts in the evaluation model (g-computation), with a bootstrap covariance."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from cfstat import tuning
from cfstat.core.parallel import Executor
from cfstat.data.trajectories import Array, Trajectories
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.bootstrap import ReplicateId, draw_bootstrap_weights, list_replicates, map_replicates
from cfstat.estimation.value.out_of_fold import FoldPolicies
from cfstat.estimation.value.rollout_estimator import RolloutEstimator, compute_level_means
from cfstat.policies.adapters import Actor


def estimate_rollout_values(
    rollouts: RolloutEstimator,
    rows: Trajectories,
    level_count: int,
    policies: list[AuditedPolicy],
    observed_returns: dict[int, Array],
    replicate_count: int,
    seed: int,
    executor: Executor,
) -> tuple[Array, Array]:
    """Return each person's return, of shape (policies, people), and the covariance of its means by level.

    A policy whose index is in `observed_returns` takes those returns and is not simulated.
    """
    simulated = [index for index in range(len(policies)) if index not in observed_returns]
    returns = np.array([observed_returns.get(index, np.zeros(rows.people)) for index in range(len(policies))])
    covariance = np.zeros((1 + level_count, len(policies), len(policies)))
    offsets = returns.copy()
    if simulated:
        actors = [policies[index].actor for index in simulated]
        returns[simulated], errors = rollouts.estimate_returns(actors)
        offsets[simulated] = returns[simulated] - rollouts.compute_replicate(actors, None)
        for position, matrix in enumerate(covariance):
            people = rows.level == position - 1 if position else slice(None)
            weights = rows.sampling_design.weights[people]
            weighted_errors = (errors[:, :, people] * weights / weights.mean()).reshape(len(actors), -1)
            matrix[np.ix_(simulated, simulated)] = weighted_errors @ weighted_errors.T / weighted_errors.shape[1] ** 2
    task = partial(_compute_replicates, rollouts, rows, level_count, policies, simulated, offsets, seed)
    replicates = np.array(map_replicates(task, list_replicates(replicate_count), 1, executor, "Value"))
    deviations = (replicates - replicates.mean(axis=0)).T
    return returns, covariance + deviations @ deviations.mT / (replicate_count - 1)


def estimate_rollout_optimism(rollouts: RolloutEstimator, actor: Actor, fold_policies: FoldPolicies) -> Array:
    """Return each person's return under `actor` less that under their fold's policy, in their fold's own model."""
    optimism = np.zeros(len(fold_policies.masks[0]))
    for mask, fold_actor in zip(fold_policies.masks, fold_policies.actors):
        multipliers = np.where(mask, 1 / mask.mean(), tuning.ROLLOUT_TRAINING_WEIGHT)
        in_sample, out_of_fold = rollouts.compute_replicate([actor, fold_actor], multipliers)
        optimism[mask] = (in_sample - out_of_fold)[mask]
    return optimism


def _compute_replicates(
    rollouts: RolloutEstimator,
    rows: Trajectories,
    level_count: int,
    policies: list[AuditedPolicy],
    simulated: list[int],
    offsets: Array,
    seed: int,
    replicates: Sequence[ReplicateId],
) -> list[Array]:
    means = []
    for replicate in replicates:
        multipliers = draw_bootstrap_weights(rows, seed, replicate)
        returns = offsets.copy()
        if simulated:
            actors = [policies[index].get_reweighted_actor(multipliers) for index in simulated]
            returns[simulated] += rollouts.compute_replicate(actors, multipliers, replicate)
        means.append(compute_level_means(returns, rows.level, level_count, rows.sampling_design.weights * multipliers))
    return means
