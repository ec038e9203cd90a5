"""Coordinate ascent on a tree's thresholds, subject to a budget and a target CF metric."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from cfstat import tuning
from cfstat.data.trajectories import Array
from cfstat.optimization.candidates.decision_sample import DecisionSample
from cfstat.optimization.candidates.tree_builder import TreeBuilder
from cfstat.policies.constants import Constant
from cfstat.policies.rules import select_best_actions
from cfstat.policies.tree import NO_SPLIT, TreeRule


class TreeThresholdOptimizer:
    """Optimises thresholds so that `budget` holds in all `samples`, the first of which is the sample of `builder`."""

    def __init__(
        self,
        builder: TreeBuilder,
        fallback_action: Constant,
        budget: Mapping[int, float],
        samples: Sequence[DecisionSample],
        refits: Sequence[DecisionSample] = (),
    ) -> None:
        self._builder = builder
        self._budget = budget
        self._samples = samples
        self._refits = refits
        self._gains = builder.rewards - builder.rewards[fallback_action[0]]
        self._outcome_cache: dict[tuple[int, bytes, bytes, bytes], tuple[Array, Array, Array]] = {}
        self._feature_matrices: dict[DecisionSample, Array] = {}

    def optimise_thresholds(self, tree: TreeRule, target_metric: float) -> tuple[float, TreeRule]:
        """Return the objective, which is negative if the budget is exceeded, and `tree` with optimised thresholds."""
        objective = 0.0
        nodes = np.flatnonzero(tree.splits != NO_SPLIT)
        stable_count = 0
        for node in np.tile(nodes, tuning.TREE_THRESHOLD_SWEEPS).tolist():
            objectives = self._compute_objectives(tree, node, target_metric)
            thresholds = tree.thresholds.copy()
            objective = float(objectives.max())
            thresholds[node] = self._builder.grids[tree.splits[node]][objectives.argmax()]
            stable_count = stable_count + 1 if thresholds[node] == tree.thresholds[node] else 1
            tree = replace(tree, thresholds=thresholds)
            if stable_count >= len(nodes):
                break
        return (objective, tree) if len(nodes) else (-np.inf, tree)

    def _compute_objectives(self, tree: TreeRule, node: int, target_metric: float) -> Array:
        """Return the objective for each candidate threshold of `node`, with the penalty of `ScoreSearch`."""
        key = (node, tree.splits.tobytes(), np.delete(tree.thresholds, node).tobytes(), tree.scores.tobytes())
        if key not in self._outcome_cache:
            self._outcome_cache[key] = self._compute_outcomes(tree, node)
        gains, rms_metrics, excess = self._outcome_cache[key]
        penalty = tuning.SEARCH_PENALTY_WEIGHT * np.log(np.maximum(rms_metrics / target_metric, 1)) ** 2
        objectives = np.where(gains > 0, gains / (1 + penalty.sum(axis=0)), gains)
        return np.where(excess > 0, -excess - np.abs(self._gains).sum(), objectives)

    def _compute_outcomes(self, tree: TreeRule, node: int) -> tuple[Array, Array, Array]:
        """Return, per threshold of `node`, the gain, each refit sample's RMS CF metric, and the budget excess."""
        threshold_count = len(self._builder.grids[tree.splits[node]])
        branches = [self._compute_branch_actions(tree, node, sample) for sample in self._samples]
        (bins, low_actions, high_actions) = branches[0]
        excess = np.zeros(threshold_count)
        rows = np.arange(len(bins))
        gains = _sum_by_threshold(
            bins, self._gains[low_actions, rows], self._gains[high_actions, rows], threshold_count
        )
        mean_squares = [
            (self._compute_cf_metrics(tree, node, refits, threshold_count) ** 2).mean(axis=0) for refits in self._refits
        ]
        for action, max_share in self._budget.items():
            for (bins, low_actions, high_actions), sample in zip(branches, self._samples):
                share = _sum_by_threshold(
                    bins,
                    sample.weights * (low_actions == action),
                    sample.weights * (high_actions == action),
                    threshold_count,
                )
                excess += np.maximum(share - max_share, 0)
        return gains, np.sqrt(np.reshape(mean_squares, (-1, threshold_count))), excess

    def _compute_cf_metrics(self, tree: TreeRule, node: int, refits: DecisionSample, threshold_count: int) -> Array:
        """Return the CF metric for each threshold of `node`, shape (refits, thresholds).

        As the threshold rises, two worlds both take the high branch, then different branches, then both the low one.
        """
        bins, low_actions, high_actions = map(refits.reshape_by_world, self._compute_branch_actions(tree, node, refits))
        refit_count = bins.shape[1]
        pair_counts = []
        bin_offset = (threshold_count + 1) * np.arange(refit_count)[:, None]
        for i, j in combinations(range(refits.world_count), 2):
            both_high = 1.0 * (high_actions[i] != high_actions[j])
            both_low = 1.0 * (low_actions[i] != low_actions[j])
            split_disagreement = np.where(
                bins[i] < bins[j], low_actions[i] != high_actions[j], high_actions[i] != low_actions[j]
            )
            boundaries = np.minimum(bins[i], bins[j]), np.maximum(bins[i], bins[j])
            increments = sum(
                np.bincount((bin_offset + boundary).ravel(), change.ravel(), refit_count * (threshold_count + 1))
                for boundary, change in zip(boundaries, (split_disagreement - both_high, both_low - split_disagreement))
            )
            pair_counts.append(
                both_high.sum(axis=1)[:, None] + np.reshape(increments, (refit_count, -1)).cumsum(axis=1)[:, :-1]
            )
        return np.max(pair_counts, axis=0) / len(refits.weights)

    def _compute_branch_actions(
        self, tree: TreeRule, node: int, decisions: DecisionSample
    ) -> tuple[Array, Array, Array]:
        """Return each row's bin in the column of `node`, and its action under the low and the high branch."""
        if decisions not in self._feature_matrices:
            self._feature_matrices[decisions] = tree.columns(decisions.states, decisions.observations)
        feature_matrix = self._feature_matrices[decisions]
        is_supported = decisions.get_supported_actions(tree.support)
        actions = []
        for threshold in (np.inf, -np.inf):
            forced = replace(tree, thresholds=np.where(np.arange(len(tree.splits)) == node, threshold, tree.thresholds))
            leaves = forced.assign_leaves(feature_matrix)
            actions.append(
                select_best_actions(tree.scores)[leaves]
                if is_supported is None
                else select_best_actions(tree.scores[:, leaves], is_supported)
            )
        return (
            np.searchsorted(self._builder.grids[tree.splits[node]], feature_matrix[tree.splits[node]]),
            actions[0],
            actions[1],
        )


def _sum_by_threshold(bins: Array, if_low: Array, if_high: Array, threshold_count: int) -> Array:
    """Return, per threshold, the sum of `if_low` over rows in bins up to it and of `if_high` over the rest."""
    return if_high.sum() + np.bincount(bins, if_low - if_high, threshold_count + 1).cumsum()[:-1]
