"""Online decisions, one step per call, with an explicit history keyed by id."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from cfstat.core.errors import DataError, format_list
from cfstat.data import Panel, encode_panel
from cfstat.data.schema import Schema
from cfstat.data.time_index import STEP_TOLERANCE, read_times
from cfstat.data.trajectories import MISSING_CODE, Array, ObservationBatch
lazy from cfstat.policies.policy import Policy


@dataclass(frozen=True, eq=False, repr=False)
class History:
    """The state that `Policy.step` keeps for each person: their last row, and its states in every world.

    It is immutable, and can be saved, loaded and pickled. It holds people's data.
    """

    policy_identity: str
    ids: pd.Index
    last_observations: ObservationBatch
    timestamps: Array  # timestamp of the last row; differs from its `time` if time is counted in visits
    carried_states: Array  # (worlds, people, columns): input of the next counterfactual step
    rule_inputs: Array  # (worlds, people, columns): the rule's input at the last step
    steps: Array | None = None  # (people,) steps from entry to the last row; None in files that did not record them
    arms: Array | None = None  # (people,) the action code chosen at entry, if the policy has fixed arms

    def get_steps(self) -> Array:
        """Return `steps`, counted from the last row if they were not recorded."""
        return np.zeros(len(self)) if self.steps is None else self.steps

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"<History of {len(self):,} people>"


def advance_history(
    policy: Policy, table: Any, history: History | None, previous_action: Any, declared_new: Any
) -> tuple[Panel, Array, History]:
    """Return `table` as a Panel, the rule's inputs for its rows, and `history` updated with them."""
    schema = policy.schema
    policy_identity = policy.identity
    if schema.is_single_decision:
        raise DataError("This policy makes one decision a person, so it keeps no history. Call predict().")
    if history is not None and (not isinstance(history, History) or history.policy_identity != policy_identity):
        raise DataError("`history` must be what this policy's last step() returned, not another policy's.")
    if not isinstance(table, pd.DataFrame):
        raise DataError(f"step() takes a pandas DataFrame with one row for each person, not a {type(table).__name__}.")
    panel = encode_panel(table.drop(columns=[schema.action, schema.reward], errors="ignore"), schema, history=False)
    rows = panel.rows
    current = panel.rows.observations.replace_fields(person=None, source=None, step=None)
    if len(rows) > rows.people:
        raise DataError(f"step() takes one row a person, but got more for {format_list(rows.ids[rows.lengths > 1])}.")
    ids = pd.Index(rows.ids)
    if history is not None and (ids.dtype.kind in "iuf") != (history.ids.dtype.kind in "iuf"):
        raise DataError(f"history has ids such as {history.ids[0]!r}, but the table has {ids[0]!r}. Use one id type.")
    history_index = np.full(len(ids), -1) if history is None else history.ids.get_indexer(ids)
    action = np.empty(len(ids), dtype=np.intp)
    action[panel.position] = _encode_previous_actions(
        previous_action, table, ids[panel.position], history_index[panel.position] >= 0, schema
    )
    timestamps = current.time.copy()
    if schema.time_index.unit == "visit":
        timestamps[panel.position] = read_times(panel.table[schema.t]).instants
    entering = np.flatnonzero(history_index < 0)
    returning = np.flatnonzero(history_index >= 0)
    if (action[entering] != MISSING_CODE).any():
        raise DataError(
            f"{format_list(ids[entering[action[entering] != MISSING_CODE]])} have a previous action but no history. "
            "Pass the history that the last step() returned, or leave the action blank for a new person."
        )
    if policy.needs_whole_history:
        policy.domain.require_first_visits(panel, entering, declared_new)
    steps = np.zeros(len(ids))
    parts = [(entering, policy.advance_rule_inputs(None, None, current.take(entering))[0])] if len(entering) else []
    if history is not None and len(returning):
        if previous_action is None and policy.needs_actions:
            raise DataError("previous_action= is required: the action taken at the last step (blank where unknown).")
        previous = history.last_observations.take(history_index[returning]).replace_fields(action=action[returning])
        time = current.time.copy()
        expected_time = previous.time + schema.time_index.increment
        time[returning] = schema.time_index.align_times(time[returning], expected_time)
        current = current.replace_fields(time=time)
        if schema.time_index.unit == "visit":
            has_advanced = timestamps[returning] > history.timestamps[history_index[returning]]
            if not has_advanced.all():
                raise DataError(
                    f"A step is repeated for {format_list(ids[returning[~has_advanced]])}: "
                    f"{schema.t!r} has not advanced."
                )
        _require_next_step(current.take(returning), previous, ids[returning], schema)
        steps[returning] = history.get_steps()[history_index[returning]] + 1
        policy_state = (
            history.carried_states[:, history_index[returning]],
            history.rule_inputs[:, history_index[returning]],
        )
        parts.append((returning, policy.advance_rule_inputs(previous, policy_state, current.take(returning))[0]))
    policy.domain.require_within_bounds(panel, current.time)
    policy.require_supported_rows(panel, steps, current.time)
    order = np.argsort(np.concatenate([index for index, _ in parts]))
    carried, rule_inputs = (
        np.concatenate([part_state[i] for _, part_state in parts], axis=1)[:, order] for i in (0, 1)
    )
    all_rule_inputs = rule_inputs
    if history is not None:
        absent_index = np.delete(np.arange(len(history)), history_index[returning])
        ids = history.ids[absent_index].append(ids)
        current = ObservationBatch.concatenate([history.last_observations.take(absent_index), current])
        steps = np.concatenate([history.get_steps()[absent_index], steps])
        timestamps = np.concatenate([history.timestamps[absent_index], timestamps])
        carried = np.concatenate([history.carried_states[:, absent_index], carried], axis=1)
        all_rule_inputs = np.concatenate([history.rule_inputs[:, absent_index], rule_inputs], axis=1)
    return panel, rule_inputs, History(policy_identity, ids, current, timestamps, carried, all_rule_inputs, steps)


