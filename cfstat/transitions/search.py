"""Forward model selection: accept the best alternative if its held-out loss is significantly lower."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from cfstat import tuning
from cfstat.data.trajectories import Array
from cfstat.limits import MAX_DESIGN_COLUMNS
from cfstat.transitions.candidates import ON_REPAIR, Extension, FormulaCandidates, Term, Terms
from cfstat.transitions.problems import RegressionProblem, compute_digest
from cfstat.transitions.specification import SelectionConfig

NO_THRESHOLD = -np.inf  # the t_threshold that always accepts the best alternative
FORCE_BEST = 1  # repair level that forces each extension's alternative with the lowest loss
FORCE_LARGEST = 2  # repair level that forces each extension's last alternative


def compute_paired_t(candidate_losses: Array, baseline_losses: Array) -> float:
    """Return the paired t statistic of `baseline_losses - candidate_losses`, each of shape (units,).

    The standard error has a floor, so that a difference of the size of rounding error is never significant.
    """
    gains = baseline_losses - candidate_losses
    return float(gains.sum() / (np.sqrt(len(gains)) * gains.std() + 1e-7 * np.abs(baseline_losses).sum() + 1e-300))


def select_candidate[Candidate](
    current: Candidate, alternatives: list[Candidate], compute_loss: Callable[[Candidate], Array], t_threshold: float
) -> Candidate:
    """Return the alternative with the lowest loss if its paired t statistic exceeds `t_threshold`, else `current`.

    `compute_loss` returns a candidate's held-out losses, of shape (units,). Ties go to the earliest alternative.
    """
    if not alternatives:
        return current
    total_losses = np.nan_to_num(
        [compute_loss(candidate).sum() for candidate in alternatives], nan=np.inf, posinf=np.inf
    )
    best = alternatives[np.argmax(total_losses <= total_losses.min() + 1e-8 * abs(total_losses.min()))]
    return best if compute_paired_t(compute_loss(best), compute_loss(current)) > t_threshold else current


class FormulaSearch:
    """Forward selection among the candidate formulas of `problem`, by least squares cross-validated over units.

    A target has shape (rows,), or (rows, columns) for the indicators of a categorical response. `fold` has shape
    (people,). `forced_topics` maps each extension topic that a repair forces to FORCE_BEST or FORCE_LARGEST.
    """

    def __init__(
        self,
        problem: RegressionProblem,
        fold: Array,
        config: SelectionConfig,
        forced_topics: Mapping[str, int] | None = None,
    ):
        self._problem = problem
        self._config = config
        self._forced_topics = forced_topics or {}
        self._fold = fold[problem.response.person]
        self._candidates = FormulaCandidates(problem, config.by_level)

    def select_location_formula(
        self, target: Array, precision: Array | None = None, required_terms: Terms | None = None
    ) -> str:
        """Return the mean formula of `target`, with row weights `precision`. Transitions keep `required_terms`."""
        if not self._problem.source.with_action:
            return self._select_formula(
                *self._candidates.build_initial_candidates(self._config.keeps_interactions), target, precision
            )
        start_terms = self._select_start_terms(target) | (required_terms or {})
        candidates = self._candidates
        use_screening = self._candidates.is_wide and not self._forced_topics
        residuals, first_column = self._compute_screening_inputs(start_terms, target)
        terms = self._extend_terms(start_terms, candidates.generate_interactions(), target, precision)
        extensions = candidates.generate_extensions(residuals, first_column, self._config.history, use_screening)
        offset_terms = candidates.get_terms_without_history(terms, first_column) if use_screening else {}
        searched_terms = {key: term for key, term in terms.items() if key not in offset_terms}
        if offset_terms:
            # As in backfitting, subtract the fit of `offset_terms` once instead of refitting it for each candidate.
            target = (
                target
                - self._compute_fitted_values(terms, target)
                + self._compute_fitted_values(searched_terms, target)
            )
        extended_terms = self._extend_terms(
            searched_terms, extensions, target, precision, candidates.count_columns(offset_terms)
        )
        return candidates.format_terms(_merge_terms(terms, extended_terms) if offset_terms else extended_terms)

    def select_start_formula(self, target: Array) -> str:
        """Return the formula from which the search for `target` would start, without extensions."""
        return self._candidates.format_terms(self._select_start_terms(target))

    def _select_start_terms(self, target: Array) -> Terms:
        """Return the first starting terms that fit within the column limit, or else the smallest."""
        start_candidates = list(self._candidates.generate_transition_terms())
        max_columns = min(len(self._fold) / 2, MAX_DESIGN_COLUMNS / _count_free_columns(target))
        return next(
            (terms for terms in start_candidates if self._candidates.count_columns(terms) <= max_columns),
            start_candidates[-1],
        )

    def select_hazard_formula(self, event_indicator: Array) -> str:
        """Return a discrete-time survival formula for `event_indicator`, with a baseline hazard per step."""
        return self.select_location_formula(event_indicator, required_terms=self._candidates.build_baseline_terms())

    def select_scale_formula(self, residuals: Array, location_variables: tuple[str, ...]) -> str:
        """Return the formula for the log scale of `residuals`, in the columns `location_variables`."""
        absolute_residuals = np.abs(residuals)
        use_history = self._config.history and self._problem.source.with_action
        use_history &= not self._problem.source.schema.is_single_decision
        return self._select_formula(
            *self._candidates.build_scale_candidates(location_variables, use_history),
            np.log(absolute_residuals + absolute_residuals.mean() / 2 + 1e-300),
            None,
        )

    def select_behaviour_formula(self, indicators: Array) -> str:
        """Return the formula for the logged action, whose one-hot `indicators` have shape (rows, actions)."""
        start_terms = self._candidates.build_behaviour_terms()
        extensions = self._candidates.generate_behaviour_extensions(
            *self._compute_screening_inputs(start_terms, indicators), self._config.history
        )
        return self._select_formula(start_terms, extensions, indicators, None)

    def _compute_screening_inputs(self, start_terms: Terms, target: Array) -> tuple[Array, Array]:
        """Return the residuals of the first column of `target` on `start_terms`, and that column."""
        first_column = target.reshape(len(target), -1)[:, 0]
        return first_column - self._compute_fitted_values(start_terms, first_column), first_column

    def _compute_fitted_values(self, terms: Terms, target: Array) -> Array:
        regression = self._problem.get_regression(self._candidates.format_terms(terms))
        return np.apply_along_axis(lambda column: regression.compute_fitted_values(regression.solve(column)), 0, target)

    def _select_formula(
        self, terms: Terms, extensions: Iterable[Extension], target: Array, precision: Array | None
    ) -> str:
        """Return the formula of `terms` after forward selection through `extensions`."""
        return self._candidates.format_terms(self._extend_terms(terms, extensions, target, precision))

    def _extend_terms(
        self,
        terms: Terms,
        extensions: Iterable[Extension],
        target: Array,
        precision: Array | None,
        offset_column_count: int = 0,
    ) -> Terms:
        """Return `terms` with the accepted alternative of each of `extensions`, in order.

        `offset_column_count` columns are in the model but not in `terms`, and count towards the column limit.
        """
        target_digest = compute_digest(target, precision, self._fold)

        def compute_loss(candidate: Terms) -> Array:
            formula = self._candidates.format_terms(candidate)
            return self._problem.get_or_compute(
                (target_digest, formula), lambda: self._compute_held_out_loss(formula, target, precision)
            )

        max_columns = (
            min(len(self._fold) / tuning.ROWS_PER_COLUMN, MAX_DESIGN_COLUMNS / 2 / _count_free_columns(target))
            - offset_column_count
        )
        # For an almost noiseless reward, any term that reduces the splines' approximation error would be significant.
        is_reward = self._problem.name == self._problem.source.schema.reward and precision is None
        negligible_loss = (
            is_reward * (tuning.MIN_RELATIVE_ERROR / 2) ** 2 * target.var() * self._problem.response.weights.sum()
        )
        for topic, alternatives, prerequisite, is_structural, is_presumed in extensions:
            force_level = self._forced_topics.get(topic, 0)
            if prerequisite and prerequisite not in terms and not (prerequisite == ON_REPAIR and force_level):
                continue
            merged = (_merge_terms(terms, new_terms) for new_terms in alternatives)
            candidates = [
                candidate
                for candidate in merged
                if candidate != terms and self._candidates.count_columns(candidate) <= max_columns
            ]
            t_threshold = (
                self._config.threshold_scale
                * (tuning.STRUCTURE_T_THRESHOLD if is_structural else tuning.FORMULA_T_THRESHOLD)
                * (not is_presumed)
            )
            if not candidates or (topic != "mean" and not force_level and compute_loss(terms).sum() < negligible_loss):
                continue
            if force_level:
                terms = select_candidate(
                    terms, candidates[-1:] if force_level == FORCE_LARGEST else candidates, compute_loss, NO_THRESHOLD
                )
            else:
                best = select_candidate(terms, candidates, compute_loss, t_threshold)
                if compute_loss(best).sum() < compute_loss(terms).sum() * (1 - tuning.MIN_RELATIVE_GAIN):
                    terms = best
        return terms

    def _compute_held_out_loss(self, formula: str, target: Array, precision: Array | None) -> Array:
        """Return the held-out squared error of `formula`, weighted by `precision` and summed by unit."""
        regression = self._problem.get_regression(formula)
        squared_errors = np.zeros(len(target))
        for column in target.reshape(len(target), -1).T:
            # Without the floor, rounding error would decide between exact fits.
            squared_errors += np.maximum(
                regression.compute_held_out_residuals(column, self._fold, precision) ** 2, 1e-14 * column.var()
            )
        sampling_design = self._problem.source.rows.sampling_design
        return sampling_design.sum_by_unit(
            self._problem.response.person, squared_errors if precision is None else squared_errors * precision
        )


def _count_free_columns(target: Array) -> int:
    """Return the number of linearly independent columns of `target`: 1, or the category count minus 1."""
    return max(target.size // len(target) - 1, 1)


def _merge_terms(terms: Terms, new_terms: Terms) -> Terms:
    """Return `terms` updated with `new_terms`.

    A new term replaces the term with the same key and inherits its interaction. If its text is empty, it only extends
    that interaction.
    """
    merged = dict(terms)
    for key, new_term in new_terms.items():
        old_term = terms.get(key, new_term)
        merged[key] = Term(
            new_term.text or old_term.text,
            old_term.interaction | new_term.interaction,
            new_term.column_count if new_term.text else old_term.column_count,
        )
    return merged
