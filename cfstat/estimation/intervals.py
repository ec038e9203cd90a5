"""Every rule that turns estimates or bootstrap replicates into confidence limits."""

import numpy as np
import pandas as pd
lazy from scipy.special import betaincinv, stdtrit

from cfstat import tuning
from cfstat.data.trajectories import Array


def compute_symmetric_interval(
    estimate: Array, std_error: Array, level: float, degrees_of_freedom: Array | float
) -> dict[str, Array]:
    """Return the columns of a t interval."""
    margin = stdtrit(np.maximum(degrees_of_freedom, 1), (1 + level) / 2) * std_error
    return {"estimate": estimate, "std_error": std_error, "conf_low": estimate - margin, "conf_high": estimate + margin}


def compute_percentile_limits(replicates: Array, level: float) -> Array:
    """Return the lower and upper percentiles of `replicates` over their first axis, ignoring NaN."""
    return np.asarray(np.nanquantile(replicates, [(1 - level) / 2, (1 + level) / 2], axis=0, method="weibull"))


def compute_percentile_interval(
    replicates: Array, plug_in: Array, level: float, error_limit: Array | None = None
) -> pd.DataFrame:
    """Return CF metrics' means and intervals, one row for each usable column of `replicates` (replicates, metrics).

    Model error can only raise a metric that is truly 0. So the lower end is the least of the lower percentile, the
    basic bootstrap limit about `plug_in`, and `error_limit`, which is `plug_in` less `compute_error_limit`.
    """
    usable = np.flatnonzero(np.isfinite(replicates).sum(axis=0) >= 2)
    replicates = replicates[:, usable]
    mean = np.nanmean(replicates, axis=0)
    low, high = compute_percentile_limits(replicates, level)
    low = np.fmin(low, 2 * plug_in[usable] - high)
    if error_limit is not None:
        low = np.fmin(low, np.nan_to_num(error_limit[usable]))
    columns = {"estimate": mean, "std_error": np.nanstd(replicates, axis=0, ddof=1), "conf_low": np.clip(low, 0, mean)}
    return pd.DataFrame(columns | {"conf_high": np.maximum(high, mean)}, index=usable)


def compute_error_limit(errors: Array, level: float) -> Array:
    """Return an upper prediction limit, for all pairs of levels at once, from `errors` (replicates, pairs, ...).

    The CF metric is a norm of d = p(j) - p(k), the change in the policy's probabilities between two worlds. So

        true metric >= |d under the best fit| - |d under the best fit - true d|,

    and `errors`, which hold |d under a refit - d under the best fit|, are bootstrap draws of the last term. An empty
    cell has the limit 1.
    """
    replicate_count, pair_count = errors.shape[:2]
    t_value = stdtrit(replicate_count - 1, 1 - (1 - level) / (2 * pair_count))
    return np.asarray(np.nan_to_num(_compute_root_limit(errors, t_value * np.sqrt(1 + 1 / replicate_count)), nan=1.0))


def compute_upper_bound(replicates: Array, margin: float | None = None) -> Array:
    """Return how high the upper end of a later audit's interval may be, from a CF metric's `replicates` (axis 0).

    `margin` is in standard deviations, and is `tuning.BOUND_MARGIN` by default.
    """
    return _compute_root_limit(replicates, tuning.BOUND_MARGIN if margin is None else margin)


def compute_step_limits(shares: Array, person_counts: Array, level: float) -> Array:
    """Return a lower limit for each step that holds for all steps at once.

    `shares` is each step's share of changed decisions, less any allowance for model error, among `person_counts`
    people. The limit is Clopper and Pearson's with Bonferroni's correction, which stays valid where the bootstrap
    does not: at a step that few people reach, or at which every decision changes.
    """
    changed = np.clip(shares, 0, 1) * person_counts
    tail = (1 - level) / (2 * len(shares))
    return np.asarray(np.where(changed > 0, betaincinv(changed + 1e-12, person_counts - changed + 1, tail), 0.0))


def _compute_root_limit(samples: Array, sd_count: float) -> Array:
    """Return the mean plus `sd_count` SDs on the square-root scale, on which the size of an error is near symmetric."""
    roots = np.sqrt(samples)
    return np.asarray((roots.mean(axis=0) + sd_count * roots.std(axis=0, ddof=1)) ** 2)
