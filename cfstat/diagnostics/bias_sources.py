"""The bias of a gain in value when unobserved outcomes differ from observed outcomes.

An outcome is observed only under the logged action, only if the next visit is attended, and only if it is not missing.
In each case, let gap_t be the mean observed outcome minus the mean unobserved outcome, given the history. Then (Robins,
Rotnitzky and Scharfstein 2000)

    bias of a value = sum over steps t of gamma^t * E[gap_t * P(unobserved | history)], along the policy's trajectories.

A cause U with partial R^2 of r_y with the outcome, and of r_d with being observed, gives (Cinelli and Hazlett 2020)

    |gap_t| = sqrt(r_y * r_d / (1 - r_d)) * SD(outcome_t | history, action) / SD(observed | history).

The square root is the bias factor.
"""

from typing import NamedTuple

import numpy as np

from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.estimation.value.fitted_q import FittedQEstimator
from cfstat.estimation.value.missingness import MissingnessModel
from cfstat.estimation.value.observed_history import HistoryColumns, ObservedHistory, solve_least_squares
from cfstat.estimation.value.occupancy import estimate_occupancy
from cfstat.estimation.value.remaining_return import compute_remaining_return
from cfstat.policies.adapters import Actor

CONFOUNDING, DROPOUT, MISSING_REWARDS = BIAS_SOURCES = (
    "confounding",
    "dropout",
    "blank rewards",
)  # in the order of a RemainingReturn
# Lower bound on the selection event's residual SD; keeps the bias finite if the history determines the action.
_MIN_RESIDUAL_SD = 1e-3


class BiasSensitivity(NamedTuple):
    """The bias of a gain per unit of the bias factor, or of the shift in the unobserved outcomes."""

    worst_case: float  # per unit of the bias factor, with the signs that favour the policy
    one_directional: float  # per unit of the bias factor, with one sign for all rows
    per_shift: float  # per SD of the outcome in the gap, with the signs that favour the policy


class PolicyProfile(NamedTuple):
    """The action probabilities, occupancy and outcomes of one policy, from which its bias is computed."""

    probabilities: Array  # (actions, rows)
    scaled_occupancy: Array  # (sources, rows): the discounted occupancy, times the SD of the source's outcome
    outcomes: Array  # (sources, rows), or NaN


