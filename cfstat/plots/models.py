"""Figures of fitted models."""

import pandas as pd
import plotnine as p9

from cfstat.plots.series import geom_series
from cfstat.plots.theme import build_plot, compute_integer_breaks, create_axis, create_layout, create_scales

# For each panel: the axes' titles, and the minimum range of y, so that noise is not magnified into a pattern.
_RESIDUAL_PANELS = {
    "Against fitted values": ("Percentile of the fitted value", "Mean residual", (-0.4, 0.4)),
    "Against the state before": ("Percentile of the state", "Mean residual", (-0.4, 0.4)),
    "Scale-location": ("Percentile of the fitted value", "Relative spread", (0.6, 1.4)),
    "Normal Q-Q": ("Normal quantile", "Residual quantile", (-2, 2)),
    "Over time": ("Steps since entry", "Mean residual", (-0.4, 0.4)),
    "Autocorrelation": ("Lag, in steps", "Correlation", (-0.3, 0.3)),
}


def plot_residuals(table: pd.DataFrame) -> p9.ggplot:
    """Plot binned residuals: for each `panel` and `response`, the `estimate` and the `expected` value at `x`."""
    settings = [_RESIDUAL_PANELS[panel] for panel in table["panel"]]
    lower, upper = zip(*(y_range for *_, y_range in settings))
    x_title, y_title = settings[0][:2] if len(set(settings)) == 1 else ("Percentile, quantile, step or lag", "Residual")
    return build_plot(
        table.assign(lower=lower, upper=upper),
        p9.aes("x", "estimate", color="response", shape="response", ymin="conf_low", ymax="conf_high"),
        geom_series(p9.aes(yintercept="expected", lower="lower", upper="upper"), joined=True),
        create_axis("x", x_title, breaks=compute_integer_breaks),
        create_axis("y", y_title),
        *create_scales(table["response"], "color", "shape"),
        *create_layout(table, 2.4),
    )


def plot_losses(table: pd.DataFrame) -> p9.ggplot:
    """Plot the `value` of each `loss` by `epoch`, with a `panel` for each network."""
    return build_plot(
        table,
        p9.aes("epoch", "value", color="loss", shape="loss"),
        geom_series(joined=True),
        create_axis("x", "Epoch", breaks=compute_integer_breaks),
        create_axis("y", "Loss"),
        *create_scales(table["loss"], "color", "shape"),
        *create_layout(table, 2.4),
    )
