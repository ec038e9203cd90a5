"""Coefficient tables, with cluster-robust standard errors for OLS and bootstrap standard errors otherwise."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
lazy from scipy.special import stdtrit

from cfstat import tuning
from cfstat.core.errors import DataError, format_list
from cfstat.core.progress import show_progress
from cfstat.core.random import create_rng
from cfstat.data import Panel, decode_trajectories, encode_panel
from cfstat.data.disclosure import count_people, find_suppressed_coefficients, is_small_cell
from cfstat.data.history_features import HistoryFeatures
from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.formula import Design
from cfstat.learners.linear import FactoredRegression, LinearPredictor
from cfstat.learners.stacking import StackedPredictor
from cfstat.transitions.noise.categorical import CategoricalEquation
from cfstat.transitions.noise.deterministic import DeterministicEquation
from cfstat.transitions.noise.jumps import JumpEquation
from cfstat.transitions.noise.ordered import OrderedEquation
from cfstat.transitions.problems import RegressionProblem, RegressionProblems
from cfstat.transitions.specification import ModelSpecification, ResponseSpecification
lazy from cfstat.formula.ols import fit_statsmodels_ols


@dataclass(frozen=True, eq=False)
class MeanFit:
    """The least-squares fit of a response's formula, regardless of its noise model."""

    response: str
    predictor: LinearPredictor
    is_estimated: Array  # mask of the estimated columns; the others are aliased
    row_count: int
    person_count: int
    r_squared: float
    sigma: float

    @property
    def aliased(self) -> list[str]:
        return [name for name, estimated in zip(self.predictor.design.names, self.is_estimated) if not estimated]


@dataclass(frozen=True, eq=False)
class Coefficients:
    response: str
    terms: tuple[str, ...]
    estimates: Array  # NaN where aliased or suppressed
    std_errors: Array
    degrees_of_freedom: float

    def tidy(self, level: float) -> pd.DataFrame:
        """Return the coefficient table, with t intervals at the confidence `level`."""
        half_width = stdtrit(self.degrees_of_freedom, (1 + level) / 2) * self.std_errors
        columns = {"response": self.response, "term": list(self.terms), "estimate": self.estimates}
        limits = {"conf_low": self.estimates - half_width, "conf_high": self.estimates + half_width}
        return pd.DataFrame(columns | {"std_error": self.std_errors} | limits)


def fit_mean(problem: RegressionProblem, formula: str) -> MeanFit:
    """Fit `formula` to the response of `problem` by weighted least squares."""
    regression = problem.get_regression(formula)
    response = problem.response
    values = response.values
    weights = response.weights / response.weights.mean()
    coordinates = regression.solve(values)
    residual_sum_of_squares = float(weights @ (values - regression.compute_fitted_values(coordinates)) ** 2)
    total_sum_of_squares = float(weights @ (values - np.average(values, weights=weights)) ** 2)
    return MeanFit(
        problem.name,
        regression.build_predictor(coordinates),
        _get_estimated_mask(regression),
        len(values),
        int(np.count_nonzero(np.diff(response.person))) + 1,
        1 - residual_sum_of_squares / total_sum_of_squares if total_sum_of_squares else 1.0,
        float(np.sqrt(residual_sum_of_squares / max(len(values) - regression.rank, 1))),
    )


def _get_estimated_mask(regression: FactoredRegression) -> Array:
    return np.isin(np.arange(len(regression.design.names)), regression.estimable_columns)


@show_progress("Estimating standard errors")
def estimate_all_coefficients(
    model_specification: ModelSpecification, problems: RegressionProblems, seed: int
) -> tuple[Coefficients, ...]:
    """Return the coefficients of each reported, non-deterministic response of `model_specification`."""
    pairs = zip(model_specification.reported, problems.reported)
    return tuple(
        estimate_coefficients(specification, specification.select_stochastic_rows(problem), seed)
        for specification, problem in pairs
        if not specification.is_deterministic
    )


