"""Recreates this node's monitoring pods when a GPU that they lack has recovered."""

import time
from collections.abc import Callable

import structlog
from msgspec.structs import replace

from dra_driver.cluster.events import Event
from dra_driver.cluster.pods import Pods
from dra_driver.model.monitors import Attempts, MonitorMemory, is_settled, missed, next_attempt, remember
from dra_driver.model.objects import Pod
from dra_driver.model.slices import Pool
from dra_driver.node.board import Board
from dra_driver.node.offers import Offers
from dra_driver.store.records import Records

log = structlog.get_logger()

_KEY = "monitors"
# The scheduler must have seen the device before the new pod reaches it.
_SETTLE = 2.0


class MonitorRestarter:
    def __init__(
        self, pool: Pool, board: Board, offers: Offers, pods: Pods, folder: str, tell: Callable[[Event], None]
    ) -> None:
        self._pool = pool
        self._board = board
        self._offers = offers
        self._pods = pods
        self._tell = tell
        self._records = Records(folder, MonitorMemory)

    def step(self) -> float | None:
        node, now = self._board.node, time.time()
        settings = node.config.health.restart_monitors
        if (
            settings.mode == "disabled"
            or not node.looked
            or node.tenancies is None
            or node.holds.get("rival")
        ):
            return None
        offers = self._offers.current()
        saved = self._records.read_if_whole(_KEY) or MonitorMemory()
        memory = remember(saved, offers, now)
        causes: dict[str, tuple[Pod, list[str]]] = {}
        for tenancy in node.tenancies:
            pod = tenancy.pod
            controller = _controller(pod)
            if (
                pod.metadata.namespace == settings.namespace
                and controller
                and not pod.metadata.deletion_timestamp
            ):
                devices = missed(tenancy, offers, memory, self._pool, settings.mode)
                if devices and set(devices) <= (node.listed or set()):
                    causes[f"{controller}: {', '.join(devices)}"] = pod, devices
        attempts = {
            c: made for c, made in memory.attempts.items() if c in causes or not is_settled(saved, made, now)
        }
        memory = replace(memory, attempts=attempts)
        if memory != saved:
            self._records.write(_KEY, memory)
        waits = []
        for cause, (pod, devices) in causes.items():
            if (due := next_attempt(memory, cause, now)) is None:
                continue
            due = max(due, *(memory.devices[name].returned + _SETTLE for name in devices))
            if due > now:
                waits.append(due - now)
            elif any(
                each.metadata.uid == pod.metadata.uid
                for each in self._pods.matching(settings.namespace, settings.selector)
            ):
                memory = self._restart(pod, cause, devices, memory)
        return min(waits, default=None)

    def _restart(self, pod: Pod, cause: str, devices: list[str], memory: MonitorMemory) -> MonitorMemory:
        count = memory.attempts[cause].count if cause in memory.attempts else 0
        made = Attempts(count + 1, time.time(), tuple(devices))
        memory = replace(memory, attempts=memory.attempts | {cause: made})
        self._records.write(_KEY, memory)
        self._pods.delete(pod)
        log.info("recreating a monitor", pod=str(pod), devices=devices)
        self._tell(
            Event(
                "GPUMonitorRestarted",
                f"deleted {pod}, so that its successor sees {', '.join(devices)}",
                False,
            )
        )
        return memory


def _controller(pod: Pod) -> str | None:
    """Only these bring a deleted pod back."""
    for owner in pod.metadata.owner_references:
        if owner.controller and owner.kind in (
            "DaemonSet",
            "ReplicaSet",
            "StatefulSet",
            "ReplicationController",
        ):
            return f"{owner.kind}/{owner.name}"
    return None
