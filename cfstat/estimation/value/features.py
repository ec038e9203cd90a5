"""The regressors of the nuisance models: the current row and summaries of earlier states, actions and rewards."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cfstat import tuning
from cfstat.core.random import create_rng
from cfstat.data.history_features import HistoryFeature, HistoryFeatures
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.estimation.value.random_effect import RandomEffectModel, fit_random_effect_model
from cfstat.learners.base import LM
from cfstat.learners.ridge import ActionRidge, build_preconditioner
from cfstat.limits import BLOCK_ROWS
from cfstat.policies.features import count_categories, expand_indicators, fit_features
from cfstat.policies.views import ObservedView

# The role of a feature. STATE, BASELINE and RECENT features are never screened out.
STATE, BASELINE, RECENT, CLOCK, OTHER = range(5)
_MAX_FLOAT64_ENTRIES = 2**24


@dataclass(frozen=True, eq=False)
class FeatureTable:
    """Standardised features of every row. Column 0 is the intercept."""

    values: Array  # (rows, features)
    groups: Array  # (features,): penalty groups, as for `ActionRidge`
    roles: Array  # (features,)


def build_feature_table(rows: Trajectories, schema: Schema, seed: int) -> FeatureTable:
    """Screen the candidate features on a sample of people, and compute the selected ones for all `rows`."""
    sample = rows.sample_people(tuning.VALUE_SAMPLE_ROWS, create_rng(seed, "value features"))
    candidates = _CandidateFeatures(sample, schema)
    raw, groups, roles = candidates.compute(sample)
    weights = sample.sampling_design.weights[sample.person] * sample.has_known_state
    gram = (raw * weights) @ raw.T / weights.sum()
    transform = build_preconditioner(gram, groups >= 0)
    is_selected = gram.diagonal() - gram[0] ** 2 > 1e-12
    is_selected &= (roles < CLOCK) | _screen_features(transform @ raw, groups, sample, len(schema.actions))
    is_selected[0] = True
    transform = transform[is_selected]
    is_small = len(rows) * len(transform) <= _MAX_FLOAT64_ENTRIES
    values = np.empty((len(rows), len(transform)), dtype=np.float64 if is_small else np.float32)
    for people in np.array_split(np.arange(rows.people), min(len(rows) // BLOCK_ROWS + 1, rows.people)):
        block = (
            raw if sample is rows and len(people) == rows.people else candidates.compute(rows.select_people(people))[0]
        )
        start = rows.first_rows[people[0]]
        values[start : start + block.shape[1]] = block.T @ transform.T
    return FeatureTable(values, groups[is_selected], roles[is_selected])


def append_world_shifts(table: FeatureTable, rows: Trajectories, schema: Schema, worlds: Array) -> FeatureTable:
    """Return `table` with each level's columns of the mean state in `worlds` less the observed one.

    `worlds` has shape (worlds, rows, states). These shifts depend on the whole history. They need not predict a reward,
    but they predict a fair policy's later decisions, and so its value.
    """
    shifts = np.nan_to_num(worlds.mean(axis=0) - rows.observations.state)
    shifts = shifts[:, np.equal(count_categories(schema.states), 0)]
    columns = np.zeros((len(rows), len(schema.levels), shifts.shape[1]), dtype=table.values.dtype)
    for level in np.unique(rows.level):
        mask = rows.observations.z == level
        columns[mask, level] = shifts[mask] - shifts[mask].mean(axis=0)
    # With many levels and states, the levels share one column for each state.
    is_crossed = columns[0].size <= tuning.MAX_CROSSED_FEATURES
    columns = columns.reshape(len(rows), -1) if is_crossed else columns.sum(axis=1)
    scales = columns.std(axis=0)
    indices = np.flatnonzero(scales > 1e-9)
    return FeatureTable(
        np.hstack([table.values, columns[:, indices] / scales[indices]]),
        np.r_[table.groups, np.abs(table.groups).max() + 1 + indices % max(shifts.shape[1], 1)],
        np.r_[table.roles, np.full(len(indices), RECENT)],
    )


def mark_rewarded_rows(rows: Trajectories) -> Array:
    """Return a mask of the rows that have a state, an action and a reward."""
    return np.asarray(rows.has_known_state & rows.has_action & ~np.isnan(rows.reward))


def mark_followed_rows(rows: Trajectories) -> Array:
    """Return a mask of the decisions whose successor is known: a terminal event, or a row with a state."""
    return np.asarray(
        rows.has_known_state
        & rows.has_action
        & (rows.is_terminal | (rows.has_next_row & np.roll(rows.has_known_state, -1)))
    )


class _CandidateFeatures:
    """Knots, scales and the regression that residualises earlier rewards, all fitted on `sample`."""

    def __init__(self, sample: Trajectories, schema: Schema) -> None:
        self._sample = sample
        self._schema = schema
        self._imputer = ObservedView.from_trajectories(sample)
        self._classes = count_categories(schema.states)
        states = self._imputer.compute_states(sample)
        weights = sample.sampling_design.weights[sample.person]
        classes = self._classes, count_categories(schema.covariates)
        self._basis, self._basis_groups = fit_features(states, sample.observations, weights, np.ones(1), classes)
        numbers = expand_indicators(states[0], self._classes)
        self._state_mean = numbers.mean(axis=1, keepdims=True)
        self._state_scale = np.where(np.ptp(numbers, axis=1) > 0, numbers.std(axis=1), 1.0)[:, None]
        rewards = sample.reward[mark_rewarded_rows(sample)]
        self._reward_mean = float(rewards.mean()) if len(rewards) else 0.0
        self._reward_scale = float(rewards.std()) if len(rewards) and np.ptp(rewards) else 1.0
        clocks = _get_clocks(sample)[: 1 + bool(np.ptp(sample.observations.time[sample.first_rows]))]
        shares = np.linspace(0, 1, tuning.MAX_DISCRETE_VALUES)
        self._cuts = [np.unique(np.quantile(clock, shares, method="lower"))[1:] for clock in clocks]

    def compute(self, rows: Trajectories) -> tuple[Array, Array, Array]:
        """Return the features of shape (features, rows), their penalty groups and their roles."""
        states = self._imputer.compute_states(rows)
        basis = self._basis(states, rows.observations)
        is_line = self._basis_groups > 0
        is_state = is_line & (self._basis_groups <= len(self._classes))
        lines, curves = basis[is_line], basis[self._basis_groups < 0]
        levels = self._encode_levels(rows)
        # Each block is (values, role, whether it is curved, group within the block).
        blocks: list[tuple[Array, int, bool, Array | int]] = [
            (basis[is_state], STATE, False, self._basis_groups[is_state]),
            (basis[is_line & ~is_state], BASELINE, False, self._basis_groups[is_line & ~is_state]),
            (levels, BASELINE, False, 0),
            (curves, OTHER, True, self._basis_groups[self._basis_groups < 0]),
            (1.0 * np.isnan(rows.observations.state.T[~self._is_always_observed]), OTHER, False, 0),
        ]
        if len(levels) * len(lines) <= tuning.MAX_CROSSED_FEATURES:
            blocks += [(level * lines, OTHER, False, self._basis_groups[is_line]) for level in levels]
        if len(levels) * len(curves) <= tuning.MAX_CROSSED_FEATURES:
            blocks += [(level * curves, OTHER, True, 0) for level in levels]
        for clock, cuts in zip(_get_clocks(rows), self._cuts):
            blocks.append((1.0 * (clock >= cuts[:, None]), CLOCK, False, 0))
        if not self._schema.is_single_decision:
            recent = self._summarise_rewards_and_actions(rows, basis)
            past_states = self._summarise_states(rows, states[0])
            blocks += [
                (recent, RECENT, False, np.arange(len(recent))),
                (past_states, OTHER, False, np.arange(len(past_states))),
                (lines / (1 + rows.step), OTHER, False, 0),
            ]
        groups, roles = [np.zeros(1, dtype=np.intp)], [np.array([BASELINE])]
        for values, role, is_curved, local_groups in blocks:
            codes = np.unique(np.broadcast_to(local_groups, len(values)), return_inverse=True)[1]
            groups.append((codes + sum(map(len, groups))) * (-1 if is_curved else 1))
            roles.append(np.full(len(values), role))
        return np.vstack([basis[:1], *(block[0] for block in blocks)]), np.concatenate(groups), np.concatenate(roles)

    @cached_property
    def _is_always_observed(self) -> Array:
        return np.asarray(~np.isnan(self._sample.observations.state[self._sample.has_known_state]).any(axis=0))

    def _encode_levels(self, rows: Trajectories) -> Array:
        return np.asarray(1.0 * (rows.observations.z == np.arange(1, len(self._schema.levels))[:, None]))

    def _summarise_states(self, rows: Trajectories, states: Array) -> Array:
        """Return the previous value and the running mean of each standardised state."""
        numbers = (expand_indicators(states, self._classes) - self._state_mean) / self._state_scale
        functions = ("lag", 1), ("cummean", 0)
        memory = HistoryFeatures.from_terms(
            HistoryFeature(name, j, span=span) for j in range(len(numbers)) for name, span in functions
        )
        past = memory.attach_to_trajectories(
            replace(rows, observations=rows.observations.replace_fields(state=numbers.T))
        ).observations.history_values
        return np.asarray(past).T[: len(memory.history_terms)]

    def _summarise_rewards_and_actions(self, rows: Trajectories, basis: Array) -> Array:
        """Return the previous reward and action, the person's random effect, and each action's running means."""
        is_rewarded, action = mark_rewarded_rows(rows), rows.observations.action
        residual = self._residualise_rewards(rows, basis)
        evidence = self._random_effect.compute_evidence(action, residual)
        score, precision = (_sum_earlier_rows(rows, terms * is_rewarded) for terms in evidence)
        residual = (residual - self._random_effect.mean[action]) * is_rewarded
        columns = [_lag_values(rows, self._standardise_rewards(rows)), score / (1 + precision)]
        action_count = len(self._schema.actions)
        for code in range(action_count if action_count <= tuning.MAX_ACTIONS_WITH_HISTORY else 0):
            is_taken = 1.0 * (rows.observations.action == code)
            action_counts = _sum_earlier_rows(rows, is_taken * is_rewarded)
            columns.append(_sum_earlier_rows(rows, is_taken * residual) / (action_counts + 1))
            if code:
                centred = is_taken - rows.has_action / action_count
                columns += [_lag_values(rows, centred), _sum_earlier_rows(rows, centred) / (rows.step + 1)]
        return np.array(columns)

    def _residualise_rewards(self, rows: Trajectories, basis: Array) -> Array:
        fitted = self._reward_coefficients @ np.vstack([basis, self._encode_levels(rows)])
        return np.asarray(self._standardise_rewards(rows) - fitted[rows.observations.action, np.arange(len(rows))])

    @cached_property
    def _random_effect(self) -> RandomEffectModel:
        sample = self._sample
        residual = self._residualise_rewards(
            sample, self._basis(self._imputer.compute_states(sample), sample.observations)
        )
        return fit_random_effect_model(sample, residual, mark_rewarded_rows(sample), len(self._schema.actions))

    def _standardise_rewards(self, rows: Trajectories) -> Array:
        return np.where(mark_rewarded_rows(rows), (rows.reward - self._reward_mean) / self._reward_scale, 0.0)

    @cached_property
    def _reward_coefficients(self) -> Array:
        sample = self._sample
        levels = self._encode_levels(sample)
        regressors = np.vstack([self._basis(self._imputer.compute_states(sample), sample.observations), levels])
        groups = np.r_[self._basis_groups, np.ones(len(levels), dtype=np.intp)]
        weights = sample.sampling_design.weights[sample.person] * mark_rewarded_rows(sample)
        ridge = ActionRidge(
            regressors, groups, sample.observations.action, len(self._schema.actions), weights, LM.ridge
        )
        rewards = self._standardise_rewards(sample)
        ridge.tune_penalties(rewards)
        return ridge.fit(rewards)


def _get_clocks(rows: Trajectories) -> tuple[Array, Array]:
    return rows.step, rows.observations.time


def _lag_values(rows: Trajectories, values: Array) -> Array:
    return np.where(rows.step > 0, np.roll(values, 1), 0.0)


def _sum_earlier_rows(rows: Trajectories, values: Array) -> Array:
    totals = np.cumsum(values) - values
    return np.asarray(totals - np.repeat(totals[rows.first_rows], rows.lengths))


def _screen_features(features: Array, groups: Array, rows: Trajectories, action_count: int) -> Array:
    """Return a mask of the features whose group predicts the reward, the best next reward, or a terminal event."""
    weights = rows.sampling_design.weights[rows.person]
    is_selected = np.zeros(len(groups), dtype=bool)

    def select_target_features(target: Array, is_known: Array) -> Array:
        ridge = ActionRidge(features, groups, rows.observations.action, action_count, weights * is_known, LM.ridge)
        ridge.tune_penalties(target)
        coefficients = ridge.fit(target)
        action, known_features = rows.observations.action[is_known], features[:, is_known]
        terms = coefficients[action].T * known_features
        variance = np.mean((target[is_known] - terms.sum(axis=0)) ** 2) + 1e-9 * np.var(target[is_known])
        for group in np.unique(groups):
            chi_square = len(action) * terms[groups == group].sum(axis=0).var() / (variance + 1e-300)
            is_selected[groups == group] |= chi_square > tuning.MIN_FEATURE_CHI_SQUARE
        return coefficients

    is_rewarded, is_followed = mark_rewarded_rows(rows), mark_followed_rows(rows)
    if is_rewarded.any():
        best_reward = (select_target_features(np.where(is_rewarded, rows.reward, 0.0), is_rewarded) @ features).max(
            axis=0
        )
        if (is_followed & ~rows.is_terminal).any():
            select_target_features(np.roll(best_reward, -1), is_followed & ~rows.is_terminal)
            if rows.is_terminal.any():
                select_target_features(1.0 * rows.is_terminal, is_followed)
    return is_selected
