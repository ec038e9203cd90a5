"""Visit names, visit windows, working days and daylight saving changes."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cfstat
from cfstat import CfstatWarning, DataError, Panel
from cfstat.data import decode_trajectories, encode_panel
from tests.tables import make_schedule_table, simulate_linear_table

DF = simulate_linear_table(60).query("t < 6").reset_index(drop=True)
VISIT_NAMES = ["screening", "baseline", "week 2", "week 10", "week 20", "exit"]
JITTER = np.random.default_rng(0).integers(-3, 4, len(DF))
MONDAY = pd.Timestamp("2024-01-01")
TWICE_DAILY = pd.Timestamp("2024-03-09 08:00") + pd.to_timedelta(12 * DF.t, "h")
SCHEDULES = {
    "names": (pd.Categorical.from_codes(DF.t, VISIT_NAMES, ordered=True), {}),
    "names as visits": (pd.Categorical.from_codes(DF.t, VISIT_NAMES, ordered=True), {"step": "visit"}),
    "spring": (TWICE_DAILY.dt.tz_localize("America/New_York"), {}),
    "autumn": ((TWICE_DAILY + pd.Timedelta(days=238)).dt.tz_localize("America/New_York"), {"step": "12 hours"}),
    "weekdays": (pd.bdate_range("2024-01-03", periods=6)[DF.t], {}),
    "dialysis": (pd.bdate_range(MONDAY, periods=9, freq="C", weekmask="Mon Wed Fri")[DF.t + DF.id % 4], {}),
    "a spacing": (7 * DF.t + JITTER, {"windows": 7}),
    "planned times": (np.array([0, 7, 14, 28, 56, 84])[DF.t] + JITTER, {"windows": [0, 7, 14, 28, 56, 84]}),
    "bounds": (10 * DF.t + JITTER, {"windows": {time: (time - 3, time + 3) for time in range(0, 60, 10)}}),
    "dates": (MONDAY + pd.to_timedelta(DF.id + 14 * DF.t + JITTER, "D"), {"windows": "2 weeks"}),
    "months": (MONDAY + pd.to_timedelta(DF.id + 30 * DF.t + JITTER, "D"), {"windows": "month"}),
}


@pytest.mark.parametrize(("times", "settings"), SCHEDULES.values(), ids=SCHEDULES)
def test_schedule_gives_expected_steps(times, settings):
    df = DF.assign(t=times).drop(index=[] if settings.get("step") == "visit" else [2]).sample(frac=1, random_state=0)
    panel = Panel(df, **settings)
    assert_array_equal(panel.rows.step[panel.position], DF.t[df.index])
    assert Panel(df, **panel.schema.time_index.to_panel_arguments()).schema.time_index == panel.schema.time_index
    for input_table in (df, decode_trajectories(panel.rows, panel.schema)):
        assert_allclose(
            encode_panel(input_table, panel.schema).rows.observations.time, panel.rows.observations.time, rtol=1e-12
        )


@pytest.mark.parametrize("schedule", [name for name in SCHEDULES if name != "months"])
def test_loaded_policy_step_matches_predict_on_schedule(schedule, tmp_path):
    times, settings = SCHEDULES[schedule]
    df = DF.assign(t=times)
    panel = Panel(df, **settings)
    fit = cfstat.fit_transitions("~ state + action + z", panel)
    cfstat.save(cfstat.fit_policy(panel, transitions=fit, tolerance=None), tmp_path / "p")
    policy = cfstat.load(tmp_path / "p")
    df = df.astype({"t": str}) if "names" in schedule else df
    expected = policy.predict(df)
    history = None
    previous_actions = None
    for step in range(6):
        current_rows = df[DF.t == step]
        actions, history = policy.step(current_rows, history=history, previous_action=previous_actions)
        assert_array_equal(actions, expected[current_rows.index])
        previous_actions = current_rows.action.tolist()


@pytest.mark.parametrize("schedule", ["names", "planned times", "weekdays"])
def test_times_beyond_schedule_round_trip(schedule):
    times, settings = SCHEDULES[schedule]
    schema = Panel(DF.assign(t=times), **settings).schema
    time = np.arange(12.0)
    assert_array_equal(
        encode_panel(
            make_schedule_table(schema.time_index.decode_times(time)).assign(z=0), schema
        ).rows.observations.time,
        time,
    )


def test_visit_names_require_chronological_order():
    names = ["week 1", "week 2", "week 10"]
    with pytest.raises(DataError, match="'week 10' before 'week 2'"):
        Panel(make_schedule_table(pd.Categorical(names, ordered=True)))
    with pytest.raises(DataError, match="ordered Categorical"):
        Panel(make_schedule_table(pd.Categorical(names)))
    panel = Panel(make_schedule_table(pd.Categorical(names, ["week 1", "unscheduled", *names[1:]], ordered=True)))
    assert len(panel.rows) == 3
    with pytest.raises(DataError, match="holds 'week 3', but the fitted data had the visits"):
        encode_panel(make_schedule_table(["week 3"]), panel.schema)


def test_encode_accepts_daylight_saving_change_absent_from_training():
    winter = (TWICE_DAILY - pd.Timedelta(days=30)).dt.tz_localize("America/New_York")
    encoded = encode_panel(DF.assign(t=SCHEDULES["spring"][0]), Panel(DF.assign(t=winter)).schema)
    assert_array_equal(encoded.rows.step, DF.t)


def test_weekday_schedule_rejects_weekend_rows():
    df = DF.assign(t=SCHEDULES["weekdays"][0])
    assert Panel(df, step="day").rows.lengths.max() == 8
    with_weekend_row = df.assign(t=df.t.mask(df.index == 2, pd.Timestamp("2024-01-06")))
    with pytest.raises(DataError, match=r"weekdays, but for a few: id 0 at t 2024-01-06.*step='day'"):
        Panel(with_weekend_row)
    with pytest.raises(DataError, match="other days of the week: id 0"):
        encode_panel(with_weekend_row, Panel(df).schema)
    dates_with_holiday = pd.date_range(MONDAY, periods=9).delete(3)
    assert Panel(make_schedule_table(dates_with_holiday, dates_with_holiday)).schema.time_index.unit == "days"


@pytest.mark.parametrize(
    ("times", "windows", "message"),
    [
        ([0, 5, 7, 14], 7, "share a window.*id 0 at t 5\\."),
        ([0, 7, 9, 14], ["0,7,14"], "share a window.*id 0 at t 9\\."),
        ([0, 7, 30], [0, 7, 14], "in no window: id 0 at t 30"),
        ([0, 4], {0: (0, 1), 7: (5, 9)}, "in no window: id 0 at t 4"),
        ([0, 4], {0: (0, 6), 7: (5, 9)}, "not overlap"),
        ([0, 4], [0, 0], "all different"),
        ([0, 4], "week", "does not suit"),
        (["2024-01-01", "2024-01-09"], [0, 7], "days since each person's baseline"),
    ],
)
def test_invalid_windows_or_unassignable_rows_are_rejected(times, windows, message):
    with pytest.raises(DataError, match=message):
        Panel(make_schedule_table(times), windows=windows)


def test_long_gap_emits_warning():
    with pytest.warns(CfstatWarning, match="gap of 50 steps.*See id 0"):
        panel = Panel(DF.assign(t=DF.t.mask(DF.index == 5, 55)))
    assert panel.notes == ("'t' has a gap of 50 steps, more than anyone has rows. A time may be mistyped.",)
