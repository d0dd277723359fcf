"""The node's records on disk, and the facts that they give."""

import threading
from collections.abc import Callable
from typing import Any

import structlog
from msgspec.structs import replace

from dra_driver.hardware.host import Host
from dra_driver.model.devices import Regime
from dra_driver.model.errors import DriverError
from dra_driver.model.facts import GpuFacts
from dra_driver.model.gpu import Gpu
from dra_driver.model.health import Health, hold_out, in_boot
from dra_driver.model.holds import Orders
from dra_driver.model.node_facts import in_node
from dra_driver.model.slots import Slot
from dra_driver.node.board import Board
from dra_driver.store.claims import ClaimStore
from dra_driver.store.files import DiskError
from dra_driver.store.locks import Locks
from dra_driver.store.records import Records, UnreadableRecord

log = structlog.get_logger()

SLOTS = "slots"


class Ledger:
    """Only the leader writes slots, regimes, health and orders, so its board is as good as the disk."""

    def __init__(self, folder: str, board: Board, host: Host, clock: Callable[[], float]) -> None:
        self.folder = folder
        self.locks = Locks(f"{folder}/locks")
        self.claims = ClaimStore(f"{folder}/claims")
        self.slots = Records(folder, tuple[Slot, ...])
        self._readings = Records(f"{folder}/readings", Gpu, durable=False)
        self._regimes = Records(f"{folder}/regimes", Regime)
        self._health = Records(f"{folder}/health", Health)
        self._orders = Records(f"{folder}/orders", Orders)
        self._own: dict[str, Records[Any]] = {
            "regime": self._regimes,
            "health": self._health,
            "orders": self._orders,
        }
        self._board = board
        self._host = host
        self._clock = clock
        self._editing: dict[str, threading.Lock] = {}
        self._recalling = threading.Lock()
        self._unsaved_health: set[str] = set()

    @property
    def folders(self) -> list[str]:
        return [
            self.folder,
            self.claims.folder,
            self._readings.folder,
            *(each.folder for each in self._own.values()),
        ]

    def recall(self, slot: Slot) -> GpuFacts:
        found: dict[str, Any] = {}
        for name, records in self._own.items():
            try:
                if (value := records.read(slot.uuid)) is not None:
                    found[name] = value
            except (UnreadableRecord, DiskError) as error:
                found["damage"] = str(error)
        found["health"] = in_boot(found.get("health", Health()), self._host.boot_id())
        gpu = self.recorded_reading(slot.uuid)
        return in_node(GpuFacts(slot, gpu, claims=self.claims.of_gpu(slot.uuid), **found), self._board.node)

    def recall_all(self, *, take_lead: bool = False) -> None:
        with self._recalling:
            if self._board.node.leading:
                return
            slots = {slot.uuid: slot for slot in self.slots.read_if_whole(SLOTS) or ()}
            for uuid in self._board.gpus.keys() - slots.keys():
                self._board.remove(uuid)
            for slot in slots.values():
                self._board.add(self.recall(slot))
            self._board.post(leading=take_lead)

    def view(self, uuid: str) -> GpuFacts:
        """A GPU's facts with its records as they are now. The caller holds its lock."""
        facts = self._board.gpus.get(uuid)
        if facts is None:
            raise DriverError(f"{uuid} is no longer in this node")
        if not self._board.node.leading:
            return self.recall(facts.slot)
        gpu = facts.gpu if facts.gpu and facts.gpu.epoch == self._host.epoch() else None
        return replace(facts, gpu=gpu, claims=self.claims.of_gpu(uuid))

    def recorded_reading(self, uuid: str) -> Gpu | None:
        gpu = self._readings.read_if_whole(uuid)
        return gpu if gpu and gpu.epoch == self._host.epoch() else None

    def save_reading(self, gpu: Gpu) -> None:
        try:
            if self._readings.read_if_whole(gpu.uuid) != gpu:
                self._readings.write(gpu.uuid, gpu)
        except DiskError:
            # An old reading would be worse than none, and removing needs no room.
            self._readings.remove(gpu.uuid)

    def drop_reading(self, uuid: str) -> None:
        self._board.post_gpu(uuid, gpu=None)
        self._readings.remove(uuid)

    def set_regime(self, uuid: str, regime: Regime) -> None:
        self._refuse_if_damaged(uuid)
        self._regimes.write(uuid, regime)
        self._board.post_gpu(uuid, regime=regime)

    def edit_orders(self, uuid: str, **changes: Any) -> None:
        self._refuse_if_damaged(uuid)
        with self._editing.setdefault(uuid, threading.Lock()):
            orders = replace(self._board.gpus[uuid].orders, **changes)
            if orders != self._board.gpus[uuid].orders:
                self._orders.write(uuid, orders)
                self._board.post_gpu(uuid, orders=orders)

    def edit_health(self, uuid: str, edit: Callable[[Health], Health], *, by_admin: bool = False) -> None:
        """A fault takes effect even if the disk is full. The next edit tries the write again."""
        with self._editing.setdefault(uuid, threading.Lock()):
            facts = self._board.gpus.get(uuid)
            if facts is None:
                return
            before = in_boot(facts.health, self._host.boot_id())
            health = edit(before)
            if not by_admin:
                health = hold_out(
                    before, health, self._clock(), self._board.node.config.health.hold_out_seconds
                )
            if health == facts.health and uuid not in self._unsaved_health:
                return
            self._board.post_gpu(uuid, health=health)
            try:
                if not facts.damage:
                    self._health.write(uuid, health)
                self._unsaved_health.discard(uuid)
            except DiskError as error:
                if uuid not in self._unsaved_health:
                    log.error("its health is not on disk", gpu=facts.slot.name, error=str(error))
                self._unsaved_health.add(uuid)

    @property
    def health_is_saved(self) -> bool:
        return not self._unsaved_health

    def set_aside_damage(self, uuid: str) -> None:
        for records in self._own.values():
            records.set_aside_if_unreadable(uuid)
        self._unsaved_health.add(uuid)
        self._board.post_gpu(uuid, damage="")

    def forget(self, uuid: str) -> None:
        self._board.remove(uuid)
        for records in (self._readings, *self._own.values()):
            records.remove(uuid)

    def _refuse_if_damaged(self, uuid: str) -> None:
        facts = self._board.gpus[uuid]
        if facts.damage:
            raise DriverError(f"{facts.damage}. Check the GPU, then run `gpu-dra clear {facts.slot.name}`.")
