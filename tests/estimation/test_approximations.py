"""Optimizations for speed or memory give the same results as the direct computation."""

import os
from dataclasses import replace

import numpy as np
import pytest

import cfstat
from cfstat.core.parallel import Executor
from cfstat.estimation.bootstrap import list_replicates, map_replicates
from cfstat.estimation.context import AnalysisContext
from cfstat.learners.linear_algebra import compute_qr, invert_regularised, multiply_matrices
from cfstat.optimization.search import ConstrainedPolicySearch
from cfstat.policies.search_record import SearchSpecification


@pytest.mark.parametrize("shape", [(50, 1), (50, 3), (50, 4), (5, 9), (0, 3)])
def test_linear_algebra_matches_numpy(shape):
    matrix = np.random.default_rng(0).normal(size=shape)
    original = matrix.copy()
    gram = matrix.T @ matrix
    ridge = np.arange(1.0, shape[1] + 1)
    for actual, expected in zip(compute_qr(matrix), np.linalg.qr(matrix), strict=True):
        assert actual == pytest.approx(expected)
    assert multiply_matrices(matrix.T, original) == pytest.approx(gram)
    assert invert_regularised(gram, ridge) == pytest.approx(np.linalg.inv(gram + np.diag(ridge)))
    assert (matrix == original).all()


def test_float32_features_give_same_q_function(monkeypatch):
    table = cfstat.simulate(cfstat.root_design(), 400, seed=0)
    float64_policy = cfstat.fit_policy(table, tolerance=None)
    monkeypatch.setattr("cfstat.policies.features._MAX_FLOAT64_ELEMENTS", 0)
    float32_policy = cfstat.fit_policy(table, tolerance=None)
    assert 0 < np.abs(float32_policy.q_function.coefficients - float64_policy.q_function.coefficients).max() < 1e-5
    assert float32_policy.predict(table).equals(float64_policy.predict(table))


@pytest.fixture(scope="module")
def six_levels():
    design = cfstat.Environment(
        lambda z, u: u + z / 5,
        lambda s, a, z, u: 0.5 * s + z / 5 + u,
        lambda s, a, z, u: (2 * a - 1) * (s - 1) + u,
        levels=range(6),
        horizon=4,
    )
    panel = cfstat.Panel(cfstat.simulate(design, 300, seed=0))
    policy = cfstat.fit_policy(panel, tolerance=None)
    return ConstrainedPolicySearch.from_policy(
        replace(policy, search_specification=SearchSpecification(policy.q_function, tolerance=0.05)),
        AnalysisContext(panel, 0),
    )


def test_batched_refits_equal_individual_refits(six_levels):
    refits = six_levels.refits
    rows = six_levels.panel.rows
    batches = list(refits.iterate_refit_decisions(rows, list_replicates(3), 600))
    assert not np.allclose(batches[0].states[:, :50], batches[1].states[:, :50])
    for replicate_index, batched in enumerate(batches):
        individual = next(refits.iterate_refit_decisions(rows, [list_replicates(3)[replicate_index]], 600))
        assert batched.states == pytest.approx(individual.states) and batched.weights == pytest.approx(
            individual.weights
        )


def test_reduced_worlds_include_worst_pair(six_levels):
    refits = six_levels.refits.iterate_refit_decisions(six_levels.panel.rows, list_replicates(8), 2000)
    samples = [refit.draw_subsample(2000, np.random.default_rng(0)) for refit in refits]
    all_worlds = samples[0].stack_refits(samples)
    reduced_worlds = all_worlds.select_worst_worlds(six_levels.q_function, 4)
    assert (reduced_worlds.world_count, reduced_worlds.refit_count) == (4, 8)
    assert reduced_worlds.compute_cf_metric(six_levels.q_function) == pytest.approx(
        all_worlds.compute_cf_metric(six_levels.q_function)
    )
    assert (
        all_worlds.compute_cf_metric(six_levels.q_function, slice(4)).mean()
        < all_worlds.compute_cf_metric(six_levels.q_function).mean()
    )


@pytest.mark.parametrize(("seconds", "expected_remote_count"), [(0, 4), (1000, 0)])
def test_replicates_run_in_parallel_only_above_time_threshold(seconds, expected_remote_count, monkeypatch):
    monkeypatch.setattr("cfstat.estimation.bootstrap._MIN_PARALLEL_SECONDS", seconds)
    draws, process_ids = zip(*map_replicates(lambda batch: [(*batch, os.getpid())], range(5), 1, Executor(2), "Draws"))
    assert draws == (0, 1, 2, 3, 4)
    assert sum(process_id != os.getpid() for process_id in process_ids) == expected_remote_count


def test_result_is_unaffected_by_mutating_input_table():
    table = cfstat.simulate(cfstat.linear_design(), 100, horizon=4, seed=0).copy()
    expected, actual = (
        cfstat.cf_metric(lambda h: (h["state"] > 0) * 1, source, draws=10) for source in (table.copy(), table)
    )
    table.loc[table["z"] == 1, "state"] += 5
    assert actual.flips().equals(expected.flips())
