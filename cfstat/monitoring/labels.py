"""Exclusion of people whose logs hold a label that the training table lacks, and the check that reports them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from cfstat.core.checks import Check, Status
from cfstat.core.errors import format_list
from cfstat.data import Panel
from cfstat.data.columns import factorize_column, find_label, map_codes
from cfstat.data.declared_values import mask_missing_values
from cfstat.data.disclosure import format_count, is_small_cell
from cfstat.data.input_table import InputTable, copy_columns, get_column_names
from cfstat.data.panel import rename_columns, select_people
from cfstat.data.roles import get_fitted_roles
from cfstat.data.schema import Label, Schema
from cfstat.data.trajectories import MISSING_CODE, Array
from cfstat.monitoring.comparisons import SHARE_THRESHOLD

_UNSEEN = -2  # the code of an unseen label; BLANK is -1


@dataclass(frozen=True)
class Exclusion:
    """The people who were excluded from a batch of logs."""

    description: str  # names each column and its unseen labels
    person_count: int
    row_share: float  # share of all rows in the batch
    max_group_share: float  # the largest share of a group's people, over groups that lose more than a small cell
    has_unseen_group: bool

    def to_check(self) -> Check:
        """Return the check "labels", which fails if `max_group_share` exceeds the limit for a share, or else warns."""
        message = (
            f"The logs hold labels that the training table did not: {self.description}. The policy gives no advice for "
            f"them, so {format_count(self.person_count)} people are excluded from the other checks, with all their "
            "rows. Recode the labels, or fit the policy again on data that include them."
        )
        status = Status.FAIL if self.max_group_share > SHARE_THRESHOLD.limit else Status.WARN
        return Check("labels", status, message, self.max_group_share, SHARE_THRESHOLD.limit, True)

    def qualify_check(self, check: Check, conf_high: float | None = None) -> Check:
        """Return `check`, as inconclusive if it passed and the excluded people could overturn that.

        `conf_high` is the upper end of the CF metric, if `check` is its check. Every excluded decision is assumed to
        depend on the group.
        """
        is_unsupported = self.max_group_share > SHARE_THRESHOLD.limit
        if conf_high is not None:
            is_unsupported |= self.has_unseen_group or conf_high + (1 - conf_high) * self.row_share > check.limit
        if check.status != Status.PASS or not is_unsupported:
            return check
        message = f"The excluded people could change this result. Among the others: {check.message}"
        return replace(check, status=Status.INCONCLUSIVE, message=message)


def exclude_unseen_labels(data: Any, schema: Schema) -> tuple[Any, Exclusion | None]:
    """Return `data`, a Panel or DataFrame, without the people who hold a label that `schema` lacks, and the Exclusion.

    If that would exclude nobody or everybody, `data` is returned unchanged with None, and `encode` refuses the latter.
    """
    table = _read_columns(data, schema)
    levels = [*schema.levels, *(level for level, _ in schema.merged_levels)]
    z_labels = {name: list(dict.fromkeys(labels)) for name, labels in zip(schema.z, zip(*levels))}
    known_labels: dict[str, Any] = {schema.action: schema.actions, **z_labels}
    known_labels |= {variable.name: variable.labels for variable in (*schema.states, *schema.covariates)}
    codes = {}
    descriptions = []
    for name, labels in known_labels.items():
        if labels is not None and name in table.columns:
            codes[name], unseen_labels = _match_labels(table[name], labels)
            descriptions += [f"{format_list(unseen_labels)} in {name!r}"] * bool(unseen_labels)

    person = factorize_column(table[schema.id])[0]
    by_person = pd.DataFrame(codes).groupby(person)
    is_excluded = (by_person.min() == _UNSEEN).any(axis=1)
    level_codes = by_person.max()[list(schema.z)].mask(by_person.min() == _UNSEEN, _UNSEEN)
    known_levels = [tuple(labels.index(label) for labels, label in zip(z_labels.values(), level)) for level in levels]
    is_unseen_group = ~pd.MultiIndex.from_frame(level_codes).isin(known_levels) & (level_codes != MISSING_CODE).all(
        axis=1
    )
    if (is_unseen_group & ~is_excluded).any():
        descriptions.append(f"a combination of {format_list(schema.z)}")
    is_excluded |= is_unseen_group
    if is_excluded.all() or not is_excluded.any() or (person == MISSING_CODE).any():
        return data, None

    by_group = is_excluded.groupby([level_codes[name] for name in schema.z])
    group_shares = by_group.mean().mask(is_small_cell(by_group.sum()), 0.0)
    is_kept_row = ~is_excluded.to_numpy()[person]
    exclusion = Exclusion(
        "; ".join(descriptions),
        int(is_excluded.sum()),
        float(1 - is_kept_row.mean()),
        float(group_shares.max()),
        bool(is_unseen_group.any()),
    )
    if isinstance(data, Panel):
        kept_people = data.rows.person[data.position[is_kept_row]]
        return select_people(data, np.isin(np.arange(data.rows.people), kept_people)), exclusion
    return pd.DataFrame({name: table[name].iloc[is_kept_row] for name in table.columns}), exclusion


def _read_columns(data: Any, schema: Schema) -> InputTable:
    """Return the columns of `data` under the names of `schema`, with the declared missing values blank."""
    if isinstance(data, Panel):
        columns = rename_columns(data, schema)
        return InputTable.from_columns(columns, get_fitted_roles(schema, list(columns)))
    roles = get_fitted_roles(schema, get_column_names(data))
    return mask_missing_values(InputTable.from_columns(copy_columns(data, roles.list_role_columns()), roles), schema.na)


def _match_labels(column: pd.Series, labels: list[Label]) -> tuple[Array, list[Label]]:
    """Return each row's index in `labels` (or BLANK, or _UNSEEN), and the labels of `column` that are unseen."""
    codes, column_labels = factorize_column(column)
    matches = [find_label(label, labels) for label in column_labels]
    unseen_labels = [label for label, match in zip(column_labels, matches) if match is None]
    return map_codes(codes, [_UNSEEN if match is None else match for match in matches]), unseen_labels
