"""Counterfactual tables, with random draws for all values that the data do not determine.

A policy imputes a gap with the model's prediction. If z interacts with the states or the action, the true values in
the gap separate the worlds by a different amount, so the evaluation must not impute in the same way as the policy.
"""

import numpy as np

from cfstat import tuning
from cfstat.data.trajectories import MISSING_CODE, Array, ObservationBatch, Trajectories
from cfstat.transitions import recursion
from cfstat.transitions.model import EquationSystem, StructuralModel
from cfstat.transitions.noise.categorical import draw_classes


def sample_worlds(model: StructuralModel, rows: Trajectories, rng: np.random.Generator) -> list[Trajectories]:
    """Return the counterfactual table of each world, with the logged actions and missingness pattern of `rows`."""
    return rebuild_worlds(model, rows, impute_missing_states(model, rows, rng), rng)


def rebuild_worlds(
    model: StructuralModel, rows: Trajectories, imputed: Trajectories, rng: np.random.Generator
) -> list[Trajectories]:
    """Return the tables of `sample_worlds`, given `imputed`, which is `rows` after `impute_missing_states`."""
    states = model.state.clip_to_support(recursion.compute_counterfactual_states([model], imputed, rng))
    observed = rows.observations.state
    if not rows.is_complete.all():
        states = np.where(np.isnan(observed), np.nan, states)
    batches = (
        rows.observations.replace_fields(state=state, z=np.full(len(rows), level), fold=None)
        for level, state in zip(model.world_levels, states)
    )
    return [rows.with_observations(observations) for observations in batches]


def impute_missing_states(model: StructuralModel, rows: Trajectories, rng: np.random.Generator) -> Trajectories:
    """Return `rows` with each missing value that a later row depends on drawn conditionally on the observed values.

    Several paths are simulated across each gap between complete rows, and one is sampled in proportion to the
    likelihood of the values observed within the gap and at its end.
    """
    gap_starts = np.flatnonzero(
        rows.has_next_row
        & np.where(rows.is_complete, ~rows.has_action | ~np.roll(rows.is_complete, -1), rows.step == 0)
    )
    if not len(gap_starts):
        return rows
    path_count = int(
        np.clip(
            tuning.SAMPLE_ROWS // (len(gap_starts) + (~rows.is_complete).sum()),
            tuning.MIN_IMPUTATION_PATHS,
            tuning.MAX_IMPUTATION_PATHS,
        )
    )
    gap_index = np.arange(len(gap_starts))
    index = gap_starts
    # Gumbel-max trick: the argmax of this noise plus the log-likelihoods is a likelihood-weighted draw.
    log_weights = rng.gumbel(size=(len(gap_starts), path_count))
    observations = model.history_features.attach_to_trajectories(rows).observations.take(index.repeat(path_count))
    state = observations.state
    incomplete_initial = np.flatnonzero(np.isnan(observations.state).any(axis=1))
    if len(incomplete_initial):
        state[incomplete_initial] = _draw_missing(
            model.initial, observations.take(incomplete_initial), state[incomplete_initial], None, rng
        )[0]
        if observations.history_values is not None:
            observations.history_values[incomplete_initial] = model.history_features.update_values(
                None, None, state[incomplete_initial]
            )
    steps = []
    previous = None
    while len(gap_index):
        if previous is not None:
            observations = model.history_features.attach_to_next_step(
                previous, rows.observations.take(index.repeat(path_count)).replace_fields(state=state)
            )
        drawn_actions = draw_classes(model.action_shares[observations.z].T, rng.random(len(observations)))
        observations = observations.replace_fields(
            state=state, action=np.where(observations.action == MISSING_CODE, drawn_actions, observations.action)
        )
        steps.append((gap_index, index, observations))
        next_observations = rows.observations.take((index + 1).repeat(path_count))
        state, log_likelihood = _draw_missing(
            model.state, observations, next_observations.state, next_observations.covariates, rng
        )
        log_weights[gap_index] += log_likelihood.reshape(-1, path_count)
        gap_continues = ~rows.is_complete[index + 1] & rows.has_next_row[index + 1]
        gap_index = gap_index[gap_continues]
        index = index[gap_continues] + 1
        state = state[gap_continues.repeat(path_count)]
        previous = observations.take(np.flatnonzero(gap_continues.repeat(path_count)))
    states = rows.observations.state.copy()
    actions = rows.observations.action.copy()
    best_path = log_weights.argmax(axis=1)
    for gap_index, index, observations in steps:
        selected = np.arange(len(index)) * path_count + best_path[gap_index]
        states[index] = observations.state[selected]
        actions[index] = observations.action[selected]
    return rows.with_observations(rows.observations.replace_fields(state=states, action=actions))


def _draw_missing(
    stage: EquationSystem,
    observations: ObservationBatch,
    observed: Array,
    covariates: Array | None,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """Return `observed` with its missing values drawn, and each row's log-likelihood of the observed values."""
    values = observed.copy()
    log_likelihood = np.zeros(len(observations))
    for j, parameters, column in stage.iterate_causal_order(observations, covariates):
        equation = stage.equations[j]
        is_missing = np.isnan(observed[:, j])
        observed_rows = np.flatnonzero(~is_missing)
        missing_rows = np.flatnonzero(is_missing)
        if len(observed_rows):
            log_likelihood[observed_rows] += equation.compute_log_density(
                observed[observed_rows, j], parameters[:, observed_rows], observations.z[observed_rows]
            )
        if len(missing_rows):
            noise = equation.recover_noise(
                observed[missing_rows, j], parameters[:, missing_rows], observations.z[missing_rows], rng
            )
            drawn = equation.replay_noise(noise, parameters[:, None, missing_rows], observations.z[None, missing_rows])[
                1
            ][0]
            values[missing_rows, j] = stage.response_types[j].clip_to_support(drawn)
        if column is not None:
            column[:] = values[:, j]
    return values, log_likelihood
