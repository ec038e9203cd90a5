"""The rollout loop, shared by all simulators."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from cfstat.data.trajectories import MISSING_CODE, Array, ObservationBatch, Trajectories
from cfstat.transitions.noise.categorical import draw_classes

PolicyStep = Callable[[ObservationBatch | None, Any, ObservationBatch], tuple[Any, Array]]


class Simulator(Protocol):
    def sample_transition(
        self, observations: ObservationBatch, probabilities: Array, rng: np.random.Generator
    ) -> tuple[ObservationBatch, Array]:
        """Return the next observations and the rewards. The noise drawn must not depend on `observations`."""


class RolloutStep(NamedTuple):
    observations: ObservationBatch  # with the action taken
    reward: Array
    next_observations: ObservationBatch


def run_rollout(
    simulator: Simulator, initial: ObservationBatch, advance: PolicyStep, horizon: int, rng: np.random.Generator
) -> Iterator[RolloutStep]:
    """Yield `horizon` steps of the policy `advance` from `initial`. Runs with equal `rng` states share all noise."""
    previous = None
    policy_state = None
    current = initial
    for _ in range(horizon):
        policy_state, probabilities = advance(previous, policy_state, current)
        previous = current.replace_fields(action=draw_classes(probabilities, rng.random(len(current))))
        current, reward = simulator.sample_transition(previous, probabilities, rng)
        yield RolloutStep(previous, reward, current)


def create_replay_policy(steps: list[RolloutStep], action_count: int) -> PolicyStep:
    """Return a policy that repeats the actions of `steps`, an earlier rollout."""

    def advance(previous: ObservationBatch | None, step_index: Any, current: ObservationBatch) -> tuple[int, Array]:
        step_index = 0 if previous is None else step_index + 1
        return step_index, 1.0 * (steps[step_index].observations.action == np.arange(action_count)[:, None])

    return advance


def build_next_observations(observations: ObservationBatch, state: Array, increment: float) -> ObservationBatch:
    """Return `observations` advanced by `increment` in time, with the new `state` and no action or history."""
    cleared_fields = dict.fromkeys(("history_values", "fold", "lead", "history_features"))
    return observations.replace_fields(
        state=state,
        action=np.full(len(observations), MISSING_CODE),
        time=observations.time + increment,
        step=None if observations.step is None else observations.step + 1,
        **cleared_fields,
    )


def collect_trajectories(steps: list[RolloutStep], include_final_state: bool) -> Trajectories:
    """Convert the rollout `steps` to trajectories. `include_final_state` adds a row after the last action."""
    batches = [step.observations for step in steps] + [steps[-1].next_observations] * include_final_state
    person_count = len(batches[0])
    rewards = [step.reward for step in steps] + [np.full(person_count, np.nan)] * include_final_state
    person_major_order = np.arange(person_count * len(batches)).reshape(-1, person_count).T.ravel()
    observations = ObservationBatch.concatenate(batches).take(person_major_order)
    is_terminal = np.zeros(len(person_major_order), dtype=bool)
    return Trajectories(
        observations,
        np.concatenate(rewards)[person_major_order],
        is_terminal,
        np.full(person_count, len(batches)),
        np.arange(person_count),
    )
