"""Compile a syntax tree to a `CompiledExpression`, raising FormulaError for anything outside the allow-list."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from cfstat.core.errors import FormulaError, format_list
from cfstat.data.schema import Label
from cfstat.formula import bases
from cfstat.formula.calls import FunctionCall, compose_evaluators
from cfstat.formula.columns import ColumnIndex
from cfstat.formula.compiled import (
    CompiledExpression,
    EvaluationScope,
    Evaluator,
    Growth,
    Input,
    coerce_to_condition,
    coerce_to_number,
    create_lookup,
    find_label_code,
)
from cfstat.formula.functions import compile_call
from cfstat.formula.syntax import Node, parse_expression, read_literal, truncate_text

_ARITHMETIC_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "**": np.power,
    "%%": np.mod,
    "%/%": np.floor_divide,
}
_COMPARISON_OPERATORS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_REFLECTED_OPERATORS = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
# As in R, FALSE & NA is FALSE and TRUE | NA is TRUE.
_LOGICAL_OPERATORS = {
    "&": lambda a, b: np.where((a == 0) | (b == 0), 0.0, a * b),
    "|": lambda a, b: np.where((a == 1) | (b == 1), 1.0, a + b),
}


@lru_cache(maxsize=4096)
def compile_expression(
    text: str, columns: ColumnIndex, *, rule: bool = False
) -> tuple[CompiledExpression, frozenset[Input]]:
    """Compile `text`, and return the expression and the inputs that it references.

    `rule=True` rejects functions that depend on other rows.
    """
    compiler = _Compiler(columns, rule)
    value = compiler.compile_node(parse_expression(text))
    return value, frozenset(compiler.inputs)


def _compile_comparison(symbol: str, left: Evaluator, right: Evaluator) -> Evaluator:
    """Return an evaluator of `left <symbol> right` that is NaN where either operand is NaN."""
    compare = _COMPARISON_OPERATORS[symbol]
    return compose_evaluators(lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, compare(a, b)), left, right)


def _require_ordered_labels(symbol: str, value: CompiledExpression) -> None:
    """Raise FormulaError if `symbol` is an inequality and the labels of `value` are unordered."""
    if symbol in _REFLECTED_OPERATORS and not value.ordered:
        raise FormulaError(f"The labels of {value.text} have no order, so {symbol} cannot be used. Use == or %in%.")


def _compile_label_comparison(symbol: str, value: CompiledExpression, label: Label) -> Evaluator:
    """Return an evaluator that compares the categorical `value` with the literal `label` using operator `symbol`."""
    compare = _COMPARISON_OPERATORS[symbol]
    if symbol in _REFLECTED_OPERATORS and value.has_numeric_labels and not isinstance(label, str):
        return create_lookup(value, [compare(value_label, label) for value_label in value.labels])
    _require_ordered_labels(symbol, value)
    label_code = find_label_code(value, label)
    return create_lookup(value, [compare(code, label_code) for code in range(len(value.labels))])


class _Compiler:
    """A recursive compiler of syntax trees that records the inputs they reference."""

    def __init__(self, columns: ColumnIndex, rule: bool) -> None:
        self.columns = columns
        self.is_rule = rule
        self.inputs: list[Input] = []

    def compile_node(self, tree: Node) -> CompiledExpression:
        """Compile `tree`, marking the result as constant if it references no numeric input."""
        start = len(self.inputs)
        value = self.dispatch_node(tree)
        return value if self.columns.list_inputs(self.inputs[start:]) else replace(value, growth=Growth.CONSTANT)

    def dispatch_node(self, tree: Node) -> CompiledExpression:
        """Compile `tree` according to its node kind."""
        match tree.kind:
            case "name" if tree.value in ("pi", "np.pi") and not self.columns.has_column(tree.value):
                return CompiledExpression("number", tree.text, lambda scope: np.float64(np.pi))
            case "name":
                self.inputs.append(tree.value)
                return self.columns.compile_column(tree.value)
            case "number" | "truth":
                constant = np.float64(read_literal(tree))
                return CompiledExpression(
                    "number" if tree.kind == "number" else "condition", tree.text, lambda scope: constant
                )
            case "group":
                return self.compile_node(tree.args[0])
            case "call":
                return replace(
                    compile_call(FunctionCall(tree, self.compile_node, self.columns, self.is_rule, self.inputs)),
                    text=tree.text,
                )
            case "prefix" if tree.value == "!":
                return CompiledExpression(
                    "condition",
                    tree.text,
                    compose_evaluators(lambda a: 1 - a, coerce_to_condition(self.compile_node(tree.args[0]))),
                )
            case "prefix":
                sign = np.negative if tree.value == "-" else np.positive
                operand = self.compile_node(tree.args[0])
                return CompiledExpression(
                    "number", tree.text, compose_evaluators(sign, coerce_to_number(operand)), growth=operand.growth
                )
            case "sum":
                return self.compile_sum(tree)
            case "binary" if tree.value in _ARITHMETIC_OPERATORS:
                return self.compile_arithmetic(tree)
            case "binary" if tree.value != ":":
                return CompiledExpression("condition", tree.text, self.compile_condition(tree.value, *tree.args))
            case "binary":
                hint = "Inside a function, multiply with * and list values as c(1, 2, 3)."
            case "list":
                hint = "A list belongs after knots= or levels=."
            case "text":
                hint = "Text in quotes is a label, to compare with a column that has labels. Names take `backticks`."
            case _:
                hint = "Name the columns one by one."
        raise FormulaError(f"{truncate_text(tree.text)} cannot be used here. {hint}")

    def compile_sum(self, tree: Node) -> CompiledExpression:
        """Compile a chain of additions and subtractions."""
        summands = list(map(self.compile_node, tree.args))
        first_evaluator, *other_evaluators = map(coerce_to_number, summands)
        operations = [
            (_ARITHMETIC_OPERATORS[sign], evaluator) for sign, evaluator in zip(tree.value[1:], other_evaluators)
        ]

        def evaluate_sum(scope: EvaluationScope) -> Any:
            result = first_evaluator(scope)
            for combine, evaluator in operations:
                result = combine(result, evaluator(scope))
            return result

        return CompiledExpression("number", tree.text, evaluate_sum, growth=max(summand.growth for summand in summands))

    def compile_arithmetic(self, tree: Node) -> CompiledExpression:
        """Compile a binary arithmetic operation and infer its growth class."""
        left, right = map(self.compile_node, tree.args)
        symbol = tree.value
        degree = read_literal(tree.args[1]) if tree.value in ("^", "**") else None
        if type(degree) is int and 2 <= degree <= 6:  # repeated multiplication is much faster than np.power
            return CompiledExpression(
                "number",
                tree.text,
                compose_evaluators(lambda x: bases.compute_powers(x, degree)[-1], coerce_to_number(left)),
            )
        is_rescaling = (symbol in ("*", "/") and right.growth == Growth.CONSTANT) or (
            symbol == "*" and left.growth == Growth.CONSTANT
        )
        growth = max(left.growth, right.growth) if is_rescaling or degree == 1 else Growth.CURVED
        return CompiledExpression(
            "number",
            tree.text,
            compose_evaluators(_ARITHMETIC_OPERATORS[symbol], coerce_to_number(left), coerce_to_number(right)),
            growth=growth,
        )

    def compile_condition(self, symbol: str, left: Node, right: Node) -> Evaluator:
        """Compile the logical, membership or comparison operation `left <symbol> right`."""
        if symbol in _LOGICAL_OPERATORS:
            return compose_evaluators(
                _LOGICAL_OPERATORS[symbol],
                coerce_to_condition(self.compile_node(left)),
                coerce_to_condition(self.compile_node(right)),
            )
        if symbol == "%in%":
            return self.compile_membership(self.compile_node(left), right)
        if read_literal(left) is not None:
            symbol, left, right = _REFLECTED_OPERATORS.get(symbol, symbol), right, left
        left_value = self.compile_node(left)
        label = read_literal(right)
        if left_value.kind == "labelled" and label is not None:
            return _compile_label_comparison(symbol, left_value, label)
        right_value = self.compile_node(right)
        non_numeric = [
            value for value in (left_value, right_value) if value.kind == "labelled" and not value.has_numeric_labels
        ]
        if not non_numeric:
            return _compile_comparison(symbol, coerce_to_number(left_value), coerce_to_number(right_value))
        if left_value.labels != right_value.labels:
            raise FormulaError(
                f"{truncate_text(left_value.text)} and {truncate_text(right_value.text)} cannot be compared. "
                f"Compare {non_numeric[0].text} with one of its labels: {format_list(non_numeric[0].labels)}."
            )
        _require_ordered_labels(symbol, left_value)
        codes = range(len(left_value.labels))
        return _compile_comparison(symbol, create_lookup(left_value, codes), create_lookup(right_value, codes))

    def compile_membership(self, value: CompiledExpression, choices: Node) -> Evaluator:
        """Compile `value %in% choices`, where `choices` is a literal or a c() of literals."""
        items = choices.args if (choices.kind, choices.value) == ("call", "c") else (choices,)
        labels = [label for item in items if (label := read_literal(item)) is not None]
        if len(labels) < len(items) or not labels:
            raise FormulaError(f'%in% takes values such as c(1, 2) or c("a", "b"), not {truncate_text(choices.text)}.')
        if value.kind == "labelled":
            member_codes = {find_label_code(value, label) for label in labels}
            return create_lookup(value, [code in member_codes for code in range(len(value.labels))])
        if any(isinstance(label, str) for label in labels):
            raise FormulaError(f"{truncate_text(value.text)} has no labels. List numbers, without quotes.")
        numbers = np.array(labels, dtype=float)
        return compose_evaluators(lambda x: np.where(np.isnan(x), np.nan, np.isin(x, numbers)), coerce_to_number(value))
