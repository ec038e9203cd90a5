"""The small-cell rule: no summary describes a cell of 1 to MIN_CELL_SIZE - 1 people, whichever columns define it.

`is_small_cell` states the rule. The other functions apply it to counts, to columns and to regression coefficients.
"""

from typing import Any

import numpy as np

from cfstat import tuning
from cfstat.data.schema import Variable
from cfstat.data.trajectories import Array


def is_small_cell(person_count: Any) -> Any:
    """Return whether a cell of `person_count` people (an integer or an array) is too small to describe."""
    return (person_count > 0) & (person_count < tuning.MIN_CELL_SIZE)


def count_people(cell: Array, person: Array, cell_count: int = 0) -> Array:
    """Return the number of distinct people in each cell. `cell` and `person` are integer codes of shape (rows,)."""
    stride = int(person.max(initial=0)) + 1
    return np.bincount(np.unique(cell.astype(np.int64) * stride + person) // stride, minlength=cell_count)


def format_count(count: int) -> str:
    """Format `count` for a message, as an upper bound if it is that of a small cell."""
    return f"fewer than {tuning.MIN_CELL_SIZE}" if is_small_cell(count) else f"{count:,}"


def find_suppressed_counts(person_counts: Array) -> Array:
    """Return the mask of cells to suppress in `person_counts`, of shape (strata, cells), whose row totals are public.

    A stratum with a small cell also loses its smallest other cell, which prevents recovery by subtraction.
    """
    is_small = is_small_cell(person_counts)
    complement = np.where(person_counts >= tuning.MIN_CELL_SIZE, person_counts, np.inf).argmin(axis=1)
    is_complement = np.arange(person_counts.shape[1]) == complement[:, None]
    return np.asarray(is_small | (is_complement & is_small.any(axis=1, keepdims=True)))


def pool_small_cells(values: Array, variable: Variable, stratum: Array, person: Array) -> Array:
    """Return a copy of the column `values` whose means and shares within a `stratum` describe no small cell.

    Rare labels of a nominal `variable` are pooled under the code `len(variable.labels)`. If that pool would be a small
    cell, it joins the stratum's mode instead. Any other variable has two cells: the mode, and all other values.
    """
    pooled = values.copy()
    for code in np.unique(stratum):
        index = np.flatnonzero((stratum == code) & ~np.isnan(values))
        if not len(index):
            continue
        distinct_values, cell = np.unique(values[index], return_inverse=True)
        person_counts = count_people(cell, person[index])
        mode = person_counts.argmax()
        rare_index = index[is_small_cell(person_counts)[cell] if variable.is_nominal else cell != mode]
        if is_small_cell(len(np.unique(person[rare_index]))):
            pooled[rare_index] = distinct_values[mode]
        elif variable.is_nominal:
            pooled[rare_index] = len(variable.labels or ())
    return pooled


def find_small_splits(bin_index: Array, person: Array, threshold_count: int) -> Array:
    """Return whether each threshold leaves a small cell on either side, in shape (threshold_count,).

    A row lies at or below threshold k if its `bin_index` is at most k.
    """
    lowest = np.full(person.max() + 1, threshold_count)
    highest = np.zeros_like(lowest)
    np.minimum.at(lowest, person, bin_index)
    np.maximum.at(highest, person, bin_index)
    count_below = np.bincount(lowest, minlength=threshold_count + 1).cumsum()[:-1]
    count_above = len(highest) - np.bincount(highest, minlength=threshold_count + 1).cumsum()[:-1]
    return np.asarray(is_small_cell(count_below) | is_small_cell(count_above))


def find_suppressed_coefficients(q: Array, r_inverse: Array, person: Array) -> Array:
    """Return the mask of coefficients that are not identified without the people of some small cell.

    The design matrix is `q` @ inv(`r_inverse`), where `q` has orthonormal columns and shape (rows, columns). The test
    reads no term name, so it covers reference labels, interactions, any contrast, and indicators coded as numbers.

    A cell alone identifies a direction if its rows of `q` have a singular value of 1. Its leverages then sum to at
    least 1, so candidates are formed from each person of high leverage and the closest others in the hat matrix.
    """
    max_cell_size = tuning.MIN_CELL_SIZE - 1
    leverage = np.einsum("ij,ij->i", q, q)
    column_norms = np.linalg.norm(r_inverse, axis=1)
    is_suppressed = np.zeros(q.shape[1], dtype=bool)
    for candidate in np.flatnonzero(np.bincount(person, leverage) > 1 / max_cell_size - 1e-9):
        hat_row = q @ q[np.where(person == candidate, leverage, 0).argmax()]
        members = np.argsort(np.bincount(person, hat_row**2))[-max_cell_size:]
        _, singular_values, directions = np.linalg.svd(q[np.isin(person, members)], full_matrices=False)
        loadings = r_inverse @ directions[singular_values > 1 - 1e-10].T
        is_suppressed |= np.linalg.norm(loadings, axis=1) > 1e-4 * column_norms
    return is_suppressed
