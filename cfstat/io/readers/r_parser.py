"""Extensions to rdata's parser for ordinary R workspaces.

This is the only module that uses rdata's private names. The tests of the R fixtures cover each use.
"""

import bz2
import gzip
import lzma
import warnings
from compression import zstd
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rdata.parser import DEFAULT_ALTREP_MAP, RData, RObject, parse_data
from rdata.parser._parser import BYTECODE_SPECIAL_SET, parse_r_object_info
from rdata.parser._xdr import ParserXDR

# Type codes in R's serialization format, stored in the low byte of an object's flags.
CHAR, RAW, PACKAGE, BASE_NAMESPACE, UNBOUND, NULL = 9, 24, 248, 250, 252, 254
HAS_ATTRIBUTES = 1 << 9
BYTECODE_TYPES = {type_code.value for type_code in BYTECODE_SPECIAL_SET}  # types that are serialized without flags
COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZ": bz2, b"\xfd7": lzma, b"\x28\xb5": zstd}
_FIXED_NOTATION_SCIPEN = 100  # value of R's option scipen at which no integer is printed in scientific notation


def parse_r_file(path: Path) -> RData:
    """Decompress and parse the .rds or .RData file `path`."""
    data = path.read_bytes()
    if data[:2] in COMPRESSIONS:
        data = COMPRESSIONS[data[:2]].decompress(data)
    expanders = {
        **DEFAULT_ALTREP_MAP,
        b"compact_intseq": partial(_expand_sequence, b"compact_intseq"),
        b"compact_realseq": partial(_expand_sequence, b"compact_realseq"),
        b"deferred_string": _expand_deferred_string,
        b"wrap_list": DEFAULT_ALTREP_MAP[b"wrap_real"],
    }
    offset = 5 if data.startswith(b"RDX") else 0
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="rdata")  # they concern the suffix, or objects other than tables
        if not data.startswith(b"X\n", offset):  # saved with ascii=TRUE
            return parse_data(data, altrep_constructor_dict=expanders)
        parser = WorkspaceParser(memoryview(data)[offset + 2 :], expand_altrep=True, altrep_constructor_dict=expanders)
        parser.strings = {}
        parsed = parser.parse_all()
    parser.check_complete()
    return parsed


class WorkspaceParser(ParserXDR):
    """XDR parser that skips the types that rdata rejects, which occur in a glm, a function or a raw vector."""

    strings: dict[tuple[int, bytes | None], RObject]

    def parse_R_object(
        self, reference_list: Any = None, bytecode_rep_list: Any = None, info_int: int | None = None
    ) -> RObject:
        if info_int in BYTECODE_TYPES:
            return super().parse_R_object(reference_list, bytecode_rep_list, info_int)
        offset = self.file.tell()
        flags = self.parse_int()
        type_code = flags & 255
        if type_code == CHAR:
            return self._parse_interned_string(flags)
        if type_code not in (RAW, PACKAGE, BASE_NAMESPACE, UNBOUND):
            self.file.seek(offset)
            return super().parse_R_object(reference_list, bytecode_rep_list, info_int)
        null_object = RObject(parse_r_object_info(NULL), None, None)
        if type_code == RAW:
            self.parse_string(self.parse_int())
            if flags & HAS_ATTRIBUTES:
                self.parse_R_object(reference_list, bytecode_rep_list)
        elif type_code == PACKAGE:
            self.parse_int()
            self._parse_vector_value(reference_list, bytecode_rep_list)
            reference_list.append(null_object)
        return null_object

    def parse_int(self) -> int:
        if len(data := self.file.read(4)) < 4:
            raise ValueError("unexpected end of file")
        return int.from_bytes(data, "big", signed=True)

    def _parse_interned_string(self, flags: int) -> RObject:
        """Parse a string with `flags`. Equal strings share one object, since columns repeat few distinct values."""
        length = self.parse_int()
        key = flags, None if length < 0 else self.parse_string(length)
        if key not in self.strings:
            self.strings[key] = RObject(parse_r_object_info(flags), key[1], None)
        return self.strings[key]


def _expand_sequence(name: bytes, state: RObject) -> tuple[Any, Any]:
    """Expand the compact sequence of ALTREP class `name`. rdata drops the last two values of a descending one."""
    info, values = DEFAULT_ALTREP_MAP[name](state)
    length, offset, step = state.value
    return info, (offset + step * np.arange(int(length))).astype(values.dtype)


def _expand_deferred_string(state: RObject) -> tuple[Any, Any]:
    """Expand R's deferred `as.character` of numbers. rdata formats NA as text, and integers as doubles."""
    source, scipen = state.value
    numbers = np.ma.filled(source.value.astype(float), np.nan)
    rounded = np.array([float(f"{number:.15g}") for number in numbers])  # R prints 15 significant digits
    if source.info.type.name == "INT":
        scipen = replace(scipen, value=_FIXED_NOTATION_SCIPEN)
    info, chars = DEFAULT_ALTREP_MAP[b"deferred_string"](replace(state, value=(replace(source, value=rounded), scipen)))
    return info, [replace(char, value=None) if np.isnan(number) else char for char, number in zip(chars, numbers)]
