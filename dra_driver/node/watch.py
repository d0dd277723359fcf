"""Reads one GPU's health, at every poll and on every cue. It never waits for the GPU's lock."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from dra_driver.hardware.host import Host
from dra_driver.hardware.nvml import protocol
from dra_driver.hardware.nvml.client import Nvml, NvmlAbsent, NvmlRefused, NvmlTimeout
from dra_driver.model import health
from dra_driver.model.faults import Kind
from dra_driver.model.gpu import Reading
from dra_driver.model.xids import XidSwitches
from dra_driver.node.board import Board
from dra_driver.node.ledger import Ledger
from dra_driver.node.xids import XidIntake


class Examiner:
    def __init__(
        self, board: Board, ledger: Ledger, host: Host, nvml: Nvml, xids: XidIntake, switches: XidSwitches
    ) -> None:
        self.on_nvml_absent: Callable[[], None] = lambda: None
        self._board = board
        self._ledger = ledger
        self._host = host
        self._nvml = nvml
        self._xids = xids
        self._switches = switches

    def examine(self, uuid: str, *, by_admin: bool = False) -> Reading | None:
        """Brings the GPU's faults up to date. None if it cannot be read."""
        reading, failure = None, None
        try:
            reading = self._nvml.read(uuid)
        except NvmlAbsent:
            self.on_nvml_absent()
        except NvmlTimeout as error:
            failure = self._failure(uuid, protocol.TIMEOUT, str(error))
        except NvmlRefused as error:
            failure = self._failure(uuid, error.code, str(error))
        if reading:
            # Whether an Xid is fatal depends on this, so it has to be known before the log is read.
            known = reading.vitals.recovery_action is not None
            self._ledger.edit_health(
                uuid, lambda h: replace(h, has_recovery_action=h.has_recovery_action or known)
            )
        self._xids.catch_up()

        def edit(before: health.Health) -> health.Health:
            now = time.time()
            after = health.expire(before, now)
            if reading:
                after = health.after_reading(after, reading.vitals, now)
            elif failure:
                after = health.after_failed_read(after, *failure, now)
            if not self._switches.watches_state:
                after = health.without(after, lambda fault: not fault.is_event and fault.expires is None)
            return after

        self._ledger.edit_health(uuid, edit, by_admin=by_admin)
        return reading

    def _failure(self, uuid: str, code: int, message: str) -> tuple[Kind, str] | None:
        facts = self._board.gpus.get(uuid)
        if facts is None:
            return None
        if code == protocol.GPU_IS_LOST:
            return "gpu-lost", "NVML has lost the GPU"
        if code == protocol.RESET_REQUIRED:
            return "unavailable", "NVML says that the GPU is unavailable until it is reset"
        if code != protocol.NOT_FOUND:
            return "unresponsive", message if code == protocol.TIMEOUT else f"NVML cannot read it: {message}"
        drivers, address = self._host.pci_gpus(), facts.slot.pci_bus_id
        if address not in drivers:
            return "missing", "it is no longer on the PCI bus"
        if drivers[address] == "nvidia":
            return "missing", "it is on the PCI bus, but not in NVML"
        # Unbound, or given to another kernel driver such as vfio-pci: someone meant that.
        self._ledger.drop_reading(uuid)
        self._ledger.edit_health(
            uuid, lambda h: health.without(h, lambda f: f.kind == "missing"), by_admin=True
        )
        return None
