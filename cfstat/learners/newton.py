"""Penalised maximum likelihood by Newton's method, and the one-step approximation to a refit."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
lazy from scipy.optimize import minimize

from cfstat.data.trajectories import Array
from cfstat.limits import MAX_ITERATIONS

_MAX_NEWTON_PARAMETERS = 600  # with more parameters, L-BFGS reaches the same maximum faster


class DesignOperator(Protocol):
    """A design X whose columns have a mean square of 1, with sampling weights w. It need never be formed."""

    @property
    def weights(self) -> Array: ...

    @property
    def column_count(self) -> int: ...

    def multiply(self, coefficients: Array) -> Array:
        """Return X b for `coefficients` b of shape (width,) or (width, targets)."""

    def compute_moment(self, values: Array) -> Array:
        """Return X' diag(w) `values`."""

    def compute_gram(self, row_weights: Array) -> Array:
        """Return X' diag(w * row_weights) X, for non-negative `row_weights`."""


@dataclass(frozen=True, eq=False)
class DenseDesign:
    """A `DesignOperator` implementation backed by a dense matrix of shape (rows, width)."""

    matrix: Array
    weights: Array

    @property
    def column_count(self) -> int:
        return self.matrix.shape[1]

    def multiply(self, coefficients: Array) -> Array:
        return self.matrix @ coefficients

    def compute_moment(self, values: Array) -> Array:
        return self.matrix.T @ (values.T * self.weights).T

    def compute_gram(self, row_weights: Array) -> Array:
        scaled = self.matrix.T * np.sqrt(row_weights * self.weights)
        return scaled @ scaled.T


class LikelihoodPoint(Protocol):
    """A likelihood evaluated at one parameter vector."""

    log_likelihood: float

    def compute_gradient(self, row_weights: Array | float) -> Array:
        """Return the gradient of the log-likelihood, with each row's score multiplied by `row_weights`."""

    def compute_information(self) -> Array: ...


@dataclass(frozen=True, eq=False)
class LikelihoodFit:
    parameters: Array
    point: LikelihoodPoint
    penalty: Array

    @cached_property
    def covariance(self) -> Array:
        return np.linalg.inv(self.point.compute_information() + np.diag(self.penalty + 1e-9))

    def compute_one_step_estimate(self, bootstrap_weights: Array | None, person: Array) -> Array:
        """Return the estimate under person-level `bootstrap_weights` m, approximated by one Newton step.

        Each row's score is weighted by m - 1. `person`, shape (rows,), holds each row's person index.
        """
        if bootstrap_weights is None:
            return self.parameters
        return self.parameters + self.covariance @ self.point.compute_gradient(
            (bootstrap_weights / bootstrap_weights.mean() - 1)[person]
        )


def maximise_likelihood(
    likelihood: Callable[[Array], LikelihoodPoint], initial_parameters: Array, penalty: Array
) -> LikelihoodFit:
    """Maximise loglik(b) - sum(penalty b^2) / 2, with step halving."""
    parameters = initial_parameters
    point = likelihood(initial_parameters)
    for _ in range(MAX_ITERATIONS):
        gradient = point.compute_gradient(1.0) - penalty * parameters
        step = np.linalg.solve(point.compute_information() + np.diag(penalty + 1e-9), gradient)
        if step @ gradient < 1e-6:
            return LikelihoodFit(parameters + step, point, penalty)
        for _ in range(MAX_ITERATIONS):
            trial_parameters = parameters + step
            if (trial_point := likelihood(trial_parameters)).log_likelihood - point.log_likelihood > penalty @ (
                trial_parameters**2 - parameters**2
            ) / 2:
                break
            step = step / 2
        else:
            break
        parameters = trial_parameters
        point = trial_point
    return LikelihoodFit(parameters, point, penalty)


def maximise_concave_likelihood(
    likelihood: Callable[[Array], LikelihoodPoint], initial_parameters: Array, penalty: Array
) -> LikelihoodFit:
    """Maximise as `maximise_likelihood` does, for a finite concave `likelihood` that may have many parameters."""
    if len(initial_parameters) <= _MAX_NEWTON_PARAMETERS:
        return maximise_likelihood(likelihood, initial_parameters, penalty)

    def compute_loss(parameters: Array) -> tuple[float, Array]:
        point = likelihood(parameters)
        return float(penalty @ parameters**2) / 2 - point.log_likelihood, penalty * parameters - point.compute_gradient(
            1.0
        )

    optimum = minimize(compute_loss, initial_parameters, jac=True, method="L-BFGS-B", options={"ftol": 1e-10}).x
    return LikelihoodFit(optimum, likelihood(optimum), penalty)
