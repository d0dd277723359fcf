"""C's view of the arguments: NVML's structs, and the caller's memory behind a pointer."""

import ctypes
from collections.abc import Sequence
from ctypes import Structure, c_char, c_longlong, c_ubyte, c_uint, c_ulonglong, c_void_p
from typing import Any

from dra_driver.sim.codes import Code, Refused

_BYREF: Any = type(ctypes.byref(c_uint()))
_POINTERS = ctypes._Pointer, c_void_p
_BUFFERS = ctypes.Array, Structure


def _struct(*groups: tuple[Any, str]) -> Any:
    fields = [(name, kind) for kind, names in groups for name in names.split()]
    return type("Struct", (Structure,), {"_fields_": fields})


_VERSION = (c_uint, "version")
_NAME = (c_char * 96, "name")
_ENGINES = (c_uint, "copy_engines decoders encoders jpeg ofa")
_PROFILE = ((c_uint, "id p2p slices instances sms"), _ENGINES, (c_ulonglong, "memory_mib"))
_COMPUTE_PROFILE = ((c_uint, "id slices instances sms"), _ENGINES)
_FABRIC = ((c_ubyte * 16, "cluster"), (c_uint, "status clique"), (c_ubyte, "state"))

Pci = _struct((c_char * 16, "legacy"), (c_uint, "domain bus device id subsystem"), (c_char * 32, "bus_id"))
Memory = _struct((c_ulonglong, "total free used"))
MemoryV2 = _struct(_VERSION, (c_ulonglong, "total reserved free used"))
AddressingMode = _struct(_VERSION, (c_uint, "value"))
Process = _struct((c_uint, "pid"), (c_ulonglong, "memory"), (c_uint, "gi ci"))
Field = _struct(
    (c_uint, "id scope"), (c_longlong, "timestamp latency"), (c_uint, "type status"), (c_ulonglong, "value")
)
EventData = _struct((c_void_p, "device"), (c_ulonglong, "type data"), (c_uint, "gi ci"))
Placement = _struct((c_uint, "start size"))
Profile = _struct(*_PROFILE)
ProfileV2 = _struct(_VERSION, *_PROFILE, _NAME)
ComputeProfile = _struct(*_COMPUTE_PROFILE)
ComputeProfileV2 = _struct(_VERSION, *_COMPUTE_PROFILE, _NAME)
InstanceInfo = _struct((c_void_p, "device"), (c_uint, "id profile start size"))
ComputeInfo = _struct((c_void_p, "device instance"), (c_uint, "id profile start size"))
Attributes = _struct((c_uint, "sms"), _ENGINES, (c_uint, "gi_slices ci_slices"), (c_ulonglong, "memory_mib"))
Fabric = _struct(*_FABRIC)
FabricV2 = _struct(_VERSION, *_FABRIC, (c_uint, "health"))
FabricV3 = _struct(_VERSION, *_FABRIC, (c_uint, "health"), (c_ubyte, "summary"))


def number(argument: Any) -> int:
    value = getattr(argument, "value", argument)
    if not isinstance(value, int):
        raise Refused(Code.INVALID_ARGUMENT)
    return value


def text(argument: Any) -> str:
    value = getattr(argument, "value", argument)
    if not isinstance(value, bytes):
        raise Refused(Code.INVALID_ARGUMENT)
    return value.decode(errors="replace")


def address(pointer: Any) -> int:
    """Refuses null, and a struct, which would reach C by value."""
    found = None
    if isinstance(pointer, _BYREF):
        found = ctypes.addressof(pointer._obj)
    elif isinstance(pointer, _POINTERS):
        found = c_void_p.from_buffer(pointer).value
    elif isinstance(pointer, ctypes.Array):
        found = ctypes.addressof(pointer)
    if not found:
        raise Refused(Code.INVALID_ARGUMENT)
    return found


def at(pointer: Any, kind: Any) -> Any:
    start = address(pointer)
    # C would write past the end of a short buffer. Where its size is known, refuse instead.
    buffer = getattr(pointer, "_obj", pointer)
    whole = isinstance(buffer, _BUFFERS) and buffer._b_base_ is None
    if whole and ctypes.sizeof(buffer) < ctypes.sizeof(kind):
        raise Refused(Code.INSUFFICIENT_SIZE)
    return kind.from_address(start)


def put(pointer: Any, value: int, kind: Any = c_uint) -> None:
    at(pointer, kind).value = value


def fill(pointer: Any, kind: Any, *values: Any) -> None:
    memoryview(at(pointer, kind)).cast("B")[:] = bytes(kind(*values))


def fill_versioned(pointer: Any, kind: Any, version: int, *values: Any) -> None:
    if at(pointer, c_uint).value != version_of(kind, version):
        raise Refused(Code.ARGUMENT_VERSION_MISMATCH)
    fill(pointer, kind, version_of(kind, version), *values)


def version_of(kind: Any, version: int) -> int:
    return version << 24 | ctypes.sizeof(kind)


def put_text(buffer: Any, size: Any, value: str) -> None:
    encoded = value.encode()
    if len(encoded) >= number(size):
        raise Refused(Code.INSUFFICIENT_SIZE)
    at(buffer, c_char * (len(encoded) + 1)).value = encoded


def put_list(buffer: Any, count: Any, kind: Any, values: Sequence[Any]) -> None:
    at(buffer, kind * len(values))[:] = values
    put(count, len(values))


def put_placements(buffer: Any, count: Any, starts: Sequence[int], size: int) -> None:
    if buffer is None:
        put(count, len(starts))
    else:
        put_list(buffer, count, Placement, [Placement(start, size) for start in starts])
