"""Panel: roles, labels, missing values, constraints, splitting, and encoding under a fitted schema."""

import dataclasses
import json
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from cfstat import limits, linear_design, simulate
from cfstat.core.errors import CfstatWarning, DataError
from cfstat.data import Panel, as_panel, decode_labels, decode_trajectories, encode_panel
from cfstat.data.schema import Variable

pytestmark = pytest.mark.filterwarnings("ignore:Some groups have fewer")
NAN = np.nan


def build_small_table(**column_overrides):
    """Return a table of 3 people, in which person 1 has no row at time 2 and person 3 has one row."""
    columns = {
        "id": [1, 1, 1, 2, 2, 3],
        "t": [0, 1, 3, 5, 6, 0],
        "z": ["F", "F", "F", "M", "M", "M"],
        "state": [1.0, 2.0, 3.0, 4.0, NAN, 6.0],
        "action": [0, 1, NAN, 1, NAN, NAN],
        "reward": [0.5, NAN, NAN, 1.5, NAN, NAN],
    }
    return pd.DataFrame(columns | column_overrides)


def build_grouped_table(**group_sizes):
    """Return a table with two rows per person, and `group_sizes` people by label of z."""
    z = np.repeat(list(group_sizes), list(group_sizes.values()))
    ids = np.repeat(np.arange(len(z)), 2)
    return pd.DataFrame({"id": ids, "t": [0, 1] * len(z), "z": z[ids], "state": ids / 2, "action": 1, "reward": 1.0})


def assert_same_rows(actual, expected):
    pd.testing.assert_frame_equal(
        decode_trajectories(actual.rows, actual.schema), decode_trajectories(expected.rows, expected.schema)
    )
    assert_array_equal(actual.rows.is_terminal, expected.rows.is_terminal)


def test_rows_are_sorted_and_gaps_filled():
    df = build_small_table().iloc[[5, 2, 0, 4, 1, 3]].set_axis(list("aabbcc"))
    panel = Panel(df)
    assert_array_equal(panel.rows.observations.time, [0, 1, 2, 3, 5, 6, 0])
    assert_array_equal(panel.rows.observations.state[:, 0], [1, 2, NAN, 3, 4, NAN, 6])
    assert_array_equal(panel.rows.observations.action, [0, 1, -1, -1, 1, -1, -1])
    assert_array_equal(panel.rows.observations.z, [0, 0, 0, 0, 1, 1, 1])
    assert_array_equal(panel.position, [6, 3, 0, 5, 1, 4])
    assert [(type(label), label) for label in panel.schema.actions] == [(int, 0), (int, 1)]
    pd.testing.assert_frame_equal(panel.table, df)


def test_tidy_matches_manual_counts():
    assert Panel(build_small_table()).tidy().to_dict("list") == {
        "group": ["F", "M"],
        "people": [1, 2],
        "rows": [3, 3],
        "decisions": [2, 1],
        "transitions": [1, 0],
        "people_used": [1, 0],
        "rows_left_out": [1, 3],
        "blank_states": [0, 1],
        "blank_actions": [0, 0],
        "blank_rewards": [1, 0],
        "gaps": [1, 0],
    }


def test_panel_is_immutable():
    state = np.arange(40.0)
    df = pd.DataFrame({**build_grouped_table(F=10, M=10), "state": state}, copy=False)
    panel = Panel(df)
    state[0] = 99
    df.loc[1, "reward"] = 99
    table = panel.table
    table.loc[2, "state"] = 99
    assert panel.rows.observations.state.max() == panel.table.state.max() == 39
    assert panel.rows.reward.max() == 1
    with pytest.raises(ValueError, match="read-only"):
        panel.rows.observations.action[0] = 0
    with pytest.raises(AttributeError):
        panel.schema = None
    assert_same_rows(pickle.loads(pickle.dumps(panel)), panel)


