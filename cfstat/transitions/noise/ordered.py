"""Rank-preserving noise for binary, ordinal, count and bounded responses: an ordered probit with a scale.

The response is the value whose cutpoints enclose location + scale * normal noise. An observed value restricts its rank
to an interval. The rank is assumed uniform on that interval, and equal in every world.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
lazy from scipy.special import ndtr, ndtri

from cfstat import tuning
from cfstat.data.trajectories import Array
from cfstat.learners.base import PredictionInputs, Predictor
from cfstat.learners.likelihood import (
    clip_interval,
    compute_interval_derivatives,
    compute_normal_mass,
    fit_ordered_probit,
)
from cfstat.learners.linear import FactoredRegression, OrthonormalDesign
from cfstat.learners.monotone import MonotoneMap, build_normal_grid
from cfstat.transitions.noise.base import ResponseData, shift_location
from cfstat.transitions.noise.quantile import ScalePredictor, predict_location_and_scale

_MIN_VALUES_PER_CUT = 200  # below this, np.searchsorted is faster than comparisons


def _count_cuts_below(cuts: Array, values: Array) -> Array:
    """Return `np.searchsorted(cuts, values)`, by direct comparisons if there are few `cuts`, which is faster."""
    if len(cuts) > tuning.MAX_DISCRETE_VALUES or values.size < _MIN_VALUES_PER_CUT * len(cuts):
        return np.searchsorted(cuts, values)
    cuts_above = np.zeros(values.shape, dtype=np.int8)
    for cut in cuts:
        cuts_above += (values <= cut).view(np.int8)
    return len(cuts) - cuts_above.astype(np.intp)


def _find_nearest_index(values: Array, observed: Array) -> Array:
    return _count_cuts_below((values[1:] + values[:-1]) / 2, observed)


def _find_index_range(values: Array, observed: Array) -> tuple[Array, Array]:
    """Return the lowest and highest index in `values` of `observed`, shape (rows,), or (2, rows) if censored."""
    if observed.ndim == 1:
        return (_find_nearest_index(values, observed),) * 2
    return _find_nearest_index(values, observed[0]), _find_nearest_index(values, observed[1])


@dataclass(frozen=True, eq=False)
class OrderedEquation:
    location: Predictor
    scale: ScalePredictor | None
    values: Array  # the possible values, increasing
    cuts: Array  # the latent thresholds between them

    @cached_property
    def _edges(self) -> Array:
        return np.concatenate([[-np.inf], self.cuts, [np.inf]])

    def predict_parameters(self, inputs: PredictionInputs) -> Array:
        return predict_location_and_scale(self.location, self.scale, inputs)

    def recover_noise(self, observed: Array, parameters: Array, z: Array, rng: np.random.Generator | None) -> Array:
        """Return one noise draw from each interval, or without `rng` evenly spaced quantiles centred on the median."""
        lower, upper = self._compute_noise_interval(observed, parameters)
        sign = np.where(lower > 0, -1.0, 1.0)  # use the lower tail, where ndtr has full precision
        start = ndtr(sign * lower)
        end = ndtr(sign * upper)
        node_count = tuning.RANK_NODES
        fraction = (np.arange(node_count)[:, None] + 1 / 2) / node_count if rng is None else rng.random((1, len(lower)))
        return np.clip(sign * ndtri(start + (end - start) * fraction), lower, upper)

    def replay_noise(self, noise: Array, parameters: Array, z: Array) -> tuple[Array, Array]:
        values = self.values.take(_count_cuts_below(self.cuts, parameters[0] + parameters[1] * noise[:, None]))
        return values.mean(axis=0), values[len(values) // 2]

    def standardise_residuals(self, observed: Array, parameters: Array, z: Array, rng: np.random.Generator) -> Array:
        return np.clip(
            self.recover_noise(observed, parameters, z, rng)[0], -tuning.MAX_NORMAL_SCORE, tuning.MAX_NORMAL_SCORE
        )

    def shift_parameters(self, parameters: Array, shift_sds: Array) -> Array:
        return shift_location(parameters, shift_sds * parameters[1])

    def compute_log_density(self, observed: Array, parameters: Array, z: Array) -> Array:
        return np.maximum(
            np.log(compute_normal_mass(*self._compute_noise_interval(observed, parameters))), tuning.MIN_LOG_PROBABILITY
        )

    def compute_working_residuals(self, observed: Array, parameters: Array) -> tuple[Array, Array]:
        intervals = self._compute_noise_interval(observed, parameters)
        d_low, d_high, h_low, h_cross, h_high = compute_interval_derivatives(
            *intervals, compute_normal_mass(*intervals)
        )
        # Use the mean information, because a row's observed information depends on its outcome.
        information = float(np.mean(h_low + 2 * h_cross + h_high)) + tuning.PRIOR_PRECISION**2
        score = -np.clip(d_low + d_high, -tuning.MAX_NORMAL_SCORE, tuning.MAX_NORMAL_SCORE)
        return score * parameters[1] / information, parameters[1] ** -2

    def _compute_noise_interval(self, observed: Array, parameters: Array) -> tuple[Array, Array]:
        (min_index, max_index) = _find_index_range(self.values, observed)
        is_missing = np.isnan(np.atleast_2d(observed)[0])
        intervals = (
            np.where(is_missing, -np.inf, self._edges[min_index]),
            np.where(is_missing, np.inf, self._edges[max_index + 1]),
        )
        lower, upper = clip_interval((np.array(intervals) - parameters[0]) / parameters[1])
        return lower, upper


class OrderedFitter:
    """Fits an ordered probit with at most about MAX_CUTPOINTS free cutpoints, interpolated on the marginal quantiles.

    `intervals`, of shape (2, rows), gives the lower and upper limit of each row's value, if some are censored.
    """

    def __init__(
        self,
        response: ResponseData,
        location: FactoredRegression,
        scale: FactoredRegression | None,
        intervals: Array | None = None,
    ):
        self._response = response
        self._location = OrthonormalDesign(location)
        self._scale = None if scale is None else OrthonormalDesign(scale)
        is_uncensored = np.ones(len(response.values), dtype=bool) if intervals is None else intervals[0] == intervals[1]
        uncensored_values = response.values[is_uncensored]
        self._values = np.unique(uncensored_values)
        if len(self._values) > tuning.MAX_ORDERED_VALUES:
            ranks = [0, 1, *build_normal_grid(tuning.SAMPLE_ROWS, tuning.MAX_ORDERED_VALUES)[1]]
            self._values = np.unique(np.quantile(uncensored_values, ranks, method="nearest"))
        shares = (
            np.bincount(_find_nearest_index(self._values, uncensored_values), response.weights[is_uncensored])
            / response.weights[is_uncensored].sum()
        )
        self._marginal = ndtri(np.cumsum(shares)[:-1])
        self._estimated = np.arange(len(self._marginal))
        if len(self._marginal) > tuning.MAX_CUTPOINTS:
            grid_cuts = _find_nearest_index(
                self._marginal, build_normal_grid(len(uncensored_values), tuning.MAX_CUTPOINTS)[0]
            )
            point_mass_cuts = np.flatnonzero(np.maximum(shares[1:], shares[:-1]) > 1 / tuning.MAX_CUTPOINTS)
            self._estimated = np.unique(np.concatenate([grid_cuts, point_mass_cuts]))
            if len(self._estimated) < 2:
                self._estimated = np.array([0, len(self._marginal) - 1])
        scale_columns = (
            np.empty((len(is_uncensored), 0))
            if self._scale is None
            else self._scale.multiply(np.eye(self._scale.column_count))
        )
        # the mean log scale is not identified
        self._centre = np.average(scale_columns, axis=0, weights=response.weights)
        self._scale_columns = scale_columns - self._centre
        min_index, max_index = np.searchsorted(
            self._estimated, _find_index_range(self._values, response.values if intervals is None else intervals)
        )
        penalty = self._location.compute_penalty((min_index + max_index) / 2)
        self._likelihood_fit = fit_ordered_probit(
            self._location, self._scale_columns, response.offset, (min_index, max_index), penalty
        )

    def fit(self, bootstrap_weights: Array | None = None) -> OrderedEquation:
        location_count = self._location.column_count
        parameters = self._likelihood_fit.compute_one_step_estimate(bootstrap_weights, self._response.person)
        location, scale_coordinates, cuts = np.split(parameters, [location_count, location_count + len(self._centre)])
        cuts = np.sort(cuts)
        if len(cuts) < len(self._marginal):
            cuts = MonotoneMap(self._marginal[self._estimated], cuts)(self._marginal)
        scale = None
        if self._scale is not None:
            log_scale = np.clip(self._scale_columns @ scale_coordinates, -tuning.MAX_LOG_SCALE, tuning.MAX_LOG_SCALE)
            shift = -float(self._centre @ scale_coordinates)
            scale = ScalePredictor(
                self._scale.build_predictor(scale_coordinates), shift, float(log_scale.min()), float(log_scale.max())
            )
        return OrderedEquation(
            self._response.build_location_predictor(self._location.build_predictor(location)), scale, self._values, cuts
        )
