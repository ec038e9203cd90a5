"""Whether a target policy stays within the actions and states that the data cover."""

import numpy as np

from cfstat import tuning
from cfstat.data.trajectories import Array
from cfstat.estimation.value.features import STATE
from cfstat.estimation.value.nuisance import NuisanceModels
from cfstat.estimation.value.q_function import TargetPolicy

ACTION_SUPPORT, STATE_SUPPORT = "action support", "state support"
SUPPORT_DOUBTS = frozenset({ACTION_SUPPORT, STATE_SUPPORT})


def has_action_support(models: NuisanceModels, policy: TargetPolicy) -> bool:
    """Return False if few logged decisions agree with `policy`, or if it often takes actions of negligible propensity.

    A decision counts as far as the policy agreed with the previous one, so that a trial's other arms do not count.
    """
    rows = models.rows
    if policy.is_logged:
        return True
    previous = np.roll(np.where(rows.has_action, models.select_logged_action(policy.probabilities), 1.0), 1)
    weights = models.folds.row_weights * (models.recording_weights > 0) * np.where(rows.step > 0, previous, 1.0)
    weights = weights * (rows.step < (1 if rows.has_fixed_arms else len(models.discounts)))
    unsupported = (policy.probabilities * (models.compute_propensities() < tuning.MIN_SUPPORTED_PROPENSITY)).sum(axis=0)
    ratios = weights * np.minimum(policy.ratios, 1 / tuning.MIN_SUPPORTED_PROPENSITY)
    effective_count = ratios.sum() ** 2 / (ratios @ ratios + 1e-300)
    return bool(
        effective_count >= tuning.MIN_PATTERN_ROWS and weights @ unsupported <= tuning.MAX_UNSUPPORTED * weights.sum()
    )


def has_state_support(models: NuisanceModels, mean_features: Array) -> bool:
    """Return False if the policy's mean state is outside the logged range at steps that carry much of the value.

    `mean_features` has shape (steps, features), with the probability of no terminal event in column 0.
    """
    is_state = models.features.roles == STATE
    survival = np.maximum(mean_features[:, 0], 1e-9)
    means = mean_features[:, is_state] / survival[:, None]
    low, high = models.state_range
    is_outside = ((means < low - tuning.SUPPORT_RANGE_MARGIN) | (means > high + tuning.SUPPORT_RANGE_MARGIN)).any(
        axis=1
    )
    weights = models.discounts * np.minimum(survival, 1)
    return bool(weights @ is_outside <= tuning.MAX_UNSUPPORTED * weights.sum())
