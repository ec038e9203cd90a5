"""Selection of a table's model specification: select each response's model, check it, and repair failures."""

from collections.abc import Hashable
from typing import Any

from cfstat import tuning
from cfstat.core.errors import DataError, format_list
from cfstat.core.parallel import map_tasks
from cfstat.core.random import create_rng
from cfstat.data.history_features import HistoryFeatures
from cfstat.data.schema import Schema, Variable
from cfstat.data.trajectories import Trajectories
from cfstat.formula import find_history_terms
from cfstat.transitions.candidates import build_candidate_history
from cfstat.transitions.problems import RegressionProblem, RegressionProblems
from cfstat.transitions.repair import repair_specification
from cfstat.transitions.response_selection import ResponseSelector, build_initial_specification
from cfstat.transitions.response_types import infer_response_type
from cfstat.transitions.specification import ModelSpecification, ResponseSpecification, SelectionConfig

# A fixed seed makes the selection depend on the table alone, so that users cannot change a verdict by trying seeds.
_SEED = 0


def select_model_specification(
    rows: Trajectories, schema: Schema, config: SelectionConfig
) -> tuple[ModelSpecification, RegressionProblems]:
    """Return the selected specification, and the problems of all `rows` with the history features that it reads."""
    variables = (*schema.states, Variable(schema.reward))
    if unknown_names := set(config.kinds) - {variable.name for variable in variables}:
        raise DataError(
            f"kinds names {format_list(unknown_names)}, but the responses are "
            f"{format_list(variable.name for variable in variables)}."
        )
    columns = (*rows.observations.state.T, rows.recorded_reward)
    response_types = {
        variable.name: infer_response_type(variable, column, config.kinds.get(variable.name))
        for variable, column in zip(variables, columns)
    }
    full_problems = RegressionProblems(rows, schema)
    full_problems.require_every_level(config.has_rewards)
    requested = [
        build_initial_specification(problem, response_types[problem.name], config) for problem in full_problems.all
    ]

    user_history_terms = (
        history_term
        for specification in requested
        if not specification.is_auto_selected
        for history_term in find_history_terms(specification.formula, schema)
    )
    history_features = HistoryFeatures.from_terms(
        [*user_history_terms, *(build_candidate_history(schema) if config.history else HistoryFeatures()).history_terms]
    )
    sample_problems = _sample_search_problems(full_problems, requested, history_features)
    # The cache is shared because the evaluation model's search repeats most fits of the policy model's search.
    loss_cache: dict[Hashable, Any] = rows.cache.get_or_compute(("losses", schema, history_features), dict)
    for problem in sample_problems.all:
        problem.source.cache = loss_cache
    fold = sample_problems.rows.sampling_design.assign_folds(config.cv_folds, create_rng(_SEED, "selection"))

    def select_response(
        specification: ResponseSpecification, problem: RegressionProblem, t_threshold: float
    ) -> ResponseSpecification:
        if specification.is_absent:
            return specification

        def select_with_forced_topics(forced_topics: dict[str, int]) -> ResponseSpecification:
            return ResponseSelector(
                specification.select_stochastic_rows(problem), fold, config, forced_topics, t_threshold
            ).select_specification(specification)

        return (
            repair_specification(select_with_forced_topics, specification, problem, _SEED)
            if config.history
            else select_with_forced_topics({})
        )

    pairs = list(zip(requested, sample_problems.all))
    state_count = len(schema.states)
    t_threshold = config.threshold_scale * tuning.STRUCTURE_T_THRESHOLD
    transition_specifications = list(
        map_tasks(lambda pair: select_response(*pair, t_threshold), pairs[state_count:], label="Models")
    )
    # Initial-state models have one row per person, so `t_threshold` is 0 when the transition noise is not additive.
    initial_specifications = [
        select_response(*pair, t_threshold * (transition.noise in ("additive", "none")))
        for pair, transition in zip(pairs[:state_count], transition_specifications)
    ]
    if schema.is_single_decision:  # counterfactual values are clipped by the response types of the next states
        transition_specifications[:state_count] = [
            ResponseSpecification.from_absent_response(specification.name, specification.response_type)
            for specification in initial_specifications
        ]
    model_specification = ModelSpecification.from_responses([*initial_specifications, *transition_specifications])
    if sample_problems.rows is rows:
        return model_specification, sample_problems
    if not (history_features := model_specification.build_history_features(schema)):
        return model_specification, full_problems
    del full_problems  # free its memory before building a replacement of the same size
    return model_specification, RegressionProblems(rows, schema, history_features)


def _sample_search_problems(
    full_problems: RegressionProblems, requested: list[ResponseSpecification], history_features: HistoryFeatures
) -> RegressionProblems:
    """Return the problems of a random sample of people, doubled in size until every response has enough rows."""
    max_rows = float(tuning.SAMPLE_ROWS)
    while len(full_problems.rows) > max_rows:
        sample_problems = RegressionProblems(
            full_problems.rows.sample_people(max_rows, create_rng(_SEED, "search")),
            full_problems.schema,
            history_features,
        )
        row_counts = (
            [len(specification.select_stochastic_rows(problem).position) for problem in pair]
            for specification, *pair in zip(requested, sample_problems.all, full_problems.all)
        )
        if all(sample_count >= min(full_count, tuning.MIN_PATTERN_ROWS**2) for sample_count, full_count in row_counts):
            return sample_problems
        max_rows *= 2
    return (
        RegressionProblems(full_problems.rows, full_problems.schema, history_features)
        if history_features
        else full_problems
    )
