"""Adapters that run a `reset`/`step` environment in the rollout loop with pre-drawn noise."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from cfstat.core.random import create_rng
from cfstat.data.array_encoding import build_observations, read_float_array
from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.simulation import Environment
from cfstat.simulation.rollout import build_next_observations

NoiseSampler = Callable[..., Any] | None
_GLOBAL_RNG_LOCK = threading.RLock()  # NumPy's global generator is shared by all threads


class NoiseDraws(NamedTuple):
    """Pre-drawn noise, one array per time step: T + 1 for `state`, and T each for `action` and `reward`."""

    state: list[Any]
    action: list[Any]
    reward: list[Any]


def draw_noise(
    f_ux: NoiseSampler,
    f_ua: NoiseSampler,
    f_ur: NoiseSampler,
    person_count: int,
    horizon: int,
    state_dim: int,
    seed: int,
) -> NoiseDraws:
    """Draw all noise for `horizon` decisions with the samplers `f_ux`, `f_ua` and `f_ur`, or the defaults if None."""
    rng = create_rng(seed, "noise")
    with _GLOBAL_RNG_LOCK, _seed_global_rng(int(rng.integers(2**32))):
        return NoiseDraws(
            [
                f_ux(N=person_count, state_dim=state_dim) if f_ux else rng.normal(size=(person_count, state_dim))
                for _ in range(horizon + 1)
            ],
            [f_ua(N=person_count) if f_ua else rng.random(person_count) for _ in range(horizon)],
            [f_ur(N=person_count) if f_ur else rng.normal(size=(person_count, 1)) for _ in range(horizon)],
        )


@contextmanager
def _seed_global_rng(seed: int) -> Iterator[None]:
    """Seed NumPy's global generator, which user noise functions draw from, and restore its state on exit."""
    state = np.random.get_state()  # noqa: NPY002
    np.random.seed(seed)  # noqa: NPY002
    try:
        yield
    finally:
        np.random.set_state(state)  # noqa: NPY002


class EnvironmentStepper:
    """Adapts an Environment to the `reset`/`step` interface."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment

    def reset(self, z: Array, ux0: Any) -> tuple[Array]:
        """Return a 1-tuple of the initial states (N, d) for labels `z`, shape (N, 1), and state noise `ux0`."""
        self._z = np.array(z[:, 0].tolist())
        self._state = self._environment.initial(self._z, self._reshape_for_environment(ux0))
        return (self._get_state_matrix(),)

    def step(self, action: Array, uxt: Any, urtm1: Any) -> tuple[Array, Array]:
        """Apply `action` with state noise `uxt` and reward noise `urtm1`; return states (N, d) and rewards (N,)."""
        state = self._reshape_for_environment(self._get_state_matrix())
        environment = self._environment
        reward = environment.reward(state.copy(), action, self._z, read_float_array("f_ur()", urtm1, self._z.shape))
        self._state = environment.transition(state, action, self._z, self._reshape_for_environment(uxt))
        return self._get_state_matrix(), np.full(len(action), reward) if np.ndim(reward) == 0 else reward

    def _get_state_matrix(self) -> Array:
        """Return the current state with shape (N, d), broadcasting a scalar."""
        shape = len(self._z), len(self._environment.states)
        return np.full(shape, self._state) if np.ndim(self._state) == 0 else np.reshape(self._state, (shape[0], -1))

    def _reshape_for_environment(self, values: Any) -> Array:
        """Validate `values` in the Environment's state shape: (N,) for one state, and otherwise (N, d)."""
        state_dim = len(self._environment.states)
        return read_float_array(
            "The state noise", values, (len(self._z),) if state_dim == 1 else (len(self._z), state_dim)
        )


class ArraySimulator:
    """One rollout of `env`, which is deep-copied because it is stateful."""

    def __init__(self, env: Any, noise: NoiseDraws, actions: Array) -> None:
        self._env = copy.deepcopy(env)
        self._noise = noise
        self._actions = actions

    def reset_environment(self, z: Array, labels: Array, state_dim: int) -> ObservationBatch:
        """Reset the environment for level codes `z`, shape (N,), and return the initial observations."""
        state = self._env.reset(z=labels[z], ux0=np.array(self._noise.state[0]))[0]
        return build_observations(read_float_array("The environment's first state", state, (len(z), state_dim)), z)

    def sample_transition(
        self, observations: ObservationBatch, probabilities: Array, rng: np.random.Generator
    ) -> tuple[ObservationBatch, Array]:
        """Step the environment with `observations.action`, and return the next observations and rewards, shape (N,)."""
        step = int(observations.time[0])
        uxt = np.array(self._noise.state[step + 1])
        urtm1 = np.array(self._noise.reward[step])
        state, reward, *_ = self._env.step(action=self._actions[observations.action], uxt=uxt, urtm1=urtm1)
        next_observations = build_next_observations(
            observations, read_float_array("The environment's next state", state, observations.state.shape), 1.0
        )
        return next_observations, read_float_array("The environment's reward", reward, observations.z.shape)


class FixedNoiseAgent:
    """Wraps an agent, replacing `uat` with the pre-drawn action noise of the current step."""

    def __init__(self, agent: Any, noise: list[Any]) -> None:
        self._agent = agent
        self._noise = noise
        self._step_index = 0

    def act(self, z: Array, xt: Array, xtm1: Any, atm1: Any, uat: Array) -> Any:
        self._step_index = 0 if xtm1 is None else self._step_index + 1
        return self._agent.act(z=z, xt=xt, xtm1=xtm1, atm1=atm1, uat=self._noise[self._step_index])
