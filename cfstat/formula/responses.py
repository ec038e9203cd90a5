"""Assign a right-hand side to each response."""

from collections.abc import Sequence
from typing import NamedTuple

from cfstat.core.errors import DataError, FormulaError, format_list
from cfstat.data.causal_order import Parents, merge_parents
from cfstat.data.history_features import HistoryFeature
from cfstat.data.schema import Schema
from cfstat.formula.columns import get_column_index, list_lead_columns
from cfstat.formula.compiled import Input
from cfstat.formula.program import collect_inputs
from cfstat.formula.syntax import Node, create_node, parse_expression, quote_name, split_sides, truncate_text
from cfstat.formula.terms import read_terms


def extract_right_side(formula: str) -> str:
    """Return the right-hand side of the one-sided `formula`, without the ~.

    Examples
    --------
    >>> extract_right_side("~ pain + sex")
    'pain + sex'
    """
    left, right = split_sides(formula)
    if left:
        raise FormulaError(f"{truncate_text(formula)!r} must be one-sided here. Write '~ {truncate_text(right)}'.")
    if not right:
        raise FormulaError(f"formula={formula!r} is empty. For an intercept-only model write ~ 1.")
    return right


class ResponseFormulas(NamedTuple):
    """The validated right-hand side, or "auto", of each response."""

    initial: dict[str, str]  # initial-state models
    transition: dict[str, str]  # transition and reward models
    parents: Parents  # within-step parents, from the schema and the formulas


def split_formulas(formula: str | Sequence[str], schema: Schema) -> dict[str, str]:
    """Return the validated right-hand side, or "auto", for each state and the reward, keyed by column name.

    Parameters
    ----------
    formula : str or list of str
        A two-sided formula applies to its response. A one-sided formula applies to all other responses, whose
        default is "auto".
    schema : Schema
    """
    rhs_by_response = _parse_by_response(formula, schema, is_initial=schema.is_single_decision)
    resolved = {
        name: rhs_by_response.get(name, rhs_by_response.get(None, "auto"))
        for name in (*schema.state_names, schema.reward)
    }
    if schema.is_single_decision and _find_dependencies(rhs_by_response.get(None, "auto"), schema) & {
        *schema.state_names,
        schema.action,
    }:
        # a formula that references states or the action can apply only to the reward
        resolved |= {name: rhs_by_response.get(name, "auto") for name in schema.state_names}
    if list_lead_columns(_find_dependencies(resolved[schema.reward], schema)):
        raise FormulaError(
            f"The formula of {quote_name(schema.reward)} cannot read lead(), but is "
            f"{truncate_text(resolved[schema.reward])!r}. "
            "Pass a list with a separate formula for the reward."
        )
    return resolved


def read_formulas(formula: str | Sequence[str], initial: str | Sequence[str], schema: Schema) -> ResponseFormulas:
    """Parse the transition and reward `formula` and the initial-state formulas `initial`, and infer the parents.

    If `schema` has one decision per person, the state formulas in `formula` apply to the initial states.
    """
    transition_rhs = split_formulas(formula, schema)
    rhs_by_response = _parse_by_response(initial, schema, is_initial=True)
    if schema.reward in rhs_by_response:
        raise FormulaError(
            f"initial={initial!r} has the reward {quote_name(schema.reward)} as a response; expected a state."
        )
    initial_rhs = {name: rhs_by_response.get(name, rhs_by_response.get(None, "auto")) for name in schema.state_names}
    if states := sorted(_find_dependencies(rhs_by_response.get(None, "auto"), schema) & set(initial_rhs)):
        raise FormulaError(
            f"initial={initial!r} reads {format_list(states)}, but no state precedes the initial states. If one "
            f"initial "
            "state depends on another, use a two-sided formula, as in initial='y ~ x * z'."
        )
    if schema.is_single_decision:
        initial_rhs |= {name: rhs for name in initial_rhs if (rhs := transition_rhs.pop(name)) != "auto"}
    for name, rhs in initial_rhs.items():
        if any(isinstance(dependency, HistoryFeature) for dependency in _find_dependencies(rhs, schema)):
            raise FormulaError(
                f"{quote_name(name)} ~ {truncate_text(rhs)} uses a history feature, but an initial state has no "
                f"history."
            )
    parent_pairs = [
        (name, [str(dependency) for dependency in _find_dependencies(rhs, schema)]) for name, rhs in initial_rhs.items()
    ]
    parent_pairs += [(name, list_lead_columns(_find_dependencies(rhs, schema))) for name, rhs in transition_rhs.items()]
    try:
        return ResponseFormulas(
            initial_rhs, transition_rhs, merge_parents(schema.state_names, [*schema.parents, *parent_pairs])
        )
    except DataError as error:
        raise FormulaError(str(error)) from None


