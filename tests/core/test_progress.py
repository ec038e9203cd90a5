import io
import time
import warnings

import pytest

import cfstat
from cfstat.core.errors import emit_warning
from cfstat.core.parallel import map_tasks
from cfstat.core.progress import show_progress


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


def capture_stderr(stream, function, delay=0.01):
    """Call `function` with stderr redirected to `stream` and a display `delay` in seconds; return the output."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.stderr", stream)
        patch.setattr("cfstat.core.progress._DISPLAY_DELAY_SECONDS", delay)
        patch.setattr("cfstat.core.progress._REFRESH_INTERVAL_SECONDS", 0.01)
        function()
    return stream.getvalue()


@show_progress("Inner")
def run_inner():
    list(map_tasks(time.sleep, [0.2] * 3, label="Tasks"))


@show_progress("Outer")
def run_outer():
    run_inner()


def test_nested_calls_share_one_progress_line():
    text = capture_stderr(FakeTerminal(), run_outer)
    assert "Outer: 00:0" in text and "Tasks" in text and "Inner" not in text and "\n" not in text


def test_progress_is_hidden_for_short_call_or_redirected_stderr():
    assert capture_stderr(FakeTerminal(), run_outer, delay=60) == capture_stderr(io.StringIO(), run_outer) == ""


def test_audit_shows_progress():
    table = cfstat.simulate(cfstat.linear_design(), 60, horizon=3)
    assert "Auditing: " in capture_stderr(
        FakeTerminal(), lambda: cfstat.audit(table, policies=lambda rows: 1, draws=10)
    )


def test_warning_is_attributed_to_caller_under_progress_display():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        capture_stderr(FakeTerminal(), lambda: show_progress("Warning")(emit_warning)("Test warning."))
    assert [warning.filename for warning in caught] == [__file__]


def test_warning_from_another_subpackage_is_attributed_to_caller():
    with pytest.warns(cfstat.CfstatWarning, match="fewer than 10 people") as caught:
        cfstat.Panel(cfstat.simulate(cfstat.linear_design(), 8))
    assert {warning.filename for warning in caught} == {__file__}
