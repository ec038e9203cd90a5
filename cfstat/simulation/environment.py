"""An environment defined by user-supplied functions."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from cfstat.core.errors import DataError, require_count
from cfstat.core.random import create_rng
from cfstat.data import decode_trajectories
from cfstat.data.schema import Label, Schema, Variable
from cfstat.data.trajectories import MISSING_CODE, Array, ObservationBatch, Trajectories
from cfstat.policies.adapters import as_actor
from cfstat.simulation.rollout import (
    PolicyStep,
    RolloutStep,
    build_next_observations,
    collect_trajectories,
    create_replay_policy,
    run_rollout,
)
from cfstat.transitions.noise.categorical import draw_classes


@dataclass(frozen=True, eq=False)
class Environment:
    """A known data-generating process, defined by functions that are vectorized over people.

    `z` and `action` hold labels. `state` has shape (people,) for one state and (people, states) for several. `u` is
    standard normal noise, of the shape of the result; the functions must not draw other random numbers.

    Parameters
    ----------
    initial : callable
        ``initial(z, u)`` returns the first state.
    transition : callable
        ``transition(state, action, z, u)`` returns the next state.
    reward : callable
        ``reward(state, action, z, u)`` returns the reward.
    behaviour : callable, optional
        ``behaviour(state, z)`` returns the logged actions' probabilities, a column for each, or with two actions the
        probability of the second. By default all are equally likely.
    levels, actions, states : sequence
        The labels of z and of the actions, and the names of the states.
    hidden : sequence of str
        The names of unobserved states, such as a constant trait. The functions receive and return them as the last
        columns of the state, but they are excluded from tables and policy inputs.
    level_shares : sequence of float, optional
        The probability of each level; uniform by default.
    horizon : int
        The number of decisions per person.

    Examples
    --------
    >>> import cfstat
    >>> clinic = cfstat.Environment(
    ...     initial=lambda z, u: (z == "F") + u,
    ...     transition=lambda state, action, z, u: 0.5 * state + (z == "F") - (action == "treat") + u,
    ...     reward=lambda state, action, z, u: -state + u,
    ...     levels=["F", "M"],
    ...     actions=["treat", "wait"],
    ...     states=["pain"],
    ... )
    >>> list(cfstat.simulate(clinic, people=5).columns)
    ['id', 't', 'z', 'pain', 'action', 'reward']
    """

    initial: Callable[..., Any]
    transition: Callable[..., Any]
    reward: Callable[..., Any]
    _: KW_ONLY
    behaviour: Callable[..., Any] | None = None
    levels: Sequence[Label] = (0, 1)
    actions: Sequence[Label] = (0, 1)
    states: Sequence[str] = ("state",)
    hidden: Sequence[str] = ()
    level_shares: Sequence[float] | None = None
    horizon: int = 10

    def __post_init__(self) -> None:
        require_count("horizon", self.horizon)
        for name, min_count in (("levels", 2), ("actions", 2), ("states", 1), ("hidden", 0)):
            value = getattr(self, name)
            labels = tuple(np.asarray([value] if isinstance(value, str) else list(value)).tolist())
            if len(set(labels)) < max(min_count, len(labels)):
                raise DataError(f"{name}={value!r} must hold at least {min_count} different labels, each once.")
            object.__setattr__(self, name, labels)
        if self.level_shares is not None:
            _validate_probabilities("level_shares", np.array([self.level_shares]), 1, len(self.levels))

    @cached_property
    def schema(self) -> Schema:
        """The columns of the tables that `simulate` returns."""
        states = tuple(Variable(name) for name in self.states)
        levels = tuple((level,) for level in self.levels)
        return Schema("id", "t", ("z",), states, "action", "reward", levels, tuple(self.actions))

    def run_policy(
        self, advance: PolicyStep | None, people: int, horizon: int | None, seed: int, level: int | None = None
    ) -> list[RolloutStep]:
        """Simulate `people` for `horizon` steps under the policy callback `advance`, or the logged behaviour if None.

        If `level` is given, every person is assigned that level code, with the same noise.
        """
        horizon = self.horizon if horizon is None else horizon
        require_count("people", people)
        require_count("horizon", horizon)
        rng = create_rng(seed, "environment")
        level_weights = np.ones(len(self.levels)) if self.level_shares is None else np.array(self.level_shares)
        z = draw_classes(level_weights[:, None], rng.random(people))
        z = z if level is None else np.full(people, level)
        simulator = _FunctionSimulator(self)
        return list(
            run_rollout(
                simulator,
                simulator.sample_initial_states(z, rng),
                advance or simulator.compute_behaviour_probabilities,
                horizon,
                rng,
            )
        )

    def simulate_worlds(
        self, advance: PolicyStep | None, people: int, horizon: int | None, seed: int
    ) -> tuple[Trajectories, list[Trajectories]]:
        """Return a factual run and one counterfactual run per level, with the same noise and the factual actions."""
        factual_run = self.run_policy(advance, people, horizon, seed)
        replay = create_replay_policy(factual_run, len(self.actions))
        counterfactual_runs = (
            self.run_policy(replay, people, horizon, seed, level) for level in range(len(self.levels))
        )
        return collect_trajectories(factual_run, include_final_state=False), [
            collect_trajectories(run, include_final_state=False) for run in counterfactual_runs
        ]


class _FunctionSimulator:
    """Calls an environment's functions with decoded labels, and validates their results."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._levels = np.array(environment.levels)
        self._actions = np.array(environment.actions)
        state_dim = len(environment.states) + len(environment.hidden)
        self._state_shape = () if state_dim == 1 else (state_dim,)
        self._full_state = np.empty(0)

    def sample_initial_states(self, z: Array, rng: np.random.Generator) -> ObservationBatch:
        """Return the initial observations for the level codes `z`, shape (people,)."""
        person_count = len(z)
        state = self._call_with_noise("initial", (person_count, *self._state_shape), rng, self._levels[z])
        return ObservationBatch(
            self._store_and_observe(state),
            np.full(person_count, MISSING_CODE),
            z,
            np.zeros(person_count),
            np.empty((person_count, 0)),
            np.empty((person_count, 0), bool),
        )

    def sample_transition(
        self, observations: ObservationBatch, probabilities: Array, rng: np.random.Generator
    ) -> tuple[ObservationBatch, Array]:
        """Apply `observations.action`, and return the next observations and the rewards, shape (people,)."""
        person_count = len(observations)
        labels = (self._actions[observations.action], self._levels[observations.z])
        state = self._call_with_noise(
            "transition", (person_count, *self._state_shape), rng, self._full_state.copy(), *labels
        )
        reward = self._call_with_noise("reward", (person_count,), rng, self._full_state.copy(), *labels)
        return build_next_observations(observations, self._store_and_observe(state), 1.0), reward

    def compute_behaviour_probabilities(
        self, previous: ObservationBatch | None, policy_state: Any, current: ObservationBatch
    ) -> tuple[None, Array]:
        """Return no policy state and the logged behaviour's action probabilities, shape (actions, people)."""
        behaviour = self._environment.behaviour
        action_count = len(self._actions)
        if behaviour is None:
            return None, np.full((action_count, len(current)), 1 / action_count)
        probabilities = np.asarray(behaviour(self._full_state.copy(), self._levels[current.z]), dtype=float)
        if action_count == 2 and probabilities.shape == (len(current),):
            probabilities = np.column_stack([1 - probabilities, probabilities])
        return None, _validate_probabilities("behaviour()", probabilities, len(current), action_count).T

    def _store_and_observe(self, state: Array) -> Array:
        """Store the full `state` for the next step, and return its observed columns, shape (people, states)."""
        self._full_state = state
        return state.reshape(len(state), -1)[:, : len(self._environment.states)].copy()

    def _call_with_noise(self, name: str, shape: tuple[int, ...], rng: np.random.Generator, *arguments: Array) -> Array:
        """Call the function `name` with `arguments` and standard normal noise, and validate the result's `shape`."""
        result = np.asarray(getattr(self._environment, name)(*arguments, rng.standard_normal(shape)), dtype=float)
        if result.shape not in (shape, (*shape, 1), ()) or not np.isfinite(result).all():
            raise DataError(f"{name}() must return finite numbers of shape {shape}; got shape {result.shape}.")
        return np.full(shape, result) if result.ndim == 0 else result.reshape(shape)


