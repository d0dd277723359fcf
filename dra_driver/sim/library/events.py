"""NVML's event calls."""

from ctypes import c_ulonglong, c_void_p
from typing import Any

from dra_driver.sim.codes import Code, Refused
from dra_driver.sim.journal import supported_events
from dra_driver.sim.library import abi
from dra_driver.sim.library.eventset import EventSet
from dra_driver.sim.library.session import Session, Target
from dra_driver.sim.library.symbols import Kind, symbol


def _find(session: Session, pointer: Any) -> EventSet:
    if found := session.event_sets.get(abi.address(pointer)):
        return found
    raise Refused(Code.INVALID_ARGUMENT)


@symbol("nvmlEventSetCreate", takes=Kind.NONE)
def create(session: Session, out: Any) -> None:
    address = session.new_address()
    abi.put(out, address, c_void_p)
    session.event_sets[address] = EventSet(session.store)


@symbol("nvmlEventSetFree", takes=Kind.NONE, needs_driver=False)
def free(session: Session, pointer: Any) -> None:
    _find(session, pointer).free()
    session.event_sets.pop(abi.address(pointer), None)


@symbol("nvmlDeviceGetSupportedEventTypes")
def supported(session: Session, target: Target, out: Any) -> None:
    abi.put(out, supported_events(session.node(), target.gpu), c_ulonglong)


@symbol("nvmlDeviceRegisterEvents")
def register(session: Session, target: Target, types: Any, pointer: Any) -> None:
    events = _find(session, pointer)
    if abi.number(types) & ~supported_events(session.node(), target.gpu):
        raise Refused(Code.NOT_SUPPORTED)
    events.register(target.gpu, abi.number(types), session.handle(target.gpu))


@symbol("nvmlEventSetWait_v2", takes=Kind.NONE)
def wait(session: Session, pointer: Any, out: Any, milliseconds: Any) -> None:
    device, entry = _find(session, pointer).wait(abi.number(milliseconds) / 1000)
    abi.fill(out, abi.EventData, device, entry.type, entry.data, entry.gpu_instance, entry.compute_instance)
