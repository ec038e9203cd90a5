"""Simulation designs with non-Markov observed states or discrete jumps. The logged actions depend on the states."""

import numpy as np

from cfstat.data.trajectories import Array
from cfstat.simulation.environment import Environment


def _expit(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _compute_propensity(state: Array, z: Array) -> Array:
    """Return the logged probability of action 1, which increases with the first column of `state` and with `z`."""
    return _expit(0.6 * state[:, 0] + 0.5 * (z - 0.5))


def _compute_default_reward(state: Array, action: Array, z: Array, noise: Array) -> Array:
    return 0.2 * state[:, 0] + action * (0.6 * state[:, 0] - 0.1) + noise


def trait_design(delta: float = 1.0) -> Environment:
    """Return a design in which a constant, unobserved trait of each person shifts the state at every step.

    Examples
    --------
    >>> trait_design().hidden
    ('trait',)
    """

    def compute_initial_state(z: Array, noise: Array) -> Array:
        return np.column_stack([0.5 * delta * (z - 0.5) + noise[:, 1] + noise[:, 0], 0.8 * noise[:, 1]])

    def compute_next_state(state: Array, action: Array, z: Array, noise: Array) -> Array:
        (observed, trait) = state.T
        group_effect = delta * (z - 0.5)
        return np.column_stack(
            [
                0.3 * observed + trait - 0.4 * (action - 0.5) + group_effect * (1 + 0.5 * (action - 0.5)) + noise[:, 0],
                trait,
            ]
        )

    return Environment(
        compute_initial_state,
        compute_next_state,
        _compute_default_reward,
        behaviour=_compute_propensity,
        hidden=("trait",),
    )


def measurement_error_design(delta: float = 1.0) -> Environment:
    """Return a design whose observed state is a noisy measurement of an autoregressive latent state.

    Examples
    --------
    >>> measurement_error_design().hidden
    ('true',)
    """

    def add_measurement(true_state: Array, noise: Array) -> Array:
        return np.column_stack([true_state + noise[:, 0], true_state])

    def compute_next_state(state: Array, action: Array, z: Array, noise: Array) -> Array:
        group_effect = delta * (z - 0.5)
        return add_measurement(
            0.8 * state[:, 1] - 0.4 * (action - 0.5) + group_effect * (0.4 + 0.5 * (action - 0.5)) + 0.6 * noise[:, 1],
            noise,
        )

    def compute_reward(state: Array, action: Array, z: Array, noise: Array) -> Array:
        return _compute_default_reward(state[:, 1:], action, z, noise)

    def compute_initial_state(z: Array, noise: Array) -> Array:
        return add_measurement(0.5 * delta * (z - 0.5) + noise[:, 1], noise)

    return Environment(
        compute_initial_state, compute_next_state, compute_reward, behaviour=_compute_propensity, hidden=("true",)
    )


def delay_design(delta: float = 1.0) -> Environment:
    """Return a design in which an action has its main effect two steps later, and that effect differs by group.

    Examples
    --------
    >>> delay_design().hidden
    ('last_action',)
    """

    def compute_next_state(state: Array, action: Array, z: Array, noise: Array) -> Array:
        (observed, last_action) = state.T
        group_effect = delta * (z - 0.5)
        return np.column_stack(
            [
                0.5 * observed
                - 0.2 * action
                + 0.4 * group_effect
                + last_action * (1.2 * group_effect - 0.4)
                + 0.2
                + noise[:, 0],
                action,
            ]
        )

    def compute_initial_state(z: Array, noise: Array) -> Array:
        return np.column_stack([delta * (z - 0.5) + noise[:, 0], np.zeros(len(z))])

    return Environment(
        compute_initial_state,
        compute_next_state,
        _compute_default_reward,
        behaviour=_compute_propensity,
        hidden=("last_action",),
    )


def _update_score(score: Array, is_loan: Array, is_repaid: Array) -> Array:
    """Return `score` plus 8 for a repaid loan or minus 16 for a default, clipped to [0, 100]."""
    return np.clip(score + is_loan * np.where(is_repaid, 8, -16), 0, 100)


def jump_design(delta: float = 1.0) -> Environment:
    """Return a design with a credit score from 0 to 100: +8 for a repaid loan, -16 for a default, else unchanged.

    Examples
    --------
    >>> jump_design().actions
    ('decline', 'lend')
    """

    def compute_repayment_index(score: Array, z: Array) -> Array:
        return 0.3 + (score - 50) / 30 + 0.3 * delta * (z - 0.5)

    def compute_next_state(state: Array, action: Array, z: Array, noise: Array) -> Array:
        return _update_score(state, action == "lend", compute_repayment_index(state, z) + noise > 0)

    return Environment(
        lambda z, noise: np.clip(np.round(50 + 15 * delta * (z - 0.5) + 18 * noise), 0, 100),
        compute_next_state,
        lambda state, action, z, noise: (
            (action == "lend") * np.where(compute_repayment_index(state, z) + noise > 0, 1.0, -1.5)
        ),
        behaviour=lambda state, z: _expit((state - 50) / 40),
        actions=("decline", "lend"),
        states=("score",),
    )


def combined_design(delta: float = 1.0) -> Environment:
    """Return a design that combines the other designs' difficulties, with groups of 70%, 20% and 10%.

    The states are a marker with a latent trait, measurement error and a delayed effect; a binary test result; and a
    score with discrete jumps.

    Examples
    --------
    >>> combined_design().states
    ('marker', 'test', 'score')
    """

    def compute_group_effect(z: Array) -> Array:
        return delta * (0.6 * (z == "b") - 0.6 * (z == "c"))

    def compute_initial_state(z: Array, noise: Array) -> Array:
        group_effect = compute_group_effect(z)
        trait = 0.5 * noise[:, 4]
        true_marker = group_effect + trait + 0.7 * noise[:, 3]
        score = np.clip(np.round(50 - 12 * group_effect + 18 * noise[:, 2]), 0, 100)
        return np.column_stack(
            [
                true_marker + 0.6 * noise[:, 0],
                group_effect + noise[:, 1] > 0,
                score,
                true_marker,
                trait,
                np.zeros(len(z)),
            ]
        )

    def compute_next_state(state: Array, action: Array, z: Array, noise: Array) -> Array:
        (marker, test, score, true_marker, trait, last_action) = state.T
        group_effect = compute_group_effect(z)
        true_marker = (
            0.5 * true_marker
            + trait
            - 0.2 * action
            + 0.5 * group_effect
            + last_action * (0.8 * group_effect - 0.3)
            + 0.25
            + 0.6 * noise[:, 3]
        )
        test = 0.4 * marker + 0.8 * (test - 0.5) + 0.5 * group_effect + noise[:, 1] > 0
        score = _update_score(score, action, 0.4 + (score - 50) / 40 - 0.3 * group_effect + noise[:, 2] > 0)
        return np.column_stack([true_marker + 0.6 * noise[:, 0], test, score, true_marker, trait, action])

    def compute_reward(state: Array, action: Array, z: Array, noise: Array) -> Array:
        _, test, score, true_marker = state.T[:4]
        return 0.1 * true_marker + action * (0.5 * true_marker + 0.6 * (test - 0.5) + (score - 50) / 80) + noise

    return Environment(
        compute_initial_state,
        compute_next_state,
        compute_reward,
        behaviour=lambda state, z: _expit(
            0.4 * state[:, 0] + 0.4 * (state[:, 1] - 0.5) - 0.3 * compute_group_effect(z)
        ),
        levels=("a", "b", "c"),
        level_shares=(0.7, 0.2, 0.1),
        states=("marker", "test", "score"),
        hidden=("true", "trait", "last_action"),
    )
