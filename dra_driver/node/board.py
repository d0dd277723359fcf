"""Where the facts are kept. Whoever learns something posts it here, and those who care are woken."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from dra_driver.model.facts import GpuFacts
from dra_driver.model.holds import Reason
from dra_driver.model.node_facts import EVERY_GPU, NodeFacts, allocations_of, in_node

# The facts from which `in_node` derives others.
_NODE_INPUTS = {"entries", "config_error", "holds", "tenancies"}
_GPU_INPUTS = {"slot", "gpu", "regime"}

OFFER_FACTS = (
    "slot",
    "gpu",
    "verdict",
    "mode_refused",
    "regime",
    "health",
    "orders",
    "holds",
    "damage",
    "features",
    "config",
)
"""What an offer depends on, besides `claims` and `allocated`."""


class Board:
    """`node` and `gpus` are replaced, never changed, so a reader needs no lock."""

    def __init__(self) -> None:
        self.node = NodeFacts()
        self.gpus: Mapping[str, GpuFacts] = {}
        self._lock = threading.RLock()
        self._listeners: list[tuple[frozenset[str], str | None, Callable[[], None]]] = []

    def listen(self, wake: Callable[[], None], facts: Iterable[str], gpu: str | None = None) -> None:
        """Calls `wake` when a field of NodeFacts or GpuFacts with one of these names changes."""
        with self._lock:
            self._listeners = [*self._listeners, (frozenset(facts), gpu, wake)]

    def post(self, **changes: Any) -> None:
        with self._lock:
            changed = {name for name, value in changes.items() if getattr(self.node, name) != value}
            if not changed:
                return
            if "tenancies" in changed:
                changes["allocations"] = allocations_of(changes["tenancies"] or ())
            self.node = replace(self.node, **changes)
            if changed & _NODE_INPUTS:
                for facts in self.gpus.values():
                    self._put(in_node(facts, self.node))
            self._wake(changed, None)

    def hold(self, reason: Reason, details: str | Mapping[str, str]) -> None:
        """Sets a hold on every GPU, or on those named; an empty value ends it."""
        by_gpu = {EVERY_GPU: details} if isinstance(details, str) else dict(details)
        with self._lock:
            others = {known: each for known, each in self.node.holds.items() if known != reason}
            self.post(holds=others | {reason: by_gpu} if details else others)

    def post_gpu(self, uuid: str, **changes: Any) -> None:
        with self._lock:
            if before := self.gpus.get(uuid):
                facts = replace(before, **changes)
                derives = any(getattr(before, name) != changes[name] for name in changes.keys() & _GPU_INPUTS)
                self._put(in_node(facts, self.node) if derives else facts)

    def add(self, facts: GpuFacts) -> None:
        with self._lock:
            self._put(in_node(facts, self.node))

    def remove(self, uuid: str) -> None:
        with self._lock:
            self.gpus = {known: facts for known, facts in self.gpus.items() if known != uuid}
            self._wake(set(GpuFacts.__struct_fields__), uuid)
            self._listeners = [listener for listener in self._listeners if listener[1] != uuid]

    def _put(self, facts: GpuFacts) -> None:
        uuid = facts.slot.uuid
        before = self.gpus.get(uuid)
        changed = {
            n for n in facts.__struct_fields__ if not before or getattr(before, n) != getattr(facts, n)
        }
        if changed:
            self.gpus = {**self.gpus, uuid: facts}
            self._wake(changed, uuid)

    def _wake(self, changed: set[str], uuid: str | None) -> None:
        for facts, gpu, wake in self._listeners:
            if (gpu is None or uuid is None or gpu == uuid) and not facts.isdisjoint(changed):
                wake()
