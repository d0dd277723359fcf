"""Finds the node's GPUs, and follows them as they come and go and as the NVIDIA driver changes."""

import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol

import structlog
from msgspec.structs import replace

from dra_driver.hardware.driver_files import find_nvml
from dra_driver.hardware.host import Host
from dra_driver.hardware.nvml.client import NoDriver, Nvml
from dra_driver.hardware.nvml.protocol import Scanned
from dra_driver.model import health
from dra_driver.model.claims import ClaimRecord
from dra_driver.model.errors import DriverError
from dra_driver.model.facts import GpuFacts
from dra_driver.model.faults import Kind
from dra_driver.model.slots import Sighting, Slot, assign, in_pci_order
from dra_driver.model.xids import XidSwitches
from dra_driver.node.board import Board
from dra_driver.node.ledger import SLOTS, Ledger
from dra_driver.node.loops import Notices, backoff, until_tick
from dra_driver.node.specs import Specs
from dra_driver.node.watch import NVML_IS_EMPTY
from dra_driver.store.records import UnreadableRecord

log = structlog.get_logger()

# A GPU that has not answered by then is served from its last reading, rather than delay the others.
_FIRST_LOOK = 3.0
_FIRST_REOPENING, _LONGEST_REOPENING = 30.0, 1800.0


class Crew(Protocol):
    """The loops that look after one GPU."""

    looked: bool

    def cue(self) -> None: ...
    def refresh(self) -> None: ...
    def stop(self) -> None: ...


