"""The probability that each part of a step is observed, given the history (Robins, Rotnitzky and Zhao 1995)."""

import numpy as np

from cfstat import tuning
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.estimation.value.follow_up import find_closed_times, is_open
from cfstat.estimation.value.observed_history import HistoryColumns, ObservedHistory, solve_least_squares
from cfstat.learners.likelihood import compute_multinomial_coefficients, fit_multinomial, softmax
from cfstat.learners.newton import DenseDesign


class ObservationModel:
    """A logistic regression of `is_observed` on `columns`, among the rows where `is_at_risk` is True."""

    def __init__(self, rows: Trajectories, columns: HistoryColumns, is_at_risk: Array, is_observed: Array) -> None:
        self.is_at_risk = is_at_risk
        self.is_observed = is_observed
        self._index = np.flatnonzero(is_at_risk)
        self._columns = columns
        self.has_variation = bool((is_at_risk & is_observed).any() and (is_at_risk & ~is_observed).any())
        if self.has_variation:
            self._person = rows.person[is_at_risk]
            outcome = is_observed[is_at_risk].astype(np.intp)
            self._weights = rows.sampling_design.weights[self._person]
            self._values = columns.standardise_columns(self._index, self._weights).values
            penalty = tuning.OBSERVATION_PRIOR_PRECISION * (np.arange(len(self._values)) > 0)
            self._fit = fit_multinomial(DenseDesign(self._values.T, self._weights), outcome, 2, penalty=penalty)

    def predict_probability(self, bootstrap_weights: Array | None = None) -> Array:
        """Return each row's probability of observation under `bootstrap_weights`; 1 for rows that are not at risk."""
        return (
            self._compute_probability(self._values, bootstrap_weights)
            if self.has_variation
            else np.ones(len(self.is_at_risk))
        )

    def predict_probability_with(self, leading_columns: HistoryColumns) -> Array:
        """Return each row's probability of observation, with the first columns replaced by `leading_columns`."""
        modified_columns = self._columns._replace(
            values=np.vstack([leading_columns.values, self._columns.values[len(leading_columns.values) :]])
        )
        return self._compute_probability(
            modified_columns.standardise_columns(self._index, self._weights, self._columns).values, None
        )

    def _compute_probability(self, values: Array, bootstrap_weights: Array | None) -> Array:
        probability = np.ones(len(self.is_at_risk))
        coefficients = compute_multinomial_coefficients(
            self._fit.compute_one_step_estimate(bootstrap_weights, self._person), 2
        )
        probability[self._index] = softmax(coefficients @ values)[1]
        return probability


class MissingnessModel:
    """Observation models for a visit's `action`, a decision's `reward`, and `attendance` at the next visit.

    No row is at risk beyond `horizon`, after the table's last time, or at a time without decisions.
    """

    def __init__(self, rows: Trajectories, schema: Schema, history: ObservedHistory, horizon: int) -> None:
        action, reward, next_visit = mark_due_rows(rows, schema, horizon)
        self.action = ObservationModel(rows, history.before_action, *action)
        self.reward = ObservationModel(rows, history.after_action, *reward)
        reward_residuals = _compute_reward_residuals(rows, history.after_action, np.flatnonzero(reward[0] & reward[1]))
        self.attendance = ObservationModel(
            rows, history.after_action.append_columns(reward_residuals[None]), *next_visit
        )


def mark_due_rows(rows: Trajectories, schema: Schema, horizon: int) -> list[tuple[Array, Array]]:
    """Return the masks (is due, is observed) of each row's action, reward and next visit, in that order."""
    time = rows.observations.time
    closed_times = find_closed_times(rows)
    is_visit = (
        rows.has_known_state
        & (rows.step < horizon)
        & (time <= time[rows.has_action].max())
        & is_open(time, closed_times)
    )
    is_decision = is_visit & rows.has_action
    is_due = is_decision & (rows.step < horizon - 1) & (time < time.max())
    is_due &= is_open(time + schema.time_index.increment, closed_times)
    # A terminal event that is recorded on its step precedes any dropout, so only survivors are at risk.
    if (rows.is_terminal & ~rows.has_next_row & rows.has_action).any():
        is_due &= ~rows.is_terminal
    is_attended = rows.is_terminal | (rows.has_next_row & np.roll(rows.has_known_state, -1))
    return [(is_visit, rows.has_action), (is_decision, ~np.isnan(rows.reward)), (is_due, is_attended)]


def _compute_reward_residuals(rows: Trajectories, columns: HistoryColumns, index: Array) -> Array:
    """Return the reward's residuals on `columns` at the rows `index`, and 0 elsewhere.

    A low reward may predict dropout. Since the residual is 0 where the reward is missing, it does not leak the outcome.
    """
    reward_residuals = np.zeros(len(rows))
    weights = rows.sampling_design.weights[rows.person[index]]
    if len(index):
        values = columns.standardise_columns(index, weights).values
        reward = rows.reward[index]
        reward_residuals[index] = reward - solve_least_squares(values, reward, weights) @ values
    return reward_residuals
