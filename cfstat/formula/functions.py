"""The allow-list of functions that a formula or rule can call, with a compile handler for each."""

import math
from collections.abc import Callable
from dataclasses import replace
from difflib import get_close_matches
from functools import partial, reduce
from itertools import product
from typing import Any

import numpy as np

from cfstat.core.errors import FormulaError
from cfstat.data.trajectories import Array
from cfstat.formula import bases, contrasts, history, splines
from cfstat.formula.calls import MAX_SPLINE_DF, FunctionCall, compose_evaluators, require_column_limit
from cfstat.formula.columns import get_lead_key
from cfstat.formula.compiled import (
    CompiledExpression,
    Constants,
    EvaluationScope,
    Growth,
    coerce_to_condition,
    coerce_to_factor,
    coerce_to_number,
    format_level,
)
from cfstat.formula.syntax import create_node, read_literal, truncate_text
from cfstat.limits import MAX_FACTOR_LEVELS

MAX_DEGREE = 20


def _compile_elementwise(function: Callable[..., Any], usage: str, call: FunctionCall) -> CompiledExpression:
    """Compile a call to the elementwise `function`, whose arity is the number of arguments in `usage`."""
    argument_count = len(usage.split(","))
    return CompiledExpression(
        "number",
        "",
        compose_evaluators(
            function, *map(call.compile_number, call.parse_arguments(usage, argument_count, argument_count)[0])
        ),
    )


def _compile_extremum(function: Callable[..., Any], call: FunctionCall) -> CompiledExpression:
    """Compile pmin() or pmax() by reducing two or more arguments with the binary `function`."""
    evaluators = map(call.compile_number, call.parse_arguments("x, y", 2, math.inf)[0])
    return CompiledExpression("number", "", compose_evaluators(lambda *values: reduce(function, values), *evaluators))


def _compile_log(call: FunctionCall) -> CompiledExpression:
    positional, keyword_args = call.parse_arguments("x, base=10", 1, 2, "base")
    evaluators = [call.compile_number(arg) for arg in (*positional, *keyword_args.values())]
    if len(evaluators) > 2:
        raise call.create_usage_error("x, base=10")
    return CompiledExpression(
        "number",
        "",
        compose_evaluators(np.log if len(evaluators) == 1 else lambda x, base: np.log(x) / np.log(base), *evaluators),
    )


def _compile_ifelse(call: FunctionCall) -> CompiledExpression:
    """Compile ifelse(condition, a, b), which is NaN where the condition is NaN."""
    condition, if_true, if_false = call.parse_arguments("condition, a, b", 3, 3)[0]
    evaluators = (
        coerce_to_condition(call.compile(condition)),
        call.compile_number(if_true),
        call.compile_number(if_false),
    )
    return CompiledExpression(
        "number", "", compose_evaluators(lambda mask, a, b: np.where(mask == 1, a, b) + 0 * mask, *evaluators)
    )


def _compile_lead(call: FunctionCall) -> CompiledExpression:
    """Compile lead(x): the value of another state or a context column at the step being predicted."""
    (argument,) = call.parse_arguments("x", 1, 1)[0]
    schema = call.columns.schema
    if call.is_rule or not call.columns.with_action:
        raise FormulaError(
            f"{truncate_text(call.tree.text)} is not available here; lead() is allowed only in a next-state formula."
        )
    if argument.kind != "name" or argument.value not in (*schema.state_names, *schema.context):
        raise FormulaError(
            f"{truncate_text(call.tree.text)} cannot be used: lead() takes the name of a state or a context "
            f"column. Put "
            "other functions outside it, as in log(lead(x))."
        )
    call.inputs.append(key := get_lead_key(argument.value))
    return call.columns.compile_column(key)


def _compile_as_numeric(call: FunctionCall) -> CompiledExpression:
    x = call.compile_single_argument()
    return CompiledExpression("number", "", coerce_to_number(x, allow_codes=True), growth=x.growth)


