"""Threshold shifts of a greedy rule, made by adding a constant to one action's score."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from cfstat.data.binning import compute_quantiles
from cfstat.data.trajectories import Array
from cfstat.limits import MAX_ITERATIONS
from cfstat.optimization.candidates.decision_sample import DecisionSample
from cfstat.policies.constants import Constant
from cfstat.policies.rules import GreedyRule


def shift_towards_action(
    rule: GreedyRule, action: Constant, retained_shares: Sequence[float], decisions: DecisionSample
) -> list[GreedyRule]:
    """Return one rule per share in `retained_shares`, which gives `action` all but that share of the other decisions.

    The decisions with the largest margin over `action` are retained.
    """
    rule = replace(rule, support=rule.support.with_unrestricted_actions(action))
    deficit = -_compute_margin(rule, decisions.select_constant_actions(action), decisions)
    if not (is_other_action := deficit > 0).any():
        return [rule] * len(retained_shares)
    shifts = compute_quantiles(
        deficit[is_other_action], 1 - np.array(retained_shares), decisions.weights[is_other_action]
    )
    return [_shift_intercept(rule, list(action), shift * (1 + 1e-6)) for shift in shifts]


def enforce_budget(rule: GreedyRule, budget: Mapping[int, float], samples: Sequence[DecisionSample]) -> GreedyRule:
    """Return `rule` with the smallest penalty on each action that satisfies `budget` in all `samples`."""
    for _ in range(MAX_ITERATIONS):
        previous_rule = rule
        for action, max_share in budget.items():
            for decisions in samples:
                margin = _compute_margin(rule, action, decisions)
                if decisions.weights @ (margin >= 0) > max_share + 1e-9:
                    penalty = compute_quantiles(margin, [1 - max_share], decisions.weights)[0]
                    rule = _shift_intercept(
                        rule, action, -penalty - 1e-6 * np.abs(margin[np.isfinite(margin)]).max() - 1e-12
                    )
        if rule is previous_rule:
            break
    return rule


def _compute_margin(rule: GreedyRule, action: int | Array, decisions: DecisionSample) -> Array:
    """Return the score of `action`, one code or one per row, minus that of the best other supported action."""
    scores = decisions.compute_scores(rule)
    is_supported = decisions.get_supported_actions(rule.support)
    scores = scores if is_supported is None else np.where(is_supported, scores, -np.inf)
    is_action = np.arange(len(scores))[:, None] == action
    return np.asarray(
        np.where(is_action, scores, -np.inf).max(axis=0) - np.where(is_action, -np.inf, scores).max(axis=0)
    )


def _shift_intercept(rule: GreedyRule, action: int | list[int], amount: float) -> GreedyRule:
    coefficients = rule.coefficients.copy()
    coefficients[action, 0] += amount
    return replace(rule, coefficients=coefficients)
