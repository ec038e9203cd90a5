"""Selection and numerical stability of the model for a state with discrete increments."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import cfstat
from cfstat.core.parallel import map_tasks
from cfstat.learners.likelihood import clip_interval, compute_interval_derivatives, compute_normal_mass
from cfstat.transitions.noise.jumps import compute_increments
from cfstat.transitions.search import NO_THRESHOLD, select_candidate

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def build_lending_design(idle_change):
    """Return a design whose first scores lie outside the range [20, 80] to which each transition clips them."""

    def compute_next_score(score, action, z, u):
        change = np.where(u < (score - 45) / 15, 7.0, -15.0)
        return np.clip(score + np.where(action == 1, change, idle_change), 20, 80)

    return cfstat.Environment(
        lambda z, u: 43 + 14 * z + 15 * u,
        compute_next_score,
        lambda score, action, z, u: action * (score - 50) / 10 + u,
        behaviour=lambda score, z: 0.1 + 0.8 * expit((score - 50) / 10),
        horizon=5,
    )


@pytest.mark.parametrize("idle_change", [0.0, 2.0])
def test_bounds_are_found_if_first_values_lie_outside(idle_change):
    table = cfstat.simulate(build_lending_design(idle_change), 1000, seed=0)
    fit = cfstat.fit_transitions("auto", table)
    assert fit.specification.state[0].bounds == (20, 80)
    scores = fit.counterfactuals(table, seed=0)["state"].to_numpy().reshape(1000, -1, 2)
    factual_scores = np.take_along_axis(scores, table["z"].to_numpy().reshape(1000, -1, 1), axis=2)
    np.testing.assert_array_equal(factual_scores.ravel(), table["state"])
    previous = scores[:, :-1]
    current = scores[:, 1:]
    is_jump = np.isclose(current, np.clip(previous + 7, 20, 80)) | np.isclose(current, np.clip(previous - 15, 20, 80))
    is_idle = np.isclose(current, np.clip(previous + idle_change, 20, 80))
    assert np.where(table["action"].to_numpy().reshape(1000, -1, 1)[:, :-1] == 1, is_jump, is_idle).all()


def test_bound_is_found_if_no_row_stays_there():
    design = cfstat.Environment(
        lambda z, u: 10 + 3 * z + 3 * np.abs(u),
        lambda score, action, z, u: np.maximum(score + np.where((u < 0) & (score > 0), -9.0, 4.0), 0),
        lambda score, action, z, u: u,
        horizon=6,
    )
    fit = cfstat.fit_transitions("auto", cfstat.simulate(design, 300, seed=0))
    assert fit.specification.state[0].noise == "jumps"
    assert fit.specification.state[0].bounds == (0, np.inf)


@pytest.mark.parametrize(("unchanged_share", "is_jumps"), [(0.08, False), (0.4, True)])
def test_continuous_state_jumps_only_if_repeats_are_common(unchanged_share, is_jumps):
    rng = np.random.default_rng(0)
    increments = rng.normal(size=(400, 6)) * (rng.random((400, 6)) > unchanged_share)
    person, step = np.divmod(np.arange(2400), 6)
    wage = (rng.normal(size=(400, 1)) + increments.cumsum(axis=1)).ravel()
    table = pd.DataFrame({"id": person, "t": step, "z": person % 2, "state": wage})
    table["action"] = rng.integers(2, size=2400)
    fit = cfstat.fit_transitions("auto", cfstat.Panel(table, reward=None))
    assert (fit.specification.state[0].noise == "jumps") == is_jumps


def test_increments_from_zero_are_exact():
    np.testing.assert_array_equal(compute_increments(np.array([4.0, 0.0, np.nan]), np.zeros(3)), [4, 0, np.nan])
    np.testing.assert_array_equal(compute_increments(np.zeros(2), np.zeros(2)), [0, 0])


def test_probit_curvature_is_bounded_far_in_tails():
    intervals = clip_interval(np.array([[40.0, -np.inf, 50.0], [np.inf, -40.0, 60.0]]))
    _, _, low, mixed_derivative, high = compute_interval_derivatives(*intervals, compute_normal_mass(*intervals))
    np.testing.assert_allclose(low + 2 * mixed_derivative + high, 1, atol=0.01)  # the limit for a normal tail


def test_select_candidate_skips_alternative_with_nan_loss():
    losses = {"current": np.array([3.0, 4.0]), "failed": np.array([np.nan, 0.0]), "best": np.array([1.0, 1.0])}
    assert select_candidate("current", ["failed", "best"], losses.__getitem__, NO_THRESHOLD) == "best"
    assert select_candidate("current", ["failed"], losses.__getitem__, NO_THRESHOLD) == "current"


def test_stop_iteration_in_task_does_not_truncate_results():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(map_tasks(lambda items: next(iter(items)), [[1], [], [2]]))
