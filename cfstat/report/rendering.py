"""The jinja2 environment of every page, and its number formatting."""

import math
from numbers import Integral, Real
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from cfstat.plots.palette import assign_marker_styles


def format_number(value: Any) -> str:
    """Format `value` with three significant digits below 1, and otherwise with four or its integer part."""
    magnitude = abs(float(value))
    if math.isinf(magnitude):
        return "∞" if value > 0 else "−∞"
    if isinstance(value, Integral) or magnitude == 0 or 1000 <= magnitude < 1e12:
        text = f"{magnitude:,.0f}"
    elif 1e-4 <= magnitude < 1000:
        text = f"{magnitude:.{(2 if magnitude < 1 else 3) - math.floor(math.log10(magnitude))}f}"
    else:
        text = f"{magnitude:.2e}"
    return f"−{text}" if value < 0 else text


def format_difference(estimate: float, width: float) -> str:
    """Format `estimate` with its sign, to the precision that an interval of this `width` supports."""
    digits = max(1 - math.floor(math.log10(width)), 0) if 0 < width < math.inf else 3
    rounded = round(estimate, digits)
    return f"{'+' if rounded > 0 else '−' if rounded < 0 else ''}{abs(rounded):,.{digits}f}"


def is_number(value: Any) -> bool:
    """Return True if `value` is a real number and not a bool."""
    return isinstance(value, Real) and not isinstance(value, bool)


def format_cell(value: Any, blank: str = "–") -> str:
    """Format a table cell's `value`, as `blank` if it is missing."""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if is_number(value):
        return blank if math.isnan(value) else format_number(value)
    return blank if value is None or value is pd.NA else str(value)


def format_per_hundred(share: float) -> str:
    """Format `share` as a percentage with at most one decimal and no per cent sign."""
    return f"{round(100 * share, 1):g}"


def get_template_environment() -> jinja2.Environment:
    """Return an autoescaping environment. A page extends "base.html" and imports from "macros.html"."""
    jinja_environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cfstat.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jinja_environment.filters.update(
        number=format_number, signed=format_difference, cell=format_cell, in_hundred=format_per_hundred
    )
    jinja_environment.tests["numeric"] = is_number
    jinja_environment.globals["marks"] = assign_marker_styles
    return jinja_environment
