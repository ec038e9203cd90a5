"""Compile lag(), cummean(), cumsum(), cumcount() and ewm() to history features, which a batch supplies as inputs."""

from dataclasses import replace

import numpy as np

from cfstat.core.errors import FormulaError
from cfstat.data.history_features import ACTION_SOURCE, ROW_SOURCE, HistoryFeature
from cfstat.data.schema import Label
from cfstat.data.trajectories import MISSING_CODE
from cfstat.formula.calls import FunctionCall
from cfstat.formula.columns import get_column_index
from cfstat.formula.compiled import CompiledExpression, Growth, find_label_code
from cfstat.formula.syntax import Node, read_literal, strip_parentheses, truncate_text

MAX_LAG = 100
USAGE = {"lag": "x, k=1", "cummean": "x", "cumsum": "x", "cumcount": "x", "ewm": "x, half_life=3"}


def compile_history_call(call: FunctionCall) -> CompiledExpression:
    """Compile a call to a history function. A nominal source with k > 2 labels gives k - 1 indicator columns."""
    function = call.tree.value
    display_text = truncate_text(call.tree.text)
    if call.is_rule:
        raise FormulaError(
            f"{display_text} depends on earlier rows and is not allowed in a rule. Add it to the table as a state."
        )
    if function == "cumcount" and not call.tree.args:
        return _compile_feature(call, HistoryFeature(function, ROW_SOURCE))
    source, span = _parse_arguments(call)
    name, label = _parse_source(call, source)
    schema = call.columns.schema
    # earlier actions are available even when the current action is not
    column = get_column_index(schema, True).compile_column(name)
    if name != schema.action and name not in call.columns.states:
        raise FormulaError(
            f"{display_text} requires a state or the action as its argument, and {column.text} is neither."
        )
    feature = HistoryFeature(function, call.columns.states.get(name, ACTION_SOURCE), MISSING_CODE, span)
    if label is not None:
        if function == "cumcount":
            raise FormulaError(
                f"{display_text} would count all observed values. To count matches write cumsum({source.text})."
            )
        if not column.labels:
            raise FormulaError(
                f"{display_text} cannot be used: {column.text} has no labels. Add the condition as a state."
            )
        return _compile_feature(call, replace(feature, code=find_label_code(column, label)))
    # keep the labels, so the lag is coded like the state itself
    if function == "lag" and column.is_ordinal and len(column.labels) > 2:
        return replace(column, evaluate=_compile_feature(call, feature).evaluate)
    if function == "cumcount" or column.is_ordinal or not column.labels:
        return _compile_feature(call, feature)
    if len(column.labels) <= 2:
        return _compile_feature(call, replace(feature, code=1))
    evaluators = [_compile_feature(call, replace(feature, code=code)).evaluate for code in range(1, len(column.labels))]
    suffixes = tuple(f"T.{label}" for label in column.labels[1:])
    return CompiledExpression(
        "matrix",
        "",
        lambda scope: np.array([evaluator(scope) for evaluator in evaluators]),
        growth=Growth.AFFINE,
        suffixes=suffixes,
    )


def _compile_feature(call: FunctionCall, feature: HistoryFeature) -> CompiledExpression:
    """Register `feature` as an input of `call`, and return an expression that evaluates it."""
    call.inputs.append(feature)
    return CompiledExpression("number", "", lambda scope: scope.inputs[feature], growth=Growth.AFFINE, is_input=True)


def _parse_arguments(call: FunctionCall) -> tuple[Node, float]:
    """Return the source expression and the span in steps: k for lag(), half_life for ewm(), otherwise 0."""
    function = call.tree.value
    keywords = {"lag": ["k"], "ewm": ["half_life"]}.get(function, [])
    (source, *span_args), keyword_args = call.parse_arguments(USAGE[function], 1, 1 + len(keywords), *keywords)
    span_args += keyword_args.values()
    if function == "lag":
        return source, float(call.parse_integer(span_args, "k", MAX_LAG) if span_args else 1)
    if function != "ewm":
        return source, 0.0
    if len(span_args) != 1 or span_args[0].kind != "number" or float(span_args[0].value) <= 0:
        raise FormulaError(
            f"{truncate_text(call.tree.text)} requires one half_life, a positive number of steps, as in ewm(x, 3)."
        )
    return source, float(span_args[0].value)


def _parse_source(call: FunctionCall, source: Node) -> tuple[str, Label | None]:
    """Parse `source` as `name` or `name == label`, and return (name, label), with label None in the first case."""
    source = strip_parentheses(source)
    if source.kind == "name":
        return source.value, None
    if (source.kind, source.value) == ("binary", "=="):
        name, label_node = sorted(map(strip_parentheses, source.args), key=lambda operand: operand.kind != "name")
        if name.kind == "name" and (label := read_literal(label_node)) is not None:
            return name.value, label
    function = call.tree.value
    raise FormulaError(
        f"{truncate_text(call.tree.text)} cannot be used: {function}() takes a state, the action, or name == "
        f'"label" for '
        "either. Put other functions outside it, as in log(lag(x)), or add the column to the table as a state."
    )
