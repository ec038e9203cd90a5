"""The adjustment of scores for the first row, which gives a trial with fixed arms the precision of an ANCOVA.

Q pools all steps, so it can miss how the first states predict late rewards. With g(h, a) the cross-fitted regression of
the return's residual on the first row, the adjustment has mean 0 if the propensity is right:

    sum over a of policy(a | h) * g(h, a) - weight at entry * g(h, logged arm).
"""

import copy

import numpy as np

from cfstat.data.trajectories import Array
from cfstat.estimation.value.cumulative import compute_cumulative_scores, compute_cumulative_weights
from cfstat.estimation.value.q_function import QFunction
from cfstat.estimation.value.regression import CrossFittedRidge, gather_rows


def compute_entry_adjustment(q_function: QFunction, weights: Array) -> Array:
    """Return the term to add to each person's cumulative score, whose row `weights` have shape (rows,)."""
    models = q_function.models
    rows = models.rows
    first_rows = rows.first_rows
    all_arms = copy.copy(q_function)
    all_arms.policy = q_function.policy._replace(ratios=models.recording_weights)
    follow_up_weights = compute_cumulative_weights(all_arms).values
    scores = compute_cumulative_scores(all_arms, follow_up_weights)
    entry_weights = follow_up_weights * (rows.step == 0)
    residuals = (scores - q_function.predict_initial_values())[rows.person] / np.where(entry_weights, entry_weights, 1)

    ridge = CrossFittedRidge(models.folds, models.features.values, models.features.groups, entry_weights)
    inverse_grams = ridge.invert_grams(ridge.tune_penalties(residuals[ridge.tuning_positions]))
    coefficients = ridge.fit_coefficients(residuals, inverse_grams)
    features = gather_rows(models.features.values, first_rows)
    predictions = np.empty((rows.people, coefficients.shape[1]))
    for fold, fold_coefficients in enumerate(coefficients):
        is_held_out = models.folds.person_fold == fold
        predictions[is_held_out] = features[is_held_out] @ fold_coefficients.T
    logged = predictions[np.arange(rows.people), rows.observations.action[first_rows]]
    expected = np.vecdot(predictions, q_function.policy.probabilities[:, first_rows].T)
    return np.asarray(expected - weights[first_rows] * logged)
