"""What an admin can ask of the running driver."""

import time
from collections.abc import Callable

import structlog
from msgspec.structs import replace

from dra_driver.hardware.host import Host
from dra_driver.hardware.nvml.client import Nvml
from dra_driver.model import commands, health
from dra_driver.model.errors import DriverError
from dra_driver.model.facts import GpuFacts
from dra_driver.model.faults import Fault
from dra_driver.model.gpu import Reading, pci_address
from dra_driver.model.holds import freezing
from dra_driver.model.slots import slot_of
from dra_driver.model.status import status
from dra_driver.node.board import Board
from dra_driver.node.handback import Handback
from dra_driver.node.ledger import Ledger
from dra_driver.node.reset import Resetter
from dra_driver.node.watch import Examiner

log = structlog.get_logger()


class Admin:
    def __init__(
        self,
        node_name: str,
        board: Board,
        ledger: Ledger,
        host: Host,
        nvml: Nvml,
        examiner: Examiner,
        resetter: Resetter,
        handback: Handback,
        forget: Callable[[str], None],
        detach: Callable[[float], None],
    ) -> None:
        self._node_name = node_name
        self._board = board
        self._ledger = ledger
        self._host = host
        self._nvml = nvml
        self._examiner = examiner
        self._resetter = resetter
        self._handback = handback
        self._forget = forget
        self._detach = detach

    def obey(self, command: commands.Command) -> object:
        match command:
            case commands.GetStatus():
                node, gpus = self._board.node, self._board.gpus.values()
                return status(self._node_name, node, gpus, time.time(), self._nvml.why_closed)
            case commands.Detach():
                self._detach(command.seconds)
                return ""
            case commands.HandBack():
                if not command.only_ask:
                    self._handback.order(undo=command.undo)
                return self._handback.waiting_for()
        facts = self._find(command.gpu)
        uuid, name = facts.slot.uuid, facts.slot.name
        log.info("an admin's command", command=type(command).__name__.lower(), gpu=name)
        match command:
            case commands.Cordon():
                self._ledger.edit_orders(uuid, cordon=" ".join(command.reason.split()))
            case commands.Uncordon():
                self._ledger.edit_orders(uuid, cordon=None)
            case commands.Reset():
                self._reset(facts, cancel=command.cancel)
            case commands.Clear():
                self._clear(facts)
        return name

    def _find(self, text: str) -> GpuFacts:
        gpus, wanted = list(self._board.gpus.values()), text.strip().lower()
        for facts in gpus:
            slot = facts.slot
            partitions = facts.gpu.partitions if facts.gpu else ()
            uuids = [slot.uuid, *(c.uuid or "" for partition in partitions for c in partition.computes)]
            if (
                wanted in (str(slot.index), *(uuid.lower() for uuid in uuids if uuid))
                or slot_of(wanted, [slot])
                or pci_address(wanted) == slot.pci_bus_id
            ):
                return facts
        known = ", ".join(facts.slot.name for facts in sorted(gpus, key=lambda facts: facts.slot.index))
        raise DriverError(f"no GPU is called {text!r}. Give a device name ({known}), an index or a UUID.")

    def _reset(self, facts: GpuFacts, *, cancel: bool) -> None:
        slot = facts.slot
        if cancel:
            self._resetter.cancel(slot.uuid)
            return
        if facts.excluded or slot.is_unseen:
            why = "the config excludes it" if facts.excluded else "NVML has never shown it"
            raise DriverError(f"{slot.name} is not reset: {why}.")
        if hold := freezing(facts.all_holds):
            raise DriverError(f"{slot.name} is not reset while {hold.detail}.")
        self._resetter.order(slot.uuid)

    def _clear(self, facts: GpuFacts) -> None:
        slot = facts.slot
        if facts.damage:
            self._ledger.set_aside_damage(slot.uuid)
        reading = None if slot.is_unseen else self._examiner.examine(slot.uuid, by_admin=True)
        faults = self._board.gpus[slot.uuid].health.faults
        # One without a driver has not left: all are like that while the NVIDIA module is unloaded.
        drivers = self._host.pci_gpus()
        has_left = bool(drivers) and drivers.get(slot.pci_bus_id, "gone") not in ("nvidia", None)
        if reading is None and has_left and not facts.claims.live:
            self._forget(slot.uuid)
            return
        if standing := [fault for fault in faults if not _yields_to_admin(fault, reading)]:
            said = "; ".join(fault.detail for fault in standing)
            raise DriverError(f"{slot.name} is not cleared, as its fault is still reported: {said}.")
        if reading is None:
            raise DriverError(f"{slot.name} is not cleared, as NVML cannot confirm that it is well.")
        self._ledger.edit_health(
            slot.uuid,
            lambda h: replace(
                health.without(h, lambda f: _yields_to_admin(f, reading)), strikes=0, recovered=0
            ),
            by_admin=True,
        )
        self._ledger.edit_orders(slot.uuid, auto_resets=0, reset_error="")


def _yields_to_admin(fault: Fault, reading: Reading | None) -> bool:
    """Whatever NVML cannot confirm yields. An outside source that still complains brings its fault back."""
    if reading and fault.kind == "recovery-action":
        return reading.vitals.recovery_action is None
    if reading and fault.kind == "fabric":
        return reading.vitals.fabric is None
    return fault.is_event or fault.kind in ("hold-out", "outside")
