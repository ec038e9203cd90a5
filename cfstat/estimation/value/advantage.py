"""The advantage of a policy's decisions over a baseline policy, along the logged histories.

    advantage = E[sum over steps t of Q_t(h_t, policy) - Q_t(h_t, baseline)],    where Q is the baseline's.

Along the policy's own histories this sum would be its gain in value (the performance difference lemma). Along the
logged ones it needs no weights on histories, so it is more precise. It is at most 0 if the baseline is optimal.
"""

import numpy as np

from cfstat import tuning
from cfstat.data.trajectories import Array
from cfstat.estimation.value.cumulative import compute_step_residuals
from cfstat.estimation.value.q_function import QFunction
from cfstat.estimation.value.regression import gather_rows


def compute_advantage_scores(baseline: QFunction, probabilities: Array) -> Array:
    """Return each person's doubly robust advantage for the policy with `probabilities`, of shape (actions, rows)."""
    models = baseline.models
    rows = models.rows
    contrast = (probabilities - 1.0 * baseline.policy.probabilities) * (rows.step < baseline.step_count)
    is_different = contrast.any(axis=0)
    weights = models.select_logged_action(contrast) * np.minimum(models.action_weights, 1 / tuning.MIN_PROPENSITY)
    advantages = weights * compute_step_residuals(baseline, is_different)
    for fold, _, positions in models.folds.iterate_blocks(is_different):
        features = gather_rows(models.features.values, positions)
        action_values = np.matvec(baseline.coefficients[fold, rows.step[positions]], features)
        advantages[positions] += np.vecdot(action_values, contrast[:, positions].T)
    return np.asarray(np.add.reduceat(advantages, rows.first_rows))
