"""Time columns that hold visit names."""

import re
from itertools import pairwise

import pandas as pd

from cfstat.core.errors import DataError, format_list
from cfstat.data.columns import factorize_column, map_codes
from cfstat.data.time_index import get_visit_names


def drop_unused_visits(column: pd.Series) -> pd.Series:
    """Remove from the time `column` each unused category between two used ones, which would be a gap for everyone."""
    if not (names := get_visit_names(column)):
        return column
    _reject_alphabetical_order(str(column.name), names)
    used_codes = set(column.cat.codes.unique().tolist()) - {-1}
    unused_codes = [
        code for code in range(min(used_codes, default=0), max(used_codes, default=0)) if code not in used_codes
    ]
    return column.cat.remove_categories(column.cat.categories[unused_codes])


def _reject_alphabetical_order(column_name: str, names: tuple[str, ...]) -> None:
    """Raise DataError if `names` are in the default order of pandas and R, in which "week 10" precedes "week 2"."""
    matches = [match for name in names if (match := re.fullmatch(r"(\D*)(\d+)(\D*)", name))]
    if list(names) == sorted(names):
        for earlier, later in pairwise(matches):
            if (
                (earlier[1], earlier[3]) == (later[1], later[3])
                and int(earlier[2]) > int(later[2])
                and not earlier[1].endswith("-")
            ):
                raise DataError(
                    f"Column {column_name!r} puts {earlier[0]!r} before {later[0]!r}, which is alphabetical order; "
                    "expected the categories of the Categorical in chronological order."
                )


def apply_fitted_visit_order(column: pd.Series, names: tuple[str, ...]) -> pd.Series:
    """Convert `column`, of any dtype, to an ordered Categorical whose categories are the fitted visit `names`."""
    codes, labels = factorize_column(column)
    # TimeIndex.decode_times labels simulated steps after the last visit as "week 12 + 1", "week 12 + 2", ...
    suffix_matches = [re.fullmatch(re.escape(names[-1]) + r" \+ (\d{1,4})", str(label)) for label in labels]
    extra_step_count = max((int(match[1]) for match in suffix_matches if match), default=0)
    categories = [*names, *(f"{names[-1]} + {step + 1}" for step in range(extra_step_count))]
    if unknown_labels := [label for label in labels if str(label) not in categories]:
        raise DataError(
            f"Column {column.name!r} holds {format_list(unknown_labels)}, but the fitted data had the visits "
            f"{format_list(names, 10)}."
        )
    visit_codes = map_codes(codes, [categories.index(str(label)) for label in labels])
    return pd.Series(
        pd.Categorical.from_codes(visit_codes, categories, ordered=True), index=column.index, name=column.name
    )