def _compile_scaler(evaluate: Callable[..., Array], call: FunctionCall) -> CompiledExpression:
    """Compile center() or scale(); `evaluate(x, moments)` applies the training mean and standard deviation."""
    x = call.compile_single_argument()
    return call.create_stateful_transform("number", [coerce_to_number(x)], bases.fit_scale, evaluate, x.growth)


def _compile_standardize(call: FunctionCall) -> CompiledExpression:
    """Compile standardize(): scale() with patsy's options and its default of ddof=0."""
    usage = "x, center=True, rescale=True, ddof=0"
    (tree,), keyword_args = call.parse_arguments(usage, 1, 1, "center", "rescale", "ddof")
    options = {"center": True, "rescale": True, "ddof": 0} | {
        name: read_literal(arg) for name, arg in keyword_args.items()
    }
    if any(option not in (0, 1) for option in options.values()):
        raise call.create_usage_error(usage)

    def fit_moments(counts: Array | None, x: Array) -> tuple[Array, ...]:
        (moments,) = bases.fit_scale(counts, x, int(options["ddof"] == 1))
        return (np.where([options["center"] == 1, options["rescale"] == 1], moments, [0, 1]),)

    x = call.compile(tree)
    return call.create_stateful_transform("number", [coerce_to_number(x)], fit_moments, bases.apply_scale, x.growth)


def _compile_normal(call: FunctionCall) -> CompiledExpression:
    x = call.compile_single_argument()
    return call.create_stateful_transform(
        "number",
        [coerce_to_number(x)],
        bases.fit_normal_scores,
        bases.evaluate_normal_scores,
        max(x.growth, Growth.LINEAR_TAILS),
    )


def _compile_spline(call: FunctionCall, nonlinear_only: bool = False) -> CompiledExpression:
    """Compile ns(), or bend() if `nonlinear_only` is True."""
    (tree, *df_args), keyword_args = call.parse_arguments("x, df=3", 1, 2, "df")
    x = call.compile(tree)
    df = call.parse_integer([*df_args, *keyword_args.values()], "df", MAX_SPLINE_DF)
    fit_basis = partial(bases.fit_spline, df=df, nonlinear_only=nonlinear_only)
    growth = x.growth if df == 1 else max(x.growth, Growth.LINEAR_TAILS)
    return replace(
        call.create_stateful_transform("matrix", [coerce_to_number(x)], fit_basis, bases.evaluate_spline, growth),
        is_penalised=nonlinear_only,
    )


def _compile_poly(call: FunctionCall) -> CompiledExpression:
    """Compile poly() of one or more variables: orthonormal polynomials, or raw powers with raw=TRUE."""
    usage = "x, y, degree=2, raw=FALSE"
    variables, keyword_args = call.parse_arguments(usage, 1, math.inf, "degree", "raw")
    degree_args = [keyword_args["degree"]] if "degree" in keyword_args else []
    while len(variables) > 1 and read_literal(variables[-1]) is not None:
        degree_args.append(variables.pop())
    degree = call.parse_integer(degree_args, "degree", MAX_DEGREE)
    raw = keyword_args.get("raw", create_node("truth", "FALSE"))
    if raw.kind != "truth" and raw.text not in ("T", "F"):
        raise call.create_usage_error(usage)
    variable_count = len(variables)
    require_column_limit(math.comb(variable_count + degree, degree) - 1, call.tree.text)
    values = [call.compile(variable) for variable in variables]
    evaluators = list(map(coerce_to_number, values))
    growth = max(value.growth for value in values) if degree == 1 else Growth.CURVED
    if raw.text.startswith("T"):
        return call.create_stateful_transform(
            "matrix",
            evaluators,
            lambda *inputs: (),
            lambda *inputs: bases.cross_polynomials([bases.compute_powers(x, degree) for x in inputs], degree),
            growth,
        )
    return call.create_stateful_transform(
        "matrix",
        evaluators,
        lambda counts, *inputs: tuple(bases.fit_polynomial(counts, x, degree) for x in inputs),
        lambda *args: bases.cross_polynomials(
            list(map(bases.evaluate_polynomial, args[:variable_count], args[variable_count:])), degree
        ),
        growth,
    )


