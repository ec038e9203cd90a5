"""Fit a design matrix specification to training rows."""

from functools import lru_cache

import numpy as np

from cfstat.core.errors import DataError, FormulaError
from cfstat.data.history_features import HistoryFeature
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.formula.bases import convert_to_counts
from cfstat.formula.calls import require_column_limit
from cfstat.formula.columns import ColumnIndex, get_column_index, list_lead_columns
from cfstat.formula.compiled import (
    CompiledExpression,
    EvaluationScope,
    Input,
    broadcast_to_rows,
    format_level,
    require_finite_values,
)
from cfstat.formula.contrasts import ContrastCoding
from cfstat.formula.design import Design, TransformState
from cfstat.formula.program import (
    DesignFactor,
    collect_inputs,
    compile_factor,
    compute_factor_shapes,
    get_extrapolation_margin,
    get_factor_coding,
)
from cfstat.formula.responses import extract_right_side
from cfstat.formula.syntax import truncate_text
from cfstat.formula.terms import FactorShape, Terms, encode_terms, read_terms


def build_design(
    rhs: str, schema: Schema, observations: ObservationBatch, *, with_action: bool = True, weights: Array | None = None
) -> Design:
    """Compile the right-hand side `rhs`, estimating its knots, centres and input ranges from `observations`.

    Parameters
    ----------
    rhs : str
        A one-sided formula; the ~ is optional.
    schema : Schema
    observations : ObservationBatch
        Complete training rows, with the history features that `find_history_terms` returns.
    with_action : bool
        False for a model of variables that precede the action. `rhs` then cannot reference the action, which may be
        missing. History features of the action remain available, since they cover only earlier steps.
    weights : (n,) array, optional
        Row weights for the knots, centres, scales and normal scores. Their scale does not matter, and a row of
        weight zero is left out.

    Returns
    -------
    Design

    Raises
    ------
    FormulaError
        If `rhs` cannot be parsed, is too large, or is not finite on `observations`.
    """
    columns = get_column_index(schema, with_action)
    terms = read_terms(extract_right_side(rhs), columns)
    if weights is not None and not weights.all():
        observations = observations.take(np.flatnonzero(weights))
        weights = weights[weights > 0]
    if not len(observations):
        raise DataError(f"There are no complete rows on which to fit {truncate_text(rhs)!r}.")
    values = [compile_factor(text, columns)[0] for text in terms.factors]
    dependencies = collect_inputs(terms.factors, columns)
    variables = columns.list_table_columns(dependencies)
    inputs = {
        name: np.ascontiguousarray(columns.read_column(name, observations), float)
        for name in columns.list_inputs(dependencies)
    }
    counts = None if weights is None else convert_to_counts(weights)
    scope = EvaluationScope(inputs, observations.z, observations.action, {}, is_fitting=True, counts=counts)
    cell_scope = _build_cell_scope(columns)
    parts = []
    levels = []
    cell_codes = []
    with np.errstate(all="ignore"):
        for text, value in zip(terms.factors, values):
            if value.is_cell_factor:
                cell_codes.append(value.evaluate(cell_scope))
            else:
                parts.append(DesignFactor(text, _fit_factor(value, scope), get_extrapolation_margin(value)))
            levels.append(tuple(map(format_level, value.levels(scope.constants))))
    shapes = compute_factor_shapes(values, parts, scope.constants)
    codings = tuple(get_factor_coding(value, scope.constants) for value in values)
    suffixes = tuple(level_names or value.suffixes for value, level_names in zip(values, levels))
    names, products, basis_index, cell_level_indices = _compute_column_layout(
        terms, shapes, suffixes, codings, tuple(value.is_cell_factor for value in values)
    )
    cell_weights = np.ones((len(cell_scope.z), len(names)))
    for codes, level_indices, factor_coding in zip(
        cell_codes,
        cell_level_indices,
        (candidate_coding for candidate_coding, value in zip(codings, values) if value.is_cell_factor),
    ):
        factor_weights = (
            codes[:, None] == level_indices
            if factor_coding is None
            else factor_coding.matrix[codes.astype(int)][:, level_indices]
        )
        cell_weights *= np.where(level_indices < 0, 1, factor_weights)
    return Design(
        formula=terms.formula,
        names=names,
        variables=variables,
        uses_z=any(name in schema.z for name in variables),
        basis_index=basis_index.copy(),
        cell_weights=cell_weights,
        schema=schema,
        with_action=with_action,
        factors=tuple(parts),
        products=products.copy(),
        transform_states=tuple(TransformState(text, arrays) for text, arrays in scope.constants.items()),
        ranges=np.array([_compute_input_range(columns, name, x) for name, x in inputs.items()], dtype=float).reshape(
            -1, 2
        ),
    )


def find_history_terms(rhs: str, schema: Schema) -> tuple[HistoryFeature, ...]:
    """Return the sorted history features that `rhs` references. Raise FormulaError if `rhs` is invalid."""
    return _find_history_features(rhs, get_column_index(schema, True))