def _find_dependencies(rhs: str, schema: Schema) -> set[Input]:
    """Return the inputs that `rhs` references, or an empty set for "auto"."""
    columns = get_column_index(schema, True)
    return set() if rhs == "auto" else collect_inputs(read_terms(rhs, columns).factors, columns)


def _parse_by_response(formula: str | Sequence[str], schema: Schema, is_initial: bool) -> dict[str | None, str]:
    """Return the right-hand sides in `formula` keyed by response, with the key None for a one-sided formula.

    `is_initial` is True if the state formulas describe initial states rather than next states.
    """
    entries = [formula] if isinstance(formula, str) else formula
    if not isinstance(entries, list | tuple) or not entries:
        actual_type = "an empty list" if isinstance(entries, list | tuple) else type(formula).__name__
        raise FormulaError(
            f'The formula must be "auto", a string such as "~ x * z", or a list of strings, not {actual_type}.'
        )
    rhs_by_response: dict[str | None, str] = {}
    for entry in entries:
        left, right = split_sides(entry)
        # with a single step, lead(y) ~ lead(x) is equivalent to y ~ x
        if is_initial and left and parse_expression(left).kind == "call":
            left, right = (_strip_leads(parse_expression(side)).text for side in (left, right))
        response = _parse_response(parse_expression(left), right, schema, is_initial) if left else None
        if response in rhs_by_response:
            conflict = (
                "are one-sided"
                if response is None
                else f"have {_format_left_side(response, schema, is_initial)} on the left"
            )
            raise FormulaError(f"Two formulas {conflict}. Keep one, or join their terms with +.")
        columns = get_column_index(schema, not (is_initial and response in schema.state_names))
        if right == "auto" and entry.strip() != "auto" and "auto" in columns.names:
            right = quote_name(right)
        if right != "auto":
            read_terms(right, columns)
        rhs_by_response[response] = right
    return rhs_by_response


def _strip_leads(tree: Node) -> Node:
    """Return `tree` with each lead(x) replaced by x."""
    if (tree.kind, tree.value, len(tree.args)) == ("call", "lead", 1):
        return tree.args[0]
    return create_node(tree.kind, tree.value, [_strip_leads(arg) for arg in tree.args]) if tree.args else tree


def _format_left_side(response: str, schema: Schema, is_initial: bool) -> str:
    """Return the left-hand side for `response`: lead(response) for a next state, otherwise its quoted name."""
    return (
        f"lead({quote_name(response)})" if response in schema.state_names and not is_initial else quote_name(response)
    )


def _collect_names(tree: Node) -> list[str]:
    return [tree.value] if tree.kind == "name" else [name for arg in tree.args for name in _collect_names(arg)]


def _parse_response(left: Node, right: str, schema: Schema, is_initial: bool) -> str:
    """Return the response that the left-hand side `left` names. Raise FormulaError if it is not valid."""
    responses = (*schema.state_names, schema.reward)
    referenced = [name for name in _collect_names(left) if name in responses]
    display_text = truncate_text(left.text)
    if not referenced:
        valid_sides = truncate_text(", ".join(_format_left_side(name, schema, is_initial) for name in responses))
        raise FormulaError(f"{display_text} is not a response. The left side must be one of {valid_sides}.")
    response = referenced[0]
    if left.text == _format_left_side(response, schema, is_initial):
        return response
    if len(set(referenced)) > 1:
        reason = "Each response requires a separate formula, in a list"
    elif left.kind == "name":
        reason = "The response is the state at the next step"
    elif left.text == f"lead({quote_name(response)})":
        reason = "A row's reward already follows its action"
    else:
        reason = "A response cannot be transformed in a formula, only in the table"
    expected_side = _format_left_side(response, schema, is_initial)
    raise FormulaError(
        f"{display_text} cannot be a left side. {reason}: write {expected_side} ~ {truncate_text(right)}"
    )


def format_formula(response: str, rhs: str, schema: Schema) -> str:
    """Return the two-sided formula that `split_formulas` parses back to `rhs` for `response`."""
    return f"{_format_left_side(response, schema, schema.is_single_decision)} ~ {rhs}"


def format_group_term(schema: Schema) -> str:
    """Return the formula text of one factor whose levels are the joint levels of `schema.z`."""
    names = ", ".join(map(quote_name, schema.z))
    return names if len(schema.z) == 1 else f"interaction({names})"
