"""Candidates that are decision trees, with thresholds optimised under a bound on the CF metric."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cfstat import tuning
from cfstat.data.trajectories import Array
from cfstat.optimization.candidates.decision_sample import DecisionSample
from cfstat.optimization.candidates.generator import CandidateProblem, SearchData
from cfstat.optimization.candidates.tree_builder import TreeBuilder
from cfstat.optimization.candidates.tree_thresholds import TreeThresholdOptimizer
from cfstat.policies.rules import GreedyRule
from cfstat.policies.tree import NO_SPLIT, TreeFeatures, TreeRule


@dataclass(frozen=True, eq=False)
class TreeGenerator:
    """The generator of `CandidateFamily.TREES`."""

    problem: CandidateProblem
    depth: int
    columns: TreeFeatures
    usable_columns: Sequence[int]  # indices of the columns on which a tree may split
    person: Array  # the person index of each logged decision
    corrections: Array | float  # added to the Q values, to make them doubly robust

    def generate_candidates(self, get_search_data: Callable[[], SearchData], tolerance: float) -> Iterator[TreeRule]:
        """Yield the unbounded tree, then trees for decreasing multiples of `tolerance`."""
        yield self._unbounded_tree
        yield from self._generate_tree_candidates(get_search_data().refits, tolerance)

    @cached_property
    def _unbounded_tree(self) -> TreeRule:
        if not self.problem.budget:
            return self._tree_builder.build_tree(self.depth, self.usable_columns)
        return self._select_best_tree(
            TreeThresholdOptimizer(
                self._tree_builder, self.problem.fallback_action, self.problem.budget, self.problem.logged_decisions
            ),
            self._starting_trees,
            np.inf,
        )[0]

    @cached_property
    def _discounted_weights(self) -> Array:
        weights = self.problem.logged_decisions[0].weights * self.problem.discounts
        return weights / weights.sum()

    @cached_property
    def _tree_builder(self) -> TreeBuilder:
        return self._create_tree_builder(self.problem.q_function)

    def _create_tree_builder(self, rule: GreedyRule) -> TreeBuilder:
        """Return a tree builder whose rewards are the doubly robust, discounted scores of `rule`."""
        decisions = self.problem.logged_decisions[0]
        support = self.problem.budgeted_rule.support
        rewards = decisions.compute_scores(rule) + self.corrections
        if (is_supported := decisions.get_supported_actions(support)) is not None:
            # Where a leaf's action is unsupported, the row receives the reward of the action that replaces it.
            fallback = decisions.select_constant_actions(self.problem.fallback_action)
            fallback = np.where(
                is_supported[fallback, np.arange(len(fallback))],
                fallback,
                decisions.select_actions(self.problem.budgeted_rule),
            )
            rewards = np.where(is_supported, rewards, rewards[fallback, np.arange(len(fallback))])
        rewards = (rewards - rewards.mean(axis=0)) * self._discounted_weights
        return TreeBuilder(
            self.columns,
            self.columns(decisions.states, decisions.observations),
            rewards,
            decisions.weights,
            support,
            self.person,
        )

    @cached_property
    def _starting_trees(self) -> list[TreeRule]:
        """The best tree, the best without each variable that it uses and without all of them, and the best stump."""
        variable_indices = self.columns.variable_indices
        best_tree = self._tree_builder.build_tree(self.depth, self.usable_columns)
        used_variables = np.unique(variable_indices[best_tree.splits[best_tree.splits != NO_SPLIT]]).tolist()
        column_subsets = (
            [j for j in self.usable_columns if variable_indices[j] not in excluded]
            for excluded in {*((variable,) for variable in used_variables), tuple(used_variables)}
        )
        trees = [best_tree, *(self._tree_builder.build_tree(self.depth, usable) for usable in sorted(column_subsets))]
        trees += [self._tree_builder.build_tree(1, self.usable_columns)] * (self.depth > 1)
        if not self.problem.budget:
            return trees
        # With a budget, add the best tree for the budgeted scores, and a stump that rations an action that benefits
        # everyone.
        stumps = [
            stump
            for j in self.usable_columns
            for action in self.problem.budget
            for stump in self._tree_builder.build_stumps(j, action, self.problem.fallback_action[0])
        ]
        optimizer = TreeThresholdOptimizer(
            self._tree_builder, self.problem.fallback_action, self.problem.budget, self.problem.logged_decisions
        )
        rationing_trees = [self._select_best_tree(optimizer, stumps, np.inf)[0]] if stumps else []
        return [
            *trees,
            self._create_tree_builder(self.problem.budgeted_rule).build_tree(self.depth, self.usable_columns),
            *rationing_trees,
        ]

    def _generate_tree_candidates(self, refits: Sequence[DecisionSample], tolerance: float) -> Iterator[TreeRule]:
        """Yield the best tree for each of tuning.TREE_MULTIPLES of `tolerance`, warm-started from the previous one."""
        optimizer = TreeThresholdOptimizer(
            self._tree_builder, self.problem.fallback_action, self.problem.budget, self.problem.logged_decisions, refits
        )
        starts = [
            replace(tree, support=tree.support.with_unrestricted_actions(self.problem.fallback_action))
            for tree in self._starting_trees
        ]
        for multiple in tuning.TREE_MULTIPLES:
            best_tree, starts = self._select_best_tree(optimizer, starts, multiple * tolerance + 1e-9)
            yield best_tree

    def _select_best_tree(
        self, optimizer: TreeThresholdOptimizer, starts: list[TreeRule], target_metric: float
    ) -> tuple[TreeRule, list[TreeRule]]:
        """Optimise the thresholds of `starts` for `target_metric`; return the best tree, pruned, and all of them."""
        objectives, trees = zip(*(optimizer.optimise_thresholds(tree, target_metric) for tree in starts))
        best_tree = trees[int(np.argmax(objectives))]
        actions = (
            best_tree.scores.argmax(axis=0)
            if max(objectives) > 0
            else np.full(len(best_tree.splits) + 1, self.problem.fallback_action[0])
        )
        pruned_tree = self._tree_builder.prune_tree(best_tree, actions, self.problem.budget)
        return replace(pruned_tree, support=best_tree.support), list(trees)
