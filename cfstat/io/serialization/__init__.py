"""Save and load transition fits, policies and histories."""

import os
from pathlib import Path

import numpy as np

from cfstat.core.errors import DataError
from cfstat.io.file_types import SAVED_FILE
from cfstat.io.serialization import arrays, container
from cfstat.io.serialization.format import SavedObject, UnsupportedFileError, deserialise_objects, serialise_object
from cfstat.io.serialization.migrations import migrate_format_1
from cfstat.io.serialization.validation import validate_objects
from cfstat.io.writers import StrPath, check_writable, write_atomically
from cfstat.policies import History

__all__ = ["load", "save"]


def save(obj: SavedObject, path: StrPath) -> None:
    """Write `obj` atomically to `path`, as one file of JSON and binary arrays.

    A saved fit or policy contains no training rows. A saved `History` contains person ids and states, so its file is
    readable only by the owner.

    Parameters
    ----------
    obj : TransitionFit, Policy or History
    path : str or path
        The conventional suffix is ``.cfstat``.

    Raises
    ------
    DataError
        If the path cannot be written, or `obj` depends on user code: a `Preprocessor`, a scikit-learn regressor, or any
        `Learner` other than `NN`. Use pickle for those.

    Examples
    --------
    >>> import cfstat, tempfile
    >>> trial = cfstat.simulate(cfstat.linear_design(), people=200, seed=0)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     cfstat.save(cfstat.fit_policy(trial), f"{directory}/policy.cfstat")
    ...     cfstat.load(f"{directory}/policy.cfstat").method
    'fair'
    """
    if not isinstance(obj, SavedObject):
        raise DataError(
            f"save(obj, path) expects obj to be a TransitionFit, Policy or History, not {type(obj).__name__}."
        )
    json_bytes, array_bytes = arrays.extract_arrays(serialise_object(obj))
    payload = container.pack_file(json_bytes, array_bytes)
    _deserialise_contents(
        container.FORMAT_VERSION,
        json_bytes,
        array_bytes,
        f"Cannot save this {type(obj).__name__}: it would not load again",
    )
    (_write_owner_only if isinstance(obj, History) else write_atomically)(path, payload)


def _write_owner_only(path: StrPath, payload: bytes) -> None:
    """Write `payload` to `path` with mode 0600.

    A replaced file passes on its permissions, so they are restricted before any data are written.
    """
    check_writable(path, SAVED_FILE)
    target = Path(os.path.realpath(os.path.expanduser(path)))
    is_new = not os.path.exists(os.path.expanduser(path))
    try:
        if is_new:
            target.touch(0o600)
        elif target.is_file():
            target.chmod(0o600)
        write_atomically(path, payload)
    except OSError as error:
        raise DataError(f"Cannot write {os.fspath(path)!r} with owner-only permissions: {error.strerror}.") from error
    finally:
        if is_new and target.exists() and not target.stat().st_size:
            target.unlink()


def load(path: StrPath) -> SavedObject:
    """Read the file at `path`, written by `save` in this or an earlier version, without executing code from it.

    Parameters
    ----------
    path : str or path

    Returns
    -------
    TransitionFit, Policy or History

    Raises
    ------
    DataError
        If the file is truncated, modified, inconsistent, over the size limit, or in a newer format.

    Examples
    --------
    >>> import cfstat, tempfile
    >>> trial = cfstat.simulate(cfstat.linear_design(), people=200, seed=0)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     cfstat.save(cfstat.fit_transitions("~ state * z", trial), f"{directory}/fit.cfstat")
    ...     cfstat.load(f"{directory}/fit.cfstat").formulas
    ['lead(state) ~ state * z', 'reward ~ state * z']
    """
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise DataError(f"load() expects path to be a str or PathLike without NUL bytes; got {type(path).__name__}.")
    error_prefix = f"Cannot load {os.fspath(path)!r}"
    try:
        with open(os.path.expanduser(path), "rb") as file:
            contents = container.unpack_file(file)
    except OSError as error:
        raise DataError(f"{error_prefix}: {error.strerror}.") from error
    except DataError as error:
        raise DataError(f"{error_prefix}: {error}") from None
    try:
        return _deserialise_contents(*contents, f"{error_prefix}: its contents are damaged")
    except UnsupportedFileError as error:
        raise DataError(f"{error_prefix}: {error}") from None


def _deserialise_contents(version: int, json_bytes: bytes, array_bytes: bytes, error_prefix: str) -> SavedObject:
    """Rebuild and validate the object stored in format `version`. Error messages start with `error_prefix`."""
    try:
        with np.errstate(all="ignore"):
            description = arrays.restore_arrays(json_bytes, array_bytes)
            return validate_objects(deserialise_objects(migrate_format_1(description) if version == 1 else description))
    except UnsupportedFileError:
        raise
    except DataError as error:
        raise DataError(f"{error_prefix}. {error}") from None
    except Exception as error:  # inconsistent components can raise any NumPy or pandas exception
        raise DataError(f"{error_prefix}. Validating its components raised {type(error).__name__}.") from error
