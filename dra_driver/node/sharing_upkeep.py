"""Notices an MPS daemon that is dead or silent, and removes the daemons and folders that no claim has."""

import time
from collections.abc import Callable

from dra_driver.model.claims import ClaimRecord
from dra_driver.model.sharing_plan import DAEMON_PREFIX, daemon_names
from dra_driver.model.sharing_pod import DRIVER_LABEL
from dra_driver.model.slices import Pool
from dra_driver.node.board import Board
from dra_driver.node.ledger import Ledger
from dra_driver.node.sharing import Sharing
from dra_driver.node.sharing_daemons import Daemons

_SWEEP = 60.0
_PROBE = 15.0
_WHILE_MISSING = 2.0
_TIMEOUT = 30.0


class SharingUpkeep:
    def __init__(
        self,
        pool: Pool,
        board: Board,
        ledger: Ledger,
        sharing: Sharing,
        daemons: Daemons,
        converge_soon: Callable[[str], None],
    ) -> None:
        self._pool = pool
        self._board = board
        self._ledger = ledger
        self._sharing = sharing
        self._daemons = daemons
        self._converge_soon = converge_soon
        self._next_sweep = 0.0
        self._next_probe = 0.0

    def step(self) -> float | None:
        node = self._board.node
        if node.pods is None or not node.looked or node.held("rival"):
            return None
        running = {
            pod.metadata.name
            for pod in node.pods
            if pod.metadata.name.startswith(DAEMON_PREFIX)
            and pod.metadata.namespace == self._daemons.namespace
            and pod.metadata.labels.get(DRIVER_LABEL) == self._pool.driver
            and pod.metadata.deletion_timestamp is None
        }
        wanted = {
            name: uuid
            for uuid, facts in self._board.gpus.items()
            for name in daemon_names(facts.claims.holding(uuid))
        }
        missing = wanted.keys() - running
        for name in missing:
            self._converge_soon(wanted[name])
        if time.monotonic() >= self._next_probe:
            for name in filter(self._daemons.is_silent, wanted.keys() & running):
                self._converge_soon(wanted[name])
            self._next_probe = time.monotonic() + _PROBE
        if time.monotonic() >= self._next_sweep:
            self._sweep((running | self._daemons.with_folders()) - wanted.keys())
            self._next_sweep = time.monotonic() + _SWEEP
        due = min(self._next_sweep, self._next_probe) if wanted else self._next_sweep
        # A daemon whose pod is being deleted may still answer, and so pass for running.
        return _WHILE_MISSING if missing else max(due - time.monotonic(), 0)

    def _sweep(self, daemons: set[str]) -> None:
        """A record is written before its daemon or folder is made, so one without a record is a stray."""
        for name in daemons:
            self._remove_if_stray(name)
        for uid in self._sharing.claims_with_files():
            if not self._ledger.claims.has(uid):
                self._sharing.remove_files(uid)

    def _remove_if_stray(self, name: str) -> None:
        def may_be_wanted() -> bool:
            records = [stored.record for stored in self._ledger.claims.all()]
            return any(not isinstance(r, ClaimRecord) or name in daemon_names(r.grants) for r in records)

        self._daemons.stop(name, time.monotonic() + _TIMEOUT, unless=may_be_wanted)
