"""A one-line progress display for long calls in a terminal or notebook."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import wraps
from typing import Any

lazy from tqdm import tqdm

_DISPLAY_DELAY_SECONDS = 2.0
_REFRESH_INTERVAL_SECONDS = 0.25
_ACTIVE_BAR: ContextVar[Any] = ContextVar("progress_bar", default=None)


def show_progress[**Arguments, Outcome](
    label: str,
) -> Callable[[Callable[Arguments, Outcome]], Callable[Arguments, Outcome]]:
    """Return a decorator that displays `label`, the elapsed time and any inner loop's count while the function runs.

    A nested decorated call reuses the outer display.
    """

    def decorator(function: Callable[Arguments, Outcome]) -> Callable[Arguments, Outcome]:
        @wraps(function)
        def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Outcome:
            if _ACTIVE_BAR.get() is not None or not _is_interactive():
                return function(*args, **kwargs)
            progress_bar = _create_bar(None, label, bar_format="{desc}: {elapsed}{postfix}", miniters=0)
            stop_event = threading.Event()
            refresh_thread = threading.Thread(
                target=_refresh_until_stopped, args=(progress_bar, stop_event), daemon=True
            )
            token = _ACTIVE_BAR.set(progress_bar)
            refresh_thread.start()
            try:
                return function(*args, **kwargs)
            finally:
                stop_event.set()
                refresh_thread.join()
                progress_bar.close()
                _ACTIVE_BAR.reset(token)

        return wrapper

    return decorator


def track_progress[Outcome](items: Iterable[Outcome], total: int, label: str) -> Iterator[Outcome]:
    """Yield `items`, reporting progress out of `total` under `label` on the active bar, or on a new one."""
    if (progress_bar := _ACTIVE_BAR.get()) is None:
        yield from _create_bar(items, label, total=total) if _is_interactive() else items
        return
    for completed_count, item in enumerate(items, 1):
        progress_bar.set_postfix_str(
            f"{label} {completed_count}/{total}" if completed_count < total else "", refresh=False
        )
        yield item


def _is_interactive() -> bool:
    """Return True in the main process of a terminal or notebook session."""
    is_notebook = "ipykernel" in sys.modules and "QUARTO_FIG_WIDTH" not in os.environ  # Quarto would print each update
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    return (is_notebook or is_terminal) and multiprocessing.current_process().name == "MainProcess"


def _create_bar(items: Iterable[Any] | None, label: str, **options: Any) -> Any:
    return tqdm(items, desc=label, leave=False, delay=_DISPLAY_DELAY_SECONDS, **options)


def _refresh_until_stopped(progress_bar: Any, stop_event: threading.Event) -> None:
    """Refresh the elapsed time on `progress_bar` until `stop_event` is set."""
    while not stop_event.wait(_REFRESH_INTERVAL_SECONDS):
        progress_bar.update(0)
