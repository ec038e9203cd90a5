"""`TransitionFit`, the public result of fitting a transition model."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from cfstat.core.errors import DataError, format_list, require_choice, require_proportion
from cfstat.core.progress import show_progress
from cfstat.core.random import create_rng
from cfstat.core.results import Result
from cfstat.data import Panel, decode_labels, decode_variable, encode_panel
from cfstat.data.fingerprint import is_same_table
from cfstat.data.schema import Schema
from cfstat.data.trajectories import MISSING_CODE, Array, Trajectories
from cfstat.data.validation.domain import TrainingDomain
from cfstat.formula import format_formula
from cfstat.learners.base import Learner, ModelSettings, PredictionInputs
from cfstat.transitions import recursion
from cfstat.transitions.checks.standardised import ModelResiduals
from cfstat.transitions.coefficients import Coefficients, MeanFit, build_statsmodels_result, estimate_all_coefficients
from cfstat.transitions.description import build_loss_table, describe_transitions, format_regression_name
from cfstat.transitions.extrapolation import ExtrapolationLimits
from cfstat.transitions.model import StructuralModel
from cfstat.transitions.problems import RegressionProblem, RegressionProblems
from cfstat.transitions.specification import ModelSpecification
from cfstat.transitions.training import attach_folds, draw_learner_splits
lazy from cfstat.plots import results
lazy from cfstat.transitions.checks.binned import bin_residuals


def assign_folds(rows: Trajectories, schema: Schema, folds: int, seed: int) -> Array:
    """Return each person's fold index, shape (people,)."""
    if folds == 1:
        return np.zeros(rows.people, dtype=np.intp)
    level_sizes = np.bincount(rows.level, minlength=len(schema.levels))
    if level_sizes.min() < folds:
        small_levels = [world for world, size in zip(schema.world_labels, level_sizes) if size < folds]
        raise DataError(
            f"folds={folds} requires at least {folds} people in each level, and there are fewer in "
            f"{format_list(small_levels)}. Use fewer folds, or merge levels."
        )
    if rows.sampling_design.unit_count < folds:
        raise DataError(
            f"folds={folds} exceeds the number of clusters, {rows.sampling_design.unit_count}. Use fewer folds."
        )
    return rows.sampling_design.assign_folds(folds, create_rng(seed, "folds"))


