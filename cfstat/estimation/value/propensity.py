"""Cross-fitted probabilities of the logged action and of each part of a step being observed."""

from typing import NamedTuple

import numpy as np
lazy from scipy.special import chdtri

from cfstat import tuning
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.estimation.value.features import CLOCK, OTHER, STATE, FeatureTable
from cfstat.estimation.value.missingness import mark_due_rows
from cfstat.learners.likelihood import compute_multinomial_coefficients, fit_multinomial, softmax
from cfstat.learners.newton import DenseDesign, LikelihoodFit
from cfstat.policies.allowed_actions import compute_allowed_actions, restrict_probabilities

_MIN_PROBABILITY = 1e-6


class ObservationProbabilities(NamedTuple):
    """For each row, the probability that its action, its reward and its next visit are observed; 1 if not due."""

    action: Array
    reward: Array
    next_visit: Array
    is_next_visit_due: Array


def estimate_propensities(
    rows: Trajectories, schema: Schema, features: FeatureTable, baseline: Array, fold: Array
) -> Array:
    """Return the probability of each action, of shape (actions, rows), given the history with its rewards.

    `baseline` holds the probabilities of the behaviour model, which cannot read rewards. They are kept unless a
    likelihood ratio test shows that the history adds to them. `fold` is each row's cross-fitting fold.
    """
    if schema.is_single_decision or schema.has_fixed_arms:
        return baseline
    index, action_count = np.flatnonzero(rows.has_action & rows.has_known_state), len(schema.actions)
    log_odds = np.log(np.maximum(baseline, _MIN_PROBABILITY))
    reduced = [np.ones(len(rows)), *(log_odds[1:] - log_odds[0])]
    extended = [*reduced, *features.values.T[1:][features.roles[1:] < CLOCK]]
    allowed = compute_allowed_actions(schema, rows.observations)
    if allowed is not None:
        allowed[rows.observations.action[index], index] = True
    reduced_logit, extended_logit = (
        _Logit(rows, columns, rows.observations.action, action_count, index, allowed) for columns in (reduced, extended)
    )
    degrees_of_freedom = max(len(extended) - len(reduced), 1) * (action_count - 1)
    statistic = 2 * (extended_logit.fit.point.log_likelihood - reduced_logit.fit.point.log_likelihood)
    if statistic < chdtri(degrees_of_freedom, tuning.SCREENING_LEVEL):
        return baseline
    return restrict_probabilities(extended_logit.predict_out_of_fold(fold), allowed)


def estimate_observation_probabilities(
    rows: Trajectories, schema: Schema, features: FeatureTable, reward_residual: Array, fold: Array, horizon: int
) -> ObservationProbabilities:
    """Fit a logit for each kind of missingness that occurs within `horizon` steps.

    `reward_residual` is standardised, and 0 where the reward is blank.
    """
    masks = mark_due_rows(rows, schema, horizon)
    columns = list(features.values.T[~np.isin(features.roles, (OTHER, CLOCK))])
    probabilities = []
    for position, (is_due, is_observed) in enumerate(masks):
        probability = np.broadcast_to(1.0, len(rows))
        if (is_due & is_observed).any() and (is_due & ~is_observed).any():
            regressors = [*columns, *_encode_steps(rows, is_due)]
            if position:
                for code in range(1, len(schema.actions)):
                    is_taken = 1.0 * (rows.observations.action == code)
                    regressors += [
                        is_taken,
                        *((is_taken - is_taken.mean()) * features.values.T[features.roles == STATE]),
                    ]
            if position == 2:
                regressors += _encode_reward(rows, reward_residual, is_due)
            logit = _Logit(rows, regressors, is_observed.astype(np.intp), 2, np.flatnonzero(is_due), None)
            probability = np.where(is_due, np.maximum(logit.predict_out_of_fold(fold)[1], tuning.MIN_OBSERVED), 1.0)
        probabilities.append(probability)
    return ObservationProbabilities(probabilities[0], probabilities[1], probabilities[2], masks[2][0])


def _encode_reward(rows: Trajectories, residual: Array, is_due: Array) -> list[Array]:
    """Return the functions of the current reward on which dropout may depend.

    A reward may be blank because the person left. If any is blank, only odd functions of `residual` are used, since
    they cannot single out its value of 0 there.
    """
    rewards = rows.reward[is_due]
    if np.isnan(rewards).any():
        return [residual, np.tanh(2 * residual)]
    cuts = np.unique(np.quantile(rewards, np.arange(1, 10) / 10, method="higher"))
    return [residual, *(2.0 * (rows.reward < cuts[:, None]))]


def _encode_steps(rows: Trajectories, is_due: Array) -> Array:
    """Return indicators of being past each of up to 8 quantiles of the steps at which `is_due` is true."""
    cuts = np.unique(np.quantile(rows.step[is_due], np.linspace(0, 1, 9), method="lower"))[1:]
    return np.asarray(rows.step >= cuts[:, None])


class _Logit:
    """A multinomial logit of `outcome` on `columns`, fitted on the rows in `index` or on an even subsample of them."""

    def __init__(
        self,
        rows: Trajectories,
        columns: list[Array],
        outcome: Array,
        class_count: int,
        index: Array,
        allowed: Array | None,
    ) -> None:
        if len(index) > tuning.MAX_LOGIT_ROWS:
            index = index[np.linspace(0, len(index) - 1, tuning.MAX_LOGIT_ROWS).astype(np.intp)]
        self._columns = columns
        self._class_count = class_count
        self._index = index
        design = DenseDesign(self._gather_rows(index), rows.sampling_design.weights[rows.person[index]])
        penalty = tuning.OBSERVATION_PRIOR_PRECISION * (np.arange(len(columns)) > 0)
        options = None if allowed is None else allowed[:, index]
        self.fit: LikelihoodFit = fit_multinomial(design, outcome[index], class_count, options, penalty)

    def predict_out_of_fold(self, fold: Array) -> Array:
        """Return probabilities of shape (classes, rows). One Newton step removes each fold from the fit."""
        probabilities = np.empty((self._class_count, len(fold)))
        for number in range(fold.max() + 1):
            is_training = fold[self._index] != number
            multipliers = 1.0 * is_training if is_training.any() else None
            parameters = self.fit.compute_one_step_estimate(multipliers, np.arange(len(is_training)))
            index = np.flatnonzero(fold == number)
            logits = compute_multinomial_coefficients(parameters, self._class_count) @ self._gather_rows(index).T
            probabilities[:, index] = softmax(logits)
        return probabilities

    def _gather_rows(self, index: Array) -> Array:
        return np.array([column[index] for column in self._columns], dtype=float).T