def estimate_coefficients(specification: ResponseSpecification, problem: RegressionProblem, seed: int) -> Coefficients:
    """Estimate the coefficients and standard errors of `specification`, suppressing any based on too few people."""
    regression = problem.get_regression(specification.formula)
    sampling_design = problem.source.rows.sampling_design
    estimated = _get_estimated_mask(regression)
    cluster_count = len(np.unique(sampling_design.unit_index[problem.response.person]))
    fitter = specification.create_noise_fitter(problem)
    terms, estimates = _extract_coefficients(fitter.fit(), problem, estimated)
    std_errors = np.full(len(terms), np.nan)
    design = regression.design
    response = problem.response
    is_unpenalised = estimated & ~design.is_penalised[design.basis_index]
    root_weights = np.sqrt(response.weights)
    q, r = np.linalg.qr(design.build_matrix(problem.observations)[:, is_unpenalised] * root_weights[:, None])
    r_inverse = np.linalg.inv(r)
    if cluster_count < 2 or regression.row_count <= regression.rank:
        pass
    elif specification.noise == "additive" and not regression.design.is_penalised.any():
        estimates[estimated], std_errors[estimated] = _solve_clustered_ols(
            q, r_inverse, root_weights * response.values, sampling_design.unit_index[response.person]
        )
    else:
        replicate_weights = (
            sampling_design.draw_bootstrap_weights(create_rng(seed, "coefficients", replicate))
            for replicate in range(tuning.COEFFICIENT_REPLICATES)
        )
        std_errors = np.std(
            [
                _extract_coefficients(fitter.fit(bootstrap_weights), problem, estimated)[1]
                for bootstrap_weights in replicate_weights
            ],
            axis=0,
            ddof=1,
        )
    is_suppressed = np.zeros_like(estimated)
    is_suppressed[is_unpenalised] = find_suppressed_coefficients(q, r_inverse, response.person)
    if specification.noise == "categorical":  # one block of terms per label, relative to the first label
        label_count = len(terms) // len(estimated) + 1
        is_rare = is_small_cell(count_people(response.values.astype(int), response.person, label_count))
        is_suppressed = (is_suppressed | is_rare[1:, None] | is_rare[0]).ravel()
    suppressed_index = np.flatnonzero(is_suppressed)
    estimates[suppressed_index] = std_errors[suppressed_index] = np.nan
    return Coefficients(problem.name, terms, estimates, std_errors, cluster_count - 1.0)


def _solve_clustered_ols(q: Array, r_inverse: Array, values: Array, cluster: Array) -> tuple[Array, Array]:
    """Return the OLS coefficients of `values` on `q` @ inv(`r_inverse`), and their cluster-robust standard errors.

    The small-sample correction is that of statsmodels: G / (G - 1) * (rows - 1) / (rows - columns), for G clusters.
    """
    coordinates = q.T @ values
    residuals = values - q @ coordinates
    scores = np.array([np.bincount(cluster, column * residuals) for column in q.T])
    cluster_count = len(np.unique(cluster))
    correction = cluster_count / (cluster_count - 1) * (len(q) - 1) / (len(q) - q.shape[1])
    return r_inverse @ coordinates, np.sqrt(correction) * np.linalg.norm(r_inverse @ scores, axis=1)


def _unwrap_noise_model(equation: Any) -> Any:
    equation = equation.fallback if isinstance(equation, DeterministicEquation) else equation
    return equation.jump if isinstance(equation, JumpEquation) else equation


def get_linear_predictor(equation: Any) -> LinearPredictor:
    """Return the linear predictor in the location of `equation`, without any learner's residual term."""
    noise = _unwrap_noise_model(equation)
    location = (
        noise.logits[0] if isinstance(noise, CategoricalEquation) else getattr(noise, "location", None) or noise.mean
    )
    return location.linear if isinstance(location, StackedPredictor) else location  # type: ignore[return-value]