def _compile_factor(call: FunctionCall) -> CompiledExpression:
    """Compile C(), factor() or as.factor(), with an optional contrast and level order."""
    (x, *contrast_args), keyword_args = call.parse_arguments(contrasts.USAGE, 1, 2, "contrast", "levels")
    levels_arg = keyword_args.pop("levels", None)
    return contrasts.apply_contrast(
        call, _convert_to_factor(call, call.compile(x)), [*contrast_args, *keyword_args.values()], levels_arg
    )


def _convert_to_factor(call: FunctionCall, value: CompiledExpression) -> CompiledExpression:
    """Convert `value` to a factor. A numeric value maps to the nearest level observed in training."""
    text = call.tree.text
    if value.kind not in ("number", "matrix") and not value.is_ordinal:
        return coerce_to_factor(value)

    def fit_levels(counts: Array | None, x: Array) -> tuple[Array, ...]:
        observed = np.unique(np.rint(x).clip(0, len(value.labels) - 1) if value.is_ordinal else x)
        if len(observed) > MAX_FACTOR_LEVELS:
            raise FormulaError(
                f"{truncate_text(text)} has {len(observed):,} levels, and the limit is {MAX_FACTOR_LEVELS:,}. "
                f"For a curve, write ns({truncate_text(value.text)}, 4)."
            )
        return (observed,)

    def get_levels(constants: Constants) -> Any:
        (observed,) = constants[text]
        return [value.labels[int(code)] for code in observed] if value.is_ordinal else observed

    def find_nearest_level(x: Array, observed: Array) -> Array:
        return (observed[:-1] / 2 + observed[1:] / 2).searchsorted(x) + 0 * x

    evaluator = value.evaluate if value.is_ordinal else coerce_to_number(value)
    return replace(
        call.create_stateful_transform("factor", [evaluator], fit_levels, find_nearest_level), levels=get_levels
    )


def _compile_interaction(call: FunctionCall) -> CompiledExpression:
    """Compile interaction(): one factor whose levels are the combinations of the arguments' levels.

    If every argument is a z column, only the combinations in the schema are levels.
    """
    args = call.parse_arguments("a, b", 1, math.inf)[0]
    factors = [call.compile(create_node("call", "factor", [arg])) for arg in args]
    schema = call.columns.schema
    if all(arg.kind == "name" and arg.value in schema.z for arg in args):
        z_indices = [schema.z.index(arg.value) for arg in args]
        level_combinations = [tuple(level[z_index] for z_index in z_indices) for level in schema.levels]
        unique_combinations = list(dict.fromkeys(level_combinations))
        codes = np.array([unique_combinations.index(combination) for combination in level_combinations], dtype=float)
        names = [", ".join(map(str, combination)) for combination in unique_combinations]
        return CompiledExpression(
            "factor", "", lambda scope: codes.take(scope.z), is_cell_factor=True, levels=lambda constants: names
        )

    def compute_codes(scope: EvaluationScope) -> Any:
        code = 0.0
        stride = 1
        for factor in factors:
            code = code + stride * factor.evaluate(scope)
            stride *= len(factor.levels(scope.constants))
            require_column_limit(stride, call.tree.text)
        return code

    def get_levels(constants: Constants) -> list[str]:
        level_names = [map(format_level, factor.levels(constants)) for factor in reversed(factors)]
        return [", ".join(reversed(combination)) for combination in product(*level_names)]

    return CompiledExpression(
        "factor", "", compute_codes, is_cell_factor=all(factor.is_cell_factor for factor in factors), levels=get_levels
    )


