"""The worker's operations on one GPU. Only that GPU's thread calls them."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pynvml
from msgspec.structs import replace

from dra_driver.hardware.nvml import mig
from dra_driver.hardware.nvml.calls import Handle, Refused, optional
from dra_driver.hardware.nvml.describe import describe
from dra_driver.hardware.nvml.events import Listener
from dra_driver.hardware.nvml.protocol import IN_USE, NOT_FOUND, Apply, Read, change_lock_name
from dra_driver.hardware.nvml.vitals import read_vitals
from dra_driver.model import steps
from dra_driver.model.gpu import Gpu, GpuEvent, Process, Reading

_LOCK_POLL = 0.02


class GpuSession:
    def __init__(self, uuid: str, locks: Path | None, emit: Callable[[GpuEvent], None]) -> None:
        self._uuid = uuid
        self._locks = locks
        self._emit = emit
        self._handle: Handle | None = None
        self._listener: Listener | None = None
        self._described: tuple[object, Gpu] | None = None

    def read(self, operation: Read, deadline: float) -> Reading:
        if operation.settled:
            with self._change_lock(deadline):
                pass
        try:
            return self._read()
        except pynvml.NVMLError as error:
            # A partition that goes while the GPU is being read leaves a dead handle.
            if error.value not in (pynvml.NVML_ERROR_INVALID_ARGUMENT, NOT_FOUND):
                raise
            return self._read()

    def apply(self, operation: Apply, deadline: float) -> None:
        with self._change_lock(deadline):
            gpu = self._described[1] if self._described else self._read().gpu
            for step in operation.steps:
                try:
                    if time.monotonic() > deadline:
                        raise Refused(pynvml.NVML_ERROR_TIMEOUT, "the time ran out")
                    mig.apply(self._live_handle(), gpu, step)
                except pynvml.NVMLError as error:
                    raise Refused(error.value, f"cannot {steps.describe(step, gpu)}: {error}") from None
                except Refused as error:
                    raise Refused(error.code, f"cannot {steps.describe(step, gpu)}: {error}") from None

    def processes(self) -> list[Process]:
        handle = self._live_handle()
        compute = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        graphics = optional("nvmlDeviceGetGraphicsRunningProcesses", handle) or []
        return [Process(pid) for pid in sorted({process.pid for process in (*compute, *graphics)})]

    def _read(self) -> Reading:
        handle = self._live_handle()
        # Events are not replayed, so state is read after registering.
        if self._listener is None or self._listener.stopped:
            self._listener = Listener(handle, self._uuid, self._emit)
        vitals = read_vitals(handle)
        mode = optional("nvmlDeviceGetMigMode", handle)
        current, pending = (bool(mode[0]), bool(mode[1])) if mode else (None, None)
        # NVLinks come up with the fabric, and go down in MIG mode.
        validity = current, vitals.fabric, pynvml.nvmlDeviceGetMinorNumber(handle)
        if self._described is None or self._described[0] != validity:
            self._described = validity, describe(handle, self._uuid, has_mig=mode is not None)
        gpu = self._described[1]
        partitions = mig.read_partitions(handle, gpu.profiles) if current else ()
        return Reading(replace(gpu, mig=current, mig_pending=pending, partitions=partitions), vitals)

    def _live_handle(self) -> Handle:
        """After a reset a handle is dead, or names another GPU."""
        with suppress(pynvml.NVMLError):
            if self._handle is not None and pynvml.nvmlDeviceGetUUID(self._handle) == self._uuid:
                return self._handle
        if self._listener:
            self._listener.stop()
        self._handle = self._described = None
        self._handle = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
        return self._handle

    @contextmanager
    def _change_lock(self, deadline: float) -> Iterator[None]:
        """Outlives a killed driver's own lock, so that its worker cannot act late on the next tenant."""
        if self._locks is None:
            yield
            return
        # Read-only, so that a lock that exists can be taken on a disk that has turned read-only.
        descriptor = os.open(self._locks / change_lock_name(self._uuid), os.O_RDONLY | os.O_CREAT, 0o600)
        with os.fdopen(descriptor) as file:
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if time.monotonic() + 10 * _LOCK_POLL > deadline:
                    raise Refused(IN_USE, "an earlier change to it has not finished")
                time.sleep(_LOCK_POLL)
            yield
