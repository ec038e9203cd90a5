"""Additive noise: y = mean(inputs) + noise."""

from dataclasses import dataclass

import numpy as np

from cfstat.data.trajectories import Array
from cfstat.formula import Design
from cfstat.learners.base import PredictionInputs, Predictor
from cfstat.learners.linear import FactoredRegression, LinearPredictor
from cfstat.transitions.noise.base import ResponseData


@dataclass(frozen=True, eq=False)
class AdditiveEquation:
    mean: Predictor
    noise_sd: float  # 0 if the fit is exact

    def predict_parameters(self, inputs: PredictionInputs) -> Array:
        return self.mean.predict(inputs)[None]

    def recover_noise(self, observed: Array, parameters: Array, z: Array, rng: np.random.Generator | None) -> Array:
        noise = observed - parameters
        if missing_count := np.count_nonzero(is_missing := np.isnan(noise)):
            noise[is_missing] = 0 if rng is None else self.noise_sd * rng.standard_normal(missing_count)
        return noise

    def replay_noise(self, noise: Array, parameters: Array, z: Array) -> tuple[Array, Array]:
        values = parameters[0] + noise
        return values, values

    def standardise_residuals(self, observed: Array, parameters: Array, z: Array, rng: np.random.Generator) -> Array:
        return (observed - parameters[0]) / (self.noise_sd or np.inf)

    def compute_log_density(self, observed: Array, parameters: Array, z: Array) -> Array:
        if not self.noise_sd:
            return np.zeros(len(observed))
        return -(((observed - parameters[0]) / self.noise_sd) ** 2) / 2 - np.log(self.noise_sd)

    def shift_parameters(self, parameters: Array, shift_sds: Array) -> Array:
        return parameters + shift_sds * self.noise_sd

    def compute_working_residuals(self, observed: Array, parameters: Array) -> tuple[Array, Array]:
        return observed - parameters[0], np.ones(len(observed))


class AdditiveFitter:
    def __init__(self, response: ResponseData, mean: FactoredRegression) -> None:
        self._response = response
        self._regression = mean
        self._target = response.values - response.offset if response.offset.any() else response.values
        self._full_solution = mean.solve_full_sample(self._target)
        residuals = self._target - mean.compute_fitted_values(self._full_solution.coordinates)
        residual_sd = float(np.sqrt(np.average(residuals**2, weights=response.weights)))
        self.noise_sd = (
            residual_sd if residual_sd > 1e-8 * response.values.std() + 1e-13 * np.abs(response.values).max() else 0.0
        )

    def fit(self, bootstrap_weights: Array | None = None) -> AdditiveEquation:
        coordinates = self._full_solution.coordinates
        if bootstrap_weights is not None:
            coordinates = self._regression.refit(
                self._target, self._full_solution, self._response.expand_weights(bootstrap_weights)
            )
        return AdditiveEquation(
            self._response.build_location_predictor(self._regression.build_predictor(coordinates, self._target)),
            self.noise_sd,
        )


@dataclass(frozen=True, eq=False)
class AbsentResponseFitter:
    """The fitter of a response that the table lacks. Its mean is 0, so every world keeps the observed value."""

    design: Design

    def fit(self, bootstrap_weights: Array | None = None) -> AdditiveEquation:
        return AdditiveEquation(LinearPredictor(self.design, np.zeros(len(self.design.names))), 0.0)
