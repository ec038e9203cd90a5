"""The records that a policy keeps of its constrained search."""

from dataclasses import dataclass, replace

from cfstat.core.results import Estimate
from cfstat.policies.constants import Constant
from cfstat.policies.rules import GreedyRule, ScoreRule

CONSTANT_CANDIDATE_INDEX = -1  # the candidate_index of the constant policy


@dataclass(frozen=True, eq=False)
class SearchSpecification:
    """The settings that derived a rule from `q_function`, so that the search can be repeated on other data."""

    q_function: GreedyRule
    depth: int = 0  # tree depth; 0 for a score rule
    budget: tuple[tuple[int, float], ...] = ()  # pairs of action and maximum share
    fallback_action: int = 0  # the constant action towards which candidates are shifted
    tolerance: float | None = None
    candidate_index: int = 0  # index among the candidates; 0 is the unbounded rule
    unbounded_rule: ScoreRule | None = None  # candidate 0, if another candidate was selected
    fallback_substitutes: tuple[int, ...] = ()  # the constant's actions at stages that lack `fallback_action`

    @property
    def fallback(self) -> Constant:
        return self.fallback_action, *self.fallback_substitutes

    def with_fallback(self, constant: Constant) -> SearchSpecification:
        return replace(self, fallback_action=constant[0], fallback_substitutes=constant[1:])


@dataclass(frozen=True, eq=False)
class FairnessCertificate:
    """The results of the constrained search for a policy."""

    bound: Estimate | None = None
    stability: float | None = None
    notes: tuple[str, ...] = ()
    unbounded_upper_limit: float | None = None  # upper confidence limit of the unbounded rule's CF metric
    excluded_states: tuple[str, ...] = ()  # columns excluded because they failed a check
