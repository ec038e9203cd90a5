"""Policies' action probabilities in every world, for a batch of replicates, in one pass through time.

Each person's noise is recovered along their logged history, and replayed in two sets of worlds:

    logged       every level's world shares the logged actions, as in the published metric;
    cumulative   every level's world follows the actions that the policy takes in that world.

A stochastic policy draws its action in all cumulative worlds from one uniform number for each person and step.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cfstat.data.schema import Schema
from cfstat.data.trajectories import MISSING_CODE, Array, ObservationBatch, Trajectories
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.fairness.world_tables import compute_world_probabilities, concatenate_trajectories
from cfstat.limits import BLOCK_ROWS
from cfstat.policies import Policy
from cfstat.policies.adapters import Actor
from cfstat.transitions import recursion
from cfstat.transitions.model import MixedWorld, StructuralModel
from cfstat.transitions.noise.categorical import draw_classes
from cfstat.transitions.replicates import batch_models
from cfstat.transitions.worlds import impute_missing_states

# None of these constants changes a result.
MAX_BATCH_ENTRIES = 4_000_000  # array entries of states and probabilities in one batch
_COPIES_PER_STATE = 8  # at the peak: the observed, imputed and rebuilt values, and a policy's inputs and history
_MAX_PADDING = 1.3  # ratio of simulated to real rows among people who are stepped together


class Replicate(NamedTuple):
    """One refit of the evaluation model, and the people on whom it is evaluated."""

    model: StructuralModel
    rows: Trajectories
    bootstrap_weights: Array | None  # one weight for each person of the table, used to refit the logged behaviour
    rng: np.random.Generator


class WorldProbabilities(NamedTuple):
    """One policy's action probabilities, each of shape (levels, actions, rows)."""

    logged: Array
    cumulative: Array


def get_batch_size(rows: Trajectories, schema: Schema, max_rows: float, policy_count: int) -> int:
    """Return how many replicates of at most `max_rows` rows fill one batch."""
    share = min(max_rows / len(rows), 1.0)
    level_count = len(schema.levels)
    entries = (
        share
        * len(rows)
        * level_count
        * (_COPIES_PER_STATE * len(schema.states) + 2 * policy_count * len(schema.actions))
    )
    rows_per_step = share * rows.people * level_count * (1 + policy_count)
    return max(int(min(MAX_BATCH_ENTRIES / entries, BLOCK_ROWS / rows_per_step)), 1)


def stack_replicates(replicates: Sequence[Replicate]) -> tuple[StructuralModel, Trajectories, ObservationBatch]:
    """Return `replicates` as one model and one table, and that table's observations with missing values imputed."""
    row_counts = [len(replicate.rows) for replicate in replicates]
    indices = np.arange(len(replicates), dtype=np.int16).repeat(row_counts)
    observed = concatenate_trajectories([replicate.rows for replicate in replicates])
    observed = observed.with_observations(observed.observations.replace_fields(fold=None, replicate=indices))
    imputed = ObservationBatch.concatenate(
        [impute_missing_states(model, rows, rng).observations for model, rows, _, rng in replicates]
    )
    imputed = imputed.replace_fields(action=np.maximum(imputed.action, 0), replicate=indices)
    model = batch_models([replicate.model for replicate in replicates], [replicate.rng for replicate in replicates])
    return model, observed, imputed


def simulate_decisions(
    replicates: Sequence[Replicate], policies: Sequence[AuditedPolicy], with_cumulative: bool = True
) -> list[WorldProbabilities]:
    """Return each policy's probabilities at the rows of all `replicates`, one replicate after another.

    With one decision a person, or if `with_cumulative` is False, both fields hold those along the logged actions.
    """
    model, observed, imputed = stack_replicates(replicates)
    uniform = np.concatenate([replicate.rng.random(len(replicate.rows)) for replicate in replicates])
    actors = [policy.refit_actor([replicate.bootstrap_weights for replicate in replicates]) for policy in policies]

    is_sequential = with_cumulative and len(observed) > observed.people
    stepped_actors = actors if is_sequential else []
    states, cumulative = _simulate_worlds(model, observed, imputed, uniform, stepped_actors, replicates[0].rng)
    batches = (
        observed.observations.replace_fields(state=state, z=np.full(len(observed), level))
        for level, state in enumerate(states)
    )
    tables = [observed.with_observations(observations) for observations in batches]
    logged = [compute_world_probabilities(actor, tables) for actor in actors]
    return list(map(WorldProbabilities, logged, cumulative if is_sequential else logged))


