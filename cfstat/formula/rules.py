"""Compile and evaluate the conditions under which an action is allowed."""

import numpy as np

from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.formula.columns import ColumnIndex, get_column_index
from cfstat.formula.compiled import EvaluationScope, Evaluator, Input, broadcast_to_rows, coerce_to_condition
from cfstat.formula.expressions import compile_expression
from cfstat.formula.syntax import require_text


def _compile_rule(text: str, columns: ColumnIndex) -> tuple[Evaluator, frozenset[Input]]:
    """Return an evaluator of the condition `text` and the inputs that it references."""
    require_text(text)
    value, dependencies = compile_expression(text, columns, rule=True)
    return coerce_to_condition(value), dependencies


def list_rule_variables(text: str, schema: Schema) -> tuple[str, ...]:
    """Return the columns that the rule `text` references. Raise FormulaError if it is not a condition."""
    columns = get_column_index(schema, False)
    return columns.list_table_columns(_compile_rule(text, columns)[1])


def evaluate_rule(text: str, schema: Schema, observations: ObservationBatch, if_missing: bool = False) -> Array:
    """Evaluate the condition `text`, such as "dose < 32 & opioid == 1", and return booleans of shape (n,).

    The result is `if_missing` where a referenced input in `observations` is missing, and False where the condition is
    undefined, as for the log of a negative number. States are not clamped.
    """
    columns = get_column_index(schema, False)
    evaluator, dependencies = _compile_rule(text, columns)
    inputs = {name: columns.read_column(name, observations) for name in columns.list_inputs(dependencies)}
    scope = EvaluationScope(inputs, observations.z, observations.action, {})
    with np.errstate(all="ignore"):
        is_satisfied = broadcast_to_rows(evaluator(scope), scope) == 1
    for values in inputs.values():
        is_satisfied[np.isnan(values)] = if_missing
    return is_satisfied
