"""The Xids in the kernel's log, which has them also when nobody was listening to NVML."""

import os
import re
from pathlib import Path

from msgspec import Struct

from dra_driver.model.gpu import pci_address
from dra_driver.model.xids import ACTION_CHANGED

_XID = re.compile(
    rb"\d+,\d+,(?P<usec>\d+),[^;]*;NVRM: Xid \((?:PCI:)?(?P<pci>[0-9a-fA-F:.]+)"
    rb"(?: GPU-I:(?P<instance>\d+))?[^)]*\): (?P<xid>\d{1,9}),(?P<text>.*)"
)
_NEW_ACTION = re.compile(rb"recovery action changed from .* to 0x([0-9a-fA-F]+)")
_RECORD_ROOM = 8192


class LoggedXid(Struct, frozen=True):
    sequence: int
    since_boot: float
    pci_bus_id: str
    xid: int
    instance: int | None
    new_action: int | None


class KernelLog:
    """Reads /dev/kmsg from its oldest record on. Not for several threads."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._partial = b""

    def rewind(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor, self._partial = None, b""

    def new_xids(self) -> list[LoggedXid]:
        """Raises OSError if the log cannot be opened."""
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        xids: list[LoggedXid] = []
        while True:
            try:
                chunk = os.read(self._descriptor, _RECORD_ROOM)
            except BlockingIOError:
                return xids
            except BrokenPipeError:
                continue  # Records were overwritten; the next read gives the oldest that is left.
            if not chunk:
                return xids
            *lines, self._partial = (self._partial + chunk).split(b"\n")
            xids += [xid for line in lines if (xid := _parse(line))]


def _parse(line: bytes) -> LoggedXid | None:
    match = _XID.match(line)
    address = pci_address(match["pci"].decode()) if match else None
    if not match or not address:
        return None
    priority, sequence, _ = line.split(b",", 2)
    # Only the kernel can write facility 0, so no process can forge a fault.
    if int(priority) >> 3:
        return None
    action = _NEW_ACTION.search(match["text"]) if int(match["xid"]) == ACTION_CHANGED else None
    return LoggedXid(
        int(sequence),
        int(match["usec"]) / 1e6,
        address,
        int(match["xid"]),
        int(match["instance"]) if match["instance"] else None,
        int(action[1], 16) if action else None,
    )
