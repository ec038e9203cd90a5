"""One geom for lines, bands, intervals, points and reference marks, since plotnine's cost is per layer and group."""

from typing import Any

import numpy as np
import pandas as pd
import plotnine as p9
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle

from cfstat.plots.palette import MUTED_COLOUR

_MAX_MARKERS = 30  # markers on one line; more would hide the line
_OPTIONAL_AESTHETICS = {"xmin", "xmax", "ymin", "ymax", "xend", "yend", "xintercept", "yintercept", "lower", "upper"}
_REFERENCE_STYLE: dict[str, Any] = {"color": MUTED_COLOUR, "linewidth": 0.8, "linestyle": "dashed"}


class _PassThroughStat(p9.stat_identity):
    """The identity stat without its split and concatenation by panel."""

    def compute_layer(self, data: pd.DataFrame, layout: Any) -> pd.DataFrame:
        return data


class geom_series(p9.geom_point):
    """Points, with intervals from `xmin` to `xmax` and from `ymin` to `ymax`.

    With `joined`, a line connects each group's points, and its intervals form a band. Other optional aesthetics apply
    to the whole panel: `xend` or `yend` is the upper edge of the tolerance band, `xintercept` is a vertical reference
    line, `yintercept` is the height of a straight reference line at each x, and `lower` and `upper` extend the y axis.
    """

    DEFAULT_AES = p9.geom_point.DEFAULT_AES | {"size": 1.3, "weight": 1.3, "linetype": "solid"}
    DEFAULT_PARAMS = p9.geom_point.DEFAULT_PARAMS | {"joined": False, "stat": _PassThroughStat}

    @classmethod
    def aesthetics(cls) -> set[str]:
        return super().aesthetics() | _OPTIONAL_AESTHETICS

    def draw_panel(self, data: pd.DataFrame, panel_params: Any, coord: Any, ax: Any) -> None:
        is_flipped = isinstance(coord, p9.coord_flip)
        if is_flipped:
            data = coord.transform(data, panel_params)
        order = np.argsort(data["x"].to_numpy(), kind="stable")
        columns = {name: column.to_numpy()[order] for name, column in data.items()}
        self._draw_references(columns, ax)
        for group in np.unique(columns["group"]):
            is_member = columns["group"] == group
            self._draw_series({name: column[is_member] for name, column in columns.items()}, ax)

    def _draw_references(self, columns: dict[str, Any], ax: Any) -> None:
        """Draw the tolerance band and the reference lines of one panel, whose `columns` are sorted by x."""
        zorder = self.params["zorder"] - 0.1
        band_style: dict[str, Any] = {"facecolor": "#3fa775", "alpha": 0.17, "linewidth": 0, "zorder": zorder}
        # The band starts at -1, which is below the axis of any share.
        if "xend" in columns:
            ax.add_artist(
                Rectangle((-1, 0), 1 + columns["xend"][0], 1, transform=ax.get_xaxis_transform(), **band_style)
            )
        if "yend" in columns:
            ax.add_artist(
                Rectangle((0, -1), 1, 1 + columns["yend"][0], transform=ax.get_yaxis_transform(), **band_style)
            )
        if "xintercept" in columns:
            x = columns["xintercept"][[0, 0]]
            ax.add_artist(Line2D(x, [0, 1], transform=ax.get_xaxis_transform(), zorder=zorder, **_REFERENCE_STYLE))
        if "yintercept" in columns:
            ends = [0, -1]
            ax.add_artist(Line2D(columns["x"][ends], columns["yintercept"][ends], zorder=zorder, **_REFERENCE_STYLE))

    def _draw_series(self, series: dict[str, Any], ax: Any) -> None:
        """Draw the intervals, the line and the markers of one group, whose columns are in `series`."""
        x, y = series["x"], series["y"]
        colour = series["color"][0]
        line_width = series["weight"][0]
        zorder = self.params["zorder"]
        is_joined = self.params["joined"] and len(x) > 1
        for low_names, high_names in ((("xmin", "y"), ("xmax", "y")), (("x", "ymin"), ("x", "ymax"))):
            if not series.keys() >= {*low_names, *high_names}:
                continue
            low, high = (np.column_stack([series[name] for name in names]) for names in (low_names, high_names))
            if is_joined:
                collection: Any = PolyCollection([np.vstack([low, high[::-1]])], facecolors=colour, alpha=0.13)
            else:
                collection = LineCollection(list(np.stack([low, high], axis=1)), colors=colour, linewidths=line_width)
            collection.set_zorder(zorder)
            ax.add_collection(collection, autolim=False)
        line = Line2D(
            x,
            y,
            color=colour,
            linewidth=line_width,
            linestyle=series["linetype"][0] if is_joined else "none",
            marker="none" if is_joined and len(x) > _MAX_MARKERS else series["shape"][0],
            markersize=2 * series["size"][0] + 1.4,
            markeredgewidth=0,
            zorder=zorder + 0.5,
        )
        ax.add_artist(line)
