"""Keeps off the GPUs while something else hands them out, holds them or partitions them."""

from collections.abc import Callable
from pathlib import Path

from dra_driver.kubelet.device_plugins import GPU_RESOURCE, Holding, answering_plugin, holdings
from dra_driver.model.facts import GpuFacts
from dra_driver.model.node_facts import EVERY_GPU
from dra_driver.model.objects import Pod
from dra_driver.model.rival_pods import allocator_among, mig_manager_among
from dra_driver.node.adopt import Adopter
from dra_driver.node.board import Board
from dra_driver.node.loops import Notices, until_tick
from dra_driver.store import files

HOLDERS_UNKNOWN = "it is not known yet which device plugins' pods still run"
_WHILE_RIVAL = 0.5


class Rivals:
    def __init__(
        self,
        board: Board,
        device_plugins: Path,
        other_dra_plugin: Callable[[], Path | None],
        adopter: Adopter,
        poll: float,
    ) -> None:
        self._board = board
        self._folder = device_plugins
        self._other_dra_plugin = other_dra_plugin
        self._adopter = adopter
        self._poll = poll
        self._notices = Notices()
        self._rival_pod: Pod | None = None
        self._checkpoint: tuple[bytes | None, list[Holding] | None] = None, []

    def step(self) -> float:
        # The rival first: once it has gone, the list of its holders can only shrink.
        rival = self._rival()
        if rival:
            self._board.hold("rival", rival)
        holders = self._device_plugin_holders()
        self._board.hold("device-plugin-holder", holders)
        self._notices.say(
            "holders", "; ".join(sorted(set(holders.values()))), ended="no device plugin's pod is left"
        )
        if self._board.node.pods is not None:
            manager = self._mig_manager()
            self._board.hold("mig-manager", manager)
            self._notices.say(
                "manager",
                manager and f"no hardware is changed while {manager}",
                ended="the MIG manager has gone",
            )
        rival = rival or self._adopter.adopt()
        self._board.hold("rival", rival)
        self._notices.say(
            "rival", rival and f"nothing is offered or changed while {rival}", ended="serving the GPUs"
        )
        return min(_WHILE_RIVAL, self._poll) if rival else until_tick(self._poll, turn=1)

    def _rival(self) -> str:
        if socket := self._other_dra_plugin():
            return f"another DRA plugin for NVIDIA GPUs answers on {socket}"
        node = self._board.node.node
        advertised = bool(node) and any(
            GPU_RESOURCE.fullmatch(name) and amount != "0"
            for name, amount in (node.status.allocatable if node else {}).items()
        )
        socket = answering_plugin(self._folder, gpus_advertised=advertised)
        if socket:
            return f"a device plugin answers on {socket}"
        if (pods := self._board.node.pods) is not None:
            self._rival_pod = allocator_among(pods)
        return f"the pod {self._rival_pod} of another GPU plugin is on this node" if self._rival_pod else ""

    def _mig_manager(self) -> str:
        pod = mig_manager_among(self._board.node.pods or ())
        return f"NVIDIA's MIG manager runs on this node (pod {pod})" if pod else ""

    def _device_plugin_holders(self) -> dict[str, str]:
        path = self._folder / "kubelet_internal_checkpoint"
        try:
            content = files.read(str(path))
        except files.DiskError as error:
            return {EVERY_GPU: f"a device plugin's pod may hold any GPU: {error}"}
        if content != self._checkpoint[0]:
            try:
                self._checkpoint = content, holdings(content) if content else []
            except ValueError:
                self._checkpoint = content, None
        found, pods = self._checkpoint[1], self._board.node.pods
        if found is None:
            return {EVERY_GPU: f"{path} cannot be read, so a device plugin's pod may hold any GPU"}
        if found and pods is None:
            earlier = self._board.node.holds.get("device-plugin-holder")
            never_known = self._board.node.tenancies is None
            return {EVERY_GPU: HOLDERS_UNKNOWN} if never_known else earlier or {}
        alive = {pod.kubelet_uid: pod for pod in pods or ()}
        holders: dict[str, str] = {}
        for holding in found:
            if pod := alive.get(holding.pod_uid):
                holders |= self._held_by(holding, pod)
        return holders

    def _held_by(self, holding: Holding, pod: Pod) -> dict[str, str]:
        gpus = list(self._board.gpus.values())
        held = [facts for facts in gpus if _is_in(holding, facts)]
        told = {uuid for facts in held for uuid in _uuids(facts)}
        if not held or not holding.uuids <= told:
            return {EVERY_GPU: f"pod {pod} holds a GPU through a device plugin, and which cannot be told"}
        return {
            facts.slot.uuid: f"pod {pod} holds {facts.slot.name} through a device plugin" for facts in held
        }


def _uuids(facts: GpuFacts) -> set[str]:
    partitions = facts.gpu.partitions if facts.gpu else ()
    return {facts.slot.uuid, *(c.uuid for partition in partitions for c in partition.computes if c.uuid)}


def _is_in(holding: Holding, facts: GpuFacts) -> bool:
    by_minor = facts.gpu is not None and facts.gpu.minor in holding.minors
    return by_minor or facts.slot.index in holding.indexes or not holding.uuids.isdisjoint(_uuids(facts))