def _extract_coefficients(equation: Any, problem: RegressionProblem, estimated: Array) -> tuple[tuple[str, ...], Array]:
    """Return the term names and estimates of `equation`.

    Logits are relative to the first label. The first probit cutpoint is 0, so a binary response gives the usual
    probit.
    """
    noise = _unwrap_noise_model(equation)
    linear = get_linear_predictor(equation)
    terms = linear.design.names
    estimates = np.where(estimated, linear.coefficients, np.nan)
    if isinstance(noise, CategoricalEquation):
        schema = problem.source.schema
        labels = schema.states[schema.state_names.index(problem.name)].labels or ()
        contrasts = [logit.coefficients - estimates for logit in noise.logits[1:]]
        return tuple(f"{label}: {term}" for label in labels[1:] for term in terms), np.concatenate(contrasts)
    if isinstance(noise, OrderedEquation) and terms[0] == "Intercept":
        estimates[0] -= noise.cuts[0]
        if len(noise.cuts) <= tuning.MAX_CUTPOINTS:
            cuts = (f"cut {low:g}|{high:g}" for low, high in zip(noise.values[1:], noise.values[2:]))
            return (*terms, *cuts), np.concatenate([estimates, noise.cuts[1:] - noise.cuts[0]])
    return terms, estimates


def build_statsmodels_result(design: Design, problem: RegressionProblem, panel: Panel | None = None) -> Any:
    """Return the statsmodels result for `design`; given `panel`, it uses the input table's index."""
    rows = problem.source.rows
    response = problem.response
    row = problem.source.index[problem.position]
    index = pd.RangeIndex(len(row))
    if panel is not None:
        input_index = np.zeros(len(rows), dtype=np.intp)
        input_index[panel.position] = np.arange(len(panel))
        index = panel.index[input_index[row]]
    example_row = decode_trajectories(rows.select_people(response.person[:1]), problem.source.schema).iloc[
        rows.step[row[0]]
    ]
    return fit_statsmodels_ols(
        design,
        problem.observations,
        response.values,
        name=problem.name,
        index=index,
        groups=rows.sampling_design.unit_index[response.person],
        weights=None if rows.weights is None else response.weights,
        kept=_get_estimated_mask(FactoredRegression(design, problem.observations, response.weights, smoothing=0)),
        encode_table=_TableEncoder(
            design, {name: example_row[name] for name in example_row.index if name not in design.variables}
        ),
    )


@dataclass(frozen=True)
class _TableEncoder:
    """Encodes a user's DataFrame, which needs only the columns that the formula reads."""

    design: Design
    unused_defaults: dict[str, Any]

    def __call__(self, table: pd.DataFrame) -> ObservationBatch:
        design = self.design
        schema = replace(self.design.schema, timing="same", cluster=None, weights=None)
        needs_history = bool(design.history_terms or design.leads) or (
            schema.t in design.variables and schema.time_index.unit == "visit"
        )
        required_columns = [*design.variables, *[schema.id, schema.t] * needs_history]
        if missing_columns := [name for name in dict.fromkeys(required_columns) if name not in table.columns]:
            raise DataError(
                f"To predict from this formula, the table needs the columns {format_list(missing_columns, 20)}."
            )
        columns = {schema.id: np.arange(len(table))} | {name: table[name].array for name in required_columns}
        if needs_history:
            schema = replace(schema, timing=design.schema.timing)
            columns |= {name: table[name].array for name in (schema.action,) if name in table.columns}
        panel = encode_panel(
            pd.DataFrame({**self.unused_defaults, schema.reward: np.nan, **columns}), schema, history=False
        )
        observations = (
            HistoryFeatures.from_terms(design.history_terms)
            .attach_to_trajectories(panel.rows)
            .observations.take(panel.position)
        )
        return observations.replace_fields(lead=panel.rows.get_next_values(panel.position))