def mark_complete_rows(rhs: str, schema: Schema, frame: ObservationBatch) -> Array:
    """Return whether each row of `frame` has every input of `rhs`, which may read only what precedes the action."""
    columns = get_column_index(schema, False)
    dependencies = collect_inputs(read_terms(extract_right_side(rhs), columns).factors, columns)
    if list_lead_columns(dependencies):
        raise FormulaError(f"{truncate_text(rhs)!r} cannot read lead() here, since that follows the action.")
    is_complete = np.ones(len(frame), dtype=bool)
    for name in columns.list_inputs(dependencies):
        is_complete &= ~np.isnan(columns.read_column(name, frame))
    return is_complete


@lru_cache(maxsize=1024)
def _find_history_features(rhs: str, columns: ColumnIndex) -> tuple[HistoryFeature, ...]:
    dependencies = collect_inputs(read_terms(extract_right_side(rhs), columns).factors, columns)
    return tuple(sorted(dependency for dependency in dependencies if isinstance(dependency, HistoryFeature)))


def _build_cell_scope(columns: ColumnIndex) -> EvaluationScope:
    """Return a scope with one row per cell, that is, per combination of z level and action."""
    action_count = len(columns.schema.actions) if columns.with_action else 1
    z, action = np.divmod(np.arange(len(columns.schema.levels) * action_count), action_count)
    return EvaluationScope({}, z, action, {})


def _compute_input_range(columns: ColumnIndex, name: Input, x: Array) -> tuple[float, float]:
    """Return the (min, max) of the values `x` of input `name`, or the full code range if it is categorical."""
    labels = None if isinstance(name, HistoryFeature) else columns.variables[name].labels
    return (float(np.fmin.reduce(x)), float(np.fmax.reduce(x))) if labels is None else (0, len(labels) - 1)


def _fit_factor(value: CompiledExpression, scope: EvaluationScope) -> Array:
    """Fit the constants of `value` on `scope`, validate it, and return a central value for each of its columns."""
    result = broadcast_to_rows(value.evaluate(scope), scope)
    counts = scope.counts
    if value.kind == "matrix":
        if not np.isfinite(result).all():
            raise FormulaError(f"{truncate_text(value.text)} is not finite: it overflows. Rescale the column.")
        return result[:, result.shape[1] // 2].copy()
    require_finite_values(value.text, result)
    if value.kind == "number":
        return np.array([(result / len(result)).sum() if counts is None else result @ (counts / counts.sum())])
    level_count = len(value.levels(scope.constants))
    require_column_limit(level_count, value.text)
    level_totals = np.bincount(np.rint(result).clip(0, level_count - 1).astype(int), counts, minlength=level_count)
    factor_coding = get_factor_coding(value, scope.constants)
    return (level_totals if factor_coding is None else level_totals @ factor_coding.matrix) / level_totals.sum()


@lru_cache(maxsize=256)
def _compute_column_layout(
    terms: Terms,
    shapes: tuple[FactorShape, ...],
    level_names: tuple[tuple[str, ...], ...],
    codings: tuple[ContrastCoding | None, ...],
    is_cell_factor: tuple[bool, ...],
) -> tuple[tuple[str, ...], Array, Array, Array]:
    """Return the layout of the p design columns.

    The result holds the column names; the distinct products, shape (products, max factors); each column's product
    index, shape (p,); and each column's level of each cell factor, shape (cell factors, p), with -1 if absent.
    """
    columns = [components for term in encode_terms(terms.terms, shapes).values() for components in term]
    offsets = np.cumsum(
        [1, *(0 if is_cell else shape.column_count for shape, is_cell in zip(shapes, is_cell_factor))]
    ).tolist()
    level_indices = np.full((len(shapes), len(columns)), -1)
    products: dict[tuple[int, ...], int] = {}
    names = []
    basis_index = []
    for column_index, components in enumerate(columns):
        name_parts = []
        for j, column, reduced in components:
            if factor_coding := codings[j]:
                column, suffix = (
                    factor_coding.reduced_columns[column - 1] if reduced else (column, factor_coding.names[column])
                )
                name_parts.append(terms.factors[j] + suffix)
            elif level_names[j]:
                name_parts.append(f"{terms.factors[j]}[{'T.' * reduced}{level_names[j][column]}]")
            else:
                name_parts.append(terms.factors[j] + f"[{column}]" * (shapes[j].column_count > 1))
            level_indices[j, column_index] = column
        names.append(":".join(name_parts) or "Intercept")
        part_indices = tuple(
            sorted(offsets[j] + int(level_indices[j, column_index]) for j, _, _ in components if not is_cell_factor[j])
        )
        basis_index.append(products.setdefault(part_indices, len(products)))
    max_factor_count = max(1, *map(len, products))
    padded_products = np.array(
        [part_indices + (0,) * (max_factor_count - len(part_indices)) for part_indices in products]
    )
    return tuple(names), padded_products, np.array(basis_index), level_indices[np.array(is_cell_factor, dtype=bool)]
