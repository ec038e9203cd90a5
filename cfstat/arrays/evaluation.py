"""Monte Carlo estimates of a policy's value and counterfactual fairness, with PyCFRL's signatures."""

from dataclasses import replace
from typing import Any

import numpy as np

from cfstat.arrays.simulator import ArraySimulator, EnvironmentStepper, FixedNoiseAgent, NoiseSampler, draw_noise
from cfstat.core.errors import DataError, format_list, require_count, require_proportion
from cfstat.core.random import create_rng
from cfstat.data.array_encoding import LevelEncoder, create_numbered_states, read_float_array
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.estimation.fairness.interference import require_no_interference
from cfstat.estimation.fairness.world_tables import compute_world_probabilities
from cfstat.policies import Policy
from cfstat.policies.adapters import as_actor
from cfstat.policies.padded_arrays import get_action_numbers
from cfstat.simulation import Environment
from cfstat.simulation.rollout import PolicyStep, RolloutStep, collect_trajectories, create_replay_policy, run_rollout
from cfstat.transitions.metric import compute_pair_distances
from cfstat.transitions.noise.categorical import draw_classes

_DEFAULT_AGENT_ACTION_COUNT = 20  # an agent returns an action index, so unused extra actions do not affect the result


def evaluate_reward_through_simulation(
    env: Any,
    z_eval_levels: Any,
    state_dim: int,
    N: int,
    T: int,
    policy: Any,
    f_ux: NoiseSampler = None,
    f_ua: NoiseSampler = None,
    f_ur: NoiseSampler = None,
    z_probs: Any = None,
    gamma: float = 0.9,
    seed: int = 1,
    *,
    num_actions: int | None = None,
) -> float:
    """Return the mean discounted return of `policy` for `N` simulated people over `T` decisions.

    `policy_value` also gives a confidence interval.

    Parameters
    ----------
    env : Environment, or an object with ``reset(z, ux0)`` and ``step(action, uxt, urtm1)``
    z_eval_levels : list or array of shape (levels, z columns)
    state_dim, N, T : int
    policy : Policy, callable or object with ``act``
        As for `cf_metric`.
    f_ux, f_ua, f_ur : callable, optional
        ``f_ux(N, state_dim)``, ``f_ua(N)`` and ``f_ur(N)`` draw one step's noise for the states, the action and the
        reward. By default it is standard normal, uniform and standard normal.
    z_probs : sequence of float, optional
        The probability of each level; uniform by default.
    gamma : float
    seed : int
    num_actions : int, optional
        Used only if `env` is not an Environment and `policy` is not a Policy. The default is 2 for a function and
        20 for an agent.

    Returns
    -------
    float

    Examples
    --------
    >>> import cfstat
    >>> design = cfstat.linear_design()
    >>> policy = cfstat.fit_policy(cfstat.simulate(design, people=300, seed=0), tolerance=None)
    >>> round(cfstat.evaluate_reward_through_simulation(design, [[0], [1]], 1, 10_000, 10, policy))
    3
    """
    require_proportion("gamma", gamma, zero=True, one=True)
    simulation = _Simulation(
        env, z_eval_levels, state_dim, N, T, policy, (f_ux, f_ua, f_ur), z_probs, seed, num_actions
    )
    return float(
        sum(
            float(gamma) ** step * step_result.reward.mean()
            for step, step_result in enumerate(simulation.run_policy(simulation.select_actions, simulation.z))
        )
    )


def evaluate_fairness_through_simulation(
    env: Any,
    z_eval_levels: Any,
    state_dim: int,
    N: int,
    T: int,
    policy: Any,
    f_ux: NoiseSampler = None,
    f_ua: NoiseSampler = None,
    f_ur: NoiseSampler = None,
    z_probs: Any = None,
    seed: int = 1,
    *,
    num_actions: int | None = None,
) -> float:
    """Return the CF metric of `policy` for `N` simulated people over `T` decisions.

    `cf_metric` also gives a confidence interval.

    The arguments are those of `evaluate_reward_through_simulation`.

    Examples
    --------
    >>> import cfstat
    >>> by_group = lambda history: history["z"]
    >>> cfstat.evaluate_fairness_through_simulation(cfstat.linear_design(), [[0], [1]], 1, 100, 10, by_group)
    1.0
    """
    simulation = _Simulation(
        env, z_eval_levels, state_dim, N, T, policy, (f_ux, f_ua, f_ur), z_probs, seed, num_actions
    )
    if len(simulation.levels) < 2:
        raise DataError("z_eval_levels has one level; expected at least 2, with one level per row.")
    factual = simulation.run_policy(simulation.select_actions, simulation.z)
    # the pre-drawn noise has exactly N rows
    require_no_interference(
        simulation.actor, collect_trajectories(factual[:2], include_final_state=False), max_rows=2 * int(N)
    )
    replay = create_replay_policy(factual, len(simulation.schema.actions))
    worlds = [
        collect_trajectories(simulation.run_policy(replay, np.full(N, code)), include_final_state=False)
        for code in range(len(simulation.levels))
    ]
    return float(compute_pair_distances(compute_world_probabilities(simulation.actor, worlds)).mean(axis=-1).max())