def _simulate_worlds(
    model: StructuralModel,
    observed: Trajectories,
    imputed: ObservationBatch,
    uniform: Array,
    actors: Sequence[Actor],
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """Return the logged worlds' states and the cumulative worlds' probabilities.

    Their shapes are (levels, rows, states) and (actors, levels, actions, rows). `imputed` is `observed` with missing
    values imputed. Passing `rng` makes the step sample unidentified noise, which `model` draws from its own streams.
    """
    level_count, action_count = model.action_shares.shape
    cumulative_worlds = tuple(MixedWorld(level, -1, level) for level in range(level_count))
    model = replace(model, mixed_worlds=cumulative_worlds * len(actors))
    states = np.empty((level_count, *observed.observations.state.shape))
    probabilities = np.empty((len(actors), level_count, action_count, len(observed)))
    is_missing = None if observed.is_complete.all() else np.isnan(observed.observations.state)
    for people in group_by_length(observed.lengths):
        first_rows = observed.first_rows[people]
        lengths = observed.lengths[people]
        steppers = [_PolicyStepper(actor, level_count) for actor in actors]
        previous = carried = actions = None
        for step in range(int(lengths.max())):
            # An actor must see the same people at every step, so trajectories that have ended repeat their last row.
            index = first_rows + np.minimum(step, lengths - 1)
            active = slice(None) if step < lengths.min() else np.flatnonzero(step < lengths)
            current = imputed.take(index)
            carried, step_states = recursion.step_worlds([model], previous, carried, current, rng, actions)
            step_states = model.state.clip_to_support(step_states)
            if is_missing is not None:
                step_states = np.where(is_missing[index], np.nan, step_states)
            step_states = step_states.reshape(1 + len(actors), level_count, *step_states.shape[1:])
            states[:, index[active]] = step_states[0][:, active]
            world_actions = [np.tile(current.action, (level_count, 1))]
            for stepper, state, output in zip(steppers, step_states[1:], probabilities):
                step_probabilities, action = stepper.advance(observed.observations.take(index), state, uniform[index])
                output[:, :, index[active]] = step_probabilities[:, :, active]
                world_actions.append(action)
            previous = current
            actions = np.concatenate(world_actions)
    return states, probabilities


class _PolicyStepper:
    """Runs one actor forward in every level's world, and keeps its history between steps."""

    def __init__(self, actor: Actor, level_count: int) -> None:
        self._actor = actor
        # An external policy gets one world at a time, so that it draws the same random numbers in each.
        is_stacked = isinstance(actor, Policy)
        self._calls = np.arange(level_count).reshape(1 if is_stacked else level_count, -1)
        self._history: list[tuple[ObservationBatch | None, Any]] = [(None, None)] * len(self._calls)

    def advance(self, observations: ObservationBatch, states: Array, uniform: Array) -> tuple[Array, Array]:
        """Decide in `states`, of shape (levels, people, states), with the other columns from `observations`.

        Returns the probabilities, of shape (levels, actions, people), and the actions, of shape (levels, people).
        """
        probabilities = []
        actions = []
        for call, levels in enumerate(self._calls):
            state = states[levels].reshape(-1, states.shape[2])
            current = observations.tile_rows(
                len(levels), state=state, z=levels.repeat(len(observations)), action=np.full(len(state), MISSING_CODE)
            )
            history, values = self._actor.advance(*self._history[call], current)
            action = draw_classes(values, np.tile(uniform, len(levels)))
            self._history[call] = current.replace_fields(action=action), history
            probabilities.append(values.reshape(-1, len(levels), len(observations)).swapaxes(0, 1))
            actions.append(action.reshape(len(levels), -1))
        return np.concatenate(probabilities), np.concatenate(actions)


def group_by_length(lengths: Array) -> Iterator[Array]:
    """Yield the indices of people with similar row counts, longest first, so that little padding is simulated."""
    unique_lengths, counts = np.unique(lengths, return_counts=True)
    while len(unique_lengths):
        padded_counts = unique_lengths[-1] * np.cumsum(counts[::-1])
        row_counts = np.cumsum((unique_lengths * counts)[::-1])
        shortest_index = len(unique_lengths) - int(np.count_nonzero(padded_counts <= _MAX_PADDING * row_counts))
        yield np.flatnonzero((lengths >= unique_lengths[shortest_index]) & (lengths <= unique_lengths[-1]))
        unique_lengths = unique_lengths[:shortest_index]
        counts = counts[:shortest_index]
