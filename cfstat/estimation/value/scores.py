"""Per-person scores of a target policy, whose weighted mean estimates its value."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.special import stdtrit

from cfstat import tuning
from cfstat.data.trajectories import Array, Trajectories
from cfstat.estimation.value.cumulative import CumulativeWeights, compute_cumulative_scores, compute_cumulative_weights
from cfstat.estimation.value.entry_adjustment import compute_entry_adjustment
from cfstat.estimation.value.marginal import MarginalScores, compute_marginal_scores
from cfstat.estimation.value.q_function import QFunction
from cfstat.estimation.value.regression_only import compute_regression_scores
from cfstat.estimation.value.result import compute_score_covariance
from cfstat.estimation.value.support import ACTION_SUPPORT, STATE_SUPPORT, has_action_support, has_state_support

ESTIMATOR_AGREEMENT = "estimator agreement"


class PolicyScores:
    """The scores of one policy under each estimator, each computed on first use."""

    def __init__(self, q_function: QFunction) -> None:
        self.q_function = q_function

    @cached_property
    def cumulative(self) -> Array:
        weights = self._cumulative_weights.values
        scores = compute_cumulative_scores(self.q_function, weights)
        if self.q_function.models.rows.has_fixed_arms:
            return np.asarray(scores + compute_entry_adjustment(self.q_function, weights))
        return scores

    @cached_property
    def doubly_robust(self) -> Array:
        """The cumulative scores if their weights allow, and otherwise the marginalised ones."""
        return self.cumulative if self.has_stable_weights else self._marginal.scores

    @cached_property
    def has_stable_weights(self) -> bool:
        """Whether multiplying the weights across steps raises the variance by less than `MAX_VARIANCE_INFLATION`."""
        if self.q_function.step_count == 1 or self.q_function.models.rows.has_fixed_arms:
            return True
        mean_squares = self._cumulative_weights.mean_squares
        if not np.isfinite(mean_squares).all():
            return False
        average = np.average(mean_squares, weights=self.q_function.models.discounts**2 + 1e-300)
        return bool(average <= tuning.MAX_VARIANCE_INFLATION * mean_squares[0])

    def list_support_doubts(self) -> list[str]:
        """Return the names of the support checks that the policy fails."""
        models = self.q_function.models
        doubts = [] if has_action_support(models, self.q_function.policy) else [ACTION_SUPPORT]
        if self.q_function.step_count > 1 and not has_state_support(models, self._marginal.mean_features):
            doubts.append(STATE_SUPPORT)
        return doubts

    @cached_property
    def _cumulative_weights(self) -> CumulativeWeights:
        return compute_cumulative_weights(self.q_function)

    @cached_property
    def _marginal(self) -> MarginalScores:
        return compute_marginal_scores(self.q_function)


class Estimator(NamedTuple):
    description: str
    compute_scores: Callable[[PolicyScores], Array]  # of shape (people,)


# The values of `method=`. To add an estimator, add its entry. Rollouts replace their scores by simulated returns.
ESTIMATORS = {
    "auto": Estimator("cross-fitted doubly robust scores", lambda scores: scores.doubly_robust),
    "rollout": Estimator("rollouts in an environment learned from the data", lambda scores: scores.doubly_robust),
    "fqe": Estimator("fitted Q evaluation", lambda scores: compute_regression_scores(scores.q_function)),
    "dr": Estimator("the doubly robust estimator with cumulative weights", lambda scores: scores.cumulative),
}


def is_disagreement(rows: Trajectories, scores: Array, reference: Array, extra_variance: float = 0.0) -> bool:
    """Return True if the means of two estimators' scores differ beyond chance and by over 0.1 SD of `scores`."""
    difference = scores - reference
    gap = abs(np.average(difference, weights=rows.sampling_design.weights))
    error = np.sqrt(compute_score_covariance(rows, difference[None], 0)[0, 0, 0] + extra_variance)
    threshold = stdtrit(rows.sampling_design.degrees_of_freedom, 1 - tuning.ESTIMATOR_DISAGREEMENT_LEVEL / 2) * error
    return bool(gap > max(threshold, 0.1 * scores.std(), 1e-3 * np.abs(scores).mean()))
