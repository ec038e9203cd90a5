"""Prediction limits for the extreme values of a column."""

import math

import numpy as np

from cfstat import tuning
from cfstat.data.trajectories import Array


def compute_prediction_limit(values: Array, first_rows: Array, probability: float) -> float:
    """Return the limit that a new person's maximum of `values` exceeds with `probability`, under a Pareto tail.

    `first_rows` indexes each person's first row. Let d be the distance of a person's maximum above the lower quartile
    of `values`, u the (k + 1)th largest of n such distances, and S the sum of log(d / u) over the k largest, as in
    Hill's estimator. With the tail index integrated out, P(new d > u exp(s)) = (k + 1) / (n + 1) * (1 + s / S)^-k. A
    small sample or a heavy tail gives a wide limit, and a tail lighter than a power law a conservative one.
    """
    origin = np.nanquantile(values, 0.25)
    person_maxima = np.fmax.reduceat(
        values, first_rows
    )  # one value a person, since a person's rows are not independent
    distances = np.sort(person_maxima[person_maxima > origin] - origin)[::-1]
    if not len(distances):
        return float(origin)
    k = min(tuning.TAIL_PEOPLE, len(distances) // 2)
    if k == 0:
        return math.inf
    # A pseudo-observation at 2u prevents tied values, as in a rare count, from implying a hard upper bound.
    log_excess_sum = np.log(distances[:k] / distances[k]).sum() + math.log(2)
    s = log_excess_sum * (((k + 1) / (len(first_rows) + 1) / probability) ** (1 / k) - 1)
    with np.errstate(over="ignore"):
        return float(origin + distances[k] * np.exp(s))
