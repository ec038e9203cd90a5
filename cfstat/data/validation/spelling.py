"""Detection of inconsistently spelled labels, and of missing values that were converted to strings."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from cfstat.core.errors import DataError, format_list
from cfstat.data.schema import Label

MISSING_VALUE_TEXTS = ("nan", "NaN", "NAN", "<NA>", "NaT")  # results of str() on missing values


def reject_misspelled_labels(name: str, labels: Iterable[Label], real: tuple[Label, ...]) -> None:
    """Raise DataError if `labels` of the column `name` include spelling variants or "nan", unless listed in `real`."""
    spellings = defaultdict(list)
    for label in dict.fromkeys(labels):
        if isinstance(label, str):
            if label.strip() in MISSING_VALUE_TEXTS and label not in real:
                raise DataError(
                    f"Column {name!r} holds the text {label!r}, which is the string form of a missing value. "
                    f"Give Panel na={label!r} to make it blank, or real={label!r} if it is a label."
                )
            spellings[" ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".")].append(label)
    for variants in spellings.values():
        if sum(label not in real for label in variants) > 1:
            raise DataError(
                f"Column {name!r} holds {format_list(variants)}, which differ only by case, spaces, "
                "Unicode form or a final period. Normalize them, as with .str.strip().str.lower(), "
                f"or give Panel real={ {name: variants} } if they are different labels."
            )


def reject_inconsistent_ids(name: str, ids: tuple[Label, ...]) -> None:
    """Raise DataError if `ids` differ only by whitespace, which splits a person, or include "nan", which merges people.

    Ids that differ by case are distinct.
    """
    texts = [label for label in ids if isinstance(label, str)]
    id_by_stripped_text: dict[str, str] = {}
    for text in texts:
        if text.strip() in MISSING_VALUE_TEXTS:
            raise DataError(f"Column {name!r} holds the text {text!r}, a missing value. Each row needs an id.")
        if (other := id_by_stripped_text.setdefault(text.strip(), text)) != text:
            raise DataError(
                f"Column {name!r} holds {format_list([other, text])}, which differ only by spaces. Use .str.strip()."
            )
