"""What containers really hold, by their own /dev and the simulated GPUs, never by the driver's word."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dra_driver.sim.store import Store

_WHOLE = range(8)


@dataclass(frozen=True)
class Held:
    gpu: int
    slices: range
    serial: int | None
    """Of the GPU instance. Unlike its id and UUID, it is never used again. None for a whole GPU."""

    @property
    def place(self) -> tuple[int, int | None]:
        return self.gpu, None if self.serial is None else self.slices.start

    def overlaps(self, other: "Held") -> bool:
        return self.gpu == other.gpu and not set(self.slices).isdisjoint(other.slices)


@dataclass(frozen=True)
class Container:
    pod: str
    process: Path
    held: tuple[Held, ...]

    @property
    def runs(self) -> bool:
        return _pod_of(self.process) == self.pod


class Witness:
    def __init__(self, processes: Path, simulation: Path) -> None:
        self.processes = processes
        self.containers: dict[str, Container] = {}
        self._store = Store(simulation)

    def look(self) -> list[Container]:
        """Checks all running containers, and returns the new ones."""
        self.containers = {pod: one for pod, one in self.containers.items() if one.runs}
        new = []
        for process in sorted(self.processes.glob("[0-9]*"), key=lambda path: int(path.name)):
            if (pod := _pod_of(process)) and pod not in self.containers:
                one = Container(pod, process, self._held_by(process))
                if one.runs:
                    self._check_alone(one)
                    self.containers[pod] = one
                    new.append(one)
        for one in self.containers.values():
            self._check_intact(one)
        return new

    def commands(self) -> list[str]:
        """Of all the node's processes."""
        return [" ".join(_arguments(process)) for process in self.processes.glob("[0-9]*")]

    def _check_alone(self, one: Container) -> None:
        for i, held in enumerate(one.held):
            assert not any(map(held.overlaps, one.held[:i])), f"{one.pod} has {held} twice"
            for other in self.containers.values():
                shared = any(map(held.overlaps, other.held))
                assert not (shared and other.runs), f"{held} was given to both {one.pod} and {other.pod}"

    def _check_intact(self, one: Container) -> None:
        for held in one.held:
            gpu = self._store.gpu(held.gpu)
            standing = [instance.serial for instance in gpu.instances if instance.computes]
            intact = not gpu.mig if held.serial is None else held.serial in standing
            # The container is looked at after the GPU, so it ran when the GPU was read.
            assert intact or not one.runs, f"{held} was taken away from {one.pod} while it ran"

    def _held_by(self, process: Path) -> tuple[Held, ...]:
        dev, held = process / "root/dev", []
        with suppress(OSError):
            nodes = {path.name for path in (*dev.glob("nvidia*"), *dev.glob("nvidia-caps/*"))}
            for gpu in self._store.gpus():
                if f"nvidia{gpu.minor}" in nodes:
                    held += [
                        Held(gpu.slot, range(each.start, each.start + gpu.profile_of(each).size), each.serial)
                        for each in gpu.instances
                        if self._capability(gpu.minor, each.id) in nodes
                    ] or [Held(gpu.slot, _WHOLE, None)]
        return tuple(held)

    def _capability(self, minor: int, instance: int) -> str | None:
        access = self._store.host / f"proc/driver/nvidia/capabilities/gpu{minor}/mig/gi{instance}/access"
        with suppress(FileNotFoundError):
            return "nvidia-cap" + re.search(r"DeviceFileMinor: (\d+)", access.read_text())[1]
        return None


def _arguments(process: Path) -> list[str]:
    with suppress(OSError):
        return (process / "cmdline").read_text(errors="replace").split("\0")[:-1]
    return []


def _pod_of(process: Path) -> str | None:
    """The soak's containers run `sh -c SCRIPT POD`."""
    match _arguments(process):
        case ["sh", "-c", _, pod] if pod.startswith("soak-"):
            return pod
    return None
