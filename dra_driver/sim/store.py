"""The state folder. Readers take no lock; writers lock one record and replace it whole.

Locks nest in this order: the node, one GPU, the list of clients.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from dra_driver.sim.codes import SimulationError
from dra_driver.sim.state import Gpu, Node

T = TypeVar("T")


def replace(path: Path, content: bytes, mode: int = 0o644) -> None:
    """Write atomically, and not at all if nothing changes: a container may have the file mounted."""
    try:
        if path.read_bytes() == content:
            return
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(6).hex()}")
    draft.write_bytes(content)
    draft.chmod(mode)
    draft.replace(path)


def link(path: Path, target: str) -> None:
    if path.is_symlink() and str(path.readlink()) == target:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.host = self.folder / "host"
        self.state = self.folder / "state"
        self._prefix = f"{self.state}/"
        self._decoded: dict[str, tuple[bytes, Any]] = {}

    def exists(self) -> bool:
        return (self.state / "node.json").is_file()

    def require(self) -> None:
        if not self.exists():
            raise SimulationError(f"{self.folder} holds no simulation. Make one with `gpu-dra sim create`.")

    def node(self) -> Node:
        """A shared snapshot, as `gpu` gives too: do not change it."""
        return self._snapshot("node", Node)

    def gpu(self, slot: int) -> Gpu:
        return self._snapshot(f"gpu{slot}", Gpu)

    def gpus(self) -> list[Gpu]:
        return [self.gpu(slot) for slot in sorted(self.node().order)]

    def edit_node(self) -> AbstractContextManager[Node]:
        return self._edit("node", Node)

    def edit_gpu(self, slot: int) -> AbstractContextManager[Gpu]:
        return self._edit(f"gpu{slot}", Gpu)

    def save(self, record: Node | Gpu) -> None:
        name = "node" if isinstance(record, Node) else f"gpu{record.slot}"
        replace(self.state / f"{name}.json", msgspec.json.encode(record))

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        # A descriptor of its own each time, so that it excludes threads too.
        descriptor = os.open(f"{self._prefix}{name}.lock", os.O_RDONLY | os.O_CREAT, 0o644)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    @contextmanager
    def _edit(self, name: str, kind: type[Any]) -> Iterator[Any]:
        with self.lock(name):
            record = msgspec.json.decode(self._read(name), type=kind)
            yield record
            self.save(record)

    def _read(self, name: str) -> bytes:
        # Every NVML call comes through here, so it spares itself pathlib and buffering.
        descriptor = os.open(f"{self._prefix}{name}.json", os.O_RDONLY)
        try:
            return os.read(descriptor, 1 << 16)
        finally:
            os.close(descriptor)

    def _snapshot(self, name: str, kind: type[T]) -> T:
        content = self._read(name)
        known = self._decoded.get(name)
        if known is None or known[0] != content:
            known = self._decoded[name] = (content, msgspec.json.decode(content, type=kind))
        record: T = known[1]
        return record
