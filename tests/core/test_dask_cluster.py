import os

import pytest
from pandas.testing import assert_frame_equal

import cfstat
from cfstat.experiments import run_tasks

distributed = pytest.importorskip("distributed")
STUDY_OPTIONS = {"people": 60, "delta": [0, 1], "replications": 4, "evaluated": 200, "horizon": 3, "tolerance": None}


@pytest.fixture(scope="module")
def scheduler_address(tmp_path_factory):
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path_factory.mktemp("dask"))}
    options |= {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        yield cluster.scheduler_address


def test_cluster_study_matches_serial_result(scheduler_address):
    expected = cfstat.simulation_study(cfstat.linear_design, **STUDY_OPTIONS)
    assert_frame_equal(
        cfstat.simulation_study(cfstat.linear_design, scheduler=scheduler_address, **STUDY_OPTIONS),
        expected,
        check_exact=True,
    )
    with distributed.Client(scheduler_address) as client:
        assert run_tasks(lambda task: os.getpid(), [0], scheduler=client) != [os.getpid()]


@pytest.mark.slow
def test_cluster_study_recovers_from_killed_worker(scheduler_address, tmp_path):
    main_pid = os.getpid()
    marker_paths = [tmp_path / name for name in ("first", "second", "killed")]

    def fit_and_exit_on_third_call(panel, seed):
        assert os.getpid() != main_pid
        for marker_path in marker_paths:
            try:
                marker_path.touch(exist_ok=False)
            except FileExistsError:
                continue
            if marker_path.name == "killed":
                os._exit(1)
            break
        return cfstat.fit_policy(panel, seed=seed, tolerance=None)

    actual = cfstat.simulation_study(
        cfstat.linear_design,
        methods={"fair": fit_and_exit_on_third_call},
        scheduler=scheduler_address,
        checkpoint=tmp_path / "checkpoint",
        **STUDY_OPTIONS,
    )
    assert marker_paths[-1].exists()
    assert_frame_equal(
        actual, cfstat.simulation_study(cfstat.linear_design, methods="fair", **STUDY_OPTIONS), check_exact=True
    )


@pytest.mark.slow
def test_cluster_audit_matches_serial_result(scheduler_address, tmp_path):
    table = cfstat.simulate(cfstat.linear_design(), 80, horizon=3)
    main_pid = os.getpid()

    def choose_action(history):
        (tmp_path / str(os.getpid())).touch()
        return (history["state"] > 0).astype(int)

    options = {"policies": {"rule": choose_action, "fair": cfstat.fit_policy(table, tolerance=None)}, "draws": 20}
    actual = cfstat.audit(table, scheduler=scheduler_address, **options)
    expected = cfstat.audit(table, **options)
    assert {path.name for path in tmp_path.iterdir()} > {str(main_pid)}
    assert_frame_equal(actual.estimates, expected.estimates, rtol=1e-9)
    assert_frame_equal(actual.sensitivity, expected.sensitivity, rtol=1e-9)  # after the connection was closed
    actual.to_html(tmp_path / "audit.html")
    assert scheduler_address not in (tmp_path / "audit.html").read_text()
