"""The two loops of one GPU. Each GPU has its own, so a slow one delays no other."""

import time
from collections.abc import Callable

from dra_driver.model.slots import Slot
from dra_driver.node.board import Board
from dra_driver.node.loops import Loop, Loops, until_tick
from dra_driver.node.tend import Tender
from dra_driver.node.watch import Examiner

# However many events come, the GPU is read at most this often.
_READ_SPACING = 0.02
# The node's own polls come first. Listing partitions takes many times as long as the rest of a reading.
_FIRST_TURN, _TURNS_WITH_PARTITIONS = 3, 25


class GpuCrew:
    def __init__(
        self,
        slot: Slot,
        board: Board,
        examiner: Examiner,
        tender: Tender,
        loops: Loops,
        poll: float,
        on_look: Callable[[], None],
    ) -> None:
        self.looked = False
        self._uuid = slot.uuid
        self._board = board
        self._examiner = examiner
        self._tender = tender
        self._poll = poll
        self._on_look = on_look
        self._examined = False
        self._last_read = 0.0
        self._watch_loop = Loop("watch", self._watch, gpu=slot.name)
        self._tend_loop = Loop("tend", self._tend, gpu=slot.name)
        facts = ("verdict", "holds", "orders", "health", "features", "config", "damage", "mode_refused")
        board.listen(self._tend_loop.wake, facts, slot.uuid)
        loops.start(self._watch_loop)
        loops.start(self._tend_loop)

    def cue(self) -> None:
        self._watch_loop.wake()

    def refresh(self) -> None:
        self._tender.stale = True
        self._watch_loop.wake()

    def stop(self) -> None:
        self._watch_loop.stop()
        self._tend_loop.stop()

    def _watch(self) -> float | None:
        if (wait := self._last_read + _READ_SPACING - time.monotonic()) > 0:
            return wait
        self._last_read = time.monotonic()
        reading = self._examiner.examine(self._uuid)
        facts = self._board.gpus.get(self._uuid)
        if facts is None:
            return None
        self._tender.stale |= reading is not None and reading.gpu != facts.gpu
        # Health comes first, so that a broken GPU is never offered for a moment.
        if not self._examined or (reading and self._tender.stale):
            self._examined = True
            self._tend_loop.wake()
        ends = [fault.expires - time.time() for fault in facts.health.faults if fault.expires]
        turns = _TURNS_WITH_PARTITIONS if facts.gpu and facts.gpu.partitions else 1
        return max(min([until_tick(self._poll, _FIRST_TURN + facts.slot.index * turns), *ends]), 0)

    def _tend(self) -> float | None:
        if not self._examined:
            return None
        try:
            return self._tender.step()
        finally:
            if not self.looked:
                self.looked = True
                self._on_look()
