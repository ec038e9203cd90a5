"""The validated long table."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from cfstat import tuning
from cfstat.core.errors import DataError, emit_warning, format_list, require_count, require_proportion
from cfstat.core.results import Summary
from cfstat.data.columns import build_label_array, is_categorical
from cfstat.data.declared_values import mask_missing_values, parse_declared_values
from cfstat.data.description import count_by_level, describe_panel
from cfstat.data.encoding import EncodedPanel, encode_new_table, encode_with_schema
from cfstat.data.input_table import InputTable, copy_columns, get_column_names
from cfstat.data.layout import build_layout
from cfstat.data.levels import find_levels, map_levels, pool_levels
from cfstat.data.roles import ColumnRoles, get_fitted_roles, parse_roles
from cfstat.data.schema import Schema
from cfstat.data.source import attach_source
from cfstat.data.study_design import describe_design
from cfstat.data.survey import normalise_sampling_design
from cfstat.data.trajectories import Array, Trajectories
from cfstat.data.validation.notes import DataNote, find_small_groups
from cfstat.data.validation.sentinels import reject_sentinels
from cfstat.data.validation.terminal import parse_terminal_reward


class Panel:
    """A long table, one row for each person and time, with the role of each column named and checked.

    Rows may come in any order, and people may enter late, miss visits and leave. States, actions and rewards may be
    blank. A Panel is immutable, and later edits of `df` do not reach it.

    Parameters
    ----------
    df : pandas or polars DataFrame
    id, t : str or None
        The person, and the time: numbers, dates, periods, durations, or visit names as an ordered Categorical. With
        None for both, each row is one decision about another person.
    z : str or list of str
        The sensitive attribute, fixed for each person and given on at least one of their rows. The levels are the
        combinations that occur.
    state : str or list of str
        Numbers, or labels (strings, booleans, a Categorical).
    action : str or None
        With None nothing is decided, and the table serves to make fair features for a predictor.
    reward : str or None
        With None, no policy can be learned or valued, but policies can be audited.
    timing : {"same", "previous"}
        With "same", a row holds the action taken in its state and the reward for that action. With "previous", it
        holds the action and reward that led to its state.
    step : number, str or timedelta, optional
        The spacing of `t`, such as 2, "week", "3 months" or "weekday"; inferred if regular. "visit" counts each
        person's rows.
    windows : number, str, list or dict, optional
        Rounds irregular times to planned visits, each one step: their spacing (7, "4 weeks"), their times
        (``[0, 4, 12]``), or their times and bounds (``{0: (-1, 1), 4: (2, 6)}``). Two rows in a window are refused.
    terminal : str, optional
        A column that is true on a person's last row if no decision can follow (death, discharge).
    terminal_reward : float, optional
        The reward of each step after a terminal event. The default is 0, but where the rewards are negative, so that
        0 is worth more than continuing, it must be given.
    covariates : str or list of str, optional
        Baseline columns that z does not affect.
    context : str or list of str, optional
        Columns that change over time, but that neither z nor the actions affect: the weekday, the weather, age.
    order : list or dict, optional
        The states in their causal order within one step. Each may depend on those before it, and an inner list holds
        states that do not depend on each other. A dict gives each state's parents. A state that is left out depends on
        no other of its step, and none on it.
    resolving : str or list of str, optional
        States, covariates and context through which z's effect is accepted. Such a state keeps its observed value in
        every world. Any other covariate or context column that differs by group must not move a fair policy's action
        rates.
    allowed : dict, optional
        For an action, the name of a true/false column or a rule on the state, such as ``{"up": "dose < 32"}``.
    propensity : str, optional
        A column with the probability with which the logged action was chosen. It is refused if the logged
        actions contradict it, as they do P(treated). If nobody changes arm, only the first row's is needed.
    cluster : str, optional
        The school, clinic or family, fixed for each person: the unit of every resample, fold, split and standard
        error. At least 10 are needed.
    weights : str, optional
        Positive sampling weights, fixed for each person. Their scale does not matter.
    na, real : value, list or dict of them by column, optional
        Values that mean missing, and values that are valid although they look like errors. Codes such as 999, the
        text "nan" and labels that differ only by case or spaces are refused until they are declared.

    Raises
    ------
    DataError
        If the table cannot be used. The message names the column, the first few ids and times, and what to do.

    Examples
    --------
    >>> df = pd.DataFrame({"id": np.repeat(range(20), 3), "t": [0, 1, 3] * 20, "z": np.repeat(["F", "M"], 30)})
    >>> df = df.assign(state=np.arange(60.0), action=["rest", "walk", None] * 20, reward=1.0)
    >>> Panel(df).tidy()[["group", "people", "rows", "transitions", "gaps"]]
      group  people  rows  transitions  gaps
    0     F      10    30           10    10
    1     M      10    30           10    10
    """

    __slots__ = ("_encoded",)
    _encoded: EncodedPanel

    def __init__(
        self,
        df: Any,
        *,
        id: str | None = "id",
        t: str | None = "t",
        z: str | Sequence[str] = "z",
        state: str | Sequence[str] = "state",
        action: str | None = "action",
        reward: str | None = "reward",
        timing: str = "same",
        step: Any = None,
        windows: Any = None,
        terminal: str | None = None,
        terminal_reward: float | None = None,
        covariates: str | Sequence[str] | None = None,
        context: str | Sequence[str] | None = None,
        order: Any = None,
        resolving: str | Sequence[str] | None = None,
        allowed: Mapping[Any, str] | None = None,
        propensity: str | None = None,
        cluster: str | None = None,
        weights: str | None = None,
        na: Any = None,
        real: Any = None,
    ) -> None:
        names = get_column_names(df)
        roles = parse_roles(
            names,
            id,
            t,
            z,
            state,
            action,
            reward,
            timing,
            terminal,
            covariates,
            allowed,
            propensity,
            cluster,
            weights,
            context,
            order,
            resolving,
        )
        table = InputTable.from_columns(copy_columns(df, roles.list_role_columns()), roles)
        na = parse_declared_values("na", na, roles)
        real = parse_declared_values("real", real, roles)
        terminal_reward = parse_terminal_reward(terminal_reward, roles.terminal)
        self._encoded = encode_new_table(table, roles, step, windows, na, real, terminal_reward)
        for note in self._collect_notes():
            emit_warning(str(note))

    @classmethod
    def _from_encoded(cls, encoded: EncodedPanel) -> Panel:
        panel = object.__new__(cls)
        panel._encoded = encoded
        return panel

    @property
    def schema(self) -> Schema:
        """The column roles, the labels and the time index."""
        return self._encoded.schema

    @property
    def roles(self) -> ColumnRoles:
        """The column of each role."""
        return self._encoded.roles

    @property
    def rows(self) -> Trajectories:
        """The encoded rows, sorted by person and time, with gaps filled and with timing "same"."""
        return self._encoded.rows

    @property
    def position(self) -> Array:
        """The index in `rows` of each input row, in input order."""
        return self._encoded.position

    @property
    def propensity(self) -> Array | None:
        """For each of `rows`, the logged probability of the action taken; NaN where none was."""
        return self._encoded.propensity

    @property
    def table(self) -> pd.DataFrame:
        """A copy of the input's role columns and index, with the `na` values set to missing."""
        table = self._encoded.table
        return pd.DataFrame({name: table[name] for name in table.columns if name not in table.implied}, copy=False)

    @property
    def keys(self) -> pd.DataFrame:
        """The id and t columns, omitting either one that the input lacks."""
        table = self._encoded.table
        return pd.DataFrame({key: table[key] for key in (table.id, table.t)}).drop(
            columns=list(table.implied), errors="ignore"
        )

    @property
    def has_rewards(self) -> bool:
        """Whether any reward is known, so that policies can be learned and valued."""
        return not np.isnan(self.rows.reward).all()

    @property
    def index(self) -> pd.Index:
        """The input's index."""
        return self._encoded.table[self.schema.id].index.copy()

    @property
    def notes(self) -> tuple[str, ...]:
        """The design that was recognised, if any, and the data-quality warnings for the table, without ids."""
        return *describe_design(self.schema), *(note.text for note in self._collect_notes())

    def reject_rows(self, mask: Array, problem: str, advice: str) -> None:
        """Raise DataError with `problem`, `advice` and the first ids and times at which `mask` over `rows` is true."""
        self._encoded.table.reject_rows(np.flatnonzero(mask[self.position]), problem, advice)

    def __len__(self) -> int:
        return len(self.position)

    def __repr__(self) -> str:
        return (
            f"<Panel: {self.rows.people:,} people, {len(self):,} rows, levels {format_list(self.schema.world_labels)}>"
        )

    def tidy(self) -> pd.DataFrame:
        """Return counts of the recorded and usable data, with one row for each level of z.

        Returns
        -------
        DataFrame
            `people` and `rows` as given; `decisions` (logged actions); `transitions` (a complete state and an action,
            followed one step later by a row with some state known); `people_used` (those with a transition);
            `rows_left_out` (in no transition); `blank_states`, `blank_actions` and `blank_rewards` (rows); and `gaps`
            (runs of missed times). A person's last row needs no action, and a reward is due only for an action.
            With one decision a person, the counts that concern transitions are left out.
        """
        return count_by_level(self.rows, self.position, self.schema)

    def summary(self) -> Summary:
        """Return the roles, the counts of `tidy` and the `notes` as text."""
        notes = [f"\nNote: {note}" for note in self.notes]
        return Summary("\n".join([*describe_panel(self._encoded), "", self.tidy().to_string(index=False), *notes]))

    def _repr_html_(self) -> str:
        lines = "<br>".join(html.escape(line) for line in describe_panel(self._encoded))
        notes = "".join(f"<p>Note: {html.escape(note)}</p>" for note in self.notes)
        table = self.tidy().to_html(index=False)
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{lines}</p>{table}{notes}</div>'

    def split(self, test: float = 0.2, *, seed: int = 0) -> tuple[Panel, Panel]:
        """Split the people, at random within each level of z, into a training and a test Panel.

        Both keep this Panel's labels. A level with two or more people appears in both, and a lone person trains.
        With `cluster`, whole clusters are split instead.

        Parameters
        ----------
        test : float
            The share of people for the test Panel.
        seed : int
        """
        require_proportion("test", test)
        require_count("seed", seed, 0)
        is_test = self.rows.sampling_design.draw_test_set(test, np.random.default_rng(seed))
        if not is_test.any():
            raise DataError(f"test={test!r} gives an empty test set, because no level of z has two people.")
        return self._select_people(~is_test), self._select_people(is_test)

    def _select_people(self, mask: Array) -> Panel:
        """Return a Panel of the people for whom `mask`, of shape (people,), is true."""
        row_mask = mask[self.rows.person]
        input_rows = np.flatnonzero(row_mask[self.position])
        position = (np.cumsum(row_mask) - 1)[self.position[input_rows]]
        rows = normalise_sampling_design(self.rows.select_people(np.flatnonzero(mask)))
        encoded = replace(
            self._encoded,
            table=self._encoded.table.take(input_rows),
            rows=attach_source(rows, self._recorded_table.take(input_rows), position, self.schema),
            position=position,
            propensity=None if self.propensity is None else self.propensity[row_mask],
        )
        return Panel._from_encoded(encoded)

    def merge_levels(
        self, mapping: Mapping[Any, Any] | None = None, *, smallest: int = tuning.MIN_GROUP_SIZE, into: Any = None
    ) -> Panel:
        """Return a Panel with some levels of z merged. Models fitted on it still accept the old labels.

        Parameters
        ----------
        mapping : dict, optional
            Old labels to new ones, such as ``{"Refused": "Other"}``. With several z columns, a tuple is a whole level.
        smallest : int
            Without a mapping, the levels with fewer people than this are pooled.
        into : label, optional
            The level, old or new, that they join. By default they form a level named "A + B", which also takes in
            the next smallest if it would itself be too small.
        """
        schema = self.schema
        rows = self.rows
        table = self._encoded.table
        if mapping is not None and into is not None:
            raise DataError(f"mapping and into={into!r} were both given; expected one of them, not both.")
        targets = (
            pool_levels(schema, self._count_people_by_level(), smallest, into)
            if mapping is None
            else map_levels(schema, mapping)
        )
        if len(set(targets)) == 1 < len(targets):
            raise DataError(f"Merging would leave one level, {format_list(targets[0])}, and no groups to compare.")
        columns = dict(table.columns)
        for name, labels in zip(schema.z, zip(*targets)):
            column = pd.Series(
                build_label_array(labels)[rows.observations.z[self.position]], index=table[name].index, name=name
            )
            categorical_dtype = pd.CategoricalDtype(list(dict.fromkeys(labels)))
            columns[name] = column.astype(categorical_dtype) if is_categorical(table[name]) else column
        table = replace(table, columns=columns)
        level, levels = find_levels(table, build_layout(table, fitted=schema.time_index), schema.z)
        previous_levels = [*schema.merged_levels, *zip(schema.levels, range(len(targets)))]
        merged_levels = tuple(
            (old_level, levels.index(targets[code]))
            for old_level, code in previous_levels
            if old_level not in levels and targets[code] in levels
        )
        rows = rows.with_observations(rows.observations.replace_fields(z=np.repeat(level, rows.lengths)))
        schema = replace(schema, levels=levels, merged_levels=merged_levels)
        rows = attach_source(rows, self._recorded_table, self.position, schema)
        panel = Panel._from_encoded(replace(self._encoded, table=table, rows=rows, schema=schema))
        for note in find_small_groups(panel._count_people_by_level(), panel.schema):
            emit_warning(str(note))
        return panel

    @property
    def _recorded_table(self) -> InputTable:
        """The role columns with z as it was before any `merge_levels`."""
        assert self.rows.observations.source is not None
        return self.rows.observations.source.table

    def _count_people_by_level(self) -> Array:
        return np.bincount(self.rows.level, minlength=len(self.schema.levels))

    def _collect_notes(self) -> list[DataNote]:
        return [*self._encoded.notes, *find_small_groups(self._count_people_by_level(), self.schema)]