class Inventory:
    def __init__(
        self,
        board: Board,
        ledger: Ledger,
        host: Host,
        nvml: Nvml,
        specs: Specs,
        hire: Callable[[Slot], Crew],
        poll: float,
        switches: XidSwitches,
    ) -> None:
        self._board = board
        self._ledger = ledger
        self._host = host
        self._nvml = nvml
        self._specs = specs
        self._hire = hire
        self._poll = poll
        self._switches = switches
        self._notices = Notices()
        self._lock = threading.RLock()
        self._crews: dict[str, Crew] = {}
        self._installation: tuple[str, Path | None] = "", None
        self._bound: list[str] | None = None
        self._must_scan = True
        self._scanned = False
        self._unsaved = False
        self._records: list[str] = []
        self._reopenings = 0
        self._reopen_at: float | None = None

    def begin(self) -> None:
        timer = threading.Timer(_FIRST_LOOK, lambda: self._board.post(looked=True))
        timer.daemon = True
        timer.start()

    def cue(self, uuid: str) -> None:
        if crew := self._crews.get(uuid):
            crew.cue()

    def rescan(self) -> None:
        self._must_scan = True

    def crew_looked(self) -> None:
        if self._scanned and all(crew.looked for crew in list(self._crews.values())):
            self._board.post(looked=True)

    def step(self) -> float:
        bound = [address for address, driver in self._host.pci_gpus().items() if driver == "nvidia"]
        self._follow_installation(bound)
        self._look_for_absent(bound)
        if self._must_scan or any(facts.slot.is_unseen for facts in self._board.gpus.values()):
            self._scan(bound)
        if self._unsaved:
            self._save()
        self._follow_peer()
        return until_tick(self._poll)

    def forget(self, uuid: str) -> None:
        """Frees the index and the name of a GPU that has gone for good."""
        with self._lock:
            self._dismiss(uuid)
            self._save()

    def _follow_installation(self, bound: list[str]) -> None:
        """NVML learns of a new driver or a new GPU only when it starts."""
        epoch = self._host.epoch()
        known_epoch, library = self._installation
        # A search lists thousands of files, so it is skipped while NVML works and nothing has changed.
        if self._must_scan or epoch != known_epoch or library is None or not library.exists():
            library = find_nvml(self._host.roots)
        installation = epoch, library
        is_first = self._bound is None
        if not is_first and (installation != self._installation or not set(bound) <= set(self._bound or ())):
            self._specs.forget_driver_files()
            self._nvml.close()
        if installation != self._installation or bound != self._bound:
            self._must_scan = True
            for uuid, facts in self._board.gpus.items():
                if facts.gpu is None or facts.gpu.epoch != epoch:
                    self._board.post_gpu(uuid, gpu=None)
                    self._void_specs(uuid)
        self._installation, self._bound = installation, bound

    def _look_for_absent(self, bound: list[str]) -> None:
        """A GPU that NVML passed over when it started shows only in a new session."""
        gpus = self._board.gpus.values()
        if not any(facts.slot.pci_bus_id in bound and _is_absent(facts) for facts in gpus):
            self._reopenings, self._reopen_at = 0, None
            return
        if self._reopen_at is not None:
            if time.monotonic() < self._reopen_at:
                return
            if self._can_reopen():
                log.info("reopening NVML to look for a GPU that it does not show")
                self._nvml.close()
                self._must_scan = True
                self._reopenings += 1
        pause = backoff(self._reopenings + 1, _FIRST_REOPENING, _LONGEST_REOPENING)
        self._reopen_at = time.monotonic() + pause

    def _can_reopen(self) -> bool:
        """Beside a GPU that hangs or is lost, a new session might fail for all."""
        faults = (fault for facts in self._board.gpus.values() for fault in facts.health.faults)
        if any(fault.kind == "gpu-lost" for fault in faults):
            return False
        try:
            scanned = self._nvml.scan()
        except DriverError:
            return False
        return not (scanned.lost or scanned.hanging or self._nvml.hung())

    def _void_specs(self, uuid: str) -> None:
        """Their device numbers may now be another GPU's."""
        with self._ledger.locks.gpus([uuid], time.monotonic() + 60):
            for record in self._ledger.claims.of_gpu(uuid).live:
                self._specs.refresh(record)

    def _scan(self, bound: list[str]) -> None:
        is_routine, self._must_scan = not self._must_scan, False
        try:
            scanned = self._nvml.scan()
        except DriverError as error:
            self._must_scan = True
            if not self._board.node.held("driver-upgrade"):
                self._notices.say("nvml", str(error))
            if isinstance(error, NoDriver):
                self._board.hold("no-nvml", str(error))
            self._board.post(looked=True)
            return
        self._notices.say("nvml", "", ended="NVML is available")
        with self._lock:
            self._take_in(scanned, bound, is_routine=is_routine)
        self._board.hold("no-nvml", "")
        self._scanned = True
        self.crew_looked()

    def _take_in(self, scanned: Scanned, bound: list[str], *, is_routine: bool) -> None:
        on_bus = self._host.pci_gpus()
        sightings = in_pci_order(scanned.gpus, scanned.count, on_bus)
        known = [facts.slot for facts in self._board.gpus.values() if not facts.slot.is_unseen]
        slots = assign(known or self._from_claims(sightings), sightings)
        unseen = _unseen(slots, bound, on_bus)
        self._unsaved |= set(slots) != set(known)
        for uuid in self._board.gpus.keys() - {slot.uuid for slot in (*slots, *unseen)}:
            self._dismiss(uuid)
        for slot in (*slots, *unseen):
            if slot.uuid not in self._board.gpus:
                log.info(
                    "found a GPU", gpu=slot.name, uuid=slot.uuid, product=slot.product, pci=slot.pci_bus_id
                )
                self._board.add(self._ledger.recall(slot))
            self._board.post_gpu(slot.uuid, slot=slot)
        for slot in slots:
            if slot.uuid not in self._crews:
                self._crews[slot.uuid] = self._hire(slot)
            elif not is_routine:
                self._crews[slot.uuid].refresh()
        kind, detail = _why_unseen(scanned, bound)

        def edit(before: health.Health) -> health.Health:
            if self._switches.watches_state:
                return health.after_failed_read(before, kind, detail, time.time())
            return health.without(before, lambda fault: fault.kind in health.UNREACHABLE)

        for slot in unseen:
            self._ledger.edit_health(slot.uuid, edit)

    def _from_claims(self, sightings: list[Sighting]) -> list[Slot]:
        """If the record of the slots is lost, the GPUs that claims use still keep their names."""
        records = (stored.record for stored in self._ledger.claims.all())
        numbers = {
            grant.gpu: int(grant.device.name.split("-")[1])
            for record in records
            if isinstance(record, ClaimRecord)
            for grant in record.grants
        }
        return [
            Slot(each.uuid, each.index, numbers[each.uuid], each.pci_bus_id, each.product, each.serial)
            for each in sightings
            if each.uuid in numbers
        ]

    def _dismiss(self, uuid: str) -> None:
        if crew := self._crews.pop(uuid, None):
            crew.stop()
        self._ledger.forget(uuid)
        self._unsaved = True

    def _save(self) -> None:
        try:
            self._ledger.slots.read(SLOTS)
        except UnreadableRecord as error:
            self._notices.say("slots", f"{error}; GPUs that no claim uses are named afresh")
            if error.newer:
                return
            self._ledger.slots.set_aside_if_unreadable(SLOTS)
        slots = (facts.slot for facts in self._board.gpus.values() if not facts.slot.is_unseen)
        self._ledger.slots.write(SLOTS, tuple(sorted(slots, key=lambda slot: slot.index)))
        self._unsaved = False

    def _follow_peer(self) -> None:
        """During an upgrade another process prepares claims too."""
        records = sorted(self._ledger.claims.listing())
        if records != self._records:
            self._records = records
            for uuid, crew in list(self._crews.items()):
                if (facts := self._board.gpus.get(uuid)) and self._ledger.claims.of_gpu(uuid) != facts.claims:
                    crew.refresh()


def _is_absent(facts: GpuFacts) -> bool:
    """One that the admin has written off is not worth a gap in watching the others."""
    is_missing = any(f.kind == "missing" or f.detail == NVML_IS_EMPTY for f in facts.health.faults)
    return (facts.slot.is_unseen or is_missing) and not facts.excluded


def _unseen(slots: tuple[Slot, ...], bound: list[str], on_bus: Iterable[str]) -> list[Slot]:
    """Each gets the index of its place on the bus, if that is free, so that the config can exclude it."""
    addresses, indexes = {slot.pci_bus_id for slot in slots}, {slot.index for slot in slots}
    return [
        replace(Slot.unseen(address), index=-1 if index in indexes else index)
        for index, address in enumerate(sorted({*on_bus, *addresses}))
        if address in bound and address not in addresses
    ]


def _why_unseen(scanned: Scanned, bound: list[str]) -> tuple[Kind, str]:
    if scanned.fails_as_a_whole(len(bound)):
        return "unresponsive", NVML_IS_EMPTY
    if scanned.count < len(bound):
        return "missing", "it is on the PCI bus, but not in NVML"
    if scanned.lost == scanned.count - len(scanned.gpus):
        return "gpu-lost", "NVML has lost the GPU"
    return "unresponsive", "NVML cannot read it"
