"""Expand a right-hand side to terms, and terms to columns. patsy expands the products and selects the contrasts."""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
lazy import patsy
lazy from patsy import Term as PatsyTerm
lazy from patsy.desc import Evaluator, IntermediateExpr
lazy from patsy.infix_parser import ParseNode

from cfstat.core.errors import FormulaError
from cfstat.formula.calls import require_column_limit
from cfstat.formula.columns import ColumnIndex
from cfstat.formula.expressions import compile_expression
from cfstat.formula.syntax import Node, create_node, parse_expression, require_text, strip_parentheses, truncate_text

# patsy's run time is proportional to the number of term pairs multiplied, and doubles with each factor in a term.
MAX_PAIRS = 100_000
MAX_FACTORS_CROSSED = 8
MAX_SUBTERMS = 50_000

Term = tuple[int, ...]  # indices into `Terms.factors`; empty for the intercept
_OPERATORS = {"*": "*", ":": ":", "/": "/", "^": "**", "**": "**"}


@dataclass(frozen=True, eq=False)
class Terms:
    """An expanded right-hand side: its text, its distinct factors, and its terms as tuples of factor indices."""

    formula: str
    factors: tuple[str, ...]
    terms: tuple[Term, ...]


@lru_cache(maxsize=256)
def read_terms(rhs: str, columns: ColumnIndex) -> Terms:
    """Validate `rhs` against `columns` and expand it to terms, without accessing data."""
    tree = parse_expression(rhs)
    expanded_tree = _expand_dots(tree, columns, in_sum=True)
    terms, intercept = _TermExpander(columns).expand_sum(expanded_tree)
    if intercept is False and not terms:
        raise FormulaError(f"{truncate_text(rhs)!r} has no terms. For an intercept-only model write ~ 1.")
    factor_indices: dict[str, int] = {}
    indexed_terms = [
        tuple(factor_indices.setdefault(factor, len(factor_indices)) for factor in term.factors) for term in terms
    ]
    formula = rhs if expanded_tree.text == tree.text else expanded_tree.text
    require_text(formula)  # the length limit also applies after expanding `.`
    return Terms(formula, tuple(factor_indices), tuple(indexed_terms if intercept is False else [(), *indexed_terms]))


def _expand_dots(tree: Node, columns: ColumnIndex, in_sum: bool = False) -> Node:
    """Replace each `.` in `tree` by the sum of all predictors, parenthesized unless `in_sum` is True."""
    if tree.kind == "dot":
        all_columns = create_node(
            "sum", "+" * len(columns.dot_expansion), [create_node("name", name) for name in columns.dot_expansion]
        )
        return all_columns if in_sum else create_node("group", args=[all_columns])
    if tree.kind == "call" or not tree.args:
        return tree
    args = []
    expanded_count = 0
    for j, arg in enumerate(tree.args):
        args.append(_expand_dots(arg, columns, tree.kind == "group" or (tree.kind == "sum" and j == 0)))
        expanded_count += len(columns.dot_expansion) * (arg.kind == "dot")
        _check_expansion_size(expanded_count, MAX_PAIRS)
    return create_node(tree.kind, tree.value, args)


def _check_expansion_size(size: int, max_size: int) -> None:
    if size > max_size:
        raise FormulaError(
            f"The formula expands to too many terms: {size:,} exceeds the limit of {max_size:,}. "
            "Use fewer or lower-order interactions."
        )


