"""A loop for each source in the config."""

import time
from functools import partial

from dra_driver.model import health
from dra_driver.model.errors import DriverError
from dra_driver.model.health_config import Source
from dra_driver.model.opinions import Opinion, after_opinions, concerns, thresholds
from dra_driver.node.board import Board
from dra_driver.node.ledger import Ledger
from dra_driver.node.loops import Loop, Loops, Notices

_TIMEOUT = 5.0


class Sources:
    def __init__(self, board: Board, ledger: Ledger, loops: Loops) -> None:
        self._board = board
        self._ledger = ledger
        self._loops = loops
        self._notices = Notices()
        self._running: dict[str, tuple[Source, Loop]] = {}

    def step(self) -> None:
        node = self._board.node
        if node.entries is None or not node.looked:
            return
        wanted = {source.name: source for source in node.config.health.sources}
        for name, (source, loop) in list(self._running.items()):
            if wanted.get(name) != source:
                loop.stop()
                del self._running[name]
        for name, source in wanted.items():
            if name not in self._running:
                # A server that drips its headers can hold a step for ever, which must not fail liveness.
                loop = Loop("source", partial(self._poll, source), blocks=True, source=name)
                self._running[name] = source, loop
                self._loops.start(loop)
        dropped = partial(
            health.without, ended=lambda fault: fault.kind == "outside" and fault.code not in wanted
        )
        for uuid in self._board.gpus:
            self._ledger.edit_health(uuid, dropped)

    def _poll(self, source: Source) -> float:
        slots = [facts.slot for facts in self._board.gpus.values() if not facts.slot.is_unseen]
        try:
            opinions = _ask(source)
            if not any(concerns(opinion, slot) for opinion in opinions for slot in slots):
                raise DriverError("it says nothing of this node's GPUs")
        except DriverError as error:
            if not self._notices.is_standing(source.name):
                message = f"the health source {source.name} is of no use, and its faults will expire: {error}"
                self._notices.say(source.name, message)
            return source.interval_seconds
        self._notices.say(source.name, "", ended=f"the health source {source.name} answers")
        for slot in slots:
            if own := [opinion for opinion in opinions if concerns(opinion, slot)]:
                self._ledger.edit_health(
                    slot.uuid, partial(after_opinions, source=source, opinions=own, now=time.time())
                )
        return source.interval_seconds


def _ask(source: Source) -> list[Opinion]:
    # Imported here, since most nodes have no source and memory counts.
    from dra_driver.node.sources import grpc_health, prometheus

    if source.socket:
        return grpc_health.ask(source.socket, _TIMEOUT)
    return prometheus.ask(source.url or "", thresholds(source), _TIMEOUT)
