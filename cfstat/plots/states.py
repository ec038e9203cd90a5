"""Figures over the states and the actions."""

import numpy as np
import pandas as pd
import plotnine as p9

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


def _get_break_options(values: pd.Series) -> dict[str, object]:
    """Return the scale options that restrict the breaks to integers if all `values` are integers."""
    return {"breaks": compute_integer_breaks} if (values % 1 == 0).all() else {}


def plot_action_curves(table: pd.DataFrame) -> p9.ggplot:
    """Plot the `share` of decisions that each `policy` gives to an action, against a state's `value`."""
    return build_plot(
        table,
        p9.aes("value", "share", color="policy", shape="policy"),
        geom_series(joined=True),
        create_axis("x", "State", **_get_break_options(table["value"])),
        create_percent_axis("y", "Share of decisions", 1.0),
        *create_scales(table["policy"], "color", "shape"),
        *create_layout(table, 2.6),
    )


def plot_distributions(table: pd.DataFrame, title: str = "State") -> p9.ggplot:
    """Plot the `share` of each `group` in the bin at each `value`. An optional column `top` extends the y axis."""
    return build_plot(
        table,
        p9.aes("value", "share", color="group", shape="group"),
        geom_series(joined=True),
        create_axis("x", title, **_get_break_options(table["value"])),
        create_percent_axis("y", "Share of the group’s rows", table["top"].max() if "top" in table else 0.0),
        *create_scales(table["group"], "color", "shape"),
        *create_layout(table, 2.5, 2),
    )


def plot_paths(table: pd.DataFrame) -> p9.ggplot:
    """Plot a `state`'s `value` by `step` and `world`, bold where `factual`. One state's axis spans `min` to `max`."""
    limits = (table["min"].min(), table["max"].max()) if table["state"].nunique() == 1 else None
    is_factual = table["factual"].to_numpy(bool)
    styles = {"linetype": np.where(is_factual, "solid", "dashed"), "weight": np.where(is_factual, 2.2, 1.0)}
    return build_plot(
        table.assign(**styles),
        p9.aes("step", "value", color="world", shape="world", linetype="linetype", weight="weight"),
        geom_series(joined=True),
        p9.scale_linetype_identity(),
        create_axis("x", "Steps since entry", breaks=compute_integer_breaks),
        create_axis("y", "State", limits=limits, **_get_break_options(table["value"])),
        *create_scales(table["world"], "color", "shape"),
        *create_layout(table, 2.3),
    )


def plot_action_shares(table: pd.DataFrame) -> p9.ggplot:
    """Plot a bar for the `share` of each `action`."""
    labels = [wrap_label(label, 24) for label in table["action"].cat.categories]
    return build_plot(
        table,
        p9.aes("action", "share"),
        p9.geom_col(fill="#0072B2", width=0.6),
        p9.scale_x_discrete(labels=labels),
        create_percent_axis("y", "Share of the training table’s decisions"),
        p9.coord_flip(),
        p9.labs(x=""),
        *create_layout(table, 1 + len(labels) * (0.2 + 0.16 * max(label.count("\n") + 1 for label in labels))),
    )
