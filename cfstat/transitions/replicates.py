"""Several refits of one model as a single model, so that a batch of replicates takes one pass through time.

`ObservationBatch.replicate` says which refit applies to each row. Formulas, history features and the counterfactual
step run once for the whole batch; only each refit's coefficients and noise distribution are applied to its own rows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import cast

import numpy as np

from cfstat.data.trajectories import Array
from cfstat.learners.base import InputSlice, PredictionInputs
from cfstat.learners.linear import LinearPredictor
from cfstat.transitions.model import EquationSystem, StructuralModel
from cfstat.transitions.noise.additive import AdditiveEquation
from cfstat.transitions.noise.base import StructuralEquation
from cfstat.transitions.noise.categorical import CategoricalEquation


def batch_models(models: Sequence[StructuralModel], rngs: Sequence[np.random.Generator]) -> StructuralModel:
    """Return a model whose states follow `models[r]` on the rows of replicate r, with noise drawn from `rngs[r]`.

    The models must be refits of one specification. Rows that are passed to the counterfactual step must be sorted by
    replicate. Rewards are not batched.
    """
    initial = _batch_stages([model.initial for model in models], rngs)
    state = _batch_stages([model.state for model in models], rngs)
    return replace(models[0], initial=initial, state=state)


def evaluate_replicates(
    evaluate: Callable[[int, PredictionInputs], list[Array]], inputs: PredictionInputs
) -> list[Array]:
    """Call `evaluate(replicate, its rows)` for each replicate, and join the results, of shape (any, rows), by row."""
    replicate = cast(Array, inputs.observations.replicate)
    order = None
    if (replicate[1:] < replicate[:-1]).any():
        order = np.argsort(replicate, kind="stable")
        inputs = PredictionInputs(inputs.observations.take(order))
        replicate = replicate[order]
    results = [evaluate(index, InputSlice(inputs, rows)) for index, rows in _split_replicates(replicate)]
    joined = [np.concatenate(parts, axis=1) for parts in zip(*results)]
    if order is None:
        return joined
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return [values.take(inverse, axis=1) for values in joined]


@dataclass(frozen=True, eq=False)
class ReplicatedCategorical(CategoricalEquation):
    """Class probabilities from `refits[r]` on the rows of replicate r. `logits` are those of the first refit."""

    refits: tuple[CategoricalEquation, ...]

    def predict_parameters(self, inputs: PredictionInputs) -> Array:
        return evaluate_replicates(lambda index, rows: [self.refits[index].predict_parameters(rows)], inputs)[0]


@dataclass(frozen=True, eq=False)
class _ReplicatedStage(EquationSystem):
    """Appends the replicate index to each response's parameters, where `_ReplicatedEquation` reads it."""

    refits: tuple[EquationSystem, ...] = ()

    def compute_parameters(self, inputs: PredictionInputs, responses: Sequence[int]) -> list[Array]:
        parameters = {
            j: equation.predict_mean(inputs)
            for j in responses
            if isinstance(equation := self.equations[j], _ReplicatedLinearEquation)
        }
        if others := [j for j in responses if j not in parameters]:
            joined = evaluate_replicates(
                lambda index, rows: self.refits[index].compute_parameters(rows, others), inputs
            )
            parameters |= zip(others, joined)
        return [np.vstack([parameters[j], cast(Array, inputs.observations.replicate)]) for j in responses]


@dataclass(frozen=True, eq=False)
class _ReplicatedEquation:
    """The `recover_noise` and `replay_noise` of one response's refits. The last parameter is the replicate index."""

    refits: tuple[StructuralEquation, ...]
    rngs: tuple[np.random.Generator, ...]

    def recover_noise(self, observed: Array, parameters: Array, z: Array, rng: np.random.Generator | None) -> Array:
        parts = [
            self.refits[index].recover_noise(observed[rows], parameters[:-1, rows], z[rows], self.rngs[index])
            for index, rows in _split_replicates(parameters[-1])
        ]
        return np.concatenate(parts, axis=1)

    def replay_noise(self, noise: Array, parameters: Array, z: Array) -> tuple[Array, Array]:
        # Sampled noise is not averaged over, so the propagated and reported values are equal.
        values = np.empty(parameters.shape[1:])
        for index, rows in _split_replicates(parameters[-1, 0]):
            values[:, rows] = self.refits[index].replay_noise(noise[:, rows], parameters[:-1, :, rows], z)[1]
        return values, values


