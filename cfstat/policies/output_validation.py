"""Conversion of an external policy's output to probabilities of shape (actions, rows)."""

from typing import Any

import numpy as np
import pandas as pd

from cfstat.core.errors import DataError, format_list
from cfstat.data.schema import Label
from cfstat.data.trajectories import MISSING_CODE, Array


def encode_one_hot(output: Any, labels: tuple[Label, ...]) -> Array:
    """Return the one-hot encoding of the action labels in `output`; raise DataError for any not in `labels`."""
    values = np.asarray(output, dtype=object if isinstance(labels[0], str) else None)
    probabilities = np.array([values == label for label in labels], dtype=float)
    if probabilities.ndim != 2 or not probabilities.any(axis=0).all():
        unknown_labels = pd.unique(values[~probabilities.any(axis=0)]) if probabilities.ndim == 2 else [output]
        raise DataError(
            f"The policy returned {format_list(unknown_labels)}, but the actions are {format_list(labels)}. "
            "For probabilities, return one column for each action."
        )
    return probabilities


def validate_probabilities(output: Array, action_count: int) -> Array:
    """Return `output`, of shape (rows, `action_count`), normalised and transposed; raise DataError if invalid."""
    if output.ndim == 2 and output.shape[1] == action_count and output.dtype.kind in "fiub":
        row_sums = output.sum(axis=1)
        if (output >= 0).all() and (np.abs(row_sums - 1) < 1e-4).all():
            return output.T / row_sums
    raise DataError(
        f"The policy's probabilities must be {action_count} columns of non-negative numbers that sum to 1; "
        f"got shape {output.shape} and dtype {output.dtype}."
    )


def create_default_probabilities(previous_action: Array | None, action_count: int, row_count: int) -> Array:
    """Return the probabilities, of shape (actions, rows), for rows on which an external policy makes no decision.

    They repeat `previous_action`, of shape (rows,), and are uniform where it is missing or None. A random action at a
    missed visit would be the same in every world, and so would erase the effect of earlier decisions.
    """
    probabilities = np.full((action_count, row_count), 1 / action_count)
    if previous_action is None:
        return probabilities
    return np.where(previous_action == MISSING_CODE, probabilities, np.arange(action_count)[:, None] == previous_action)
