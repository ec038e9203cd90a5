"""Figure specifications: a table with its panel column, and the name of the function that plots it."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import pandas as pd

from cfstat.core.errors import DataError

# Drawing temporarily changes the process-wide settings of matplotlib, pandas and warnings.
DRAWING_LOCK = threading.RLock()
CF_AXIS_TITLE = "Decisions that would change"
_MAX_RESPONSES = 4


@dataclass(frozen=True, eq=False)
class FigureSpecification:
    """`plot_function` names a function of `cfstat.plots`, so that plotnine loads only when something is drawn."""

    table: pd.DataFrame
    plot_function: str
    legend_column: str  # the column that is mapped to colour
    options: dict[str, Any] = field(default_factory=dict)
    note: str = ""  # describes omitted rows or panels
    is_wide: bool = False  # whether at most two panels may stand side by side

    def plot(self, panel: str | None = None) -> Any:
        """Return the plotnine object of all panels, or only of the one titled `panel`."""
        if self.table.empty:
            raise DataError(
                "There is nothing to draw: this figure does not apply, or its cells have too few people to report."
            )
        module, function = self.plot_function.split(".")
        table = self.table if panel is None else self.table[self.table["panel"] == panel]
        return getattr(import_module(f"cfstat.plots.{module}"), function)(table, **self.options)

    @property
    def panels(self) -> list[str]:
        return list(self.table["panel"].cat.remove_unused_categories().cat.categories) if "panel" in self.table else []


def to_categorical(values: Iterable[Any], order: Sequence[Any] | None = None) -> pd.Categorical:
    """Return `values` as a Categorical of strings in `order`, by default that of first appearance.

    A value that is not in `order` is missing.
    """
    values = list(values)
    labels = list(dict.fromkeys(values if order is None else order))
    texts = [str(label) for label in labels]
    if len(set(texts)) < len(texts):  # such as 1 beside "1"
        texts = [repr(label) for label in labels]
    codes = {label: code for code, label in enumerate(labels)}
    return pd.Categorical.from_codes([codes.get(value, -1) for value in values], texts)


def build_interval_figure(
    table: pd.DataFrame, row: str, colour: str, title: str, note: str = "", **options: Any
) -> FigureSpecification:
    """Return the specification of an `estimates.intervals` plot, with `note` as the remark for its caption."""
    options |= {"row": row, "colour": colour, "title": title}
    wide = any(len(label) > 10 for label in table[row].cat.categories)
    return FigureSpecification(table, "estimates.plot_intervals", colour, options, note, wide)


def format_pair_labels(table: pd.DataFrame) -> list[str]:
    """Return the axis label of each row's `level` and `other_level`, on two lines if it is long."""
    pairs = [(str(level), f"vs {other}") for level, other in zip(table["level"], table["other_level"])]
    return [(" " if len("".join(pair)) < 20 else "\n").join(pair) for pair in pairs]


def build_residual_figure(table: pd.DataFrame) -> FigureSpecification:
    """Return the specification of the plot of the binned residuals in `table`."""
    table, note = select_worst_responses(table, table)
    return FigureSpecification(
        table.assign(panel=to_categorical(table["panel"])), "models.plot_residuals", "response", note=note
    )


def build_loss_figure(table: pd.DataFrame, panels: Iterable[str]) -> FigureSpecification:
    """Return the specification of the loss curves in `table`. `panels` gives each row's panel title."""
    long_table = (
        table.assign(panel=to_categorical(panels)).melt(["panel", "epoch"], ["training", "validation"], "loss").dropna()
    )
    return FigureSpecification(
        long_table.assign(loss=to_categorical(long_table["loss"], ["training", "validation"])),
        "models.plot_losses",
        "loss",
    )


def select_worst_responses(table: pd.DataFrame, binned: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """Return the rows of `table` for the responses whose `binned` residuals deviate most, and a caption note."""
    tested = binned[binned["panel"] != "Normal Q-Q"]
    excess = pd.concat([tested["conf_low"] - tested["expected"], tested["expected"] - tested["conf_high"]], axis=1)
    max_excess = excess.max(axis=1).groupby(tested["response"], sort=False).max()
    selected = max_excess.index[max_excess.index.isin(max_excess.astype(float).nlargest(_MAX_RESPONSES).index)]
    note = f"Of {len(max_excess)} responses, the {len(selected)} that depart most are drawn." * (
        len(selected) < len(max_excess)
    )
    return table.assign(response=to_categorical(table["response"], list(selected))).dropna(subset="response"), note
