"""The observed history at each decision, as regression columns that are labelled with their source state."""

from typing import NamedTuple

import numpy as np

from cfstat import tuning
from cfstat.data.history_features import ACTION_SOURCE, HistoryFeature, HistoryFeatures
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.policies.features import count_categories, expand_indicators
from cfstat.policies.views import ObservedView

NO_STATE = -1


class HistoryColumns(NamedTuple):
    values: Array  # (columns, rows)
    state: Array  # the index of the state that each column comes from, or NO_STATE

    def append_columns(self, values: Array, state: Array | int = NO_STATE) -> HistoryColumns:
        return HistoryColumns(np.vstack([self.values, values]), np.r_[self.state, np.broadcast_to(state, len(values))])

    def standardise_columns(
        self, index: Array, weights: Array, reference: HistoryColumns | None = None
    ) -> HistoryColumns:
        """Return an intercept and the non-constant columns at the rows `index`, standardised under `weights`.

        The means and variances are those of `reference`, if given.
        """
        reference_values = (self if reference is None else reference).values[:, index]
        weights = weights / weights.sum()
        is_varying = np.ptp(reference_values, axis=1) > 1e-9 * np.abs(reference_values).max(axis=1)
        means = (reference_values[is_varying] @ weights)[:, None]
        scales = np.sqrt((reference_values[is_varying] - means) ** 2 @ weights)[:, None]
        values = (self.values[np.ix_(is_varying, index)] - means) / scales
        return HistoryColumns(np.ones((1, len(index))), np.array([NO_STATE])).append_columns(
            values, self.state[is_varying]
        )


def build_time_indicators(rows: Trajectories) -> list[Array]:
    """Return indicators of step >= threshold and, if entry times differ, of time >= threshold: (thresholds, rows)."""
    time_axes = (rows.step, rows.observations.time)[: 1 + bool(np.ptp(rows.observations.time[rows.first_rows]))]
    axis_thresholds = (
        np.unique(np.quantile(time_axis, np.linspace(0, 1, tuning.MAX_DISCRETE_VALUES), method="lower"))[1:]
        for time_axis in time_axes
    )
    return [1.0 * (time_axis >= thresholds[:, None]) for time_axis, thresholds in zip(time_axes, axis_thresholds)]


class ObservedHistory:
    """Three nested sets of regression columns for each row.

    `current` holds the states, z and the covariates; a missing state takes its last observed value. `before_action`
    adds the states' squares, the lag and running mean of each state and of the action, and time indicators.
    `after_action` adds the row's action and its products with `current`.
    """

    def __init__(self, rows: Trajectories, schema: Schema) -> None:
        observations = rows.observations
        category_counts = count_categories(schema.states)
        imputed_states = ObservedView.from_trajectories(rows).compute_states(rows)[0]
        states = expand_indicators(imputed_states, category_counts)
        source = np.repeat(np.arange(len(category_counts)), np.maximum(category_counts, 1))
        level_indicators = observations.z == np.arange(1, len(schema.levels))[:, None]
        covariates = expand_indicators(observations.covariates, count_categories(schema.covariates))
        self.current = HistoryColumns(states, source).append_columns(level_indicators).append_columns(covariates)

        history_sources = [(j, -1) for j in range(len(states))] + [
            (ACTION_SOURCE, code) for code in range(1, len(schema.actions))
        ]
        history_features = HistoryFeatures.from_terms(
            HistoryFeature(function, *history_source, span)
            for history_source in history_sources
            for function, span in (("lag", 1), ("cummean", 0))
        )
        history_values = np.asarray(
            history_features.attach_to_trajectories(
                rows.with_observations(observations.replace_fields(state=states.T))
            ).observations.history_values
        )
        self.before_action = (
            self.current.append_columns((states - states.mean(axis=1, keepdims=True)) ** 2, source)
            .append_columns(
                history_values.T[: len(history_features.history_terms)],
                np.array(
                    [
                        NO_STATE if term.source == ACTION_SOURCE else source[term.source]
                        for term in history_features.history_terms
                    ]
                ),
            )
            .append_columns(np.vstack(build_time_indicators(rows)))
        )
        self._codes = np.arange(1, len(schema.actions))[:, None]
        self._shares = (observations.action == self._codes).mean(axis=1)
        self.after_action = self.with_actions(observations.action)

    def with_actions(self, action: Array) -> HistoryColumns:
        """Return the columns of `after_action` with the logged actions replaced by `action`."""
        columns = self.before_action
        centred = self.current.values - self.current.values.mean(axis=1, keepdims=True)
        for is_selected, share in zip(action == self._codes, self._shares):
            columns = columns.append_columns(is_selected[None]).append_columns(
                (is_selected - share) * centred, self.current.state
            )
        return columns


def solve_least_squares(columns: Array, targets: Array, weights: Array) -> Array:
    """Return coefficients of shape (..., columns) for `targets` of shape (..., rows). `columns` may be collinear."""
    weighted = columns * (weights / weights.sum())
    return np.linalg.solve(weighted @ columns.T + 1e-8 * np.eye(len(columns)), weighted @ targets.T).T
