"""Stratified subsampling of a large table, for computations that do not need every row."""

import numpy as np

from cfstat import tuning
from cfstat.core.random import create_rng
from cfstat.data.trajectories import Array, Trajectories


def draw_stratified_subsample(rows: Trajectories, seed: int) -> Array | None:
    """Return a mask that selects the same share of each level's people, or None if that share would exceed 0.5.

    Each action keeps enough rows for estimation. A clustered table is not subsampled, since its standard errors do not
    decrease with the number of people.
    """
    person_counts = np.bincount(rows.level)
    action_counts = np.bincount(rows.observations.action[rows.has_action])
    share = max(
        tuning.VALUE_SUBSAMPLE_ROWS / len(rows),
        tuning.VALUE_SUBSAMPLE_PEOPLE / person_counts[person_counts > 0].min(),
        2 * tuning.MIN_SUPPORT_ROWS / action_counts[action_counts > 0].min(),
    )
    if share > 0.5 or rows.sampling_design.is_clustered:
        return None
    return rows.sampling_design.draw_validation_set(share, create_rng(seed, "thinning"))
