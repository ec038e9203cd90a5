"""Level order and contrast coding for C()."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
lazy import patsy

from cfstat.core.errors import FormulaError, format_list
from cfstat.data.trajectories import Array
from cfstat.formula.calls import FunctionCall
from cfstat.formula.compiled import CompiledExpression, Contrast, format_level
from cfstat.formula.syntax import Node, read_literal, read_literals, truncate_text

USAGE = 'x, Treatment("b"), levels=["a", "b"]'
_CONTRAST_KEYWORDS = {"Treatment": ("reference",), "Sum": ("omit",), "Helmert": (), "Diff": (), "Poly": ()}


@dataclass(frozen=True, eq=False)
class ContrastCoding:
    """The contrast coding of a factor. A term uses only the `reduced_columns` columns if a lower-order term is
    present.
    """

    matrix: Array  # (levels, columns)
    names: tuple[str, ...]
    reduced_columns: tuple[tuple[int, str], ...]  # (column index in `matrix`, name suffix in the reduced coding)


def apply_contrast(
    call: FunctionCall, factor: CompiledExpression, contrast_args: list[Node], levels_arg: Node | None
) -> CompiledExpression:
    """Return `factor` with the contrast in `contrast_args` (at most one node) and the level order in `levels_arg`."""
    levels = None if levels_arg is None else read_literals(levels_arg)
    if len(contrast_args) > 1 or (levels_arg is not None and levels is None):
        raise call.create_usage_error(USAGE)
    if not contrast_args:
        return (
            factor if levels is None else replace(factor, contrast=Contrast(call.tree.text, "Treatment", None, levels))
        )
    (tree,) = contrast_args
    if tree.kind not in ("name", "call") or tree.value not in _CONTRAST_KEYWORDS:
        raise FormulaError(
            f"{truncate_text(tree.text)} is not a contrast. The contrasts are {', '.join(_CONTRAST_KEYWORDS)}."
        )
    keywords = _CONTRAST_KEYWORDS[tree.value]
    contrast_call = replace(call, tree=tree)
    usage = "".join(f'{keyword}="b"' for keyword in keywords)
    positional, keyword_args = contrast_call.parse_arguments(usage, 0, len(keywords), *keywords)
    reference_levels = [read_literal(arg) for arg in (*positional, *keyword_args.values())]
    if len(reference_levels) > 1 or None in reference_levels:
        raise contrast_call.create_usage_error(usage)
    return replace(
        factor, contrast=Contrast(call.tree.text, tree.value, reference_levels[0] if reference_levels else None, levels)
    )


@lru_cache(maxsize=256)
def build_contrast_coding(contrast: Contrast, levels: tuple[str, ...]) -> ContrastCoding:
    """Build the coding that `contrast` specifies for a factor whose level names are `levels`."""

    def resolve_level_name(label: object) -> str:
        """Return the name in `levels` that matches `label`, treating 1 and 1.0 as equal; otherwise str(label)."""
        alternate_name = format_level(np.float64(label)) if isinstance(label, float) else f"{label}.0"
        return next((name for name in (str(label), alternate_name) if name in levels), str(label))

    order = list(levels if contrast.order is None else map(resolve_level_name, contrast.order))
    display_text = truncate_text(contrast.text)
    level_list = format_list(levels, 12)
    if sorted(order) != sorted(levels):
        raise FormulaError(f"{display_text} must list each level once; expected a permutation of {level_list}.")
    options = []
    if (level := contrast.level) is not None:
        # patsy treats an integer as an index
        is_index = type(level) is int and -len(order) <= level < len(order)
        if resolve_level_name(level) not in order and not is_index:
            raise FormulaError(f"{display_text} has no level {level!r}. The levels are {level_list}.")
        options.append(resolve_level_name(level) if resolve_level_name(level) in order else order[int(level)])
    if len(order) < 2:
        return ContrastCoding(np.ones((1, 1)), (f"[{order[0]}]",), ())
    scheme = getattr(patsy, contrast.scheme)(*options)
    full = scheme.code_with_intercept(order)
    reduced = scheme.code_without_intercept(order)
    # The reduced coding omits the reference level's column, or the first column if there is no reference.
    dropped_index = order.index(options[0]) if options and contrast.scheme == "Treatment" else 0
    names = full.column_suffixes
    reduced_names = reduced.column_suffixes
    matrix = full.matrix[[order.index(name) for name in levels]]
    return ContrastCoding(
        matrix, tuple(names), tuple(zip((j for j in range(len(order)) if j != dropped_index), reduced_names))
    )
