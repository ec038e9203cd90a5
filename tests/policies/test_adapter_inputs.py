"""A policy that cfstat did not learn receives each column as the user gave it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import cfstat
from cfstat.policies.adapters import as_actor
from cfstat.simulation.rollout import build_next_observations

PERSON_COUNT = 60
STEP_COUNT = 4
STATES = ["code", "count", "level", "flag", "grade", "nullable", "decimal_text", "word"]
START = pd.Timestamp("2024-01-01")
CLOCKS = {
    "numbers": (lambda t, jitter: t, {}),
    "visits": (lambda t, jitter: 30 * t + jitter, {"step": "visit"}),
    "windows": (lambda t, jitter: 30 * t + jitter, {"windows": 30}),
    "listed windows": (lambda t, jitter: 30 * t + jitter, {"windows": [0, 30, 60, 90]}),
    "months": (lambda t, jitter: pd.to_datetime({"year": 2024, "month": t + 1, "day": 10 + jitter}), {"step": "month"}),
    "text dates": (lambda t, jitter: (START + pd.to_timedelta(7 * t, "D")).astype(str), {}),
    "dates": (lambda t, jitter: (START + pd.to_timedelta(9 * t + jitter, "D")).dt.date, {"step": "visit"}),
    "time zone": (lambda t, jitter: (START + pd.to_timedelta(6 * t, "h")).dt.tz_localize("Asia/Tokyo"), {}),
    "periods": (lambda t, jitter: (START + pd.to_timedelta(31 * t, "D")).dt.to_period("M"), {}),
    "durations": (lambda t, jitter: pd.to_timedelta(9 * t + jitter, "D"), {"step": "visit"}),
    "names": (lambda t, jitter: pd.Categorical.from_codes(t, ["in", "early", "late", "out"], ordered=True), {}),
}


def create_panel(clock="numbers", timing="same"):
    """Return a table with many dtypes, blanks and missed visits, sorted by person and time, and its merged Panel."""
    rng = np.random.default_rng(0)
    size = PERSON_COUNT * STEP_COUNT
    person = np.repeat(np.arange(PERSON_COUNT), STEP_COUNT)
    step = pd.Series(np.tile(range(STEP_COUNT), PERSON_COUNT))
    compute_times, options = CLOCKS[clock]
    table = pd.DataFrame(
        {
            "id": [f"{index:03}" for index in person],
            "t": compute_times(step, rng.integers(5, size=size)),
            "z": pd.Categorical(np.array(["F", "F", "M", "X"])[person % 4], ["X", "unused", "M", "F"]),
            "site": np.array(["07", "10"])[person % 2],
            "code": rng.choice(["01", "02", "10"], size),
            "count": rng.integers(5, size=size).astype("int8"),
            "level": np.where(rng.random(size) < 0.1, np.nan, rng.random(size)).astype("float32"),
            "flag": rng.random(size) < 0.5,
            "grade": pd.Categorical(rng.choice([30, 10], size), [30, 20, 10]),
            "nullable": pd.array(rng.choice([1, 2, None], size), dtype="Int64"),
            "decimal_text": [f"{value:.3f}" for value in rng.random(size)],
            "word": pd.Series(rng.choice(["low", "high", None], size), dtype=object),
            "may": rng.choice(["yes", "Y"], size),
            "action": rng.choice(["00", "01"], size),
        }
    )
    table = table[(step != 1) | (person % 7 != 0)].reset_index(drop=True)
    roles = {"state": STATES, "covariates": "site", "allowed": {"01": "may"}, "reward": None, "timing": timing}
    if timing == "previous":
        table["action"] = table.action.where(table.id.duplicated())
    return table, cfstat.Panel(table.sample(frac=1, random_state=0), **roles, **options).merge_levels({"X": "M"})


def create_recording_actor(panel):
    """Return an actor for a function that stores its inputs, and the list in which it stores them."""
    received = []

    def record_history(history):
        received.append(history.copy())
        return "00"

    return as_actor(record_history, panel.schema, 0), received


@pytest.mark.parametrize(("clock", "timing"), [*((clock, "same") for clock in CLOCKS), ("visits", "previous")])
@pytest.mark.parametrize("is_stepped", [False, True])
def test_function_receives_user_rows_in_own_world(clock, timing, is_stepped):
    table, panel = create_panel(clock, timing)
    actor, received = create_recording_actor(panel)
    rows = panel.rows.select_people(np.flatnonzero(panel.rows.lengths == STEP_COUNT))
    if is_stepped:
        previous = policy_state = None
        for _, index in rows.iterate_steps():
            policy_state, _ = actor.advance(previous, policy_state, rows.observations.take(index))
            previous = rows.observations.take(index)
    else:
        actor.compute_probabilities(rows)
    expected = table[table.id.isin(rows.ids)].reset_index(drop=True)
    if timing == "same":
        expected["action"] = expected.action.where(expected.id.duplicated(keep="last"))
    pd.testing.assert_frame_equal(received[-1], expected, check_like=True, check_exact=True)


@pytest.mark.parametrize("clock", CLOCKS)
def test_simulated_rows_keep_dtypes_and_time_order(clock):
    table, panel = create_panel(clock)
    actor, received = create_recording_actor(panel)
    observations = panel.rows.observations
    current = observations.take(np.tile(panel.rows.first_rows, 2))
    donors = np.random.default_rng(0).choice(np.flatnonzero(panel.rows.is_complete), (STEP_COUNT + 2, len(current)))
    previous = policy_state = None
    for index in donors:
        policy_state, _ = actor.advance(previous, policy_state, current)
        previous = current.replace_fields(action=observations.action[index])
        current = build_next_observations(previous, observations.state[index], panel.schema.time_index.increment)
    history = received[-1]
    assert history.dtypes.astype(str).to_dict() == table.dtypes.astype(str).to_dict()
    assert history.id.tolist() == table.id.unique().repeat(len(donors)).tolist()
    assert set(history.code) == {"01", "02", "10"}
    assert all(times.is_monotonic_increasing and times.is_unique for _, times in history.groupby("id").t)


def test_merged_world_follows_recorded_labels_for_each_person():
    rng = np.random.default_rng(0)
    z = rng.choice(["F", "M", "X"], 3000, p=[0.5, 0.35, 0.15])
    table = pd.DataFrame({"id": np.repeat(range(3000), 2), "t": [0, 1] * 3000, "z": z.repeat(2)})
    table = table.assign(state=rng.normal(size=6000), action=rng.integers(2, size=6000))
    panel = cfstat.Panel(table, reward=None).merge_levels({"X": "M"}).split(0.2)[0]
    rows = panel.rows
    world = rows.with_observations(rows.observations.replace_fields(z=np.ones(len(rows), dtype=int)))

    class Agent:
        def act(self, z, xt, xtm1, atm1, uat):
            return 1 * (z[:, 0] == "X")

    for policy in (lambda history: 1 * (history.z == "X"), Agent()):
        actor = as_actor(policy, panel.schema, 0)
        is_x = actor.compute_probabilities(world)[1].reshape(-1, 2)
        assert (is_x[:, 0] == is_x[:, 1]).all()
        assert (is_x[rows.level == 1, 0] == (z[rows.ids[rows.level == 1]] == "X")).all()
        assert is_x[rows.level == 0].mean() == pytest.approx(0.3, abs=0.05)
        assert (
            actor.compute_probabilities(world.select_people(np.arange(50, 0, -1)))[1, ::2] == is_x[50:0:-1, 0]
        ).all()


def test_agent_receives_labels_of_states():
    table, panel = create_panel()

    class Agent:
        def act(self, z, xt, xtm1, atm1, uat):
            return 1 * ((xt[:, STATES.index("code")] == "02") & (xt[:, STATES.index("grade")] == 10))

    decisions = as_actor(Agent(), panel.schema, 0).compute_probabilities(panel.rows)[1, np.sort(panel.position)]
    assert decisions.tolist() == ((table.code == "02") & (table.grade == 10)).tolist()


def test_classifier_receives_blanks_only_if_it_accepts_them():
    table, panel = create_panel()
    target = np.where(table.level.isna() | (table.level > 0.8), "01", "00")
    imputing = make_pipeline(SimpleImputer(add_indicator=True), DecisionTreeClassifier()).fit(table[["level"]], target)
    decisions = as_actor(imputing, panel.schema, 0).compute_probabilities(panel.rows)[1, np.sort(panel.position)]
    assert decisions.tolist() == (imputing.predict(table[["level"]]) == "01").tolist()

    table.loc[~table.id.duplicated(), "level"] = 0.9
    panel = cfstat.Panel(table, state=["level", "count"], reward=None)
    filled = table.groupby("id")[["level"]].ffill()
    strict = LinearDiscriminantAnalysis().fit(filled, target)
    decisions = as_actor(strict, panel.schema, 0).compute_probabilities(panel.rows)[1, panel.position]
    assert decisions.tolist() == (strict.predict(filled) == "01").tolist()


def test_fitted_policy_receives_levels_before_merge():
    table = cfstat.simulate(cfstat.linear_design(), people=300, horizon=2, seed=0)
    table["z"] = np.array(["F", "M", "X"])[table.id % 3]
    table["reward"] = table.action * np.where(table.z == "X", -5, 5)
    policy = cfstat.fit_policy(table, method="full")
    merged = cfstat.Panel(table).merge_levels({"X": "M"})
    decisions = as_actor(policy, merged.schema, 0).compute_probabilities(merged.rows)[1, merged.position]
    assert decisions.tolist() == policy.predict(table).tolist()
    assert decisions[table.z == "X"].mean() < 0.1


@pytest.mark.slow
def test_pickled_policy_holds_no_source_table():
    table = cfstat.simulate(cfstat.linear_design(), people=100, horizon=2, seed=0)
    assert b"SourceTable" not in pickle.dumps(cfstat.fit_policy(table))


def test_cumulative_metric_follows_recorded_columns_across_missed_visits():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": np.repeat(range(200), 4), "t": [10, 40, 70, 100] * 200})
    table = table.assign(z=np.where(table.id % 2, "01", "02"), state=rng.normal(size=800))
    table = table.assign(action=rng.choice(["enrolled", "waiting"], 800))
    table = table[((table.t != 40) | (table.id % 3 > 0)) & ((table.t != 100) | (table.id % 7 > 0))]

    def keep_first_decision(history):
        assert not history.duplicated(["id", "t"]).any()
        first_decision = np.where(history.z == "01", "enrolled", "waiting")
        return history.groupby("id").action.shift().where(history.t > 10, first_decision)

    fairness = cfstat.cf_metric(
        keep_first_decision, cfstat.Panel(table, reward=None, windows=[10, 40, 70, 100]), draws=10
    )
    assert fairness.cumulative.estimate == pytest.approx(1.0, abs=0.01)
