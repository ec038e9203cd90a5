"""The number of workers changes no result of an audit."""

import sys

import pandas as pd
import pytest

import cfstat
from cfstat.estimation.fairness import bootstrap


@pytest.mark.slow
def test_default_audit_in_threads_equals_serial_audit(monkeypatch):
    monkeypatch.setattr(bootstrap, "_MIN_THREADED_ROWS", 0)
    table = cfstat.simulate(cfstat.linear_design(), people=400, horizon=4, seed=0)
    serial = cfstat.audit(table, draws=20)
    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # frequent thread switches expose races on shared caches
    try:
        threaded = cfstat.audit(table, draws=20, n_jobs=2)
    finally:
        sys.setswitchinterval(switch_interval)
    assert not serial.policies["fair"].is_constant
    assert threaded.policies["fair"].stability == serial.policies["fair"].stability
    pd.testing.assert_frame_equal(threaded.tidy(), serial.tidy(), check_exact=True)
    pd.testing.assert_frame_equal(threaded.comparisons, serial.comparisons, check_exact=True)
