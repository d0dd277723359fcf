"""Gives the node back: stop offering, wait for the claims, undo the layouts, leave nothing."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from dra_driver.node.board import Board
from dra_driver.node.ledger import Ledger
from dra_driver.node.node_object import CONDITION
from dra_driver.node.tend import BINDING_DELAY
from dra_driver.store.records import Records

_KEY = "handback"
_DETAIL = "the node is being handed back; `gpu-dra handback --undo` offers it again"


class Handback:
    def __init__(self, board: Board, ledger: Ledger) -> None:
        self._board = board
        self._ledger = ledger
        self._records = Records(ledger.folder, bool)
        self._was_listed = False
        self._bound_by = 0.0
        board.listen(self._follow_slices, ["listed"])

    def recall(self) -> None:
        self._board.hold("handback", _DETAIL if _KEY in self._records.keys() else "")  # noqa: SIM118

    def order(self, *, undo: bool) -> None:
        if undo:
            self._records.remove(_KEY)
        else:
            self._records.write(_KEY, True)
        self.recall()

    def waiting_for(self) -> list[str]:
        """Empty once the node has been handed back."""
        node = self._board.node
        if not node.held("handback"):
            return ["`gpu-dra handback` to be run"]
        waits = [f"claim {getattr(s.record, 'claim', s.uid)}" for s in self._ledger.claims.all()]
        waits += [f"pod {tenancy.pod}" for tenancy in node.tenancies or ()]
        if node.listed != frozenset() or node.tenancies is None or time.monotonic() < self._bound_by:
            waits.append("the slices to go")
        if not node.looked:
            waits.append("a first look at the GPUs")
        if node.node and any(each.type == CONDITION for each in node.node.status.conditions):
            waits.append(f"the condition {CONDITION} to go")
        for facts in self._board.gpus.values():
            if facts.gpu and not facts.follows_rule:
                waits.append(f"{facts.slot.name}: {facts.progress.detail or 'its layout to be undone'}")
            elif not facts.gpu and facts.regime.layout:
                waits.append(f"{facts.slot.name}: NVML to show it, so that its layout can be undone")
        return waits

    def remove_state(self) -> None:
        shutil.rmtree(self._ledger.folder, ignore_errors=True)
        with suppress(OSError):
            Path(self._ledger.folder).parent.rmdir()

    def _follow_slices(self) -> None:
        """A pod that was given one of the last devices shows only when it binds."""
        if self._was_listed:
            self._bound_by = time.monotonic() + BINDING_DELAY
        self._was_listed = bool(self._board.node.listed)
