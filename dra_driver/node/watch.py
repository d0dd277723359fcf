"""Reads one GPU's health, at every poll and on every cue. It never waits for the GPU's lock."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from dra_driver.hardware.host import Host
from dra_driver.hardware.nvml import protocol
from dra_driver.hardware.nvml.client import Nvml, NvmlAbsent, NvmlRefused, NvmlTimeout
from dra_driver.model import health
from dra_driver.model.errors import DriverError
from dra_driver.model.faults import Kind
from dra_driver.model.gpu import Reading
from dra_driver.model.recovery import reboot_has_healed
from dra_driver.model.xids import XidSwitches
from dra_driver.node.board import Board
from dra_driver.node.ledger import Ledger
from dra_driver.node.xids import XidIntake

NVML_IS_EMPTY = "NVML shows none of the node's GPUs"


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
        self._examining: dict[str, threading.Lock] = {}

    def examine(self, uuid: str, *, by_admin: bool = False) -> Reading | None:
        """Brings the GPU's faults up to date. None if it cannot be read."""
        # In turn, or an older reading could overrule a newer one.
        with self._examining.setdefault(uuid, threading.Lock()):
            reading, is_outdated = self._examine(uuid, by_admin=by_admin)
            return self._examine(uuid, by_admin=by_admin)[0] if is_outdated else reading

    def _examine(self, uuid: str, *, by_admin: bool) -> tuple[Reading | None, bool]:
        facts = self._board.gpus.get(uuid)
        awaiting, is_outdated = health.awaiting_action(facts.health) if facts else set(), False
        reading, failure = None, None
        try:
            reading = self._nvml.read(uuid)
        except NvmlAbsent:
            self.on_nvml_absent()
        except NvmlTimeout as error:
            failure = self._failure(uuid, protocol.TIMEOUT, str(error))
        except NvmlRefused as error:
            failure = self._failure(uuid, error.code, str(error))
        known = reading is not None and reading.vitals.recovery_action is not None
        if reading and facts and facts.health.has_recovery_action != known:
            # Whether an Xid is fatal depends on this, so it has to be known before the log is read.
            self._ledger.edit_health(uuid, lambda h: replace(h, has_recovery_action=known))
        self._xids.catch_up()

        def edit(before: health.Health) -> health.Health:
            nonlocal is_outdated
            now = time.time()
            after = health.expire(before, now)
            if reading:
                # If the log has since told of a call for an action, "none" may be from before that call.
                is_newer = not health.awaiting_action(after) <= awaiting
                is_outdated = is_newer and reading.vitals.recovery_action == 0
                after = health.after_reading(after, reading.vitals, now, action_is_outdated=is_outdated)
            elif failure:
                after = health.after_failed_read(after, *failure, now)
            if not self._switches.watches_state:
                after = health.without(after, lambda fault: not fault.is_event and fault.expires is None)
            return after

        self._ledger.edit_health(uuid, edit, by_admin=by_admin)
        if reading and (facts := self._board.gpus.get(uuid)) and reboot_has_healed(facts):
            # If the record cannot be written, the next reading tries again.
            with suppress(DriverError):
                self._ledger.edit_orders(uuid, auto_resets=0, reset_error="")
        return reading, is_outdated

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
        return self._absence(uuid, facts.slot.pci_bus_id)

    def _absence(self, uuid: str, address: str) -> tuple[Kind, str] | None:
        drivers = self._host.pci_gpus()
        if address not in drivers:
            return "missing", "it is no longer on the PCI bus"
        if drivers[address] != "nvidia":
            self._ledger.drop_reading(uuid)
            driver = drivers[address] or "none"
            self._ledger.edit_health(uuid, lambda h: health.after_unbinding(h, driver), by_admin=True)
            return None
        try:
            scanned = self._nvml.scan()
        except DriverError:
            return None
        # Both are failures of NVML, which must neither evict nor ask for a reboot.
        if any(each.uuid == uuid for each in scanned.gpus):
            return "unresponsive", "NVML lists it, but cannot read it"
        if scanned.fails_as_a_whole(list(drivers.values()).count("nvidia")):
            return "unresponsive", NVML_IS_EMPTY
        return "missing", "it is on the PCI bus, but not in NVML"
