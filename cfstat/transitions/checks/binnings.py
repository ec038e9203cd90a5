"""Partitions of a response's rows into bins. Each is a description and the bin codes, of shape (rows,)."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from cfstat import tuning
from cfstat.data.trajectories import MISSING_CODE, Array
from cfstat.transitions.checks.standardised import ResponseResiduals
from cfstat.transitions.problems import list_input_columns

# cache keys that cannot collide with a column name
_TIME = "\0time"
_STEP = "\0step"
_FITTED = "\0fitted"

Binnings = Iterator[tuple[str, Array]]


def bin_by_group(residuals: ResponseResiduals) -> tuple[str, Array]:
    """Return a single bin, so that the test compares only the groups."""
    return "by group", np.zeros(len(residuals.scores), dtype=np.intp)


def _get_predictors(residuals: ResponseResiduals) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return columns by name: the previous states (none for an initial state), and the parents and covariates."""
    observations = residuals.problem.observations
    source = residuals.problem.source
    states = dict(zip(source.schema.state_names, observations.state.T)) if source.with_action else {}
    covariates = {
        variable.name: column for variable, column in zip(source.schema.covariates, observations.covariates.T)
    }
    return states, _get_parent_columns(residuals) | covariates


def _get_parent_columns(residuals: ResponseResiduals) -> dict[str, Array]:
    """Return the columns of the response's same-step parents, by their name in a formula."""
    problem = residuals.problem
    schema = residuals.problem.source.schema
    names = (schema.state_names[j] for j in schema.get_parent_indices(problem.name))
    labels = (f"lead({name})" if problem.source.with_action else name for name in names)
    return {name: list_input_columns(problem.observations)[j] for name, j in zip(labels, problem.parents)}


def bin_for_variance(residuals: ResponseResiduals) -> Binnings:
    """Yield the binnings in which the residual variance must be constant."""
    yield bin_by_group(residuals)
    for name, column in (_select_crossed_states(residuals) | _get_parent_columns(residuals)).items():
        yield f"against {name!r}", residuals.assign_bins(name, column, 4)


def _select_crossed_states(residuals: ResponseResiduals) -> dict[str, Array]:
    """Return all state columns if there are at most tuning.RESIDUAL_PAIRED_VARIABLES, else only the response's own."""
    states = _get_predictors(residuals)[0]
    return {
        name: column
        for name, column in states.items()
        if name == residuals.problem.name or len(states) <= tuning.RESIDUAL_PAIRED_VARIABLES
    }


def bin_for_group_variance(residuals: ResponseResiduals) -> Binnings:
    """Yield the binnings in which the variance must be equal between levels; a shared pattern causes little bias."""
    for name, column in _get_predictors(residuals)[1].items():
        yield f"against {name!r}", residuals.assign_bins(name, column, 4)
    if residuals.problem.source.with_action:
        yield "by action", residuals.problem.observations.action
        yield "over time", residuals.assign_bins(_TIME, residuals.problem.observations.time, 5)
        rows = residuals.problem.source.rows
        action = residuals.problem.observations.action
        previous_action = (
            np.where(
                rows.step[residuals.row_index] > 0, rows.observations.action[residuals.row_index - 1], MISSING_CODE
            )
            + 1
        )
        yield "by the last action", previous_action
        if len(residuals.problem.source.schema.actions) <= tuning.RESIDUAL_PAIRED_VARIABLES:
            yield "by the last two actions", previous_action * (action.max() + 1) + action
        for name, column in _select_crossed_states(residuals).items():
            yield f"against {name!r} and the action", action * 2 + residuals.assign_bins(name, column, 2)


def bin_by_inputs(residuals: ResponseResiduals) -> Binnings:
    """Yield the binnings in which the residual mean must be 0: by each predictor, and by pairs of predictors."""
    observations = residuals.problem.observations
    (states, covariates) = _get_predictors(residuals)
    yield bin_by_group(residuals)
    for name, column in (states | covariates).items():
        yield f"against {name!r}", residuals.assign_bins(name, column, tuning.RESIDUAL_BIN_COUNT)
    if not states:
        for first, second in combinations(list(_get_parent_columns(residuals))[: tuning.RESIDUAL_PAIRED_VARIABLES], 2):
            pair_bins = residuals.assign_bins(second, covariates[second], 3) * 3 + residuals.assign_bins(
                first, covariates[first], 3
            )
            yield f"against {first!r} and {second!r}", pair_bins
        yield "by time of entry", residuals.assign_bins(_TIME, observations.time, 3)
        return
    yield "against fitted values", residuals.assign_bins(_FITTED, residuals.fitted, tuning.RESIDUAL_BIN_COUNT)
    yield "by action", observations.action
    response_state = {name: column for name, column in states.items() if name == residuals.problem.name}
    crossed_columns = _select_crossed_states(residuals) | dict(
        list(covariates.items())[: tuning.RESIDUAL_PAIRED_VARIABLES]
    )
    for name, column in crossed_columns.items():
        yield f"against {name!r} and the action", observations.action * 4 + residuals.assign_bins(name, column, 4)
        for response_name in response_state.keys() - {name}:
            yield (
                f"against {name!r} and {response_name!r}",
                residuals.assign_bins(response_name, response_state[response_name], 4) * 4
                + residuals.assign_bins(name, column, 4),
            )
    for first, second in combinations(crossed_columns, 2):
        pair_bins = (
            observations.action * 2 + residuals.assign_bins(second, crossed_columns[second], 2)
        ) * 2 + residuals.assign_bins(first, crossed_columns[first], 2)
        yield f"against {first!r}, {second!r} and the action", pair_bins


def bin_by_time(residuals: ResponseResiduals) -> Binnings:
    """Yield binnings by time, and also by time since entry if entry times differ."""
    observations = residuals.problem.observations
    rows = residuals.problem.source.rows
    name = residuals.problem.name
    time_scales = [
        ("over time", _TIME, observations.time),
        ("over the time since entry", _STEP, rows.step[residuals.row_index]),
    ]
    for description, key, time in time_scales[: 1 + bool(np.ptp(rows.observations.time[rows.first_rows]))]:
        for bin_count in (5, 30):
            yield description, residuals.assign_bins(key, time, bin_count)
        yield f"{description} and by action", observations.action * 3 + residuals.assign_bins(key, time, 3)
        if (previous_values := _get_predictors(residuals)[0].get(name)) is not None:
            yield (
                f"{description} and against its last value",
                residuals.assign_bins(name, previous_values, 3) * 3 + residuals.assign_bins(key, time, 3),
            )
