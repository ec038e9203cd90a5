"""The one theme, and the scales and facets that every figure shares."""

import math
import re
import textwrap
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import plotnine as p9
lazy from matplotlib.ticker import MaxNLocator

from cfstat.plots.palette import GRID_COLOUR, MUTED_COLOUR, TEXT_COLOUR, assign_marker_styles

FONT_FAMILY = "DejaVu Sans"  # matplotlib ships it, so the layout is the same on every machine
LABEL_FONT_SIZE = 8.5
TITLE_FONT_SIZE = 9
TEXT_SETTINGS = {"text.parse_math": False, "text.usetex": False}
_UNPRINTABLE = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


class theme_cfstat(p9.theme_minimal):
    """A minimal theme that disables mathtext in labels. `width` and `height` are in inches."""

    def __init__(self, width: float = 6.4, height: float = 3.6) -> None:
        super().__init__(base_size=9.5, base_family=FONT_FAMILY)
        self += p9.theme(
            figure_size=(width, height),
            text=p9.element_text(color=TEXT_COLOUR),
            axis_text=p9.element_text(color=MUTED_COLOUR, size=LABEL_FONT_SIZE),
            axis_title=p9.element_text(color=MUTED_COLOUR, size=TITLE_FONT_SIZE),
            axis_ticks=p9.element_blank(),
            panel_grid_major=p9.element_line(color=GRID_COLOUR, size=0.7),
            panel_grid_minor=p9.element_blank(),
            strip_text=p9.element_text(size=9, weight="bold"),
            legend_key=p9.element_blank(),
            plot_background=p9.element_rect(fill="white", color="white"),
            plot_margin=0.015,
            plot_margin_right=0.035,
        )
        self._rcParams.update(TEXT_SETTINGS)


def wrap_label(label: object, column_count: int = 22) -> str:
    """Wrap `label` to `column_count` columns. A full-width character counts as two."""
    lines = []
    for part in str(label).split("\n"):
        text = _UNPRINTABLE.sub(" ", part)
        wide_count = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
        lines += textwrap.wrap(text, max(column_count * len(text) // max(len(text) + wide_count, 1), 1))
    return "\n".join(lines)


def wrap_labels(labels: Iterable[object]) -> list[str]:
    """Wrap each of `labels` to the default width."""
    return [wrap_label(label) for label in labels]


def format_percentages(shares: Iterable[float]) -> list[str]:
    """Format `shares` as percentages."""
    return [f"{100 * share:g}%" for share in np.round(list(shares), 9)]


def compute_integer_breaks(limits: tuple[float, float]) -> list[int]:
    """Return integer axis breaks that span `limits`."""
    return sorted({round(tick) for tick in MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]).tick_values(*limits)})


def create_axis(axis_name: str, title: str, **options: Any) -> Any:
    """Return the continuous scale of "x" or "y", without minor breaks, which are slow even if not drawn."""
    scale = p9.scale_x_continuous if axis_name == "x" else p9.scale_y_continuous
    return scale(name=title, minor_breaks=False, **options)


def create_percent_axis(axis_name: str, title: str, min_upper_limit: float = 0.01) -> Any:
    """Return a scale in per cent that covers at least 0 to `min_upper_limit`."""
    return create_axis(
        axis_name,
        title,
        labels=format_percentages,
        limits=lambda limits: (min(limits[0], 0.0), max(limits[1], min_upper_limit)),
    )


def build_plot(table: pd.DataFrame, mapping: p9.aes, *components: Any) -> p9.ggplot:
    """Return a ggplot with `components` added in place, since `+` would copy the plot each time."""
    plot = p9.ggplot(table, mapping)
    plot += list(components)
    return plot


def create_scales(column: pd.Series, *aesthetics: str) -> list[Any]:
    """Return manual scales for `aesthetics` ("color", "fill", "shape") from the marks of a Categorical `column`."""
    marks_by_label = assign_marker_styles(str(column.name), column.cat.categories)
    present = list(column.cat.remove_unused_categories().cat.categories)
    return [
        getattr(p9, f"scale_{aesthetic}_manual")(
            values=[
                marks_by_label[label].shape if aesthetic == "shape" else marks_by_label[label].colour
                for label in present
            ],
            limits=present,
            labels=wrap_labels,
            name=str(column.name),
        )
        for aesthetic in aesthetics
    ]


def create_layout(table: pd.DataFrame, height: float = 2.9, max_columns: int = 3, scales: Any = "free") -> list[Any]:
    """Return the theme and, if `table` has a `panel` column, its facets. `height` is in inches per panel row."""
    if "panel" not in table:
        return [theme_cfstat(6.8, height)]
    panel_count = table["panel"].nunique()
    column_count = 2 if panel_count == 4 else min(panel_count, max_columns)
    labeller: Any = p9.labeller(cols=lambda label: wrap_label(label, 36))
    return [
        p9.facet_wrap("panel", ncol=column_count, scales=scales, labeller=labeller),
        theme_cfstat(
            1.8 + max(10.2 / max_columns * column_count, 5),
            (height - 0.3) * math.ceil(panel_count / column_count) + 0.3,
        ),
    ]
