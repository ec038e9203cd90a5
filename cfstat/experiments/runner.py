"""Run independent tasks locally or on a Dask cluster, with checkpoints for resuming after an interruption."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import pandas as pd
lazy from threadpoolctl import threadpool_limits

from cfstat import __version__
from cfstat.core.errors import DataError, format_list
from cfstat.core.parallel import Executor, map_tasks
from cfstat.io.writers import StrPath, write_atomically


def run_tasks(
    work: Callable[[Any], Any],
    tasks: Sequence[Any],
    *,
    n_jobs: int = 1,
    checkpoint: StrPath | None = None,
    scheduler: Any = None,
    label: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> list[Any]:
    """Return ``[work(task) for task in tasks]``, running each task on one thread.

    Parameters
    ----------
    work : callable
        Returns JSON-serializable values or their NumPy equivalents; results are round-tripped through JSON. None marks
        a skipped task and is not checkpointed.
    tasks : sequence
        Numbers, strings, or tuples and dicts of them. A task is keyed by its content, so more can be added later.
    n_jobs : int
        The number of local workers.
    checkpoint : path, optional
        A directory that stores each result. Tasks with a stored result are skipped.
    scheduler : str or dask.distributed.Client, optional
        A Dask scheduler's address, or a client. Its workers then do all the work.
    label : str, optional
        The label of the progress bar.
    settings : dict, optional
        Everything except the tasks that determines the results; by default the code and bound arguments of `work`.
        A checkpoint created with other settings raises DataError.

    Examples
    --------
    >>> run_tasks(abs, [-1, 2])
    [1, 2]
    """
    directory = (
        None if checkpoint is None else _open_checkpoint(checkpoint, {"work": work} if settings is None else settings)
    )
    result_paths = [
        None if directory is None else directory / f"{_compute_digest(_serialize_stably(task).encode())}.json"
        for task in tasks
    ]
    results = [
        _read_json(result_path) if result_path is not None and result_path.exists() else None
        for result_path in result_paths
    ]
    pending_indices = [index for index, result in enumerate(results) if result is None]
    with Executor(n_jobs, scheduler).connect() as executor, threadpool_limits(1):
        new_results = map_tasks(work, [tasks[index] for index in pending_indices], executor, label)
        for result, index in zip(new_results, pending_indices):
            text = json.dumps(result, default=lambda value: value.tolist())
            if (result_path := result_paths[index]) is not None and result is not None:
                write_atomically(result_path, text.encode())
            results[index] = json.loads(text)
    return results


def _open_checkpoint(checkpoint: StrPath, settings: Mapping[str, Any]) -> Path:
    """Create the directory `checkpoint`, or verify that it was created with `settings`, and return its path."""
    directory = Path(checkpoint).expanduser()
    settings_path = directory / "cfstat-checkpoint.json"
    current_settings = {
        name: _serialize_stably(value) for name, value in {"cfstat version": __version__, **settings}.items()
    }
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(f"Cannot use {str(directory)!r} as a checkpoint directory: {error.strerror}.") from error
    if not settings_path.exists():
        if any(re.fullmatch("[0-9a-f]{32}", path.stem) for path in directory.glob("*.json")):
            raise DataError(
                f"The checkpoint {str(directory)!r} has results but no {settings_path.name}. Use another directory."
            )
        write_atomically(settings_path, json.dumps(current_settings, indent=1).encode())
    saved_settings = _read_json(settings_path)
    if changed_names := [
        name for name in current_settings | saved_settings if saved_settings.get(name) != current_settings.get(name)
    ]:
        raise DataError(
            f"The checkpoint {str(directory)!r} was created with other settings: {format_list(changed_names)}. "
            "Use the same settings, or another directory."
        )
    return directory


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise DataError(f"The checkpoint file {str(path)!r} cannot be read. Delete it, and run again.") from error


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _serialize_stably(value: Any, ancestors: tuple[Any, ...] = ()) -> str:
    """Return a representation of `value` that is identical across processes; `ancestors` detects cycles.

    A function is represented by its code, defaults and closure, but not by its globals.
    """
    if any(value is ancestor for ancestor in ancestors):
        return "..."
    serialize = partial(_serialize_stably, ancestors=(*ancestors, value))
    if isinstance(value, partial):
        return serialize((value.func, value.args, value.keywords))
    if isinstance(value, FunctionType):
        closure_values = [cell.cell_contents for cell in value.__closure__ or ()]
        return serialize((value.__code__, value.__defaults__, value.__kwdefaults__, closure_values))
    if isinstance(value, CodeType):
        return _compute_digest(value.co_code + serialize((value.co_consts, value.co_names)).encode())
    if isinstance(value, Mapping):
        return serialize(list(value.items()))
    if isinstance(value, set | frozenset):
        return repr(sorted(map(serialize, value)))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(serialize, value))}]"
    if isinstance(value, pd.DataFrame | pd.Series):
        return _compute_digest(value.to_csv().encode())
    if isinstance(value, np.ndarray | np.generic):
        return serialize(value.tolist())
    if not isinstance(value, type) and hasattr(value, "__dict__") and " at 0x" in repr(value):
        return serialize((type(value).__name__, vars(value)))
    return repr(value)
