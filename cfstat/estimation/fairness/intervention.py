"""The decisions that people would have received under other covariates and context, with the same z and noise."""

import numpy as np

from cfstat.data.trajectories import MISSING_CODE, Array, ObservationBatch, Trajectories
from cfstat.estimation.fairness.simulation import group_by_length
from cfstat.policies.adapters import Actor
from cfstat.transitions.model import EquationSystem, StructuralModel
from cfstat.transitions.noise.categorical import draw_classes


def simulate_with_covariates(
    model: StructuralModel, rows: Trajectories, covariates: Array, actor: Actor, rng: np.random.Generator
) -> Array:
    """Return the probabilities of `actor`, of shape (actions, rows), under `covariates` of shape (rows, covariates).

    `model` rebuilds the states from these and from the actor's own earlier actions. Resolving states and missing values
    are unchanged. The noise is recovered along the logged actions, of which a missing one is treated as the first.
    """
    observed = rows.observations.replace_fields(action=np.maximum(rows.observations.action, 0), fold=None)
    modified = observed.replace_fields(covariates=covariates, action=np.full(len(rows), MISSING_CODE))
    paired_rows = ObservationBatch.concatenate([observed, modified])
    uniform = rng.random(len(rows))
    probabilities = np.empty((model.action_shares.shape[1], len(rows)))
    for people in group_by_length(rows.lengths):
        lengths = rows.lengths[people]
        previous_pair = previous = policy_state = None
        for step in range(int(lengths.max())):
            # An actor must see the same people at every step, so trajectories that have ended repeat their last row.
            index = rows.first_rows[people] + np.minimum(step, lengths - 1)
            pair = paired_rows.take(np.concatenate([index, index + len(rows)]))
            logged_state = observed.state[index]
            if previous_pair is None:
                state = _replay_stage(model.initial, pair, logged_state, None, rng)
            else:
                state = _replay_stage(model.state, previous_pair, logged_state, pair.covariates, rng)
            visible_state = np.where(np.isnan(logged_state), np.nan, state[len(index) :])
            current = modified.take(index).replace_fields(state=visible_state)
            policy_state, step_probabilities = actor.advance(previous, policy_state, current)
            probabilities[:, index[step < lengths]] = step_probabilities[:, step < lengths]
            previous = current.replace_fields(action=draw_classes(step_probabilities, uniform[index]))
            pair = pair.replace_fields(state=state, action=np.concatenate([observed.action[index], previous.action]))
            previous_pair = model.history_features.attach_to_next_step(previous_pair, pair)
    return probabilities


def _replay_stage(
    stage: EquationSystem,
    observations: ObservationBatch,
    observed: Array,
    covariates: Array | None,
    rng: np.random.Generator,
) -> Array:
    """Recover the noise of `observed` from the first half of `observations`; return both halves' responses."""
    row_count = len(observed)
    values = np.empty((2, *observed.shape))
    for j, parameters, column in stage.iterate_causal_order(observations, covariates):
        equation = stage.equations[j]
        noise = equation.recover_noise(observed[:, j], parameters[:, :row_count], observations.z[:row_count], rng)
        replayed = equation.replay_noise(
            noise, parameters.reshape(-1, 2, row_count), observations.z.reshape(2, row_count)
        )[1]
        replayed = stage.response_types[j].clip_to_support(replayed)
        values[0, :, j] = np.where(np.isnan(observed[:, j]), replayed[0], observed[:, j])
        values[1, :, j] = values[0, :, j] if j in stage.resolving else replayed[1]
        if column is not None:
            column[:] = values[:, :, j].ravel()
    return values.reshape(2 * row_count, -1)
