"""History features for policies, and the test of whether they improve prediction."""

import numpy as np

from cfstat import tuning
from cfstat.core.random import create_rng
from cfstat.data.history_features import HistoryFeatures
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, ObservationBatch, Trajectories
from cfstat.formula import find_history_terms, quote_name
from cfstat.learners.base import LM
from cfstat.learners.ridge import ActionRidge
from cfstat.policies.features import count_categories, fit_features
from cfstat.transitions.search import compute_paired_t


def append_history_features(history_features: HistoryFeatures, states: Array, rows: Trajectories) -> Array:
    """Append each world's history features to `states`, shape (worlds, rows, states), along the last axis."""
    if not history_features:
        return states
    history_values = [
        history_features.attach_to_trajectories(
            rows.with_observations(rows.observations.replace_fields(state=state))
        ).observations
        for state in states
    ]
    return np.concatenate([states, np.array([observations.history_values for observations in history_values])], axis=2)


def update_history_features(
    history_features: HistoryFeatures, previous_result: Array | None, previous: ObservationBatch | None, states: Array
) -> Array:
    """Append the history features for one step, given `previous_result` for the same people's previous rows."""
    if not history_features:
        return states
    world_count, row_count, state_count = states.shape
    history_values = (
        None if previous_result is None else previous_result[..., state_count:].reshape(world_count * row_count, -1)
    )
    action = None if previous is None else np.tile(previous.action, world_count)
    history_values = history_features.update_values(history_values, action, states.reshape(-1, state_count))
    return np.concatenate([states, history_values.reshape(world_count, row_count, -1)], axis=2)


def get_history_sources(history_features: HistoryFeatures) -> tuple[int, ...]:
    """Return the source column index of each history feature in `history_features`."""
    return tuple(history_term.source for history_term in history_features.history_terms)


def select_history_features(rows: Trajectories, schema: Schema, seed: int) -> HistoryFeatures:
    """Return the lag and running mean of each state and of the action if they are predictive, else no features.

    They must significantly improve the held-out prediction of the reward or of a next state. The models include z,
    so history cannot improve them merely by revealing z.
    """
    return rows.cache.get_or_compute(("past", schema, seed), lambda: _select_history_features(rows, schema, seed))


def _select_history_features(rows: Trajectories, schema: Schema, seed: int) -> HistoryFeatures:
    names = [quote_name(name) for name in (*schema.state_names, schema.action)]
    history_features = HistoryFeatures.from_terms(
        history_term for name in names for history_term in find_history_terms(f"lag({name}) + cummean({name})", schema)
    )
    rows = rows.sample_people(tuning.SAMPLE_ROWS, create_rng(seed, "past"))
    index = np.flatnonzero(rows.is_complete & rows.has_action)
    if not (rows.step[index] > 0).any():
        return HistoryFeatures()
    observations = history_features.attach_to_trajectories(rows).observations.take(index)
    person = rows.person[index]
    next_states = np.where(rows.has_next_row[:, None], np.roll(rows.observations.state, -1, axis=0), np.nan)
    targets = np.column_stack([next_states, rows.reward])[index].T
    weights = rows.sampling_design.weights[person]
    is_first_fold = rows.sampling_design.assign_folds(2, create_rng(seed, "past halves"))[person] == 0
    category_counts = count_categories(schema.states), count_categories(schema.covariates)
    inputs = np.hstack([observations.state, np.asarray(observations.history_values)])[None]
    losses = np.zeros((2, len(targets), rows.sampling_design.unit_count))
    for loss, sources in zip(losses, ((), get_history_sources(history_features))):
        features, groups = fit_features(
            inputs, observations, weights, np.ones(1), category_counts, len(schema.levels), sources
        )
        table = features.build_matrix(inputs, observations)
        ridges = {}
        for target, unit_losses in zip(targets, loss):
            is_observed = ~np.isnan(target)
            values = np.nan_to_num(target)
            for held_out in (is_first_fold, ~is_first_fold):
                if (key := (is_observed & ~held_out).tobytes()) not in ridges:
                    training_weights = weights * is_observed * ~held_out
                    ridges[key] = ActionRidge(
                        table, groups, observations.action, len(schema.actions), training_weights, LM.ridge
                    )
                errors = values - (ridges[key].fit(values) @ table)[observations.action, np.arange(len(index))]
                unit_losses += rows.sampling_design.sum_by_unit(person, errors**2 * (is_observed & held_out))
    # Skip noise-free targets, such as counters: any reduction of their approximation error would be significant.
    is_noisy = (
        losses[0].sum(axis=1)
        > tuning.MIN_RELATIVE_ERROR**2
        * np.nan_to_num(np.ma.masked_invalid(targets).var(axis=1).filled(0))
        * weights.sum()
    )
    margins = [
        compute_paired_t(history_loss, baseline_loss) for baseline_loss, history_loss in zip(*losses[:, is_noisy])
    ]
    return history_features if max(margins, default=0) > tuning.STRUCTURE_T_THRESHOLD else HistoryFeatures()
