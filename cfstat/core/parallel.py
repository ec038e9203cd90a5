"""Execution of independent tasks: serially, in threads, in local processes, or on a Dask cluster."""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

lazy from distributed import Client
lazy from joblib import Parallel, delayed, effective_n_jobs
lazy from threadpoolctl import threadpool_limits

from cfstat.core.errors import DataError
from cfstat.core.progress import track_progress


@dataclass(frozen=True)
class Executor:
    """Runs tasks on the Dask `scheduler` (an address or a client) if given, or else in `n_jobs` local processes."""

    n_jobs: int = 1
    scheduler: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.n_jobs, Integral) or self.n_jobs == 0:
            raise DataError(f"n_jobs={self.n_jobs!r} must be a number of workers, or -1 for one on each core.")

    @property
    def process_count(self) -> int:
        """The number of local worker processes; 1 with a scheduler."""
        return 1 if self.n_jobs == 1 or self.scheduler is not None else int(effective_n_jobs(self.n_jobs))

    @property
    def local_executor(self) -> Executor:
        return Executor(self.n_jobs)

    @property
    def available(self) -> Executor:
        """This executor while its Dask client is running, and otherwise `local_executor`."""
        return self if self.scheduler is not None and self.scheduler.status == "running" else self.local_executor

    @contextmanager
    def connect(self) -> Iterator[Executor]:
        """Yield an executor whose `scheduler` is a client, so that an invalid address fails before any task runs."""
        if self.scheduler is None or hasattr(self.scheduler, "submit"):
            yield self
            return
        if importlib.util.find_spec("distributed") is None:
            raise DataError(f"scheduler={self.scheduler!r} requires Dask: pip install 'cfstat[cluster]'.")

        try:
            client = Client(self.scheduler, set_as_default=False)
        except (OSError, TypeError, ValueError) as error:
            raise DataError(f"Cannot connect to the Dask scheduler={self.scheduler!r}: {error}") from error
        with client:
            yield Executor(self.n_jobs, client)


SERIAL = Executor()


def map_tasks[Item, Outcome](
    function: Callable[[Item], Outcome], items: Sequence[Item], executor: Executor = SERIAL, label: str | None = None
) -> Iterator[Outcome]:
    """Yield `function(item)` for each of `items` in order, showing progress under `label`.

    An `executor` with a scheduler must come from `Executor.connect`. Each worker uses one thread.
    """
    if (client := executor.scheduler) is not None:
        # Bypass joblib, which runs tasks locally while the cluster has fewer than two workers. `function` may hold a
        # table, so it is sent once. The partials prevent Dask from interpreting a tuple as a task.
        function_future = client.submit(partial(_return_argument, function), pure=False)
        futures = [
            client.submit(partial(_call_single_threaded, item=item), function_future, pure=False) for item in items
        ]
        results: Iterator[Outcome] = (future.result() for future in futures)
    elif executor.n_jobs == 1 or len(items) < 2:
        # `map` would treat a StopIteration from `function` as the end of `items`.
        results = (function(item) for item in items)
    else:
        delayed_function = delayed(partial(_call_single_threaded, function))
        results = Parallel(n_jobs=executor.n_jobs, return_as="generator")(delayed_function(item) for item in items)
    return results if label is None else track_progress(results, len(items), label)


def map_in_threads[Item, Outcome](
    function: Callable[[Item], Outcome], items: Sequence[Item], executor: Executor
) -> list[Outcome]:
    """Return `function(item)` for each of `items`, from one thread for each local worker of `executor`.

    Threads share the table and the fitted models, and run in parallel while NumPy works on large arrays. `function`
    must call no user code and no flexible learner, which may not be thread-safe.
    """
    if executor.process_count == 1 or len(items) < 2:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(executor.process_count)
    try:
        futures = [pool.submit(copy_context().run, function, item) for item in items]
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # so that an interrupt or an error is raised at once


def _return_argument[Work](function: Work) -> Work:
    return function


def _call_single_threaded[Outcome](function: Callable[[Any], Outcome], item: object) -> Outcome:
    with threadpool_limits(1):
        return function(item)