class _Simulation:
    """A sample of people with pre-drawn noise, on which a policy can be run under any assignment of z."""

    def __init__(
        self,
        env: Any,
        z_eval_levels: Any,
        state_dim: int,
        person_count: int,
        horizon: int,
        policy: Any,
        noise_samplers: tuple[NoiseSampler, NoiseSampler, NoiseSampler],
        z_probs: Any,
        seed: int,
        num_actions: int | None,
    ) -> None:
        for name, count in (("state_dim", state_dim), ("N", person_count), ("T", horizon)):
            require_count(name, count)
        state_dim = int(state_dim)
        person_count = int(person_count)
        horizon = int(horizon)
        self.levels = LevelEncoder("z_eval_levels", z_eval_levels)
        self._horizon = horizon
        self._rng = create_rng(seed, "z")
        self.schema = _infer_schema(env, self.levels, state_dim, policy, num_actions)
        if len(self.schema.states) != state_dim:
            raise DataError(f"state_dim={state_dim}, but the states are {format_list(self.schema.state_names)}.")
        self.z = draw_classes(
            _validate_level_probabilities(z_probs, len(self.levels))[:, None], self._rng.random(person_count)
        )
        self._noise = draw_noise(*noise_samplers, person_count, horizon, state_dim, seed)
        self._is_agent = _is_agent(policy)
        self.actor = as_actor(
            FixedNoiseAgent(policy, self._noise.action) if self._is_agent else policy, self.schema, seed
        )
        is_environment = isinstance(env, Environment)
        self._env = EnvironmentStepper(env) if is_environment else env
        self._actions = np.array(env.actions) if is_environment else get_action_numbers(self.schema)

    def select_actions(
        self, previous: ObservationBatch | None, memory: Any, current: ObservationBatch
    ) -> tuple[Any, Array]:
        """Return the actor's updated memory and the one-hot actions, shape (actions, N), sampled with f_ua's noise."""
        memory, probabilities = self.actor.advance(previous, memory, current)
        if self._is_agent:
            return memory, probabilities
        uniform_noise = read_float_array("f_ua()", self._noise.action[int(current.time[0])], current.z.shape)
        if not ((uniform_noise >= 0) & (uniform_noise < 1)).all():
            raise DataError(
                f"f_ua() returned values from {uniform_noise.min():g} to {uniform_noise.max():g}; "
                "expected values in [0, 1) unless policy is an agent with act()."
            )
        return memory, 1.0 * (draw_classes(probabilities, uniform_noise) == np.arange(len(probabilities))[:, None])

    def run_policy(self, advance: PolicyStep, z: Array) -> list[RolloutStep]:
        """Simulate all steps with the action callback `advance` and the level codes `z`, shape (N,)."""
        simulator = ArraySimulator(self._env, self._noise, self._actions)
        initial_observations = simulator.reset_environment(z, self.levels.array, len(self.schema.states))
        return list(run_rollout(simulator, initial_observations, advance, self._horizon, self._rng))


def _is_agent(policy: Any) -> bool:
    return not isinstance(policy, Policy) and hasattr(policy, "act")


def _infer_schema(env: Any, levels: LevelEncoder, state_dim: int, policy: Any, num_actions: int | None) -> Schema:
    """Return the schema of the simulation, taken from `env`, else from `policy`, else from the dimensions given."""
    if isinstance(env, Environment):
        if unknown_levels := [list(level) for level in levels.labels if level not in env.schema.levels]:
            raise DataError(
                f"z_eval_levels has {format_list(unknown_levels)}, but the environment has {format_list(env.levels)}."
            )
        return replace(env.schema, levels=levels.labels)
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise DataError(f"env must be an Environment, or have reset() and step(); got a {type(env).__name__}.")
    if isinstance(policy, Policy):
        return levels.build_schema(policy.schema.states, policy.schema.actions)
    if num_actions is None:
        num_actions = _DEFAULT_AGENT_ACTION_COUNT if _is_agent(policy) else 2
    require_count("num_actions", num_actions)
    return levels.build_schema(create_numbered_states(state_dim), tuple(range(num_actions)))


def _validate_level_probabilities(z_probs: Any, level_count: int) -> Array:
    """Return `z_probs` as probabilities of shape (level_count,), or uniform ones if it is None."""
    probabilities = (
        np.full(level_count, 1 / level_count)
        if z_probs is None
        else read_float_array("z_probs", z_probs, (level_count,))
    )
    if (probabilities < 0).any() or not np.isclose(probabilities.sum(), 1):
        raise DataError(f"z_probs={probabilities.tolist()} must be probabilities that sum to 1.")
    return probabilities
