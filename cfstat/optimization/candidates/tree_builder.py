"""The tree that maximises the sum of rewards, by exhaustive search on bins (after Zhou, Athey and Wager 2023)."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from cfstat import tuning
from cfstat.data.binning import compute_quantiles
from cfstat.data.disclosure import find_small_splits
from cfstat.data.trajectories import Array
from cfstat.policies.support import ActionSupport
from cfstat.policies.tree import NO_SPLIT, TreeFeatures, TreeRule


class TreeBuilder:
    """Builds trees on `table`, shape (columns, rows), for the weighted `rewards`, shape (actions, rows).

    `person` has shape (rows,). No split creates a branch with too few people to disclose.
    """

    def __init__(
        self, columns: TreeFeatures, table: Array, rewards: Array, weights: Array, support: ActionSupport, person: Array
    ) -> None:
        self._columns = columns
        self.table = table
        self.rewards = rewards
        self._support = support
        self._person = person
        grids = ((column, _compute_threshold_grid(column, weights)) for column in table)
        self.grids = [
            grid[~find_small_splits(np.searchsorted(grid, column), person, len(grid))] for column, grid in grids
        ]
        self._bins = np.array([np.searchsorted(grid, column) for grid, column in zip(self.grids, table)])

    def build_tree(self, depth: int, usable_columns: Sequence[int]) -> TreeRule:
        """Return a pruned tree of `depth` on `usable_columns`, by one-level lookahead, which is exact up to depth 2."""
        splits = np.full(2**depth - 1, NO_SPLIT)
        thresholds = np.zeros(2**depth - 1)
        node_rows = {0: np.arange(self.table.shape[1])}
        usable_columns = [j for j in usable_columns if len(self.grids[j])]
        for node in range(len(splits)):
            rows = node_rows[node]
            is_last_level = 2 * node + 1 >= len(splits)
            is_above = np.zeros(len(rows), dtype=bool)
            if len(rows) and usable_columns:
                split_rewards = {j: self._compute_split_rewards(rows, j) for j in usable_columns}
                if not is_last_level:
                    best_columns = sorted(usable_columns, key=lambda j: -split_rewards[j].max())[
                        : tuning.MAX_STATE_COPIES
                    ]
                    split_rewards = {j: self._compute_lookahead_rewards(rows, j, best_columns) for j in best_columns}
                for j, threshold_rewards in split_rewards.items():
                    threshold_rewards[
                        find_small_splits(self._bins[j, rows], self._person[rows], len(threshold_rewards))
                    ] = -np.inf
                column = max(split_rewards, key=lambda j: split_rewards[j].max())
                if split_rewards[column].max() > -np.inf:
                    splits[node] = column
                    thresholds[node] = self.grids[column][split_rewards[column].argmax()]
                    is_above = self.table[column, rows] > thresholds[node]
            node_rows[2 * node + 1] = rows[~is_above]
            node_rows[2 * node + 2] = rows[is_above]
        return self.prune_tree(TreeRule(self._columns, splits, thresholds, np.empty(0), self._support))

    def build_stumps(self, column: int, action: int, other_action: int) -> list[TreeRule]:
        """Return the two stumps on `column` that assign `action` to one branch and `other_action` to the other."""
        ranks = (
            2.0 * np.eye(len(self.rewards))[:, [action, other_action]]
            + (np.arange(len(self.rewards)) == other_action)[:, None]
        )
        leaf_scores = (ranks, ranks[:, ::-1]) if len(self.grids[column]) else ()
        return [
            TreeRule(self._columns, np.array([column]), self.grids[column][:1], scores, self._support)
            for scores in leaf_scores
        ]

    def prune_tree(
        self, tree: TreeRule, actions: Array | None = None, budgeted_actions: Collection[int] = ()
    ) -> TreeRule:
        """Return `tree` with leaf scores, and without the splits whose gain is not significant.

        `actions` fixes the action of each leaf. No leaf is merged into a leaf with one of `budgeted_actions`.
        """
        splits = tree.splits.copy()
        first_leaf = len(tree.splits)
        node = tree.assign_leaves(self.table) + first_leaf
        node_rows = {leaf: np.flatnonzero(node == leaf) for leaf in range(first_leaf, 2 * first_leaf + 1)}
        # The action of each node whose subtree has a single action; None for other nodes.
        node_actions: dict[int, int | None] = {
            leaf: int(self.rewards[:, rows].sum(axis=1).argmax() if actions is None else actions[leaf - first_leaf])
            for leaf, rows in node_rows.items()
        }
        for parent in reversed(range(first_leaf)):
            low = 2 * parent + 1
            high = 2 * parent + 2
            node_rows[parent] = np.r_[node_rows[low], node_rows[high]]
            node_actions[parent] = None
            if splits[parent] == NO_SPLIT:
                node_actions[parent] = node_actions[low]
            elif (low_action := node_actions[low]) is not None and (high_action := node_actions[high]) is not None:
                merge_options = (
                    (self._compute_gain_t(node_rows[high], high_action, low_action), low_action),
                    (self._compute_gain_t(node_rows[low], low_action, high_action), high_action),
                )
                t_statistic, action = (
                    (0.0, low_action)
                    if low_action == high_action
                    else min(
                        (option for option in merge_options if option[1] not in budgeted_actions),
                        default=(np.inf, low_action),
                    )
                )
                if t_statistic <= 0 or (actions is None and t_statistic < tuning.STRUCTURE_T_THRESHOLD):
                    splits[parent] = NO_SPLIT
                    node_actions[parent] = action
        scores = np.zeros((len(self.rewards), first_leaf + 1))
        for leaf in range(first_leaf + 1):
            subtree_root = first_leaf + leaf
            while subtree_root and node_actions[(subtree_root - 1) // 2] is not None:
                subtree_root = (subtree_root - 1) // 2
            scores[:, leaf] = self.rewards[:, node_rows[subtree_root]].sum(axis=1).argsort().argsort()
            scores[node_actions[subtree_root], leaf] = len(scores)
        return replace(tree, splits=splits, scores=scores)

    def _compute_gain_t(self, rows: Array, action: int, other_action: int) -> float:
        """Return the t statistic of the gain of `action` over `other_action` in `rows`."""
        gains = self.rewards[action, rows] - self.rewards[other_action, rows]
        return float(gains.sum() / (np.sqrt(((gains - gains.mean()) ** 2).sum()) + 1e-300)) if len(rows) else 0.0

    def _compute_split_rewards(self, rows: Array, j: int) -> Array:
        """Return, per threshold of column `j`, the reward of `rows` if each branch takes its best action."""
        sums = np.array(
            [
                np.bincount(self._bins[j, rows], action_rewards[rows], len(self.grids[j]) + 1)
                for action_rewards in self.rewards
            ]
        )
        return _sum_best_branch_rewards(sums)

    def _compute_lookahead_rewards(self, rows: Array, j: int, child_columns: list[int]) -> Array:
        """Return, per threshold of column `j`, the reward if each branch is split again on one of `child_columns`."""
        branch_rewards = np.full((2, len(self.grids[j])), -np.inf)
        rewards = self.rewards[:, rows]
        for k in child_columns:
            shape = len(self.grids[j]) + 1, len(self.grids[k]) + 1
            cell = self._bins[j, rows] * shape[1] + self._bins[k, rows]
            sums = np.array(
                [np.bincount(cell, action_rewards, shape[0] * shape[1]).reshape(shape) for action_rewards in rewards]
            )
            cumulative_sums = sums.cumsum(axis=1)
            child_rewards = [
                _sum_best_branch_rewards(branch_sums).max(axis=-1)
                for branch_sums in (cumulative_sums[:, :-1], cumulative_sums[:, -1:] - cumulative_sums[:, :-1])
            ]
            branch_rewards = np.maximum(branch_rewards, child_rewards)
        return branch_rewards.sum(axis=0)


def _sum_best_branch_rewards(sums: Array) -> Array:
    """Return the best total reward for each cut between bins, from `sums` of shape (actions, ..., bins)."""
    cumulative_sums = sums.cumsum(axis=-1)
    return cumulative_sums[..., :-1].max(axis=0) + (cumulative_sums[..., -1:] - cumulative_sums[..., :-1]).max(axis=0)


def _compute_threshold_grid(column: Array, weights: Array) -> Array:
    """Return rounded quantiles of `column`, midway between values, where rounding error is harmless."""
    values = np.unique(column)
    values = values[np.r_[np.diff(values) > 1e-9 * column.std(), True]]
    if len(values) < 2 or column.std() <= 1e-12 * np.abs(values).max():
        return np.empty(0)
    # a budget or bound may need an extreme threshold
    tail_ranks = np.array([0.25, 0.5, 1.5, 2.5]) / tuning.TREE_BINS
    ranks = np.r_[tail_ranks, np.arange(1, tuning.TREE_BINS) / tuning.TREE_BINS, 1 - tail_ranks]
    lower_index = np.minimum(np.searchsorted(values, compute_quantiles(column, ranks, weights)), len(values) - 2)
    lower_index = np.arange(len(values) - 1) if len(values) <= tuning.TREE_BINS else lower_index
    digits = int(np.ceil(-np.log10(np.median(np.diff(np.unique(values[np.r_[lower_index, -1]]))) / 4)))
    return np.unique(((values[lower_index] + values[lower_index + 1]) / 2).round(digits))
