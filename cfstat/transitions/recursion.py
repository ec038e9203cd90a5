"""The counterfactual step, and its recursive application to whole tables.

A person of level z has states x and takes actions a. With the structural equation x' = f(x, past, a, z, noise):

    recover   the noise under which f gives the observed x', in the person's own world;
    replay    x'(k) = f(x(k), past(k), a, k, that noise), in the world of every level k.

`past(k)` summarises world k's own earlier states. With additive noise this is the recursion of Wang et al. (2025),
x'(k) = x' - mean(x, a, z) + mean(x(k), a, k). Several models (the folds of a cross-fit) are averaged at each step.

Where a state reads others of its own step, they are rebuilt first, and it reads each world's own. A resolving state
keeps its observed value in every world, so only z's effects that bypass it remain (Plecko and Meinshausen 2020).
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cfstat.data.trajectories import MISSING_CODE, Array, ObservationBatch, Trajectories
from cfstat.limits import BLOCK_ROWS
from cfstat.transitions.model import EquationSystem, StructuralModel


class WorldValues(NamedTuple):
    """Values in every level's world, of shape (levels, rows, responses).

    For a discrete response `propagated` is the expected value and `reported` the median; otherwise they are equal. In
    the result of `step_worlds`, `propagated` has each world's history features as additional columns.
    """

    propagated: Array
    reported: Array

    @property
    def is_shared(self) -> bool:
        return self.propagated is self.reported

    def map_arrays(self, function: Callable[[Array], Array]) -> WorldValues:
        carried = function(self.propagated)
        return WorldValues(carried, carried if self.is_shared else function(self.reported))


WorldStep = Callable[[ObservationBatch | None, Array | None, ObservationBatch], WorldValues]


def step_worlds(
    models: Sequence[StructuralModel],
    previous: ObservationBatch | None,
    carried: Array | None,
    current: ObservationBatch,
    rng: np.random.Generator | None = None,
    actions: Array | None = None,
) -> WorldValues:
    """Return the states of `current` in every world, given the `carried` states of the `previous` rows, if any.

    `actions`, of shape (worlds, rows), gives each world its own previous action. The worlds of the levels must keep
    the logged one, since the noise is recovered there. By default all worlds share the logged action.
    """
    stages = [model.initial if previous is None else model.state for model in models]
    source = current if previous is None else previous
    rebuilt = _rebuild_states(stages, models[0], source, carried, current.state, current.covariates, rng, actions)
    return _append_history(models[0], rebuilt, previous, carried, current, actions)


def compute_counterfactual_rewards(
    models: Sequence[StructuralModel],
    observations: ObservationBatch,
    carried: Array,
    reward: Array,
    rng: np.random.Generator | None = None,
) -> WorldValues:
    """Return the rewards of `observations` in every world, shape (levels, rows). NaN is NaN in all worlds."""
    outputs = np.full((2, *carried.shape[:2]), np.nan)
    observed_rows = np.flatnonzero(~np.isnan(reward))
    if len(observed_rows):
        stages = [model.reward for model in models]
        rebuilt = _rebuild_states(
            stages,
            models[0],
            observations.take(observed_rows),
            carried.take(observed_rows, axis=1),
            reward[observed_rows, None],
            observations.covariates[observed_rows],
            rng,
        )
        outputs[0][:, observed_rows] = rebuilt.propagated[:, :, 0]
        outputs[1][:, observed_rows] = rebuilt.reported[:, :, 0]
    return WorldValues(*outputs)


def compute_counterfactual_states(
    models: Sequence[StructuralModel], rows: Trajectories, rng: np.random.Generator | None = None
) -> Array:
    """Return the states of `rows` in every world, shape (levels, rows, states)."""
    return collect_reported_states(partial(step_worlds, models, rng=rng), rows)


def compute_states_and_rewards(
    models: Sequence[StructuralModel], rows: Trajectories, rng: np.random.Generator | None = None
) -> tuple[Array, WorldValues]:
    """Return the results of `compute_counterfactual_states` and `compute_counterfactual_rewards`.

    It takes one pass, in which each reward is rebuilt together with the next state.
    """
    stages = [model.joint for model in models]
    steps = rows.iterate_steps()
    reward_buffer = _WorldsBuffer(len(rows))

    def advance(previous: ObservationBatch | None, carried: Array | None, current: ObservationBatch) -> WorldValues:
        index = next(steps)[1]
        if previous is None:
            result = step_worlds(models, None, None, current, rng)
        else:
            observed = np.column_stack([current.state, rows.recorded_reward[index - 1]])
            result = _rebuild_states(stages, models[0], previous, carried, observed, current.covariates, rng)
            reward_buffer.write(
                index - 1,
                result.map_arrays(lambda values: np.where(np.isnan(observed[:, -1]), np.nan, values[..., -1])),
            )
            result = _append_history(
                models[0], result.map_arrays(lambda values: values[..., :-1]), previous, carried, current
            )
        terminal = np.flatnonzero(~rows.has_next_row[index])
        terminal_reward = rows.recorded_reward[index[terminal]]
        reward_buffer.write(
            index[terminal],
            compute_counterfactual_rewards(
                models, current.take(terminal), result.propagated[:, terminal], terminal_reward, rng
            ),
        )
        return result

    return collect_reported_states(advance, rows), reward_buffer.worlds


def collect_reported_states(advance: WorldStep, rows: Trajectories) -> Array:
    """Apply `advance` to all `rows` and return its `reported` values, of shape (worlds, rows, states)."""
    buffer = _WorldsBuffer(len(rows))
    for index, result in _iterate_steps(advance, rows):
        buffer.write(index, WorldValues(result.reported, result.reported))
    return buffer.worlds.reported


def _iterate_steps(advance: WorldStep, rows: Trajectories) -> Iterator[tuple[Array, WorldValues]]:
    """Apply `advance` to all people at each time step in turn; yield the row indices and the result."""
    previous = None
    carried = None
    previous_people = np.empty(0, dtype=np.intp)
    for people, index in rows.iterate_steps():
        if previous is not None and carried is not None and len(people) < len(previous_people):
            remaining = np.searchsorted(previous_people, people)
            previous = previous.take(remaining)
            carried = carried.take(remaining, axis=1)
        current = rows.observations.take(index)
        result = advance(previous, carried, current)
        yield index, result
        previous = current
        carried = result.propagated
        previous_people = people


def _append_history(
    model: StructuralModel,
    result: WorldValues,
    previous: ObservationBatch | None,
    carried: Array | None,
    current: ObservationBatch,
    actions: Array | None = None,
) -> WorldValues:
    """Return `result` with each world's history features appended; all share the observed missingness pattern."""
    world_count, row_count, state_count = result.reported.shape
    state = result.propagated
    if model.exact_states and not result.is_shared:
        state = np.where(np.isin(np.arange(state_count), model.exact_states), result.reported, state)
    if model.history_features:
        history_values = None if carried is None else carried[..., state_count:].reshape(world_count * row_count, -1)
        action = (
            None if previous is None else np.tile(previous.action, world_count) if actions is None else actions.ravel()
        )
        history_values = model.history_features.update_values(
            history_values, action, state.reshape(-1, state_count), np.tile(~np.isnan(current.state), (world_count, 1))
        )
        state = np.concatenate([state, history_values.reshape(world_count, row_count, -1)], axis=2)
    return WorldValues(state, result.reported)


