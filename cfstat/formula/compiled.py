"""Compiled expressions, their evaluation scope, and conversions between expression kinds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np

from cfstat.core.errors import FormulaError, format_list
from cfstat.data.history_features import HistoryFeature
from cfstat.data.schema import Label
from cfstat.data.trajectories import Array
from cfstat.formula.syntax import truncate_text

Constants = dict[str, tuple[Array, ...]]  # fitted constants of each call, keyed by its text, such as "ns(x, 3)"
Input = str | HistoryFeature  # the name of a state, covariate or time column, or a history feature


class Growth(IntEnum):
    """How an expression depends on its inputs. A sum has the greatest growth of its summands."""

    CONSTANT = 0  # constant given the action and z
    AFFINE = 1
    LINEAR_TAILS = 2  # nonlinear within the training range, linear outside it
    CURVED = 3


@dataclass(slots=True)
class EvaluationScope:
    """The n rows on which an expression is evaluated, and the fitted constants. Row arrays have shape (n,)."""

    inputs: dict[Input, Array]
    z: Array
    action: Array
    constants: Constants
    is_fitting: bool = False
    counts: Array | None = None  # training frequency weights, each at least 1; None if all are equal


Evaluator = Callable[[EvaluationScope], Any]


@dataclass(frozen=True)
class Contrast:
    """The options of a call to C()."""

    text: str
    scheme: str  # the name of patsy's class
    level: Label | None  # the reference level (Treatment) or the omitted level (Sum)
    order: tuple[Label, ...] | None


@dataclass(frozen=True)
class CompiledExpression:
    """A compiled expression that has passed the allow-list. `evaluate` returns NaN where the expression is undefined.

    The output of `evaluate` depends on `kind`: floats for `number`; 0 or 1 for `condition`; label codes for `labelled`
    (a categorical column), which may be fractional for a state; integer codes for `factor`; and an array of shape
    (columns, n) for `matrix`.
    """

    kind: str
    text: str
    evaluate: Evaluator
    labels: tuple[Label, ...] = ()
    ordered: bool = False
    is_ordinal: bool = False  # a categorical state whose codes are treated as numeric
    is_cell_factor: bool = False  # a factor that depends only on the action and z columns
    # Returns a factor's levels; empty for a value that is not a factor.
    levels: Callable[[Constants], Sequence[Any] | Array] = lambda constants: ()
    growth: Growth = Growth.CURVED
    is_input: bool = False  # `evaluate` returns one of the scope's inputs unchanged
    contrast: Contrast | None = None  # used only if the value is a factor; None makes the first level the reference
    is_penalised: bool = False  # a matrix whose coefficients measure roughness
    suffixes: tuple[str, ...] = ()  # column name suffixes of a matrix; empty if numbered

    @property
    def has_numeric_labels(self) -> bool:
        return self.kind == "labelled" and not any(isinstance(label, str) for label in self.labels)


def format_level(level: object) -> str:
    """Format `level` for a design column name, omitting ".0" from an integer-valued NumPy float."""
    return str(level).removesuffix(".0") if isinstance(level, np.floating) else str(level)


def create_lookup(value: CompiledExpression, table: Sequence[Any], *, round_codes: bool = True) -> Evaluator:
    """Return an evaluator that maps each code of the categorical `value` to its entry in `table`.

    Fractional codes are rounded if `round_codes` is True, and otherwise interpolated.
    """
    evaluator = value.evaluate
    codes = np.arange(len(table), dtype=float)
    entries = np.array(table, dtype=float)
    if round_codes:
        return lambda scope: np.interp(np.rint(evaluator(scope)), codes, entries)
    return lambda scope: np.interp(evaluator(scope), codes, entries)


def find_label_code(value: CompiledExpression, label: Label) -> int:
    """Return the code of `label` in `value.labels`. As in R, 1 and "1" denote the same label."""
    for candidate, labels in ((label, value.labels), (str(label), tuple(map(str, value.labels)))):
        if candidate in labels:
            return labels.index(candidate)
    raise FormulaError(f"{value.text} has no label {label!r}. Its labels are {format_list(value.labels, 12)}.")


def coerce_to_number(value: CompiledExpression, *, allow_codes: bool = False) -> Evaluator:
    """Return an evaluator of `value` as floats, or raise FormulaError if it is not numeric.

    Numeric labels evaluate to themselves. Other labels evaluate to their codes if `value.graded` or `allow_codes`.
    """
    if value.kind in ("number", "condition"):
        return value.evaluate
    if value.kind != "labelled":
        raise FormulaError(
            f"{truncate_text(value.text)} is a {value.kind} that expands to design columns; expected a number."
        )
    if value.has_numeric_labels and value.labels != tuple(range(len(value.labels))):
        return create_lookup(value, value.labels, round_codes=not value.is_ordinal)
    if value.has_numeric_labels or value.is_ordinal or allow_codes:
        return value.evaluate
    raise FormulaError(
        f"{value.text} has labels ({format_list(value.labels)}), not numbers. "
        f"Write ({value.text} == {value.labels[-1]!r}), or as.numeric({value.text}) for the codes 0, 1, ..."
    )


def coerce_to_condition(value: CompiledExpression) -> Evaluator:
    """Return an evaluator of `value` as 0 or 1, or raise FormulaError if it is not boolean."""
    if value.kind == "condition":
        return value.evaluate
    if value.kind == "labelled" and all(isinstance(label, bool) for label in value.labels):
        return create_lookup(value, value.labels)
    example = f"== {value.labels[-1]!r}" if value.labels else "> 0"
    display_text = truncate_text(value.text)
    raise FormulaError(f"{display_text} is not a condition. Expected a comparison, as in {display_text} {example}.")


def coerce_to_factor(value: CompiledExpression) -> CompiledExpression:
    """Convert a condition or categorical `value` to a factor with all its levels; return other kinds unchanged."""
    if value.kind == "condition":
        return replace(value, kind="factor", levels=lambda constants: (False, True))
    if value.kind == "labelled":
        evaluator = create_lookup(value, range(len(value.labels)))
        return replace(value, kind="factor", evaluate=evaluator, levels=lambda constants: value.labels, is_input=False)
    return value


def broadcast_to_rows(values: Any, scope: EvaluationScope) -> Array:
    """Broadcast scalar `values`, from an expression that references no column, to the rows of `scope`."""
    return values if np.ndim(values) else np.full(len(scope.z), values)


def require_finite_values(text: str, values: Array) -> None:
    """Raise FormulaError, naming the expression `text`, if `values` contains NaN or infinity."""
    if not np.isfinite(values).all():
        non_finite_count = np.count_nonzero(~np.isfinite(values))
        raise FormulaError(
            f"{truncate_text(text)} is not finite in {non_finite_count:,} of {values.size:,} rows. Check for a log or "
            "root outside its domain, a division by zero or an overflow, and shift or rescale the column."
        )
