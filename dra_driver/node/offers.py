"""The present offer of every GPU, computed anew only for those whose facts changed."""

from dra_driver.model.facts import Features, GpuFacts
from dra_driver.model.offer import GpuOffer, offer
from dra_driver.node.board import Board


class Offers:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._known: dict[str, tuple[tuple[GpuFacts, Features, tuple[str, ...]], GpuOffer | None]] = {}

    def current(self) -> list[GpuOffer]:
        node, known = self._board.node, {}
        for uuid, facts in self._board.gpus.items():
            inputs = facts, node.features or Features(), node.config.health.evict
            earlier = self._known.get(uuid)
            known[uuid] = earlier if earlier and earlier[0] == inputs else (inputs, offer(*inputs))
        self._known = known
        return [each for _, each in known.values() if each]

    def complaints(self) -> dict[str, str]:
        """What is wrong with each device that is on offer or in use; nothing, for a healthy one."""
        faults = {offered.device.name: offered.faults for each in self.current() for offered in each.devices}
        for uuid, facts in self._board.gpus.items():
            for record in facts.claims.live:
                for device in (grant.device for grant in record.grants if grant.gpu == uuid):
                    faults[device.name] = tuple(f for f in facts.health.faults if f.covers(device.span))
        return {name: "; ".join(fault.detail for fault in each) for name, each in faults.items()}
