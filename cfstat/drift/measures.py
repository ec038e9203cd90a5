"""The measures of a table, computed identically at training and after deployment."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from cfstat import tuning
from cfstat.core.random import create_rng
from cfstat.data import Panel
from cfstat.data.disclosure import pool_small_cells
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.drift.adjustment import expand_indicators
from cfstat.transitions import TransitionFit
from cfstat.transitions.checks.standardised import ModelResiduals, ResponseResiduals
from cfstat.transitions.problems import RegressionProblem, RegressionProblems

# These kinds precede every decision, so they are compared without adjustment.
ENTRY_KINDS = ("group", "covariate", "first", "first spread")


class Measure(NamedTuple):
    """One monitored quantity, with a value for each of some rows."""

    kind: str  # one of ENTRY_KINDS, or "blank", "residual", "spread", "next" or "reward"
    name: str  # the column's name
    label: str  # the label, if the values are its indicators
    row_index: Array  # the index of each value's row; for a next state, that of the row before it
    values: Array


def compute_measures(panel: Panel, fit: TransitionFit | None, seed: int) -> tuple[Trajectories, list[Measure]]:
    """Return the rows of `panel`, subsampled if it is large, and their measures.

    States enter as residuals under `fit`, or as raw values if `fit` is None. Small cells are pooled.
    """
    schema = panel.schema
    scores = None if fit is None else fit.compute_residuals(panel, seed)
    rows = panel.rows.sample_people(tuning.SAMPLE_ROWS, create_rng(seed, "drift")) if scores is None else scores.rows
    problems = RegressionProblems(rows, schema)
    rows = _pool_rare_values(rows, schema)
    next_states = (_measure_next_state(problem, rows) for problem in problems.state)
    state_measures = chain.from_iterable(next_states) if scores is None else _measure_residuals(scores, rows)
    reward = Measure("reward", schema.reward, "", _get_row_index(problems.reward), problems.reward.response.values)
    followed_index = np.flatnonzero(rows.is_complete & rows.has_action & rows.has_next_row)
    missingness = Measure("blank", "", "", followed_index, 1.0 * ~rows.is_complete[followed_index + 1])
    return rows, [
        measure
        for measure in (*_measure_first_rows(rows, schema), missingness, *state_measures, reward)
        if len(measure.row_index)
    ]


def _pool_rare_values(rows: Trajectories, schema: Schema) -> Trajectories:
    """Return `rows` with no small cell in any state or covariate, among a group's first rows or its later rows."""
    stratum = 2 * rows.observations.z + (rows.step > 0)
    values = np.hstack([rows.observations.state, rows.observations.covariates])
    for index, variable in enumerate((*schema.states, *schema.covariates)):
        values[:, index] = pool_small_cells(values[:, index], variable, stratum, rows.person)
    state, covariates = np.hsplit(values, [len(schema.states)])
    return rows.with_observations(rows.observations.replace_fields(state=state, covariates=covariates))


def _measure_first_rows(rows: Trajectories, schema: Schema) -> Iterator[Measure]:
    """Yield the measures of first rows: group shares, states and covariates."""
    first_rows = rows.observations.take(rows.first_rows)
    for code, world in enumerate(schema.world_labels):
        yield Measure("group", "", str(world), rows.first_rows, 1.0 * (first_rows.z == code))
    roles = ("first", schema.states, first_rows.state), ("covariate", schema.covariates, first_rows.covariates)
    for kind, variables, columns in roles:
        for variable, column in zip(variables, columns.T):
            is_known = ~np.isnan(column)
            for label, values in expand_indicators(variable, column[is_known]):
                yield Measure(kind, variable.name, label, rows.first_rows[is_known], values)


def _measure_residuals(scores: ModelResiduals, rows: Trajectories) -> Iterator[Measure]:
    """Yield the residual and spread measures of each state in `scores`, or its next value if it is discrete."""
    yield from (
        _measure_spread("first spread", scored) for scored in scores.initial if not _has_randomised_residuals(scored)
    )
    for scored in scores.state:
        if _has_randomised_residuals(scored):
            yield from _measure_next_state(scored.problem, rows)
        else:
            yield Measure("residual", scored.problem.name, "", scored.row_index, _clip_residuals(scored))
            yield _measure_spread("spread", scored)


def _has_randomised_residuals(scored: ResponseResiduals) -> bool:
    """Return True if the residuals of `scored` are random draws within a category, whose noise would mask drift."""
    return scored.specification.noise in ("ordered", "categorical")


def _clip_residuals(scored: ResponseResiduals) -> Array:
    """Return the standardised residuals of `scored`, clipped to limit the influence of outliers."""
    return np.clip(scored.scores, -tuning.MAX_NORMAL_SCORE, tuning.MAX_NORMAL_SCORE)


def _measure_spread(kind: str, scored: ResponseResiduals) -> Measure:
    """Return the absolute residuals of `scored`, scaled so that their mean is the SD of a normal distribution."""
    return Measure(
        kind, scored.problem.name, "", scored.row_index, np.abs(_clip_residuals(scored)) * np.sqrt(np.pi / 2)
    )


def _measure_next_state(problem: RegressionProblem, rows: Trajectories) -> Iterator[Measure]:
    """Yield the measures of the next value of the state that `problem` models, read from `rows`."""
    schema = problem.source.schema
    state_index = schema.state_names.index(problem.name)
    for label, values in expand_indicators(
        schema.states[state_index], rows.observations.state[_get_row_index(problem) + 1, state_index]
    ):
        yield Measure("next", problem.name, label, _get_row_index(problem), values)


def _get_row_index(problem: RegressionProblem) -> Array:
    """Return the index of each predicting row of `problem`."""
    return problem.source.index[problem.position]
