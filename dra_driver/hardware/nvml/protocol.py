"""What crosses the pipe to the NVML worker, a line of JSON each. Requests are whole operations."""

from typing import Any

from msgspec import Raw, Struct

from dra_driver.model.gpu import GpuEvent
from dra_driver.model.slots import Sighting
from dra_driver.model.steps import Step

# NVML's return codes, here so that the daemon need not import pynvml.
UNINITIALIZED = 1
NOT_SUPPORTED = 3
NOT_FOUND = 6
DRIVER_NOT_LOADED = 9
TIMEOUT = 10
LIBRARY_NOT_FOUND = 12
GPU_IS_LOST = 15
RESET_REQUIRED = 16
VERSION_MISMATCH = 18
IN_USE = 19
UNKNOWN = 999


class Settings(Struct, frozen=True):
    library: str | None
    simulation: str | None
    locks: str | None
    """The folder of the locks held while a GPU is changed; None for a worker that only reads."""


class Scan(Struct, frozen=True, tag=True):
    pass


class Scanned(Struct, frozen=True):
    count: int
    gpus: tuple[Sighting, ...]
    """Fewer than `count` when some did not answer."""
    lost: int = 0
    """How many of those NVML calls lost. It does not say which they are."""
    hanging: int = 0
    """How many of those still owe an answer."""

    def fails_as_a_whole(self, bound: int) -> bool:
        """Whether NVML shows none of several GPUs, short of calling each one lost."""
        return bound > 1 and not self.gpus and not 0 < self.count == self.lost


class Read(Struct, frozen=True, tag=True):
    gpu: str
    settled: bool = False
    """First wait for whoever is still changing the GPU, such as the worker of a killed driver."""


class Apply(Struct, frozen=True, tag=True):
    gpu: str
    steps: tuple[Step, ...]


class ListProcesses(Struct, frozen=True, tag=True):
    gpu: str


Operation = Scan | Read | Apply | ListProcesses


class Request(Struct, frozen=True):
    id: int
    deadline: float
    """On the monotonic clock, which processes share. Nothing is begun after it."""
    operation: Operation


class Failure(Struct, frozen=True):
    code: int
    message: str


class Started(Struct, frozen=True, tag=True):
    failure: Failure | None = None


class Reply(Struct, frozen=True, tag=True):
    id: int
    result: Raw = Raw(b"null")
    failure: Failure | None = None


class Happened(Struct, frozen=True, tag=True):
    event: GpuEvent


Message: Any = Started | Reply | Happened


def change_lock_name(uuid: str) -> str:
    return f"{uuid}.change"