class _WorldsBuffer:
    """A `WorldValues` that is written in blocks of rows. `carried` and `collect_reported_states` share one
    array until they differ.
    """

    worlds: WorldValues

    def __init__(self, row_count: int) -> None:
        self._row_count = row_count

    def write(self, index: Array | slice, part: WorldValues) -> None:
        if not hasattr(self, "worlds"):
            self.worlds = WorldValues(
                *[np.empty((len(part.propagated), self._row_count, *part.propagated.shape[2:]))] * 2
            )
        if self.worlds.is_shared and not (part.is_shared or np.array_equal(*part, equal_nan=True)):
            self.worlds = WorldValues(self.worlds.propagated, self.worlds.propagated.copy())
        for destination, values in zip(self.worlds[: 1 if self.worlds.is_shared else 2], part):
            for world, rows in zip(destination, values):
                world[index] = rows


def _rebuild_states(
    stages: list[EquationSystem],
    model: StructuralModel,
    source: ObservationBatch,
    carried: Array | None,
    observed: Array,
    covariates: Array,
    rng: np.random.Generator | None,
    actions: Array | None = None,
) -> WorldValues:
    """Recover the noise in each person's factual world, and apply it in every world.

    `source` holds the predictor rows; `observed` and `covariates` hold the values of the next step. The rows are
    stacked by world, each with that world's level and carried states, so one evaluation gives all parameters.
    """
    world_levels = model.world_levels
    world_count = len(world_levels)
    row_count = len(source)
    if world_count * row_count > BLOCK_ROWS and row_count > 1:
        buffer = _WorldsBuffer(row_count)
        block_size = max(1, BLOCK_ROWS // (2 * world_count))
        for block in (slice(start, start + block_size) for start in range(0, row_count, block_size)):
            block_source = source.take(np.arange(*block.indices(row_count)))
            block_carried = None if carried is None else carried[:, block]
            block_actions = None if actions is None else actions[:, block]
            buffer.write(
                block,
                _rebuild_states(
                    stages, model, block_source, block_carried, observed[block], covariates[block], rng, block_actions
                ),
            )
        return buffer.worlds
    overrides: dict[str, Any] = {"z": world_levels.repeat(row_count)}
    if actions is not None:
        overrides["action"] = actions.ravel()
    if carried is not None:
        columns = carried.reshape(world_count * row_count, -1)
        state_count = source.state.shape[1]
        overrides |= {
            "state": columns[:, :state_count],
            "history_values": columns[:, state_count:] if model.history_features else None,
            "history_features": model.history_features,
        }
    stacked = source.tile_rows(world_count, **overrides)
    factual_index = source.z * row_count + np.arange(row_count)
    # The axes are: propagated or reported, fold, world, row and response. Each response is contiguous in memory.
    outputs = np.empty((2, len(stages), observed.shape[1], world_count, row_count)).transpose(0, 1, 3, 4, 2)
    is_single = True  # True while the carried and shown values are identical
    mixed_states = {mixed.state for mixed in model.mixed_worlds}
    for fold, stage in enumerate(stages):
        next_covariates = None if carried is None or not stage.tiers else np.tile(covariates, (world_count, 1))
        compute_parameters = None if carried is None else partial(_compute_parameters, stage, model, source)
        for j, parameters, column in stage.iterate_causal_order(stacked, next_covariates, compute_parameters):
            equation = stage.equations[j]
            noise = equation.recover_noise(observed[:, j], parameters.take(factual_index, axis=1), source.z, rng)
            replayed = equation.replay_noise(
                noise, parameters.reshape(-1, world_count, row_count), world_levels[:, None]
            )
            outputs[0, fold, :, :, j], outputs[1, fold, :, :, j] = replayed
            is_single &= replayed[0] is replayed[1] and stage.response_types[j].family == "continuous"
            if j in stage.resolving:
                # A random draw represents the true value, so it uses the factual world. A prediction must not reveal z,
                # so it uses the first level's world.
                filled = outputs[:, fold, 0 if rng is None else source.z, np.arange(row_count), j]
                outputs[:, fold, :, :, j] = np.where(np.isnan(observed[:, j]), filled, observed[:, j])[:, None]
            if column is not None or j in mixed_states:
                _propagate_state(outputs[:, fold, :, :, j], observed[:, j], source.z, j, model)
            if column is not None:
                column[:] = outputs[int(j in model.exact_states), fold, :, :, j].ravel()
    combined = outputs[:, 0] if len(stages) == 1 else _combine_folds(outputs, stages[0])
    flat = combined.reshape(2, world_count * row_count, observed.shape[1])
    for values in flat[: 1 if is_single else 2]:  # restore the observed values exactly in the factual world
        is_missing = np.isnan(observed)
        values[factual_index] = np.where(is_missing, values[factual_index], observed) if is_missing.any() else observed
    reported_values = flat[0 if is_single else 1].reshape(world_count, row_count, observed.shape[1])
    return WorldValues(reported_values if is_single else flat[0].reshape(reported_values.shape), reported_values)


def _propagate_state(values: Array, observed: Array, z: Array, state: int, model: StructuralModel) -> None:
    """Set the factual and mixed-world `values` of `state`, shape (2, worlds, rows), before later states read them."""
    rows = np.arange(len(z))
    values[:, z, rows] = np.where(np.isnan(observed), values[:, z, rows], observed)
    for world_index, mixed in enumerate(model.mixed_worlds, len(model.action_shares)):
        if mixed.state == state:
            values[:, world_index] = values[:, mixed.source]


def _compute_parameters(
    stage: EquationSystem,
    model: StructuralModel,
    source: ObservationBatch,
    stacked: ObservationBatch,
    responses: Sequence[int],
) -> list[Array]:
    """Return the stage's parameters; for a missing action, average over the action shares of the factual level."""
    if source.action.min(initial=0) != MISSING_CODE:
        return stage.predict_parameters(stacked, responses)
    result = stage.predict_parameters(stacked.replace_fields(action=np.maximum(stacked.action, 0)), responses)
    missing_rows = np.flatnonzero(stacked.action == MISSING_CODE)
    shares = model.action_shares[source.z[missing_rows % len(source)]].T
    actions = np.arange(len(shares)).repeat(len(missing_rows))
    action_parameters = stage.predict_parameters(
        stacked.take(np.tile(missing_rows, len(shares))).replace_fields(action=actions), responses
    )
    for parameters, by_action in zip(result, action_parameters):
        parameters[:, missing_rows] = (by_action.reshape(-1, *shares.shape) * shares).sum(axis=1)
    return result


def _combine_folds(outputs: Array, stage: EquationSystem) -> Array:
    """Average `outputs` over folds; a discrete response takes the fold value nearest the mean, or the modal label."""
    combined = outputs.mean(axis=1)
    for j, response_type in enumerate(stage.response_types):
        if response_type.family != "continuous":
            reported_values = outputs[1, ..., j]
            is_label = response_type.family == "categorical"
            distance = (
                (reported_values[:, None] != reported_values).sum(axis=1)
                if is_label
                else np.abs(reported_values - combined[0, ..., j])
            )
            chosen = np.take_along_axis(reported_values, distance.argmin(axis=0)[None], axis=0)[0]
            combined[0 if is_label else 1 :, :, :, j] = chosen
    return combined
