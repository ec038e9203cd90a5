"""Encoding of an input table as Trajectories, with inferred labels or those of a fitted schema."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from cfstat.core.errors import DataError, format_list
from cfstat.data import columns, survey, visits
from cfstat.data.declared_values import get_declared_values, mask_missing_values
from cfstat.data.input_table import InputTable
from cfstat.data.layout import RowLayout, build_layout
from cfstat.data.levels import GROUPING_ADVICE, find_levels, get_person_values, match_levels
from cfstat.data.roles import ColumnRoles, create_unique_name
from cfstat.data.schema import DeclaredValues, Label, Schema, Variable
from cfstat.data.source import attach_source
from cfstat.data.study_design import has_action_change, infer_design, verify_design
from cfstat.data.trajectories import MISSING_CODE, Array, ObservationBatch, Trajectories
from cfstat.data.validation.notes import DataNote, find_long_gaps, find_outliers
from cfstat.data.validation.propensity import require_calibrated_propensity
from cfstat.data.validation.sentinels import reject_sentinels
from cfstat.data.validation.sizes import require_learnable_size
from cfstat.data.validation.spelling import reject_misspelled_labels
from cfstat.data.validation.terminal import require_terminal_reward
from cfstat.data.validation.totals import reject_totals_row
from cfstat.limits import MAX_ACTIONS, MAX_COVARIATE_LABELS, MAX_LABELS, MAX_LEVELS


@dataclass(frozen=True, eq=False)
class EncodedPanel:
    """The data of a Panel. Its arrays are read-only."""

    table: InputTable
    roles: ColumnRoles
    schema: Schema
    rows: Trajectories
    position: Array
    propensity: Array | None
    notes: tuple[DataNote, ...] = ()

    def __post_init__(self) -> None:
        rows = self.rows
        observations = self.rows.observations
        arrays = [
            observations.state,
            observations.action,
            observations.z,
            observations.time,
            observations.covariates,
            observations.available,
        ]
        arrays += [array for array in (rows.cluster, rows.weights) if array is not None]
        for array in (*arrays, rows.reward, rows.is_terminal, rows.lengths, rows.ids, self.position, self.propensity):
            if array is not None:
                array.flags.writeable = False


def encode_new_table(
    table: InputTable,
    roles: ColumnRoles,
    step: Any,
    windows: Any,
    na: DeclaredValues,
    real: DeclaredValues,
    terminal_reward: float | None,
) -> EncodedPanel:
    """Validate and encode `table`, inferring its labels and time index. The other arguments are those of Panel."""
    table = mask_missing_values(table.with_time(visits.drop_unused_visits(table[table.t])), na)
    _require_one_row_per_person(table, roles, "t" in roles.implied)
    layout = build_layout(table, step, windows=windows)
    for name in roles.z:  # check first, or a misspelling would be reported as a change within a person
        reject_misspelled_labels(
            name, columns.encode_labels(table[name], MAX_LEVELS, GROUPING_ADVICE)[1], get_declared_values(real, name)
        )
    level, levels = find_levels(table, layout, roles.z)
    assert roles.action is not None
    action, actions = columns.encode_labels(
        table[roles.action], MAX_ACTIONS, "action= must be categorical. Discretize a dose or other amount first."
    )
    if not actions:
        raise DataError(f"Column {roles.action!r} is all blank, but action= requires at least one action.")
    reject_misspelled_labels(roles.action, actions, get_declared_values(real, roles.action))
    states, state = zip(*(_encode_new_variable(table, name, MAX_LABELS, real) for name in roles.state))
    covariates = [
        _encode_new_variable(table, name, MAX_COVARIATE_LABELS, real) for name in (*roles.covariates, *roles.context)
    ]
    reward = roles.reward or create_unique_name("reward", table.columns)
    schema = Schema(
        id=roles.id,
        t=roles.t,
        z=roles.z,
        states=states,
        action=roles.action,
        reward=reward,
        levels=levels,
        actions=actions,
        covariates=tuple(variable for variable, _ in covariates),
        time_index=layout.time_index,
        timing=roles.timing,
        terminal=roles.terminal,
        terminal_reward=terminal_reward,
        availability=_encode_action_keys(roles.availability, actions),
        rules=_encode_action_keys(roles.rules, actions),
        cluster=roles.cluster,
        weights=roles.weights,
        na=na,
        real=real,
        context=roles.context,
        resolving=roles.resolving,
        is_single_decision=len(layout.ids) == len(table),
        parents=roles.parents,
        implied=roles.implied,
    )
    if roles.reward is not None:
        require_learnable_size(schema)
    _validate_timing(layout, action, roles, fitted=False)
    encoded = _assemble_panel(
        table, roles, schema, layout, level, action, list(state), [values for _, values in covariates], infer_design
    )
    if roles.reward is not None and np.isnan(encoded.rows.reward).all():
        raise DataError(f"Column {roles.reward!r} is all blank. Fill it in, or give reward=None.")
    survey.require_enough_clusters(encoded.rows, roles.cluster)
    rows = encoded.rows
    numeric_columns = {**get_numeric_columns(rows, schema), reward: rows.recorded_reward}
    if rows.lengths[rows.person[layout.position[-1]]] == 1:
        reject_totals_row(table, layout.position, numeric_columns.values())
    reject_sentinels(table, layout.position, rows, schema, numeric_columns)
    require_terminal_reward(rows, schema)
    if roles.propensity is not None and encoded.propensity is not None:
        require_calibrated_propensity(rows, schema, encoded.propensity, roles.propensity)
    notes = (
        *_find_unused_data(encoded, layout, action),
        *find_outliers(rows, schema),
        *find_long_gaps(rows, layout.position, schema),
    )
    return replace(encoded, notes=notes)


def encode_with_schema(table: InputTable, roles: ColumnRoles, schema: Schema, history: bool) -> EncodedPanel:
    """Encode `table`, which has the column names of `schema`, with the labels and time index of `schema`.

    If `history` is true, a table with several rows per person must have the action column.
    """
    time_index = schema.time_index
    time = table[table.t]
    if time_index.visit_names and not (time_index.unit == "visit" and time.dtype.kind in "iuf"):
        table = table.with_time(visits.apply_fitted_visit_order(time, time_index.visit_names))
    _require_one_row_per_person(table, roles, schema.is_single_decision)
    layout = build_layout(table, fitted=time_index)
    level = match_levels(table, layout, schema)
    if roles.action is not None:
        action = columns.encode_with_labels(table[roles.action], schema.actions, "action")
        _validate_timing(layout, action, roles, fitted=True)
    elif history and len(layout.ids) < len(table):
        raise DataError(f"The table has no column {schema.action!r}. It is required when a person has several rows.")
    else:
        action = np.full(len(table), MISSING_CODE)
    state = [_encode_variable(table, variable) for variable in schema.states]
    covariates = [_encode_variable(table, variable) for variable in schema.covariates]
    return _assemble_panel(table, roles, schema, layout, level, action, state, covariates, verify_design)


def _require_one_row_per_person(table: InputTable, roles: ColumnRoles, is_single_decision: bool) -> None:
    """Raise DataError if `is_single_decision` is true and an id occurs more than once in `table`."""
    if is_single_decision and "id" not in roles.implied:
        table.reject_rows(
            np.flatnonzero(table[table.id].duplicated() & table[table.id].notna()),
            f"Single-decision data require one row per {table.id!r}, but some people have several rows",
            f"Name their times in t=; or if the decisions are separate, give id=None and cluster={table.id!r}.",
        )


def get_numeric_columns(rows: Trajectories, schema: Schema) -> dict[str, Array]:
    """Return the numeric states and covariates of `rows` by name, each of shape (rows,)."""
    pairs = zip((*schema.states, *schema.covariates), (*rows.observations.state.T, *rows.observations.covariates.T))
    return {variable.name: values for variable, values in pairs if variable.labels is None}


def _encode_new_variable(table: InputTable, name: str, max_labels: int, real: DeclaredValues) -> tuple[Variable, Array]:
    """Return the Variable inferred from the column `name`, and its values or label codes as floats."""
    column = table[name]
    if columns.is_numeric_column(column):
        variable = Variable(name)
        values = table.require_finite_values(
            name,
            columns.read_numbers(
                column, "Declare missing-value markers in na=. If they are labels, make the column a Categorical."
            ),
        )
    else:
        advice = "Pool its rare labels, or convert it to numbers."
        advice += " If it never changes within a person, give it in covariates=." * (max_labels < MAX_COVARIATE_LABELS)
        codes, labels = columns.encode_labels(column, max_labels, advice)
        reject_misspelled_labels(name, labels, get_declared_values(real, name))
        variable = Variable(name, labels, columns.is_categorical(column) and bool(column.dtype.ordered))
        values = np.where(codes == MISSING_CODE, np.nan, codes)
    if np.isnan(values).all():
        raise DataError(f"Column {name!r} is all blank. Remove it from state=, covariates= or context=.")
    return variable, values


def _encode_variable(table: InputTable, variable: Variable) -> Array:
    """Return the column of the fitted `variable` as floats: its values or label codes, NaN if missing."""
    if variable.labels is None:
        return table.require_finite_values(variable.name, columns.read_numbers(table[variable.name]))
    codes = columns.encode_with_labels(table[variable.name], variable.labels, "label")
    return np.where(codes == MISSING_CODE, np.nan, codes)


def _encode_action_keys(
    pairs: tuple[tuple[Label, str], ...], actions: tuple[Label, ...]
) -> tuple[tuple[int, str], ...]:
    """Replace the action label in each of `pairs` by its index in `actions`, and sort by that index."""
    encoded_pairs = []
    for action, text in pairs:
        label = columns.to_python_scalar(action)
        if label is None or (code := columns.find_label(label, actions)) is None:
            raise DataError(f"allowed= names the action {action!r}, but the actions are {format_list(actions, 10)}.")
        encoded_pairs.append((code, text))
    return tuple(sorted(encoded_pairs))


def _validate_timing(layout: RowLayout, action: Array, roles: ColumnRoles, fitted: bool) -> None:
    """Raise DataError if the pattern of missing values in `action` contradicts `roles.timing`."""
    has_follow_up = layout.lengths > 1
    if not has_follow_up.any() or not (has_action := layout.scatter_values(action != MISSING_CODE, False)).any():
        return
    first_has_action = has_action[layout.first_rows[has_follow_up]]
    last_has_action = has_action[layout.last_rows[has_follow_up]]
    if roles.timing == "same":
        # A table passed to a fitted model may hold one person whose first action is missing by chance.
        is_first_always_missing = not first_has_action.any() and (
            not fitted or (len(first_has_action) > 1 and last_has_action.all())
        )
        if is_first_always_missing or (
            len(first_has_action) >= 10 and first_has_action.mean() <= 0.2 and last_has_action.mean() >= 0.8
        ):
            raise DataError(
                f"Column {roles.action!r} is blank on {'nearly ' if first_has_action.any() else ''}every person's "
                "first row, so each row seems to hold the action and reward that led to it. Give timing='previous' "
                "to Panel. If instead nothing was decided at the first time, leave those rows out."
            )
    elif first_has_action.all() and not last_has_action.any() and (not fitted or len(first_has_action) > 1):
        raise DataError(
            f"Column {roles.action!r} is given on every first row and blank on every last one, so each row seems to "
            "hold the action taken in it. Give timing='same' to Panel."
        )


def _find_unused_data(encoded: EncodedPanel, layout: RowLayout, action: Array) -> Iterator[DataNote]:
    """Yield a note for each kind of recorded data that the roles of `encoded` contradict or leave unused."""
    roles = encoded.roles
    rows = encoded.rows
    observations = encoded.rows.observations
    for index, (code, name) in enumerate(encoded.schema.availability):
        if row_count := int(((observations.action == code) & ~observations.available[:, index]).sum()):
            label = encoded.schema.actions[code]
            yield DataNote(f"Action {label!r} was taken on {row_count:,} rows where {name!r} says it was not allowed.")
    resolving_states = [name for name in roles.resolving if name in roles.state]
    if encoded.schema.is_single_decision and resolving_states and len(roles.state) > 1 and not roles.parents:
        yield DataNote(
            f"With no order=, no other state is taken to follow from {format_list(resolving_states)}, so all of z's "
            "effect on the others counts as unfair."
        )
    if roles.timing == "previous":
        has_decision_data = action != MISSING_CODE
        if roles.reward is not None:
            has_decision_data |= np.abs(columns.read_numbers(encoded.table[roles.reward])) > 0
        if row_count := int(layout.scatter_values(has_decision_data, False)[layout.first_rows].sum()):
            yield DataNote(
                f"With timing='previous', the action or reward on the first row of {row_count:,} of the people came "
                "before any known state, and is not used."
            )
    if roles.terminal is None:
        return
    has_unused_reward = rows.is_terminal & ~rows.has_action & (np.abs(rows.recorded_reward) > 0) & (rows.reward != 0)
    if row_count := int(has_unused_reward[layout.last_rows].sum()):
        yield DataNote(
            f"{row_count:,} terminal rows have a reward but no action, so that reward is not earned. "
            "Add it to the reward of the row before, whose action led to the event."
        )


def _assemble_panel(
    table: InputTable,
    roles: ColumnRoles,
    schema: Schema,
    layout: RowLayout,
    level: Array,
    action: Array,
    states: list[Array],
    covariates: list[Array],
    resolve_design: Callable[[Trajectories, Schema], Schema],
) -> EncodedPanel:
    """Build the EncodedPanel from each person's `level` and the input rows' `action`, `states` and `covariates`."""

    def align_with_decisions(values: Array, fill_value: Any) -> Array:
        """Return the input rows' `values` on the encoded rows at which their decisions were made."""
        aligned = layout.scatter_values(values, fill_value)
        if roles.timing == "previous":
            aligned = np.roll(aligned, -1)
            aligned[layout.last_rows] = fill_value
        return aligned

    row_count = len(layout.time)
    state = states[0][:, None] if len(states) == 1 else np.column_stack(states)
    covariate_values = np.empty((row_count, len(covariates)))
    for index, (variable, values) in enumerate(zip(schema.covariates, covariates)):
        if variable.name in schema.context:
            covariate_values[:, index] = _read_context(table, layout, variable.name, values, state)
        else:
            covariate_values[:, index] = np.repeat(
                _read_baseline_covariate(table, layout, variable.name, values), layout.lengths
            )
    available = np.empty((row_count, len(schema.availability)), dtype=bool)
    for index, (_, name) in enumerate(schema.availability):
        flags = columns.read_booleans(table[name])
        is_missing = np.isnan(flags) & ~np.isnan(state).all(axis=1)
        table.reject_rows(
            np.flatnonzero(is_missing), f"Column {name!r} is blank", "Give true or false wherever a state is known."
        )
        available[:, index] = layout.scatter_values(flags != 0, True)
    observations = ObservationBatch(
        layout.scatter_values(state, np.nan),
        align_with_decisions(action, MISSING_CODE),
        np.repeat(level, layout.lengths),
        layout.time,
        covariate_values,
        available,
    )
    if roles.reward is None:
        reward = np.full(row_count, np.nan)
    else:
        reward = align_with_decisions(
            table.require_finite_values(roles.reward, columns.read_numbers(table[roles.reward])), np.nan
        )
    is_terminal = (
        np.zeros(row_count, dtype=bool)
        if roles.terminal is None
        else _read_terminal_flags(table, layout, roles.terminal, observations.action)
    )
    cluster = None
    if roles.cluster is not None:
        cluster = survey.read_clusters(table, layout, roles.cluster, get_declared_values(schema.real, roles.cluster))
    weights = None if roles.weights is None else survey.read_weights(table, layout, roles.weights)
    offset = schema.terminal_reward or 0.0
    rows = survey.normalise_sampling_design(
        Trajectories(observations, reward - offset, is_terminal, layout.lengths, layout.ids, cluster, weights, offset)
    )
    has_fitted_stages = bool(schema.stage_actions)  # a fitted policy needs the step even if this table has no design
    schema = resolve_design(rows, schema)
    if schema.has_design or has_fitted_stages:
        observations = observations.replace_fields(step=None if schema.has_fixed_arms else rows.step)
        rows = replace(rows, observations=observations, has_fixed_arms=schema.has_fixed_arms)
    propensity = None
    if roles.propensity is not None:
        propensity = _read_propensity(table, roles.propensity, rows, align_with_decisions(np.arange(len(table)), -1))
    rows = attach_source(rows, table, layout.position, schema)
    return EncodedPanel(table, roles, schema, rows, layout.position, propensity)


