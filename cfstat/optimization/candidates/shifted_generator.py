"""Candidates that shift the Q function's thresholds towards the fallback action."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from cfstat import tuning
from cfstat.estimation.intervals import compute_upper_bound
from cfstat.optimization.candidates.decision_sample import DecisionSample
from cfstat.optimization.candidates.generator import CandidateProblem, SearchData
from cfstat.optimization.candidates.thresholds import shift_towards_action
from cfstat.policies.rules import GreedyRule, ScoreRule


@dataclass(frozen=True, eq=False)
class ShiftedThresholdGenerator:
    """The generator of `CandidateFamily.SHIFTED_THRESHOLDS`."""

    problem: CandidateProblem

    def generate_candidates(self, get_search_data: Callable[[], SearchData], tolerance: float) -> Iterator[GreedyRule]:
        """Yield the unbounded rule, then a shifted copy for each of `tuning.RETAINED_SHARES`."""
        yield self.problem.budgeted_rule
        yield from self._shifted_rules

    def fit_pilot_rule(self, logged_refits: DecisionSample, tolerance: float) -> ScoreRule:
        """Return a shifted rule that meets `tolerance` in `logged_refits`, to approximate the final rule's actions."""
        rules = [self.problem.budgeted_rule, *self._shifted_rules[1::2]]
        return next(
            (rule for rule in rules if compute_upper_bound(logged_refits.compute_cf_metric(rule)) <= tolerance),
            rules[-1],
        )

    @cached_property
    def _shifted_rules(self) -> list[GreedyRule]:
        return shift_towards_action(
            self.problem.budgeted_rule,
            self.problem.fallback_action,
            tuning.RETAINED_SHARES,
            self.problem.logged_decisions[0],
        )
