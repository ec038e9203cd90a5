"""Rendering of one panel for an HTML page, which supplies the legend and the title itself.

Most of the time of a general ggplot goes to matplotlib's ticks, to theming them, and to measuring them for the layout.
A page panel always has two continuous axes and one style, so its facet draws the grid and the labels directly.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import plotnine as p9
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.textpath import text_to_path
from plotnine.facets.layout import Layout
from plotnine.iapi import layout_details

from cfstat.plots.palette import GRID_COLOUR, MUTED_COLOUR, ROW_SEPARATOR_COLOUR
from cfstat.plots.svg import Image, encode_figure, use_svg_settings
from cfstat.plots.theme import FONT_FAMILY, LABEL_FONT_SIZE, TEXT_SETTINGS, TITLE_FONT_SIZE

# Lengths are in points.
_POINTS_PER_INCH = 72
_MARGIN = 4.0
_LABEL_PADDING = 3.0
_TITLE_HEIGHT = 15.0
_SINGLE_PANEL = layout_details(
    panel_index=0, panel=1, row=1, col=1, scale_x=1, scale_y=1, axis_x=True, axis_y=True, variables={}, nrow=1, ncol=1
)


def render_panel(plot: p9.ggplot, width: float) -> Image:
    """Draw `plot`, which has one panel and is modified, as an SVG image of `width` inches and the plot's height."""
    size = width, plot.theme.getp("figure_size")[1]
    plot += _PanelFacet(shrink=False)
    plot += p9.theme(complete=True, figure_size=size, legend_position="none", panel_border=p9.element_blank())
    plot += p9.guides(color="none", shape="none")
    plot.layout = _ContinuousLayout()
    with use_svg_settings(TEXT_SETTINGS):
        figure = plot.draw()
        figure.set_layout_engine("none")
        figure.set_facecolor("white")
        figure.texts.clear()  # plotnine's axis titles, which its layout engine would position
        return encode_figure(figure, size)


class _ContinuousLayout(Layout):
    """The layout of one panel whose layers keep their positions, on continuous scales that contain all the data."""

    _is_trained = False

    def train_position(self, layers: Any, scales: Any) -> None:
        """Train the position scales once. plotnine asks again after stats and position adjustments."""
        if not self._is_trained:
            super().train_position(layers, scales)
            self._is_trained = True

    def get_details(self) -> list[layout_details]:
        return [_SINGLE_PANEL]

    def map_position(self, layers: Any) -> None:
        """Leave the positions of `layers` unchanged, since such scales map each value to itself."""


class _PanelFacet(p9.facet_null):
    """A single panel that draws its grid, tick labels and axis titles as plain artists, and sets its own margins."""

    def set_limits_breaks_and_labels(self, panel_params: Any, ax: Any) -> None:
        x, y = panel_params.x, panel_params.y
        ax.set_axis_off()
        ax.set_xlim(x.range)
        ax.set_ylim(y.range)
        figure_size = np.multiply(self.theme.getp("figure_size"), _POINTS_PER_INCH)
        label_width = max(map(_measure_width, y.labels), default=0.0)
        overhang = max(map(_measure_width, x.labels), default=0.0) / 2
        left = _MARGIN + max(_TITLE_HEIGHT * bool(y.name) + label_width + _LABEL_PADDING, overhang)
        bottom = _MARGIN + _TITLE_HEIGHT + LABEL_FONT_SIZE + _LABEL_PADDING
        width, height = figure_size - (left + _MARGIN + overhang / 2, bottom + _MARGIN)
        ax.set_position(np.array([left, bottom, width, height]) / np.tile(figure_size, 2))

        _draw_grid(ax, x.breaks, "x", GRID_COLOUR)
        if len(y.minor_breaks):  # each row is a category, and the minor breaks separate the rows
            _draw_grid(ax, y.minor_breaks, "y", ROW_SEPARATOR_COLOUR)
        else:
            _draw_grid(ax, y.breaks, "y", GRID_COLOUR)

        def add_text(text: str, position: tuple[float, float], font_size: float, **alignment: Any) -> None:
            font = _get_font(font_size)
            left_share, bottom_share = position / figure_size
            self.figure.add_artist(
                Text(left_share, bottom_share, text, color=MUTED_COLOUR, fontproperties=font, **alignment)
            )

        for offset, label in zip(np.interp(x.breaks, x.range, (0, width)), x.labels):
            add_text(label, (left + offset, bottom - _LABEL_PADDING), LABEL_FONT_SIZE, ha="center", va="top")
        for offset, label in zip(np.interp(y.breaks, y.range, (0, height)), y.labels):
            add_text(label, (left - _LABEL_PADDING, bottom + offset), LABEL_FONT_SIZE, ha="right", va="center")
        add_text(x.name, (left + width / 2, _MARGIN), TITLE_FONT_SIZE, ha="center", va="bottom")
        if y.name:
            rotation = {"rotation": 90, "rotation_mode": "anchor"}
            add_text(y.name, (_MARGIN, bottom + height / 2), TITLE_FONT_SIZE, ha="center", va="top", **rotation)


def _draw_grid(ax: Any, breaks: Any, axis_name: str, colour: str) -> None:
    """Draw the grid lines at `breaks` of the axis "x" or "y", as one line that NaN splits into segments."""
    positions = np.repeat(breaks, 3)
    extents = np.tile([0, 1, np.nan], len(breaks))
    if axis_name == "x":
        line = Line2D(positions, extents, transform=ax.get_xaxis_transform())
    else:
        line = Line2D(extents, positions, transform=ax.get_yaxis_transform())
    line.set(color=colour, linewidth=0.7, zorder=0)
    ax.add_artist(line)


@lru_cache
def _get_font(size: float) -> FontProperties:
    return FontProperties(family=[FONT_FAMILY], size=size)


@lru_cache(maxsize=1024)
def _measure_width(label: str) -> float:
    """Return the width in points of the longest line of the tick label `label`."""
    font = _get_font(LABEL_FONT_SIZE)
    return max(text_to_path.get_text_width_height_descent(line, font, ismath=False)[0] for line in label.split("\n"))
