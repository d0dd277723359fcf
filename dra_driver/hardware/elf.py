"""The two facts that the driver needs from an ELF file, without the memory of a full parser."""

import struct
from pathlib import Path

_MAGIC = b"\x7fELF\x02\x01"  # 64-bit little-endian, as both x86_64 and aarch64 are
_HEADER = struct.Struct("<32xQ14xHH")  # offset, entry size and count of the program headers
_SEGMENT = struct.Struct("<I4xQQ8xQ")  # type, offset, address, size in the file
_DYNAMIC_ENTRY = struct.Struct("<qQ")
_PT_LOAD, _PT_DYNAMIC = 1, 2
_DT_STRTAB, _DT_SONAME = 5, 14


def is_elf64(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError:
        return False


def soname(path: Path) -> str | None:
    """The name by which programs ask for this library, or None if it states no usable one."""
    try:
        with path.open("rb") as file:

            def read(offset: int, size: int) -> bytes:
                file.seek(offset)
                return file.read(min(size, 1 << 16))

            table, stride, count = _HEADER.unpack(read(0, _HEADER.size))
            segments = [_SEGMENT.unpack(read(table + i * stride, _SEGMENT.size)) for i in range(count)]
            dynamic = next(read(offset, size) for kind, offset, _, size in segments if kind == _PT_DYNAMIC)
            tags = dict(_DYNAMIC_ENTRY.iter_unpack(dynamic))
            address = tags[_DT_STRTAB] + tags[_DT_SONAME]
            text = next(
                read(offset + address - start, 256)
                for kind, offset, start, size in segments
                if kind == _PT_LOAD and start <= address < start + size
            )
            name = text.partition(b"\0")[0].decode()
    except (OSError, ValueError, OverflowError, KeyError, StopIteration, struct.error):
        return None
    return name if name.strip(".") and "/" not in name else None
