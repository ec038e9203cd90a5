"""`fit_transitions` and the validation of its input."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cfstat import tuning
from cfstat.core.errors import DataError, emit_warning, format_list, require_choice, require_count
from cfstat.core.parallel import Executor, map_tasks
from cfstat.core.progress import show_progress
from cfstat.data import Panel, as_panel
from cfstat.data.fingerprint import compute_fingerprint
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Trajectories
from cfstat.data.validation.domain import TrainingDomain
from cfstat.formula import format_formula, read_formulas
from cfstat.learners.settings import ModelSettings, resolve_model_settings
from cfstat.limits import MIN_CLUSTERS
from cfstat.transitions.coefficients import fit_mean
from cfstat.transitions.fit import TransitionFit, assign_folds
from cfstat.transitions.model import StructuralModel
from cfstat.transitions.problems import RegressionProblems
from cfstat.transitions.response_types import DeclaredType
from cfstat.transitions.selection import select_model_specification
from cfstat.transitions.specification import ModelSpecification, SelectionConfig
from cfstat.transitions.training import ModelTrainer


@show_progress("Fitting the transitions")
def fit_transitions(
    formula: str | Sequence[str],
    data: Any,
    *,
    model: Any = "lm",
    history: str = "auto",
    noise: str = "auto",
    mode: str = "single",
    folds: int = 1,
    initial: str | Sequence[str] = "auto",
    kinds: Mapping[str, DeclaredType] | None = None,
    seed: int = 0,
    n_jobs: int = 1,
) -> TransitionFit:
    """Fit models of the states and rewards, from which their counterfactuals in every level of z are computed.

    Parameters
    ----------
    formula : str or list of str
        ``"auto"``, a one-sided formula for every response, or a list such as
        ``["lead(pain) ~ pain * care + sex", "relief ~ pain * care * sex"]``. A response left out gets ``"auto"``.
        ``lead(score) ~ lead(need) + ...`` rebuilds a state from another of the same step. With one decision a person,
        write ``score ~ need + ...``.
    data : Panel or DataFrame
    model : {"lm", "nn"}, LM, NN or a scikit-learn regressor
        An MLP or a regressor is fitted to the linear fit's residuals on the formula's variables, and weighted
        by its held-out performance. A regressor is cloned, and fitted in five folds.
    history : {"auto", "none"}
        With ``"auto"``, the formula ``"auto"`` may read each person's past and the time, and is widened where it
        fails a check. ``"none"`` is the published first-order model. A formula that you write is taken as it is.
    noise : {"auto", "additive", "quantile"}
        Whether counterfactuals preserve residuals or ranks. ``"auto"`` decides for each response from held-out fit.
    mode : {"single", "sensitive"}
        One model with z as an input, or one for each level.
    folds : int
        With more than 1, the training table is transformed out of fold, and other data by the mean of the models.
    initial : str or list of str
        A one-sided formula for the first states, or some such as ``"score ~ need * sex"``. By default the mean of
        each level, given any covariates and the states that come earlier in the Panel's `order`.
    kinds : dict, optional
        For a response, ``"continuous"``, ``"binary"``, ``"ordinal"``, ``"count"`` or its bounds ``(low, high)``.
        By default this is read from its dtype and values.
    seed : int
    n_jobs : int
        Workers that fit the folds.

    Returns
    -------
    TransitionFit

    Examples
    --------
    >>> import cfstat
    >>> trial = cfstat.simulate(cfstat.linear_design(), people=200, seed=0)
    >>> fit = cfstat.fit_transitions("~ state * action * z", trial)
    >>> list(fit.transform(trial).columns)
    ['id', 't', 'state[0]', 'state[1]', 'action', 'reward']
    """
    settings = resolve_model_settings(model)
    panel = as_panel(data)
    require_choice("noise", noise, ("auto", "additive", "quantile"))
    require_choice("history", history, ("auto", "none"))
    require_choice("mode", mode, ("single", "sensitive"))
    require_count("folds", folds)
    require_levels(panel)
    initial_formulas, formulas, parents = read_formulas(formula, initial, panel.schema)
    schema = replace(panel.schema, parents=parents)
    rows = panel.rows
    state_formulas = [*initial_formulas.values(), *(text for name, text in formulas.items() if name != schema.reward)]
    if not panel.has_rewards and formulas[schema.reward] not in ("auto", *state_formulas):
        raise DataError(
            f"~ {formulas[schema.reward]} could only be the reward's formula, and the table has no reward. Name the "
            "state on the left."
        )
    fold = assign_folds(rows, schema, folds, seed)
    by_level = mode == "sensitive"
    config = SelectionConfig(
        formulas, initial_formulas, noise, noise, kinds or {}, by_level, history == "auto", settings.cv_folds
    )
    model_specification, problems = select_model_specification(
        rows, schema, replace(config, has_rewards=panel.has_rewards)
    )
    if folds == 1:
        models = [ModelTrainer(problems, model_specification, settings, by_level, seed).fit()]
    else:
        fit_fold = partial(_fit_excluding_fold, rows, schema, fold, model_specification, settings, by_level, seed)
        models = list(map_tasks(fit_fold, range(folds), Executor(n_jobs), "Folds"))
    reported_pairs = zip(model_specification.reported, problems.reported)
    fit = TransitionFit(
        schema=schema,
        specification=model_specification,
        models=tuple(models),
        mean_fits=tuple(
            fit_mean(problem, specification.formula)
            for specification, problem in reported_pairs
            if specification.noise != "categorical"
        ),
        level_shares=rows.sampling_design.level_shares,
        settings=settings,
        mode=mode,
        seed=int(seed),
        fingerprint=compute_fingerprint(rows),
        history=history,
        domain=TrainingDomain.from_trajectories(rows, schema),
        training_panel=panel,
    )
    _warn_about_formulas(fit, problems)
    return fit


def require_levels(panel: Panel) -> None:
    """Raise DataError unless `panel` has at least two levels of z to compare, and people in every level."""
    schema = panel.schema
    level_sizes = np.bincount(panel.rows.level, minlength=len(schema.levels))
    if np.count_nonzero(level_sizes) < 2:
        raise DataError(
            f"{format_list(schema.z)} has one level, {schema.world_labels[level_sizes.argmax()]!r}, so there is no "
            "other group to compare with; expected at least 2 levels."
        )
    if not level_sizes.all():
        raise DataError(
            f"data has 0 people in the level {schema.world_labels[level_sizes.argmin()]!r}; expected at least 1. "
            "Make a new Panel."
        )
    require_multiple_clusters(panel)


def require_multiple_clusters(panel: Panel) -> None:
    """Raise DataError if a level with at least TINY_GROUP people occurs in fewer than MIN_CLUSTERS // 2 clusters."""
    schema = panel.schema
    level_sizes = np.bincount(panel.rows.level)
    if (cluster := panel.rows.cluster) is not None:
        for level in np.flatnonzero(level_sizes >= tuning.MIN_GROUP_SIZE):
            if (cluster_count := len(np.unique(cluster[panel.rows.level == level]))) < MIN_CLUSTERS // 2:
                raise DataError(
                    f"The level {schema.world_labels[level]!r} is found in only {cluster_count} of the clusters, "
                    "so its effect cannot be separated from theirs; "
                    f"expected at least {MIN_CLUSTERS // 2}. Merge it with another level."
                )