def _validate_probabilities(name: str, probabilities: Array, row_count: int, column_count: int) -> Array:
    """Return `probabilities` if it has shape (row_count, column_count) and each row is a distribution."""
    if (
        probabilities.shape != (row_count, column_count)
        or not (probabilities >= 0).all()
        or not np.allclose(probabilities.sum(axis=1), 1)
    ):
        raise DataError(
            f"{name} must give {column_count} probabilities that sum to 1 in each of {row_count:,} rows; "
            f"got shape {probabilities.shape} with values {np.array2string(probabilities.ravel()[:6], precision=3)}."
        )
    return probabilities


def simulate(
    environment: Environment, people: int = 500, *, horizon: int | None = None, policy: Any = None, seed: int = 0
) -> pd.DataFrame:
    """Simulate `people` from `environment`, and return a long table with one row per person and time.

    Parameters
    ----------
    environment : Environment
    people : int
    horizon : int, optional
        The number of decisions per person; by default the environment's. A last row holds the final state.
    policy : optional
        Any policy that `cf_metric` takes. By default the environment's logged behaviour.
    seed : int

    Returns
    -------
    DataFrame
        With the columns id, t, z, the states, action and reward.

    Examples
    --------
    >>> import cfstat
    >>> cfstat.simulate(cfstat.linear_design(), people=100, horizon=5).shape
    (600, 6)
    """
    if not isinstance(environment, Environment):
        raise DataError(
            f"simulate() takes an Environment, such as linear_design(), not a {type(environment).__name__}."
        )
    advance = None if policy is None else as_actor(policy, environment.schema, seed).advance
    table = decode_trajectories(
        collect_trajectories(environment.run_policy(advance, people, horizon, seed), include_final_state=True),
        environment.schema,
    )
    action = table["action"]
    # Use float with NaN for integer actions: read_csv gives the same, and patsy and NumPy accept it.
    return table.assign(action=action.astype(float)) if action.dtype.kind == "i" else table
