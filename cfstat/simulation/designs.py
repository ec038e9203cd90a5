"""Simulation designs. In each, `delta` scales the effect of z on states and rewards; 0 means no effect."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cfstat.data.trajectories import Array
from cfstat.simulation.environment import Environment


def _compute_group_propensity(state: Array, z: Array) -> Array:
    """Return the logged probability of action 1: about 0.2 for z = 0 and 0.8 for z = 1, for any `state`."""
    return 1 / (1 + np.exp(1.39 - 2.77 * z))


def linear_design(delta: float = 1.0) -> Environment:
    """Return the linear design of Wang et al. (2025) as used by PyCFRL: one state, two levels and two actions.

    Examples
    --------
    >>> linear_design(delta=0.5).levels
    (0, 1)
    """

    def compute_next_state(state: Array, action: Array, z: Array, noise: Array) -> Array:
        centred_action = action - 0.5
        group_effect = delta * (z - 0.5)
        return (
            -0.3
            + 0.5 * state
            + 0.4 * centred_action
            + 0.3 * state * centred_action
            + group_effect * (1 + 0.3 * state + 0.4 * centred_action)
            + noise
        )

    def compute_reward(state: Array, action: Array, z: Array, noise: Array) -> Array:
        return (
            -0.3 + 0.3 * state + 0.5 * action + 0.7 * state * action + delta * z * (0.5 + 0.2 * state - action) + noise
        )

    return Environment(
        lambda z, noise: -0.3 + delta * z + noise,
        compute_next_state,
        compute_reward,
        behaviour=_compute_group_propensity,
    )


def root_design(delta: float = 1.0) -> Environment:
    """Return the non-linear design of Wang et al. (2025), in which the state acts through its signed square root.

    Examples
    --------
    >>> root_design().states
    ('state',)
    """

    def compute_next_state(state: Array, action: Array, z: Array, noise: Array) -> Array:
        signed_root = np.sign(state) * np.sqrt(np.abs(state))
        centred_action = action - 0.5
        return (
            -1
            + 0.5 * signed_root
            - 0.8 * centred_action
            + 0.6 * signed_root * centred_action
            + delta * z * (0.8 + 0.6 * signed_root - 0.8 * centred_action + 0.8 * signed_root * centred_action)
            + noise
        )

    def compute_reward(state: Array, action: Array, z: Array, noise: Array) -> Array:
        signed_root = np.sign(state) * np.sqrt(np.abs(state))
        centred_action = action - 0.5
        return (
            0.1
            + 0.3 * signed_root
            + 0.3 * centred_action
            + 0.6 * signed_root * centred_action
            + delta * z * (0.4 - signed_root - 1.6 * centred_action + 0.5 * signed_root * centred_action)
        )

    return Environment(
        lambda z, noise: -0.7 + 0.8 * delta * z + noise,
        compute_next_state,
        compute_reward,
        behaviour=_compute_group_propensity,
    )


def clinic_design(delta: float = 1.0) -> Environment:
    """Return a design with the states pain and sleep, three regions of unequal size, and three actions.

    The logged action depends on region and pain.

    Examples
    --------
    >>> clinic_design().actions
    ('medicine', 'therapy', 'wait')
    """

    def compute_group_effect(z: Array) -> Array:
        return delta * (0.6 * (z == "north") - 0.5 * (z == "south"))

    def compute_initial_state(z: Array, noise: Array) -> Array:
        return noise + np.column_stack([compute_group_effect(z), -0.5 * compute_group_effect(z)])

    def compute_next_state(state: Array, action: Array, z: Array, noise: Array) -> Array:
        (pain, sleep) = state.T
        group_effect = compute_group_effect(z)
        is_medicine = action == "medicine"
        is_therapy = action == "therapy"
        next_pain = (
            0.2
            + 0.5 * pain
            - 0.4 * np.tanh(sleep)
            - 0.6 * is_medicine
            + group_effect * (0.7 + 0.15 * pain + 0.3 * is_medicine)
        )
        next_sleep = -0.1 + 0.4 * sleep - 0.15 * pain + 0.5 * is_therapy - 0.4 * group_effect
        return np.column_stack([next_pain, next_sleep]) + 0.8 * noise

    def compute_reward(state: Array, action: Array, z: Array, noise: Array) -> Array:
        pain, sleep = state.T
        treatment_effect = (action == "medicine") * (0.5 * pain - 0.7) + (action == "therapy") * (-0.5 * sleep - 0.4)
        return 1 - 0.4 * pain + 0.2 * sleep + treatment_effect - 0.3 * compute_group_effect(z) + noise

    def compute_propensities(state: Array, z: Array) -> Array:
        odds = np.exp(
            np.column_stack([0.3 * state[:, 0] - 0.6 * (z == "north"), 0.6 * (z == "south"), np.zeros(len(z))])
        )
        return odds / odds.sum(axis=1, keepdims=True)

    return Environment(
        compute_initial_state,
        compute_next_state,
        compute_reward,
        behaviour=compute_propensities,
        levels=("centre", "north", "south"),
        actions=("medicine", "therapy", "wait"),
        states=("pain", "sleep"),
        level_shares=(0.4, 0.3, 0.3),
    )


def spread_design(delta: float = 1.0) -> Environment:
    """Return a non-additive design in which the noise scale depends on z and on the state.

    Examples
    --------
    >>> spread_design().horizon
    10
    """

    def compute_next_state(state: Array, action: Array, z: Array, noise: Array) -> Array:
        noise_scale = (0.5 + 0.9 * delta * z) * (1 + 0.3 * np.tanh(state))
        return -0.3 + 0.5 * state + 0.3 * (action - 0.5) + 0.6 * delta * z + noise_scale * noise

    def compute_reward(state: Array, action: Array, z: Array, noise: Array) -> Array:
        return 0.1 * state + action * (state - 1) + noise

    return Environment(
        lambda z, noise: 0.5 * delta * z + (0.6 + 0.8 * delta * z) * noise,
        compute_next_state,
        compute_reward,
        behaviour=_compute_group_propensity,
    )


def _build_two_state_design(delta: float) -> Environment:
    """Return a linear design with two states and additive noise."""

    def compute_next_state(state: Array, action: Array, z: Array, noise: Array) -> Array:
        (x1, x2) = state.T
        centred_action = action - 0.5
        group_effect = delta * (z - 0.5)
        means = [
            0.5 * x1 + 0.1 * x2 + 0.3 * centred_action + group_effect,
            0.1 * x1 + 0.4 * x2 - 0.3 * centred_action + 0.8 * group_effect,
        ]
        return np.column_stack(means) + noise

    def compute_reward(state: Array, action: Array, z: Array, noise: Array) -> Array:
        return 0.1 * state[:, 0] + action * (0.6 * state[:, 0] + 0.4 * state[:, 1]) + noise

    return Environment(
        lambda z, noise: delta * (z[:, None] - 0.5) + noise,
        compute_next_state,
        compute_reward,
        behaviour=_compute_group_propensity,
        states=("x1", "x2"),
    )


def _transform_states(
    latent: Environment, to_observed: Callable[[Array], Array], to_latent: Callable[[Array], Array]
) -> Environment:
    """Return `latent` with its states mapped by `to_observed`. Both maps take and return shape (people, states)."""
    return replace(
        latent,
        initial=lambda z, noise: to_observed(latent.initial(z, noise)),
        transition=lambda observed, action, z, noise: to_observed(
            latent.transition(to_latent(observed), action, z, noise)
        ),
        reward=lambda observed, action, z, noise: latent.reward(to_latent(observed), action, z, noise),
    )


def bent_design(delta: float = 1.0) -> Environment:
    """Return a non-additive design: two additive latent states, observed through a cube root and an exponential.

    Examples
    --------
    >>> bent_design().states
    ('x1', 'x2')
    """
    latent = _build_two_state_design(delta)

    def to_observed(state: Array) -> Array:
        return np.column_stack([np.cbrt(state[:, 0]), np.exp(state[:, 1] / 2)])

    def to_latent(observed: Array) -> Array:
        return np.column_stack([observed[:, 0] ** 3, 2 * np.log(observed[:, 1])])

    return _transform_states(latent, to_observed, to_latent)


def discrete_design(delta: float = 1.0) -> Environment:
    """Return a non-additive design with a binary test result and an integer score from 0 to 10.

    Examples
    --------
    >>> discrete_design().states
    ('test', 'score')
    """
    latent = _build_two_state_design(delta)

    def to_observed(state: Array) -> Array:
        return np.column_stack([state[:, 0] > 0, np.clip(np.round(5 + 2 * state[:, 1]), 0, 10)])

    def to_latent(observed: Array) -> Array:
        return np.column_stack([observed[:, 0] - 0.5, (observed[:, 1] - 5) / 2])

    return replace(_transform_states(latent, to_observed, to_latent), states=("test", "score"))
