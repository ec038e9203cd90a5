"""Consistency checks on loaded objects, so that an invalid file fails at load time rather than during use."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cfstat import limits
from cfstat.core.errors import DataError
from cfstat.data.causal_order import merge_parents
from cfstat.data.fingerprint import CountSketch
from cfstat.data.history_features import ACTION_SOURCE, ROW_SOURCE, HistoryFeature
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.data.validation.domain import TrainingDomain
from cfstat.data.validation.entry import EntryContrast
from cfstat.formula import Design, evaluate_rule
from cfstat.formula.history import MAX_LAG, USAGE
from cfstat.learners.monotone import MonotoneMap
from cfstat.optimization.candidates.generator import list_candidate_families
from cfstat.policies import History, Policy
from cfstat.policies.features import QFeatures, count_categories
from cfstat.policies.rules import ScoreRule
from cfstat.policies.search_record import CONSTANT_CANDIDATE_INDEX, SearchSpecification
from cfstat.policies.tree import NO_SPLIT, TreeRule
from cfstat.transitions import TransitionFit, recursion
from cfstat.transitions.noise.categorical import CategoricalEquation
from cfstat.transitions.noise.ordered import OrderedEquation
from cfstat.transitions.response_types import ResponseType

_TIME_UNITS = ("number", "visit", "duration", "days", "months", "instants", "local", "weekdays")


def validate_objects(objects: list[Any]) -> TransitionFit | Policy | History:
    """Validate `objects` and return the last, which is the root.

    Components precede their owners, so every formula has passed the allow-list before any model is evaluated.
    """
    root = objects[-1]
    if isinstance(root, History):
        _check_history(root)
        return root
    for component in objects:
        _check_component(component, root.schema)
    return root


def _require_invariant(condition: Any, description: str) -> None:
    """Raise DataError, naming the saved fields in `description`, unless `condition` is true."""
    if not condition:
        raise DataError(f"The saved {description} are inconsistent.")


def _check_component(component: Any, schema: Schema) -> None:
    """Validate one loaded `component` against the root object's `schema`."""
    if isinstance(component, Schema):
        shared_fields = ("z", "states", "levels", "actions", "covariates", "time_index")
        _require_invariant(
            all(getattr(component, name) == getattr(schema, name) for name in shared_fields), "component schemas"
        )
        _check_schema(component)
    elif isinstance(component, Design):
        component.validate()
    elif isinstance(component, ResponseType):
        _require_invariant(np.isfinite(component.clip_to_support(np.zeros(1))).all(), "bounds of a response")
    elif isinstance(component, MonotoneMap):
        _require_invariant(_is_sorted(component.x) and _is_sorted(component.y), "quantiles")
    elif isinstance(component, OrderedEquation):
        _require_invariant(
            _is_sorted(component.values) and len(component.cuts) == len(component.values) - 1, "thresholds"
        )
    elif isinstance(component, QFeatures):
        state_category_counts = count_categories(schema.states)
        matches_schema = component.category_counts[: len(state_category_counts)] == state_category_counts
        matches_schema &= not any(component.category_counts[len(state_category_counts) :])
        matches_schema &= component.covariate_category_counts == count_categories(schema.covariates)
        _require_invariant(matches_schema and component.level_count in (0, len(schema.levels)), "features")
    elif isinstance(component, TreeRule):
        _check_tree(component, schema)
    elif isinstance(component, SearchSpecification):
        codes = [*component.fallback, *(code for code, _ in component.budget)]
        is_in_range = (
            all(0 <= code < len(schema.actions) for code in codes) and 0 <= component.depth <= limits.MAX_DEPTH
        )
        _require_invariant(
            is_in_range
            and CONSTANT_CANDIDATE_INDEX <= component.candidate_index < len(list_candidate_families(component.depth)),
            "settings of the search",
        )
    elif isinstance(component, HistoryFeature):
        is_valid_source = component.source in (ACTION_SOURCE, ROW_SOURCE) or 0 <= component.source < len(schema.states)
        is_valid_span = (
            1 <= component.span <= MAX_LAG
            if component.function == "lag"
            else component.span > 0 or component.function != "ewm"
        )
        _require_invariant(
            is_valid_source and is_valid_span and component.function in (*USAGE, "origin"), "history features"
        )
    elif isinstance(component, TrainingDomain):
        columns = {variable.name for variable in (*schema.states, *schema.covariates)}
        _require_invariant(
            all(bounds.name in columns and bounds.low <= bounds.high for bounds in component.column_bounds),
            "domain bounds",
        )
    elif isinstance(component, EntryContrast):
        has_valid_indices = 0 <= component.level < len(schema.levels) and 0 <= component.column <= len(schema.states)
        _require_invariant(has_valid_indices and 0 <= component.first_share <= component.later_share, "entry contrasts")
    elif isinstance(component, CountSketch):
        _require_invariant(
            component.scales.shape == (len(schema.states) + 1,) and component.buckets.ndim == 1, "sketch array shapes"
        )
    elif isinstance(component, TransitionFit | Policy):
        # Use two row counts, because an array of the wrong shape may broadcast against one of them.
        for observations in (
            _build_probe_observations(component.schema),
            _build_probe_observations(component.schema, extra_rows=2),
        ):
            if isinstance(component, TransitionFit):
                _check_fit_outputs(component, observations)
            else:
                _check_policy_outputs(component, observations)
        for summary_method in (component.summary, component.glance, component.losses):
            summary_method()


