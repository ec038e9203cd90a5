"""Reading and validation of the cluster and sampling-weight columns."""

from dataclasses import replace

import numpy as np

from cfstat.core.errors import DataError
from cfstat.data import columns
from cfstat.data.input_table import InputTable
from cfstat.data.layout import RowLayout
from cfstat.data.levels import get_person_values
from cfstat.data.schema import Label
from cfstat.data.trajectories import MISSING_CODE, Array, Trajectories
from cfstat.data.validation.spelling import reject_misspelled_labels
from cfstat.limits import MIN_CLUSTERS


def read_clusters(table: InputTable, layout: RowLayout, name: str, real: tuple[Label, ...]) -> Array:
    """Return each person's cluster code from the column `name`. Labels in `real` skip the spelling check."""
    codes, labels = columns.encode_labels(table[name])
    reject_misspelled_labels(name, labels, real)
    table.reject_rows(
        np.flatnonzero(codes == MISSING_CODE),
        f"Column {name!r} is blank",
        "cluster= requires a label in every row. Give a unique label to a person who is in no cluster.",
    )
    advice = "cluster= must be constant within a person. If a person changed cluster, use the first."
    return get_person_values(table, layout, name, codes, codes != MISSING_CODE, advice)


def read_weights(table: InputTable, layout: RowLayout, name: str) -> Array:
    """Return each person's sampling weight from the column `name`, which must be positive and finite."""
    values = columns.read_numbers(table[name])
    is_valid = np.isfinite(values) & (values > 0)
    table.reject_rows(
        np.flatnonzero(~is_valid),
        f"Column {name!r} is blank, infinite or not positive",
        "weights= requires a positive finite value in every row. Remove people whose weight is 0.",
    )
    return get_person_values(table, layout, name, values, is_valid, "weights= must be constant within a person.")


def normalise_sampling_design(rows: Trajectories) -> Trajectories:
    """Return `rows` with clusters numbered from 0 and weights scaled to a mean of 1 over people."""
    if rows.cluster is not None:
        rows = replace(rows, cluster=np.unique(rows.cluster, return_inverse=True)[1])
    if rows.weights is not None:
        weights = rows.weights / rows.weights.max()  # so that the sum cannot overflow
        rows = replace(rows, weights=weights / weights.mean())
    return rows


def require_enough_clusters(rows: Trajectories, name: str | None) -> None:
    """Raise DataError if the cluster column `name` has fewer than MIN_CLUSTERS clusters in `rows`."""
    if rows.cluster is not None and (cluster_count := int(rows.cluster.max()) + 1) < MIN_CLUSTERS:
        raise DataError(
            f"Column {name!r} has {cluster_count} cluster{'s' * (cluster_count > 1)}, and intervals need at least "
            f"{MIN_CLUSTERS}. Give it in covariates= instead of cluster=; the results then "
            "hold for these clusters alone."
        )