@dataclass(frozen=True, eq=False, repr=False)
class TransitionFit(Result):
    """A fitted model of the states and rewards in each level of z. Returned by `fit_transitions`.

    Examples
    --------
    >>> import cfstat
    >>> trial = cfstat.simulate(cfstat.linear_design(), people=200, seed=0)
    >>> fit = cfstat.fit_transitions("~ state * action * z", trial)
    >>> fit.formulas
    ['lead(state) ~ state * action * z', 'reward ~ state * action * z']
    >>> len(fit.counterfactuals(trial)) == 2 * len(trial)
    True
    """

    schema: Schema
    specification: ModelSpecification
    models: tuple[StructuralModel, ...]  # one for each fold
    mean_fits: tuple[MeanFit, ...]
    level_shares: Array
    settings: ModelSettings
    mode: str
    seed: int
    fingerprint: str
    history: str = "none"
    domain: TrainingDomain = field(default_factory=TrainingDomain)
    training_panel: Panel | None = None
    coefficient_tables: tuple[Coefficients, ...] = ()  # stored when the training rows are dropped

    @cached_property
    def coefficients(self) -> tuple[Coefficients, ...]:
        """The coefficients of each response, computed lazily because standard errors are slow on a large table."""
        if self.training_panel is None:
            return self.coefficient_tables
        return estimate_all_coefficients(self.specification, self._build_problems(self.training_panel.rows), self.seed)

    @cached_property
    def extrapolation_limits(self) -> ExtrapolationLimits:
        """How far beyond the training follow-up the states can be rebuilt."""
        return ExtrapolationLimits(self)

    def _encode_histories(self, data: Any, new: Any) -> Panel:
        """Return `data` as a Panel whose states can be rebuilt, or raise DataError. `new` is as for `transform`."""
        panel = self.domain.validate_panel(encode_panel(data, self.schema), new)
        self.extrapolation_limits.require_supported_rows(panel, panel.rows.step, panel.rows.observations.time)
        return panel

    def without_rows(self) -> TransitionFit:
        """Return a copy with precomputed coefficient tables and no training rows."""
        return replace(self, training_panel=None, coefficient_tables=self.coefficients)

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields to pickle, excluding the training rows."""
        stripped = self.without_rows()
        return {dataclass_field.name: getattr(stripped, dataclass_field.name) for dataclass_field in fields(self)}

    @property
    def formulas(self) -> list[str]:
        """The formula of each response, in the syntax that `fit_transitions` accepts."""
        return [
            format_formula(specification.name, specification.formula, self.schema)
            for specification in self.specification.reported
        ]

    @show_progress("Rebuilding the states")
    def counterfactuals(self, data: Any, *, seed: int | None = None, new: Any = False) -> pd.DataFrame:
        """Return each row's counterfactual states and reward in every level's world, under the logged actions.

        Parameters
        ----------
        data : Panel or DataFrame
        seed : int, optional
            Discrete or missing values leave a counterfactual uncertain. Without a seed the median is returned; with
            one, a draw.
        new : bool or list of ids
            As for `Policy.predict`.

        Returns
        -------
        DataFrame
            One row for each input row and level: id, t, `world`, the states and the reward. A blank state is
            filled from the model; a blank reward stays blank. With no id, `row` holds the input's index.
        """
        panel = self._encode_histories(data, new)
        schema = self.schema
        if "world" in (schema.id, schema.t, schema.reward, *schema.state_names):
            raise DataError("data has a column named 'world', which is reserved for the result. Rename that column.")
        states, rewards = self.compute_worlds(panel.rows, None if seed is None else create_rng(seed, "counterfactuals"))
        level_count = len(schema.levels)
        table = panel.keys.take(np.arange(len(panel)).repeat(level_count)).reset_index(drop=True)
        if "id" in panel.schema.implied:
            table.insert(0, schema.id, panel.index.to_flat_index().repeat(level_count))
        table["world"] = decode_labels(np.tile(np.arange(level_count), len(panel)), schema.world_labels)
        for j, name in enumerate(schema.state_names):
            table[name] = self.decode_state(states[:, panel.position, j].T.ravel(), j)
        if not self.specification.reward.is_absent:
            point_rewards = _align_to_input_rows(rewards.reported, panel, np.nan).T.reshape(-1, 1)
            table[schema.reward] = self.models[0].reward.clip_to_support(point_rewards)[:, 0]
        return table

    @show_progress("Rebuilding the states")
    def transform(self, data: Any, *, new: Any = False) -> pd.DataFrame:
        """Return the preprocessed table on which any offline RL method learns a counterfactually fair policy.

        Parameters
        ----------
        data : Panel or DataFrame
        new : bool or list of ids
            As for `Policy.predict`.

        Returns
        -------
        DataFrame
            The input's rows and index: id, t, any covariates, each state in each world (``pain[F]``), the action,
            and the reward averaged over the worlds. There is no z column, and none for a role that the table lacks.
        """
        panel = self._encode_histories(data, new)
        schema = self.schema
        states, rewards = self.compute_worlds(panel.rows)
        table = panel.table[[*panel.keys, *(covariate.name for covariate in schema.covariates)]]
        columns = {
            f"{name}[{world}]": self.decode_state(states[level, panel.position, j], j)
            for j, name in enumerate(schema.state_names)
            for level, world in enumerate(schema.world_labels)
        }
        if "action" not in schema.implied:
            columns[schema.action] = decode_labels(
                _align_to_input_rows(panel.rows.observations.action, panel, MISSING_CODE), schema.actions
            )
        if not self.specification.reward.is_absent:
            columns[schema.reward] = _align_to_input_rows(self.level_shares @ rewards.propagated, panel, np.nan)
        return pd.concat([table, pd.DataFrame(columns, index=table.index, copy=False)], axis=1)

    def compute_worlds(
        self, rows: Trajectories, rng: np.random.Generator | None = None
    ) -> tuple[Array, recursion.WorldValues]:
        """Return the states and rewards of `rows` in every world, out of fold if `rows` is the training table."""
        if len(self.models) == 1 or not is_same_table(self.fingerprint, rows):
            return recursion.compute_states_and_rewards(self.models, self._attach_learner_folds(rows), rng)
        fold = assign_folds(rows, self.schema, len(self.models), self.seed)
        states = np.empty((len(self.schema.levels), *rows.observations.state.shape))
        rewards = np.empty((2, len(states), len(rows)))
        for fold_index, model in enumerate(self.models):
            people = np.flatnonzero(fold == fold_index)
            index = rows.get_row_indices(people)
            states[:, index], rewards[:, :, index] = recursion.compute_states_and_rewards(
                [model], rows.select_people(people), rng
            )
        return states, recursion.WorldValues(*rewards)

    def compute_residuals(self, data: Any, seed: int) -> ModelResiduals:
        """Return the standardised residuals of `data`; a cross-fit uses its first model."""
        return ModelResiduals(
            self.models[0],
            self.specification,
            self._attach_learner_folds(self._resolve_panel(data).rows),
            self.schema,
            seed,
        )

    def _attach_learner_folds(self, rows: Trajectories) -> Trajectories:
        """Return `rows`, with the learner's fold indices if it is the training table of a single-fold learner fit."""
        if len(self.models) > 1 or not isinstance(self.settings, Learner) or not is_same_table(self.fingerprint, rows):
            return rows
        return attach_folds(rows, draw_learner_splits(self.settings, rows, self.seed)[1])

    def decode_state(self, values: Array, state_index: int) -> Any:
        """Convert the coded `values` of the state at `state_index` to the user's labels or units."""
        response_type = self.specification.state[state_index].response_type
        variable = self.schema.states[state_index]
        # Additive noise gives a labelled state values between its codes, so these are returned as numbers.
        return (
            decode_variable(response_type.clip_to_support(values), variable)
            if response_type.is_integer
            else response_type.clip_to_support(values)
        )

    def tidy(self, *, level: float = 0.95) -> pd.DataFrame:
        """Return the coefficients of each response's model, with cluster-robust t intervals at confidence `level`.

        `summary` and `glance` name that model. For OLS the errors equal statsmodels' cluster-robust ones, and
        otherwise they come from resampling. A term that is aliased, or rests on fewer than 5 people, has no estimate.
        """
        require_proportion("level", level)
        return pd.concat([coefficients.tidy(level) for coefficients in self.coefficients], ignore_index=True)

    def glance(self) -> pd.DataFrame:
        """Return one row per response: its formula, regression, noise model with the reason, and OLS fit statistics."""
        means = {mean.response: mean for mean in self.mean_fits}
        rows = []
        for specification, formula in zip(self.specification.reported, self.formulas):
            row: dict[str, Any] = {"response": specification.name, "formula": formula}
            row |= {
                "model": self.settings.name,
                "regression": format_regression_name(specification, self.models[0], self.schema),
            }
            row |= {
                "noise": "additive" if specification.noise == "additive" else "quantile",
                "reason": specification.reason,
            }
            if mean := means.get(specification.name):
                row |= {
                    "nobs": mean.row_count,
                    "people": mean.person_count,
                    "r_squared": mean.r_squared,
                    "sigma": mean.sigma,
                }
            rows.append(row)
        return pd.DataFrame(rows)

    @show_progress("Rebuilding the states")
    def augment(self, data: Any = None) -> pd.DataFrame:
        """Return `data` (by default the training table) with ``fitted[x]`` and ``residual[x]`` for each response.

        They are aligned with the predictor row: for a state, they refer to its next value. For an additive response
        they are out of fold on the training table of a cross-fit.
        """
        panel = self._resolve_panel(data)
        problems = self._build_problems(self._attach_learner_folds(panel.rows))
        table = panel.table
        additive_responses = {
            specification.name
            for specification in self.specification.reported
            if specification.noise == "additive" and not specification.rules
        }
        for mean in self.mean_fits:
            problem = self._get_problem(problems, mean.response)
            predicted = mean.predictor.predict(PredictionInputs(problem.observations))
            if mean.response in additive_responses and (isinstance(self.settings, Learner) or len(self.models) > 1):
                predicted = self._predict_across_folds(panel.rows, problem)
            for label, values in (("fitted", predicted), ("residual", problem.response.values - predicted)):
                column = np.full(len(panel.rows), np.nan)
                column[problem.source.index[problem.position]] = values
                is_reward = mean.response == self.schema.reward
                table[f"{label}[{mean.response}]"] = (
                    _align_to_input_rows(column, panel, np.nan) if is_reward else column[panel.position]
                )
        return table

    def _predict_across_folds(self, rows: Trajectories, problem: RegressionProblem) -> Array:
        """Return the fitted means of `problem`: out of fold on the training table, else averaged over the folds."""
        stages = [model.get_equation_system(problem.name, self.schema) for model in self.models]
        predictions = np.array(
            [
                stage.predict_parameters(problem.observations, [stage.names.index(problem.name)])[0][0]
                for stage in stages
            ]
        )
        if not is_same_table(self.fingerprint, rows):
            return predictions.mean(axis=0)
        fold = assign_folds(rows, self.schema, len(self.models), self.seed)
        return predictions[fold[problem.response.person], np.arange(predictions.shape[1])]

    def ols(self, response: str, data: Any = None) -> Any:
        """Return the statsmodels least-squares result for the formula of `response`, with cluster-robust errors.

        Its index is that of the table's rows that predict, and ``predict`` takes a DataFrame. With weights it is WLS.
        ``anova_lm(result, typ=2)`` allows for the clustering, and its default of ``typ=1`` does not.
        A fit that was loaded or unpickled holds no rows, and needs `data`.
        """
        means = {mean.response: mean for mean in self.mean_fits}
        require_choice("response", response, means)
        panel = self._resolve_panel(data)
        return build_statsmodels_result(
            means[response].predictor.design, self._get_problem(self._build_problems(panel.rows), response), panel
        )

    def losses(self) -> pd.DataFrame:
        """Return each network's training and validation loss by epoch, relative to the linear fit's residual
        variance.
        """
        return build_loss_table(self.models, self.schema)

    def plot(self, name: str = "coefficients", data: Any = None) -> Any:
        """Return a plotnine plot of the "coefficients", the binned "residuals" or the networks' "losses".

        Residuals are those of `data`, by default the training table.
        """
        require_choice("name", name, ("coefficients", "residuals", "losses"))
        if name == "residuals":
            return results.plot_residuals(bin_residuals(self.compute_residuals(data, self.seed)))
        return results.plot_losses(self.losses()) if name == "losses" else results.plot_coefficients(self.tidy())

    def _resolve_panel(self, data: Any) -> Panel:
        if data is not None:
            return encode_panel(data, self.schema)
        if self.training_panel is None:
            raise DataError("data=None, but a saved or pickled fit holds no training rows. Pass the table as `data`.")
        return self.training_panel

    def _build_problems(self, rows: Trajectories) -> RegressionProblems:
        return RegressionProblems(rows, self.schema, self.models[0].history_features)

    @staticmethod
    def _get_problem(problems: RegressionProblems, response: str) -> RegressionProblem:
        return next(problem for problem in problems.reported if problem.name == response)

    def _format_summary_lines(self) -> list[str]:
        return describe_transitions(self.specification, self.models, self.mean_fits, self.settings, self.schema)


def _align_to_input_rows(values: Array, panel: Panel, fill_value: float) -> Array:
    """Align the actions or rewards `values` of the coded rows with the input rows, according to the panel's timing."""
    if panel.schema.timing == "same":
        return values[..., panel.position]
    return np.where(panel.rows.step[panel.position] > 0, values[..., panel.position - 1], fill_value)
