"""Tells people of each fault and recovery: a log line, and Events on the Node and on the pods it touches."""

import time
from collections import deque
from collections.abc import Callable

import structlog

from dra_driver.cluster.api import ApiError, ApiUnavailable
from dra_driver.cluster.events import Event, Events
from dra_driver.model.devices import devices_under
from dra_driver.model.facts import GpuFacts
from dra_driver.model.faults import Fault, remedy
from dra_driver.model.health import UNREACHABLE
from dra_driver.model.objects import Pod
from dra_driver.model.slots import Slot
from dra_driver.node.board import Board
from dra_driver.node.loops import Notices

log = structlog.get_logger()

_BACKLOG = 200
# Further faults of a GPU within this time share one Event, so that a storm costs a handful.
_GATHER = 2.0


class Announcer:
    def __init__(self, board: Board, events: Events) -> None:
        self.on_event: Callable[[], None] = lambda: None
        self._board = board
        self._events = events
        self._notices = Notices()
        self._backlog: deque[Event] = deque(maxlen=_BACKLOG)
        self._told: dict[str, GpuFacts] = {}
        self._gathered: dict[str, list[Fault]] = {}
        self._quiet_until: dict[str, float] = {}

    def begin(self) -> None:
        """What is on disk was announced before the restart."""
        self._told = dict(self._board.gpus)
        for facts in self._told.values():
            for fault in facts.health.faults:
                log.warning(
                    "still faulty",
                    gpu=facts.slot.name,
                    reason=fault.detail,
                    clears=remedy(fault, facts.slot.name),
                )

    def add(self, event: Event) -> None:
        self._backlog.append(event)
        self.on_event()

    def step(self) -> float | None:
        """Makes no API call, so the log is complete whatever the API server does."""
        gpus = self._board.gpus
        for uuid, facts in gpus.items():
            if not facts.excluded:
                self._compare(self._told.get(uuid, GpuFacts(facts.slot)), facts)
        self._told = dict(gpus)
        self._gathered = {uuid: faults for uuid, faults in self._gathered.items() if uuid in gpus}
        for uuid in list(self._gathered):
            if time.monotonic() >= self._quiet_until.get(uuid, 0):
                self._tell_gathered(gpus[uuid])
        return min((self._quiet_until[uuid] - time.monotonic() for uuid in self._gathered), default=None)

    def deliver(self) -> None:
        while self._backlog:
            try:
                self._events.post(self._backlog[0])
            except ApiUnavailable:
                raise
            except ApiError as error:
                self._notices.say("events", f"an Event was dropped: {error}")
            self._backlog.popleft()

    def _compare(self, before: GpuFacts, facts: GpuFacts) -> None:
        slot = facts.slot
        old, new = ({fault.key: fault for fault in each.health.faults} for each in (before, facts))
        began = [fault for key, fault in new.items() if key not in old]
        ended = [fault for key, fault in old.items() if key not in new]
        identity = _identity(slot)
        context = {"gpu": slot.name, "serial": slot.serial, "pci": slot.pci_bus_id}
        for fault in ended:
            log.info("fault cleared", kind=fault.kind, reason=fault.detail, **context)
        for fault in began:
            log.warning(
                "fault", kind=fault.kind, reason=fault.detail, clears=remedy(fault, slot.name), **context
            )
        if began:
            self._gathered.setdefault(slot.uuid, []).extend(began)
        if healed := [fault for fault in ended if not any(left.covers(fault.span) for left in new.values())]:
            self._tell_gathered(facts)
            self._quiet_until.pop(slot.uuid, None)
            message = f"{identity} has recovered from: {_details(healed)}."
            self._tell(facts, healed, Event("GPURecovered", message, False))
        # What a reboot heals is gone before this process has seen it.
        if before.health.faults_at_reboot and not facts.health.faults_at_reboot and not old and not new:
            log.info("fault cleared", reason="the node has rebooted", **context)
            self.add(Event("GPURecovered", f"{identity} has recovered after a reboot.", False))
        if facts.health.remap_pending and not before.health.remap_pending:
            log.warning("a memory row remap is pending; the next reset applies it", **context)
            self.add(
                Event("GPURemapPending", f"{identity}: the next reset applies a pending row remap.", True)
            )
        if facts.orders.cordon != before.orders.cordon:
            self.add(_cordon_event(identity, facts.orders.cordon))
        if before.orders.reset and not facts.orders.reset and facts.orders.reset_error:
            self.add(Event("GPUResetFailed", f"{identity}: {facts.orders.reset_error}", True))
        is_reachable = not facts.health.other_driver and all(f.kind not in UNREACHABLE for f in new.values())
        if facts.progress.state == "failed" and facts.progress != before.progress and is_reachable:
            self.add(Event("GPURuleFailed", f"{slot.title}: {facts.progress.detail}", True))

    def _tell_gathered(self, facts: GpuFacts) -> None:
        slot = facts.slot
        if faults := self._gathered.pop(slot.uuid, None):
            self._quiet_until[slot.uuid] = time.monotonic() + _GATHER
            message = f"{_identity(slot)}: {_details(faults)}. It clears on {remedy(faults[-1], slot.name)}."
            self._tell(facts, faults, Event("GPUFault", message, warning=True))

    def _tell(self, facts: GpuFacts, faults: list[Fault], event: Event) -> None:
        self.add(event)
        for pod in self._pods_under(facts, faults):
            self.add(Event(event.reason, event.message, event.warning, pod))

    def _pods_under(self, facts: GpuFacts, faults: list[Fault]) -> list[Pod]:
        devices = [grant.device for grant in facts.claims.holding(facts.slot.uuid)]
        devices += devices_under(facts.regime, facts.gpu, facts.slot.name) if facts.gpu else ()
        touched = {device.name for device in devices if any(fault.covers(device.span) for fault in faults)}
        tenancies = self._board.node.tenancies or ()
        return list(
            {each.pod.metadata.uid: each.pod for each in tenancies if each.devices & touched}.values()
        )


def _cordon_event(identity: str, reason: str | None) -> Event:
    if reason is None:
        return Event("GPUUncordoned", f"{identity} is uncordoned.", False)
    return Event("GPUCordoned", f"{identity} is cordoned{f': {reason}' if reason else '.'}", False)


def _identity(slot: Slot) -> str:
    """What a repair ticket needs."""
    serial = slot.serial or "unknown"
    return f"{slot.name} ({slot.product}, {slot.uuid}, serial {serial}, PCI {slot.pci_bus_id})"


def _details(faults: list[Fault]) -> str:
    return "; ".join(dict.fromkeys(fault.detail for fault in faults))
