"""Rank-preserving noise for continuous responses: transform(y) = location + scale * shape(normal noise).

The transform and the shape are increasing and the scale is positive, so the conditional quantiles cannot cross.
"""

from dataclasses import dataclass

import numpy as np

from cfstat import tuning
from cfstat.data.trajectories import Array
from cfstat.learners.base import PredictionInputs, Predictor
from cfstat.learners.linear import FactoredRegression, LinearPredictor, NormalEquations
from cfstat.learners.monotone import MonotoneMap, TransformFitter, build_normal_grid, compute_weighted_quantiles
from cfstat.transitions.noise.base import ResponseData, shift_location


@dataclass(frozen=True, eq=False)
class ScalePredictor:
    """A log-linear scale, clipped to its range on the training rows."""

    log: LinearPredictor
    shift: float
    low: float
    high: float

    def predict(self, inputs: PredictionInputs) -> Array:
        return np.exp(np.clip(self.log.predict(inputs) + self.shift, self.low, self.high))


def predict_location_and_scale(location: Predictor, scale: ScalePredictor | None, inputs: PredictionInputs) -> Array:
    parameters = np.ones((2, len(inputs.observations)))
    parameters[0] = location.predict(inputs)
    if scale is not None:
        parameters[1] = scale.predict(inputs)
    return parameters


@dataclass(frozen=True, eq=False)
class QuantileEquation:
    location: Predictor
    scale: ScalePredictor | None
    transform: MonotoneMap | None
    # standardised residual to normal score: one for all, or one for each level
    normal_score_maps: tuple[MonotoneMap, ...]

    def predict_parameters(self, inputs: PredictionInputs) -> Array:
        return predict_location_and_scale(self.location, self.scale, inputs)

    def recover_noise(self, observed: Array, parameters: Array, z: Array, rng: np.random.Generator | None) -> Array:
        """Return rows of the normal score and of the excess beyond MAX_NORMAL_SCORE, which is treated as additive."""
        standardised = self._standardise_values(observed, parameters)
        score = np.clip(
            self._map_values_by_level("__call__", standardised, z), -tuning.MAX_NORMAL_SCORE, tuning.MAX_NORMAL_SCORE
        )
        noise = np.array([score, np.zeros(len(score))])
        clipped_index = np.flatnonzero(np.abs(score) == tuning.MAX_NORMAL_SCORE)
        if len(clipped_index):
            excess = standardised[clipped_index] - self._map_values_by_level(
                "apply_inverse", score[clipped_index], z[clipped_index]
            )
            noise[1, clipped_index] = excess * parameters[1, clipped_index]
        is_missing = np.isnan(score)
        noise[0, is_missing] = 0 if rng is None else rng.standard_normal(is_missing.sum())
        return noise

    def replay_noise(self, noise: Array, parameters: Array, z: Array) -> tuple[Array, Array]:
        values = parameters[0] + parameters[1] * self._map_values_by_level("apply_inverse", noise[:1], z) + noise[1]
        values = values if self.transform is None else self.transform.apply_inverse(values)
        return values, values

    def standardise_residuals(self, observed: Array, parameters: Array, z: Array, rng: np.random.Generator) -> Array:
        return self.recover_noise(observed, parameters, z, None)[0]

    def shift_parameters(self, parameters: Array, shift_sds: Array) -> Array:
        return shift_location(
            parameters,
            shift_sds * parameters[1] * np.ptp(self.normal_score_maps[0].apply_inverse(np.array([-1.0, 1.0]))) / 2,
        )

    def compute_log_density(self, observed: Array, parameters: Array, z: Array) -> Array:
        standardised = self._standardise_values(observed, parameters)
        score = np.abs(self._map_values_by_level("__call__", standardised, z))
        tail_threshold = tuning.MAX_NORMAL_SCORE - 1
        # Beyond `tail_threshold` the tail is polynomial, so that a single outlier cannot decide between models.
        score_log_density = -(np.minimum(score, tail_threshold) ** 2) / 2 - tail_threshold**2 * np.log(
            np.maximum(score, tail_threshold) / tail_threshold
        )
        density = (
            score_log_density + self._map_values_by_level("compute_log_slope", standardised, z) - np.log(parameters[1])
        )
        return density if self.transform is None else density + self.transform.compute_log_slope(observed)

    def compute_working_residuals(self, observed: Array, parameters: Array) -> tuple[Array, Array]:
        return self._standardise_values(observed, parameters) * parameters[1], parameters[1] ** -2

    def _standardise_values(self, observed: Array, parameters: Array) -> Array:
        return ((observed if self.transform is None else self.transform(observed)) - parameters[0]) / parameters[1]

    def _map_values_by_level(self, method_name: str, values: Array, z: Array) -> Array:
        """Apply `method_name` of each row's normal score map, selected by `z`, to `values`."""
        if len(self.normal_score_maps) == 1:
            return getattr(self.normal_score_maps[0], method_name)(values)
        if z.shape[1:] == (1,) and len(values) == 1:  # worlds share the values, so each level maps them once
            return np.array([getattr(score_map, method_name)(values[0]) for score_map in self.normal_score_maps])[
                z[:, 0]
            ]
        values, z = np.broadcast_arrays(values, z)
        mapped = np.empty(values.shape)
        for level, score_map in enumerate(self.normal_score_maps):
            mapped[z == level] = getattr(score_map, method_name)(values[z == level])
        return mapped