def _check_tree(tree: TreeRule, schema: Schema) -> None:
    columns = tree.columns
    node_count = len(tree.splits)
    matches_schema = (columns.category_counts, columns.covariate_category_counts) == (
        count_categories(schema.states),
        count_categories(schema.covariates),
    )
    _require_invariant(matches_schema and columns.level_count in (0, len(schema.levels)), "columns of the tree")
    _require_invariant(
        node_count + 1 in 2 ** np.arange(1, limits.MAX_DEPTH + 1)
        and tree.splits.shape == tree.thresholds.shape == (node_count,)
        and tree.scores.shape == (len(schema.actions), node_count + 1)
        and ((tree.splits >= NO_SPLIT) & (tree.splits < len(columns.variable_indices))).all()
        and np.isfinite([*tree.thresholds, *tree.scores.ravel(), *columns.world_weights]).all(),
        "nodes of the tree",
    )


def _is_sorted(values: Array) -> bool:
    """Return True if `values` is one-dimensional, finite and non-decreasing."""
    return values.ndim == 1 and bool(np.isfinite(values).all() and (np.diff(values) >= 0).all())


def _has_unique_items(items: Sequence[Any], max_count: int) -> bool:
    """Return True if `items` has 1 to `max_count` elements and no duplicates."""
    return 0 < len(items) == len(set(items)) <= max_count


def _is_distribution(probabilities: Array, shape: tuple[int, ...]) -> bool:
    """Return True if `probabilities` has `shape`, is non-negative, and sums to 1 along axis 0."""
    return probabilities.shape == shape and bool(
        (probabilities >= 0).all() and np.allclose(probabilities.sum(axis=0), 1)
    )


def _check_schema(schema: Schema) -> None:
    variables = (*schema.states, *schema.covariates)
    names = [schema.id, schema.t, *schema.z, schema.action, *(variable.name for variable in variables)]
    _require_invariant(
        schema.z and schema.states and _has_unique_items(names, 3 + 3 * limits.MAX_SAVED_STATES), "column names"
    )
    _require_invariant(
        _has_unique_items(schema.levels, limits.MAX_SAVED_LEVELS)
        and _has_unique_items(schema.actions, limits.MAX_SAVED_ACTIONS)
        and all(
            variable.labels is None or _has_unique_items(variable.labels, limits.MAX_FACTOR_LEVELS)
            for variable in variables
        )
        and all(
            len(level) == len(schema.z)
            for level in (*schema.levels, *(original_level for original_level, _ in schema.merged_levels))
        )
        and all(0 <= code < len(schema.levels) for _, code in schema.merged_levels)
        and all(0 <= code < len(schema.actions) for code, _ in (*schema.availability, *schema.rules)),
        "labels",
    )
    _require_invariant(
        all(codes and set(codes) <= set(range(len(schema.actions))) for codes in schema.stage_actions)
        and np.isfinite(schema.stage_origin or 0.0),
        "stage actions",
    )
    context_names = tuple(variable.name for variable in schema.covariates[len(schema.baseline_covariates) :])
    column_names = {variable.name for variable in (*schema.states, *schema.covariates)}
    has_known_names = set(schema.resolving) <= column_names and set(schema.implied) <= {"id", "t", "action"}
    _require_invariant(
        has_known_names
        and context_names == schema.context
        and merge_parents(schema.state_names, schema.parents) == schema.parents,
        "column roles",
    )
    _require_invariant(np.isfinite(schema.terminal_reward or 0.0), "terminal settings")
    is_valid_time_index = schema.time_index.unit in _TIME_UNITS and 0 < schema.time_index.increment < np.inf
    _require_invariant(is_valid_time_index and schema.timing in ("same", "previous"), "time settings")
    for _, rule_text in schema.rules:
        evaluate_rule(rule_text, schema, _build_probe_observations(schema))


