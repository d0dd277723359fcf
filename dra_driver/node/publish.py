"""Makes the cluster's slices equal to the offer. Nothing else writes them."""

import time

import structlog
from msgspec.structs import replace

from dra_driver.cluster.api import ApiError
from dra_driver.cluster.slices import Slices
from dra_driver.model.errors import TransientError
from dra_driver.model.facts import Features
from dra_driver.model.offer import GpuOffer
from dra_driver.model.policy import unmatched
from dra_driver.model.sharing_offer import asks_to_share, why_unshared
from dra_driver.model.slice_diff import diff, same_content
from dra_driver.model.slices import Json, Pool, render
from dra_driver.node.board import Board
from dra_driver.node.loops import Notices
from dra_driver.node.offers import Offers
from dra_driver.node.rivals import HOLDERS_UNKNOWN

log = structlog.get_logger()

# After a few writes in quick succession the next ones are spaced, so that a storm costs a handful.
_BURST = 3
_SPACING = 0.5
_PATIENCE_FOR_PODS = 5.0


class Publisher:
    def __init__(
        self,
        pool: Pool,
        board: Board,
        offers: Offers,
        slices: Slices,
        *,
        allow_alpha_sharing: bool = False,
        consumable_shares: str = "",
    ) -> None:
        self.published = False
        self._pool = pool
        self._board = board
        self._offers = offers
        self._slices = slices
        self._allow_alpha_sharing = allow_alpha_sharing
        self._consumable_shares = consumable_shares
        self._notices = Notices()
        self._must_probe = True
        self._pods_due = time.monotonic() + _PATIENCE_FOR_PODS
        self._settled: object = None
        self._write_times: list[float] = []

    def probe_again(self) -> None:
        """The API server has restarted, perhaps with other gates."""
        self._must_probe = True

    def step(self) -> float | None:
        if self._must_probe and (self._board.node.registered or not self._board.node.held("rival")):
            self._probe()
        node, items = self._board.node, self._slices.mirror.items
        if items is None:
            self._board.post(listed=None)
            return None
        stored = {each["metadata"]["name"]: each for each in items}
        self._post_listed(stored)
        lacks_node = node.node is None and node.registered and node.pods is not None
        self._notices.say("node", f"waiting for the Node {self._pool.node}" if lacks_node else "")
        # The slices of a rival DRA driver have this driver's name, and are not ours to touch.
        if not (node.looked and node.features and node.node) or (node.held("rival") and not node.registered):
            return None
        # A pod that arrives before the kubelet knows the plugin waits over a minute.
        if not node.registered and not stored:
            return None
        # The kubelet lists a device plugin's pods long after their end, and a restart must not empty slices.
        if (wait := self._pods_due - time.monotonic()) > 0 and any(
            hold.detail == HOLDERS_UNKNOWN for facts in self._board.gpus.values() for hold in facts.holds
        ):
            return wait
        offers = [] if node.held("rival") or node.held("handback") else self._offers.current()
        self._warn(node.features)
        if self._state(offers, stored) == self._settled:
            return None
        if (
            len(self._write_times) == _BURST
            and (wait := self._write_times[0] + _BURST * _SPACING - time.monotonic()) > 0
        ):
            return wait
        self._write(offers, node.features, stored, node.node.metadata.uid)
        return 0 if self._must_probe else None

    def _probe(self) -> None:
        features = replace(
            self._slices.probe(),
            allow_alpha_sharing=self._allow_alpha_sharing,
            consumable_shares=self._consumable_shares,
        )
        self._must_probe = False
        if features != self._board.node.features:
            log.info("probed the cluster", taints=features.taints, counters=features.counters)
        self._board.post(features=features)

    def _state(self, offers: list[GpuOffer], stored: dict[str, Json]) -> object:
        node = self._board.node
        versions = {name: each["metadata"]["resourceVersion"] for name, each in stored.items()}
        return offers, node.features, node.node and node.node.metadata.uid, versions

    def _write(
        self, offers: list[GpuOffer], features: Features, stored: dict[str, Json], node_uid: str
    ) -> None:
        writes = diff(render(offers, features, self._pool), stored, self._pool, node_uid)
        try:
            for resource in writes.put:
                kept = stored[resource["metadata"]["name"]] = self._slices.put(resource)
                # A dropped taint or counter means a broken or twice-allocated GPU.
                self._must_probe |= not same_content(resource["spec"], kept["spec"])
            for name in writes.delete:
                self._slices.delete(stored.pop(name))
        except ApiError as error:
            self._must_probe |= error.status == 422
            if error.status in (404, 409):
                raise TransientError("a slice changed while it was being written") from None
            raise
        self._post_listed(stored)
        if writes.put or writes.delete:
            self._write_times = [*self._write_times, time.monotonic()][-_BURST:]
            log.info("published", slices=len(stored), devices=len(self._board.node.listed or ()))
        self._settled = self._state(offers, stored)
        self.published = True

    def _post_listed(self, stored: dict[str, Json]) -> None:
        names = (device["name"] for each in stored.values() for device in each["spec"].get("devices") or ())
        self._board.post(listed=frozenset(names))

    def _warn(self, features: Features) -> None:
        rules = [facts.verdict.rule for facts in self._board.gpus.values() if facts.verdict.rule]
        self._notices.say(
            "on-demand", on_demand_warning(features) if any(r.mode == "on-demand" for r in rules) else ""
        )
        slots = [facts.slot for facts in self._board.gpus.values()]
        self._notices.say(
            "unmatched", "; ".join(unmatched(self._board.node.entries or (), slots) if slots else ())
        )
        reasons = {
            why_unshared(features, facts.gpu)
            for facts in self._board.gpus.values()
            if facts.verdict.rule and asks_to_share(facts.verdict.rule, features)
        }
        why = max(reasons, default="")
        self._notices.say("shared", why and f"GPUs that are to be shared are offered unshared: {why}")


def on_demand_warning(features: Features) -> str:
    if features.counters == "off":
        return "on-demand GPUs are offered as found: the feature gate DRAPartitionableDevices is off"
    if (1, 35, 0) <= features.version < (1, 35, 6) or (1, 36, 0) <= features.version < (1, 36, 2):
        return (
            "this release's scheduler panics on a claim for All of the on-demand devices; "
            "upgrade to 1.35.6 or 1.36.2"
        )
    return ""