_UNARY_FUNCTIONS = (
    "log1p",
    "log2",
    "log10",
    "exp",
    "sqrt",
    "abs",
    "sign",
    "sin",
    "cos",
    "tan",
    "tanh",
    "expm1",
    "floor",
)
_NUMPY_ONLY_FUNCTIONS = (
    "arcsin",
    "arccos",
    "arctan",
    "sinh",
    "cosh",
    "arcsinh",
    "arctanh",
    "exp2",
    "cbrt",
    "ceil",
    "round",
    "square",
)
_FUNCTIONS: dict[str, Callable[[FunctionCall], CompiledExpression]] = {
    "I": FunctionCall.compile_single_argument,
    **dict.fromkeys(("C", "factor", "as.factor"), _compile_factor),
    "interaction": _compile_interaction,
    "as.numeric": _compile_as_numeric,
    "poly": _compile_poly,
    "ns": _compile_spline,
    "bend": partial(_compile_spline, nonlinear_only=True),
    "bs": splines.compile_b_spline,
    "cr": splines.compile_cubic_spline,
    "standardize": _compile_standardize,
    "normal": _compile_normal,
    "center": partial(_compile_scaler, bases.apply_center),
    "scale": partial(_compile_scaler, bases.apply_scale),
    "log": _compile_log,
    **{name: partial(_compile_elementwise, getattr(np, name), "x") for name in _UNARY_FUNCTIONS},
    "pmin": partial(_compile_extremum, np.minimum),
    "pmax": partial(_compile_extremum, np.maximum),
    "ifelse": _compile_ifelse,
    "lead": _compile_lead,
    **dict.fromkeys(history.USAGE, history.compile_history_call),
}
_FUNCTION_ALIASES: dict[str, Callable[[FunctionCall], CompiledExpression]] = {
    **{f"np.{name}": _FUNCTIONS[name] for name in ("log", *_UNARY_FUNCTIONS)},
    "np.absolute": _FUNCTIONS["abs"],
    "np.minimum": _FUNCTIONS["pmin"],
    "np.maximum": _FUNCTIONS["pmax"],
    "np.where": _compile_ifelse,
    **{f"np.{name}": partial(_compile_elementwise, getattr(np, name), "x") for name in _NUMPY_ONLY_FUNCTIONS},
    "np.clip": partial(_compile_elementwise, np.clip, "x, 0, 1"),
    "np.power": partial(_compile_elementwise, np.power, "x, 2"),
}
_UNSUPPORTED_FUNCTION_HINTS = {
    name: hint
    for names, hint in {
        "cc s te ti rcs pspline lo": "For a smooth curve write ns(x, 4), which is linear beyond the data.",
        "mean median sd std var sum": "Write center(x) or scale(x), which keep the training data's values.",
        "min max clip": "Write pmin(x, y) or pmax(x, y) to compare within a row.",
        "shift diff": "Write lag(x) for the value one step earlier, and I(x - lag(x)) for the change.",
        "offset": "There are no offsets. Write the column as an ordinary term, and its coefficient is estimated.",
        "cut": "Write conditions such as I(x > 1) + I(x > 5), or ns(x, 4).",
        "relevel ordered": 'Write C(x, Treatment("b")) to choose the reference.',
        "Treatment Sum Helmert Diff Poly": "A contrast belongs inside C(), as in C(x, Sum).",
        "c": "c() belongs after %in%. For a factor write factor(x).",
        "polym": "Write poly(x, y, degree=2).",
        "ln": "Write log(x).",
        "pow": "Write I(x^2).",
    }.items()
    for name in names.split()
}


def compile_call(call: FunctionCall) -> CompiledExpression:
    """Dispatch `call` to its handler. Raise FormulaError with a hint if the function is not in the allow-list."""
    name = call.tree.value
    function = _FUNCTIONS.get(name) or _FUNCTION_ALIASES.get(name)
    if function is not None:
        return function(call)
    hint = _UNSUPPORTED_FUNCTION_HINTS.get(name.rpartition(".")[2])
    if hint is None:
        suggestion = "".join(
            f"Did you mean {match}()? " for match in get_close_matches(name[:50].lower(), _FUNCTIONS, n=1)
        )
        hint = f"{suggestion}The functions are {', '.join(_FUNCTIONS)} and Q."
    raise FormulaError(f"{truncate_text(name)}() cannot be used in a formula or rule. {hint}")
