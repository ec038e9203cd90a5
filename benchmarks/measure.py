"""Timing helpers, and a runner that executes each job in a separate single-threaded process.

This module imports no large library, because a child process inherits its parent's peak memory.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

SINGLE_THREAD_ENV = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
MONITOR_ALARM_EXIT_CODE = 3  # exit code of `cfstat monitor` when it detects a change
_MAX_RSS_UNITS_PER_MB = 2**20 if sys.platform == "darwin" else 2**10
Metrics = dict[str, Any]


def time_call(call: Callable[[], Any], repeat_count: int = 1, call_count: int = 1) -> tuple[Any, Metrics]:
    """Return the result of `call`, and its wall and CPU seconds per call in the fastest of `repeat_count` runs."""
    timings = []
    for _ in range(repeat_count):
        wall_start = time.perf_counter()
        cpu_start = time.process_time()
        for _ in range(call_count):
            result = call()
        timings.append(
            ((time.perf_counter() - wall_start) / call_count, (time.process_time() - cpu_start) / call_count)
        )
    return result, dict(zip(("wall", "cpu"), min(timings)))


def sum_timings(*timings: Metrics) -> Metrics:
    """Return the summed wall and CPU seconds of `timings`."""
    return {clock: sum(timing[clock] for timing in timings) for clock in ("wall", "cpu")}


def get_peak_memory() -> float:
    """Return this process's peak memory so far, in MB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _MAX_RSS_UNITS_PER_MB


def run_command(*arguments: Any, working_directory: Path | str, checkout: Path | None = None) -> Metrics:
    """Run `arguments` as a new process, and return its wall seconds, CPU seconds and peak memory in MB.

    `checkout` is a source directory to import instead of the installed package.
    """
    environment = os.environ | SINGLE_THREAD_ENV | ({"PYTHONPATH": str(checkout)} if checkout else {})
    with tempfile.TemporaryFile("w+") as log_file:
        start = time.perf_counter()
        child = subprocess.Popen(
            [str(argument) for argument in arguments],
            cwd=working_directory,
            env=environment,
            stdout=log_file,
            stderr=log_file,
        )
        _, status, usage = os.wait4(child.pid, 0)
        wall_seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode not in (0, MONITOR_ALARM_EXIT_CODE):
            log_file.seek(0)
            raise RuntimeError(f"{child.args} ended with status {child.returncode}:\n{log_file.read()[-3000:]}")
    peak_mb = usage.ru_maxrss / _MAX_RSS_UNITS_PER_MB
    return {"wall": wall_seconds, "cpu": usage.ru_utime + usage.ru_stime, "peak": peak_mb}


def run_cfstat(*arguments: Any, working_directory: Path | str, checkout: Path | None = None) -> Metrics:
    return run_command(
        Path(sys.executable).with_name("cfstat"), *arguments, working_directory=working_directory, checkout=checkout
    )


def run_job(name: str, *arguments: Any, working_directory: Path, checkout: Path | None = None) -> Metrics:
    """Run the function `name` ("module.function") in a new process; return its metrics and peak memory in MB."""
    job_arguments = sys.executable, Path(__file__).resolve(), name, json.dumps(arguments)
    peak_mb = run_command(*job_arguments, working_directory=working_directory, checkout=checkout)["peak"]
    return json.loads((working_directory / "metrics.json").read_text()) | {"peak": peak_mb}


if __name__ == "__main__":
    module, function = sys.argv[1].split(".")
    metrics = getattr(import_module(module), function)(*json.loads(sys.argv[2]))
    Path("metrics.json").write_text(json.dumps(metrics or {}))
