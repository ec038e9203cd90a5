"""Bootstrap replicates: their identities, their weights, and the one loop over them."""

import math
import time
from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import partial
from itertools import batched, chain
from typing import NamedTuple

import numpy as np

from cfstat.core.parallel import SERIAL, Executor, map_in_threads, map_tasks
from cfstat.core.random import create_rng
from cfstat.data.trajectories import Array, Trajectories

_MIN_PARALLEL_SECONDS = 4.0  # starting a worker takes 1 s, and sending it a large table another


class Stream(StrEnum):
    """Independent sets of replicates, so that no rule is certified or audited on the refits that chose it."""

    AUDIT = "audit"
    SEARCH = "search"
    CERTIFICATION = "certification"


class ReplicateId(NamedTuple):
    stream: Stream
    number: int

    @property
    def key(self) -> tuple[str | int, ...]:
        """What is appended to a purpose to seed this replicate's random numbers."""
        return (self.number,) if self.stream == Stream.AUDIT else (self.number, str(self.stream))

    def create_rng(self, seed: int, purpose: str) -> np.random.Generator:
        return create_rng(seed, purpose, *self.key)


def list_replicates(count: int, stream: Stream = Stream.AUDIT) -> list[ReplicateId]:
    """Return the first `count` replicates of `stream`."""
    return [ReplicateId(stream, number) for number in range(count)]


def draw_bootstrap_weights(rows: Trajectories, seed: int, replicate: ReplicateId) -> Array:
    """Return the weights of `replicate`, of shape (people,)."""
    return rows.sampling_design.draw_bootstrap_weights(replicate.create_rng(seed, "weights"))


def map_replicates[Replicate, Result](
    compute: Callable[[Sequence[Replicate]], list[Result]],
    replicates: Sequence[Replicate],
    batch_size: int,
    executor: Executor,
    label: str,
    use_threads: bool = False,
) -> list[Result]:
    """Return one result for each of `replicates`, from calls of `compute` on at most `batch_size` of them.

    A local worker is sent the table with each task. So it gets one task, and only if the first batch shows that the
    work outweighs that cost. With `use_threads`, local workers are threads, which share the table.
    Batches do not depend on `executor`, and so neither do results.
    """
    batches = list(batched(replicates, batch_size, strict=False))
    if use_threads and executor.process_count > 1:
        return list(chain.from_iterable(map_in_threads(compute, batches, executor)))
    results: list[Result] = []
    task_size = 1
    if len(batches) > 1 and executor.process_count > 1:
        start = time.perf_counter()
        results += compute(batches.pop(0))
        if (time.perf_counter() - start) * len(batches) < _MIN_PARALLEL_SECONDS:
            executor = SERIAL
        else:
            task_size = math.ceil(len(batches) / executor.process_count)
    tasks = list(batched(batches, task_size, strict=False))
    return [*results, *chain.from_iterable(map_tasks(partial(_compute_batches, compute), tasks, executor, label))]


def _compute_batches[Batch, Result](compute: Callable[[Batch], list[Result]], batches: Sequence[Batch]) -> list[Result]:
    return [result for batch in batches for result in compute(batch)]
