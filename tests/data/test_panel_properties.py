"""Property tests: an irregular or invalid table gives a correct Panel or a DataError."""

import contextlib
import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from cfstat.core.errors import DataError
from cfstat.data import Panel, decode_trajectories, encode_panel
from cfstat.io.readers.dispatch import read_panel

pytestmark = pytest.mark.filterwarnings("ignore::cfstat.core.errors.CfstatWarning", "error::RuntimeWarning")
DETERMINISTIC_SETTINGS = settings(derandomize=True, deadline=None, database=None, max_examples=120)
INVALID_CELLS = [
    None,
    np.nan,
    np.inf,
    "",
    "NA",
    "x",
    "1,5",
    "2024-01-01",
    -1,
    0.5,
    1e308,
    -1e308,
    10**30,
    True,
    1j,
    b"x",
]
INVALID_CELLS += [pd.NA, pd.NaT, pd.Timestamp("2024-01-01"), datetime.timedelta(1), [1], (1, 2), {}]


def simulate_irregular_table(seed):
    """Return a shuffled table with staggered entry, gaps and missing values."""
    rng = np.random.default_rng(seed)
    df = pd.DataFrame({"id": np.repeat(range(6), 5), "t": np.tile(range(5), 6) + np.repeat(rng.integers(9, size=6), 5)})
    df["z"] = np.array(["F", "M", "None"])[df.id % 3]
    df["state"], df["reward"] = rng.normal(size=(2, 30))
    df["action"] = rng.choice(["rest", "walk"], 30)
    for name in ("state", "action", "reward"):
        df[name] = df[name].mask((rng.random(30) < 0.15) & (df.index > 0))
    if rng.random() < 0.5:
        df["id"] = "p" + df.id.astype(str)
    return df[(rng.random(30) < 0.7) | (df.index < 2)].sample(frac=1, random_state=seed)


@DETERMINISTIC_SETTINGS
@given(st.integers(0, 2**31))
def test_rows_equal_a_naive_reindexing(seed):
    df = simulate_irregular_table(seed)
    panel = Panel(df, step=1)
    person_tables = [
        person_rows.set_index("t").reindex(range(person_rows.t.min(), person_rows.t.max() + 1))
        for _, person_rows in df.groupby("id")
    ]
    expected = pd.concat(person_tables)
    actual = decode_trajectories(panel.rows, panel.schema)
    assert_array_equal(actual.t, expected.index)
    assert_array_equal(actual[["state", "reward"]], expected[["state", "reward"]])
    assert actual.action.fillna("").tolist() == expected.action.fillna("").tolist()
    assert actual.iloc[panel.position][["id", "t", "z"]].values.tolist() == df[["id", "t", "z"]].values.tolist()
    transition_masks = [
        person_rows.state.notna() & person_rows.action.notna() & person_rows.state.shift(-1).notna()
        for person_rows in person_tables
    ]
    assert panel.tidy().transitions.sum() == sum(mask.sum() for mask in transition_masks)
    assert panel.tidy().people_used.sum() == sum(mask.any() for mask in transition_masks)


@pytest.mark.slow
@settings(DETERMINISTIC_SETTINGS, max_examples=400)
@given(
    st.sampled_from(["id", "t", "z", "state", "action", "reward", "extra"]),
    st.lists(st.sampled_from(INVALID_CELLS), min_size=1, max_size=2),
    st.sampled_from([1, 2, 100]),
    st.sampled_from([{}, {"terminal": "extra"}, {"covariates": "extra"}, {"allowed": {"rest": "extra"}}]),
    st.sampled_from([None, "visit", 1]),
)
def test_invalid_cells_give_valid_panel_or_data_error(name, invalid_cells, cell_count, roles, step):
    valid_table = simulate_irregular_table(0).assign(extra=False)
    cells = valid_table[name].tolist()
    cells[:cell_count] = (invalid_cells * 100)[: min(cell_count, len(cells))]
    df = valid_table.assign(**{name: pd.Series(cells, index=valid_table.index, dtype=object)})
    schema = Panel(valid_table, step=step or 1, **roles).schema
    # the unmodified table is accepted
    assert len(encode_panel(valid_table.astype({name: object}), schema)) == len(valid_table)
    for build_panel in (lambda: Panel(df, step=step, **roles), lambda: encode_panel(df, schema)):
        with contextlib.suppress(DataError):
            panel = build_panel()
            observations = panel.rows.observations
            assert len(set(panel.position)) == len(df) == panel.tidy().rows.sum()
            assert np.isfinite(observations.time).all() and np.isfinite(observations.covariates).all()
            assert not np.isinf(observations.state).any() and not np.isinf(panel.rows.reward).any()
            assert len(decode_trajectories(panel.rows, panel.schema)) == len(panel.rows)


@pytest.mark.slow
@settings(DETERMINISTIC_SETTINGS, max_examples=200)
@example([])  # the unedited file must be read
@given(
    st.lists(st.tuples(st.integers(0, 999), st.integers(0, 3), st.text(',;"\n\r\t .-NA07é\0', max_size=4)), max_size=3)
)
def test_corrupted_csv_gives_panel_or_data_error(tmp_path_factory, edits):
    text = simulate_irregular_table(1).round(2).to_csv(index=False)
    for offset, deleted_count, inserted_text in edits:
        text = text[: offset % len(text)] + inserted_text + text[offset % len(text) + deleted_count :]
    path = tmp_path_factory.getbasetemp() / "damaged.csv"
    path.write_bytes(text.encode())
    try:
        panel = read_panel(path, step="visit")
    except DataError as error:
        assert edits and "cannot be read as" not in str(error)
    else:
        assert abs(len(panel) - len(simulate_irregular_table(1))) <= len(edits)
