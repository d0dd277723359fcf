"""Lets go of NVML for someone else: the GPU Operator's upgrade, or an admin's own nvidia-smi."""

import threading
import time
from contextlib import ExitStack

import structlog

from dra_driver.hardware.nvml.client import Nvml
from dra_driver.model.errors import DriverError
from dra_driver.node.board import Board

log = structlog.get_logger()

_UPGRADE = "the GPU Operator is upgrading the NVIDIA driver"
_FOLLOWER_KEEPS_NVML = 2.0


def refuse_while_hung(board: Board, nvml: Nvml) -> None:
    """Comes before closing NVML by choice: a new session would hang in init, and see no GPU at all."""
    if hung := nvml.hung():
        names = sorted(facts.slot.name if (facts := board.gpus.get(uuid)) else uuid for uuid in hung)
        raise DriverError(
            f"NVML hangs on {', '.join(names)}, and once closed might not start again for any GPU. "
            "Reboot the node, or reset what hangs from outside the driver."
        )


class Detacher:
    def __init__(self, board: Board, nvml: Nvml) -> None:
        self._board = board
        self._nvml = nvml
        self._lock = threading.Lock()
        self._detachment: ExitStack | None = None
        self._has_closed = True

    def detach_for(self, seconds: float) -> None:
        """Returns once the session is closed. 0 attaches again."""
        if seconds:
            refuse_while_hung(self._board, self._nvml)
        self._board.post(detached_until=time.monotonic() + seconds)
        self.step()
        if seconds and not self._has_closed:
            raise DriverError(
                "the NVML worker is stuck in the kernel and still holds the GPUs; reboot the node"
            )

    def step(self) -> float | None:
        with self._lock:
            node = self._board.node.node
            if node:
                upgrading = any(
                    key.startswith("nvidia.com/gpu.deploy.") and "paused-for-driver-upgrade" in value
                    for key, value in node.metadata.labels.items()
                )
                self._board.hold("driver-upgrade", _UPGRADE if upgrading else "")
            left = self._board.node.detached_until - time.monotonic()
            why = self._board.node.held("driver-upgrade") or ("an admin has detached it" if left > 0 else "")
            if why and self._detachment is None:
                log.info("letting go of NVML", reason=why)
                self._detachment = ExitStack()
                self._has_closed = self._detachment.enter_context(self._nvml.detached(why))
            elif not why and self._detachment:
                log.info("taking up NVML again")
                self._detachment.close()
                self._detachment = None
            if not self._board.node.leading:
                # Its session would block the leader's resets.
                self._nvml.close_if_unused(_FOLLOWER_KEEPS_NVML)
                return _FOLLOWER_KEEPS_NVML
            return left if left > 0 else None
