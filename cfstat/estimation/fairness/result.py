"""The result types that hold a policy's CF metrics."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cfstat.core.errors import require_choice
from cfstat.core.results import TIDY_COLUMNS, Estimate
from cfstat.data import decode_labels
from cfstat.data.schema import Label, Schema
lazy from cfstat.plots import results


@dataclass(frozen=True, eq=False, repr=False)
class Disagreement(Estimate):
    """The share of decisions that differ between two worlds, for the pair of levels where it is largest.

    Attributes
    ----------
    pair : tuple
        The two levels that give the maximum.
    by_pair, by_time, by_group : DataFrame
        The share for each pair of levels, at each step since entry, and among the people of each observed group.
        `by_time` also has `simultaneous_low`, a lower limit that holds for all steps at once.
    by_period : DataFrame
        As `by_time`, for each calendar period from its `start`. It is empty unless people enter at different times.
    floor : float
        What the estimate would be on this table if z affected nothing, from the evaluation model's error alone. An
        estimate cannot be told from its floor if its interval starts at 0. In an environment it is 0.
    plug_in : float
        The share under the evaluation model's single best fit. It leaves out that fit's error, and is not an estimate.
    """

    pair: tuple[Label, Label]
    by_pair: pd.DataFrame
    by_time: pd.DataFrame
    by_period: pd.DataFrame
    by_group: pd.DataFrame
    floor: float
    plug_in: float

    def plot(self, name: str = "time") -> Any:
        """Plot the share by "time", by "pair" of levels or by observed "group", as a plotnine object."""
        require_choice("name", name, ("time", "pair", "group"))
        return results.plot_cf_metric(getattr(self, f"by_{name}"), name)


@dataclass(frozen=True, eq=False, repr=False)
class Fairness(Disagreement):
    """A policy's CF metric, in which all worlds share the factual past actions, with its cumulative counterpart.

    It has the attributes of a `Disagreement` too.

    Attributes
    ----------
    cumulative : Disagreement
        The share of decisions that differ when each world follows its own earlier actions. A decision that lasts
        counts here for as long as it lasts. With one decision a person it equals the CF metric.
    by_action : DataFrame
        Each action's rate in each cumulative `world`, were everyone of that level; its `ratio` to the rate in the
        world that it is set `against`, from `ratio_low` to `ratio_high`; and whether it is shown to be `lower`, and
        `under_four_fifths` of it. The ratio's interval allows for all such comparisons.
    constant : bool
        Whether the policy's probabilities were the same for everyone in every world, which makes both metrics 0.
    """

    cumulative: Disagreement
    by_action: pd.DataFrame
    constant: bool
    _list_flips: Callable[[], pd.DataFrame]
    _estimate_paths: Callable[[tuple[Label, Label]], pd.DataFrame]

    @cached_property
    def by_path(self) -> pd.DataFrame:
        """On data, for the `pair`: the share of decisions that change by each `path`, with its interval.

        "direct" gives the policy the other level, with unchanged states. A state's row gives that state its
        values from the other world, and rebuilds all that follows from it. The parts need not add up to the metric.
        """
        return self._estimate_paths(self.pair)

    def flips(self) -> pd.DataFrame:
        """List the decisions that might have been different, likeliest first. These are people's own rows.

        Returns
        -------
        DataFrame
            id, t, the person's `group`, the other `world`, the policy's `decision` and its `decision_in_world`, and
            the `probability` that they differ, over refits of the evaluation model.
        """
        return self._list_flips()

    @property
    def shortfalls(self) -> pd.DataFrame:
        """The rows of `by_action` that break the four-fifths rule, the worst first, with the other world's rate."""
        return select_rate_gaps(self.by_action, "under_four_fifths")

    @property
    def max_estimate(self) -> float:
        """The greater of the CF metric's estimate and the cumulative metric's."""
        return max(self.estimate, self.cumulative.estimate)

    def _format_summary_lines(self) -> list[str]:
        lines = super()._format_summary_lines()
        if self.constant:
            return [*lines, "It is 0 because the policy treats everyone alike, whatever their states."]
        if self.floor:
            lines.append(f"Its floor, which estimation error alone would give, is {self.floor:.3g}.")
        if self.cumulative.numbers() != self.numbers():
            lines.append(
                f"When each world follows its own earlier actions, it is {self.cumulative.estimate:.4g} "
                f"({self.cumulative.conf_low:.4g} to {self.cumulative.conf_high:.4g})."
            )
        worst = select_headline_metric(self, 0.0)
        if worst.conf_low > 0:
            lines.append(f"It is largest between {worst.pair[0]!r} and {worst.pair[1]!r}.")
        elif worst.conf_high > 0:
            lines.append("These data do not show that any decision would change.")
        return [*lines, *map(describe_rate_gap, self.shortfalls.itertuples())]