def select_people(panel: Panel, mask: Array) -> Panel:
    """Return a Panel of the people for whom `mask`, of shape (people,) in the order of `panel.rows`, is true."""
    return panel._select_people(mask)


def as_panel(data: Any) -> Panel:
    """Return `data` if it is a Panel, and otherwise a Panel of the DataFrame with the default column names."""
    return data if isinstance(data, Panel) else Panel(data)


def encode_panel(data: Any, schema: Schema, *, history: bool = True) -> Panel:
    """Encode `data`, a Panel or DataFrame, with the levels, actions, labels and time index of a fitted `schema`.

    The result's `table` has the schema's column names. Its schema is the one given, except that a Panel keeps its own
    timing, terminal column and reward, clusters, weights, real values and notes. A DataFrame takes the schema's
    `na`. Rewards, terminal events, clusters and weights are optional, and so are actions if nobody has a second row or
    `history` is false.
    """
    if isinstance(data, Panel):
        return _encode_panel(data, schema, history)
    roles = get_fitted_roles(schema, get_column_names(data))
    table = mask_missing_values(
        InputTable.from_columns(copy_columns(data, roles.list_role_columns()), roles), schema.na
    )
    encoded = encode_with_schema(table, roles, schema, history)
    # TrainingDomain validates only the states and covariates, so the rewards are checked here.
    reject_sentinels(table, encoded.position, encoded.rows, schema, {schema.reward: encoded.rows.recorded_reward})
    return Panel._from_encoded(encoded)


