"""Selection of the groups that tables show and that figures plot."""

import numpy as np

from cfstat.data.disclosure import count_people, is_small_cell
from cfstat.data.schema import Label, Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.plots.palette import GROUP_COLOURS


def find_reportable_levels(rows: Trajectories) -> Array:
    """Return the codes of the levels whose people with a logged decision are more than a small cell."""
    person_counts = count_people(rows.observations.z[rows.decision_rows], rows.person[rows.decision_rows])
    return np.flatnonzero((person_counts > 0) & ~is_small_cell(person_counts))


def find_plotted_levels(rows: Trajectories) -> Array:
    """Return the sorted codes of the largest of `find_reportable_levels`, at most one for each group colour."""
    codes = find_reportable_levels(rows)
    sizes = np.bincount(rows.level)
    return np.sort(codes[np.argsort(-sizes[codes], kind="stable")[: len(GROUP_COLOURS)]])


def get_group_labels(rows: Trajectories, schema: Schema) -> list[Label]:
    """Return the labels of the groups that are assigned a colour."""
    codes = (
        range(len(schema.world_labels)) if len(schema.world_labels) <= len(GROUP_COLOURS) else find_plotted_levels(rows)
    )
    return [schema.world_labels[code] for code in codes]
