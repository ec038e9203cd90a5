"""Adapter from a scikit-learn regressor to a Learner. scikit-learn is imported only when one is passed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from sklearn import config_context
lazy from sklearn.base import clone, is_classifier
lazy from sklearn.utils.validation import has_fit_parameter

from cfstat.core.errors import DataError
from cfstat.data.trajectories import Array
from cfstat.learners.base import Learner


def is_regressor(model: object) -> bool:
    """Return True if `model` is an instance with scikit-learn's estimator interface."""
    return not isinstance(model, type) and all(hasattr(model, name) for name in ("fit", "predict", "get_params"))


@dataclass(frozen=True, eq=False)
class FittedRegressors:
    estimators: tuple[Any, ...]  # one per response; None for a response without training rows

    def predict(self, inputs: Array) -> Array:
        zeros = np.zeros(len(inputs))
        return np.column_stack(
            [zeros if estimator is None else estimator.predict(inputs) for estimator in self.estimators]
        )


@dataclass(frozen=True, kw_only=True)
class SklearnLearner(Learner):
    """A Learner that fits one clone of the scikit-learn `estimator` to each response."""

    estimator: Any

    @classmethod
    def from_estimator(cls, estimator: Any) -> SklearnLearner:
        if is_classifier(estimator):
            raise DataError(f"model= takes a regressor, and {type(estimator).__name__} is a classifier.")
        return cls(estimator=clone(estimator))

    @property
    def name(self) -> str:
        return type(self.estimator).__name__

    def fit(self, inputs: Array, response: Array, weights: Array, *, held_out: Array, seed: int) -> FittedRegressors:
        is_training_row = (weights > 0).T & ~held_out
        responses = zip(is_training_row, response.T, weights.T)
        return FittedRegressors(
            tuple(
                self._fit_response(inputs[rows], targets[rows], row_weights[rows], seed) if rows.any() else None
                for rows, targets, row_weights in responses
            )
        )

    def _fit_response(self, inputs: Array, response: Array, weights: Array, seed: int) -> Any:
        """Return a clone of `estimator` fitted to one `response`, with `seed` for each unset random_state."""
        estimator = clone(self.estimator)
        seed_parameters = [
            key for key, value in estimator.get_params().items() if key.endswith("random_state") and value is None
        ]
        estimator.set_params(**dict.fromkeys(seed_parameters, seed))
        step_name, final_step = estimator.steps[-1] if hasattr(estimator, "steps") else ("", estimator)
        options = {}
        if has_fit_parameter(final_step, "sample_weight") and np.ptp(weights):
            options = {f"{step_name}__sample_weight".removeprefix("__"): weights / weights.mean()}
        elif np.ptp(weights):  # `fit` has no sample_weight, so resample the rows in proportion to the weights
            sampled_rows = np.random.default_rng(seed).choice(len(weights), len(weights), p=weights / weights.sum())
            inputs, response = inputs[sampled_rows], response[sampled_rows]
        try:
            with config_context(enable_metadata_routing=False):  # routing rejects step__sample_weight
                estimator.fit(inputs, response, **options)
        except ValueError as error:
            raise DataError(
                f"{self.name} could not be fitted to the {len(response):,} residuals of the linear fit, which have "
                f"both signs: {error}"
            ) from error
        return estimator
