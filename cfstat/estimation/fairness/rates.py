"""Each action's rate in each world, the gaps between those rates, and the four-fifths rule.

A rare benefit can be withheld from a whole group while few decisions change, so the CF metric alone misses it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
lazy from scipy.special import stdtrit

from cfstat import tuning
from cfstat.data import decode_labels
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array
from cfstat.estimation.intervals import compute_symmetric_interval

MIN_RATE_RATIO = 0.8  # the four-fifths rule of the Uniform Guidelines on Employee Selection Procedures (1978)


@dataclass(frozen=True, eq=False)
class ActionRates:
    """Samples of the rates, of shape (samples, worlds, actions): bootstrap replicates, or each person's own rates.

    The bootstrap cannot show the error in the world of a level with very few people, so it is compared with none.
    """

    samples: Array
    level_sizes: Array
    is_per_person: bool = False

    def compute_shortfall_statistics(self, level: float, ratio: float = MIN_RATE_RATIO) -> Array:
        """Return, in shape (worlds, worlds, actions), the evidence that the first rate is under `ratio` of the second.

        It is the contrast's t statistic divided by Bonferroni's critical value, so above 1 means shown.
        """
        contrast, margin = self._compute_contrasts(level, ratio)
        return np.asarray(contrast / (margin + 1e-12) * self._is_compared[:, :, None])

    def compute_gap_limits(self, level: float) -> Array:
        """Return, for each pair of worlds, a lower confidence limit of the largest gap in any action's rate.

        Two worlds disagree on at least that share of the decisions, so it is a lower limit of their CF metric too.
        """
        contrast, margin = self._compute_contrasts(level, 1.0)
        limits = np.maximum(np.abs(contrast) - margin, 0).max(axis=2) * self._is_compared
        return np.asarray(limits[np.triu_indices(len(limits), 1)])

    def build_table(self, schema: Schema, level: float) -> pd.DataFrame:
        """Return the table of `Fairness.by_action`."""
        rates = self._means
        shortfalls = self.compute_shortfall_statistics(level)
        gaps = self.compute_shortfall_statistics(level, 1.0)
        action, world = np.divmod(np.arange(rates.size), len(rates))
        # The comparator of each world has the highest rate among the worlds with the strongest test result against it.
        is_large = self.level_sizes >= min(tuning.MIN_CELL_SIZE, self.level_sizes.max())
        priority = rates + 2 * is_large[:, None] + 4 * (gaps > 1) + 8 * (shortfalls > 1)
        comparator = priority.argmax(axis=1)[world, action]
        errors = np.sqrt(np.einsum("wwa->wa", self._covariance))
        interval = compute_symmetric_interval(rates, errors, level, len(self.samples) - 1)
        other_rates = rates[comparator, action]
        ratio_low, ratio_high = self._compute_ratio_interval(world, comparator, action, level)
        return pd.DataFrame(
            {
                "action": decode_labels(action, schema.actions),
                "world": decode_labels(world, schema.world_labels),
                **{name: values[world, action].clip(0, 1) for name, values in interval.items()},
                "against": decode_labels(comparator, schema.world_labels),
                "ratio": np.where(other_rates > 0, rates[world, action] / (other_rates + 1e-300), 1.0),
                "ratio_low": ratio_low,
                "ratio_high": ratio_high,
                "lower": gaps[world, comparator, action] > 1,
                "under_four_fifths": shortfalls[world, comparator, action] > 1,
            }
        )

    def _compute_ratio_interval(
        self, world: Array, comparator: Array, action: Array, level: float
    ) -> tuple[Array, Array]:
        """Fieller's interval: the ratios r for which r * rate[against] - rate[world] is not shown to differ from 0."""
        numerator = self._means[world, action]
        denominator = self._means[comparator, action]
        covariance = self._get_critical_value(level) ** 2 * self._covariance
        quadratic = denominator**2 - covariance[comparator, comparator, action]
        linear = numerator * denominator - covariance[world, comparator, action]
        constant = numerator**2 - covariance[world, world, action]
        root = np.sqrt(np.maximum(linear**2 - quadratic * constant, 0))
        is_bounded = (quadratic > 0) & self._is_compared[world, comparator]
        divisor = np.where(is_bounded, quadratic, 1.0)
        low = np.where(is_bounded, np.maximum((linear - root) / divisor, 0), 0.0)
        high = np.where(is_bounded, (linear + root) / divisor, np.inf)
        is_one = (world == comparator) | (denominator == 0)
        return np.where(is_one, 1.0, low), np.where(is_one, 1.0, high)

    def _compute_contrasts(self, level: float, ratio: float) -> tuple[Array, Array]:
        """Return `ratio` times the second world's rate less the first's, and its simultaneous margin of error."""
        variances = np.einsum("wwa->wa", self._covariance)
        variance = ratio**2 * variances + variances[:, None] - 2 * ratio * self._covariance
        margin = self._get_critical_value(level) * np.sqrt(np.maximum(variance, 0))
        return ratio * self._means - self._means[:, None], margin

    def _get_critical_value(self, level: float) -> float:
        """Return the Bonferroni critical t value. Each unordered pair of worlds counts as one test per action."""
        test_count = max(self._is_compared.sum() * self.samples.shape[2] / 2, 1)
        return float(stdtrit(len(self.samples) - 1, 1 - (1 - level) / (2 * test_count)))

    @cached_property
    def _is_compared(self) -> Array:
        is_large = self.level_sizes >= tuning.MIN_CELL_SIZE
        return np.asarray(np.outer(is_large, is_large) & ~np.eye(len(is_large), dtype=bool))

    @cached_property
    def _means(self) -> Array:
        return np.asarray(self.samples.mean(axis=0).clip(0, 1))  # a difference estimator can leave the unit interval

    @cached_property
    def _covariance(self) -> Array:
        """The covariance of the estimated rates, of shape (worlds, worlds, actions)."""
        centred = self.samples - self.samples.mean(axis=0)
        divisor = max(len(centred) - 1, 1) * (len(centred) if self.is_per_person else 1)
        return np.asarray(np.einsum("sia,sja->ija", centred, centred) / divisor)
