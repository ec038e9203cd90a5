"""Fast evaluation of a design's basis, with finite results for states far outside the training range."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from cfstat import tuning
from cfstat.data.history_features import HistoryFeature
from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.formula.columns import ColumnIndex, get_lead_key
from cfstat.formula.compiled import (
    CompiledExpression,
    Constants,
    EvaluationScope,
    Growth,
    Input,
    broadcast_to_rows,
    coerce_to_factor,
    format_level,
)
from cfstat.formula.contrasts import ContrastCoding, build_contrast_coding
from cfstat.formula.expressions import compile_expression
from cfstat.formula.terms import FactorShape

BLOCK_ROWS = 8192  # rows per block, so that intermediate arrays fit in the CPU cache
SMALL_BATCH_ROWS = 256  # up to this row count, numpy call overhead exceeds the cost of copying


@dataclass(frozen=True, eq=False)
class DesignFactor:
    """A factor of the formula that is not the bare action or z."""

    text: str
    default_values: Array  # fallback value of each column or level, for rows on which the factor is not finite
    margin: float  # LOOSE_MARGIN or TIGHT_MARGIN: how far its inputs may leave their training range


def get_extrapolation_margin(value: CompiledExpression) -> float:
    """Return the extrapolation margin for the inputs of `value`, as a multiple of their training range."""
    return tuning.NONLINEAR_TERM_MARGIN if value.growth == Growth.CURVED else tuning.LINEAR_TERM_MARGIN


@lru_cache(maxsize=4096)
def compile_factor(text: str, columns: ColumnIndex) -> tuple[CompiledExpression, frozenset[Input]]:
    """Compile the factor `text`; return its value and the inputs that it reads.

    The value is a number, a matrix, a factor or a two-label state, which stays `labelled` to preserve fractions.
    """
    value, input_keys = compile_expression(text, columns)
    if not value.is_ordinal:
        value = coerce_to_factor(value)
    elif len(value.labels) == 2:
        labels = value.labels
        value = replace(value, levels=lambda constants: labels)
    else:
        value = replace(value, kind="number")
    return value, input_keys


def collect_inputs(factors: Iterable[str], columns: ColumnIndex) -> set[Input]:
    """Return the inputs that any of `factors` reads."""
    return {input_key for text in factors for input_key in compile_factor(text, columns)[1]}


def get_factor_coding(value: CompiledExpression, constants: Constants) -> ContrastCoding | None:
    """Return the coding of the factor `value`, or None if it has no explicit contrast."""
    return (
        build_contrast_coding(value.contrast, tuple(map(format_level, value.levels(constants))))
        if value.contrast
        else None
    )


def compute_factor_shapes(
    values: list[CompiledExpression], parts: Iterable[DesignFactor], constants: Constants
) -> tuple[FactorShape, ...]:
    """Return the shape of each factor. `parts` has one entry, in order, per factor not determined by action and z."""
    widths = (len(part.default_values) for part in parts)
    levels = [len(value.levels(constants)) for value in values]
    return tuple(
        FactorShape(count if value.is_cell_factor else next(widths), count > 0) for value, count in zip(values, levels)
    )


def _evaluate_into(value: CompiledExpression, scope: EvaluationScope, out: Array) -> None:
    """Evaluate `value` in `scope` and write its coded columns to `out`, shape (columns, rows)."""
    result = value.evaluate(scope)
    if value.kind == "factor":
        codes = broadcast_to_rows(result, scope)
        out[:] = codes == np.arange(len(out))[:, None]
        if contrast_coding := get_factor_coding(value, scope.constants):
            out[:] = contrast_coding.matrix.T @ out
        out[:, np.isnan(codes)] = np.nan
    elif value.kind == "labelled":
        out[0] = 1 - result
        out[1] = result
    else:
        out[:] = result


def _make_indexer(indices: list[int]) -> slice | Array:
    """Return `indices` as a slice if they are contiguous, which avoids a copy, and otherwise as an array."""
    is_contiguous = indices == list(range(indices[0], indices[-1] + 1))
    return slice(indices[0], indices[-1] + 1) if is_contiguous else np.array(indices)


class BasisProgram:
    """Evaluates a basis as products of the rows of a work table: ones, clamped inputs, then computed parts."""

    def __init__(
        self,
        columns: ColumnIndex,
        inputs: tuple[Input, ...],
        ranges: Array,
        parts: tuple[DesignFactor, ...],
        products: Array,
        constants: Constants,
    ) -> None:
        self.names = inputs
        self.constants = constants
        self._set_bounds(columns, ranges)
        self.sources: list[tuple[str, slice | Array, slice]] = []
        self.table_row_count = 1
        for field, index_by_name in (
            ("state", columns.states),
            ("covariates", columns.covariates),
            ("lead", columns.leads),
        ):
            if indices := [index_by_name[name] for name in self.names if name in index_by_name]:
                self.sources.append((field, _make_indexer(indices), self._reserve_rows(len(indices))))
        self.time_row = self._reserve_rows(1) if columns.schema.t in inputs[self.table_row_count - 1 :] else None
        self.history_terms = [(recall, 1 + j) for j, recall in enumerate(inputs) if isinstance(recall, HistoryFeature)]
        self.table_row_count = self.first_computed = 1 + len(self.names)

        row_by_name = {name: 1 + j for j, name in enumerate(self.names)}
        used_columns = set(products.ravel().tolist())
        self.computed: list[tuple[CompiledExpression, slice, DesignFactor, list[int]]] = []
        rows = [0]
        for part in parts:
            value, input_keys = compile_factor(part.text, columns)
            input_rows = [row_by_name[name] for name in columns.list_inputs(input_keys)]
            is_plain_input = value.is_input and part.margin == tuning.LINEAR_TERM_MARGIN
            if is_plain_input and (
                value.kind == "number" or (value.kind == "labelled" and len(rows) not in used_columns)
            ):
                rows += input_rows * len(part.default_values)
            else:
                row_slice = self._reserve_rows(len(part.default_values))
                self.computed.append((value, row_slice, part, input_rows))
                rows += range(row_slice.start, row_slice.stop)
        self.margins = {part.margin for _, _, part, _ in self.computed}
        self.factors = list(np.array(rows).take(products.T))
        self.products = [[row for row in product if row] or [0] for product in np.transpose(self.factors).tolist()]
        self.is_table = self.products == [[row] for row in range(self.table_row_count)]

    def _reserve_rows(self, count: int) -> slice:
        """Append `count` rows to the work table and return their slice."""
        self.table_row_count += count
        return slice(self.table_row_count - count, self.table_row_count)

    def _set_bounds(self, columns: ColumnIndex, ranges: Array) -> None:
        low, high = self.training_bounds = ranges[:, :1], ranges[:, 1:]
        # Covariates are never counterfactual or recursively predicted, so they are not clamped.
        covariate_names = {*columns.covariates, *map(get_lead_key, columns.covariates)}
        is_unbounded = np.array([name in covariate_names for name in self.names], dtype=bool)[:, None]
        with np.errstate(over="ignore"):
            span = np.where(is_unbounded, np.inf, high - low)
            self.linear_bounds = low - tuning.LINEAR_TERM_MARGIN * span, high + tuning.LINEAR_TERM_MARGIN * span
            self.nonlinear_bounds = (
                low - tuning.NONLINEAR_TERM_MARGIN * span,
                high + tuning.NONLINEAR_TERM_MARGIN * span,
            )

    def evaluate_basis(self, observations: ObservationBatch) -> Array:
        """Return the basis for `observations`, shape (basis functions, rows)."""
        row_count = len(observations.z)
        if row_count <= BLOCK_ROWS and self.is_table:
            return self._build_table(observations, slice(None), row_count)
        out = np.empty((len(self.products), row_count))
        for start in range(0, row_count, BLOCK_ROWS):
            rows = slice(start, start + BLOCK_ROWS)
            table = self._build_table(observations, rows, min(BLOCK_ROWS, row_count - start))
            block = out[:, rows]
            if len(self.factors) == 1:
                self._multiply_factors(table, block)
                continue
            try:
                with np.errstate(all="ignore", over="raise"):
                    self._multiply_factors(table, block)
            except FloatingPointError:
                max_magnitude = 1e300 ** (1 / len(self.factors))
                self._multiply_factors(table.clip(-max_magnitude, max_magnitude), block)
        return out

    def _multiply_factors(self, table: Array, out: Array) -> None:
        """Write the products of the rows of `table` to `out`, shape (basis functions, rows)."""
        if table.shape[1] <= SMALL_BATCH_ROWS:
            out[:] = table.take(self.factors[0], axis=0)
            for rows in self.factors[1:]:
                out *= table.take(rows, axis=0)
            return
        for target, (first, *others) in zip(out, self.products):
            if not others:
                target[:] = table[first]
            for j, row in enumerate(others):
                np.multiply(target if j else table[first], table[row], out=target)

    def _build_table(self, observations: ObservationBatch, rows: slice, row_count: int) -> Array:
        table = np.empty((self.table_row_count, row_count))
        table[0] = 1.0
        for field, indices, row_slice in self.sources:
            table[row_slice] = getattr(observations, field)[rows, indices].T
        if self.time_row:
            table[self.time_row] = observations.time[rows]
        for recall, row in self.history_terms:
            table[row] = observations.get_history_feature(recall)[rows]
        inputs = table[1 : self.first_computed]
        np.maximum(inputs, self.linear_bounds[0], out=inputs)
        np.minimum(inputs, self.linear_bounds[1], out=inputs)
        if self.computed:
            with np.errstate(all="ignore"):
                z = observations.z[rows]
                action = observations.action[rows]
                scopes = {
                    margin: self._make_scope(self._clamp_inputs(inputs, margin), z, action) for margin in self.margins
                }
                for value, row_slice, part, _ in self.computed:
                    _evaluate_into(value, scopes[part.margin], table[row_slice])
                if not np.isfinite(table[self.first_computed :]).all():
                    self._replace_non_finite(table, z, action)
        return table

    def _clamp_inputs(self, inputs: Array, margin: float) -> Array:
        """Clamp `inputs`, which are already within LOOSE_MARGIN, to `margin`."""
        return (
            inputs
            if margin == tuning.LINEAR_TERM_MARGIN
            else np.minimum(np.maximum(inputs, self.nonlinear_bounds[0]), self.nonlinear_bounds[1])
        )

    def _make_scope(self, inputs: Array, z: Array, action: Array) -> EvaluationScope:
        return EvaluationScope(dict(zip(self.names, inputs)), z, action, self.constants)

    def _replace_non_finite(self, table: Array, z: Array, action: Array) -> None:
        """Recompute non-finite entries with inputs clipped to the training range, falling back to `part.typical`."""
        for value, row_slice, part, inputs in self.computed:
            invalid = np.flatnonzero(~np.isfinite(table[row_slice]).all(axis=0))
            invalid = invalid[~np.isnan(table[:, invalid][inputs]).any(axis=0)]  # missing inputs propagate as NaN
            if len(invalid):
                clipped_inputs = table[1 : self.first_computed, invalid].clip(*self.training_bounds)
                recomputed = np.empty((len(part.default_values), len(invalid)))
                _evaluate_into(value, self._make_scope(clipped_inputs, z[invalid], action[invalid]), recomputed)
                table[row_slice, invalid] = np.where(
                    np.isfinite(recomputed).all(axis=0), recomputed, part.default_values[:, None]
                )
