"""Encoding of figures as self-contained SVG images."""

import base64
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

lazy import matplotlib as mpl
lazy import plotnine as p9
lazy from matplotlib.backends.backend_svg import FigureCanvasSVG

from cfstat.plots.figure import DRAWING_LOCK

_PAGE_FONT = "text{font-family:-apple-system,BlinkMacSystemFont,'Segoe UI',Roboto,Arial,sans-serif!important}"
_PIXELS_PER_INCH = 96


class Image(NamedTuple):
    """The `src`, `width` and `height` of an ``<img>``, in which an SVG runs no script and shares no ids or styles."""

    src: str
    width: int
    height: int


def embed_figure(plot: p9.ggplot, width: float | None = None, height: float | None = None) -> Image:
    """Draw `plot` as a reproducible SVG data URI. `width` and `height` are in inches, and default to the plot's."""
    default_width, default_height = plot.theme.getp("figure_size")
    size = width or default_width, height or default_height
    plot = plot + p9.theme(figure_size=size)  # a copy, since drawing modifies a plot
    with use_svg_settings(plot.theme.rcParams):
        return encode_figure(plot.draw(), size)


@contextmanager
def use_svg_settings(settings: dict[str, Any]) -> Iterator[None]:
    """Hold the drawing lock, and apply the matplotlib `settings` together with those that make an SVG reproducible."""
    svg_settings: Any = {**settings, "svg.fonttype": "none", "svg.hashsalt": "cfstat"}
    with DRAWING_LOCK, warnings.catch_warnings(), mpl.rc_context(svg_settings):
        # The browser renders the text, in fonts that have the glyphs.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


def encode_figure(figure: Any, size: tuple[float, float]) -> Image:
    """Encode a matplotlib `figure` of `size` inches as an SVG data URI. Call it within `use_svg_settings`."""
    buffer = io.StringIO()
    # savefig would draw the figure twice.
    FigureCanvasSVG(figure).print_svg(buffer, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg = buffer.getvalue()
    svg = svg[svg.index("<svg") :].replace("</style>", f"{_PAGE_FONT}</style>", 1)
    svg = re.sub(r">\n\s*<", "><", svg)
    encoded = base64.b64encode(svg.encode()).decode()
    return Image(f"data:image/svg+xml;base64,{encoded}", *(round(inches * _PIXELS_PER_INCH) for inches in size))
