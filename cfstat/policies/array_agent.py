"""PyCFRL's agent interface for a policy: arrays, one step per call."""

import threading
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from cfstat.core.errors import DataError, format_list
from cfstat.core.random import create_rng
from cfstat.data.array_encoding import LevelEncoder, build_observations, read_float_array, require_next_step
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.policies.padded_arrays import get_action_numbers
from cfstat.transitions.noise.categorical import draw_classes


class _Step(NamedTuple):
    step_index: int
    observations: ObservationBatch
    policy_state: Any


class _LastSteps(threading.local):
    """Each policy's last step in this thread, stored separately so that the policy is immutable and holds no data."""

    def __init__(self) -> None:
        self.by_policy: WeakKeyDictionary[Any, _Step] = WeakKeyDictionary()


_LAST_STEPS = _LastSteps()


def act(
    policy: Any, z: Any, xt: Any, xtm1: Any = None, atm1: Any = None, uat: Any = None, is_return_probs: bool = False
) -> Array:
    """Decide one step from arrays, as PyCFRL's evaluators require. In deployment use `step`, which tracks people by id.

    Parameters
    ----------
    z, xt : array
        The levels, of shape (N, z columns), and the states, of shape (N, states).
    xtm1, atm1 : array, optional
        The states of this thread's last call, and the actions then taken. Without them new trajectories start.
    uat : array of shape (N,), optional
        Uniform noise, by which a stochastic policy draws. By default it comes from the policy's seed.
    is_return_probs : bool
        Whether to return each action's probability, of shape (N, actions).

    Returns
    -------
    ndarray
        The actions: their labels if these are integers, and otherwise their indices.
    """
    schema = policy.schema
    if unsupported_columns := [
        *(covariate.name for covariate in schema.covariates),
        *(name for _, name in schema.availability),
    ]:
        raise DataError(
            f"This policy reads {format_list(unsupported_columns)}, for which act() has no argument. Use step()."
        )
    level = _encode_levels(z, schema)
    current = build_observations(read_float_array("xt", xt, (len(level), len(schema.states))), level)
    step_index = 0
    previous = None
    policy_state = None
    if xtm1 is not None or atm1 is not None:
        last_step = _LAST_STEPS.by_policy.get(policy)
        require_next_step(None if last_step is None else last_step.observations, current, xtm1, atm1)
        assert last_step is not None
        step_index = last_step.step_index + 1
        policy_state = last_step.policy_state
        previous = last_step.observations.replace_fields(action=_encode_actions(atm1, len(current), schema))
        current.time[:] = step_index * schema.time_index.increment
    policy_state, probabilities = policy.advance(previous, policy_state, current)
    result = (
        probabilities.T
        if is_return_probs
        else get_action_numbers(schema)[_sample_actions(probabilities, uat, policy.seed, step_index)]
    )
    _LAST_STEPS.by_policy[policy] = _Step(step_index, current, policy_state)
    return np.asarray(result)


def _encode_levels(z: Any, schema: Schema) -> Array:
    codes = dict(schema.merged_levels) | {level: code for code, level in enumerate(schema.levels)}
    return np.array(list(codes.values()))[LevelEncoder("the policy's z", list(codes)).encode_levels("z", z)]


def _encode_actions(atm1: Any, person_count: int, schema: Schema) -> Array:
    action_numbers = get_action_numbers(schema)
    matches = read_float_array("atm1", atm1, (person_count,))[:, None] == action_numbers
    if not matches.any(axis=1).all():
        raise DataError(f"atm1 must hold only the actions {format_list(action_numbers.tolist(), 10)}.")
    return np.asarray(matches.argmax(axis=1))


def _sample_actions(probabilities: Array, uat: Any, seed: int, step: int) -> Array:
    """Return the action codes: the argmax if `probabilities` are one-hot, else sampled with `uat` or `seed`."""
    person_count = probabilities.shape[1]
    if (probabilities.max(axis=0) == 1).all():
        return np.asarray(probabilities.argmax(axis=0))
    uniform: Any = (
        create_rng(seed, "act", step).random(person_count)
        if uat is None
        else read_float_array("uat", uat, (person_count,))
    )
    if not ((uniform >= 0) & (uniform < 1)).all():
        raise DataError(
            f"This policy is stochastic, so uat must hold numbers in [0, 1); got {uniform.min():g} to "
            f"{uniform.max():g}."
        )
    return draw_classes(probabilities, uniform)
