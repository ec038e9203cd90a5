"""Linear scores that maximise a Q function's gain, at a target CF metric under the evaluation model's refits.

Decisions are smoothed, p = softmax(scores / (SOFTMAX_TEMPERATURE * SD of scores)), so that both are differentiable:

    minimise  -gain(p) / mixed_gain  +  SEARCH_PENALTY_WEIGHT * sum over refit samples of log(rms / target)_+^2 + ridge.

`mixed_gain` is the gain of a random mixture with the fallback action that meets the target. `rms` is the root mean
square of the metric over the refits; an upper percentile of so few refits could be lowered by overfitting them. A
linear penalty would give a corner solution, since the gain and the metric decrease almost in proportion.
"""

from collections.abc import Sequence

import numpy as np
lazy from scipy.optimize import minimize

from cfstat import tuning
from cfstat.data.trajectories import Array
from cfstat.estimation.intervals import compute_upper_bound
from cfstat.learners.likelihood import softmax
from cfstat.learners.linear_algebra import multiply_matrices
from cfstat.learners.ridge import build_preconditioner
from cfstat.optimization.candidates.decision_sample import DecisionSample, compute_relative_scores, list_world_pairs
from cfstat.policies.constants import Constant
from cfstat.policies.features import QFeatures
from cfstat.policies.rules import GreedyRule
from cfstat.policies.support import ActionSupport


class ScoreSearch:
    """Optimises parameters of shape (actions, features), on standardised features.

    `gains` has shape (actions, rows of `decisions`). Each sample in `refits` holds the worlds of several refits.
    """

    def __init__(
        self,
        features: QFeatures,
        support: ActionSupport,
        fallback_action: Constant,
        gains: Array,
        decisions: DecisionSample,
        refits: Sequence[DecisionSample],
    ) -> None:
        self._features = features
        self._support = support
        self._refits = refits
        self._weights = decisions.weights
        feature_matrix = decisions.get_feature_matrix(features)
        samples = [decisions, *refits]
        is_linear = np.arange(len(feature_matrix)) <= len(features.linear_inputs)
        self._preconditioner = build_preconditioner((feature_matrix * decisions.weights) @ feature_matrix.T, is_linear)
        self._ridge = np.where(is_linear, *tuning.SEARCH_RIDGE) * (np.arange(len(feature_matrix)) > 0)
        # Single precision halves the run time and is accurate enough for the search.
        self._feature_matrix = np.hstack(
            [(self._preconditioner @ sample.get_feature_matrix(features)).astype(np.float32) for sample in samples]
        )
        masks = [mask for sample in samples if (mask := sample.get_supported_actions(support)) is not None]
        self._logit_mask = np.where(np.hstack(masks), 0, -np.inf).astype(np.float32) if masks else None
        self._sample_offsets = np.cumsum([len(sample.observations) for sample in samples])[:-1]
        self._gains = gains * decisions.weights
        self._fallback_direction = np.zeros((len(gains), len(feature_matrix)))
        self._fallback_direction[list(fallback_action), 0] = 1

    def build_rule(self, parameters: Array) -> GreedyRule:
        return GreedyRule(self._features, parameters @ self._preconditioner, self._support)

    def project_scores(self, scores: Array, feature_mask: Array) -> Array:
        """Return the normalised ridge fit to `scores`, shape (actions, decisions), using only `feature_mask`."""
        feature_matrix = self._feature_matrix[feature_mask, : self._sample_offsets[0]].astype(float)
        parameters = np.zeros((len(scores), len(feature_mask)))
        gram = (feature_matrix * self._weights) @ feature_matrix.T + np.diag(self._ridge[feature_mask] + 1e-9)
        parameters[:, feature_mask] = np.linalg.solve(
            gram, (feature_matrix * self._weights) @ (scores - scores.mean(axis=0)).T
        ).T
        return self._normalise_parameters(parameters)

    def compute_targets(self, parameters: Array, tolerance: float) -> Array:
        """Return, per refit sample, the smoothed RMS metric at which a rule like `parameters` reaches `tolerance`."""
        rule = self.build_rule(parameters)
        probabilities_by_sample = np.split(self._compute_smoothed_policy(parameters)[0], self._sample_offsets, axis=1)[
            1:
        ]
        rms_metrics = [
            np.sqrt(np.mean(_compute_smoothed_metric(probabilities, refits)[0] ** 2))
            for probabilities, refits in zip(probabilities_by_sample, self._refits)
        ]
        ratios = np.divide(
            rms_metrics, [compute_upper_bound(refits.compute_cf_metric(rule)) + 1e-9 for refits in self._refits]
        )
        return tolerance * np.clip(ratios, 1 / 3, 1)

    def optimise_parameters(
        self, parameters: Array, target_metrics: Array, mixed_gain: float, max_iterations: int
    ) -> tuple[float, Array]:
        """Minimise the loss from `parameters` by L-BFGS; return the loss and the normalised parameters."""
        # A threshold at the median score is a saddle point, so start from the best of several intercept shifts.
        shifted = parameters + np.multiply.outer(tuning.SEARCH_SHIFTS, self._fallback_direction)
        parameters = min(shifted, key=lambda start: self.compute_loss(start.ravel(), target_metrics, mixed_gain)[0])
        options = {"maxiter": max_iterations, "maxfun": 2 * max_iterations, "ftol": 1e-4}
        result = minimize(
            self.compute_loss, parameters.ravel(), (target_metrics, mixed_gain), "L-BFGS-B", jac=True, options=options
        )
        return float(result.fun), self._normalise_parameters(result.x.reshape(parameters.shape))

    def compute_loss(self, flat_parameters: Array, target_metrics: Array, mixed_gain: float) -> tuple[float, Array]:
        """Return the scale-invariant objective at `flat_parameters`, and its gradient."""
        parameters = flat_parameters.reshape(len(self._gains), -1)
        probabilities, logits, score_sd, sd_gradient = self._compute_smoothed_policy(parameters)
        logit_gradient = np.zeros_like(probabilities)  # initially the gradient with respect to the probabilities
        (decision_probabilities, *refit_probabilities), (decision_gradient, *refit_gradients) = (
            np.split(array, self._sample_offsets, axis=1) for array in (probabilities, logit_gradient)
        )
        penalties = list(map(_compute_penalty, refit_probabilities, self._refits, target_metrics, refit_gradients))
        ridge = float((self._ridge * parameters**2).sum()) / score_sd**2
        decision_gradient[:] = -self._gains / mixed_gain
        logit_gradient -= np.einsum("ai,ai->i", probabilities, logit_gradient)
        logit_gradient *= probabilities
        loss_per_sd = -(float(np.vdot(logit_gradient, logits)) + 2 * ridge) / score_sd
        logit_gradient *= np.float32(1 / (tuning.SOFTMAX_TEMPERATURE * score_sd))
        logit_gradient[:, : self._sample_offsets[0]] += loss_per_sd * sd_gradient
        loss = -float((self._gains * decision_probabilities).sum()) / mixed_gain + sum(penalties) + ridge
        gradient = multiply_matrices(logit_gradient[1:], self._feature_matrix.T)  # the gradients sum to 0 over actions
        return loss, (np.vstack([-gradient.sum(axis=0), gradient]) + 2 * self._ridge * parameters / score_sd**2).ravel()

    def _compute_smoothed_policy(self, parameters: Array) -> tuple[Array, Array, float, Array]:
        """Return the softmax probabilities, the logits, the SD of the scores, and the gradient of that SD."""
        logits = compute_relative_scores(parameters.astype(np.float32), self._feature_matrix)
        score_sd, sd_gradient = self._compute_score_sd(logits[:, : self._sample_offsets[0]])
        logits *= np.float32(1 / (tuning.SOFTMAX_TEMPERATURE * score_sd))
        return softmax(logits if self._logit_mask is None else logits + self._logit_mask), logits, score_sd, sd_gradient

    def _normalise_parameters(self, parameters: Array) -> Array:
        return parameters / self._compute_score_sd(parameters @ self._feature_matrix[:, : self._sample_offsets[0]])[0]

    def _compute_score_sd(self, scores: Array) -> tuple[float, Array]:
        """Return the standard deviation of the contrasts of `scores` over the decisions, and its gradient."""
        centred = scores - scores.mean(axis=0)
        centred = centred - (centred @ self._weights)[:, None]
        score_sd = float(np.sqrt(2 * (centred**2).sum(axis=0) @ self._weights)) + 1e-6
        return score_sd, 2 * centred * self._weights / score_sd


