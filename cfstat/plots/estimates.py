"""Estimates with their intervals. Tables have tidy columns, and their labels are Categoricals."""

from typing import Any

import numpy as np
import pandas as pd
import plotnine as p9

from cfstat.plots.figure import CF_AXIS_TITLE
from cfstat.plots.palette import MUTED_COLOUR, ROW_SEPARATOR_COLOUR
from cfstat.plots.series import geom_series
from cfstat.plots.theme import (
    build_plot,
    compute_integer_breaks,
    create_axis,
    create_layout,
    create_percent_axis,
    create_scales,
    wrap_label,
)


def _map_constants(**constants: float | None) -> dict[str, Any]:
    """Return the aesthetics among `constants` that are not None."""
    return {name: float(value) for name, value in constants.items() if value is not None}


def plot_tradeoff(table: pd.DataFrame, tolerance: float) -> p9.ggplot:
    """Plot `value` against `cf_metric` for each `policy`, with intervals from their `_low` and `_high` columns."""
    return build_plot(
        table,
        p9.aes("cf_metric", "value", color="policy", shape="policy"),
        geom_series(
            p9.aes(
                xmin="cf_metric_low",
                xmax="cf_metric_high",
                ymin="value_low",
                ymax="value_high",
                **_map_constants(xend=tolerance),
            ),
            size=3.4,
        ),
        create_percent_axis("x", f"{CF_AXIS_TITLE} (CF metric)"),
        create_axis("y", "Value"),
        *create_scales(table["policy"], "color", "shape"),
        *create_layout(table, 3.1),
    )


def plot_frontier(table: pd.DataFrame, tolerance: float) -> p9.ggplot:
    """Plot as `plot_tradeoff` does, with a line through the rows whose `tolerance` column is not missing."""
    plot, bounded_rules = plot_tradeoff(table, tolerance), table.dropna(subset="tolerance").sort_values("cf_metric")
    plot += p9.geom_path(
        p9.aes("cf_metric", "value"), bounded_rules, inherit_aes=False, color=MUTED_COLOUR, linetype="dashed", size=0.45
    )
    return plot


def plot_over_time(table: pd.DataFrame, tolerance: float | None = None) -> p9.ggplot:
    """Plot the CF metric at each `step` for each `policy`. Without a `tolerance`, there is no band and no legend."""
    return build_plot(
        table,
        p9.aes("step", "estimate", color="policy", shape="policy"),
        geom_series(
            p9.aes(ymin="conf_low", ymax="conf_high", **_map_constants(yend=tolerance)),
            joined=True,
            show_legend=tolerance is not None,
        ),
        create_axis("x", "Steps since entry", breaks=compute_integer_breaks),
        create_percent_axis("y", CF_AXIS_TITLE),
        *create_scales(table["policy"], "color", "shape"),
        *create_layout(table),
    )


def plot_error_curve(table: pd.DataFrame, tolerance: float) -> p9.ggplot:
    """Plot the `least` and `greatest` CF metric of each `policy` against the `error` in the effect of z."""
    ticks = np.array([0, 0.05, 0.2, 0.5, 1, 2])  # on a square-root scale, since small errors matter most
    return build_plot(
        table.assign(root=np.sqrt(table["error"])),
        p9.aes("root", "greatest", color="policy", shape="policy"),
        geom_series(
            p9.aes(y="least", yend=float(tolerance)), joined=True, linetype="dotted", shape="none", show_legend=False
        ),
        geom_series(joined=True),
        create_axis(
            "x",
            "Error in the group’s effect (SDs a step)",
            breaks=np.sqrt(ticks),
            labels=[f"{tick:g}" for tick in ticks],
        ),
        create_percent_axis("y", CF_AXIS_TITLE),
        *create_scales(table["policy"], "color", "shape"),
        *create_layout(table),
    )


def plot_intervals(
    table: pd.DataFrame,
    row: str,
    colour: str,
    title: str,
    *,
    shares: bool = False,
    tolerance: float | None = None,
    reference: float | None = None,
    dodge: bool = True,
) -> p9.ggplot:
    """Plot a point and an interval for each label of the column `row`, top to bottom, dodged by the column `colour`.

    `title` names the x axis, which is in per cent if `shares`. `tolerance` adds a band and `reference` a vertical line.
    """
    rows, series = (table[name].cat.remove_unused_categories().cat for name in (row, colour))
    labels, dodge = [wrap_label(label, 28) for label in rows.categories], dodge and row != colour
    series_count = len(series.categories) if dodge else 1
    offset = (series.codes - (series_count - 1) / 2) * min(0.75 / series_count, 0.22) * dodge
    row_height = max(0.15 * max(label.count("\n") + 1 for label in labels), 0.095 * series_count) + 0.13
    row_positions = -np.arange(len(labels) + 1)
    return build_plot(
        table.assign(position=-(rows.codes + offset)),
        p9.aes("estimate", "position", color=colour, shape=colour),
        geom_series(
            p9.aes(xmin="conf_low", xmax="conf_high", **_map_constants(xend=tolerance, xintercept=reference)),
            size=2,
            show_legend=dodge,
        ),
        create_percent_axis("x", title) if shares else create_axis("x", title),
        p9.scale_y_continuous(
            breaks=list(row_positions[:-1]),
            labels=labels,
            minor_breaks=list(row_positions + 0.5),
            limits=(row_positions[-1] + 0.5, 0.5),
            expand=(0, 0.02),
        ),
        p9.labs(y=""),
        *create_scales(table[colour], "color", "shape"),
        *create_layout(table, max(0.6 + row_height * len(labels), 1.7), 2, "free_x"),
        p9.theme(
            panel_grid_major_y=p9.element_blank(),
            panel_grid_minor_y=p9.element_line(color=ROW_SEPARATOR_COLOUR, size=0.7),
        ),
    )
