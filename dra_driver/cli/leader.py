"""Builds and starts what only the holder of the leader lock does."""

from dra_driver.cli.parts import Parts
from dra_driver.cluster.events import Events
from dra_driver.cluster.slices import Slices
from dra_driver.model.commands import SOCKET_NAME
from dra_driver.model.gpu import GpuEvent
from dra_driver.model.slots import Slot
from dra_driver.node.admin import Admin
from dra_driver.node.admin_socket import AdminSocket
from dra_driver.node.announce import Announcer
from dra_driver.node.board import OFFER_FACTS
from dra_driver.node.claim_status import ClaimStatus
from dra_driver.node.collect import Collector
from dra_driver.node.crew import GpuCrew
from dra_driver.node.dcgm import DcgmPause
from dra_driver.node.inventory import Inventory
from dra_driver.node.loops import Loop, Loops
from dra_driver.node.monitors import MonitorRestarter
from dra_driver.node.node_object import NodeReporter
from dra_driver.node.publish import Publisher
from dra_driver.node.reset import Resetter
from dra_driver.node.sharing_upkeep import SharingUpkeep
from dra_driver.node.sources.poll import Sources
from dra_driver.node.tend import Tender
from dra_driver.node.watch import Examiner
from dra_driver.node.xids import XidIntake


class Leader:
    def __init__(self, parts: Parts) -> None:
        self.loops = Loops()
        self._parts = p = parts
        self._crews: dict[str, GpuCrew] = {}
        switches = p.flags.switches()
        self._slices = Slices(p.api, p.pool)
        self.publisher = Publisher(
            p.pool,
            p.board,
            p.offers,
            self._slices,
            allow_alpha_sharing=p.flags.allow_alpha_sharing,
            consumable_shares=p.flags.consumable_shares,
        )
        self._xids = XidIntake(p.board, p.ledger, p.host, switches)
        self._examiner = Examiner(p.board, p.ledger, p.host, p.nvml, self._xids, switches)
        self._dcgm = DcgmPause(p.board, p.node)
        self._resetter = Resetter(
            p.board, p.ledger, p.host, p.nvml, p.converger, self._examiner, self._xids, self._dcgm
        )
        self._inventory = Inventory(
            p.board, p.ledger, p.host, p.nvml, p.specs, self._hire, p.flags.poll_interval, switches
        )
        self._announcer = Announcer(p.board, Events(p.api, p.pool))
        admin = Admin(
            p.pool.node,
            p.board,
            p.ledger,
            p.host,
            p.nvml,
            self._examiner,
            self._resetter,
            p.handback,
            self._inventory.forget,
            p.detacher.detach_for,
        )
        self._admin_socket = AdminSocket(p.flags.state / SOCKET_NAME, admin.obey)

    def start(self) -> None:
        self._announcer.begin()
        self._start_watching()
        self._start_publishing()
        self._start_reporting()
        self._start_cleaning()
        self.loops.start(Loop("admin", self._admin_socket.step, blocks=True))

    def stop(self, deadline: float) -> bool:
        stopped = self.loops.stop(deadline)
        self._admin_socket.close()
        return stopped

    def _start_watching(self) -> None:
        p, xids, inventory = self._parts, self._xids, self._inventory
        xids.cue = inventory.cue
        xids.on_xid = lambda gpu, xid: p.metrics.xids.labels(gpu, str(xid)).inc()
        xid_loop = p.loop(self.loops, "xids", xids.step)
        inventory_loop = Loop("inventory", inventory.step)

        def on_event(event: GpuEvent) -> None:
            xids.put(event)
            xid_loop.wake()

        def on_session_change() -> None:
            inventory.rescan()
            inventory_loop.wake()

        p.nvml.on_event = on_event
        p.nvml.on_session_change = on_session_change
        self._examiner.on_nvml_absent = inventory.rescan
        inventory.begin()
        self.loops.start(inventory_loop)
        p.loop(
            self.loops, "sources", Sources(p.board, p.ledger, self.loops).step, "config", "entries", "looked"
        )

    def _start_publishing(self) -> None:
        facts = (*OFFER_FACTS, "claims", "allocated", "looked", "registered", "node")
        loop = self._parts.loop(self.loops, "publish", self.publisher.step, *facts)
        self._slices.mirror.on_change = loop.wake
        self._slices.mirror.on_reconnect = self.publisher.probe_again
        self.loops.start(Loop("watch-slices", self._slices.mirror.follow, blocks=True))

    def _start_reporting(self) -> None:
        p = self._parts
        self._announcer.on_event = p.loop(self.loops, "events", self._announcer.deliver).wake
        p.loop(self.loops, "announce", self._announcer.step, "health", "orders", "progress")
        reporter = NodeReporter(p.board, p.node, follow_label=p.flags.follow_mig_label)
        facts = "node", "looked", "health", "holds", "verdict", "progress", "layout_name", "config_error"
        p.loop(self.loops, "node", reporter.step, *facts)
        statuses = ClaimStatus(p.pool, p.board, p.claims)
        # Once a second at most, so that a burst of prepares does not compete with these writes.
        p.loop(self.loops, "claim-status", statuses.step, "tenancies", "claims", "gpu", delay=1.0)

    def _start_cleaning(self) -> None:
        p = self._parts
        collector = Collector(
            p.pool, p.board, p.ledger, p.releaser, p.specs, p.workloads, p.flags.poll_interval
        )
        p.releaser.on_leftovers = p.loop(
            self.loops, "collect", collector.step, "looked", "tenancies", "holds"
        ).wake
        upkeep = SharingUpkeep(p.pool, p.board, p.ledger, p.sharing, p.daemons, self._converge_soon)
        p.loop(self.loops, "sharing", upkeep.step, "looked", "pods")
        p.loop(self.loops, "dcgm", self._dcgm.step, "node")
        monitors = MonitorRestarter(p.pool, p.board, p.offers, p.pods, p.ledger.folder, self._announcer.add)
        p.loop(self.loops, "monitors", monitors.step, *OFFER_FACTS, "looked", "tenancies", "listed")

    def _converge_soon(self, uuid: str) -> None:
        if crew := self._crews.get(uuid):
            crew.refresh()

    def _hire(self, slot: Slot) -> GpuCrew:
        p = self._parts
        tender = Tender(
            slot.uuid, p.board, p.ledger, p.nvml, p.converger, p.specs, p.workloads, self._resetter
        )
        self._crews[slot.uuid] = GpuCrew(
            slot,
            p.board,
            self._examiner,
            tender,
            self.loops,
            p.flags.poll_interval,
            self._inventory.crew_looked,
        )
        return self._crews[slot.uuid]