@pytest.mark.parametrize(
    "convert",
    [
        lambda df: df.convert_dtypes(),
        lambda df: df.convert_dtypes(dtype_backend="pyarrow"),
        lambda df: df.astype(object),
        lambda df: df.astype(dict.fromkeys(["id", "t", "z", "action", "reward"], "category")),
        lambda df: df.astype({"id": "uint8", "t": "int8", "state": "float32", "action": "float16"}),
        lambda df: df.astype({"state": "Sparse[float]", "id": float}),
        lambda df: df.astype({"state": "string", "t": "string"}),
        lambda df: df.assign(state=[Decimal(value) for value in df.state]),
        pl.from_pandas,
    ],
)
def test_panel_is_invariant_to_dtypes(convert):
    panel = Panel(convert(build_small_table()))
    assert_same_rows(panel, Panel(build_small_table()))
    assert panel.schema == Panel(build_small_table()).schema
    json.dumps(dataclasses.asdict(panel.schema))


def test_labelled_states_round_trip():
    grade = pd.Categorical(["low", "high", "low", None, "low", "low"], ["low", "unused", "high"], ordered=True)
    df = build_small_table(grade=grade, sick=[True, None, False, True, True, True], site=list("cabca "))
    panel = Panel(df, state=["grade", "sick", "site"])
    assert panel.schema.states == (
        Variable("grade", ("low", "high"), ordered=True),
        Variable("sick", (False, True)),
        Variable("site", ("a", "b", "c")),
    )
    assert_array_equal(panel.rows.observations.state[panel.position].T[2], [2, 0, 1, 2, 0, NAN])
    round_tripped = Panel(decode_trajectories(panel.rows, panel.schema), state=["grade", "sick", "site"])
    assert round_tripped.schema == panel.schema
    assert_same_rows(round_tripped, panel)


@pytest.mark.parametrize(
    ("changes", "roles", "message"),
    [
        ({"id": [1, 1, None, 2, 2, 3]}, {}, "'id' is blank: row 3"),
        ({"t": [0, 1, NAN, 5, 6, 0]}, {}, "'t' is blank: id 1"),
        ({"z": ["F", "F", "F", "M", "M", ""]}, {}, "'z' is blank on all of a person's rows: id 3"),
        ({"z": list("FFFMFM")}, {}, "'z' changes within a person: id 2"),
        ({"t": [0, 1, 1, 5, 6, 0]}, {}, "duplicate.*id 1 at t 1"),
        ({"state": [1, 2, 3, np.inf, 5, 6]}, {}, "'state' is infinite: id 2 at t 5"),
        ({"reward": [-np.inf] * 6}, {}, "'reward' is infinite"),
        ({"action": [np.inf] * 6}, {}, "infinite"),
        ({"state": [1, 2, "<5", 4, "lost", 6]}, {}, "'<5', 'lost'"),
        ({"state": ["1,5", "2,5", "1,5", "1,5", "1,5", "1,5"]}, {}, "should hold numbers"),
        ({"state": [[1]] * 6}, {}, "expected scalars"),
        ({"state": NAN}, {}, "'state' is all blank"),
        ({"reward": NAN}, {}, "'reward' is all blank"),
        ({"action": None}, {}, "'action' is all blank"),
        ({"action": [1, "1", 1, 1, 1, 1]}, {}, "both as text and not"),
        ({}, {"z": "id"}, "both id= and z="),
        ({}, {"reward": "state"}, "add a column that holds that value"),
        ({}, {"state": "State"}, "Did you mean 'state'"),
        ({"pain_1": 1, "pain_2": 2}, {"state": "pain"}, "the table is wide"),
        ({}, {"timing": "next"}, "timing='next'"),
        ({"age": [1, 1, 2, 3, 3, 3]}, {"covariates": "age"}, "'age' changes within a person"),
        ({"age": [1, 1, 1, 3, 3, NAN]}, {"covariates": "age"}, "blank on all of a person's rows: id 3"),
        ({"dead": [0, 1, 0, 0, 0, 0]}, {"terminal": "dead"}, "not the person's last: id 1 at t 1"),
        ({"ok": [0, 1, 2, 0, 0, 0]}, {"allowed": {1: "ok"}}, "must be true or false"),
        ({"ok": [1, 1, NAN, 1, 1, 1]}, {"allowed": {1: "ok"}}, "'ok' is blank"),
        ({}, {"allowed": {7: "state < 3"}}, "names the action 7"),
        ({"p": [0.5, 0, NAN, 1, NAN, NAN]}, {"propensity": "p"}, r"outside \(0, 1\].*id 1 at t 1"),
        ({"action": [NAN, 1, 0, NAN, 1, NAN]}, {}, "timing='previous'"),
        ({}, {"timing": "previous"}, "timing='same'"),
    ],
)
def test_invalid_table_error_names_cause(changes, roles, message):
    with pytest.raises(DataError, match=message):
        Panel(build_small_table(**changes), **roles)


