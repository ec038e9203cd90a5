"""Components of the constrained search, compared with brute force and finite differences."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import cfstat
from cfstat.estimation.context import AnalysisContext
from cfstat.optimization.candidates.generator import list_candidate_families
from cfstat.optimization.candidates.score_search import ScoreSearch
from cfstat.optimization.candidates.tree_thresholds import TreeThresholdOptimizer
from cfstat.optimization.search import ConstrainedPolicySearch
from cfstat.policies.search_record import SearchSpecification


def create_search(depth):
    design = cfstat.clinic_design()
    panel = cfstat.Panel(cfstat.simulate(design, 150, horizon=4, seed=0), state=design.states)
    policy = cfstat.fit_policy(panel, tolerance=None)
    return ConstrainedPolicySearch.from_policy(
        replace(
            policy,
            search_specification=SearchSpecification(policy.q_function, depth, fallback_action=2, tolerance=0.05),
        ),
        AnalysisContext(panel, 0),
    )


@pytest.mark.slow
def test_score_search_gradient_matches_finite_differences():
    policy_search = create_search(0)
    search_data = policy_search._search_data
    rng = np.random.default_rng(0)
    gains = search_data.on_policy_decisions.compute_scores(policy_search.q_function)
    search = ScoreSearch(
        search_data.features,
        policy_search.q_function.support,
        (2,),
        gains - gains[2],
        search_data.on_policy_decisions,
        search_data.refits,
    )
    start = search.project_scores(gains, np.ones(len(search_data.is_time_invariant), dtype=bool)).ravel()
    loss_arguments = (np.full(2, 0.02), 0.1)
    for direction in rng.normal(size=(3, len(start))) * 1e-5:  # a longer step can change the worst pair
        finite_difference = (
            search.compute_loss(start + direction, *loss_arguments)[0]
            - search.compute_loss(start - direction, *loss_arguments)[0]
        ) / 2
        assert finite_difference == pytest.approx(search.compute_loss(start, *loss_arguments)[1] @ direction, rel=0.03)


def create_tree_builder(search):
    return search._create_tree_generator(search._create_problem(None, []), None)._tree_builder


@pytest.mark.slow
@pytest.mark.parametrize("depth", [0, 2])
def test_every_candidate_has_a_family(depth):
    candidates = list(create_search(depth)._iterate_candidates(None))
    assert len(candidates) == len(list_candidate_families(depth))


def test_depth_two_tree_matches_exhaustive_search(monkeypatch):
    monkeypatch.setattr("cfstat.tuning.TREE_BINS", 6)
    monkeypatch.setattr("cfstat.tuning.STRUCTURE_T_THRESHOLD", 0)
    builder = create_tree_builder(create_search(2))
    cuts = [column > threshold for column, grid in zip(builder.table, builder.grids) for threshold in grid]

    def compute_leaf_reward(rows):
        return builder.rewards[:, rows].sum(axis=1).max()

    def compute_split_reward(rows):
        return max(compute_leaf_reward(rows & cut) + compute_leaf_reward(rows & ~cut) for cut in cuts)

    tree = builder.build_tree(2, [0, 1])
    actions = tree.scores.argmax(axis=0)[tree.assign_leaves(builder.table)]
    actual_reward = builder.rewards[actions, np.arange(len(actions))].sum()
    assert actual_reward == pytest.approx(max(compute_split_reward(cut) + compute_split_reward(~cut) for cut in cuts))


def test_threshold_sweep_matches_direct_cf_metric():
    policy_search = create_search(2)
    builder = create_tree_builder(policy_search)
    refits = policy_search._search_data.refits[0]
    tree = builder.build_tree(2, [0, 1])
    optimizer = TreeThresholdOptimizer(builder, (2,), {}, [policy_search.table.logged_decisions])
    for node, grid_index in product(np.flatnonzero(tree.splits >= 0), (0, 30, 70)):
        grid = builder.grids[tree.splits[node]]
        thresholds = tree.thresholds.copy()
        thresholds[node] = grid[grid_index]
        expected = refits.compute_cf_metric(replace(tree, thresholds=thresholds))
        np.testing.assert_allclose(
            optimizer._compute_cf_metrics(tree, node, refits, len(grid))[:, grid_index], expected, atol=1e-12
        )
    assert expected.max() > 0
