"""Convert a nested description to and from JSON plus raw array bytes. JSON has no binary arrays, NaN or infinity."""

import json
import math
from typing import Any

import numpy as np

from cfstat.core.errors import DataError
from cfstat.data.trajectories import Array

_DTYPES = ("|b1", "|i1", "|u1", "<i2", "<u2", "<i4", "<u4", "<i8", "<u8", "<f4", "<f8")
# an empty array occupies no bytes, so the file size does not bound its other axes
_MAX_EMPTY_AXIS_LENGTH = 1_000_000


def extract_arrays(description: dict[str, Any]) -> tuple[bytes, bytes]:
    """Return `description` as one line of JSON, and the concatenated bytes of the arrays that it references."""
    array_headers: list[dict[str, Any]] = []
    buffers: list[bytes] = []

    def encode_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: encode_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [encode_value(item) for item in value]
        if isinstance(value, np.ndarray):
            # Preserve the memory order, because it affects rounding in matrix products.
            order: Any = "F" if value.ndim > 1 and value.strides[0] < value.strides[-1] else "C"
            dtype = value.dtype.newbyteorder("<")
            array_headers.append({"dtype": dtype.str, "shape": value.shape, "order": order})
            buffers.append(value.astype(dtype, copy=False).tobytes(order))
            return {"array": len(array_headers) - 1}
        value = value.item() if isinstance(value, np.generic) else value
        return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value

    json_text = json.dumps(
        encode_value(description) | {"arrays": array_headers}, separators=(",", ":"), allow_nan=False
    )
    return json_text.encode(), b"".join(buffers)


def restore_arrays(json_bytes: bytes, array_bytes: bytes) -> dict[str, Any]:
    """Invert `extract_arrays`: parse `json_bytes` and resolve its array references from `array_bytes`."""
    description = json.loads(json_bytes)
    arrays = _decode_arrays(description.pop("arrays"), array_bytes)

    def decode_value(value: Any) -> Any:
        if isinstance(value, list):
            return [decode_value(item) for item in value]
        if not isinstance(value, dict):
            return value
        if value.keys() == {"array"}:
            return get_entry(arrays, value["array"])
        if value.keys() == {"float"}:
            return float(value["float"])
        return {key: decode_value(item) for key, item in value.items()}

    return dict(decode_value(description))


def get_entry(entries: list[Any], index: Any) -> Any:
    """Return `entries[index]`, raising DataError unless the untrusted `index` is an integer in range."""
    if type(index) is not int or not 0 <= index < len(entries):
        raise DataError(f"Invalid reference {index!r:.60}; expected an integer index below {len(entries)}.")
    return entries[index]


def _decode_arrays(array_headers: list[dict[str, Any]], array_bytes: bytes) -> list[Array]:
    """Decode one array from `array_bytes` for each of `array_headers`, which give its dtype, shape and order."""
    arrays = []
    offset = 0
    for header in array_headers:
        dtype = header["dtype"]
        shape = header["shape"]
        is_valid_shape = len(shape) <= 8 and all(type(length) is int and length >= 0 for length in shape)
        if dtype not in _DTYPES or not is_valid_shape or (0 in shape and max(shape) > _MAX_EMPTY_AXIS_LENGTH):
            raise DataError(
                f"Invalid array: dtype={dtype!r:.60}, shape={shape!r:.60}; expected a dtype in {_DTYPES} and at most "
                f"8 axes of non-negative length (at most {_MAX_EMPTY_AXIS_LENGTH:,} for an empty array)."
            )
        flat = np.frombuffer(array_bytes, dtype, math.prod(shape), offset)
        arrays.append(flat.astype(flat.dtype.newbyteorder("=")).reshape(shape, order=header["order"]))
        offset += flat.nbytes
    if offset != len(array_bytes):
        raise DataError(f"The array data have {len(array_bytes):,} bytes; expected {offset:,}.")
    return arrays
