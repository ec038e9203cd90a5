"""A decision tree, drawn from left to right."""

import numpy as np
import pandas as pd
import plotnine as p9

from cfstat.plots.palette import MUTED_COLOUR, TEXT_COLOUR
from cfstat.plots.theme import build_plot, create_scales, theme_cfstat, wrap_label


def plot_tree(table: pd.DataFrame) -> p9.ggplot:
    """Plot each branch of `table` as a line labelled with its `condition`, which ends in a split or an `action`."""
    depths, is_leaf = table["depth"].to_numpy(), table["action"].notna().to_numpy()
    parent = np.array([max((j for j in range(i) if depths[j] < depths[i]), default=-1) for i in range(len(table))])
    heights = -1.0 * np.cumsum(is_leaf)
    for i in reversed(np.flatnonzero(~is_leaf)):
        heights[i] = heights[parent == i].mean()
    fork_heights = [heights[parent == index].mean() for index in parent]
    lines = table.assign(
        y=heights, fork=fork_heights, end=depths + 1.0, text=[wrap_label(label, 24) for label in table["condition"]]
    )
    leaves = lines[is_leaf].assign(name=[wrap_label(label, 16) for label in table["action"][is_leaf]])
    max_line_count = max(text.count("\n") + 1 for text in lines["text"])
    return build_plot(
        lines,
        p9.aes("depth", "y"),
        p9.geom_segment(p9.aes(xend="depth", yend="fork"), color=MUTED_COLOUR),
        p9.geom_segment(p9.aes(xend="end", yend="y"), color=MUTED_COLOUR),
        p9.geom_text(
            p9.aes(label="text"), ha="left", va="bottom", nudge_x=0.05, nudge_y=0.04, size=9, color=TEXT_COLOUR
        ),
        p9.geom_point(p9.aes("end", color="action", shape="action"), leaves, size=4, show_legend=False),
        p9.geom_text(p9.aes("end", label="name"), leaves, ha="left", nudge_x=0.07, size=9, fontweight="bold"),
        p9.expand_limits(x=[0, depths.max() + 1.7], y=[heights.min() - 0.3, heights.max() + 0.8]),
        *create_scales(table["action"], "color", "shape"),
        theme_cfstat(2.0 * depths.max() + 3.6, (0.25 + 0.18 * max_line_count) * is_leaf.sum() + 0.4),
        p9.theme(axis_text=p9.element_blank(), axis_title=p9.element_blank(), panel_grid_major=p9.element_blank()),
    )