def _read_baseline_covariate(table: InputTable, layout: RowLayout, name: str, values: Array) -> Array:
    """Return each person's value of the covariate `name`. Raise DataError if it is missing or changes."""
    is_known = ~np.isnan(values)
    has_value = np.bincount(layout.person[is_known], minlength=len(layout.ids)) > 0
    table.reject_rows(
        np.flatnonzero(~has_value[layout.person]),
        f"Covariate {name!r} is blank on all of a person's rows",
        "Fill it in (with a label such as 'unknown', if it has labels), or leave the covariate out.",
    )
    return get_person_values(
        table,
        layout,
        name,
        values,
        is_known,
        "covariates= must be constant within a person. Move the column to state=, or to context= if it is exogenous.",
    )


def _read_context(table: InputTable, layout: RowLayout, name: str, values: Array, state: Array) -> Array:
    """Return the context column `name` on the encoded rows, filled forward and then backward within each person."""
    grouped = pd.Series(layout.scatter_values(values, np.nan)).groupby(np.repeat(layout.first_rows, layout.lengths))
    filled = grouped.ffill().fillna(grouped.bfill()).to_numpy()
    table.reject_rows(
        np.flatnonzero((np.isnan(values) & ~np.isnan(state).all(axis=1)) | np.isnan(filled[layout.position])),
        f"Context {name!r} is blank",
        "Fill it in wherever a state is known, or make it a state, which may be blank.",
    )
    return filled