class QuantileFitter:
    """Alternately fits the transform, the location (weighted least squares) and the scale (gamma regression)."""

    def __init__(
        self,
        response: ResponseData,
        location: FactoredRegression,
        scale: FactoredRegression | None,
        has_transform: bool,
        by_level: bool,
    ) -> None:
        self._response = response
        self._location = location
        self._scale = scale
        self._by_level = by_level
        self._transform_fitter = TransformFitter(location, response.values) if has_transform else None
        self._initial_log_scale = np.zeros(len(response.values))
        for _ in range(0 if scale is None else tuning.QUANTILE_FIT_ITERATIONS):
            self._initial_log_scale = self._run_iteration(response.expand_weights(None))[-1]

    def fit(self, bootstrap_weights: Array | None = None) -> QuantileEquation:
        row_weights = self._response.expand_weights(bootstrap_weights)
        transform, location, scale, residuals, log_scale = self._run_iteration(row_weights)
        return QuantileEquation(
            location, scale, transform, self._fit_normal_score_maps(residuals / np.exp(log_scale), row_weights)
        )

    def _run_iteration(
        self, row_weights: Array
    ) -> tuple[MonotoneMap | None, Predictor, ScalePredictor | None, Array, Array]:
        """Run one iteration; return the transform, location, scale, residuals and log scale of each row."""
        response = self._response
        log_scale = self._initial_log_scale - self._initial_log_scale.mean()
        precision = np.exp(-2 * log_scale)
        transform = None if self._transform_fitter is None else self._transform_fitter.fit(row_weights, precision)
        target = (response.values if transform is None else transform(response.values)) - response.offset
        coordinates = self._location.solve(target, row_weights * precision)
        residuals = target - self._location.compute_fitted_values(coordinates)
        location = response.build_location_predictor(self._location.build_predictor(coordinates, target))
        if self._scale is None:
            return transform, location, None, residuals, self._initial_log_scale
        # Fisher scoring for log E|residual| = s'g: regress log(scale) + |residual| / scale - 1 on s.
        absolute_residuals = np.abs(residuals)
        weights = row_weights * response.weights
        max_score = tuning.MAX_NORMAL_SCORE
        shift = float(np.log(np.average(absolute_residuals, weights=weights) + 1e-300))
        log_scale = (
            log_scale + np.log(np.average(absolute_residuals / np.exp(log_scale), weights=weights) + 1e-300) - shift
        )
        equations = NormalEquations(self._scale.compute_gram(row_weights))
        for _ in range(tuning.QUANTILE_FIT_ITERATIONS):
            working_response = (
                log_scale + np.minimum(absolute_residuals / np.exp(log_scale + shift), 2 * max_score) - 1
            )  # cap outliers
            coordinates = equations.solve(self._scale.compute_moment(working_response * row_weights))
            log_scale = np.clip(self._scale.compute_fitted_values(coordinates), -max_score, max_score)
        log_scale = log_scale + shift
        scale = ScalePredictor(
            self._scale.build_predictor(coordinates), shift, float(log_scale.min()), float(log_scale.max())
        )
        return transform, location, scale, residuals, log_scale

    def _fit_normal_score_maps(self, residuals: Array, row_weights: Array) -> tuple[MonotoneMap, ...]:
        """Return maps from standardised `residuals` to normal scores, with cbrt(rows per level) knots."""
        response = self._response
        weights = row_weights * self._response.weights
        rows_per_level = len(residuals) // response.level_count + 1
        scores, ranks = build_normal_grid(rows_per_level, min(int(np.cbrt(rows_per_level)), tuning.MAX_CUTPOINTS))
        pooled = compute_weighted_quantiles(residuals, weights, ranks)
        quantiles = [pooled] * (response.level_count if self._by_level else 1)
        for level in range(response.level_count if self._by_level else 0):
            in_level = (response.z == level) & (weights > 0)
            if in_level.any():
                level_weight = in_level.sum() / (in_level.sum() + tuning.POOLED_ROWS)
                quantiles[level] = pooled + level_weight * (
                    compute_weighted_quantiles(residuals[in_level], weights[in_level], ranks) - pooled
                )
        ramp = scores * 1e-3 * (residuals.std() + 1e-300)  # keeps the map strictly increasing despite ties
        return tuple(MonotoneMap(values + ramp, scores) for values in quantiles)
