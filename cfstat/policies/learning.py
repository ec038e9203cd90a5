"""Policy learning by the published method, with no bound on the CF metric."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cfstat.core.errors import DataError, emit_warning, require_choice
from cfstat.data import Panel, as_panel, encode_panel
from cfstat.data.history_features import HistoryFeatures
from cfstat.data.trajectories import Array
from cfstat.learners.base import ModelSettings
from cfstat.policies.history_selection import select_history_features
from cfstat.policies.policy import Policy
from cfstat.policies.qlearning import STAGE_FEATURE, QLearning
from cfstat.policies.rules import FixedRule
from cfstat.policies.views import CounterfactualView, ObservedView, PreprocessedView, StateView
from cfstat.transitions import TransitionFit, fit_transitions

METHODS = ("fair", "full", "unaware", "random")


def learn_policy(
    panel: Panel,
    method: str,
    transitions: Any,
    settings: ModelSettings,
    history: str,
    ignore: Sequence[str],
    gamma: float,
    horizon: int | None,
    seed: int,
) -> tuple[Policy, Panel]:
    """Return the greedy policy of the published method, and `panel` encoded with that policy's schema."""
    view: StateView = ObservedView.from_trajectories(panel.rows)
    is_logged = require_actions(panel)
    if method == "random":
        random_rule = FixedRule(is_logged / is_logged.sum())
        return Policy.from_training_data(
            method, panel.rows, panel.schema, view, random_rule, settings, gamma, seed
        ), panel
    if not panel.has_rewards:
        raise DataError(
            f"The table has no reward ({panel.schema.reward!r}), so no policy can be learned. Set reward=. "
            "An audit needs none, and fit_transitions(...).transform gives fair features for any predictor."
        )
    if method == "fair" and hasattr(transitions, "preprocess_multiple_steps"):
        view = PreprocessedView(copy.deepcopy(transitions), panel.schema, ObservedView.from_trajectories(panel.rows))
    elif method == "fair":
        if not isinstance(transitions, TransitionFit):
            transitions = fit_transitions(transitions, panel, model=settings, history=history, seed=seed)
        if transitions.schema.resolving != panel.schema.resolving:
            raise DataError(
                f"The Panel has resolving={list(panel.schema.resolving)}, but the transitions were fitted with "
                f"resolving={list(transitions.schema.resolving)}. Fit them on this Panel."
            )
        if transitions.specification.reward.is_absent:
            raise DataError("The fit in transitions= was fitted without rewards. Call fit_transitions() on this Panel.")
        # The encoding comes from `transitions`, and the allowed actions from `panel`.
        panel = _recode_panel(panel, transitions)
        view = CounterfactualView(transitions)
    reads_history = history == "auto" and not panel.schema.has_fixed_arms
    history_features = _select_policy_history(panel, view, seed) if reads_history else HistoryFeatures()
    if horizon is not None:
        history_features = HistoryFeatures.from_terms([*history_features.history_terms, STAGE_FEATURE])
    rows = panel.rows
    schema = panel.schema
    ignored = _find_ignored_indices(ignore, panel, view)
    result = QLearning(
        rows, schema, view, history_features, method == "full", settings, gamma, seed, ignored, horizon
    ).fit()
    if not result.converged:
        emit_warning(
            f"Fitted Q iteration did not converge in {result.iterations} steps. Lower gamma, or raise LM(ridge=)."
        )
    policy = Policy.from_training_data(method, rows, schema, view, result.rule, settings, gamma, seed, history_features)
    return replace(policy, iterations=result.iterations, converged=result.converged), panel


def resolve_panel(data: Any, *fitted: Any) -> Panel:
    """Return `data` as a Panel; a DataFrame takes the column roles of the first of `fitted`, or the defaults."""
    schemas = [candidate.schema for candidate in fitted if isinstance(candidate, TransitionFit | Policy)]
    return encode_panel(data, schemas[0]) if schemas and not isinstance(data, Panel) else as_panel(data)


def require_decisions(panel: Panel) -> None:
    if "action" in panel.schema.implied:
        raise DataError("This Panel has action=None, so it holds no decisions. Set action= to the decision column.")


def require_actions(panel: Panel) -> Array:
    """Return the mask of logged actions, shape (actions,); raise DataError if fewer than 2 are logged."""
    require_decisions(panel)
    is_logged = (
        np.bincount(panel.rows.observations.action[panel.rows.has_action], minlength=len(panel.schema.actions)) > 0
    )
    if is_logged.sum() < 2:
        raise DataError(f"{panel.schema.action!r} never varies; expected at least 2 logged actions to compare.")
    return is_logged


def _select_policy_history(panel: Panel, view: StateView, seed: int) -> HistoryFeatures:
    """Return the selected history features; none for a Preprocessor, or for transitions that read no history."""
    if isinstance(view, CounterfactualView):
        may_use_history = view.transitions.models[0].history_features.reads_history
    else:
        may_use_history = isinstance(view, ObservedView)
    return select_history_features(panel.rows, panel.schema, seed) if may_use_history else HistoryFeatures()


def _find_ignored_indices(names: Sequence[str], panel: Panel, view: StateView) -> tuple[int, ...]:
    states = panel.schema.state_names
    for name in names:
        require_choice("ignore", name, states)
    if names and isinstance(view, PreprocessedView):
        raise DataError("ignore= cannot be used with a Preprocessor, whose output states have no names.")
    return tuple(states.index(name) for name in names)


def _recode_panel(panel: Panel, fit: TransitionFit) -> Panel:
    """Return `panel` encoded with the schema of `fit`, keeping its own design, rules and availability columns."""
    panel_schema = panel.schema
    actions = fit.schema.actions
    stage_actions = tuple(
        tuple(code for code, label in enumerate(actions) if label in (panel_schema.actions[each] for each in codes))
        for codes in panel_schema.stage_actions
    )
    schema = replace(
        fit.schema,
        has_fixed_arms=panel_schema.has_fixed_arms,
        stage_actions=stage_actions,
        stage_origin=panel_schema.stage_origin,
    )
    if panel_schema == schema or not (panel_schema.rules or panel_schema.availability):
        return encode_panel(panel, schema)
    rules, availability = (
        tuple(
            (actions.index(panel_schema.actions[code]), text)
            for code, text in pairs
            if panel_schema.actions[code] in actions
        )
        for pairs in (panel_schema.rules, panel_schema.availability)
    )
    return encode_panel(panel, replace(schema, rules=rules, availability=availability))
