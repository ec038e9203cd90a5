"""Detection of a spreadsheet's totals row, which would otherwise be read as a person with one row."""

from collections.abc import Iterable

import numpy as np

from cfstat import tuning
from cfstat.data.input_table import InputTable
from cfstat.data.trajectories import Array


def reject_totals_row(table: InputTable, position: Array, columns: Iterable[Array]) -> None:
    """Raise DataError if each value in the last input row is the sum of its column's other rows.

    `position` holds the index in each of `columns` of each input row.
    """
    totals_and_terms = [
        (column[position[-1]], column[position[:-1]]) for column in columns if not np.isnan(column[position[-1]])
    ]
    are_sums = all(
        abs(total - np.nansum(terms)) <= tuning.TOTAL_RELATIVE_TOLERANCE * abs(total)
        for total, terms in totals_and_terms
    )
    if are_sums and any(np.count_nonzero(np.abs(terms) > 0) >= tuning.MIN_TOTAL_TERMS for _, terms in totals_and_terms):
        table.reject_rows(
            np.array([len(table) - 1]), "The last row holds the sums of the rows above it", "Remove this totals row."
        )
