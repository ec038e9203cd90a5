"""A simulator fitted to data, which resamples the data's residuals as its noise."""

import copy
from collections.abc import Iterable, Iterator

import numpy as np

from cfstat.data.history_features import HistoryFeatures
from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.simulation.rollout import build_next_observations
from cfstat.transitions.model import StructuralModel
from cfstat.transitions.problems import RegressionProblems


class ResidualSampler:
    """Resamples the recovered noise of observed transitions, jointly over the states and within each level of z.

    The donors are each level's transitions with the largest number of known next states.
    """

    def __init__(self, problems: RegressionProblems, model: StructuralModel, rng: np.random.Generator) -> None:
        transitions = problems.steps
        rows = problems.rows
        self._noise: list[Array] = []
        if problems.schema.is_single_decision:
            return
        candidate_indices = np.flatnonzero(rows.has_next_row[transitions.index])
        next_states = rows.observations.state[transitions.index[candidate_indices] + 1]
        known_counts = (~np.isnan(next_states)).sum(axis=1)
        z = transitions.observations.z[candidate_indices]
        max_known_counts = np.zeros(len(problems.schema.levels), dtype=known_counts.dtype)
        np.maximum.at(max_known_counts, z, known_counts)
        donor_indices = np.flatnonzero(known_counts == max_known_counts[z])
        donor_indices = donor_indices[np.argsort(z[donor_indices], kind="stable")]
        observations = transitions.observations.take(candidate_indices[donor_indices])
        self._noise = [
            equation.recover_noise(observed, parameters, observations.z, rng)
            for equation, parameters, observed in zip(
                model.state.equations, model.state.predict_parameters(observations), next_states[donor_indices].T
            )
        ]
        weights = transitions.weights[candidate_indices[donor_indices]]
        # The donors of level k partition the interval from k to k + 1 in proportion to their weights.
        self._cumulative_shares = np.cumsum(weights / np.bincount(observations.z, weights)[observations.z])[:-1]
        self._donor_counts = (
            None if len(weights) and np.ptp(weights) else np.bincount(observations.z, minlength=len(max_known_counts))
        )

    def sample_noise(self, z: Array, rng: np.random.Generator) -> list[Array]:
        """Return each state's noise for the level codes `z`, of shape (n,); empty for single decisions."""
        if not self._noise:
            return []
        uniform = rng.uniform(1e-6, 1 - 1e-6, len(z))
        if (donor_counts := self._donor_counts) is None:
            donors = np.searchsorted(self._cumulative_shares, z + uniform)
        else:  # with equal weights, direct indexing gives the same donors as the search
            donors = (np.cumsum(donor_counts) - donor_counts)[z] + (uniform * donor_counts[z]).astype(np.intp)
        return [noise.take(donors, axis=1) for noise in self._noise]


class LearnedSimulator:
    """Samples next states from `model`, and gives rewards in expectation over their noise and the policy's actions."""

    def __init__(
        self,
        model: StructuralModel,
        residuals: ResidualSampler,
        increment: float,
        history_features: HistoryFeatures | None = None,
    ) -> None:
        self.history_features = history_features or model.history_features  # the initial rows must have these features
        self._model = model
        self._residuals = residuals
        self._increment = increment
        self._exogenous_inputs: Iterator[tuple[Array, Array]] = iter(())

    def with_exogenous_inputs(self, exogenous_inputs: Iterable[tuple[Array, Array]]) -> LearnedSimulator:
        """Return a copy for one rollout. `exogenous_inputs` has the (covariates, availability) of each later step."""
        simulator = copy.copy(self)
        simulator._exogenous_inputs = iter(exogenous_inputs)
        return simulator

    def sample_transition(
        self, observations: ObservationBatch, probabilities: Array, rng: np.random.Generator
    ) -> tuple[ObservationBatch, Array]:
        """Return the next observations, and the expected rewards under `probabilities`, of shape (actions, n)."""
        system = self._model.state
        state = observations.state.copy()
        noise = self._residuals.sample_noise(observations.z, rng)
        covariates, available = next(self._exogenous_inputs, (observations.covariates, observations.available))
        for j, parameters, column in system.iterate_causal_order(observations, covariates) if noise else ():
            state[:, j] = system.equations[j].replay_noise(noise[j], parameters[:, None], observations.z[None])[1][0]
            if column is not None:
                column[:] = system.response_types[j].clip_to_support(state[:, j])
        if probabilities.max(axis=0).min() == 1:
            reward = self._predict_mean_reward(observations)
        else:
            batches_by_action = (
                observations.replace_fields(action=np.full(len(observations), code))
                for code in range(len(probabilities))
            )
            reward = np.sum(
                [
                    probability * self._predict_mean_reward(batch)
                    for probability, batch in zip(probabilities, batches_by_action)
                ],
                axis=0,
            )
        next_observations = build_next_observations(observations, system.clip_to_support(state), self._increment)
        return self.history_features.attach_to_next_step(
            observations, next_observations.replace_fields(covariates=covariates, available=available)
        ), reward

    def _predict_mean_reward(self, observations: ObservationBatch) -> Array:
        return self._model.reward.predict_parameters(observations)[0][0]
