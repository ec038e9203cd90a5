"""Inference of the study design from the logged actions: fixed arms, or a separate action set for each stage."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np
lazy from scipy.special import gammaln

from cfstat import tuning
from cfstat.core.errors import format_list
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, ObservationBatch, Trajectories


def infer_design(rows: Trajectories, schema: Schema) -> Schema:
    """Return `schema` with the design that the logged actions of `rows` show beyond chance, if any."""
    if schema.is_single_decision or len(schema.actions) < 2 or not rows.has_action.any():
        return schema
    if _has_fixed_arms(rows, schema):
        return replace(schema, has_fixed_arms=True)
    entry_times = rows.observations.time[rows.first_rows]
    origin = float(entry_times.min())
    by_time, time_exclusions = _infer_stages(rows, replace(schema, stage_origin=origin))
    if 0 <= origin <= schema.time_index.increment and np.mean(entry_times == origin) > 0.5:
        return by_time  # Most people enter at time 0 or 1, so the time counts from entry.
    by_step, step_exclusions = _infer_stages(rows, replace(schema, stage_origin=None))
    # An action that is introduced on a date is available to people who enter later.
    is_introduction = bool(by_time.stage_actions) and len(by_time.stage_actions[-1]) == len(schema.actions)
    return by_time if is_introduction and time_exclusions >= step_exclusions else by_step


def verify_design(rows: Trajectories, schema: Schema) -> Schema:
    """Return the fitted `schema` for the table `rows`, without its design if the logged actions depart from it."""
    if schema.stage_actions:
        logged = rows.observations.replace_fields(step=rows.step).take(np.flatnonzero(rows.has_action))
        if not compute_stage_mask(schema, logged)[logged.action, np.arange(len(logged))].all():
            return replace(schema, stage_actions=(), stage_origin=None)
    return replace(schema, has_fixed_arms=False) if schema.has_fixed_arms and has_action_change(rows) else schema


def has_action_change(rows: Trajectories) -> bool:
    """Return True if any person has two different logged actions."""
    action = rows.observations.action[rows.has_action]
    return bool(((np.diff(action) != 0) & (np.diff(rows.person[rows.has_action]) == 0)).any())


def compute_stage_mask(schema: Schema, observations: ObservationBatch) -> Array:
    """Return whether each action belongs to each row's stage, of shape (actions, rows)."""
    by_stage = np.array([[code in codes for codes in schema.stage_actions] for code in range(len(schema.actions))])
    return by_stage.take(_compute_stages(schema, observations), axis=1, mode="clip")


def _compute_stages(schema: Schema, observations: ObservationBatch) -> Array:
    """Return each row's 0-based stage. A batch without `step` comes from a simulator, whose time starts at 0."""
    if observations.step is not None and schema.stage_origin is None:
        return observations.step
    origin = 0.0 if observations.step is None else schema.stage_origin
    return np.asarray(np.rint((observations.time - origin) / schema.time_index.increment).clip(0), dtype=np.intp)


def describe_design(schema: Schema) -> Iterator[str]:
    """Yield a note on the design of `schema`, if it has one."""
    if schema.has_fixed_arms:
        yield (
            f"Nobody's {schema.action!r} ever changes, so it is treated as one decision at entry. Policies decide "
            "from the first row and keep that arm, and overlap and fairness are assessed there."
        )
    if schema.stage_actions:
        first_stages = [next(run)[0] for _, run in groupby(enumerate(schema.stage_actions), lambda item: item[1])]
        action_sets = "; ".join(
            f"from stage {stage}, {format_list((schema.actions[code] for code in schema.stage_actions[stage]), 10)}"
            for stage in first_stages
        )
        yield f"Each stage has its own actions, and policies are restricted to them: {action_sets}."


