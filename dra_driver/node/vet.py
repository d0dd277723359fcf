"""Keeps a new instance that cannot work from taking over from one that does.

The kubelet calls whichever registered last, and a rollout goes on once that is ready.
"""

from collections.abc import Callable

from dra_driver.hardware.driver_files import driver_edits
from dra_driver.hardware.nvml.client import NoDriver, Nvml, NvmlAbsent, NvmlTimeout
from dra_driver.hardware.roots import Roots
from dra_driver.model.errors import DriverError
from dra_driver.node.board import Board


class Vetter:
    def __init__(self, board: Board, roots: Roots, nvml: Nvml, has_peer: Callable[[], bool]) -> None:
        self._board = board
        self._roots = roots
        self._nvml = nvml
        self._has_peer = has_peer

    def objection(self) -> str:
        node = self._board.node
        if node.leading or not self._has_peer():
            return ""
        if node.node is None or node.pods is None:
            return "the API server has not answered"
        if node.entries is None:
            return node.config_error or "the config is not known yet"
        # Only what the other instance can do is asked of this one.
        gpu = next((facts.gpu for facts in self._board.gpus.values() if facts.gpu), None)
        if gpu is None or node.held("driver-upgrade"):
            return ""
        try:
            driver_edits(self._roots, gpu.driver_version)
            self._nvml.scan()
        except DriverError as error:
            is_a_sick_gpu = isinstance(error, NvmlAbsent | NvmlTimeout) and not isinstance(error, NoDriver)
            return "" if is_a_sick_gpu else str(error)
        return ""
