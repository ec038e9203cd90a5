"""The families of candidate rules, and the interface of their generators.

Candidate 0 is the unbounded rule. The number and meaning of the candidates do not depend on the Q function, so a
candidate index is comparable between repeated searches.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from cfstat import tuning
from cfstat.data.trajectories import Array
from cfstat.optimization.candidates.decision_sample import DecisionSample
from cfstat.optimization.candidates.thresholds import enforce_budget
from cfstat.policies.constants import Constant
from cfstat.policies.features import QFeatures
from cfstat.policies.rules import GreedyRule, ScoreRule


class CandidateFamily(Enum):
    """A run of consecutive candidates whose CF metric decreases with the index."""

    SHIFTED_THRESHOLDS = auto()
    OPTIMISED_SCORES = auto()
    TREES = auto()


def list_candidate_families(depth: int) -> list[CandidateFamily]:
    """Return the family of each candidate index, for trees of `depth`, or for score rules if `depth` is 0."""
    if depth:
        return [CandidateFamily.TREES] * (1 + len(tuning.TREE_MULTIPLES))
    shifted = [CandidateFamily.SHIFTED_THRESHOLDS] * (1 + len(tuning.RETAINED_SHARES))
    optimised = [CandidateFamily.OPTIMISED_SCORES] * (len(tuning.SCORE_MULTIPLES) + len(tuning.TAIL_RETAINED_SHARES))
    return shifted + optimised


class SearchData(NamedTuple):
    """The samples and features on which a score search evaluates rules."""

    refits: list[DecisionSample]  # several refits' worlds, under the logged actions and a pilot rule's
    on_policy_decisions: DecisionSample  # decisions visited by the pilot rules, weighted as in the value
    features: QFeatures  # the Q function's features, and each state's initial value
    is_time_invariant: Array  # mask of the features that are constant within a person


@dataclass(frozen=True, eq=False)
class CandidateProblem:
    """The Q function and the constraints from which every family derives its rules."""

    q_function: GreedyRule
    fallback_action: Constant
    budget: Mapping[int, float]  # the maximum share of each limited action
    logged_decisions: Sequence[DecisionSample]  # the logged sample, then any others in which `budget` must hold
    discounts: Array  # the weight of each logged decision in the value

    @cached_property
    def budgeted_rule(self) -> GreedyRule:
        """The Q function's rule, with each action's intercept lowered until `budget` holds."""
        if not self.budget:
            return self.q_function
        support = self.q_function.support.with_unrestricted_actions(self.fallback_action)
        has_budget = np.array([self.budget.get(action, 1) > 0 for action in range(len(support.is_logged))])
        return enforce_budget(
            replace(self.q_function, support=replace(support, is_logged=support.is_logged & has_budget)),
            self.budget,
            self.logged_decisions,
        )


class CandidateGenerator(Protocol):
    """Generates the rules of one `CandidateFamily`."""

    def generate_candidates(self, get_search_data: Callable[[], SearchData], tolerance: float) -> Iterator[ScoreRule]:
        """Yield the family's rules for `tolerance`, in index order. `get_search_data` is slow, so it is called late."""
