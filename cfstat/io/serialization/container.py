"""The file layout: a header line with the format version and checksum, then gzip of a JSON line and array bytes."""

import gzip
import hashlib
import io
import re
import zlib
from typing import BinaryIO

from cfstat.core.errors import DataError
from cfstat.limits import MAX_SAVED_BYTES

FORMAT_VERSION = 2
MAX_JSON_BYTES = MAX_SAVED_BYTES // 8  # parsed JSON takes many times its length in memory
_HEADER_PATTERN = re.compile(rb"cfstat ([1-9]\d*) (.*)", re.DOTALL)
_READ_BLOCK_BYTES = 2**20


def pack_file(json_bytes: bytes, array_bytes: bytes) -> bytes:
    """Return the file contents for `json_bytes` and `array_bytes`. Raise DataError if they exceed the size limits."""
    if len(json_bytes) >= MAX_JSON_BYTES or len(json_bytes) + len(array_bytes) >= MAX_SAVED_BYTES:
        raise DataError(f"Cannot save the object: {_format_size_error()}")
    body = gzip.compress(json_bytes + b"\n" + array_bytes, compresslevel=6, mtime=0)
    return b"cfstat %d " % FORMAT_VERSION + _compute_checksum(body) + body


def unpack_file(file: BinaryIO) -> tuple[int, bytes, bytes]:
    """Verify the header and checksum of `file`, and return its format version, JSON bytes and array bytes."""
    header = _HEADER_PATTERN.fullmatch(file.readline(200))
    if header is None:
        raise DataError(
            "it is not a fit, policy or history saved by cfstat; expected the header 'cfstat <format> ...'."
        )
    if int(header[1]) > FORMAT_VERSION:
        raise DataError(
            f"it has format {int(header[1])}, newer than this cfstat reads ({FORMAT_VERSION}). Upgrade cfstat."
        )
    body = _read_limited(file, MAX_SAVED_BYTES)
    if header[2] != _compute_checksum(body):
        raise DataError("its checksum does not match, so it was truncated or modified. Copy it or save it again.")
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(body)) as content:
            json_bytes = content.readline(MAX_JSON_BYTES + 1)
            if len(json_bytes) > MAX_JSON_BYTES:
                raise DataError(_format_size_error())
            array_bytes = _read_limited(content, MAX_SAVED_BYTES - len(json_bytes))
            return int(header[1]), json_bytes.removesuffix(b"\n"), array_bytes
    except OSError, EOFError, zlib.error:
        raise DataError("its contents are damaged and cannot be decompressed as gzip.") from None


def _compute_checksum(body: bytes) -> bytes:
    """Return the header's checksum field for `body`, including the newline."""
    return f"sha256:{hashlib.sha256(body).hexdigest()}\n".encode()


def _read_limited(file: BinaryIO | gzip.GzipFile, max_bytes: int) -> bytes:
    """Read the rest of `file`, raising DataError once it exceeds `max_bytes`."""
    content = io.BytesIO()
    while block := file.read(_READ_BLOCK_BYTES):
        if content.tell() + len(block) > max_bytes:
            raise DataError(_format_size_error())
        content.write(block)
    return content.getvalue()


def _format_size_error() -> str:
    return (
        f"its uncompressed size exceeds the limit of {MAX_SAVED_BYTES >> 20} MiB ({MAX_JSON_BYTES >> 20} MiB of JSON)."
    )