def record_arms(previous: History | None, history: History, actions: Array) -> tuple[History, Array]:
    """Return `history` with its `arms`, and the arms of its last people, for whom the rule now chose `actions`.

    A person who is in `previous` keeps the arm that is recorded there.
    """
    arms = np.pad(actions.astype(np.intp), (len(history) - len(actions), 0))
    if previous is not None and previous.arms is not None:
        arms[history.ids.get_indexer(previous.ids)] = previous.arms
    return replace(history, arms=arms), arms[len(history) - len(actions) :]


def _require_next_step(current: ObservationBatch, previous: ObservationBatch, ids: pd.Index, schema: Schema) -> None:
    """Raise DataError unless `current` is one step after `previous`, with the same z and baseline covariates."""
    covariate_changes = (current.covariates != previous.covariates)[:, : len(schema.baseline_covariates)]
    has_changed = (current.z != previous.z) | covariate_changes.any(axis=1)
    if has_changed.any():
        raise DataError(f"z or a covariate has changed since the last step for {format_list(ids[has_changed])}.")
    expected_time = previous.time + schema.time_index.increment
    is_misaligned = np.abs(current.time - expected_time) > STEP_TOLERANCE * schema.time_index.increment
    if is_misaligned.any():
        actual, expected = (
            schema.time_index.decode_times(times[is_misaligned]) for times in (current.time, expected_time)
        )
        raise DataError(
            f"A step is skipped or repeated for {format_list(ids[is_misaligned])}: "
            f"{schema.t!r} is {format_list(actual)}; expected {format_list(expected)}. "
            "For a missed visit, pass a row with blank states."
        )


def _align_previous_actions(
    previous_action: pd.Series, table: pd.DataFrame, ids: pd.Index, is_returning: Array, schema: Schema
) -> Array:
    """Align `previous_action` with `table` by id, index or position; raise DataError if these disagree."""
    index = previous_action.index
    alignments = []
    is_by_id = index.name == schema.id
    if is_by_id and not (index.is_unique and ids[is_returning].isin(index).all()):
        invalid_ids = format_list(ids[is_returning & ~ids.isin(index)]) or format_list(
            index[index.duplicated()].unique()
        )
        raise DataError(f"previous_action is indexed by {schema.id!r}, and needs exactly one entry for {invalid_ids}.")
    if index.equals(table.index) and not is_by_id:
        return previous_action.to_numpy(object)
    if index.is_unique and (is_by_id or (is_returning.any() and ids[is_returning].isin(index).all())):
        alignments.append(previous_action.astype(object).reindex(ids).to_numpy())
    if not is_by_id and index.is_unique and table.index.isin(index).all():
        alignments.append(previous_action.astype(object).reindex(table.index).to_numpy())
    if not is_by_id and len(previous_action) == len(table) and (not alignments or index.dtype.kind in "iuf"):
        alignments.append(previous_action.to_numpy(object))
    if any(not pd.Series(alignment).equals(pd.Series(alignments[0])) for alignment in alignments):
        raise DataError(
            "previous_action can be matched with the rows by its index or by position, and these differ. Name its "
            f"index {schema.id!r} if it holds ids, or pass a list in the rows' order."
        )
    return alignments[0] if alignments else previous_action.to_numpy(object)


def _encode_previous_actions(
    previous_action: Any, table: pd.DataFrame, ids: pd.Index, is_returning: Array, schema: Schema
) -> Array:
    """Return the action code of each row of `table`, or MISSING_CODE where `previous_action` gives none."""
    if previous_action is None:
        return np.full(len(table), MISSING_CODE)
    if isinstance(previous_action, str) and previous_action in table.columns:
        previous_action = table[previous_action].to_numpy(object)
    if isinstance(previous_action, dict):
        previous_action = pd.Series(previous_action, dtype=object).rename_axis(schema.id)
    if isinstance(previous_action, pd.Series):
        previous_action = _align_previous_actions(previous_action, table, ids, is_returning, schema)
    labels = np.asarray(previous_action, dtype=object)
    if labels.shape != (len(table),):
        raise DataError(f"previous_action must name a column, or hold one label for each of the {len(table)} rows.")
    codes = {label: code for code, label in enumerate(schema.actions)}
    is_missing = pd.isna(labels)
    if unknown_labels := {label for label in labels[~is_missing] if label not in codes}:
        raise DataError(
            f"previous_action has {format_list(unknown_labels)}, but the actions are {format_list(schema.actions)}."
        )
    return np.array([MISSING_CODE if missing else codes[label] for label, missing in zip(labels, is_missing)])