def _compute_smoothed_metric(probabilities: Array, refits: DecisionSample) -> tuple[Array, Array, Array]:
    """Return the smoothed CF metric of each refit, and the two worlds that attain it."""
    worlds = _reshape_by_world(probabilities, refits)
    (first, second) = list_world_pairs(refits.world_count)
    distances = np.array([np.abs(worlds[:, :, i] - worlds[:, :, j]).sum(axis=(0, 2)) for i, j in zip(first, second)])
    worst_pair = distances.argmax(axis=0)
    return distances.max(axis=0).astype(float) / (2 * len(refits.weights)), first[worst_pair], second[worst_pair]


def _compute_penalty(probabilities: Array, refits: DecisionSample, target_metric: float, gradient: Array) -> float:
    """Return the penalty of one refit sample, and write its gradient in `probabilities` to the zeroed `gradient`."""
    cf_metrics, first_world, second_world = _compute_smoothed_metric(probabilities, refits)
    mean_square = float(np.mean(cf_metrics**2)) + 1e-16
    refit = np.arange(len(cf_metrics))
    if excess := max(float(np.log(mean_square / target_metric**2)) / 2, 0.0):
        metric_gradient = (
            tuning.SEARCH_PENALTY_WEIGHT * excess * cf_metrics / (len(cf_metrics) * mean_square * len(refits.weights))
        ).astype(probabilities.dtype)
        worlds = _reshape_by_world(probabilities, refits)
        gradient = _reshape_by_world(gradient, refits)
        gradient[:, refit, first_world] = signed_gradient = (
            np.sign(worlds[:, refit, first_world] - worlds[:, refit, second_world]) * metric_gradient[:, None]
        )
        gradient[:, refit, second_world] = -signed_gradient
    return tuning.SEARCH_PENALTY_WEIGHT * excess**2


def _reshape_by_world(values: Array, refits: DecisionSample) -> Array:
    """Return a view of `values` with shape (actions, refits, worlds, decisions)."""
    return values.reshape(len(values), -1, refits.world_count, len(refits.weights), copy=False)
