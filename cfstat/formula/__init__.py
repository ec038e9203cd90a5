"""R-style formulas, compiled to serializable designs that NumPy evaluates."""

from cfstat.formula.build import build_design, find_history_terms, mark_complete_rows
from cfstat.formula.design import Design
from cfstat.formula.responses import (
    extract_right_side,
    format_formula,
    format_group_term,
    read_formulas,
    split_formulas,
)
from cfstat.formula.rules import evaluate_rule, list_rule_variables
from cfstat.formula.syntax import quote_name

__all__ = [
    "Design",
    "build_design",
    "evaluate_rule",
    "extract_right_side",
    "find_history_terms",
    "format_formula",
    "format_group_term",
    "list_rule_variables",
    "mark_complete_rows",
    "quote_name",
    "read_formulas",
    "split_formulas",
]
