"""The CF metric: how often the copies of a policy in two worlds disagree.

    CF = max over levels j < k of the mean, over decisions, of |p(j) - p(k)|_1 / 2,

where p(k) holds the policy's probabilities of the actions in the world of level k.
"""

import numpy as np

from cfstat.data.trajectories import Array


def compute_pair_distances(probabilities: Array) -> Array:
    """Return total variation distances of shape (pairs, ...), from `probabilities` of shape (worlds, actions, ...).

    The input may also be a difference of probabilities: its sum over the actions must be the same in every world.
    """
    # With two actions, the second action's difference mirrors the first's.
    columns, scale = (probabilities[:, :1], 1.0) if probabilities.shape[1] == 2 else (probabilities, 0.5)
    later_worlds = (np.abs(world - columns[index:]).sum(axis=1) for index, world in enumerate(columns[:-1], 1))
    return scale * np.concatenate(list(later_worlds))


def has_variation(probabilities: Array) -> bool:
    """Return True if `probabilities`, of shape (worlds, actions, rows), differ between any two rows or worlds."""
    return bool((probabilities != probabilities[:1, :, :1]).any())