def _encode_panel(panel: Panel, schema: Schema, history: bool) -> Panel:
    """Re-encode `panel` under `schema`, or return it unchanged if its schema is equal."""
    panel_schema = panel.schema
    if panel_schema == schema and not (history and panel.roles.action is None):
        return panel
    schema = replace(
        schema,
        timing=panel_schema.timing,
        terminal=panel_schema.terminal or schema.terminal,
        terminal_reward=panel_schema.terminal_reward,
        cluster=panel.roles.cluster,
        weights=panel.roles.weights,
        real=tuple((dict(schema.real) | dict(panel_schema.real)).items()),
        implied=tuple(sorted({*schema.implied, *{"id"}.intersection(panel_schema.implied)})),
    )
    columns = rename_columns(panel, schema)
    roles = replace(get_fitted_roles(schema, list(columns)), propensity=panel.roles.propensity)
    if missing_columns := [(role, name) for role, name in roles.list_role_columns() if name not in columns]:
        role, name = missing_columns[0]
        raise DataError(f"The fitted data had the column {name!r}, which this Panel lacks. Name it in {role}=.")
    table = InputTable.from_columns({name: columns[name] for _, name in roles.list_role_columns()}, roles)
    encoded = encode_with_schema(table, roles, schema, history)
    recorded_z = {name: panel._recorded_table[name] for name in panel_schema.z if name in schema.z}
    recorded_table = replace(encoded.table, columns={**encoded.table.columns, **recorded_z})
    rows = attach_source(encoded.rows, recorded_table, encoded.position, schema)
    return Panel._from_encoded(replace(encoded, rows=rows, notes=panel._encoded.notes))


def rename_columns(panel: Panel, schema: Schema) -> dict[str, pd.Series]:
    """Return the columns of `panel`, with id, t, z, action and reward renamed to their names in `schema`."""
    panel_schema = panel.schema
    table = panel._encoded.table
    if len(panel_schema.z) != len(schema.z):
        raise DataError(f"The fitted data had z={list(schema.z)}, but this Panel has z={list(panel_schema.z)}.")
    z_renames = zip(
        [name for name in panel_schema.z if name not in schema.z],
        [name for name in schema.z if name not in panel_schema.z],
    )
    new_names = {
        panel_schema.id: schema.id,
        panel_schema.t: schema.t,
        panel_schema.action: schema.action,
        panel_schema.reward: schema.reward,
        **dict(z_renames),
    }
    input_columns = {name: column for name, column in table.columns.items() if name not in table.implied}
    unchanged_columns = {
        name: column
        for name, column in input_columns.items()
        if name not in new_names and name not in new_names.values()
    }
    return unchanged_columns | {
        new_name: table[old_name].rename(new_name)
        for old_name, new_name in new_names.items()
        if old_name in input_columns
    }
