"""patsy's bs() and cr(): identical to patsy within the boundary knots, and extrapolated linearly outside them."""

from typing import Any

import numpy as np
lazy from numpy.polynomial.polynomial import polyder, polyval
lazy from scipy.interpolate import BSpline, CubicSpline

from cfstat.core.errors import FormulaError
from cfstat.data.trajectories import Array
from cfstat.formula.bases import compute_quantiles
from cfstat.formula.calls import MAX_SPLINE_DF, FunctionCall
from cfstat.formula.compiled import CompiledExpression, Growth, coerce_to_number
from cfstat.formula.syntax import read_literal, read_literals, truncate_text

_BOUND_KEYWORDS = ("lower_bound", "upper_bound")


def compile_b_spline(call: FunctionCall) -> CompiledExpression:
    """Compile a call to bs(), a B-spline basis."""
    x, options = _parse_options(
        call, "x, df=4, degree=3", "df", "knots", "degree", "include_intercept", *_BOUND_KEYWORDS
    )
    degree = options.get("degree", 3)
    dropped_count = int(not options.get("include_intercept"))
    if degree not in range(6):
        raise FormulaError(f"{truncate_text(call.tree.text)} has degree={degree!r}; expected an integer from 0 to 5.")
    degree = int(degree)

    def fit_basis(counts: Array | None, x: Array) -> tuple[Array, ...]:
        knots = _compute_knots(call, options, counts, x, x, df_offset=degree + 1 - dropped_count)
        padded_knots = np.pad(knots, degree, mode="edge")
        return _convert_to_piecewise(padded_knots, np.eye(len(padded_knots) - degree - 1)[:, dropped_count:], degree)

    return call.create_stateful_transform(
        "matrix", [coerce_to_number(x)], fit_basis, _evaluate_piecewise, max(x.growth, Growth.LINEAR_TAILS)
    )


def compile_cubic_spline(call: FunctionCall) -> CompiledExpression:
    """Compile a call to cr(), a natural cubic regression spline basis."""
    usage = 'x, df=4, constraints="center"'
    x, options = _parse_options(call, usage, "df", "knots", *_BOUND_KEYWORDS, "constraints")
    if options.get("constraints", "center") != "center":
        raise call.create_usage_error(usage)
    is_centred = "constraints" in options

    def fit_basis(counts: Array | None, x: Array) -> tuple[Array, ...]:
        in_bounds = x[(x >= options.get("lower_bound", -np.inf)) & (x <= options.get("upper_bound", np.inf))]
        knots = np.unique(_compute_knots(call, options, None, x, np.unique(in_bounds), df_offset=2 - is_centred))
        # Column j is the natural cubic spline that is 1 at knot j and 0 at the others.
        spline = CubicSpline(knots, np.eye(len(knots)), bc_type="natural")
        breakpoints, pieces = _add_linear_tails(knots, spline.c[::-1])
        if is_centred:
            means = np.average(_evaluate_piecewise(x, breakpoints, pieces), axis=1, weights=counts)
            pieces = pieces @ np.linalg.qr(means[:, None], mode="complete")[0][:, 1:]
        return breakpoints, pieces

    return call.create_stateful_transform(
        "matrix", [coerce_to_number(x)], fit_basis, _evaluate_piecewise, max(x.growth, Growth.LINEAR_TAILS)
    )


def _parse_options(call: FunctionCall, usage: str, *keywords: str) -> tuple[CompiledExpression, dict[str, Any]]:
    """Return the compiled first argument of `call` and its literal options; `keywords` gives their positional order."""
    (x, *positional), keyword_args = call.parse_arguments(usage, 1, 1 + len(keywords), *keywords)
    option_nodes = dict(zip(keywords, positional)) | keyword_args
    options: dict[str, Any] = {
        name: (read_literals if name == "knots" else read_literal)(tree) for name, tree in option_nodes.items()
    }
    if (
        None in options.values()
        or len(option_nodes) < len(positional) + len(keyword_args)
        or not options.keys() & {"df", "knots"}
    ):
        raise call.create_usage_error(usage)
    numbers = [*options.get("knots", ()), *(value for name, value in options.items() if name != "constraints")]
    if any(isinstance(value, str) for value in numbers) or len(options.get("knots", ())) > MAX_SPLINE_DF:
        raise call.create_usage_error(usage)
    if "df" in options:
        options["df"] = call.parse_integer([option_nodes["df"]], "df", MAX_SPLINE_DF)
    return call.compile(x), options


def _compute_knots(
    call: FunctionCall, options: dict[str, Any], counts: Array | None, x: Array, sample: Array, df_offset: int
) -> Array:
    """Return the boundary knots of `x` with df - `df_offset` inner knots between them.

    The inner knots are options["knots"] if present, and otherwise quantiles of `sample` weighted by `counts`.
    """
    low = options.get("lower_bound", x.min())
    high = options.get("upper_bound", x.max())
    display_text = truncate_text(call.tree.text)
    inner_count = options["df"] - df_offset if "df" in options else len(options["knots"])
    if inner_count < 0 or len(options.get("knots", range(inner_count))) != inner_count:
        raise FormulaError(
            f"{display_text} has df={options['df']}; expected {df_offset} plus the number of inner knots, "
            f"so at least {df_offset}."
        )
    if low >= high or not len(sample):
        raise FormulaError(
            f"{display_text} has bounds {low:g} and {high:g} with {len(sample):,} sample values; "
            "expected lower_bound < upper_bound and at least one value."
        )
    inner_knots = (
        np.sort(options["knots"]) if "knots" in options else compute_quantiles(counts, sample, inner_count + 1)[1:-1]
    )
    if ((inner_knots < low) | (inner_knots > high)).any():
        raise FormulaError(f"{display_text} has a knot outside its bounds, which are {low:g} and {high:g}.")
    return np.concatenate([[low], inner_knots, [high]], dtype=float)


def _convert_to_piecewise(padded_knots: Array, coefficients: Array, degree: int) -> tuple[Array, Array]:
    """Return the distinct knots and the B-splines' Taylor coefficients at the start of each interval."""
    spline = BSpline(padded_knots, coefficients, degree)
    knots = np.unique(padded_knots)
    factorials = np.cumprod([1, *range(1, degree + 1)])
    return _add_linear_tails(knots, np.array([spline(knots[:-1], nu) / factorials[nu] for nu in range(degree + 1)]))


def _add_linear_tails(knots: Array, pieces: Array) -> tuple[Array, Array]:
    """Extend the coefficients `pieces`, shape (powers, intervals, columns), by the tangent line at each boundary."""
    left_tail = np.zeros_like(pieces[:, :1])
    right_tail = np.zeros_like(pieces[:, :1])
    last_width = knots[-1] - knots[-2]
    left_tail[:2] = pieces[:2, :1]
    right_tail[0] = polyval(last_width, pieces[:, -1])
    right_tail[1:2] = polyval(last_width, polyder(pieces[:, -1]))
    return knots, np.concatenate([left_tail, pieces, right_tail], axis=1)


def _evaluate_piecewise(x: Array, knots: Array, pieces: Array) -> Array:
    """Evaluate the piecewise polynomials `pieces` at `x` by Horner's method; return shape (columns, n)."""
    interval = knots.searchsorted(x, "right")
    offset = (x - knots.take(np.maximum(interval - 1, 0)))[:, None]
    result = np.zeros(1)
    for coefficients in pieces[::-1]:
        result = result * offset + coefficients.take(interval, axis=0)
    return result.T