class Breakdowns(NamedTuple):
    """One metric's estimates with their intervals, indexed by pair of levels, step, start time and level code."""

    total: pd.Series
    by_pair: pd.DataFrame
    by_time: pd.DataFrame
    by_period: pd.DataFrame
    by_group: pd.DataFrame


def build_disagreement(
    tables: Breakdowns, schema: Schema, *, term: str, level: float, method: str, floor: float, plug_in: float
) -> Disagreement:
    """Return the metric with its breakdowns under the labels of `schema`."""
    first, second = np.triu_indices(len(schema.levels), 1)
    pairs = pd.DataFrame({"level": first, "other_level": second}).apply(decode_labels, args=(schema.world_labels,))
    worst = int(tables.by_pair["estimate"].to_numpy().argmax())
    by_group = tables.by_group.reset_index(drop=True)
    by_group.insert(0, "group", decode_labels(tables.by_group.index.to_numpy(), schema.world_labels))
    by_period = tables.by_period.reset_index(drop=True)
    by_period.insert(0, "start", schema.time_index.decode_times(tables.by_period.index.to_numpy(float)))
    numbers: dict[str, Any] = {name: float(tables.total[name]) for name in TIDY_COLUMNS[1:]}
    return Disagreement(
        term=term,
        level=level,
        method=method,
        pair=(schema.world_labels[first[worst]], schema.world_labels[second[worst]]),
        by_pair=pairs.join(tables.by_pair),
        by_time=tables.by_time.reset_index(names="step"),
        by_period=by_period,
        by_group=by_group,
        floor=floor,
        plug_in=plug_in,
        **numbers,
    )


def select_headline_metric(fairness: Fairness, tolerance: float) -> Disagreement:
    """Return the published metric, unless the cumulative one is clearly larger or lies further beyond `tolerance`."""
    cumulative = fairness.cumulative
    is_decisive = (
        fairness.conf_high <= tolerance < cumulative.conf_high or fairness.conf_low <= tolerance < cumulative.conf_low
    )
    return cumulative if is_decisive or cumulative.conf_low > fairness.conf_high else fairness


def select_rate_gaps(by_action: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return the rows of `by_action` in which `column` is True, lowest ratio first, with `other_rate` added."""
    others = by_action[["action", "world", "estimate"]].set_axis(["action", "against", "other_rate"], axis=1)
    return by_action[by_action[column]].merge(others).sort_values("ratio", kind="stable", ignore_index=True)


def describe_rate_gap(row: Any) -> str:
    """Describe a row of `select_rate_gaps` in a sentence."""
    finding = "under four fifths" if row.under_four_fifths else "a real gap"
    return (
        f"The action {row.action!r} gets {row.estimate:.1%} of the decisions in the world of {row.world!r} and "
        f"{row.other_rate:.1%} in that of {row.against!r}: a ratio of {row.ratio:.2f} ({row.ratio_low:.2f} to "
        f"{row.ratio_high:.2f}), which is shown to be {finding}."
    )
