"""Resets a GPU: gets past all that holds it, and puts everything back, after a kill too."""

import threading
import time
from contextlib import suppress

import structlog

from dra_driver.hardware import smi
from dra_driver.hardware.host import Host
from dra_driver.hardware.nvml.client import Nvml
from dra_driver.hardware.nvml.protocol import change_lock_name
from dra_driver.model import health
from dra_driver.model.errors import DriverError
from dra_driver.model.facts import GpuFacts
from dra_driver.model.gpu import Reading
from dra_driver.model.holds import ResetOrder, freezing
from dra_driver.model.recovery import attempts_made, auto_reset_due, wants_auto_reset
from dra_driver.model.steps import Create, SetMigMode, Step
from dra_driver.node.board import Board
from dra_driver.node.converge import Converger
from dra_driver.node.dcgm import DcgmPause
from dra_driver.node.detach import refuse_while_hung
from dra_driver.node.ledger import Ledger
from dra_driver.node.watch import Examiner
from dra_driver.node.xids import XidIntake

log = structlog.get_logger()

_WHILE_BUSY = 0.5
_WHILE_NVML_IS_AWAY = 2.0
_TIMEOUT = 120.0


class Resetter:
    def __init__(
        self,
        board: Board,
        ledger: Ledger,
        host: Host,
        nvml: Nvml,
        converger: Converger,
        examiner: Examiner,
        xids: XidIntake,
        dcgm: DcgmPause,
    ) -> None:
        self._board = board
        self._ledger = ledger
        self._host = host
        self._nvml = nvml
        self._converger = converger
        self._examiner = examiner
        self._xids = xids
        self._dcgm = dcgm
        # NVML is closed for the whole node meanwhile.
        self._one_at_a_time = threading.Lock()
        # An order either ends or begins. The GPU's lock cannot see to that, as a cancel would wait for it.
        self._ordering = threading.RLock()
        self._begun: set[str] = set()

    def order(self, uuid: str) -> None:
        refuse_while_hung(self._board, self._nvml)
        with self._ordering:
            self._ledger.edit_orders(uuid, reset=ResetOrder(time.time()), reset_error="")

    def cancel(self, uuid: str) -> None:
        with self._ordering:
            facts = self._board.gpus[uuid]
            if uuid in self._begun:
                raise DriverError(f"the reset of {facts.slot.name} has begun, and cannot be cancelled.")
            self._end_order(uuid, "it was cancelled" if facts.orders.reset else "")

    def attend(self, uuid: str) -> float | None:
        """Does what is due. Returns the seconds until something may be."""
        self._drop_if_obsolete(uuid)
        self._finish_restoring(uuid)
        facts, now = self._board.gpus[uuid], time.time()
        order = facts.orders.reset
        due = now if order else auto_reset_due(facts, self._board.node.config.health, now)
        if due is None or due > now:
            return None if due is None else due - now
        if _is_busy(facts) or self._nvml.is_detached:
            return _WHILE_BUSY
        if (order is None or order.automatic) and not self._nvml_works():
            return _WHILE_NVML_IS_AWAY
        if order or self._order_if_idle(uuid):
            try:
                self._carry_out(uuid)
            finally:
                self._begun.discard(uuid)
        return _WHILE_BUSY

    def perform(self, uuid: str) -> None:
        """The reset alone. The caller holds the GPU's lock."""
        with self._one_at_a_time, self._dcgm.paused():
            self._reset(uuid, by_admin=False)

    def _end_order(self, uuid: str, problem: str, **changes: object) -> None:
        boot_id = self._host.boot_id()
        self._ledger.edit_orders(uuid, reset=None, reset_error=problem, reset_boot_id=boot_id, **changes)

    def _drop_if_obsolete(self, uuid: str) -> None:
        with self._ordering:
            facts = self._board.gpus[uuid]
            order = facts.orders.reset
            if order and order.automatic and not wants_auto_reset(facts, self._board.node.config.health):
                log.info("the automatic reset is no longer due", gpu=facts.slot.name)
                self._end_order(uuid, "", auto_resets=max(facts.orders.auto_resets - 1, 0))
            elif order and facts.excluded:
                self._end_order(uuid, "it was dropped, as the config excludes the GPU")

    def _begin(self, uuid: str) -> ResetOrder | None:
        """The order, if it still stands after all the waiting. The caller holds the GPU's lock."""
        with self._ordering:
            self._drop_if_obsolete(uuid)
            facts = self._ledger.view(uuid)
            if facts.orders.reset is None or _is_busy(facts):
                return None
            self._begun.add(uuid)
            return facts.orders.reset

    def _finish_restoring(self, uuid: str) -> None:
        orders = self._board.gpus[uuid].orders
        if orders.reset is None and (orders.restore_persistence or orders.restore_partitions is not None):
            # A GPU that does not answer may need the very reset that an error here would keep from it.
            with self._ledger.locks.gpus([uuid], time.monotonic() + _TIMEOUT), suppress(DriverError):
                self._restore_persistence(uuid)
                self._restore_partitions(uuid)

    def _nvml_works(self) -> bool:
        try:
            return not self._nvml.hung() and self._nvml.scan().count > 0
        except DriverError:
            return False

    def _order_if_idle(self, uuid: str) -> bool:
        with self._ledger.locks.gpus([uuid], time.monotonic() + _TIMEOUT), self._ordering:
            facts, now = self._ledger.view(uuid), time.time()
            due = auto_reset_due(facts, self._board.node.config.health, now)
            if _is_busy(facts) or facts.orders.reset or due is None:
                return False
            attempts = attempts_made(facts.orders, now) + 1
            self._ledger.edit_orders(
                uuid, reset=ResetOrder(now, True), auto_resets=attempts, last_auto_reset=now
            )
            return True

    def _carry_out(self, uuid: str) -> None:
        name, problem = self._board.gpus[uuid].slot.name, ""
        try:
            # DCGM goes first: its pod ends only once its claim is unprepared, which takes the GPU's lock.
            # All of it is done in turn, since the next reset would close NVML on this one's checks.
            with (
                self._one_at_a_time,
                self._dcgm.paused(),
                self._ledger.locks.gpus([uuid], time.monotonic() + _TIMEOUT),
            ):
                order = self._begin(uuid)
                if order is None:
                    return
                log.info("resetting", gpu=name, automatic=order.automatic)
                self._reset_and_verify(uuid, by_admin=not order.automatic)
            log.info("the reset worked", gpu=name)
        except DriverError as error:
            problem = str(error)
            log.error("the reset failed", gpu=name, error=problem)
        order = self._board.gpus[uuid].orders.reset
        # The pause runs from the attempt's end, as one attempt can outlast it.
        ended = {"last_auto_reset": time.time()} if order and order.automatic else {}
        self._end_order(uuid, problem, **ended)

    def _reset_and_verify(self, uuid: str, *, by_admin: bool) -> None:
        self._reset(uuid, by_admin=by_admin)
        deadline = time.monotonic() + 2 * self._nvml.timeout
        while self._examiner.examine(uuid, by_admin=by_admin) is None:
            if time.monotonic() > deadline:
                # Its last reading is from before the reset, and must not be offered.
                self._ledger.drop_reading(uuid)
                raise DriverError("NVML cannot read it after the reset")
            time.sleep(_WHILE_BUSY)
        self._restore_partitions(uuid)
        self._converger.converge(uuid, time.monotonic() + _TIMEOUT, idle=True)
        faults = self._board.gpus[uuid].health.faults
        if left := [f.detail for f in faults if f.kind not in ("hold-out", "outside", "fabric")]:
            raise DriverError(f"it is still faulty after the reset: {'; '.join(left)}")
        if by_admin:
            self._ledger.edit_health(
                uuid, lambda h: health.without(h, lambda f: f.kind == "hold-out"), by_admin=True
            )
            self._ledger.edit_orders(uuid, auto_resets=0)

    def _reset(self, uuid: str, *, by_admin: bool) -> None:
        reading = self._examiner.examine(uuid)
        # After that reading, which may be the first to meet a hang.
        refuse_while_hung(self._board, self._nvml)
        self._note_what_to_restore(uuid, reading)
        with self._nvml.detached("a GPU is being reset"):
            try:
                self._run_nvidia_smi(uuid, by_admin=by_admin)
            finally:
                self._restore_persistence(uuid)

    def _note_what_to_restore(self, uuid: str, reading: Reading | None) -> None:
        facts = self._board.gpus[uuid]
        gpu = reading.gpu if reading else facts.gpu
        if facts.health.persistence:
            self._ledger.edit_orders(uuid, restore_persistence=True)
        unruled = facts.regime.rule.mode in ("as-found", "on-demand")
        if gpu and gpu.mig and gpu.mig_pending and unruled and facts.orders.restore_partitions is None:
            own = {
                p.site
                for grant in facts.claims.leaving(uuid)
                if grant.device.on_demand
                for p in grant.placements
            }
            self._ledger.edit_orders(
                uuid, restore_partitions=tuple(p for p in gpu.placements if p.site not in own)
            )

    def _run_nvidia_smi(self, uuid: str, *, by_admin: bool) -> None:
        facts = self._board.gpus[uuid]
        with self._ledger.locks.hold(change_lock_name(uuid), time.monotonic() + smi.RESET_TIMEOUT) as lock:
            if facts.orders.restore_persistence:
                smi.set_persistence(self._host.roots, uuid, False, lock)
            try:
                with self._xids.noting(uuid) as seen:
                    smi.reset(self._host.roots, uuid, lock)
                    self._ledger.edit_health(uuid, lambda h: health.after_reset(h, seen), by_admin=by_admin)
            except DriverError as error:
                holders = self._host.holders(facts.gpu.minor) if facts.gpu else []
                if not holders:
                    raise
                raise DriverError(f"it is held by {', '.join(map(str, holders))}; {error}") from None

    def _restore_persistence(self, uuid: str) -> None:
        if self._board.gpus[uuid].orders.restore_persistence:
            with self._ledger.locks.hold(
                change_lock_name(uuid), time.monotonic() + smi.RESET_TIMEOUT
            ) as lock:
                smi.set_persistence(self._host.roots, uuid, True, lock)
            self._ledger.edit_orders(uuid, restore_persistence=False)

    def _restore_partitions(self, uuid: str) -> None:
        """One try, once the GPU answers: by the time of another, someone may want it otherwise."""
        placements = self._board.gpus[uuid].orders.restore_partitions
        if placements is None:
            return
        gpu = self._converger.read(uuid)
        steps: list[Step] = [] if gpu.mig else [SetMigMode(True)]
        steps += [Create(placement) for placement in placements if placement not in gpu.placements]
        try:
            if steps and not self._ledger.view(uuid).claims.holding(uuid):
                self._nvml.apply(uuid, steps, _TIMEOUT)
        finally:
            self._ledger.edit_orders(uuid, restore_partitions=None)


def _is_busy(facts: GpuFacts) -> bool:
    """An allocated claim that is not prepared does not count: it is refused until the layout is back."""
    return bool(facts.claims.holding(facts.slot.uuid) or freezing(facts.all_holds))
