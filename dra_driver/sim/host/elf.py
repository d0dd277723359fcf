"""The smallest x86-64 shared object that a dynamic loader and `ldconfig` accept."""

import struct

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_TAG = struct.Struct("<qQ")
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT, _DT_SONAME = 0, 4, 5, 6, 10, 11, 14
_ET_DYN, _EM_X86_64, _READ_WRITE = 3, 62, 6


def shared_object(soname: str) -> bytes:
    """One segment, mapped at 0 so that addresses are offsets, with a name and no symbols."""
    hash_table = struct.pack("<4I", 1, 1, 0, 0)
    null_symbol = bytes(24)
    strings = b"\0" + soname.encode() + b"\0"

    hash_at = _HEADER.size + 3 * _SEGMENT.size
    symbols_at = hash_at + len(hash_table)
    dynamic_at = symbols_at + len(null_symbol)
    strings_at = dynamic_at + 7 * _TAG.size
    size = strings_at + len(strings)

    tags = {
        _DT_SONAME: 1,
        _DT_HASH: hash_at,
        _DT_STRTAB: strings_at,
        _DT_SYMTAB: symbols_at,
        _DT_STRSZ: len(strings),
        _DT_SYMENT: len(null_symbol),
        _DT_NULL: 0,
    }
    dynamic = b"".join(_TAG.pack(*tag) for tag in tags.items())
    ident = b"\x7fELF\x02\x01\x01"
    return b"".join(
        [
            _HEADER.pack(
                ident, _ET_DYN, _EM_X86_64, 1, 0, _HEADER.size, 0, 0, _HEADER.size, _SEGMENT.size, 3, 64, 0, 0
            ),
            _segment(_PT_LOAD, 0, size, 0x1000),
            _segment(_PT_DYNAMIC, dynamic_at, len(dynamic), 8),
            _segment(_PT_GNU_STACK, 0, 0, 16),
            hash_table,
            null_symbol,
            dynamic,
            strings,
        ]
    )


def _segment(kind: int, start: int, size: int, alignment: int) -> bytes:
    return _SEGMENT.pack(kind, _READ_WRITE, start, start, start, size, size, alignment)
