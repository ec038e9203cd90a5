"""The support of a response, as declared by the user or inferred from its column."""

from dataclasses import dataclass
from numbers import Real

import numpy as np
import pandas as pd

from cfstat import tuning
from cfstat.core.errors import DataError, require_choice
from cfstat.data.schema import Variable
from cfstat.data.trajectories import Array

DeclaredType = str | tuple[float | None, float | None]


@dataclass(frozen=True)
class ResponseType:
    family: str = "continuous"  # or "ordered", "categorical"
    low: float | None = None
    high: float | None = None
    is_integer: bool = False

    def clip_to_support(self, values: Array) -> Array:
        if self.low is not None or self.high is not None:
            values = np.clip(values, self.low, self.high)
        return np.round(values) if self.is_integer else values


def has_few_values(values: Array) -> bool:
    """Return True if `values` has few enough distinct values to estimate a parameter for each."""
    return len(pd.unique(values)) <= max(2, min(tuning.MAX_DISCRETE_VALUES, len(values) / tuning.ROWS_PER_COLUMN))


def has_boundary_mass(values: Array) -> bool:
    """Return True if at least BOUNDARY_MASS_SHARE of `values` equal their minimum, or their maximum."""
    boundary_count = max((values == values.min()).sum(), (values == values.max()).sum())
    return bool(boundary_count >= max(tuning.BOUNDARY_MASS_SHARE * len(values), tuning.MIN_PATTERN_ROWS))


def is_discrete(values: Array) -> bool:
    """Return True if `values` has few distinct values, mass at a boundary, or an interior point mass.

    A point mass must be 3 times as frequent as the other common values, which distinguishes it from rounding.
    """
    counts = np.sort(np.unique(values, return_counts=True)[1])
    has_point_mass = counts[-1] >= max(
        tuning.POINT_MASS_SHARE * len(values), tuning.MIN_PATTERN_ROWS, 3 * int(counts[-tuning.MIN_PATTERN_ROWS :][0])
    )
    return bool(has_point_mass) or has_few_values(values) or has_boundary_mass(values)


def infer_response_type(variable: Variable, column: Array, declared_type: DeclaredType | None) -> ResponseType:
    """Return the type of `variable` from `declared_type` or, if that is None, from `column`."""
    values = column[~np.isnan(column)]
    if variable.labels is not None:
        if declared_type not in (None, "categorical" if variable.is_nominal else "ordinal", "binary"):
            raise DataError(
                f"{variable.name!r} holds labels, so its dtype decides its kind, not {declared_type!r}. "
                "Make it an ordered Categorical if the labels have an order."
            )
        return ResponseType(
            "categorical" if variable.is_nominal else "ordered", 0.0, len(variable.labels) - 1.0, is_integer=True
        )
    if not len(values) or declared_type == "continuous":
        return ResponseType()
    low = float(values.min())
    high = float(values.max())
    is_integer = bool((values == np.round(values)).all())
    if declared_type is None:
        if is_discrete(values):
            return ResponseType("ordered", low, high, is_integer)
        # A proportion, score or percentage whose maximum is close to 1, 10 or 100 is bounded by that value.
        upper_bound = next(
            (
                scale_maximum
                for scale_maximum in (1.0, 10.0, 100.0)
                if low >= 0 and 1 - tuning.BOUNDARY_MASS_SHARE / 2 <= high / scale_maximum <= 1
            ),
            None,
        )
        return ResponseType("continuous", 0.0 if low >= 0 else None, upper_bound, is_integer)
    if not isinstance(declared_type, str):
        lower_bound, upper_bound = _parse_bounds(variable.name, declared_type, low, high)
        return ResponseType("ordered" if is_discrete(values) else "continuous", lower_bound, upper_bound, is_integer)
    require_choice(
        f"kinds[{variable.name!r}]", declared_type, ("continuous", "binary", "ordinal", "count", "categorical")
    )
    if declared_type == "categorical":
        raise DataError(f"{variable.name!r} holds numbers. To treat them as labels, use .astype('category').")
    if declared_type == "binary" and (distinct_count := len(np.unique(values))) > 2:
        raise DataError(f"{variable.name!r} is declared binary but has {distinct_count} distinct values.")
    if declared_type == "count" and (low < 0 or not is_integer):
        raise DataError(f"{variable.name!r} is declared a count but has negative or fractional values.")
    return ResponseType("ordered", low, high, is_integer)


def _parse_bounds(name: str, bounds: object, low: float, high: float) -> tuple[float | None, float | None]:
    """Return `bounds` as floats; raise DataError unless they contain the observed range `low` to `high`."""
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    if not is_pair or not all(limit is None or isinstance(limit, Real) for limit in bounds):  # type: ignore[attr-defined]
        raise DataError(f"kinds[{name!r}]={bounds!r} must be the name of a kind or a pair of bounds such as (0, 10).")
    lower_bound, upper_bound = (None if limit is None else float(limit) for limit in bounds)  # type: ignore[attr-defined]
    if (lower_bound is not None and low < lower_bound) or (upper_bound is not None and high > upper_bound):
        raise DataError(f"{name!r} runs from {low:g} to {high:g}, outside its declared bounds {bounds!r}.")
    return lower_bound, upper_bound
