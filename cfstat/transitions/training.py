"""Fitting of a model specification to a table, on the original data or on bootstrap replicates."""

from dataclasses import replace
from typing import cast

import numpy as np

from cfstat.core.random import create_rng
from cfstat.data.history_features import ACTION_SOURCE, ROW_SOURCE, HistoryFeature
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.formula import quote_name
from cfstat.learners.base import Learner, ModelSettings, PredictionInputs
from cfstat.learners.stacking import SharedEnsemble, fit_residual_ensemble
from cfstat.transitions.model import EquationSystem, StructuralModel
from cfstat.transitions.noise.base import EquationFitter, LocationEquation
from cfstat.transitions.problems import PredictorRows, RegressionProblems
from cfstat.transitions.specification import ModelSpecification


class ModelTrainer:
    """Fits one specification repeatedly. Designs are factorised once; each `fit` re-estimates all else."""

    def __init__(
        self,
        problems: RegressionProblems,
        model_specification: ModelSpecification,
        settings: ModelSettings,
        by_level: bool,
        seed: int,
        folds: int = 0,
    ) -> None:
        self.problems = problems
        self.specification = model_specification
        self._by_level = by_level
        self._seed = seed
        self._pairs = list(zip(model_specification.responses, problems.all))
        self._fitters = [specification.create_fitter(problem) for specification, problem in self._pairs]
        self._memory = model_specification.build_history_features(problems.schema)
        self._learner = settings if isinstance(settings, Learner) else None
        self._splits, self.fold = draw_learner_splits(settings, problems.rows, seed, folds)

    def fit(
        self, bootstrap_weights: Array | None = None, replicate_key: tuple[str | int, ...] = (0,)
    ) -> StructuralModel:
        """Fit with optional `bootstrap_weights`, shape (people,); `replicate_key` seeds the learner."""
        fitters, ensembles = (
            self._fit_learners(self._learner, bootstrap_weights, replicate_key)
            if self._learner
            else (self._fitters, ())
        )
        specifications = self.specification.responses
        equations = [fitter.fit(bootstrap_weights) for fitter in fitters]

        def build_stage(response_slice: slice) -> EquationSystem:
            names, response_types = zip(
                *((specification.name, specification.response_type) for specification in specifications[response_slice])
            )
            return EquationSystem.from_schema(
                names, response_types, tuple(equations[response_slice]), self.problems.schema
            )

        state_count = len(self.specification.initial)
        stages = build_stage(slice(state_count)), build_stage(slice(state_count, -1)), build_stage(slice(-1, None))
        return StructuralModel(
            *stages, self.problems.action_shares, self._memory, self.specification.exact_states, ensembles
        )

    def _fit_learners(
        self, learner: Learner, bootstrap_weights: Array | None, replicate_key: tuple[str | int, ...]
    ) -> tuple[list[EquationFitter], tuple[SharedEnsemble, ...]]:
        """Fit one learner per input set; return the fitters that use it as an offset, and the ensembles."""
        fitters = list(self._fitters)
        shared = []
        rng = create_rng(self._seed, "learner", *replicate_key)
        for (source, formula), response_indices in self._group_by_inputs(learner).items():
            person = source.rows.person[source.index]
            observations = source.observations.replace_fields(fold=None if self.fold is None else self.fold[person])
            design = source.get_design(formula)
            pairs = [self._pairs[i] for i in response_indices]
            stochastic_problems = [specification.select_stochastic_rows(problem) for specification, problem in pairs]
            residuals, weights = np.zeros((2, len(observations), len(response_indices)))
            for column, (i, problem) in enumerate(zip(response_indices, stochastic_problems)):
                fitter = getattr(self._fitters[i], "fallback", self._fitters[i])
                equation = cast(LocationEquation, fitter.fit(bootstrap_weights))
                response = problem.response
                working_residuals, precision = equation.compute_working_residuals(
                    response.values, equation.predict_parameters(PredictionInputs(problem.observations))
                )
                residuals[problem.position, column] = working_residuals
                weights[problem.position, column] = (
                    precision * response.weights * response.expand_weights(bootstrap_weights)
                )
            inputs = design.build_matrix(observations)
            has_weight = weights.any(axis=1)
            row_masks = (
                [has_weight & (observations.z == k) for k in range(len(source.schema.levels))]
                if self._by_level
                else [has_weight]
            )
            ensembles = (
                fit_residual_ensemble(
                    learner,
                    inputs[mask],
                    residuals[mask],
                    weights[mask],
                    [split[person[mask]] for split in self._splits],
                    rng,
                )
                for mask in row_masks
            )
            shared.append(
                SharedEnsemble(design, tuple(ensembles), tuple(problem.name for problem in stochastic_problems))
            )
            for column, (i, problem, offset) in enumerate(
                zip(response_indices, stochastic_problems, shared[-1].predict(observations).T)
            ):
                response = replace(problem.response, offset=offset[problem.position], ensemble=(shared[-1], column))
                fitters[i] = self._pairs[i][0].create_fitter(self._pairs[i][1], response)
        return fitters, tuple(shared)

    def _group_by_inputs(self, learner: Learner) -> dict[tuple[PredictorRows, str], list[int]]:
        """Group the indices of the responses that a learner can improve, by source and input formula."""
        schema = self.problems.schema
        groups: dict[tuple[PredictorRows, str], list[int]] = {}
        action = quote_name(schema.action)
        for i, (specification, problem) in enumerate(self._pairs):
            has_predictors = (
                problem.source.with_action or problem.parents or (schema.is_single_decision and schema.covariates)
            )
            if (
                has_predictors
                and specification.noise not in ("categorical", "none")
                and not specification.is_deterministic
            ):
                design = problem.source.get_design(specification.formula)
                terms = [quote_name(name) for name in sorted(design.variables) if name != schema.action]
                if schema.action in design.variables:
                    terms.insert(0, action if getattr(learner, "one_hot", True) else f"as.numeric({action})")
                terms += [f"lead({quote_name(name)})" for name in design.leads]
                if terms := [
                    *terms,
                    *dict.fromkeys(
                        _format_history_feature(history_term, schema) for history_term in design.history_terms
                    ),
                ]:
                    groups.setdefault((problem.source, " + ".join(["0", *terms])), []).append(i)
        return groups


def _format_history_feature(history_term: HistoryFeature, schema: Schema) -> str:
    name = (
        ""
        if history_term.source == ROW_SOURCE
        else quote_name(
            schema.action if history_term.source == ACTION_SOURCE else schema.state_names[history_term.source]
        )
    )
    return f"{history_term.function}({name}{f', {history_term.span:g}' if history_term.span else ''})"


def draw_learner_splits(
    settings: ModelSettings, rows: Trajectories, seed: int, folds: int = 0
) -> tuple[list[Array], Array | None]:
    """Return the held-out person mask of each learner fit, and each person's fold index (None for a single fit)."""
    if not isinstance(settings, Learner):
        return [], None
    splits = settings.splits(rows.sampling_design, create_rng(seed, "learner folds"), folds or settings.cv_folds)
    return splits, np.argmax(splits, axis=0) if len(splits) > 1 else None


def attach_folds(rows: Trajectories, fold: Array | None) -> Trajectories:
    """Return `rows` with the person-level `fold` attached, so that a learner predicts each row out of fold."""
    return rows if fold is None else rows.with_observations(rows.observations.replace_fields(fold=fold[rows.person]))
