"""Data-quality warnings for a table that is valid."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cfstat import tuning
from cfstat.core.errors import format_list
from cfstat.data.declared_values import get_declared_numbers
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories


@dataclass(frozen=True)
class DataNote:
    """A warning. `text` appears in shared reports, so only `private_text` may hold ids or individual values."""

    text: str
    private_text: str = ""

    def __str__(self) -> str:
        return f"{self.text} {self.private_text}".strip()


def find_small_groups(person_counts: Array, schema: Schema) -> Iterator[DataNote]:
    """Yield a note if any level has fewer than tuning.MIN_GROUP_SIZE people in `person_counts`."""
    small_groups = {
        repr(label): size for label, size in zip(schema.world_labels, person_counts) if size < tuning.MIN_GROUP_SIZE
    }
    if small_groups and len(schema.levels) > 1:
        suffix = f" and {len(small_groups) - 10} more" if len(small_groups) > 10 else ""
        listed_labels = list(small_groups)[:10]
        yield DataNote(
            f"Some groups have fewer than {tuning.MIN_GROUP_SIZE} people: {', '.join(listed_labels)}{suffix}. "
            "Estimates for them are unreliable. Panel.merge_levels() merges them.",
            f"Their sizes: {', '.join(f'{name} ({small_groups[name]})' for name in listed_labels)}.",
        )


def find_long_gaps(rows: Trajectories, position: Array, schema: Schema) -> Iterator[DataNote]:
    """Yield a note if one person, or at most 1%, has a gap longer than anyone's row count: a likely mistyped time."""
    if len(position) == len(rows) or rows.people < tuning.MIN_GROUP_SIZE:
        return
    input_positions = np.sort(position)
    gap_lengths = np.diff(input_positions) - 1
    people = np.unique(rows.person[input_positions[1:][gap_lengths > np.bincount(rows.person[input_positions]).max()]])
    if 0 < len(people) <= max(1, rows.people // 100):
        yield DataNote(
            f"{schema.t!r} has a gap of {gap_lengths.max():,} steps, more than anyone has rows. "
            "A time may be mistyped.",
            f"See {schema.id} {format_list(rows.ids[people])}.",
        )


def find_outliers(rows: Trajectories, schema: Schema) -> Iterator[DataNote]:
    """Yield a note for each state or reward with an extreme isolated value, such as a misplaced decimal point gives."""
    for name, column in zip((*schema.state_names, schema.reward), (*rows.observations.state.T, rows.recorded_reward)):
        if real := get_declared_numbers(schema.real, name):
            column = np.where(np.isin(column, real), np.nan, column)
        for sign in (1, -1):
            values = sign * column
            maximum = np.fmax.reduce(values)
            is_other = values < maximum
            if is_other.sum() >= max(50, 4 * (values == maximum).sum()):
                low = np.fmin.reduce(values)
                high = values.max(where=is_other, initial=-np.inf)
                if maximum - high > 5 * (high - low) > 0:
                    ids = np.unique(rows.ids[rows.person[values == maximum]])
                    yield DataNote(
                        f"{name!r} has a value far from all its other values, which will distort the models. "
                        "If it means missing, make it blank.",
                        f"It is {sign * maximum:g} for {format_list(ids)}.",
                    )