def _has_fixed_arms(rows: Trajectories, schema: Schema) -> bool:
    """Return True if nobody changes action, although enough people in each of two arms had the opportunity."""
    if has_action_change(rows) or _has_time_varying_restriction(rows, schema):
        return False
    person = rows.person[rows.has_action]
    arm = np.zeros(rows.people, dtype=np.intp)
    arm[person] = rows.observations.action[rows.has_action]
    repeat_counts = np.bincount(person, minlength=rows.people) - 1
    is_repeated = repeat_counts > 0
    arm_sizes = np.bincount(arm[is_repeated], minlength=2)
    if np.sort(arm_sizes)[-2] < tuning.MIN_CELL_SIZE or arm_sizes.sum() < tuning.MIN_FIXED_ARM_PEOPLE:
        return False
    # The probability of no change if every action were drawn independently.
    log_probability = repeat_counts[is_repeated] @ np.log(arm_sizes[arm[is_repeated]] / arm_sizes.sum())
    return bool(log_probability < np.log(tuning.DESIGN_FALSE_ALARM_RATE))


def _has_time_varying_restriction(rows: Trajectories, schema: Schema) -> bool:
    """Return True if `allowed=` can withdraw an action after entry, so that a policy could not keep its arm."""
    available = rows.observations.available
    names = "|".join(map(re.escape, (schema.t, *schema.state_names, *schema.context)))
    return bool((available != available[rows.first_rows[rows.person]])[rows.has_action].any()) or any(
        re.search(rf"(?<!\w)({names})(?!\w)", text) for _, text in schema.rules
    )


def _infer_stages(rows: Trajectories, schema: Schema) -> tuple[Schema, int]:
    """Return `schema` with the stages that count from its `stage_origin`, and the number of exclusions in `rows`."""
    observations = rows.observations.replace_fields(step=rows.step)
    stage_actions = _infer_stage_actions(rows, _compute_stages(schema, observations), len(schema.actions))
    if not stage_actions:
        return replace(schema, stage_actions=(), stage_origin=None), 0
    schema = replace(schema, stage_actions=stage_actions)
    return schema, int((~compute_stage_mask(schema, observations)[:, rows.has_action]).sum())


def _infer_stage_actions(rows: Trajectories, stage: Array, action_count: int) -> tuple[tuple[int, ...], ...]:
    """Return the action codes of each stage up to the last change, or () if no action is absent beyond chance.

    An action is excluded from a run of stages in which it never occurs if Fisher's exact test, on people or clusters,
    distinguishes the run's largest stage from each adjacent stage. An action that fades out is therefore not excluded.
    """
    index = np.flatnonzero(rows.has_action)
    stages, position = np.unique(stage[index], return_inverse=True)
    cell = position * action_count + rows.observations.action[index]
    is_allowed = np.bincount(cell, minlength=len(stages) * action_count).reshape(-1, action_count) > 0
    if is_allowed.all():
        return ()
    unit = rows.sampling_design.unit_index[rows.person[index]].astype(np.int64)
    sizes, counts = (
        np.bincount(np.unique(unit * size + codes) % size, minlength=size)
        for codes, size in ((position, len(stages)), (cell, is_allowed.size))
    )
    log_threshold = np.log(tuning.DESIGN_FALSE_ALARM_RATE / is_allowed.size)
    for code, action_counts in enumerate(counts.reshape(-1, action_count).T):
        boundaries = np.flatnonzero(np.diff(np.r_[0, action_counts == 0, 0])).reshape(-1, 2)
        for start, stop in boundaries:
            adjacent = [each for each in (start - 1, stop) if 0 <= each < len(stages)]
            size, count = sizes[adjacent], action_counts[adjacent]
            total = size + sizes[start:stop].max()
            log_p = gammaln(size + 1) - gammaln(size - count + 1) - gammaln(total + 1) + gammaln(total - count + 1)
            is_allowed[start:stop, code] = not adjacent or log_p.max() > log_threshold
    if is_allowed.all():
        return ()
    last_change = np.flatnonzero(np.r_[True, np.diff(is_allowed, axis=0).any(axis=1)])[-1]
    # A stage without decisions takes the actions of the previous one.
    positions = np.maximum(np.searchsorted(stages, np.arange(stages[last_change] + 1), side="right") - 1, 0)
    return tuple(tuple(np.flatnonzero(mask).tolist()) for mask in is_allowed[positions])
