from functools import partial

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import cfstat
from cfstat import DataError
from cfstat.experiments import run_tasks

DEFAULT_OPTIONS = {"designs": cfstat.linear_design, "people": 60, "replications": 2, "evaluated": 200, "horizon": 3}
DEFAULT_OPTIONS |= {"methods": ["fair", "random"], "tolerance": None}


def run_study(**overrides):
    return cfstat.simulation_study(**DEFAULT_OPTIONS | overrides)


def test_study_recovers_known_metrics():
    methods = {
        "by group": lambda panel, seed: lambda history: history["z"],
        "uniform": "random",
        "ignores z": "unaware",
    }
    table = run_study(delta=[0, 1], people=[60, 80], methods=methods, evaluated=2000, horizon=1)
    assert list(table.columns) == ["design", "people", "delta", "replication", "method", "cf_metric", "value"]
    assert len(table.drop_duplicates(list(table.columns[:5]))) == len(table) == 2 * 2 * 2 * 3
    means = table.groupby(["method", "delta"])[["cf_metric", "value"]].mean()
    assert means["cf_metric"].drop(("ignores z", 1)).tolist() == [1, 1, 0, 0, 0]
    assert means.loc[("ignores z", 1), "cf_metric"] > 0.1
    # With delta = 0 the first state has mean -0.3, and a uniform policy has value -0.05 + 0.65 * -0.3.
    assert means.loc[("uniform", 0), "value"] == pytest.approx(-0.245, abs=0.05)


def test_rows_do_not_depend_on_workers_or_on_the_rest_of_the_study():
    baseline = run_study()
    assert baseline["value"].is_unique
    larger_study = run_study(
        designs=[cfstat.clinic_design(), cfstat.linear_design], people=[90, 60], replications=3, n_jobs=2
    )
    subset = larger_study.query("design == 'linear_design' and people == 60 and replication < 3")
    assert_frame_equal(subset.reset_index(drop=True), baseline, check_exact=True)
    assert larger_study.query("design == 'Environment'")["delta"].isna().tolist() == [True] * (2 * 3 * 2)
    assert not run_study(seed=1)["value"].isin(baseline["value"]).any()


RECORDED_SEEDS = []


def fit_or_interrupt_third_call(panel, seed):
    RECORDED_SEEDS.append(seed)
    if len(RECORDED_SEEDS) == 3:
        raise KeyboardInterrupt
    return cfstat.fit_policy(panel, method="unaware", seed=seed)


def test_interrupted_study_resumes_from_checkpoint(tmp_path):
    run_resumable_study = partial(
        run_study, methods={"unaware": fit_or_interrupt_third_call}, replications=4, checkpoint=tmp_path / "a"
    )
    RECORDED_SEEDS.clear()
    with pytest.raises(KeyboardInterrupt):
        run_resumable_study()
    assert_frame_equal(run_resumable_study(), run_study(methods="unaware", replications=4), check_exact=True)
    assert len(RECORDED_SEEDS) == 5
    run_resumable_study(replications=5)
    assert len(RECORDED_SEEDS) == 6


@pytest.mark.parametrize(
    "overrides",
    [
        {"seed": 1},
        {"gamma": 0.5},
        {"evaluated": 100},
        {"horizon": 2},
        {"model": cfstat.LM(ridge=1.0)},
        {"methods": ["full"]},
        {"designs": {"linear_design": cfstat.root_design}},
    ],
    ids=lambda overrides: next(iter(overrides)),
)
def test_checkpoint_rejects_changed_settings(tmp_path, overrides):
    options = {"methods": "random", "replications": 1, "checkpoint": tmp_path}
    run_study(**options)
    with pytest.raises(DataError, match=f"other settings: '{next(iter(overrides))}'"):
        run_study(**options | overrides)


@pytest.mark.slow
def test_time_limit_keeps_replications_balanced(tmp_path):
    assert run_study(delta=[0, 1], minutes=1e-9, checkpoint=tmp_path)["replication"].tolist() == [1] * 4
    run_study(delta=0, checkpoint=tmp_path)
    assert run_study(delta=[0, 1], minutes=1e-9, checkpoint=tmp_path)["replication"].tolist() == [1] * 4
    assert_frame_equal(run_study(delta=[0, 1], checkpoint=tmp_path), run_study(delta=[0, 1]))


def test_checkpoint_identifies_work_by_code_and_closure(tmp_path):
    def make_multiplier(factor):
        return lambda task: {"product": np.float64(factor * task), "blank": [np.nan]}

    results = run_tasks(make_multiplier(2), [1, 2], checkpoint=tmp_path)
    assert repr(results) == repr(run_tasks(make_multiplier(2), [1, 2], checkpoint=tmp_path))
    assert [result["product"] for result in results] == [2, 4]
    for other_work in (make_multiplier(3), lambda task: task, partial(pow, 2)):
        with pytest.raises(DataError, match="other settings"):
            run_tasks(other_work, [1], checkpoint=tmp_path)
    min(tmp_path.glob("?" * 32 + ".json")).write_text("{")
    with pytest.raises(DataError, match="cannot be read"):
        run_tasks(make_multiplier(2), [1, 2], checkpoint=tmp_path)
    (tmp_path / "cfstat-checkpoint.json").unlink()
    with pytest.raises(DataError, match="has results but no"):
        run_tasks(make_multiplier(3), [1, 2], checkpoint=tmp_path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"methods": "best"}, "method='best'"),
        ({"people": []}, "people="),
        ({"delta": "1"}, "delta="),
        ({"minutes": 0}, "minutes=0"),
        ({"designs": "linear"}, "must be an Environment"),
        ({"designs": [cfstat.linear_design(), cfstat.root_design()]}, "unique names"),
        ({"people": 1}, "Replication 1 of linear_design with 1 people"),
    ],
)
def test_study_rejects_invalid_arguments(overrides, message):
    with pytest.raises(DataError, match=message):
        run_study(**overrides)


@pytest.mark.slow
def test_replicate_writes_the_page_and_its_table(tmp_path):
    table = cfstat.replicate(tmp_path / "study.html", minutes=1e-9, evaluated=1000)
    assert_frame_equal(pd.read_csv(tmp_path / "study.csv"), table)
    assert len(table) == 9 * 4 * 2
    assert (table["replications"] == 1).all()
    random_policy_rows = table.query("method == 'random' and metric == 'value'")
    assert (random_policy_rows["mean"] - random_policy_rows["published"]).abs().max() < 1.5
    page = (tmp_path / "study.html").read_text(encoding="utf-8")
    assert "1 replication of the 50" in page
    assert "data:image/svg+xml" in page
    assert f"{table['mean'].iloc[0]:.3f}" in page


@pytest.mark.parametrize("name", ["missing/study.html", "study.csv"])
def test_replicate_validates_output_path_before_running(tmp_path, name):
    with pytest.raises(DataError, match="study"):
        cfstat.replicate(tmp_path / name, checkpoint=tmp_path / "checkpoint")
    assert not list(tmp_path.iterdir())
