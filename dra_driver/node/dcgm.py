"""Takes the GPU Operator's DCGM pods off the node for a reset. Deleting them would only bring them back."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dra_driver.cluster.node import OwnNode
from dra_driver.model.errors import DriverError
from dra_driver.node.board import Board

_LABELS = [
    f"nvidia.com/gpu.deploy.{name}" for name in ("dcgm", "dcgm-exporter", "dcgm-dra", "dcgm-exporter-dra")
]
# The value is its own record: whoever finds it while no reset runs turns it back.
_PAUSED = "paused-for-gpu-reset"
_EXIT_TIMEOUT = 90


class DcgmPause:
    def __init__(self, board: Board, node: OwnNode) -> None:
        self._board = board
        self._node = node
        self._lock = threading.Lock()
        self._pods_changed = threading.Condition()
        board.listen(self._notify, ["pods"])

    @contextmanager
    def paused(self) -> Iterator[None]:
        with self._lock:
            try:
                if self._board.node.config.health.pause_dcgm and (labels := self._labels_with("true")):
                    self._node.label(dict.fromkeys(labels, _PAUSED))
                    with self._pods_changed:
                        self._pods_changed.wait_for(lambda: not self._runs(labels), _EXIT_TIMEOUT)
                yield
            finally:
                with suppress(DriverError):
                    self._resume()

    def step(self) -> float | None:
        if not self._lock.acquire(blocking=False):
            return 1
        try:
            self._resume()
        finally:
            self._lock.release()
        return None

    def _resume(self) -> None:
        if labels := self._labels_with(_PAUSED):
            self._node.label(dict.fromkeys(labels, "true"))

    def _labels_with(self, value: str) -> list[str]:
        node = self._board.node.node
        return [label for label in _LABELS if node and node.metadata.labels.get(label) == value]

    def _runs(self, labels: list[str]) -> bool:
        return any(label in pod.spec.node_selector for pod in self._board.node.pods or () for label in labels)

    def _notify(self) -> None:
        with self._pods_changed:
            self._pods_changed.notify_all()