def _read_terminal_flags(table: InputTable, layout: RowLayout, name: str, action: Array) -> Array:
    """Return whether a terminal event follows each encoded row, from the boolean column `name`."""
    is_terminal = layout.scatter_values(columns.read_booleans(table[name]) == 1, False)
    is_premature = is_terminal.copy()
    is_premature[layout.last_rows] = False
    table.reject_rows(
        layout.find_input_rows(is_premature),
        f"Column {name!r} marks a terminal event on a row that is not the person's last",
        "Remove the rows after the event, or mark only the last row.",
    )
    # A terminal row without an action only records the event, which is attributed to the previous decision.
    last_rows = layout.last_rows[layout.lengths > 1]
    is_terminal[last_rows[is_terminal[last_rows] & (action[last_rows] == MISSING_CODE)] - 1] = True
    return is_terminal


def _read_propensity(table: InputTable, name: str, rows: Trajectories, input_rows: Array) -> Array:
    """Return the column `name` for each of `rows`, whose action is at `input_rows` of `table`; NaN without an action.

    An arm that was assigned at entry has probability 1 afterwards.
    """
    values = columns.read_numbers(table[name])[input_rows]
    is_repeated = rows.has_action & (rows.step > 0)
    if rows.has_fixed_arms or (np.isnan(values[is_repeated]).all() and not has_action_change(rows)):
        values[is_repeated] = 1.0
    table.reject_rows(
        np.sort(input_rows[rows.has_action & ~((values > 0) & (values <= 1))]),
        f"Column {name!r} is blank or outside (0, 1] where an action is logged",
        "Give the probability with which the logged action was chosen.",
    )
    return np.where(rows.has_action, values, np.nan)
