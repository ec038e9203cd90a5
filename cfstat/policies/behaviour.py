"""`fit_behaviour`: a model of the logged decisions."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from cfstat import tuning
from cfstat.core.errors import DataError, FormulaError, require_choice
from cfstat.core.progress import show_progress
from cfstat.core.random import create_rng
from cfstat.data import Panel, as_panel
from cfstat.data.history_features import HistoryFeatures
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.formula import extract_right_side, find_history_terms
from cfstat.learners.base import LM, PredictionInputs
from cfstat.policies.allowed_actions import compute_allowed_actions, restrict_probabilities
from cfstat.policies.learning import require_actions
from cfstat.policies.policy import Policy
from cfstat.policies.rules import LogitRule
from cfstat.policies.views import ObservedView
from cfstat.transitions.candidates import build_candidate_history
from cfstat.transitions.noise.categorical import CategoricalFitter
from cfstat.transitions.problems import PredictorRows, RegressionProblem
from cfstat.transitions.search import FormulaSearch
from cfstat.transitions.specification import SelectionConfig


@show_progress("Modelling the logged actions")
def fit_behaviour(data: Any, *, formula: str = "auto", history: str = "auto", seed: int = 0) -> Policy:
    """Model the logged decisions by multinomial logit, so that they can be audited like any policy.

    Parameters
    ----------
    data : Panel or DataFrame
    formula : str
        One-sided, such as ``"~ pain * sex"``. ``"auto"`` has z, the states and any covariates, and adds their products
        with z, or splines, if they lower the held-out loss. If the Panel's propensities are the same for everyone,
        it has none of them.
    history : {"auto", "none"}
        Whether the formula ``"auto"`` may also read each person's earlier actions and states, the time, and their
        products with z.
    seed : int
        For `Policy.predict`, which draws the actions, and for the choice of formula.

    Returns
    -------
    Policy

    Examples
    --------
    >>> import cfstat
    >>> trial = cfstat.simulate(cfstat.linear_design(), people=500, seed=0)
    >>> logged = cfstat.fit_behaviour(trial, formula="~ z")
    >>> logged.predict_proba(trial)[1].groupby(trial["z"]).mean().round(1).tolist()
    [0.2, 0.8]
    """
    require_choice("history", history, ("auto", "none"))
    return BehaviourModel(as_panel(data), formula, seed, history == "auto").policy


class BehaviourModel:
    """A multinomial logit of the logged actions, which can be refitted for each bootstrap replicate."""

    def __init__(self, panel: Panel, formula: str, seed: int, history: bool = True) -> None:
        rows = panel.rows
        schema = panel.schema
        view = ObservedView.from_trajectories(panel.rows)
        if not len(rows.decision_rows):
            raise DataError(f"No row has a state and an action ({schema.action!r}), so there is no behaviour to model.")
        require_actions(panel)
        history = history and not schema.has_fixed_arms
        self._requested_formula = formula
        self._reads_history = history
        formula = "1" if formula == "auto" and _has_constant_propensity(panel) else formula
        search = partial(_select_formula, rows, schema, view, history, seed)
        key = "behaviour", schema, history, seed
        self.formula = rows.cache.get_or_compute(key, search) if formula == "auto" else extract_right_side(formula)
        history_features = HistoryFeatures.from_terms(find_history_terms(self.formula, schema))
        problem = _build_problem(rows, schema, view, history_features)
        allowed = compute_allowed_actions(schema, rows.observations.take(rows.decision_rows))
        if allowed is not None:
            # a logged action is always treated as allowed
            allowed[problem.observations.action, np.arange(len(problem.observations))] = True
        self._fitter = CategoricalFitter(
            problem.response, problem.get_regression(self.formula), len(schema.actions), allowed
        )
        self._rows = rows
        self._problem = problem
        self.policy = Policy.from_training_data(
            "logged", rows, schema, view, LogitRule(self._fitter.fit()), LM(), 0.9, seed, history_features
        )

    def adapt_to_panel(self, panel: Panel) -> BehaviourModel:
        """Return the same specification for `panel`, which is this table with other codes or fewer columns.

        If the formula reads a column that `panel` lacks, the formula is "auto".
        """
        if panel.schema == self.policy.schema:
            return self
        try:
            return BehaviourModel(panel, self._requested_formula, self.policy.seed, self._reads_history)
        except FormulaError:
            return BehaviourModel(panel, "auto", self.policy.seed, self._reads_history)

    def refit_policy(self, bootstrap_weights: Array) -> Policy:
        return replace(self.policy, rule=LogitRule(self._fitter.fit(bootstrap_weights)))

    def predict_propensity(self, bootstrap_weights: Array | None) -> Array:
        """Return the probability of each row's logged action under `bootstrap_weights`; 1 for rows without one."""
        observations = self._problem.observations
        propensity = np.ones(len(self._rows))
        probabilities = restrict_probabilities(
            self._fitter.fit(bootstrap_weights).predict_parameters(self._inputs), self._allowed
        )
        propensity[self._rows.decision_rows] = probabilities[observations.action, np.arange(len(observations))]
        return propensity

    @cached_property
    def _inputs(self) -> PredictionInputs:
        return PredictionInputs(self._problem.observations)

    @cached_property
    def _allowed(self) -> Array | None:
        return compute_allowed_actions(self.policy.schema, self._rows.observations.take(self._rows.decision_rows))


def _has_constant_propensity(panel: Panel) -> bool:
    """Return True if `panel.propensity` gives every row the same probability of each action."""
    if panel.propensity is None:
        return False
    action = panel.rows.observations.action[panel.rows.decision_rows]
    propensity = panel.propensity[panel.rows.decision_rows]
    means = np.bincount(action, propensity) / np.maximum(np.bincount(action), 1)
    # allows 1/3 rounded to 0.33
    return bool(np.ptp(propensity - means[action]) < 1e-9 and abs(means.sum() - 1) < 0.011)


def _build_problem(
    rows: Trajectories, schema: Schema, view: ObservedView, history_features: HistoryFeatures
) -> RegressionProblem:
    """Return the regression of the logged action on the imputed states and `history_features`."""
    imputed = rows.with_observations(rows.observations.replace_fields(state=view.compute_states(rows)[0]))
    observations = history_features.attach_to_trajectories(imputed).observations.take(rows.decision_rows)
    return PredictorRows(rows, schema, rows.decision_rows, observations, with_action=False).create_problem(
        schema.action, observations.action * 1.0
    )


def _select_formula(rows: Trajectories, schema: Schema, view: ObservedView, use_history: bool, seed: int) -> str:
    """Select the formula by least squares on the action indicators, a fast surrogate for the logit's held-out loss."""
    rows = rows.sample_people(tuning.SAMPLE_ROWS, create_rng(seed, "behaviour rows"))
    problem = _build_problem(rows, schema, view, build_candidate_history(schema) if use_history else HistoryFeatures())
    fold = rows.sampling_design.assign_folds(LM.cv_folds, create_rng(seed, "behaviour"))
    actions = np.unique(problem.observations.action)
    indicators = 1.0 * (problem.observations.action[:, None] == actions[: 1 if len(actions) == 2 else None])
    return FormulaSearch(problem, fold, SelectionConfig(history=use_history)).select_behaviour_formula(indicators)