class _TermExpander:
    """Expands a tree through patsy one operator at a time, checking the size limits before each expansion."""

    def __init__(self, columns: ColumnIndex) -> None:
        self.columns = columns
        self.pair_count = 0

    def expand_sum(self, tree: Node) -> tuple[list[Any], bool | None]:
        """Return the terms of `tree` and its intercept flag: True if added, False if removed, None if unspecified."""
        if tree.kind == "group" and not _is_condition(tree.args[0]):
            return self.expand_sum(tree.args[0])
        if tree.kind == "number" and float(tree.value) in (0, 1):
            return [], float(tree.value) == 1
        if tree.kind != "sum" and (tree.kind != "prefix" or tree.value == "!"):
            return self.expand_product(tree), None
        terms: dict[Any, None] = {}
        intercept = None
        for sign, summand in zip(tree.value, tree.args):
            summand_terms, summand_intercept = self.expand_sum(summand)
            self.count_pairs(len(summand_terms))
            if summand_intercept is not None:
                intercept = summand_intercept == (sign == "+")
            if sign == "+":
                terms.update(dict.fromkeys(summand_terms))
                require_column_limit(len(terms))
            elif summand_terms and terms.keys().isdisjoint(summand_terms):
                display_text = truncate_text(summand.text)
                raise FormulaError(
                    f"- {display_text} matches no preceding term. To subtract write I(x - {display_text})."
                )
            else:
                for term in summand_terms:
                    terms.pop(term, None)
        return list(terms), intercept

    def count_pairs(self, pair_count: int) -> None:
        """Add `pair_count` to the running total, and raise FormulaError if the total exceeds MAX_PAIRS."""
        self.pair_count += pair_count
        _check_expansion_size(self.pair_count, MAX_PAIRS)

    def expand_operand(self, tree: Node, parent: Node) -> list[Any]:
        """Return the terms of `tree`, an operand of the product `parent`; it must have terms and no intercept."""
        terms, intercept = self.expand_sum(tree)
        if intercept is not None or not terms:
            display_text = truncate_text(parent.text)
            raise FormulaError(
                f"{display_text} has an operand that is 0, 1 or empty; expected a term. "
                f" For arithmetic write I({display_text})."
            )
        return terms

    def expand_product(self, tree: Node) -> list[Any]:
        """Return the terms of a single factor, or of a product with *, :, / or ^."""
        if tree.kind != "binary" or tree.value not in _OPERATORS:
            return [PatsyTerm([self.read_factor(tree)])]
        operator = _OPERATORS[tree.value]
        display_text = truncate_text(tree.text)
        left = self.expand_operand(tree.args[0], tree)
        if operator != "**":
            if strip_parentheses(tree.args[1]).kind == "number" or strip_parentheses(tree.args[0]).kind == "number":
                raise FormulaError(f"In a formula {tree.value} crosses terms. For arithmetic write I({display_text}).")
            right = self.expand_operand(tree.args[1], tree)
            self.count_pairs(len(left) * len(right))
            return _apply_patsy_operator(operator, left, right)
        if len(left) == 1:
            raise FormulaError(
                f"{display_text} is not a power: in a formula, {tree.value} crosses terms. "
                f"Write I({display_text}), or use poly()."
            )
        exponent = strip_parentheses(tree.args[1])
        if exponent.kind != "number" or not float(exponent.value).is_integer() or float(exponent.value) < 1:
            raise FormulaError(
                f"{display_text} requires an integer exponent of at least 1. For arithmetic write I({display_text})."
            )
        terms = left
        for _ in range(1, min(len(left), int(float(exponent.value)))):
            self.count_pairs(len(left) * len(terms))
            terms = list(dict.fromkeys(terms + _apply_patsy_operator(":", left, terms)))
            require_column_limit(len(terms))
        return terms

    def read_factor(self, tree: Node) -> str:
        """Validate `tree` as a single factor and return its text."""
        inner = strip_parentheses(tree)
        display_text = truncate_text(tree.text)
        if (inner.kind, inner.value) == ("binary", "|") and not any(
            map(_is_condition, map(strip_parentheses, inner.args))
        ):
            raise FormulaError(
                f"{display_text} looks like a random effect, which is not supported: standard errors are clustered by "
                "person. Remove the term, or for a logical or write I(a | b)."
            )
        if tree.kind in ("number", "truth"):
            raise FormulaError(f"{display_text} is not a term. Put arithmetic inside I(), as in I(2 * x).")
        if tree.kind in ("binary", "prefix"):
            raise FormulaError(
                f"{display_text} uses {tree.value} outside I(). Wrap that term, as in a + I(x > 0) or "
                "I(x %in% c(1, 2)). To nest b in a, write a / b."
            )
        compile_expression(tree.text, self.columns)
        return tree.text


