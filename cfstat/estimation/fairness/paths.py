"""Decomposition of the effect of z on decisions into a direct path and a path through each state.

For two levels j and k, each path compares the world of j with a world that differs from it in one respect:

    direct       the policy's input z is set to k, and the states are unchanged;
    a state      that state has its values from the world of k, and its descendants are recomputed under j.

These are Pearl's (2001) natural direct and indirect effects on the decision. Each is averaged with the reverse effect,
from k to j. A decision may change by several paths, or only by two jointly, so the effects need not sum to the metric.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from cfstat import tuning
from cfstat.core.parallel import SERIAL
from cfstat.core.progress import show_progress
from cfstat.core.random import create_rng
from cfstat.data.schema import Label
from cfstat.data.trajectories import Array
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.bootstrap import ReplicateId, list_replicates, map_replicates
from cfstat.estimation.evaluation_model import EvaluationModel
from cfstat.estimation.fairness.simulation import MAX_BATCH_ENTRIES, Replicate, stack_replicates
from cfstat.estimation.fairness.world_tables import compute_row_budget, compute_world_probabilities
from cfstat.estimation.intervals import compute_error_limit, compute_percentile_interval
from cfstat.transitions.model import MixedWorld
from cfstat.transitions.worlds import rebuild_worlds

_ENTRIES_PER_ROW = 12  # entries in a world's row besides its states: time, codes and probabilities


@show_progress("Following the paths")
def estimate_path_effects(
    evaluation_model: EvaluationModel, policy: AuditedPolicy, draws: int, level: float, labels: tuple[Label, Label]
) -> pd.DataFrame:
    """Return the table of `Fairness.by_path` for the two levels in `labels`, with intervals at confidence `level`."""
    pair = evaluation_model.schema.world_labels.index(labels[0]), evaluation_model.schema.world_labels.index(labels[1])
    state_names = evaluation_model.schema.state_names
    max_rows = max(compute_row_budget(evaluation_model) / (1 + len(state_names)), tuning.MIN_PATH_ROWS)

    def evaluate_batch(replicate_ids: Sequence[ReplicateId]) -> list[list[Array]]:
        """Return each path's effect under each refit and under the best fit, and the size of their difference."""
        replicates = []
        row_weights = []
        for replicate_id in replicate_ids:
            bootstrap_weights = evaluation_model.draw_bootstrap_weights(replicate_id)
            person_indices, sample = evaluation_model.rows.sampling_design.sample_people(
                max_rows, replicate_id.create_rng(evaluation_model.seed, "people of the paths")
            )
            fits = (evaluation_model.fit_replicate(replicate_id), bootstrap_weights), (evaluation_model.model, None)
            replicates += [
                Replicate(model, sample, weights, replicate_id.create_rng(evaluation_model.seed, "paths"))
                for model, weights in fits
            ]
            person = sample.person[sample.decision_points]
            weights = sample.sampling_design.weights[person]
            row_weights.append((weights * bootstrap_weights[person_indices][person], weights))
        changes = _compute_probability_changes(replicates, policy, pair)
        return [
            [_average_change(refitted, reweighted), *(_average_change(x, weights) for x in (fitted, refitted - fitted))]
            for refitted, fitted, (reweighted, weights) in zip(changes[::2], changes[1::2], row_weights)
        ]

    replicate_ids = list_replicates(min(draws, tuning.MAX_PATH_REPLICATES))
    sample_rows = len(evaluation_model.rows.sample_people(max_rows, create_rng(0, "path sample size")))
    entries = 2 * sample_rows * (2 * len(state_names) + 4) * (3 * len(state_names) + _ENTRIES_PER_ROW)
    batch_size = max(MAX_BATCH_ENTRIES // entries, 1)
    results = map_replicates(evaluate_batch, replicate_ids, batch_size, SERIAL, "Paths")
    replicates, fitted, errors = np.swapaxes(results, 0, 1)
    plug_in = fitted.mean(axis=0)
    table = compute_percentile_interval(
        replicates, plug_in, level, plug_in - compute_error_limit(errors[:, None], level)[0]
    )
    table.insert(0, "path", ["direct", *state_names])
    return table


def _average_change(change: Array, weights: Array) -> Array:
    """Return each path's mean total variation, from `change` of shape (paths, 2 directions, actions, decisions)."""
    return np.asarray(np.average(np.abs(change).sum(axis=2).mean(axis=1) / 2, axis=1, weights=weights))


def _compute_probability_changes(
    replicates: Sequence[Replicate], policy: AuditedPolicy, pair: tuple[int, int]
) -> list[Array]:
    """Return each replicate's change in probabilities, of shape (paths, 2 directions, actions, decisions)."""
    model, rows, imputed = stack_replicates(replicates)
    actor = policy.refit_actor([replicate.bootstrap_weights for replicate in replicates])
    directions = pair, pair[::-1]
    # The first two worlds swap no state. They are the baseline, with the same rounding error as the other recomputed
    # worlds.
    mixed_worlds = tuple(
        MixedWorld(source, state_index, target)
        for state_index in range(-1, rows.observations.state.shape[1])
        for source, target in directions
    )
    model = replace(model, mixed_worlds=mixed_worlds)
    worlds = rebuild_worlds(model, rows, rows.with_observations(imputed), replicates[0].rng)
    forward, target, *swapped = worlds[-len(mixed_worlds) :]
    direct_tables = [
        source.with_observations(source.observations.replace_fields(z=target_table.observations.z))
        for source, target_table in ((forward, target), (target, forward))
    ]
    probabilities = compute_world_probabilities(actor, [forward, target, *direct_tables, *swapped])
    probabilities = probabilities.reshape(-1, 2, *probabilities.shape[1:])
    boundaries = np.cumsum([len(replicate.rows) for replicate in replicates])[:-1]
    changes = np.split(probabilities[1:] - probabilities[0], boundaries, axis=-1)
    return [change[..., replicate.rows.decision_points] for change, replicate in zip(changes, replicates)]