class BiasAnalysis:
    """Selection models for each source of bias. `applicable_sources` lists those that the table does not rule out."""

    def __init__(
        self, rows: Trajectories, schema: Schema, logged: Actor, gamma: float, horizon: int, seed: int
    ) -> None:
        self._rows = rows
        self._gamma = gamma
        self._horizon = horizon
        self._state_count = len(schema.states)
        self._weights = rows.sampling_design.weights[rows.person]
        self._history = ObservedHistory(rows, schema)
        self._fitted_q = FittedQEstimator(rows, schema, gamma, horizon, seed=seed)
        self._logged_probabilities = logged.compute_probabilities(rows)
        missingness = MissingnessModel(rows, schema, self._history, horizon)
        observation_models = {DROPOUT: missingness.attendance, MISSING_REWARDS: missingness.reward}
        self.applicable_sources = [
            CONFOUNDING,
            *(name for name, observation_model in observation_models.items() if observation_model.has_variation),
        ]
        # For each source: the mask of rows at risk, and the event indicators and probabilities in shape (events, rows).
        action_indicators = rows.observations.action == np.arange(len(schema.actions))[:, None]
        self._events = {CONFOUNDING: (missingness.reward.is_at_risk, action_indicators, self._logged_probabilities)} | {
            name: (
                observation_model.is_at_risk,
                observation_model.is_observed[None],
                observation_model.predict_probability()[None],
            )
            for name, observation_model in observation_models.items()
        }
        self._unobserved_probability = {CONFOUNDING: 1 - self._logged_probabilities}  # shape (actions, rows)
        for name in self.applicable_sources[1:]:
            histories = (self._history.with_actions(np.full(len(rows), code)) for code in range(len(schema.actions)))
            self._unobserved_probability[name] = 1 - np.array(
                [observation_models[name].predict_probability_with(history) for history in histories]
            )
        self._selection_r2 = {name: self._compute_selection_r2(name) for name in self.applicable_sources}

    def build_profile(self, actor: Actor, is_logged: bool = False) -> PolicyProfile:
        """Return the `PolicyProfile` of `actor`. With `is_logged`, confounding gets weight 0, as it causes no bias."""
        rows = self._rows
        probabilities = actor.compute_probabilities(self._rows)
        returns = compute_remaining_return(
            rows, self._fitted_q.predict_steps(probabilities), self._gamma, self._horizon
        )
        discounted_sd = np.array([remaining.residual_sd for remaining in returns]) * self._gamma ** np.arange(
            self._horizon
        )
        discounted_sd[BIAS_SOURCES.index(CONFOUNDING)] *= not is_logged
        weighted_occupancy = estimate_occupancy(
            rows,
            self._history.current,
            probabilities,
            self._logged_probabilities,
            self._events[DROPOUT][2][0],
            discounted_sd,
        )
        return PolicyProfile(probabilities, weighted_occupancy, np.array([remaining.values for remaining in returns]))

    def compute_sensitivity(self, source: str, policy: PolicyProfile, comparator: PolicyProfile) -> BiasSensitivity:
        """Return the unit biases of the gain of `policy` over `comparator` under `source`.

        The gap takes a separate sign for each action, and for the rows in which `policy` gives that action a higher,
        equal or lower probability than `comparator`.
        """
        at_risk, observed, probability = self._events[source]
        unobserved_probability = self._unobserved_probability[source]
        source_index = BIAS_SOURCES.index(source)
        residual_sd = np.sqrt(
            np.average((observed - probability)[:, at_risk] ** 2, axis=1, weights=self._weights[at_risk])
        )
        residual_sd = np.maximum(residual_sd, _MIN_RESIDUAL_SD)
        excess = (
            policy.scaled_occupancy[source_index] * policy.probabilities
            - comparator.scaled_occupancy[source_index] * comparator.probabilities
        )
        if source == CONFOUNDING:
            one_directional = np.abs((excess - probability * excess.sum(axis=0)).sum(axis=1) / residual_sd).max()
        else:
            one_directional = abs((excess * unobserved_probability).sum()) / residual_sd[0]
        difference_sign = np.sign((policy.probabilities - comparator.probabilities).round(9))
        by_action = sum(
            np.abs((excess * unobserved_probability * (difference_sign == sign)).sum(axis=1)) for sign in (-1, 0, 1)
        )
        return BiasSensitivity(float(np.sum(by_action / residual_sd)), float(one_directional), float(np.sum(by_action)))

    def compute_benchmarks(self, source: str, profile: PolicyProfile) -> Array:
        """Return each state's partial R^2 with the outcome and with the selection event, in shape (2, states)."""
        outcome = profile.outcomes[BIAS_SOURCES.index(source)]
        index = np.flatnonzero(~np.isnan(outcome))
        step = self._rows.step[index]
        weights = self._weights[index]
        step_means = np.bincount(step, weights * outcome[index]) / (np.bincount(step, weights) + 1e-300)
        outcome_r2 = self._compute_partial_r2(
            self._history.after_action, index, (outcome[index] - step_means[step])[None]
        )
        return np.array([outcome_r2, self._selection_r2[source]])

    def _compute_selection_r2(self, source: str) -> Array:
        """Return each state's partial R^2 with the selection event of `source`, in shape (states,)."""
        at_risk, observed, _ = self._events[source]
        columns = self._history.before_action if source == CONFOUNDING else self._history.after_action
        return self._compute_partial_r2(columns, np.flatnonzero(at_risk), 1.0 * observed[:, at_risk])

    def _compute_partial_r2(self, columns: HistoryColumns, index: Array, targets: Array) -> Array:
        """Return the adjusted partial R^2 of each state's columns, maximised over `targets`, in shape (states,)."""
        if not len(index):
            return np.zeros(self._state_count)
        weights = self._weights[index]
        values, source_state = columns.standardise_columns(index, weights)
        targets = targets - np.average(targets, axis=1, weights=weights)[:, None]

        def compute_variance(column_selector: Array) -> Array:
            residuals = (
                targets - solve_least_squares(values[column_selector], targets, weights) @ values[column_selector]
            )
            return np.asarray(residuals**2 @ weights / max(len(index) - len(values[column_selector]), 1))

        full_variance = compute_variance(np.arange(len(source_state)))
        min_variance = 1e-9 * (targets**2 @ weights) / len(index) + 1e-300
        shares = [
            1 - (full_variance + min_variance) / (compute_variance(source_state != state_index) + min_variance)
            for state_index in range(self._state_count)
        ]
        return np.maximum(np.max(shares, axis=1), 0)
