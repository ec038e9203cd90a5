"""Stacking of a learner on a linear fit: it is fitted to the residuals and weighted by its held-out performance."""

from dataclasses import dataclass

import numpy as np

from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.formula import Design
from cfstat.learners.base import FittedLearner, Learner, PredictionInputs, Predictor


@dataclass(frozen=True, eq=False)
class ResidualEnsemble:
    """The mean of the cross-validation `members`, multiplied by a stacking weight `shrinkage` for each response."""

    members: tuple[FittedLearner, ...]
    shrinkage: Array

    def predict(self, inputs: Array, fold: Array | None = None) -> Array:
        """Return predictions of shape (rows, responses). Given `fold`, each row uses the fit that held it out."""
        predicted = np.zeros((len(inputs), len(self.shrinkage)))
        for fold_index, fit in enumerate(self.members if self.shrinkage.any() and len(inputs) else ()):
            if fold is None or len(self.members) == 1:
                predicted += fit.predict(inputs) / len(self.members)
            elif len(selected_rows := np.flatnonzero(fold == fold_index)):
                predicted[selected_rows] = fit.predict(inputs[selected_rows])
        return predicted * self.shrinkage


def fit_residual_ensemble(
    learner: Learner, inputs: Array, residuals: Array, weights: Array, splits: list[Array], rng: np.random.Generator
) -> ResidualEnsemble:
    """Fit `learner` once per held-out mask in `splits`. `residuals` and `weights` have shape (rows, responses)."""
    fits = []
    predicted = np.zeros(residuals.shape)
    for held_out in splits:
        held_out = held_out & ~held_out.all()
        fits.append(learner.fit(inputs, residuals, weights, held_out=held_out, seed=int(rng.integers(2**31))))
        if held_out.any():
            predicted[held_out] = fits[-1].predict(inputs[held_out])
    if not np.any(splits):
        return ResidualEnsemble(tuple(fits), np.ones(residuals.shape[1]))
    # The stacking weight is the held-out slope of residual on prediction (Breiman), minus its robust standard error.
    sum_of_squares = (weights * predicted**2).sum(axis=0) + 1e-300
    slope = (weights * predicted * residuals).sum(axis=0) / sum_of_squares
    standard_error = (
        np.sqrt(((weights * predicted * (residuals - slope * predicted)) ** 2).sum(axis=0)) / sum_of_squares
    )
    is_negligible = sum_of_squares < 1e-20 * (weights * residuals**2).sum(axis=0)
    return ResidualEnsemble(
        tuple(fits), np.where(is_negligible, 0.0, np.clip(slope - standard_error, learner.min_ensemble_weight, 1))
    )


@dataclass(frozen=True, eq=False)
class SharedEnsemble:
    """One learner's residual model for all responses that have the same input columns."""

    design: Design
    ensembles: tuple[ResidualEnsemble, ...]  # a single pooled model, or one per level
    responses: tuple[str, ...]

    def predict(self, observations: ObservationBatch) -> Array:
        matrix = self.design.build_matrix(observations)
        if len(self.ensembles) == 1:
            return self.ensembles[0].predict(matrix, observations.fold)
        predicted = np.empty((len(observations), len(self.responses)))
        for level, remainder in enumerate(self.ensembles):
            selected_rows = observations.z == level
            predicted[selected_rows] = remainder.predict(
                matrix[selected_rows], None if observations.fold is None else observations.fold[selected_rows]
            )
        return predicted


@dataclass(frozen=True, eq=False)
class StackedPredictor:
    """A linear predictor plus output `column` of a shared residual model."""

    linear: Predictor
    ensemble: SharedEnsemble
    column: int

    def predict(self, inputs: PredictionInputs) -> Array:
        return self.linear.predict(inputs) + inputs.get_or_compute(self.ensemble, self.ensemble.predict)[:, self.column]
