"""Classification of files by kind, so that an output replaces only a file of the same kind."""

import re

SAVED_FILE, HTML_FILE, JSON_FILE, TABLE_FILE = "a saved fit or policy", "a page", "JSON", "a table"
HEADER_BYTES = 256  # number of leading bytes that identify a file

_CONTENT_PATTERNS = {SAVED_FILE: rb"cfstat \d+ ", HTML_FILE: rb"\s*<(!doctype html|html)", JSON_FILE: rb'\s*\{\s*"'}
_SUFFIX_PATTERNS = {
    SAVED_FILE: "cfstat",
    HTML_FILE: "html?",
    JSON_FILE: "json",
    TABLE_FILE: r"[ct]sv(\.gz)?|xls[xm]?|parquet|dta|rds|rda|rdata|z?sav|sas7bdat|xpt",
}


def detect_file_type(head: bytes, name: str) -> str | None:
    """Return the kind of a file from its leading bytes `head`, or else from its `name`; None if neither matches."""
    by_content = (kind for kind, pattern in _CONTENT_PATTERNS.items() if re.match(pattern, head, re.IGNORECASE))
    by_name = (kind for kind, pattern in _SUFFIX_PATTERNS.items() if re.search(rf"\.({pattern})$", name, re.IGNORECASE))
    return next(by_content, None) or next(by_name, None)
