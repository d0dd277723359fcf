"""Listens to one GPU's events. Each has a set of its own, as a lost GPU fails the wait of its whole set."""

import contextlib
import threading
from collections.abc import Callable

import pynvml

from dra_driver.hardware.nvml.calls import Handle, optional
from dra_driver.hardware.nvml.protocol import TIMEOUT
from dra_driver.model.gpu import GpuEvent

_XID, _FATAL_POISON = 0x8, 0x2000
# Double-bit ECC, MIG layout, DRAM retirement and its failure, GPU unavailable, recovery action.
_CUES = 0x2 | 0x100 | 0x400 | 0x800 | 0x4000 | 0x8000
_NO_INSTANCE = 0xFFFFFFFF
_WAIT_MS = 30_000
_PAUSE_AFTER_ERROR = 1.0


class Listener:
    def __init__(self, handle: Handle, uuid: str, emit: Callable[[GpuEvent], None]) -> None:
        self._uuid = uuid
        self._emit = emit
        self._stopped = threading.Event()
        # One unsupported bit would register nothing.
        wanted = (_XID | _FATAL_POISON | _CUES) & (optional("nvmlDeviceGetSupportedEventTypes", handle) or 0)
        if not wanted:
            return
        self._events = pynvml.nvmlEventSetCreate()
        try:
            pynvml.nvmlDeviceRegisterEvents(handle, wanted, self._events)
        except pynvml.NVMLError:
            # Polling and the kernel's log still cover the GPU, and the next reading tries again.
            self._close()
            return
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def stopped(self) -> bool:
        return self._stopped.is_set()

    def stop(self) -> None:
        self._stopped.set()

    def _listen(self) -> None:
        while not self.stopped:
            try:
                data = pynvml.nvmlEventSetWait(self._events, _WAIT_MS)
            except pynvml.NVMLError as error:
                if error.value == TIMEOUT:
                    continue
                self._emit(GpuEvent(self._uuid))
                self._stopped.wait(_PAUSE_AFTER_ERROR)
                break
            xid = data.eventData if data.eventType & _XID else None
            instance = None if data.gpuInstanceId == _NO_INSTANCE else data.gpuInstanceId
            self._emit(GpuEvent(self._uuid, xid, instance, bool(data.eventType & _FATAL_POISON)))
        self._close()

    def _close(self) -> None:
        self.stop()
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlEventSetFree(self._events)
