"""The table of individual decisions that differ between the observed and a counterfactual world."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from cfstat import tuning
from cfstat.core.errors import DataError
from cfstat.core.progress import show_progress
from cfstat.data import decode_labels
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.bootstrap import ReplicateId, list_replicates
from cfstat.estimation.evaluation_model import EvaluationModel
from cfstat.estimation.fairness.world_tables import compute_world_probabilities
from cfstat.transitions.worlds import sample_worlds


@show_progress("Finding the flips")
def estimate_flips(evaluation_model: EvaluationModel, policy: AuditedPolicy) -> pd.DataFrame:
    """Return the table of `Fairness.flips` for `policy`, averaged over bootstrap refits of `evaluation_model`."""

    def predict_replicate(replicate: ReplicateId) -> Array:
        model = evaluation_model.fit_replicate(replicate)
        return compute_world_probabilities(
            policy.actor,
            sample_worlds(model, evaluation_model.rows, replicate.create_rng(evaluation_model.seed, "flips")),
        )

    return build_flip_table(
        evaluation_model.rows, evaluation_model.schema, map(predict_replicate, list_replicates(tuning.FLIP_REPLICATES))
    )


def build_flip_table(rows: Trajectories, schema: Schema, replicates: Iterable[Array]) -> pd.DataFrame:
    """Return the table of `Fairness.flips`. Each of `replicates` has probabilities of shape (worlds, actions, rows)."""
    if {schema.id, schema.t} & {"group", "world", "decision", "decision_in_world", "probability"}:
        raise DataError(f"id={schema.id!r} or t={schema.t!r} is also the name of a column of the result. Rename it.")
    index = rows.decision_points
    z = rows.observations.z[index]
    replicate_count = 0
    probability_increase: Array | float = 0.0
    for probabilities in replicates:
        probabilities = probabilities[:, :, index]
        factual = probabilities[z, :, np.arange(len(index))].T
        probability_increase = probability_increase + np.maximum(probabilities - factual, 0)
        replicate_count = replicate_count + 1
    flip_probability = np.sum(probability_increase, axis=1) / replicate_count
    world, row = np.nonzero(flip_probability > 1e-12)
    columns = {
        schema.id: rows.ids[rows.person[index[row]]],
        schema.t: schema.time_index.decode_times(rows.observations.time[index[row]]),
        "group": decode_labels(z[row], schema.world_labels),
        "world": decode_labels(world, schema.world_labels),
        "decision": decode_labels(factual.argmax(axis=0)[row], schema.actions),
        "decision_in_world": decode_labels(np.argmax(probability_increase, axis=1)[world, row], schema.actions),
        "probability": flip_probability[world, row],
    }
    if "t" in schema.implied:
        del columns[schema.t]
    return pd.DataFrame(columns).sort_values("probability", ascending=False, kind="stable", ignore_index=True)
