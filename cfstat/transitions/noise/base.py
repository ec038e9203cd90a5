"""The interfaces and shared data of the noise models."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from cfstat.data.trajectories import Array
from cfstat.learners.base import PredictionInputs, Predictor
from cfstat.learners.stacking import SharedEnsemble, StackedPredictor


class StructuralEquation(Protocol):
    """A structural equation y = f(parameters(inputs), noise), where the noise does not depend on the inputs.

    A counterfactual is f(parameters(other inputs), the same noise): `recover_noise` and then `replay_noise`.
    `predict_parameters` has shape (q, rows), or (q, worlds, rows) in `replay_noise`. `noise` has shape (any, rows).
    """

    def predict_parameters(self, inputs: PredictionInputs) -> Array:
        """Return the parameters for `inputs`; the first is the location, if the equation has one."""

    def recover_noise(self, observed: Array, parameters: Array, z: Array, rng: np.random.Generator | None) -> Array:
        """Return the noise that produces `observed`. Where it is not identified, as for NaN, `rng` samples it."""

    def replay_noise(self, noise: Array, parameters: Array, z: Array) -> tuple[Array, Array]:
        """Return the propagated and the reported values, which differ where `noise` is not identified."""

    def standardise_residuals(self, observed: Array, parameters: Array, z: Array, rng: np.random.Generator) -> Array:
        """Return residuals of mean 0 and variance 1, which are independent of the inputs under a correct model."""

    def compute_log_density(self, observed: Array, parameters: Array, z: Array) -> Array:
        """Return the log density of `observed`, up to a constant shared by continuous equations (0 for others)."""

    def shift_parameters(self, parameters: Array, shift_sds: Array) -> Array:
        """Return `parameters` with each row's response shifted by `shift_sds` standard deviations of its noise."""


class LocationEquation(StructuralEquation, Protocol):
    """A structural equation with a single location parameter, which IRLS can update."""

    def compute_working_residuals(self, observed: Array, parameters: Array) -> tuple[Array, Array]:
        """Return the IRLS working residuals and precisions, whose least squares fit updates the location."""


class EquationFitter(Protocol):
    """The data of one structural equation, prepared for repeated fitting."""

    def fit(self, bootstrap_weights: Array | None = None) -> StructuralEquation:
        """Fit the equation with the sampling weights multiplied by `bootstrap_weights`, of shape (people,)."""


@dataclass(frozen=True, eq=False)
class ResponseData:
    """The non-missing values of one response; each array has shape (rows,)."""

    values: Array
    z: Array
    person: Array
    person_count: int
    level_count: int
    weights: Array
    offset: Array  # a learner's contribution to the location
    ensemble: tuple[SharedEnsemble, int] | None = None  # that learner's ensemble and its output column

    def expand_weights(self, bootstrap_weights: Array | None) -> Array:
        """Return `bootstrap_weights`, of shape (people,), for each row; ones if it is None."""
        return np.ones(len(self.values)) if bootstrap_weights is None else bootstrap_weights[self.person]

    def build_location_predictor(self, linear: Predictor) -> Predictor:
        """Return the predictor `linear`, stacked with `ensemble` if there is one."""
        return linear if self.ensemble is None else StackedPredictor(linear, *self.ensemble)


def shift_location(parameters: Array, shift: Array) -> Array:
    return np.vstack([parameters[0] + shift, parameters[1:]])
