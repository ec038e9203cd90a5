"""An adapter for functions of the history table."""

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cfstat.core.errors import DataError, format_list
from cfstat.core.random import create_rng
from cfstat.data.decoding import decode_recorded_columns
from cfstat.data.schema import Schema
from cfstat.data.source import SourceTable, has_logged_action, is_visit
from cfstat.data.trajectories import MISSING_CODE, Array, ObservationBatch, Trajectories
from cfstat.policies.output_validation import create_default_probabilities, encode_one_hot, validate_probabilities

# Maps the indices of rows at one step to their people's rows up to that step, ordered by person.
_HistoryGetter = Callable[[Array], ObservationBatch]
_MAX_CALL_ROWS = 100_000  # of the histories in one call under new ids
_FIRST_NEW_ID = 10**9


class _Shortcut(Enum):
    """A way to decide for many copies of a person in one call, in the order in which they are tried."""

    ROWS_ALONE = auto()  # for a function that reads no earlier row
    NEW_IDS = auto()  # for a function that uses the ids only to group rows


class _Decisions(NamedTuple):
    """The rows at which a function is asked for its actions. Each array has shape (rows,)."""

    observations: ObservationBatch
    previous_action: Array
    ids: Array
    step: Array
    get_histories: _HistoryGetter


class FunctionActor:
    """Calls `function` with each history only up to the decision, so that it cannot look ahead. It gets no rewards.

    As in the user's table, a missed visit has no row, and no id has two histories in one call. Bootstrap replicates
    hold many copies of each person, which would take as many calls. So the first copy of each row in each world is
    decided both from its history and by a `_Shortcut`. While the two have always matched, later copies take the
    shortcut. After a mismatch the next shortcut is tried in the same way.
    """

    def __init__(self, function: Any, schema: Schema) -> None:
        self._function = function
        self._schema = schema
        self._shortcuts = list(_Shortcut)  # those that have not failed, of which the first is in use
        # By source table and by whether the actions are the logged ones, a mask of shape (source rows * levels,).
        self._compared: dict[tuple[SourceTable, bool], Array] = {}

    def compute_probabilities(self, rows: Trajectories) -> Array:
        observations = rows.observations

        def get_histories(selected: Array) -> ObservationBatch:
            return observations.take((selected[:, None] + np.arange(-rows.step[selected[0]], 1)).ravel())

        previous_action = np.where(rows.step > 0, np.roll(observations.action, 1), MISSING_CODE)
        decisions = _Decisions(observations, previous_action, rows.ids[rows.person], rows.step, get_histories)
        return self._decide_rows(decisions, np.flatnonzero(_is_decision(observations)), is_logged=True)

    def advance(
        self, previous: ObservationBatch | None, policy_state: Any, current: ObservationBatch
    ) -> tuple[Any, Array]:
        earlier_steps = [] if previous is None else [*policy_state, previous]

        def get_histories(selected: Array) -> ObservationBatch:
            steps = [*earlier_steps, current]
            if len(selected) < len(current):
                steps = [observations.take(selected) for observations in steps]
            by_step = ObservationBatch.concatenate(steps)
            return by_step.take(np.arange(len(by_step)).reshape(-1, len(selected)).T.ravel())

        is_decision = _is_decision(current)
        if previous is not None:  # a simulation repeats the last row of a person who has left
            is_decision &= current.time > previous.time
        previous_action = np.full(len(current), MISSING_CODE) if previous is None else previous.action
        step = np.full(len(current), len(earlier_steps))
        decisions = _Decisions(current, previous_action, np.arange(len(current)), step, get_histories)
        return earlier_steps, self._decide_rows(decisions, np.flatnonzero(is_decision), is_logged=False)

    def _decide_rows(self, decisions: _Decisions, index: Array, is_logged: bool) -> Array:
        """Return probabilities of shape (actions, rows), from the function at the ascending rows `index`."""
        observations = decisions.observations
        default_action = None if is_logged or not decisions.step.any() else decisions.previous_action
        probabilities = create_default_probabilities(default_action, len(self._schema.actions), len(observations))
        if self._shortcuts and observations.replicate is not None and observations.source is not None:
            shortcut = self._shortcuts[0]
            is_new = self._mark_first_copies(observations, observations.source, index, is_logged)
            if is_new.any():
                first_copies, index = index[is_new], index[~is_new]
                self._write_from_histories(decisions, first_copies, probabilities)
                result = self._try_shortcut(shortcut, decisions, first_copies, is_trial=True)
                if result is None or not np.array_equal(result, probabilities[:, first_copies]):
                    self._shortcuts.pop(0)
                    self._compared.clear()
            is_usable = shortcut in self._shortcuts and len(index)
            if is_usable and (result := self._try_shortcut(shortcut, decisions, index, is_trial=False)) is not None:
                probabilities[:, index] = result
                return probabilities
        self._write_from_histories(decisions, index, probabilities)
        return probabilities

    def _try_shortcut(self, shortcut: _Shortcut, decisions: _Decisions, index: Array, is_trial: bool) -> Array | None:
        """Return the probabilities of the rows `index` by `shortcut`, or None if the function raises."""
        try:
            if shortcut == _Shortcut.NEW_IDS:
                return self._decide_under_new_ids(decisions, index)
            rows = self._select_rows(decisions, index)
            return (self._decide_beside_decoys if is_trial else self._decide_rows_alone)(rows, decisions.ids[index])
        except Exception:  # the user's function may fail in any way without the histories or the ids
            return None

    def _mark_first_copies(
        self, observations: ObservationBatch, source: SourceTable, index: Array, is_logged: bool
    ) -> Array:
        """Return a mask of the rows `index` that are the first copy of a row of `source` in their level's world."""
        level_count = len(self._schema.levels)
        if (source, is_logged) not in self._compared:
            self._compared[source, is_logged] = np.zeros(len(source.rows) * level_count, bool)
        is_compared = self._compared[source, is_logged]
        keys = (source.find_rows(observations) * level_count + observations.z)[index]
        uncompared = np.flatnonzero(~is_compared[keys])
        is_first = np.zeros(len(index), bool)
        is_first[uncompared[np.unique(keys[uncompared], return_index=True)[1]]] = True
        is_compared[keys[uncompared]] = True
        return is_first

    def _write_from_histories(self, decisions: _Decisions, index: Array, output: Array) -> None:
        """Write the probabilities of the rows `index` to `output`, with one call for each step and copy of a person."""
        if not len(index):
            return
        person = decisions.observations.person
        step = decisions.step[index]
        call_keys = step * len(index)
        if person is not None:
            call_keys += _count_earlier_duplicates(step * (int(person.max()) + 1) + person[index])
        order = np.argsort(call_keys, kind="stable")
        for selected in np.split(index[order], np.flatnonzero(np.diff(call_keys[order])) + 1):
            output[:, selected] = self._decide_from_histories(
                decisions.get_histories(selected), decisions.ids[selected]
            )

    def _decide_from_histories(self, histories: ObservationBatch, ids: Array, replaces_ids: bool = False) -> Array:
        """Return probabilities for the last row of each history; `histories` has one of equal length for each id."""
        length = len(histories) // len(ids)
        is_included = is_visit(histories).reshape(-1, length)
        is_included[:, -1] = True
        histories.action[length - 1 :: length] = MISSING_CODE
        if self._shows_previous_action(histories):
            histories = histories.replace_fields(action=np.roll(histories.action, 1))
        included_index = np.flatnonzero(is_included)
        if not is_included.all():
            histories = histories.take(included_index)
        table = decode_recorded_columns(histories, self._schema, ids[included_index // length])
        if replaces_ids:  # otherwise rows of the user's table keep their recorded ids
            table[self._schema.id] = ids[included_index // length]
        return self._call_function(table, np.cumsum(is_included.sum(axis=1)) - 1)

    def _decide_under_new_ids(self, decisions: _Decisions, index: Array) -> Array:
        """Return the probabilities of the rows `index`, from calls in which each history has an id of its own."""
        probabilities = np.empty((len(self._schema.actions), len(index)))
        steps = decisions.step[index]
        for step in np.unique(steps):
            positions = np.flatnonzero(steps == step)
            for block in np.array_split(positions, math.ceil(len(positions) / max(_MAX_CALL_ROWS // (step + 1), 1))):
                # The ids ascend with random gaps, so that a function that reads them cannot match.
                ids = np.cumsum(create_rng(0, "new ids").integers(1, 100, len(block))) + _FIRST_NEW_ID
                histories = decisions.get_histories(index[block])
                probabilities[:, block] = self._decide_from_histories(histories, ids, replaces_ids=True)
        return probabilities

    def _decide_beside_decoys(self, rows: ObservationBatch, ids: Array) -> Array:
        """Return the probabilities of `rows` without their histories, in a table that also holds a decoy of each.

        A decoy has another row's state and action, and all are shuffled, so that a function that combines the rows of
        one id cannot match its result on the histories.
        """
        rng = create_rng(0, "current rows")
        donors = np.r_[: len(rows), rng.permutation(len(rows))]
        order = rng.permutation(len(donors))
        doubled = rows.tile_rows(2, state=rows.state[donors], action=rows.action[donors]).take(order)
        return self._decide_rows_alone(doubled, np.tile(ids, 2)[order])[:, np.argsort(order)[: len(rows)]]

    def _select_rows(self, decisions: _Decisions, index: Array) -> ObservationBatch:
        """Return the rows `index`, with the action column that the last row of a history has."""
        observations = decisions.observations
        action = decisions.previous_action
        if not self._shows_previous_action(observations):
            action = np.full(len(observations), MISSING_CODE)
        observations = observations.replace_fields(action=action)
        return observations if len(index) == len(observations) else observations.take(index)

    def _decide_rows_alone(self, rows: ObservationBatch, ids: Array) -> Array:
        """Return the function's probabilities for `rows` without their histories."""
        return self._call_function(decode_recorded_columns(rows, self._schema, ids), np.arange(len(rows)))

    def _shows_previous_action(self, observations: ObservationBatch) -> bool:
        return self._schema.timing == "previous" and observations.source is not None

    def _call_function(self, table: pd.DataFrame, last_rows: Array) -> Array:
        """Return the function's probabilities, of shape (actions, people), at the `last_rows` of `table`."""
        actions = self._schema.actions
        row_count = len(table)
        id_column = table[self._schema.id]
        try:
            result = self._function(table)
        except (KeyError, AttributeError) as error:
            error.add_note(f"The policy sees the columns {format_list(table.columns, 20)}. Name others as states.")
            raise
        if isinstance(result, pd.Series | pd.DataFrame):
            result = self._align_result(result, pd.RangeIndex(row_count), id_column, last_rows)
        if isinstance(result, pd.DataFrame):
            if unknown_labels := [name for name in result.columns if name not in actions]:
                raise DataError(
                    f"The policy gave probabilities for {format_list(unknown_labels)}, not {format_list(actions)}."
                )
            result = result.reindex(columns=list(actions), fill_value=0.0)
        result = np.asarray(result)
        if result.ndim == 0:
            result = result.repeat(len(last_rows))
        if len(result) not in (row_count, len(last_rows)):
            raise DataError(
                f"The policy returned {len(result)} values for a history of {row_count} rows and {len(last_rows)} "
                "people. Return one for each row, or one for each person's last row."
            )
        result = result[last_rows] if len(result) == row_count else result
        return encode_one_hot(result, actions) if result.ndim == 1 else validate_probabilities(result, len(actions))

    def _align_result(self, result: Any, row_index: pd.Index, id_column: pd.Series, last_rows: Array) -> Any:
        """Return `result` in the table's order if it is indexed by id or by the table's rows, in any order."""
        by_id = [pd.Index(id_column.array.take(last_rows))] if result.index.name == self._schema.id else []
        if not by_id and result.index.equals(row_index):
            return result
        for index in (*by_id, row_index, row_index[last_rows]):
            if result.index.equals(index):
                return result
            if len(index) == len(result) and result.index.is_unique and result.index.isin(index).all():
                return result.reindex(index)
        return result


def _is_decision(observations: ObservationBatch) -> Array:
    """Return whether each row of `observations` is a visit or has a logged action."""
    is_decision = is_visit(observations)
    return is_decision if is_decision.all() else np.asarray(is_decision | has_logged_action(observations))


def _count_earlier_duplicates(keys: Array) -> Array:
    """Return, for each of `keys`, the number of earlier entries that equal it."""
    order = np.argsort(keys, kind="stable")
    sorted_keys = keys[order]
    counts = np.empty(len(keys), np.intp)
    counts[order] = np.arange(len(keys)) - np.searchsorted(sorted_keys, sorted_keys)
    return counts
