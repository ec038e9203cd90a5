"""Argument parsing and fitted constants for function calls in a formula."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cfstat.core.errors import FormulaError
from cfstat.data.trajectories import Array
from cfstat.formula.columns import ColumnIndex
from cfstat.formula.compiled import (
    CompiledExpression,
    EvaluationScope,
    Evaluator,
    Growth,
    Input,
    broadcast_to_rows,
    coerce_to_number,
    require_finite_values,
)
from cfstat.formula.syntax import Node, truncate_text
from cfstat.limits import MAX_DESIGN_COLUMNS

MAX_SPLINE_DF = 50


def require_column_limit(column_count: int, description: str = "The formula") -> None:
    """Raise FormulaError, naming `description`, if `column_count` exceeds MAX_DESIGN_COLUMNS."""
    if column_count > MAX_DESIGN_COLUMNS:
        raise FormulaError(
            f"{truncate_text(description)} gives more than {MAX_DESIGN_COLUMNS:,} columns, which is the limit. "
            "Use fewer interactions, lower degrees or factors with fewer levels."
        )


def compose_evaluators(function: Callable[..., Any], *evaluators: Evaluator) -> Evaluator:
    """Return an evaluator that applies `function` to the results of `evaluators`."""
    return lambda scope: function(*[evaluator(scope) for evaluator in evaluators])


@dataclass(frozen=True)
class FunctionCall:
    """A function call being compiled, with the compiler state that its handler needs."""

    tree: Node
    compile: Callable[[Node], CompiledExpression]
    columns: ColumnIndex
    is_rule: bool
    inputs: list[Input]  # inputs of the enclosing expression; a handler may append to it

    def create_usage_error(self, usage: str) -> FormulaError:
        """Return a FormulaError for invalid arguments that shows `usage`, an example argument list."""
        return FormulaError(f"{truncate_text(self.tree.text)} has invalid arguments. Write {self.tree.value}({usage}).")

    def parse_arguments(
        self, usage: str, min_count: int, max_count: float, *keywords: str
    ) -> tuple[list[Node], dict[str, Node]]:
        """Return the positional and keyword arguments.

        Raise FormulaError unless there are `min_count` to `max_count` positional arguments and every keyword is in
        `keywords` and occurs once.
        """
        positional = [arg for arg in self.tree.args if arg.kind != "keyword"]
        keyword_args = {
            arg.value: arg.args[0] for arg in self.tree.args if arg.kind == "keyword" and arg.value in keywords
        }
        if not min_count <= len(positional) <= max_count or len(positional) + len(keyword_args) < len(self.tree.args):
            raise self.create_usage_error(usage)
        return positional, keyword_args

    def compile_single_argument(self) -> CompiledExpression:
        """Compile the call's single positional argument."""
        return self.compile(self.parse_arguments("x", 1, 1)[0][0])

    def compile_number(self, tree: Node) -> Evaluator:
        """Compile `tree` to an evaluator of numeric values."""
        return coerce_to_number(self.compile(tree))

    def parse_integer(self, candidates: list[Node], name: str, max_value: int) -> int:
        """Parse argument `name`. `candidates` must hold exactly one node, an integer from 1 to `max_value`."""
        value = float(candidates[0].value) if len(candidates) == 1 and candidates[0].kind == "number" else 0.0
        if not (value.is_integer() and 1 <= value <= max_value):
            raise FormulaError(
                f"{truncate_text(self.tree.text)} requires one {name}, an integer from 1 to {max_value}, "
                f"as in {self.tree.value}(x, {name}=3)."
            )
        return int(value)

    def create_stateful_transform(
        self,
        kind: str,
        evaluators: list[Evaluator],
        fit: Callable[..., tuple[Array, ...]],
        evaluate: Callable[..., Array],
        growth: Growth = Growth.CURVED,
    ) -> CompiledExpression:
        """Return an expression that computes `evaluate(*inputs, *constants)`.

        `evaluators` produce the inputs, and `fit(counts, *inputs)` estimates the constants once, on the training rows.
        """
        text = self.tree.text
        if self.is_rule:
            raise FormulaError(
                f"{truncate_text(text)} is fitted to other rows and is not allowed in a rule. Use numeric constants."
            )

        def evaluate_call(scope: EvaluationScope) -> Array:
            inputs = [broadcast_to_rows(evaluator(scope), scope) for evaluator in evaluators]
            if scope.is_fitting:
                for x in inputs:
                    require_finite_values(text, x)
                if text not in scope.constants:
                    scope.constants[text] = fit(scope.counts, *inputs)
                # training needs only a matrix's width and finiteness, so three rows suffice
                if kind == "matrix":
                    inputs = [np.array([x.min(), x.mean(), x.max()]) for x in inputs]
            return evaluate(*inputs, *scope.constants[text])

        return CompiledExpression(kind, text, evaluate_call, growth=growth)
