"""History features equal their pandas equivalents, computed per person."""

import numpy as np
import pandas as pd
import pytest

from cfstat.data.history_features import ACTION_SOURCE, ROW_SOURCE, HistoryFeature, HistoryFeatures
from cfstat.data.trajectories import MISSING_CODE, ObservationBatch, Trajectories


def simulate_trajectories(seed=0, person_count=60):
    """Return trajectories with a numeric state, a labelled state and an action, each missing in 25% of all rows."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 12, person_count)
    row_count = lengths.sum()
    state = np.column_stack([rng.normal(size=row_count), rng.integers(3, size=row_count)])
    state[rng.random(state.shape) < 0.25] = np.nan
    observations = ObservationBatch(
        state,
        rng.integers(MISSING_CODE, 3, row_count),
        np.zeros(row_count, int),
        np.zeros(row_count),
        np.ones((row_count, 0)),
        np.ones((row_count, 0)),
    )
    return Trajectories(observations, np.zeros(row_count), np.zeros(row_count, bool), lengths, np.arange(person_count))


ROWS = simulate_trajectories()
SUMMARIES = [("lag", 1), ("lag", 3), ("cumsum", 0), ("cumcount", 0), ("cummean", 0), ("ewm", 0.5), ("ewm", 4)]
SOURCES = [(0, MISSING_CODE), (1, 0), (1, 2), (ACTION_SOURCE, 0), (ACTION_SOURCE, 1)]
HISTORY_FEATURES = HistoryFeatures.from_terms(
    [
        HistoryFeature("cumcount", ROW_SOURCE),
        *(HistoryFeature(name, *source, span) for name, span in SUMMARIES for source in SOURCES),
    ]
)
LOGGED = HISTORY_FEATURES.attach_to_trajectories(ROWS).observations


def compute_expected_feature(x, function, span, is_action_source):
    x = x.shift() if is_action_source else x
    if function == "lag":
        lagged = x.ffill().shift(span - is_action_source)
        return lagged.fillna(0 if is_action_source else x.bfill().iloc[0]).where(is_action_source | x.ffill().notna())
    if function in ("cumsum", "cumcount"):
        return (x.fillna(0) if function == "cumsum" else x.notna()).cumsum()
    mean = (x.expanding() if function == "cummean" else x.ewm(halflife=span)).mean()
    return mean.fillna(0) if is_action_source else mean


@pytest.mark.parametrize(("function", "span"), SUMMARIES)
@pytest.mark.parametrize(("source", "code"), SOURCES)
def test_history_feature_matches_pandas(function, span, source, code):
    action = np.where(ROWS.has_action, LOGGED.action, np.nan)
    x = pd.Series(action if source == ACTION_SOURCE else LOGGED.state[:, source])
    x = x if code == MISSING_CODE else (1.0 * (x == code)).where(x.notna())
    expected = x.groupby(ROWS.person).transform(compute_expected_feature, function, span, source == ACTION_SOURCE)
    np.testing.assert_allclose(
        LOGGED.get_history_feature(HistoryFeature(function, source, code, span)), expected, atol=1e-12
    )


def test_row_count_starts_at_one():
    expected = pd.Series(ROWS.person).groupby(ROWS.person).cumcount() + 1
    assert (LOGGED.get_history_feature(HistoryFeature("cumcount", ROW_SOURCE)) == expected).all()


def test_imputed_states_are_not_stored():
    history_values = np.empty_like(LOGGED.history_values)
    for step, (_, index) in enumerate(ROWS.iterate_steps()):
        previous = (history_values[index - 1], LOGGED.action[index - 1]) if step else (None, None)
        state = LOGGED.state[index]
        history_values[index] = HISTORY_FEATURES.update_values(
            *previous, np.nan_to_num(state, nan=2.0), ~np.isnan(state)
        )
    actual, expected = (
        values[:, : len(HISTORY_FEATURES.history_terms)] for values in (history_values, LOGGED.history_values)
    )
    assert np.isfinite(actual).all()
    np.testing.assert_array_equal(actual[~np.isnan(expected)], expected[~np.isnan(expected)])


def test_fractional_code_rounds_to_nearest_label():
    history_features = HistoryFeatures.from_terms([HistoryFeature("cumsum", 0, 0), HistoryFeature("cumsum", 0, 1)])
    assert history_features.update_values(None, None, np.array([[-1.2], [0.2], [0.9]])).tolist() == [
        [1, 0],
        [1, 0],
        [0, 1],
    ]
