"""An event set: it follows the journal from each registration on, and sleeps on a bell."""

import threading
import time
from collections import deque
from typing import NamedTuple

from dra_driver.sim import journal
from dra_driver.sim.bell import Bell
from dra_driver.sim.codes import Code, Refused
from dra_driver.sim.state import Gpu
from dra_driver.sim.store import Store


class _Registration(NamedTuple):
    epoch: int
    types: int
    device: int


class EventSet:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._bell = Bell(store)
        self._lock = threading.Lock()
        self._position = journal.end(store)
        self._registered: dict[int, _Registration] = {}
        self._queue: deque[journal.Entry] = deque()
        self._lost = False
        self._freed = False
        self._waiters = 0

    def register(self, gpu: Gpu, types: int, device: int) -> None:
        with self._lock:
            # What came earlier goes by the earlier registrations.
            self._catch_up()
            if earlier := self._registered.get(gpu.slot):
                types |= earlier.types
            self._registered[gpu.slot] = _Registration(gpu.epoch, types, device)
            self._bell.ring()

    def wait(self, seconds: float) -> tuple[int, journal.Entry]:
        """The next event, with its device's handle."""
        deadline = time.monotonic() + seconds
        with self._lock:
            if self._freed:
                raise Refused(Code.INVALID_ARGUMENT)
            self._waiters += 1
        try:
            rang = self._bell.wait(0)
            while not (found := self._next(rang)):
                rang = self._bell.wait(max(0, deadline - time.monotonic()))
                if not rang and time.monotonic() >= deadline:
                    raise Refused(Code.TIMEOUT)
            return found
        finally:
            with self._lock:
                self._waiters -= 1
                self._pass_on()

    def free(self) -> None:
        with self._lock:
            self._freed = True
            self._pass_on()

    def _pass_on(self) -> None:
        if self._waiters:
            self._bell.ring()  # This thread may have taken a ring that another needs too.
        elif self._freed:
            self._bell.close()

    def _next(self, rang: bool) -> tuple[int, journal.Entry] | None:
        with self._lock:
            if self._freed:
                raise Refused(Code.INVALID_ARGUMENT)
            if rang:
                self._catch_up()
            if self._queue:
                entry = self._queue.popleft()
                return self._registered[entry.slot].device, entry
            if self._lost:
                raise Refused(Code.GPU_IS_LOST)
            return None

    def _catch_up(self) -> None:
        gpus = {slot: self._store.gpu(slot) for slot in self._registered}
        live = {slot: each for slot, each in self._registered.items() if each.epoch == gpus[slot].epoch}
        self._registered = live
        self._lost = any(gpus[slot].lost for slot in live)
        self._queue = deque(entry for entry in self._queue if entry.slot in live)
        for entry in journal.since(self._store, self._position):
            self._position += 1
            wanted = live.get(entry.slot)
            if wanted and wanted.epoch == entry.epoch and wanted.types & entry.type:
                self._queue.append(entry)
