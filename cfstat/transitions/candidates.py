"""Candidate terms for the formula "auto": the starting terms and the ordered extensions.

A transition always keeps z and its interactions with the states and the action, since pruning terms in z makes policies
less fair. `search.py` accepts or rejects each extension.

An extension with a `prerequisite` is tried only if the formula has a term with that key. One cheap first extension
therefore decides whether history, time or a spline is needed, and later extensions refine it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Flag
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from cfstat import tuning
from cfstat.data.history_features import HistoryFeatures
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array
from cfstat.formula import find_history_terms, format_group_term, quote_name
from cfstat.limits import MAX_DESIGN_COLUMNS
from cfstat.transitions.problems import RegressionProblem, list_input_columns
from cfstat.transitions.screening import screen_curvature, screen_interactions

STEP_TERM = "cumcount()"  # rows since entry
ON_REPAIR = "a failed check"  # prerequisite of a rarely needed extension, which only a repair tries


class Interaction(Flag):
    """The factors that multiply a term. `|` gives the smallest interaction that contains both operands."""

    NONE = 0
    ACTION = 1
    GROUP = 2
    SEPARATE = ACTION | GROUP
    JOINT = SEPARATE | 4  # also the product of action and group


NONE = Interaction.NONE
ACTION = Interaction.ACTION
GROUP = Interaction.GROUP
SEPARATE = Interaction.SEPARATE
JOINT = Interaction.JOINT


class Term(NamedTuple):
    text: str
    interaction: Interaction = NONE
    column_count: int = 1  # design columns before the interaction is applied


Terms = dict[str, Term]  # keyed, so that a later term can replace an earlier one
_INVERSE_STEP = f"I(1 / {STEP_TERM})"
_ENTRY_TERMS = {"past": Term(_INVERSE_STEP), "entry": Term(f"I({STEP_TERM} == 1)")}


class Extension(NamedTuple):
    """Alternative sets of terms in order of increasing complexity, of which at most one is added."""

    topic: str  # "mean", "past" or "time": the repair topic that can force it
    alternatives: list[Terms]
    prerequisite: str = ""  # key that the formula must contain for this extension to be tried
    is_structural: bool = False  # whether STRUCTURE_T_THRESHOLD applies, because the model class changes
    is_presumed: bool = False  # whether the t threshold is 0, so that any held-out gain suffices


def cross_terms(terms: list[Term], *interactions: Interaction) -> list[Terms]:
    """Return one set of `terms` for each of `interactions`, or an empty list if `terms` is empty."""
    return [
        {term.text: term._replace(interaction=interaction) for term in terms} for interaction in interactions if terms
    ]


def _multiply_pairs(pairs: Iterable[tuple[Term, Term]]) -> list[Term]:
    return [Term(f"{left.text}:{right.text}", NONE, left.column_count * right.column_count) for left, right in pairs]


def build_candidate_history(schema: Schema) -> HistoryFeatures:
    """Return every history feature that a candidate formula for `schema` can read."""
    if schema.is_single_decision:
        return HistoryFeatures()
    names = [quote_name(name) for name in (*schema.state_names, schema.action)]
    calls = [call.format(name) for name in names for call in ("lag({})", "lag({}, 2)", "cummean({})", "ewm({}, 1)")]
    return HistoryFeatures.from_terms(
        history_term for call in (STEP_TERM, *calls) for history_term in find_history_terms(call, schema)
    )


@dataclass(frozen=True)
class FormulaCandidates:
    """The candidate terms for `problem`; with `by_level`, the whole formula is crossed with z.

    A variable index `j` runs over the states, the covariates, and then their next-step values.
    """

    problem: RegressionProblem
    by_level: bool = False

    def format_terms(self, terms: Terms) -> str:
        """Return the right side of the formula for `terms`, grouped by interaction."""
        schema = self.problem.source.schema
        action = quote_name(schema.action)
        group = format_group_term(schema)
        factors = {
            JOINT: f"{action} * {group}",
            SEPARATE: f"({action} + {group})",
            GROUP: group,
            ACTION: action,
            NONE: "",
        }
        if "action" in schema.implied:
            factors = {interaction: group * (GROUP in interaction) for interaction in factors}
        parts = []
        for interaction, factor in factors.items():
            texts = [
                term.text
                for term in terms.values()
                if term.interaction == interaction and (term.column_count or term.text == "1")
            ]
            if len(summands := [text for text in texts if text != "1"]):
                sum_text = " + ".join(summands)
                parts.append(f"{f'({sum_text})' if len(summands) > 1 else sum_text} * {factor}" if factor else sum_text)
            elif texts:
                parts.append(factor or "1")
        return f"({' + '.join(parts)}) * {group}" if self.by_level else " + ".join(parts)

    def count_columns(self, terms: Terms) -> int:
        """Return the number of design columns of `terms`, including their interactions."""
        action_count = len(self.problem.source.schema.actions)
        level_count = len(self.problem.source.schema.levels)
        copy_counts = {
            NONE: 1,
            ACTION: action_count,
            GROUP: level_count,
            SEPARATE: action_count + level_count - 1,
            JOINT: action_count * level_count,
        }
        if self.by_level:
            copy_counts = {
                interaction: level_count * (action_count if ACTION in interaction else 1) for interaction in copy_counts
            }
        return sum(term.column_count * copy_counts[term.interaction] for term in terms.values())

    def generate_transition_terms(self) -> Iterator[Terms]:
        """Yield the starting terms of a transition, largest first; the search takes the first that fits."""
        for other_interaction in (SEPARATE, NONE):
            base_terms = {
                "1": Term("1", JOINT),
                **self._build_linear_terms(self._states, other_interaction),
                **self._build_linear_terms(self._covariates, NONE),
            }
            yield (
                base_terms
                | self._build_linear_terms(self._response_state, GROUP | other_interaction)
                | self._build_linear_terms(self.problem.parents, GROUP)
            )

    def generate_interactions(self) -> Iterator[Extension]:
        """Yield the first extensions of a transition: interactions of its linear terms with the action and z."""
        yield Extension("mean", cross_terms(list(self._build_linear_terms(self._state_inputs, NONE).values()), JOINT))
        yield Extension(
            "mean",
            cross_terms(list(self._build_linear_terms(self._covariates, NONE).values()), ACTION, SEPARATE, JOINT),
        )

    def get_terms_without_history(self, terms: Terms, target: Array) -> Terms:
        """Return the linear `terms` of the states whose history is not searched for `target`."""
        related_states = self._select_related_states(target)
        return {
            name: terms[name]
            for name in self._build_linear_terms([j for j in self._states if j not in related_states], NONE)
        }

    def generate_extensions(
        self, residuals: Array, target: Array, use_history: bool, use_screening: bool
    ) -> Iterator[Extension]:
        """Yield a transition's product, spline, history and time extensions.

        With `use_screening`, products and splines are limited to those that are significant in `residuals`. History is
        limited to the states most correlated with `target`.
        """
        states, covariates = (
            list(self._build_linear_terms(variables, NONE).values())
            for variables in (self._state_inputs, self._covariates)
        )
        is_candidate_pair = self._create_pair_filter(residuals, use_screening)
        for pairs in (product(states, covariates), combinations(states, 2)):
            yield Extension(
                "mean", cross_terms(_multiply_pairs(filter(is_candidate_pair, pairs)), NONE, SEPARATE, JOINT)
            )
        for j in self._select_nonlinear_variables(residuals, use_screening):
            yield from self._generate_spline_extensions(j, NONE, ACTION, SEPARATE, JOINT)
        if use_history and not self.problem.source.schema.is_single_decision:
            # The effect of interest is that of z for a state, and that of the action for the reward.
            primary_interaction = GROUP if self.problem.state is not None else ACTION
            yield from self._generate_history_extensions(
                self._select_related_states(target), NONE, primary_interaction, SEPARATE, JOINT
            )
            yield from self._generate_time_extensions(
                [*self._build_linear_terms(self._response_state or self._states[:1], NONE).values(), self._action_term]
            )

    def build_adjustment_terms(self) -> Terms:
        """Return the states and their history, with the largest interaction whose smallest cell has enough rows."""
        observations = self.problem.observations
        states = self._select_related_states(self.problem.response.values)
        summaries = [term for terms in self._build_history_summaries(states)[:3] for term in terms]
        terms = [*self._build_linear_terms(states, NONE).values(), *summaries, *_ENTRY_TERMS.values()]
        min_cell_rows = tuning.ROWS_PER_COLUMN * sum(term.column_count for term in terms)
        cells = {
            JOINT: observations.z * (observations.action.max() + 1) + observations.action,
            ACTION: observations.action,
            NONE: 0 * observations.z,
        }
        for interaction, cell in cells.items():
            crossed_terms = cross_terms(terms, interaction)[0]
            if (
                np.unique(cell, return_counts=True)[1].min() >= min_cell_rows
                and self.count_columns(crossed_terms) <= MAX_DESIGN_COLUMNS / 2
            ):
                return crossed_terms
        return {}

    def build_initial_candidates(self, keeps_interactions: bool) -> tuple[Terms, list[Extension]]:
        """Return the starting terms and extensions of an initial state: z, covariates, parent states and entry time.

        There is one initial row per person, so an interaction of z with a parent state adds much variance. It is an
        extension unless `keeps_interactions` is set.
        """
        covariates = self._build_linear_terms(self._covariates, NONE)
        time = quote_name(self.problem.source.schema.t)
        parents = self._build_linear_terms(self._states, GROUP if keeps_interactions else NONE)
        extensions = [Extension("mean", cross_terms([term], GROUP), is_presumed=True) for term in parents.values()]
        extensions.append(Extension("mean", cross_terms(list(covariates.values()), GROUP)))
        for pairs in (product(parents.values(), covariates.values()), combinations(parents.values(), 2)):
            extensions.append(Extension("mean", cross_terms(_multiply_pairs(pairs), NONE, GROUP)))
        for j in self._select_continuous_variables([*self._states, *self._covariates]):
            spline, *refinements = self._generate_spline_extensions(j, NONE, GROUP)
            extensions += [spline._replace(is_structural=j in self._states and not keeps_interactions), *refinements]
        discrete_states = (
            j for j in self._states if 2 < self.problem.source.distinct_counts[j] <= tuning.SPLINE_DF // 2
        )
        factor_terms = [
            self._build_saturated_term(self._format_variable(j), self.problem.source.distinct_counts[j])
            for j in discrete_states
            if not self._variables[j].is_nominal
        ]
        extensions += [Extension("mean", cross_terms([term], NONE, GROUP)) for term in factor_terms]
        if len(entry_times := np.unique(self.problem.observations.time)) > 1:
            entry_terms = [
                Term(f"I({time} > {float(entry_times[0])!r})"),
                Term(time),
                self._build_saturated_term(time, len(entry_times)),
            ]
            extensions.append(Extension("mean", [cross_terms([term], GROUP)[0] for term in entry_terms]))
        return {"1": Term("1", GROUP), **covariates, **parents}, extensions

    def build_baseline_terms(self) -> Terms:
        """Return the terms of a baseline hazard that is saturated in the steps since entry."""
        terms = [
            self._build_saturated_term(name, distinct_count)
            for name, distinct_count in self._time_scales
            if name == STEP_TERM
        ]
        return {term.text: term for term in terms}

    def build_scale_candidates(
        self, location_variables: tuple[str, ...], use_history: bool
    ) -> tuple[Terms, list[Extension]]:
        """Return the starting terms and extensions of the log scale, in the columns `location_variables`."""
        schema = self.problem.source.schema
        group = GROUP if set(schema.z) & set(location_variables) else NONE
        variables = [
            j for j in (*self._state_inputs, *self._covariates) if self._variables[j].name in location_variables
        ]
        linear_terms = [
            *self._build_linear_terms(variables, NONE).values(),
            *[self._action_term] * (schema.action in location_variables),
        ]
        continuous = self._select_continuous_variables(
            variables
            if len(variables) <= tuning.MAX_EXPANDED_VARIABLES
            else [j for j in self._response_state if j in variables]
        )
        extensions = [Extension("mean", cross_terms(linear_terms, NONE, group))]
        for df in (tuning.SPLINE_DF // 2, tuning.SPLINE_DF):
            splines = [Term(f"ns({self._format_variable(j)}, {df})", NONE, df) for j in continuous]
            extensions[0].alternatives.extend(cross_terms(linear_terms + splines, NONE, group) if splines else [])
        if use_history:
            time_terms = (
                self._build_saturated_term(name, distinct_count) for name, distinct_count in self._time_scales
            )
            extensions += [
                Extension("time", cross_terms([term], NONE, group), is_structural=True) for term in time_terms
            ]
            lagged_action = [self._action_term._replace(text=f"lag({self._action_term.text})")] * (
                schema.action in location_variables
            )
            extensions += [Extension("mean", cross_terms(linear_terms, ACTION, JOINT if group else ACTION), ON_REPAIR)]
            extensions += [
                Extension("mean", cross_terms(lagged_action, NONE, group, JOINT if group else ACTION), ON_REPAIR)
            ]
        return {"1": Term("1", group)}, extensions

    def build_behaviour_terms(self) -> Terms:
        """Return the starting terms of the model of the logged action."""
        return {"1": Term("1", GROUP), **self._build_linear_terms([*self._states, *self._covariates], NONE)}

    def generate_behaviour_extensions(self, residuals: Array, target: Array, use_history: bool) -> Iterator[Extension]:
        """Yield the extensions of the model of the logged action; the parameters are as in `generate_extensions`."""
        yield Extension("mean", cross_terms(list(self.build_behaviour_terms().values())[1:], GROUP))
        if use_history and not self.problem.source.schema.is_single_decision:
            states = self._select_related_states(target)
            entry_terms = {key: term._replace(interaction=GROUP) for key, term in _ENTRY_TERMS.items()}
            yield from self._create_markov_extensions(entry_terms)
            yield from self._generate_history_extensions(states, NONE, GROUP)
            # An interaction with z can be large where every main effect of the history is 0.
            history_interactions = [
                cross_terms(terms, GROUP)[0] | entry_terms for terms in self._build_history_summaries(states)
            ]
            yield Extension("past", history_interactions, is_structural=True)
            yield from self._generate_time_extensions([])
        for j in self._select_nonlinear_variables(residuals, use_screening=False):
            yield from self._generate_spline_extensions(j, NONE, GROUP)
        products = _multiply_pairs(combinations(list(self.build_behaviour_terms().values())[1:], 2))
        yield Extension("mean", cross_terms(products, NONE, GROUP), is_structural=True)

    def _create_markov_extensions(self, entry_terms: Terms) -> Iterator[Extension]:
        """Yield the behaviour model's intercepts, and then slopes, for the first step and for each previous action.

        A persistent or absorbing action needs them. `entry_terms` separate the first step.
        """
        previous_action = self._action_term._replace(text=f"lag({self._action_term.text})")
        slopes = _multiply_pairs(
            product(list(self.build_behaviour_terms().values())[1:], [_ENTRY_TERMS["entry"], previous_action])
        )
        for terms in ([previous_action], [previous_action, *slopes]):
            yield Extension(
                "past",
                [alternative | entry_terms for alternative in cross_terms(terms, NONE, GROUP)],
                is_structural=True,
            )

    def _generate_spline_extensions(self, j: int, *interactions: Interaction) -> Iterator[Extension]:
        """Yield a penalised spline of variable `j`, then refinements: more knots, normal scores, full interaction.

        Normal scores suit a skewed variable.
        """
        name = self._format_variable(j)
        df = tuning.SPLINE_DF
        key = f"curve {j}"
        linear_term = Term(name)
        spline_term = Term(f"bend({name}, {df})", NONE, df - 1)
        yield Extension(
            "mean",
            [
                {
                    name: linear_term._replace(interaction=interaction),
                    key: spline_term._replace(interaction=interaction),
                }
                for interaction in interactions
            ],
        )
        more_knots, *normal_score_splines = (
            {name: Term(expression), key: Term(f"bend({expression}, {spline_df})", NONE, spline_df - 1)}
            for expression, spline_df in ((name, 2 * df), (f"normal({name})", df), (f"normal({name})", 2 * df))
        )
        yield Extension("mean", [more_knots], prerequisite=key)
        yield Extension("mean", normal_score_splines, prerequisite=key, is_structural=True)
        fully_crossed = {name: Term("", interactions[-1]), key: Term("", interactions[-1], 0)}
        yield Extension("mean", [fully_crossed], prerequisite=key)

    def _generate_history_extensions(self, states: list[int], *interactions: Interaction) -> Iterator[Extension]:
        """Yield extensions in the history of `states`: lags, cumulative means, weighted means and their splines.

        The exponentially weighted mean suits a state that is measured with error. The best predictor of a person's
        random intercept is their cumulative mean, shrunk by n / (n + k) after n rows. Products with 1 / n let the
        regression estimate that shrinkage.
        """

        def cross_with_entry(terms: list[Term], *term_interactions: Interaction) -> list[Terms]:
            """Cross `terms`, and the entry terms likewise, since a summary's meaning differs in the first rows."""
            return [
                alternative
                | {key: term._replace(interaction=GROUP | interaction) for key, term in _ENTRY_TERMS.items()}
                for alternative, interaction in zip(cross_terms(terms, *term_interactions), term_interactions)
            ]

        first_lags, cumulative_means, weighted_means, second_lags = self._build_history_summaries(states)
        first_alternatives = [
            *cross_with_entry(first_lags, *interactions[:2]),
            *cross_with_entry(cumulative_means, NONE),
        ]
        yield Extension("past", first_alternatives, is_structural=True)
        calls = [
            call.format(self._format_variable(j))
            for j in self._select_continuous_variables(states)
            for call in ("lag({})", "cummean({})")
        ]
        splines = [Term(f"ns({call}, {tuning.SPLINE_DF // 2})", NONE, tuning.SPLINE_DF // 2) for call in calls]
        for terms in (cumulative_means, first_lags, weighted_means, second_lags, splines):
            yield Extension(
                "past",
                cross_with_entry(terms, *interactions[: None if terms is first_lags else 3]),
                prerequisite="past",
            )

    def _build_history_summaries(self, states: list[int]) -> tuple[list[Term], ...]:
        """Return the lag-1, cumulative mean, weighted mean and lag-2 terms of `states` and the action."""
        linear_terms = [*self._build_linear_terms(states, NONE).values(), self._action_term]

        def apply_template(template: str) -> list[Term]:
            return [term._replace(text=template.format(term.text)) for term in linear_terms]

        cumulative_means = [
            *apply_template("cummean({})"),
            *apply_template(f"cummean({{}}):{_INVERSE_STEP}"),
            *apply_template(f"{{}}:{_INVERSE_STEP}")[:-1],
        ]
        return apply_template("lag({})"), cumulative_means, apply_template("ewm({}, 1)"), apply_template("lag({}, 2)")

    def _generate_time_extensions(self, slopes: list[Term]) -> Iterator[Extension]:
        """Yield a trend and saturated time effects: in the intercept, and then also in `slopes`."""
        for name, distinct_count in self._time_scales:
            trend = Term(name)
            saturated = self._build_saturated_term(name, distinct_count)
            is_final_time = Term(
                f"I({name} >= {float(self._get_time_values(name).max())!r})"
            )  # for a final-visit outcome
            drifts = [
                [
                    time,
                    *(
                        Term(f"{time.text}:{slope.text}", NONE, time.column_count * slope.column_count)
                        for slope in slopes
                    ),
                ]
                for time in (trend, is_final_time, saturated)
            ]
            marker = {f"time {name}": Term("1", GROUP, 0)}  # has no column; satisfies the prerequisite below
            first_alternatives = [
                *cross_terms([saturated], NONE, GROUP),
                *cross_terms(drifts[0], GROUP),
                *cross_terms(drifts[1], GROUP),
            ]
            yield Extension("time", [terms | marker for terms in first_alternatives], is_structural=True)
            yield Extension("time", cross_terms([saturated], NONE, GROUP), prerequisite=f"time {name}")
            refinements = [terms for drift in drifts for terms in cross_terms(drift, NONE, GROUP)]
            yield Extension("time", refinements, prerequisite=f"time {name}")

    def _build_saturated_term(self, name: str, distinct_count: int) -> Term:
        """Return a factor of `name`, or a natural spline if `distinct_count` exceeds MAX_DISCRETE_VALUES."""
        df = tuning.SPLINE_DF
        return (
            Term(f"factor({name})", NONE, distinct_count - 1)
            if distinct_count <= tuning.MAX_DISCRETE_VALUES
            else Term(f"ns({name}, {df})", NONE, df)
        )

    @property
    def _time_scales(self) -> list[tuple[str, int]]:
        """The name and distinct count of the time since entry, and of calendar time if entry times differ.

        The time since entry also applies to people who enter after the training period.
        """
        rows = self.problem.source.rows
        has_staggered_entry = bool(np.ptp(rows.observations.time[rows.first_rows]))
        names = [STEP_TERM, quote_name(self.problem.source.schema.t)][: 1 + has_staggered_entry]
        counts = ((name, len(np.unique(self._get_time_values(name)))) for name in names)
        return [(name, distinct_count) for name, distinct_count in counts if distinct_count > 1]

    def _get_time_values(self, name: str) -> Array:
        """Return the values of the time scale `name`, of shape (rows,)."""
        source = self.problem.source
        return (
            source.rows.step[source.index[self.problem.position]] + 1.0
            if name == STEP_TERM
            else self.problem.observations.time
        )

    def _select_nonlinear_variables(self, residuals: Array, use_screening: bool) -> list[int]:
        """Return the variables in which `residuals` are most nonlinear (significantly, if `use_screening`)."""
        observations = self.problem.observations
        continuous = self._select_continuous_variables([*self._state_inputs, *self._covariates])
        cell = observations.z.astype(np.intp) * len(self.problem.source.schema.actions) + observations.action.clip(0)
        curvatures = {j: screen_curvature(self._get_column(j), residuals, cell) for j in continuous}
        selected = [j for j in continuous if curvatures[j][1] or not use_screening]
        return sorted(selected, key=lambda j: -curvatures[j][0])[: tuning.MAX_EXPANDED_VARIABLES]

    def _create_pair_filter(self, residuals: Array, use_screening: bool) -> Callable[[tuple[Term, Term]], bool]:
        """Return a predicate on pairs of terms; with `use_screening`, their product must correlate with `residuals`."""
        if not use_screening:
            return lambda pair: True
        observations = self.problem.observations
        names: list[str] = []
        columns: list[Array] = []
        for j in (*self._state_inputs, *self._covariates):
            column = self._get_column(j)
            variable = self._variables[j]
            encoded = [column == code for code in range(len(variable.labels))] if variable.is_nominal else [column]
            names = names + [self._format_variable(j)] * len(encoded)
            columns = columns + encoded
        significant_pairs = np.argwhere(
            screen_interactions(np.array(columns, dtype=float), residuals, [observations.z, observations.action])
        )
        pairs = {(names[i], names[j]) for i, j in significant_pairs}
        return lambda pair: (pair[0].text, pair[1].text) in pairs

    @property
    def is_wide(self) -> bool:
        return len(self._state_inputs) + len(self._covariates) > tuning.SCREENING_VARIABLE_COUNT

    def _select_related_states(self, target: Array) -> list[int]:
        """Return up to MAX_EXPANDED_VARIABLES states: the response's own, and those most correlated with `target`."""

        def compute_relevance(j: int) -> float:
            column = self._get_column(j)
            return (
                np.inf
                if j in self._response_state
                else abs(float((column - column.mean()) @ target)) / (column.std() + 1e-300)
            )

        return sorted(sorted(self._states, key=lambda j: -compute_relevance(j))[: tuning.MAX_EXPANDED_VARIABLES])

    def _build_linear_terms(self, variables: list[int], interaction: Interaction) -> Terms:
        column_counts = (
            len(variable.labels or ()) - 1 if variable.is_nominal else 1
            for variable in map(self._variables.__getitem__, variables)
        )
        return {
            self._format_variable(j): Term(self._format_variable(j), interaction, column_count)
            for j, column_count in zip(variables, column_counts)
        }

    def _select_continuous_variables(self, variables: list[int]) -> list[int]:
        """Return the numeric `variables` that have enough distinct values for a spline."""
        distinct_counts = self.problem.source.distinct_counts
        return [
            j for j in variables if distinct_counts[j] > tuning.SPLINE_DF // 2 and self._variables[j].labels is None
        ]

    def _format_variable(self, j: int) -> str:
        name = quote_name(self._variables[j].name)
        return f"lead({name})" if j >= len(self._variables) // 2 else name

    def _get_column(self, j: int) -> Array:
        return list_input_columns(self.problem.observations)[j]

    @property
    def _variables(self) -> tuple:
        return (*self.problem.source.schema.states, *self.problem.source.schema.covariates) * 2

    @property
    def _action_term(self) -> Term:
        schema = self.problem.source.schema
        return Term(quote_name(schema.action), NONE, len(schema.actions) - 1)

    @property
    def _states(self) -> list[int]:
        """The indices of the non-constant states of the previous step; for an initial state, of its parents."""
        problem = self.problem
        names = self.problem.source.schema.state_names
        is_initial_state = problem.name in names and not problem.source.with_action
        return [
            j
            for j in (problem.parents if is_initial_state else range(len(names)))
            if problem.source.distinct_counts[j] > 1
        ]

    @property
    def _state_inputs(self) -> list[int]:
        """`_states`, followed for a next state by its same-step parents."""
        return [*self._states, *self.problem.parents * self.problem.source.with_action]

    @property
    def _covariates(self) -> list[int]:
        """The indices of the non-constant covariates; for a next state, including the context of its own step."""
        schema = self.problem.source.schema
        variable_count = len(self._variables) // 2
        next_context = (
            range(2 * variable_count - len(schema.context), 2 * variable_count)
            if self.problem.state is not None
            else ()
        )
        return [
            j
            for j in (*range(len(schema.states), variable_count), *next_context)
            if self.problem.source.distinct_counts[j] > 1
        ]

    @property
    def _response_state(self) -> list[int]:
        """A list with the index of the state whose next value is the response, or an empty list."""
        return [j for j in self._states if j == self.problem.state]
