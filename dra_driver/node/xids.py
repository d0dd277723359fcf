"""Turns Xids into faults, as NVML announces them and, for any gap in watching, from the kernel's log."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import structlog
from msgspec import Struct

from dra_driver.hardware.host import Host
from dra_driver.hardware.kernel_log import KernelLog, LoggedXid
from dra_driver.model import health
from dra_driver.model.faults import RESET_ACTIONS, Fault, FaultKey
from dra_driver.model.gpu import GpuEvent, Span
from dra_driver.model.xids import XidSwitches, is_fatal
from dra_driver.node.board import Board
from dra_driver.node.ledger import Ledger
from dra_driver.node.loops import Notices
from dra_driver.store.files import DiskError
from dra_driver.store.records import Records

log = structlog.get_logger()

# On its first start the driver cannot know which of the boot's old Xids a reset has healed since.
_HISTORY_AT_INSTALL = 3600
_LOG_EACH_XID_EVERY = 60
_KEY = "kernel-log"


class Cursor(Struct, frozen=True):
    boot_id: str
    sequence: int


class XidIntake:
    def __init__(self, board: Board, ledger: Ledger, host: Host, switches: XidSwitches) -> None:
        self.cue: Callable[[str], None] = lambda uuid: None
        self.on_xid: Callable[[str, int], None] = lambda gpu, xid: None
        self._board = board
        self._ledger = ledger
        self._host = host
        self._switches = switches
        self._log = KernelLog(host.roots.host / "dev/kmsg")
        self._cursors = Records(ledger.folder, Cursor, durable=False)
        self._cursor: Cursor | None = None
        self._notices = Notices()
        self._queue_lock = threading.Lock()
        self._queued: dict[GpuEvent, None] = {}
        self._lock = threading.Lock()
        self._logged: dict[tuple[str, int], float] = {}
        self._noted: dict[str, set[FaultKey]] = {}

    def put(self, event: GpuEvent) -> None:
        """Never waits: the caller also delivers NVML's replies. A storm of one event is one entry."""
        if event.xid is not None and (facts := self._board.gpus.get(event.gpu)):
            self.on_xid(facts.slot.name, event.xid)
        with self._queue_lock:
            self._queued[event] = None

    def step(self) -> None:
        with self._queue_lock:
            events, self._queued = list(self._queued), {}
        for event in events:
            if event.xid is not None:
                self._take(event.gpu, event.xid, event.instance, time.time())
            if event.uncontained and self._switches.watches_state:
                span = self._span(event.gpu, event.instance)
                fault = Fault("uncontained-memory-error", "fatal memory poison", time.time(), span=span)
                self._add(event.gpu, fault)
        for uuid in {event.gpu for event in events}:
            self.cue(uuid)

    def catch_up(self) -> None:
        """Comes before whatever may clear a fault, so that an Xid is never taken in after its cure."""
        with self._lock:
            boot_id = self._host.boot_id()
            saved = before = self._cursor or self._cursors.read_if_whole(_KEY)
            if before is None or before.boot_id != boot_id:
                self._log.rewind()
                before = Cursor(boot_id, -1)
            try:
                logged = [each for each in self._log.new_xids() if each.sequence > before.sequence]
            except OSError as error:
                self._notices.say(
                    "log", f"Xids missed while not watching stay missed: /dev/kmsg: {error.strerror}"
                )
                return
            last_action = {each.pci_bus_id: each for each in logged if each.new_action is not None}
            for each in logged:
                if saved or time.monotonic() - each.since_boot < _HISTORY_AT_INSTALL:
                    self._take_logged(each, is_last_action=last_action.get(each.pci_bus_id) is each)
            self._cursor = Cursor(boot_id, logged[-1].sequence) if logged else before
            if self._cursor != saved and self._ledger.health_is_saved:
                try:
                    self._cursors.write(_KEY, self._cursor)
                except DiskError as error:
                    self._notices.say("cursor", str(error))

    @contextmanager
    def noting(self, uuid: str) -> Iterator[set[FaultKey]]:
        """Collects the GPU's faults that come from now on. Their times are too coarse to tell that."""
        self.catch_up()
        self._noted[uuid] = set()
        try:
            yield self._noted[uuid]
        finally:
            del self._noted[uuid]

    def _add(self, uuid: str, fault: Fault) -> None:
        self._noted.get(uuid, set()).add(fault.key)
        add = health.with_action if fault.kind == "recovery-action" else health.with_fault
        self._ledger.edit_health(uuid, partial(add, fault=fault))

    def _take_logged(self, logged: LoggedXid, *, is_last_action: bool) -> None:
        when = time.time() - max(time.monotonic() - logged.since_boot, 0)
        # NVML may be closed, so the call for an action cannot wait for a reading.
        action = health.action_fault(logged.new_action or 0, when) if is_last_action else None
        for uuid, facts in self._board.gpus.items():
            if facts.slot.pci_bus_id == logged.pci_bus_id and not facts.slot.is_unseen:
                self._take(uuid, logged.xid, logged.instance, when)
                if action and self._switches.watches_state:
                    self._add(uuid, action)
                if logged.new_action in RESET_ACTIONS:
                    self._ledger.edit_health(uuid, health.after_reset_request)

    def _take(self, uuid: str, xid: int, instance: int | None, when: float) -> None:
        facts = self._board.gpus.get(uuid)
        if facts is None:
            return
        config = self._board.node.config.health
        # One GPU's first reading brings up the log of all, so a GPU not yet read goes by its neighbours.
        witnesses = [facts] if facts.gpu else self._board.gpus.values()
        has_action = any(each.health.has_recovery_action for each in witnesses)
        if is_fatal(xid, config, self._switches, has_recovery_action=has_action):
            self._add(uuid, health.xid_fault(xid, self._span(uuid, instance), when))
        elif when - self._logged.get((uuid, xid), 0) > _LOG_EACH_XID_EVERY:
            self._logged[uuid, xid] = when
            log.info("an Xid that is no fault of the GPU", gpu=facts.slot.name, xid=xid)

    def _span(self, uuid: str, instance: int | None) -> Span | None:
        """An instance that is not known counts as the whole GPU."""
        if instance is None:
            return None
        facts = self._board.gpus.get(uuid)
        gpu = self._ledger.recorded_reading(uuid) or (facts.gpu if facts else None)
        return next((p.placement.span for p in (gpu.partitions if gpu else ()) if p.id == instance), None)
