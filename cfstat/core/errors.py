"""Exception and warning types, and validation of scalar arguments."""

import os
import warnings
from collections.abc import Iterable
from numbers import Integral, Real

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep


class DataError(ValueError):
    """Raised for invalid input. The message names the cause and the correction."""


class FormulaError(DataError):
    """Raised for an invalid formula or rule. The message gives the correct syntax where one exists."""


class CfstatWarning(UserWarning):
    """Issued when a result was computed but may be unreliable."""


def emit_warning(message: str) -> None:
    """Issue `message` as a CfstatWarning, attributed to the first stack frame outside the package."""
    warnings.warn(message, CfstatWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


def format_list(items: Iterable[object], max_items: int = 5) -> str:
    """Format the first `max_items` of `items` for a message, with strings quoted and the remainder counted."""
    texts = [repr(str(item)) if isinstance(item, str) else str(item) for item in items]
    suffix = f" and {len(texts) - max_items:,} more" if len(texts) > max_items else ""
    return ", ".join(texts[:max_items]) + suffix


def require_choice(name: str, value: object, choices: Iterable[str]) -> None:
    """Raise DataError unless `value`, the argument `name`, is one of `choices`."""
    options = list(choices)
    if not isinstance(value, str) or value not in options:
        raise DataError(f"{name}={value!r} is not known. Use one of {format_list(options, len(options))}.")


def require_count(name: str, value: object, minimum: int = 1) -> None:
    """Raise DataError unless `value`, the argument `name`, is an integer greater than or equal to `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise DataError(f"{name}={value!r} must be a whole number, at least {minimum}.")


def require_proportion(name: str, value: object, *, zero: bool = False, one: bool = False) -> None:
    """Raise DataError unless `value`, the argument `name`, is in (0, 1). `zero` and `one` include the endpoints."""
    if not isinstance(value, Real) or not (0 < float(value) < 1 or (zero and value == 0) or (one and value == 1)):
        raise DataError(f"{name}={value!r} must lie in {'[' if zero else '('}0, 1{']' if one else ')'}.")
