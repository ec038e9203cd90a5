"""Candidates whose scores are optimised for value under a penalty on the CF metric."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from cfstat import tuning
from cfstat.data.trajectories import Array
from cfstat.estimation.intervals import compute_upper_bound
from cfstat.optimization.candidates.generator import CandidateProblem, SearchData
from cfstat.optimization.candidates.score_search import ScoreSearch
from cfstat.optimization.candidates.thresholds import enforce_budget, shift_towards_action
from cfstat.policies.rules import GreedyRule


@dataclass(frozen=True, eq=False)
class OptimisedScoreGenerator:
    """The generator of `CandidateFamily.OPTIMISED_SCORES`."""

    problem: CandidateProblem

    def generate_candidates(self, get_search_data: Callable[[], SearchData], tolerance: float) -> Iterator[GreedyRule]:
        """Yield the optimised score rules for `tolerance`, by decreasing CF metric."""
        yield from self._build_score_candidates(get_search_data(), tolerance)

    def fit_pilot_rule(self, search_data: SearchData, tolerance: float) -> GreedyRule | None:
        """Return the optimised score rule, whose state distribution may differ from the first pilot's, or None."""
        solution = self._optimise_scores(search_data, tolerance)
        return (
            None
            if solution is None
            else enforce_budget(solution[0].build_rule(solution[1]), self.problem.budget, self.problem.logged_decisions)
        )

    def _optimise_scores(self, search_data: SearchData, tolerance: float) -> tuple[ScoreSearch, Array, float] | None:
        """Return the search, its best parameters, and the gain of a random mixture that meets `tolerance`.

        Return None if the budgeted rule is well within `tolerance`, or has no gain over the fallback action.
        """
        budgeted_rule = self.problem.budgeted_rule
        decisions = search_data.on_policy_decisions
        # These scores include the budget's Lagrange multiplier, so the search has no incentive to exceed the budget.
        scores = decisions.compute_scores(budgeted_rule)
        fallback = decisions.select_constant_actions(self.problem.fallback_action)
        gains = scores - scores[fallback, np.arange(len(fallback))]
        total_gain = float(
            decisions.weights @ gains[decisions.select_actions(budgeted_rule), np.arange(len(decisions.weights))]
        )
        mixing_share = tolerance / max(
            float(compute_upper_bound(refit_sample.compute_cf_metric(budgeted_rule))) + 1e-9
            for refit_sample in search_data.refits
        )
        if not 0 < mixing_share < 1 / tuning.NO_SEARCH_FRACTION or total_gain <= 0:
            return None
        search = ScoreSearch(
            search_data.features,
            budgeted_rule.support.with_unrestricted_actions(self.problem.fallback_action),
            self.problem.fallback_action,
            gains,
            decisions,
            search_data.refits,
        )
        mixing_share = min(mixing_share, 1)
        all_features = np.ones(len(search_data.is_time_invariant), dtype=bool)
        shifted_start = search.project_scores(
            decisions.compute_scores(
                shift_towards_action(budgeted_rule, self.problem.fallback_action, [mixing_share], decisions)[0]
            ),
            all_features,
        )
        starting_points = [shifted_start, search.project_scores(gains, all_features)]
        starting_points += (
            [search.project_scores(gains, search_data.is_time_invariant)]
            if search_data.is_time_invariant[1:].any()
            else []
        )
        target_metrics = search.compute_targets(shifted_start, tolerance)
        solutions = (
            search.optimise_parameters(start, target_metrics, mixing_share * total_gain, tuning.SEARCH_ITERATIONS)
            for start in starting_points
        )
        return search, min(solutions, key=lambda solution: solution[0])[1], mixing_share * total_gain

    def _build_score_candidates(self, search_data: SearchData, tolerance: float) -> list[GreedyRule]:
        """Return score rules interpolated at tuning.SCORE_MULTIPLES of `tolerance`, then shifted copies of the last."""
        if (solution := self._optimise_scores(search_data, tolerance)) is None:
            return [self.problem.budgeted_rule] * (len(tuning.SCORE_MULTIPLES) + len(tuning.TAIL_RETAINED_SHARES))
        search, best_parameters, mixed_gain = solution
        target_metrics = search.compute_targets(best_parameters, tolerance)
        parameters_by_multiple: dict[float, Array] = {}
        for multiple in sorted(tuning.OPTIMISED_MULTIPLES, key=lambda multiple: abs(np.log(multiple))):
            start = (
                parameters_by_multiple[min(parameters_by_multiple, key=lambda solved: abs(solved - multiple))]
                if parameters_by_multiple
                else best_parameters
            )
            parameters_by_multiple[multiple] = search.optimise_parameters(
                start, multiple * target_metrics, multiple * mixed_gain, tuning.SEARCH_ITERATIONS // 2
            )[1]
        interpolation_weights = np.array(
            [
                np.interp(tuning.SCORE_MULTIPLES, tuning.OPTIMISED_MULTIPLES, basis_vector)
                for basis_vector in np.eye(len(tuning.OPTIMISED_MULTIPLES))
            ]
        )
        interpolated = np.tensordot(
            interpolation_weights,
            [parameters_by_multiple[multiple] for multiple in tuning.OPTIMISED_MULTIPLES],
            (0, 0),
        )
        rules = [
            enforce_budget(search.build_rule(parameters), self.problem.budget, self.problem.logged_decisions)
            for parameters in interpolated
        ]
        return [
            *rules,
            *shift_towards_action(
                rules[-1], self.problem.fallback_action, tuning.TAIL_RETAINED_SHARES, self.problem.logged_decisions[0]
            ),
        ]