def _is_condition(tree: Node) -> bool:
    return tree.kind in ("binary", "prefix") and tree.value not in (*_OPERATORS, "+", "-")


def _apply_patsy_operator(operator: str, left: list[Any], right: list[Any]) -> list[Any]:
    """Return the terms that patsy produces for `left <operator> right`."""
    evaluator = Evaluator()
    evaluator.add_op("TERMS", 0, lambda _, leaf: IntermediateExpr(False, None, False, leaf.token))
    leaves = [ParseNode("TERMS", terms, [], None) for terms in (left, right)]
    terms = evaluator.eval(ParseNode(operator, None, leaves, None)).terms
    require_column_limit(len(terms))
    return list(terms)


@dataclass(frozen=True)
class FactorShape:
    """The properties of a factor that determine its coding."""

    column_count: int  # number of columns, or of levels if categorical
    is_categorical: bool


FactorColumn = tuple[int, int, bool]  # (factor index, column or level index, whether the coding is reduced-rank)


@lru_cache(maxsize=256)
def encode_terms(
    terms: tuple[Term, ...], shapes: tuple[FactorShape, ...]
) -> dict[Term, list[tuple[FactorColumn, ...]]]:
    """Return each term's columns in patsy's order. A column is a tuple of the factor columns that it multiplies."""
    _check_coding_limits(terms, shapes)
    factors = [patsy.LookupFactor(f"f{j}") for j in range(len(shapes))]
    factor_indices = {factor: j for j, factor in enumerate(factors)}
    example_data = {
        factor.name(): patsy.builtins.C([0], levels=range(shape.column_count))
        if shape.is_categorical
        else np.zeros((1, shape.column_count))
        for factor, shape in zip(factors, shapes)
    }
    termlist = [patsy.Term([factors[j] for j in term]) for term in terms]
    (design_info,) = patsy.design_matrix_builders([termlist], lambda: iter([example_data]), patsy.EvalEnvironment([]))
    require_column_limit(len(design_info.column_names))
    columns_by_term: dict[Term, list[tuple[FactorColumn, ...]]] = {}
    for term, subterms in design_info.term_codings.items():
        columns = columns_by_term[tuple(factor_indices[factor] for factor in term.factors)] = []
        for subterm in subterms:
            factor_components = []
            for factor in reversed(subterm.factors):  # the first factor changes fastest
                j = factor_indices[factor]
                contrast = subterm.contrast_matrices.get(factor)
                is_reduced = contrast is not None and contrast.matrix.shape[1] < shapes[j].column_count
                factor_components.append(
                    [(j, column, is_reduced) for column in range(is_reduced, shapes[j].column_count)]
                )
            columns += [components[::-1] for components in product(*factor_components)]
    return columns_by_term


def _check_coding_limits(terms: tuple[Term, ...], shapes: tuple[FactorShape, ...]) -> None:
    """Raise FormulaError if coding `terms` would exceed a limit on interaction order, subterms or columns."""
    categorical_counts = [sum(shapes[j].is_categorical for j in term) for term in terms]
    if max(categorical_counts) > MAX_FACTORS_CROSSED:
        raise FormulaError(f"A term crosses {max(categorical_counts)} factors, and the limit is {MAX_FACTORS_CROSSED}.")
    _check_expansion_size(sum(2**count for count in categorical_counts), MAX_SUBTERMS)
    # Two lower bounds on the column count: the largest term's cell count, and the sum of the terms' contrast counts.
    require_column_limit(max(math.prod(shapes[j].column_count for j in term) for term in terms))
    require_column_limit(
        sum(math.prod(shapes[j].column_count - shapes[j].is_categorical for j in term) for term in terms)
    )
