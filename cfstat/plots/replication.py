"""The panels of the replication study."""

import pandas as pd
import plotnine as p9

from cfstat.plots.theme import build_plot, create_scales, theme_cfstat


def plot_replication_panel(table: pd.DataFrame, x_column: str, y_title: str) -> p9.ggplot:
    """Plot each `policy`'s `mean` and band against `x_column`, with the fair policy's `published` mean dashed."""
    breaks = sorted(table[x_column].unique())
    by_size = x_column == "people"
    return build_plot(
        table,
        p9.aes(x_column, "mean", color="policy"),
        p9.geom_ribbon(p9.aes(ymin="quantile_low", ymax="quantile_high", fill="policy"), alpha=0.15, color=None),
        p9.geom_line(size=0.7),
        p9.geom_point(p9.aes(shape="policy"), size=1.8),
        *create_scales(table["policy"], "color", "fill", "shape"),
        p9.geom_line(p9.aes(y="published"), table[table["policy"] == "fair"], linetype="dashed", size=0.5),
        (p9.scale_x_log10 if by_size else p9.scale_x_continuous)(breaks=breaks, labels=[f"{x:,g}" for x in breaks]),
        p9.labs(x="People in the training data" if by_size else "Strength of the group's effect, δ", y=y_title),
        theme_cfstat(4.8, 3.1),
        p9.theme(legend_position="none"),
    )
