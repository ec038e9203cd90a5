"""The state representations that a policy reads: counterfactual, observed or preprocessed."""

import copy
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from cfstat import tuning
from cfstat.core.errors import DataError
from cfstat.core.random import create_rng
from cfstat.data.binning import compute_quantiles
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, ObservationBatch, Trajectories
from cfstat.policies.padded_arrays import PaddedArrays, build_level_array, convert_action_codes
from cfstat.transitions import TransitionFit, recursion


class StateView(Protocol):
    """A state representation. Its states have shape (worlds, rows, states) and no missing values."""

    def advance(
        self, previous: ObservationBatch | None, carried_states: Any, current: ObservationBatch
    ) -> tuple[Any, Array]:
        """Return the `carried_states` to pass to the next step, and the states of `current`."""

    def compute_states(self, rows: Trajectories) -> Array: ...

    def build_training_data(self, rows: Trajectories) -> tuple[Array, Array, Array]:
        """Return the training states, the training rewards and the weight of each world."""


@dataclass(frozen=True, eq=False)
class CounterfactualView:
    transitions: TransitionFit

    def advance(
        self, previous: ObservationBatch | None, carried_states: Any, current: ObservationBatch
    ) -> recursion.WorldValues:
        return recursion.step_worlds(self.transitions.models, previous, carried_states, current)

    def compute_states(self, rows: Trajectories) -> Array:
        return recursion.compute_counterfactual_states(self.transitions.models, rows)

    def build_training_data(self, rows: Trajectories) -> tuple[Array, Array, Array]:
        states, rewards = self.transitions.compute_worlds(rows)
        net_rewards = self.transitions.level_shares @ rewards.propagated - rows.terminal_reward
        return states, net_rewards, self.compute_world_weights(rows)

    def compute_world_weights(self, rows: Trajectories) -> Array:
        """Return the world weights, with 0 for very small levels.

        Estimation error dominates the states in such a level's world, and ignoring them does not reduce fairness.
        """
        level_sizes = np.bincount(rows.level, minlength=len(self.transitions.level_shares))
        weights = self.transitions.level_shares * (level_sizes >= min(tuning.MIN_GROUP_SIZE, level_sizes.max() / 2))
        return weights / weights.sum()


@dataclass(frozen=True, eq=False)
class ObservedView:
    """The observed states. A missing value takes the last observed value, or `default_states` if there is none."""

    default_states: Array

    @classmethod
    def from_trajectories(cls, rows: Trajectories) -> ObservedView:
        """Return a view whose `default_states` values are the weighted medians of the states in `rows`."""
        sample = rows.sample_people(tuning.SAMPLE_ROWS, create_rng(0, "typical"))
        weights = sample.sampling_design.weights[sample.person]
        columns = ((column[~np.isnan(column)], weights[~np.isnan(column)]) for column in sample.observations.state.T)
        return cls(
            np.array(
                [
                    compute_quantiles(observed_values, [1 / 2], observed_weights)[0] if len(observed_values) else 0.0
                    for observed_values, observed_weights in columns
                ]
            )
        )

    def advance(
        self, previous: ObservationBatch | None, carried_states: Any, current: ObservationBatch
    ) -> recursion.WorldValues:
        filled = np.where(
            np.isnan(current.state), self.default_states if previous is None else carried_states[0], current.state
        )[None]
        return recursion.WorldValues(filled, filled)

    def compute_states(self, rows: Trajectories) -> Array:
        return (
            rows.observations.state[None]
            if rows.is_complete.all()
            else recursion.collect_reported_states(self.advance, rows)
        )

    def build_training_data(self, rows: Trajectories) -> tuple[Array, Array, Array]:
        return self.compute_states(rows), rows.reward, np.ones(1)


@dataclass(frozen=True, eq=False)
class PreprocessedView:
    """The output of a trained `Preprocessor`. It may be stateful, so only copies of it are called."""

    preprocessor: Any
    schema: Schema
    imputer: ObservedView

    def advance(
        self, previous: ObservationBatch | None, carried_states: Any, current: ObservationBatch
    ) -> tuple[Any, Array]:
        previous_states: Any
        preprocessor_copy, previous_states = (
            (copy.deepcopy(self.preprocessor), None) if previous is None else carried_states
        )
        filled = self.imputer.advance(previous, previous_states, current).reported
        previous_arguments = (
            (None, None)
            if previous is None
            else (previous_states[0], convert_action_codes(self.schema, previous.action))
        )
        states = preprocessor_copy.preprocess_single_step(
            build_level_array(self.schema, current.z), filled[0], *previous_arguments
        )
        return (preprocessor_copy, filled), _validate_output(states, (len(current),))[None]

    def compute_states(self, rows: Trajectories) -> Array:
        return self._preprocess_trajectories(rows, with_rewards=False)[0]

    def build_training_data(self, rows: Trajectories) -> tuple[Array, Array, Array]:
        return *self._preprocess_trajectories(rows, with_rewards=True), np.ones(1)

    def _preprocess_trajectories(self, rows: Trajectories, with_rewards: bool) -> tuple[Array, Array]:
        """Return the preprocessed states and the rewards of `rows`, which are preprocessed only if `with_rewards`."""
        padded = PaddedArrays(rows, self.imputer.compute_states(rows)[0], self.schema, extra_step=with_rewards)
        arrays = [padded.z, padded.states, padded.actions, *([padded.rewards] if with_rewards else [])]
        output = copy.deepcopy(self.preprocessor).preprocess_multiple_steps(*arrays)
        states = _validate_output(output[0] if with_rewards else output, padded.states.shape[:2])[
            rows.person, rows.step
        ][None]
        if not with_rewards:
            return states, rows.reward
        rewards = _validate_output(np.asarray(output[1])[..., None], padded.actions.shape)[:, :, 0]
        rewards = rewards[rows.person, np.minimum(rows.step, rewards.shape[1] - 1)]
        return states, np.where(np.isnan(rows.reward), np.nan, rewards - rows.terminal_reward)


def _validate_output(values: Any, leading_shape: tuple[int, ...]) -> Array:
    """Return `values` as floats; raise DataError unless they are finite and of shape (*leading_shape, any)."""
    values = np.asarray(values, dtype=float)
    if values.shape[:-1] != leading_shape or not np.isfinite(values).all():
        raise DataError(
            f"The preprocessor returned an array of shape {values.shape}; expected finite numbers with the leading "
            f"dimensions {leading_shape}."
        )
    return values
