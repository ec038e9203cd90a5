"""A state with discrete increments, such as a credit score or a dose: x' = clip(x + jump, low, high).

The jump follows an ordered probit. A value at a bound censors it, since every larger jump gives the same value.
"""

from dataclasses import dataclass, replace

import numpy as np

from cfstat.data.trajectories import Array
from cfstat.learners.base import PredictionInputs
from cfstat.learners.linear import FactoredRegression
from cfstat.transitions.noise.base import ResponseData
from cfstat.transitions.noise.ordered import OrderedEquation, OrderedFitter


def compute_increments(next_values: Array, previous_values: Array) -> Array:
    """Return `next_values - previous_values`, rounded so that, for example, 0.3 - 0.2 equals 0.2 - 0.1."""
    max_magnitude = np.fmax.reduce(np.fmax(np.abs(previous_values), np.abs(next_values)), initial=0) or 1.0
    return np.round(next_values - previous_values, 11 - int(np.log10(max_magnitude)))


def _compute_censoring_intervals(next_values: Array, previous_values: Array, bounds: tuple[float, float]) -> Array:
    """Return the lower and upper limit of each jump, shape (2, rows); a limit is infinite at one of `bounds`."""
    jump = compute_increments(next_values, previous_values)
    nan_mask = 0 * next_values
    return (
        np.array([np.where(next_values == bounds[0], -np.inf, jump), np.where(next_values == bounds[1], np.inf, jump)])
        + nan_mask
    )


def _round_censoring_intervals(values: Array, intervals: Array) -> Array:
    """Round each censored limit in `intervals` to the nearest jump in `values` that reaches the bound."""
    lower = values[np.searchsorted(values[:-1], intervals[0])]
    upper = values[np.searchsorted(values[1:], intervals[1], side="right")]
    return np.array(
        [np.where(intervals[1] == np.inf, lower, intervals[0]), np.where(intervals[0] == -np.inf, upper, intervals[1])]
    )


@dataclass(frozen=True, eq=False)
class JumpEquation:
    """An equation whose parameters are those of `jump`, followed by the previous value of `state`."""

    jump: OrderedEquation
    state: int
    bounds: tuple[float, float]

    def predict_parameters(self, inputs: PredictionInputs) -> Array:
        return np.vstack([self.jump.predict_parameters(inputs), inputs.observations.state[:, self.state]])

    def recover_noise(self, observed: Array, parameters: Array, z: Array, rng: np.random.Generator | None) -> Array:
        return self.jump.recover_noise(self._compute_jump_intervals(observed, parameters), parameters, z, rng)

    def replay_noise(self, noise: Array, parameters: Array, z: Array) -> tuple[Array, Array]:
        values = np.clip(parameters[-1] + self.jump.replay_noise(noise, parameters, z)[1], *self.bounds)
        return values, values

    def standardise_residuals(self, observed: Array, parameters: Array, z: Array, rng: np.random.Generator) -> Array:
        return self.jump.standardise_residuals(self._compute_jump_intervals(observed, parameters), parameters, z, rng)

    def compute_log_density(self, observed: Array, parameters: Array, z: Array) -> Array:
        return self.jump.compute_log_density(self._compute_jump_intervals(observed, parameters), parameters, z)

    def shift_parameters(self, parameters: Array, shift_sds: Array) -> Array:
        return self.jump.shift_parameters(parameters, shift_sds)

    def compute_working_residuals(self, observed: Array, parameters: Array) -> tuple[Array, Array]:
        return self.jump.compute_working_residuals(self._compute_jump_intervals(observed, parameters), parameters)

    def _compute_jump_intervals(self, observed: Array, parameters: Array) -> Array:
        return _round_censoring_intervals(
            self.jump.values, _compute_censoring_intervals(observed, parameters[-1], self.bounds)
        )


class JumpFitter:
    def __init__(
        self,
        response: ResponseData,
        location: FactoredRegression,
        scale: FactoredRegression | None,
        previous_values: Array,
        state: int,
        bounds: tuple[float, float],
    ) -> None:
        self._state = state
        self._bounds = bounds
        jumps = compute_increments(response.values, previous_values)
        intervals = _compute_censoring_intervals(response.values, previous_values, bounds)
        intervals = _round_censoring_intervals(np.unique(jumps[intervals[0] == intervals[1]]), intervals)
        self._fitter = OrderedFitter(replace(response, values=jumps), location, scale, intervals)

    def fit(self, bootstrap_weights: Array | None = None) -> JumpEquation:
        return JumpEquation(self._fitter.fit(bootstrap_weights), self._state, self._bounds)