def _check_history(history: History) -> None:
    last_rows = history.last_observations
    person_count = len(history)
    _require_invariant(person_count and history.ids.is_unique, "ids")
    vectors = [last_rows.action, last_rows.z, last_rows.time, history.timestamps, history.get_steps()]
    vectors += [] if history.arms is None else [history.arms]
    matrices = (last_rows.state, last_rows.covariates, last_rows.available)
    _require_invariant(
        all(array.shape == (person_count,) for array in vectors)
        and all(array.shape[:-1] == (person_count,) for array in matrices)
        and all(array.shape[1:-1] == (person_count,) for array in (history.carried_states, history.rule_inputs))
        and last_rows.z.dtype.kind in "iu",
        "rows of the history",
    )


def _build_probe_observations(schema: Schema, extra_rows: int = 1) -> ObservationBatch:
    """Return max(levels, actions) + `extra_rows` synthetic rows that cover every level and action.

    The states are NaN, so the model imputes plausible values.
    """
    level_count = len(schema.levels)
    action_count = len(schema.actions)
    row_count = max(level_count, action_count) + extra_rows
    row_indices = np.arange(row_count)
    state = np.full((row_count, len(schema.states)), np.nan)
    covariates = np.zeros((row_count, len(schema.covariates)))
    available = np.ones((row_count, len(schema.availability)), dtype=bool)
    return ObservationBatch(
        state, row_indices % action_count, row_indices % level_count, np.zeros(row_count), covariates, available
    )


def _check_fit_outputs(fit: TransitionFit, observations: ObservationBatch) -> None:
    """Validate the structure of `fit`, and check that two steps on `observations` give finite states and rewards."""
    schema = fit.schema
    level_count = len(schema.levels)
    state_names = schema.state_names
    _require_invariant(
        fit.seed >= 0 and fit.models and _is_distribution(fit.level_shares, (level_count,)), "settings of the fit"
    )
    _require_invariant(tuple(response.name for response in fit.specification.state) == state_names, "responses")
    for model in fit.models:
        _require_invariant(
            _is_distribution(model.action_shares.T, (len(schema.actions), level_count)), "action proportions"
        )
        for system, expected_names in (
            (model.initial, state_names),
            (model.state, state_names),
            (model.reward, (schema.reward,)),
        ):
            _require_invariant(
                system.names == expected_names
                and len(system.response_types) == len(system.equations) == len(expected_names),
                "stages",
            )
        for system in (model.initial, model.state)[: 1 if schema.is_single_decision else 2]:
            for variable, equation in zip(schema.states, system.equations):
                is_nominal = isinstance(equation, CategoricalEquation)
                _require_invariant(is_nominal == variable.is_nominal, "noise models")
    first_step = recursion.step_worlds(fit.models, None, None, observations)
    observations = observations.replace_fields(state=first_step.reported[0])
    second_step = recursion.step_worlds(fit.models, observations, first_step.propagated, observations)
    rewards = recursion.compute_counterfactual_rewards(
        fit.models, observations, first_step.propagated, np.zeros(len(observations))
    )
    # Exclude history features, which may be NaN.
    states = [values[..., : len(state_names)] for values in (*first_step, *second_step)]
    _require_invariant(all(np.isfinite(values).all() for values in (*states, *rewards)), "transition model parameters")


def _check_policy_outputs(policy: Policy, observations: ObservationBatch) -> None:
    """Check that `policy` gives finite states and valid action probabilities on `observations`."""
    action_count = len(policy.schema.actions)
    _, states = policy.advance_rule_inputs(
        observations, policy.advance_rule_inputs(None, None, observations)[0], observations
    )
    _require_invariant(states.shape[1] == len(observations) and np.isfinite(states).all(), "states of the policy")
    # Ignore the schema's action constraints: they may allow no action in a synthetic state.
    for rule in filter(
        None,
        (
            policy.rule,
            policy.q_function,
            None if policy.search_specification is None else policy.search_specification.unbounded_rule,
        ),
    ):
        has_finite_scores = (
            not isinstance(rule, ScoreRule) or np.isfinite(rule.compute_scores(states, observations)).all()
        )
        for allowed in (None, np.ones((action_count, len(observations)), dtype=bool)):
            probabilities = rule.compute_probabilities(states, observations, allowed)
            _require_invariant(
                has_finite_scores and _is_distribution(probabilities, (action_count, len(observations))),
                "policy parameters",
            )
