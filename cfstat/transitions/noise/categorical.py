"""Noise for unordered categories: a multinomial logit with the maximal coupling between worlds.

A person keeps category i with probability min(1, q_i / p_i), where p is the factual distribution and q the
counterfactual one. The others move to the categories whose probability increases, in proportion to the increase. With
two categories this preserves ranks.
"""

from dataclasses import dataclass

import numpy as np
lazy from scipy.special import ndtri

from cfstat.data.trajectories import Array
from cfstat.learners.base import PredictionInputs
from cfstat.learners.likelihood import compute_multinomial_coefficients, fit_multinomial, softmax
from cfstat.learners.linear import FactoredRegression, LinearPredictor, OrthonormalDesign
from cfstat.transitions.noise.base import ResponseData


def draw_classes(probabilities: Array, uniform: Array) -> Array:
    """Sample a class for each column of `probabilities`, shape (classes, ...), by inverting the CDF at `uniform`."""
    threshold = uniform * probabilities.sum(axis=0)
    cumulative = np.zeros(probabilities.shape[1:])
    classes = np.zeros(threshold.shape, dtype=np.intp)
    for probability in probabilities[:-1]:  # cumsum is slow along a short axis
        cumulative += probability
        classes += cumulative <= threshold
    return classes


@dataclass(frozen=True, eq=False)
class CategoricalEquation:
    logits: tuple[LinearPredictor, ...]

    def predict_parameters(self, inputs: PredictionInputs) -> Array:
        return softmax(np.array([logit.predict(inputs) for logit in self.logits]))

    def recover_noise(self, observed: Array, parameters: Array, z: Array, rng: np.random.Generator | None) -> Array:
        """Return rows of the category, a uniform draw (NaN selects the mode), and the factual probabilities."""
        uniform = np.full(len(observed), np.nan) if rng is None else rng.random(len(observed))
        imputed = observed.copy()
        is_missing = np.isnan(observed)
        probabilities = parameters[:, is_missing]
        imputed[is_missing] = (
            probabilities.argmax(axis=0) if rng is None else draw_classes(probabilities, rng.random(is_missing.sum()))
        )
        return np.vstack([imputed, uniform, parameters])

    def replay_noise(self, noise: Array, parameters: Array, z: Array) -> tuple[Array, Array]:
        observed = noise[0]
        uniform = noise[1]
        factual_probabilities = noise[2:, None]
        is_observed = np.arange(len(parameters))[:, None, None] == observed
        stay_probability = (is_observed * np.minimum(1, parameters / (factual_probabilities + 1e-300))).sum(axis=0)
        increases = np.maximum(parameters - factual_probabilities, 0)
        probabilities = is_observed * stay_probability + (1 - stay_probability) * increases / (
            increases.sum(axis=0) + 1e-300
        )
        values = np.where(np.isnan(uniform), probabilities.argmax(axis=0), draw_classes(probabilities, uniform)).astype(
            float
        )
        return values, values

    def standardise_residuals(self, observed: Array, parameters: Array, z: Array, rng: np.random.Generator) -> Array:
        observed_index = observed.astype(np.intp), np.arange(len(observed))
        rank = np.cumsum(parameters, axis=0)[observed_index] - rng.random(len(observed)) * parameters[observed_index]
        return ndtri(np.clip(rank, 1e-9, 1 - 1e-9))

    def compute_log_density(self, observed: Array, parameters: Array, z: Array) -> Array:
        return np.log(parameters[observed.astype(np.intp), np.arange(len(observed))] + 1e-9)

    def shift_parameters(self, parameters: Array, shift_sds: Array) -> Array:
        """Shift the last category's logit by `shift_sds` standard deviations of the logistic distribution."""
        odds = np.vstack([parameters[:-1], parameters[-1] * np.exp(shift_sds * np.pi / np.sqrt(3))])
        return odds / odds.sum(axis=0)


class CategoricalFitter:
    def __init__(
        self, response: ResponseData, logits: FactoredRegression, class_count: int, allowed: Array | None = None
    ) -> None:
        self._design = OrthonormalDesign(logits)
        self._class_count = class_count
        self._person = response.person
        outcome = response.values.astype(np.intp)
        penalty = (
            np.min([self._design.compute_penalty(1.0 * (outcome == code)) for code in range(class_count)], axis=0)
            / class_count
        )
        self._likelihood_fit = fit_multinomial(self._design, outcome, class_count, allowed, penalty)

    def fit(self, bootstrap_weights: Array | None = None) -> CategoricalEquation:
        coefficients = compute_multinomial_coefficients(
            self._likelihood_fit.compute_one_step_estimate(bootstrap_weights, self._person), self._class_count
        )
        return CategoricalEquation(tuple(map(self._design.build_predictor, coefficients)))
