"""Selection of the formula and noise model of one response, by `search.select_candidate`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import numpy as np

from cfstat import tuning
from cfstat.data.trajectories import Array
from cfstat.formula import format_group_term
from cfstat.learners.base import PredictionInputs
from cfstat.transitions.noise.additive import AdditiveFitter
from cfstat.transitions.noise.base import EquationFitter, LocationEquation
from cfstat.transitions.noise.deterministic import find_deterministic_rules
from cfstat.transitions.noise.jumps import compute_increments
from cfstat.transitions.problems import RegressionProblem, compute_digest
from cfstat.transitions.response_types import ResponseType, has_boundary_mass, has_few_values, is_discrete
from cfstat.transitions.search import NO_THRESHOLD, FormulaSearch, select_candidate
from cfstat.transitions.specification import ResponseSpecification, SelectionConfig


def build_initial_specification(
    problem: RegressionProblem, response_type: ResponseType, config: SelectionConfig
) -> ResponseSpecification:
    """Return the specification that `config` requests, with any deterministic rules.

    `problem` must cover the full table, not a sample.
    """
    schema = problem.source.schema
    name = problem.name
    if (name == schema.reward and not config.has_rewards) or (problem.state is not None and schema.is_single_decision):
        return ResponseSpecification.from_absent_response(name, ResponseType())
    formula = (config.formulas if problem.source.with_action else config.initial).get(name, "auto")
    noise = config.reward_noise if name == schema.reward else config.noise
    declared_type = config.kinds.get(name)
    declared_type = (
        declared_type
        if declared_type is None or isinstance(declared_type, str)
        else (response_type.low, response_type.high)
    )
    specification = ResponseSpecification(
        name,
        formula,
        noise,
        response_type,
        "as asked",
        is_auto_selected=formula == "auto",
        declared_type=declared_type,
        requested_noise=noise,
    )
    if config.by_level and not specification.is_auto_selected:
        specification = replace(specification, formula=f"({formula}) * {format_group_term(schema)}")
    if problem.state is None or noise == "additive":
        return specification
    bounded = _infer_transition_bounds(specification, problem)
    rules = find_deterministic_rules(
        problem.observations, problem.response.values, problem.state, len(schema.actions), bounded.bounds
    )
    return replace(bounded, rules=rules) if rules else specification


def _infer_transition_bounds(specification: ResponseSpecification, problem: RegressionProblem) -> ResponseSpecification:
    """Return `specification` with the extreme next values of the state as bounds, if enough rows are clipped there.

    A row counts as clipped if its increment is 0, or occurs in no row that ends between the extremes. Initial values
    may lie outside the bounds, since no transition has clipped them.
    """
    response_type = specification.response_type
    values = problem.response.values
    state = problem.source.schema.states[problem.state or 0]
    if state.labels is not None or isinstance(specification.declared_type, tuple):
        return specification
    increments = compute_increments(values, problem.observations.state[:, problem.state])
    is_inside = (values > values.min()) & (values < values.max())
    is_clipped = (increments == 0) | ~np.isin(increments, increments[is_inside])
    low, high = (
        float(extreme) if (is_clipped & (values == extreme)).sum() >= tuning.MIN_PATTERN_ROWS else unbounded
        for extreme, unbounded in ((values.min(), -np.inf), (values.max(), np.inf))
    )
    # The response type also clips initial values, so it takes a bound only if every initial value satisfies it.
    column = problem.source.rows.observations.state[:, problem.state]
    response_type = replace(
        response_type, low=low if low == np.nanmin(column) else None, high=high if high == np.nanmax(column) else None
    )
    return replace(specification, response_type=response_type, transition_bounds=(low, high))


class ResponseSelector:
    """Selects the formula and noise model of `problem` by held-out loss.

    `fold` has shape (people,), and `forced_topics` is as in `FormulaSearch`. `t_threshold` is the paired t statistic
    that an alternative noise model must exceed.
    """

    def __init__(
        self,
        problem: RegressionProblem,
        fold: Array,
        config: SelectionConfig,
        forced_topics: Mapping[str, int],
        t_threshold: float,
    ) -> None:
        self._problem = problem
        self._response = problem.response
        self._inputs = PredictionInputs(problem.observations)
        self._search = FormulaSearch(problem, fold, config, forced_topics)
        self._forced_topics = forced_topics
        self._scale_search = FormulaSearch(
            problem, fold, config, dict.fromkeys(("mean", "time"), forced_topics.get("spread", 0))
        )
        # A noise model costs more to fit than a formula, so folds are merged in pairs.
        self._fold = fold // 2 if fold.max() > 2 else fold
        self._t_threshold = t_threshold
        self._fitters: dict[ResponseSpecification, EquationFitter] = {}
        self._fold_digest = compute_digest(self._fold)

    def select_specification(self, requested: ResponseSpecification) -> ResponseSpecification:
        """Return `requested` with its formula and noise model resolved, and the reason for the selection."""
        values = self._response.values
        response_type = requested.response_type
        if requested.is_deterministic:
            return replace(requested, formula="1", noise="additive", reason="it follows by rule")
        if response_type.family == "categorical":
            indicators = 1.0 * (values[:, None] == np.unique(values))
            formula = (
                self._search.select_location_formula(indicators) if requested.is_auto_selected else requested.formula
            )
            return replace(requested, formula=formula, noise="categorical", reason="its categories have no order")
        # A discrete state is searched later on its latent scale, so the starting formula suffices here.
        is_latent = (
            requested.noise != "additive" and self._problem.state is not None and response_type.family == "ordered"
        )
        select_formula = self._search.select_start_formula if is_latent else self._search.select_location_formula
        specification = replace(requested, formula=select_formula(values)) if requested.is_auto_selected else requested
        continuous_type = replace(response_type, family="continuous")
        additive = replace(specification, noise="additive", response_type=continuous_type)
        # Additive noise is the published method, which applies no bounds to states unless they were declared.
        unbounded = replace(
            additive,
            response_type=ResponseType()
            if requested.declared_type is None
            else replace(continuous_type, is_integer=False),
        )
        if requested.noise == "additive":
            return unbounded
        noise_sd = AdditiveFitter(self._response, self._problem.get_regression(specification.formula)).noise_sd
        if noise_sd == 0:
            labelled_names = [state.name for state in self._problem.source.schema.states if state.labels is not None]
            return replace(
                additive if requested.rules or requested.name in labelled_names else unbounded,
                reason="the formula fits it exactly",
            )
        is_reward = requested.name == self._problem.source.schema.reward
        if (
            is_reward
            and requested.noise == "auto"
            and response_type.family == "ordered"
            and not (has_few_values(values) or has_boundary_mass(values))
        ):
            return replace(additive, reason="it has a spike, and a reward needs only its mean")
        jump_model = self._propose_jump_model(specification)
        if response_type.family == "ordered":
            ordered_model = replace(specification, noise="ordered", reason="it is discrete or piles up at a value")
            return self._select_discrete_model(
                select_candidate(ordered_model, [jump_model] if jump_model else [], self._get_loss, self._t_threshold)
            )
        if jump_model:
            return self._select_discrete_model(jump_model)
        if len(values) < tuning.SPLINE_DF * tuning.ROWS_PER_COLUMN:
            fallback = replace(additive, reason="there are too few rows to tell")
            return fallback if requested.noise == "auto" else replace(specification, by_level=True)
        return self._select_continuous_model(
            replace(specification, noise="quantile"), is_requested=requested.noise == "quantile"
        )

    def _propose_jump_model(self, specification: ResponseSpecification) -> ResponseSpecification | None:
        """Return a model of the state's increments if they have few values or a point mass, else None."""
        if (state := self._problem.state) is None:
            return None
        values = self._response.values
        jump_model = _infer_transition_bounds(specification, self._problem)
        is_inside = (values > jump_model.bounds[0]) & (values < jump_model.bounds[1])
        increments = compute_increments(values, self._problem.observations.state[:, state])[is_inside]
        if len(np.unique(values[is_inside])) <= 2 or not np.ptp(increments) or not is_discrete(increments):
            return None
        # For a discrete state, held-out likelihood decides. For a continuous state the likelihoods are not comparable,
        # so the modal increment must be frequent.
        modal_share = np.unique(increments, return_counts=True)[1].max() / len(increments)
        if (
            specification.response_type.family == "continuous"
            and not has_few_values(increments)
            and modal_share < tuning.MIN_JUMP_SHARE
        ):
            return None
        return replace(
            jump_model,
            noise="jumps",
            response_type=replace(jump_model.response_type, family="ordered"),
            reason="it moves by fixed amounts",
        )

    def _select_discrete_model(self, specification: ResponseSpecification) -> ResponseSpecification:
        """Return `specification` reselected on the latent scale, with a scale formula if that lowers the loss."""
        specification = self._reselect_on_latent_scale(specification)
        if len(np.unique(self._response.values)) <= 2:
            return specification
        return select_candidate(
            specification,
            [self._add_scale_formula(specification)],
            self._get_loss,
            NO_THRESHOLD if "spread" in self._forced_topics else self._t_threshold,
        )

    def _select_continuous_model(self, baseline: ResponseSpecification, is_requested: bool) -> ResponseSpecification:
        """Return the best quantile model, or additive noise if it has no significant gain and not `is_requested`.

        `baseline` has one distribution for all residuals, and so gives the counterfactuals of additive noise. Its
        alternatives are a transformed response and a scale formula. If either is accepted, their combination is also
        tried, with the formula reselected on the latent scale. The best is then tried with one distribution per level.
        """
        repair_topics = {"spread", "shape"} & set(self._forced_topics)
        alternatives = [replace(baseline, has_transform=True), self._add_scale_formula(baseline)]
        if repair_topics or select_candidate(baseline, alternatives, self._get_loss, self._t_threshold) is not baseline:
            alternatives.append(self._add_scale_formula(alternatives[0]))
            latent = self._reselect_on_latent_scale(
                select_candidate(baseline, alternatives, self._get_loss, NO_THRESHOLD)
            )
            alternatives += [replace(latent, scale=None), self._add_scale_formula(replace(latent, scale=None))]
        if "spread" in repair_topics:
            alternatives = [alternative for alternative in alternatives if alternative.scale]
        if self._problem.source.get_design(baseline.formula).uses_z:
            level_specific = replace(
                select_candidate(baseline, alternatives, self._get_loss, NO_THRESHOLD if repair_topics else 0.0),
                by_level=True,
            )
            alternatives = [level_specific] if "shape" in repair_topics else [*alternatives, level_specific]
        best = select_candidate(baseline, alternatives, self._get_loss, NO_THRESHOLD)
        gain_text = (
            f"{(self._get_loss(baseline) - self._get_loss(best)).sum() / self._response.weights.sum():+.3f} a row"
        )
        if (
            is_requested
            or repair_topics
            or select_candidate(baseline, [best], self._get_loss, self._t_threshold) is best
        ):
            return replace(
                best, reason=f"{'as asked; ' * is_requested}held-out log-likelihood {gain_text} against additive noise"
            )
        return replace(baseline, noise="additive", reason=f"no clear gain from quantiles ({gain_text} held out)")

    def _reselect_on_latent_scale(self, specification: ResponseSpecification) -> ResponseSpecification:
        """Reselect an automatic formula on the latent scale, where a term that is curved as observed may be linear."""
        if not specification.is_auto_selected:
            return specification
        location, residuals, precision = self._compute_working_response(specification)
        return replace(specification, formula=self._search.select_location_formula(location + residuals, precision))

    def _add_scale_formula(self, specification: ResponseSpecification) -> ResponseSpecification:
        """Return `specification` with a scale formula selected from its working residuals."""
        location_variables = self._problem.source.get_design(specification.formula).variables
        return replace(
            specification,
            scale=self._scale_search.select_scale_formula(
                self._compute_working_response(specification)[1], location_variables
            ),
        )

    def _compute_working_response(self, specification: ResponseSpecification) -> tuple[Array, Array, Array]:
        """Fit `specification` and return its location, working residuals and precision, each of shape (rows,)."""
        equation = cast(LocationEquation, self._get_fitter(specification).fit())
        parameters = equation.predict_parameters(self._inputs)
        return parameters[0], *equation.compute_working_residuals(self._response.values, parameters)

    def _get_fitter(self, specification: ResponseSpecification) -> EquationFitter:
        if specification not in self._fitters:
            self._fitters[specification] = specification.create_noise_fitter(self._problem)
        return self._fitters[specification]

    def _get_loss(self, specification: ResponseSpecification) -> Array:
        return self._problem.get_or_compute(
            (self._fold_digest, specification), lambda: self._compute_held_out_loss(specification)
        )

    def _compute_held_out_loss(self, specification: ResponseSpecification) -> Array:
        """Return the held-out negative log-likelihood of `specification`, summed by unit."""
        response = self._response
        log_likelihood = np.zeros(len(self._response.values))
        for held_out_fold in np.unique(self._fold):
            test_index = np.flatnonzero(self._fold[response.person] == held_out_fold)
            if 0 < len(test_index) < len(log_likelihood):
                equation = self._get_fitter(specification).fit(1.0 * (self._fold != held_out_fold))
                parameters = equation.predict_parameters(self._inputs)[:, test_index]
                log_likelihood[test_index] = equation.compute_log_density(
                    response.values[test_index], parameters, response.z[test_index]
                )
        return self._problem.source.rows.sampling_design.sum_by_unit(response.person, -log_likelihood)
