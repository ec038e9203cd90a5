"""A person's persistent effect on the reward, as far as their earlier rewards reveal it.

    residual = mean[action] + loading[action] * effect + noise,    effect ~ N(0, 1),    noise ~ N(0, variance[action]).

The maximum likelihood fit stays consistent when actions or dropout depend on earlier rewards, where moments do not.
"""

from dataclasses import dataclass

import numpy as np

from cfstat import tuning
from cfstat.data.trajectories import Array, Trajectories


@dataclass(frozen=True, eq=False)
class RandomEffectModel:
    """Each field has shape (actions,)."""

    mean: Array
    loading: Array
    variance: Array

    def compute_evidence(self, action: Array, residual: Array) -> tuple[Array, Array]:
        """Return each row's contributions to the effect's posterior: to precision * mean, and to the precision."""
        slope = (self.loading / self.variance)[action]
        return slope * (residual - self.mean[action]), slope * self.loading[action]


def fit_random_effect_model(
    rows: Trajectories, residual: Array, is_rewarded: Array, action_count: int
) -> RandomEffectModel:
    """Fit the model to `residual` at the rows in `is_rewarded`, by parameter-expanded EM."""
    person, action, residual = rows.person[is_rewarded], rows.observations.action[is_rewarded], residual[is_rewarded]
    weights = rows.sampling_design.weights[person]
    totals = np.bincount(action, weights, action_count) + 1.0  # one pseudo-row keeps a rare action defined

    def average_by_action(values: Array) -> Array:
        return np.bincount(action, weights * values, action_count) / totals

    model = RandomEffectModel(np.zeros(action_count), np.full(action_count, 0.5), np.full(action_count, 0.5))
    mean_residual, mean_square = average_by_action(residual), average_by_action(residual**2) + 1 / totals
    for _ in range(tuning.RANDOM_EFFECT_ITERATIONS):
        score, precision = (
            np.bincount(person, terms, rows.people) for terms in model.compute_evidence(action, residual)
        )
        variance = 1 / (1 + precision)
        effect = score * variance
        effect -= np.average(effect, weights=rows.sampling_design.weights)
        scale = np.average(effect**2 + variance, weights=rows.sampling_design.weights)
        effect, variance = (effect / np.sqrt(scale))[person], (variance / scale)[person]
        mean_effect = average_by_action(effect)
        covariance = average_by_action(effect * residual) - mean_effect * mean_residual
        loading = covariance / (average_by_action(effect**2 + variance) + 1 / totals - mean_effect**2)
        noise = np.maximum(mean_square - mean_residual**2 - loading * covariance, tuning.RANDOM_EFFECT_MIN_VARIANCE)
        model = RandomEffectModel(mean_residual - loading * mean_effect, loading, noise)
    return model
