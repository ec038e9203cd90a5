"""Colours and markers for labels. The palettes, by Okabe and Ito and by Paul Tol, are colour-blind safe."""

from collections.abc import Iterable
from itertools import cycle
from typing import NamedTuple

TEXT_COLOUR, MUTED_COLOUR, GRID_COLOUR = "#1c2430", "#5a6472", "#e7eaee"
ROW_SEPARATOR_COLOUR = "#cfd5dd"

# Policies and groups share no colour, so that one is never read as the other.
_POLICY_COLOURS = {"fair": "#0072B2", "full": "#D55E00", "unaware": "#E69F00", "random": "#8F98A3", "logged": "#222222"}
METHOD_NAMES = {
    "fair": "Group-adjusted rule",
    "full": "Group-aware rule",
    "unaware": "Group-blind rule",
    "random": "Random choice",
    "logged": "Current practice",
}
_EXTRA_POLICY_COLOURS = ("#009E73", "#CC79A7", "#56B4E9", "#7A5C00", "#5D3A9B")
GROUP_COLOURS = ("#332288", "#44AA99", "#CC6677", "#999933", "#88CCEE", "#882255", "#117733", "#DDCC77", "#AA4499")
_DEFAULT_COLOURS = ("#004488", "#BB5566", "#DDAA33", "#6699CC", "#555555", "#997700", "#EE99AA")
_SHAPES = {"o": "●", "^": "▲", "s": "■", "D": "◆", "v": "▼", "<": "◄", ">": "►", "*": "★", "P": "✚"}


class MarkerStyle(NamedTuple):
    """The colour and marker of one label."""

    colour: str
    shape: str  # matplotlib's name
    glyph: str  # the same shape as a character, for a legend in HTML


def assign_marker_styles(role: str, labels: Iterable[str]) -> dict[str, MarkerStyle]:
    """Return the mark of each label of `role`, such as "policy" or "group".

    Marks depend on position, so `labels` must be complete and in the same order in every call.
    """
    labels = list(labels)
    if role == "policy":
        methods = [next((key for key, name in METHOD_NAMES.items() if name == label), label) for label in labels]
        unused = (colour for name, colour in _POLICY_COLOURS.items() if name not in methods)
        spare_colours = cycle([*_EXTRA_POLICY_COLOURS, *unused])
        colours: Iterable[str] = [_POLICY_COLOURS.get(method) or next(spare_colours) for method in methods]
    else:
        colours = cycle(GROUP_COLOURS if role in ("group", "world") else _DEFAULT_COLOURS)
    return {label: MarkerStyle(colour, *shape) for label, colour, shape in zip(labels, colours, cycle(_SHAPES.items()))}