@dataclass(frozen=True, eq=False)
class _ReplicatedLinearEquation(_ReplicatedEquation):
    """Refits with a linear mean and additive noise, which need no loop over the replicates."""

    predictor: LinearPredictor  # the first refit's predictor, whose design and bounds all refits share
    coefficients: Array  # (basis columns, replicates * cells)
    offsets: Array | None  # (replicates, levels): `EquationSystem.shifts` in the response's units

    def predict_mean(self, inputs: PredictionInputs) -> Array:
        """Return each row's mean under its own replicate, of shape (rows,)."""
        basis, cell = inputs.get_basis(self.predictor.design)
        replicate = cast(Array, inputs.observations.replicate).astype(np.intp)
        index = replicate * len(self.predictor.design.cell_weights) + cell
        mean = self.predictor.clip_to_bounds(np.einsum("ij,ij->j", self.coefficients.take(index, axis=1), basis))
        return mean if self.offsets is None else mean + self.offsets[replicate, inputs.observations.z]

    def recover_noise(self, observed: Array, parameters: Array, z: Array, rng: np.random.Generator | None) -> Array:
        noise = observed - parameters[:1]
        return super().recover_noise(observed, parameters, z, rng) if np.isnan(noise).any() else noise

    def replay_noise(self, noise: Array, parameters: Array, z: Array) -> tuple[Array, Array]:
        return self.refits[0].replay_noise(noise, parameters, z)


def _batch_equations(
    stages: Sequence[EquationSystem], response: int, rngs: tuple[np.random.Generator, ...]
) -> _ReplicatedEquation:
    """Return the equations of the index `response` in `stages` as one, with a stream in `rngs` for each."""
    refits = tuple(stage.equations[response] for stage in stages)
    additive = [refit for refit in refits if isinstance(refit, AdditiveEquation)]
    predictors = [refit.mean for refit in additive if isinstance(refit.mean, LinearPredictor)]
    if len(predictors) < len(refits):
        return _ReplicatedEquation(refits, rngs)
    offsets = None
    if any(stage.shifts is not None for stage in stages):  # then all must have them
        shifts = np.array([stage.shifts for stage in stages])[:, :, response]
        offsets = shifts * np.array([[refit.noise_sd] for refit in additive])
    coefficients = np.vstack([predictor.cell_coefficients for predictor in predictors]).T.copy()
    return _ReplicatedLinearEquation(refits, rngs, predictors[0], coefficients, offsets)


def _batch_stages(stages: Sequence[EquationSystem], rngs: Sequence[np.random.Generator]) -> EquationSystem:
    """Return `stages` as one system, with a random stream per response so that draws do not depend on block size."""
    first = stages[0]
    streams = zip(*(rng.spawn(len(first.equations)) for rng in rngs))
    batched = tuple(_batch_equations(stages, *pair) for pair in enumerate(streams))
    equations = cast(tuple[StructuralEquation, ...], batched)
    return _ReplicatedStage(
        first.names, first.response_types, equations, first.tiers, first.resolving, refits=tuple(stages)
    )


def _split_replicates(replicate: Array) -> Iterator[tuple[int, slice]]:
    """Yield each replicate index that occurs in the sorted array `replicate`, with the slice of its rows."""
    starts = [0, *(np.flatnonzero(replicate[1:] != replicate[:-1]) + 1).tolist(), len(replicate)]
    for start, stop in pairwise(starts):
        yield int(replicate[start]), slice(start, stop)