def _fit_excluding_fold(
    rows: Trajectories,
    schema: Schema,
    fold: Any,
    model_specification: ModelSpecification,
    settings: ModelSettings,
    by_level: bool,
    seed: int,
    excluded_fold: int,
) -> StructuralModel:
    """Fit `model_specification` to the people whose `fold` is not `excluded_fold`."""
    problems = RegressionProblems(
        rows.select_people(np.flatnonzero(fold != excluded_fold)),
        schema,
        model_specification.build_history_features(schema),
    )
    try:
        problems.require_every_level(not model_specification.reward.is_absent)
    except DataError as error:
        raise DataError(
            f"folds={fold.max() + 1} is too many folds: with fold {excluded_fold + 1} excluded, {error}"
        ) from None
    return ModelTrainer(problems, model_specification, settings, by_level, seed).fit()


def _warn_about_formulas(fit: TransitionFit, problems: RegressionProblems) -> None:
    """Warn about formulas that omit z and about aliased terms in user-specified formulas."""
    schema = fit.schema
    model_specification = fit.specification
    for specification, problem in zip(model_specification.responses, problems.all):
        if specification.is_absent or specification.is_deterministic or specification.name in schema.resolving:
            continue
        design = problem.source.get_design(specification.formula)
        if design.uses_z or set(design.leads if problem.source.with_action else design.variables) & set(
            schema.state_names
        ):
            continue
        if problem.source.with_action or schema.is_single_decision:
            emit_warning(
                f"{format_formula(specification.name, specification.formula, schema)} has no term in "
                f"{format_list(schema.z)}, so it assumes that the groups do not differ. "
                "If they do, a policy learned from this fit is not fair."
            )
        else:
            emit_warning(
                f"initial='~ {specification.formula}' has no term in {format_list(schema.z)}, "
                "so every group is taken to start alike."
            )
    user_specified = {
        specification.name for specification in model_specification.reported if not specification.is_auto_selected
    }
    for mean in fit.mean_fits:
        if mean.aliased and mean.response in user_specified and fit.mode == "single":
            emit_warning(
                f"For {mean.response!r} these terms are aliased, and left out: {format_list(mean.aliased, 8)}."
            )
