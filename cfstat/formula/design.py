"""A compiled formula, as plain data."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from cfstat import tuning
from cfstat.core.errors import FormulaError
from cfstat.data.history_features import HistoryFeature, HistoryFeatures
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.formula.calls import require_column_limit
from cfstat.formula.columns import ColumnIndex, get_column_index, list_lead_columns
from cfstat.formula.compiled import CompiledExpression, Constants, Growth, Input
from cfstat.formula.program import (
    BasisProgram,
    DesignFactor,
    collect_inputs,
    compile_factor,
    compute_factor_shapes,
    get_factor_coding,
)
from cfstat.formula.syntax import truncate_text
from cfstat.formula.terms import encode_terms, read_terms


@dataclass(frozen=True, eq=False)
class TransformState:
    """The fitted state (knots, centres or levels) of one call in a formula."""

    text: str
    arrays: tuple[Array, ...]


@dataclass(frozen=True, eq=False)
class Design:
    """A formula's right-hand side with the state fitted on its training rows. Created by `build_design`.

    The design matrix is factored: column j of a row is `basis[basis_index[j]] * cell_weights[cell, j]`.

    Attributes
    ----------
    formula : str
        The right-hand side, with `.` expanded.
    names : tuple of str
        The p columns of the matrix.
    variables : tuple of str
        The table's columns that are read, directly or through a history feature.
    uses_z : bool
    basis_index : (p,) integer array
    cell_weights : (cells, p) array
        Zeros and ones, unless the action or z has a contrast such as Sum.
    """

    formula: str
    names: tuple[str, ...]
    variables: tuple[str, ...]
    uses_z: bool
    basis_index: Array
    cell_weights: Array
    schema: Schema
    with_action: bool
    factors: tuple[DesignFactor, ...]
    products: Array  # (M, depth): the parts' columns, counted from 1, that each row of the basis multiplies; 0 pads
    transform_states: tuple[TransformState, ...]
    ranges: Array  # (inputs, 2): the training range of each input column and history feature

    def evaluate_basis(self, observations: ObservationBatch) -> Array:
        """Return the distinct products of all factors other than the bare action and z, shape (M, n).

        States, time and history features are clamped near their training range. Finite inputs give finite results.
        """
        return self._program.evaluate_basis(observations)

    def compute_cell_index(self, observations: ObservationBatch) -> Array:
        """Return each row's index into `cell_weights`, shape (n,). If `with_action`, every row must have an action."""
        z = observations.z.astype(np.intp, copy=False)
        return z * len(self.schema.actions) + observations.action if self.with_action else z

    def build_matrix(self, observations: ObservationBatch) -> Array:
        """Return the dense design matrix, shape (n, p)."""
        matrix = self.cell_weights.take(self.compute_cell_index(observations), axis=0)
        matrix *= self.evaluate_basis(observations).take(self.basis_index, axis=0).T
        return matrix

    @cached_property
    def history_terms(self) -> tuple[HistoryFeature, ...]:
        """The history features that an input batch must contain."""
        return tuple(input_key for input_key in self._inputs if isinstance(input_key, HistoryFeature))

    @cached_property
    def leads(self) -> tuple[str, ...]:
        """The columns whose next-step value the formula reads."""
        return tuple(list_lead_columns(self._inputs))

    @cached_property
    def reads_action(self) -> bool:
        """Whether the formula reads the current action, as opposed to lagged actions only."""
        return self.schema.action in collect_inputs(read_terms(self.formula, self._columns).factors, self._columns)

    @cached_property
    def term_slices(self) -> dict[tuple[str, ...], slice]:
        """The column slice of each term, keyed by its factors; the intercept's key is the empty tuple."""
        terms = read_terms(self.formula, self._columns)
        values = [compile_factor(text, self._columns)[0] for text in terms.factors]
        slices = {}
        start = 0
        for term, columns in encode_terms(
            terms.terms, compute_factor_shapes(values, self.factors, self._constants)
        ).items():
            slices[tuple(terms.factors[j] for j in term)] = slice(start, start + len(columns))
            start += len(columns)
        return slices

    def get_contrasts(self, text: str) -> tuple[tuple[Any, ...], Array] | None:
        """Return the levels and the (levels, columns) contrast matrix of the main effect `text`; None if numeric."""
        value = compile_factor(text, self._columns)[0]
        if not (levels := tuple(value.levels(self._constants))):
            return None
        explicit_coding = get_factor_coding(value, self._constants)
        matrix = np.eye(len(levels)) if explicit_coding is None else explicit_coding.matrix
        columns = self.term_slices[(text,)]
        if columns.stop - columns.start == len(levels):
            return levels, matrix
        return levels, matrix[:, 1:] if explicit_coding is None else matrix[
            :, [j for j, _ in explicit_coding.reduced_columns]
        ]

    @cached_property
    def is_penalised(self) -> Array:
        """A mask of shape (M,) that is True for the basis rows that contain a bend()."""
        return np.array([False, *(value.is_penalised for value in self._column_values)])[self.products].max(axis=1)

    @cached_property
    def is_curved(self) -> bool:
        """Whether some row of the basis is not affine in the inputs, given the action and z."""
        growth = np.array([Growth.CONSTANT, *(value.growth for value in self._column_values)])
        return bool(growth[self.products].sum(axis=1).max() > Growth.AFFINE)

    def validate(self) -> None:
        """Raise FormulaError unless the formula passes the allow-list and matches the arrays; used after loading."""
        try:
            is_consistent = self._is_consistent()
        except FormulaError:
            raise
        except ArithmeticError, AttributeError, LookupError, TypeError, ValueError:
            is_consistent = False
        if not is_consistent:
            raise FormulaError(
                f"The design of {truncate_text(repr(self.formula))} is damaged: its arrays do not match the formula. "
                "Fit it again."
            )

    def _is_consistent(self) -> bool:
        schema = self.schema
        columns = self._columns
        factors = read_terms(self.formula, columns).factors
        require_column_limit(
            max(len(self.names), len(self.products), *(len(part.default_values) for part in self.factors))
        )
        texts = [part.text for part in self.factors]
        cell_count = len(schema.levels) * (len(schema.actions) if self.with_action else 1)
        numeric_arrays = [self.cell_weights, self.ranges, *(part.default_values for part in self.factors)]
        numeric_arrays += [array for learned in self.transform_states for array in learned.arrays]
        if not (
            texts == [text for text in factors if text in set(texts)]
            and self.variables == columns.list_table_columns(collect_inputs(factors, columns))
            and all(part.margin in (tuning.LINEAR_TERM_MARGIN, tuning.NONLINEAR_TERM_MARGIN) for part in self.factors)
            and self.cell_weights.shape == (cell_count, len(self.names))
            and self.basis_index.shape == (len(self.names),)
            and self.ranges.shape == (len(self._inputs), 2)
            and self.products.shape[1] <= max(1, len(self.factors))
            and min(self.products.min(), self.basis_index.min()) >= 0
            and all(np.isfinite(array).all() for array in numeric_arrays)
        ):
            return False
        zero = np.zeros(2, dtype=int)
        state = np.zeros((2, len(schema.states)))
        covariates = np.zeros((2, len(schema.covariates)))
        probe = ObservationBatch(state, zero, zero, np.zeros(2), covariates, np.ones((2, 0), dtype=bool))
        probe = probe.replace_fields(lead=np.hstack([state, covariates]))
        return bool(
            np.isfinite(self.build_matrix(HistoryFeatures(self.history_terms).attach_to_next_step(None, probe))).all()
        )

    @cached_property
    def _columns(self) -> ColumnIndex:
        return get_column_index(self.schema, self.with_action)

    @cached_property
    def _inputs(self) -> tuple[Input, ...]:
        return self._columns.list_inputs(collect_inputs((part.text for part in self.factors), self._columns))

    @property
    def _column_values(self) -> list[CompiledExpression]:
        """The compiled expression behind each of the parts' columns."""
        return [compile_factor(part.text, self._columns)[0] for part in self.factors for _ in part.default_values]

    @property
    def _constants(self) -> Constants:
        return {learned.text: learned.arrays for learned in self.transform_states}

    @cached_property
    def _program(self) -> BasisProgram:
        return BasisProgram(self._columns, self._inputs, self.ranges, self.factors, self.products, self._constants)

    def __getstate__(self) -> dict[str, Any]:
        """Return only the dataclass fields; the cached program holds closures and is rebuilt on demand."""
        return {field.name: getattr(self, field.name) for field in fields(self)}