def test_continuous_and_id_like_z_are_rejected():
    df = build_grouped_table(F=limits.MAX_LEVELS + 1)
    with pytest.raises(DataError, match=f"limit is {limits.MAX_LEVELS}"):
        Panel(df.assign(z=df.id.astype(str)))
    with pytest.raises(DataError, match="continuous"):
        Panel(df.assign(z=df.id % 40 + 18))
    with pytest.raises(DataError, match=f"more than {limits.MAX_LEVELS} groups"):
        Panel(df.assign(z=df.id % 15, y=df.id // 15), z=["z", "y"])


def test_previous_timing_is_shifted_across_gaps():
    df = build_small_table(
        action=[None, "a", "b", None, "a", None], reward=[NAN, 1, 2, NAN, 3, NAN], p=[NAN, 0.1, 0.2] * 2
    )
    panel = Panel(df, timing="previous", propensity="p")
    assert_array_equal(panel.rows.observations.action, [0, -1, 1, -1, 0, -1, -1])
    assert_array_equal(panel.rows.reward, [1, NAN, 2, NAN, 3, NAN, NAN])
    assert_array_equal(panel.propensity, [0.1, NAN, 0.2, NAN, 0.1, NAN, NAN])
    with pytest.warns(CfstatWarning, match="first row of 1 of the people"):
        Panel(df.assign(action=[None, "a", "b", "b", "a", None]), timing="previous")


def test_terminal_event_is_attributed_to_last_decision():
    panel = Panel(build_small_table(dead=[0, 0, 1, 0, 1, 1], action=[0, 1, 1, 1, NAN, NAN]), terminal="dead")
    assert_array_equal(panel.rows.is_terminal, [0, 0, 0, 1, 1, 1, 1])
    with pytest.warns(CfstatWarning, match="1 terminal rows have a reward but no action"):
        Panel(build_small_table(dead=[0, 0, 1, 0, 1, 0], reward=[1, 1, -100, 1, 0, NAN]), terminal="dead")


def test_panel_encodes_covariates_availability_and_rules():
    df = build_small_table(age=[NAN, 30, NAN, 40, 40, 50], ok=[False, True, False, True, None, False])
    panel = Panel(df, covariates="age", allowed={"1": "ok", 0: "state < 3"}, reward=None)
    assert_array_equal(panel.rows.observations.covariates[:, 0], [30, 30, 30, 30, 40, 40, 50])
    assert_array_equal(panel.rows.observations.available[:, 0], [0, 1, 1, 0, 1, 1, 0])
    assert (panel.schema.availability, panel.schema.rules) == (((1, "ok"),), ((0, "state < 3"),))
    assert np.isnan(panel.rows.reward).all()
    with pytest.warns(CfstatWarning, match="Action 0 was taken on 1 rows"):
        Panel(df, allowed={0: "ok"})


def test_split_is_by_person_within_levels():
    panel = Panel(build_grouped_table(A=50, B=10, C=2, D=1).drop(index=[1, 7]).sample(frac=1, random_state=0))
    train, test = panel.split(0.2, seed=1)
    assert test.tidy().people.tolist() == [10, 2, 1, 0]
    assert sorted([*train.rows.ids, *test.rows.ids]) == list(range(63))
    for part in (train, test):
        assert_array_equal(part.rows.observations.state[part.position, 0], part.table.state)
    assert_array_equal(Panel(panel.table.sort_index()).split(seed=1)[1].rows.ids, test.rows.ids)
    assert set(panel.split(seed=2)[1].rows.ids) != set(test.rows.ids)


def test_small_groups_are_reported_and_merged():
    df = build_grouped_table(A=30, B=12, C=3, D=2)
    with pytest.warns(CfstatWarning, match=r"'C' \(3\), 'D' \(2\)"):
        panel = Panel(df)

    def count_people(merged):
        return dict(zip(merged.tidy().group, merged.tidy().people))

    assert count_people(panel.merge_levels()) == {"A": 30, "B + C + D": 17}
    assert count_people(panel.merge_levels(smallest=4)) == {"A": 30, "B": 12, "C + D": 5}
    assert count_people(panel.merge_levels(into="A")) == {"A": 35, "B": 12}
    merged = panel.merge_levels({"D": "C"}).merge_levels({"C": "B"})
    assert count_people(merged) == {"A": 30, "B": 17}
    assert_same_rows(encode_panel(df, merged.schema), merged)
    with pytest.raises(DataError, match="one level"):
        panel.merge_levels(smallest=40)
    with pytest.raises(DataError, match="none of the z columns"):
        panel.merge_levels({"E": "A"})


def test_levels_combine_multiple_z_columns():
    df = build_grouped_table(A=30, B=3).assign(y=lambda df: df.id < 15)
    panel = Panel(df, z=["z", "y"])
    assert panel.schema.world_labels == ("A, False", "A, True", "B, False")
    assert panel.merge_levels({("B", False): ("A", False)}).tidy().people.tolist() == [18, 15]
    with pytest.raises(DataError, match=r"level \('B', True\)"):
        encode_panel(df.assign(y=True), panel.schema)


def test_encode_uses_the_fitted_labels():
    panel = Panel(build_small_table())
    assert encode_panel(panel, panel.schema) is as_panel(panel) is panel
    single_row = encode_panel(build_small_table().iloc[[3]].drop(columns=["action", "reward"]), panel.schema)
    assert (
        single_row.rows.observations.z.tolist(),
        single_row.rows.observations.action.tolist(),
        single_row.schema,
    ) == (
        [1],
        [-1],
        panel.schema,
    )
    assert encode_panel(
        build_small_table().iloc[3:4].assign(action="1"), panel.schema
    ).rows.observations.action.tolist() == [1]
    assert len(encode_panel(build_small_table().iloc[[0, 2]], panel.schema).rows) == 4
    assert len(encode_panel(build_small_table().drop(columns="action"), panel.schema, history=False)) == 6
    for df, message in [
        (build_small_table().drop(columns="action"), "no column 'action'"),
        (build_small_table(z="X"), "level 'X'"),
        (build_small_table(action=2), "action 2"),
        (build_small_table(t=[0, 0.5, 1, 0, 1, 0]), "spacing of the fitted data"),
    ]:
        with pytest.raises(DataError, match=message):
            encode_panel(df, panel.schema)


def test_encode_uses_roles_of_input_panel():
    df = (
        build_small_table(action=[NAN, 1, 1, NAN, 1, NAN])
        .iloc[3:]
        .rename(columns={"id": "who", "z": "sex", "action": "care"})
    )
    encoded = encode_panel(
        Panel(df, id="who", z="sex", action="care", reward=None, timing="previous"), Panel(build_small_table()).schema
    )
    assert_array_equal(encoded.rows.observations.z, [1, 1, 1])
    assert_array_equal(encoded.rows.observations.action, [1, -1, -1])
    assert encoded.table.id.tolist() == [2, 2, 3]


def test_decoded_labels_keep_their_type():
    assert decode_labels(np.array([1, 0]), (3, 7)).tolist() == [7, 3]
    decoded = decode_labels(np.array([1, -1]), (3, 2**60 + 1))
    assert decoded[0] == 2**60 + 1 and pd.isna(decoded[1])
    assert decode_labels(np.array([0, 1]), (1, "a")).tolist() == [1, "a"]


def test_totals_row_is_rejected():
    table = simulate(linear_design(), 30, horizon=3, seed=0).astype({"id": str})
    totals = table.sum(numeric_only=True).to_frame().T.assign(id="Total", z=1, action=1)
    with pytest.raises(DataError, match="sums of the rows above"):
        Panel(pd.concat([table, totals], ignore_index=True))
    assert Panel(pd.concat([table, totals.assign(state=0.5, reward=0.5, t=0)])).rows.people == 31
