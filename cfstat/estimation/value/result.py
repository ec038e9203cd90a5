"""Value estimates and their intervals."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cfstat.core.errors import format_list
from cfstat.core.results import Estimate
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.estimation.intervals import compute_symmetric_interval
lazy from cfstat.plots import results


@dataclass(frozen=True, eq=False, repr=False)
class Value(Estimate):
    """A value, or a difference of values: an `Estimate`, with that of each observed group.

    Attributes
    ----------
    by_group : DataFrame
    optimism : float
        For a policy that was learned from these people, its in-sample value less the reported out-of-fold value.
    doubts : tuple of str
        The failed checks that it rests on, such as "state support". If there are any, do not rely on it.
    """

    by_group: pd.DataFrame
    optimism: float
    doubts: tuple[str, ...] = ()

    def _format_summary_lines(self) -> list[str]:
        doubt = f"IN DOUBT: it failed {format_list(self.doubts, len(self.doubts))}."
        return super()._format_summary_lines() + [doubt] * bool(self.doubts)

    def plot(self) -> Any:
        """The value in each observed group, as a plotnine object."""
        return results.plot_value(self.by_group, self.estimate, self.term)


@dataclass(frozen=True, eq=False)
class JointValueEstimate:
    """The values of several policies on the same people, so that their differences are paired.

    Along an axis of length 1 + levels, index 0 is the whole population and the rest are the levels of z.
    """

    schema: Schema
    estimates: Array  # (policies, 1 + levels)
    covariance: Array  # (1 + levels, policies, policies)
    optimism: Array  # (policies,)
    degrees_of_freedom: Array | float  # (1 + levels,)
    method: str
    policy_doubts: tuple[tuple[str, ...], ...]  # the failed checks of each policy
    max_differences: Array | None = None  # (1 + levels, policies, policies): the bound that disagreement implies

    @property
    def doubts(self) -> tuple[str, ...]:
        """The checks that any policy fails."""
        return tuple(dict.fromkeys(name for names in self.policy_doubts for name in names))

    def get_value(self, policy: int, level: float, minus: int | None = None) -> Value:
        """Return the value of the policy at index `policy`, less that at index `minus`, with a `level` interval."""
        contrast = np.eye(len(self.estimates))[policy]
        doubts = self.policy_doubts[policy]
        limit: Array | float = np.inf
        if minus is not None:
            contrast = contrast - np.eye(len(self.estimates))[minus]
            doubts = tuple(dict.fromkeys(doubts + self.policy_doubts[minus]))
            limit = np.inf if self.max_differences is None else self.max_differences[:, policy, minus]
        errors = np.sqrt(np.maximum(contrast @ self.covariance @ contrast, 0))
        interval = compute_symmetric_interval(contrast @ self.estimates, errors, level, self.degrees_of_freedom)
        table = pd.DataFrame({name: np.clip(column, -limit, limit) + 0.0 for name, column in interval.items()})
        by_group = table.iloc[1:].reset_index(drop=True)
        by_group.insert(0, "group", list(self.schema.world_labels))
        return Value(
            term="value" if minus is None else "value_difference",
            **{name: float(number) for name, number in table.iloc[0].items()},
            level=level,
            method=self.method,
            by_group=by_group,
            optimism=float(contrast @ self.optimism),
            doubts=doubts,
        )


def compute_score_covariance(rows: Trajectories, scores: Array, level_count: int) -> Array:
    """Return the cluster-robust covariance of the weighted means of `scores`, which has shape (policies, people).

    The result has shape (1 + level_count, policies, policies). Each unit's total is divided by the square root of
    1 - its share of the weight, which makes the variance unbiased for units of equal weight.
    """
    covariance = np.zeros((1 + level_count, len(scores), len(scores)))
    design = rows.sampling_design
    for position, matrix in enumerate(covariance):
        people = np.flatnonzero(rows.level == position - 1) if position else np.arange(rows.people)
        if len(people):
            unit_weights = design.sum_by_unit(people, np.ones(len(people)))
            centred = scores[:, people] - np.average(scores[:, people], axis=1, weights=design.weights[people])[:, None]
            totals = np.array([design.sum_by_unit(people, row) for row in centred]) / unit_weights.sum()
            totals /= np.sqrt(np.maximum(1 - unit_weights / unit_weights.sum(), 1e-9))
            matrix += totals @ totals.T
    return covariance
