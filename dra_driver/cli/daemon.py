"""The life of the daemon: serve the kubelet at once, lead when the lock is free, and leave in order."""

import os
import threading
import time
from contextlib import suppress
from functools import partial

import structlog

from dra_driver.cli.leader import Leader
from dra_driver.cli.parts import Parts
from dra_driver.cli.run import RunFlags
from dra_driver.hardware.host import Host
from dra_driver.hardware.nvml.client import Nvml
from dra_driver.kubelet.dra import DraService
from dra_driver.kubelet.health import HealthService
from dra_driver.kubelet.plugin import Plugin
from dra_driver.kubelet.sockets import SocketPaths
from dra_driver.model.errors import DriverError
from dra_driver.node.adopt import Adopter
from dra_driver.node.board import OFFER_FACTS
from dra_driver.node.calls import Calls
from dra_driver.node.configure import Configurer
from dra_driver.node.loops import Loop, Loops
from dra_driver.node.register import Registrar
from dra_driver.node.rivals import Rivals
from dra_driver.node.vet import Vetter

log = structlog.get_logger()

_LEADER_LOCK = "leader"
# Together within the 30 s that a pod has to end by default.
_LEADER_GRACE = 3.0
_CALL_GRACE = 22.0


class Daemon:
    def __init__(self, flags: RunFlags, host: Host, nvml: Nvml) -> None:
        self._parts = p = Parts(flags, host, nvml)
        self._loops = Loops()
        self._leader: Leader | None = None
        self._leader_lock: int | None = None
        self._leading = threading.Lock()
        self._stopping = False
        plugins = flags.kubelet_plugins_directory_path.absolute()
        paths = SocketPaths.of(
            plugins, flags.kubelet_registrar_directory_path.absolute(), p.pool.driver, flags.pod_uid
        )
        calls = Calls(p.preparer, p.releaser, p.metrics)
        health = HealthService(p.pool.node, p.offers.complaints)
        p.board.listen(health.changed, OFFER_FACTS)
        serve = partial(Plugin, p.pool.driver, paths, DraService(calls.prepare, calls.unprepare), health)
        self._registrar = Registrar(p.board, p.ledger.locks, paths, serve, flags.poll_interval)
        self._registrar.vet = Vetter(p.board, host.roots, nvml, self._registrar.has_peer).objection
        adopter = Adopter(p.pool, p.board, p.ledger, host, paths.dra.with_name("checkpoint.json"))
        device_plugins = plugins.with_name("device-plugins")
        self._rivals = Rivals(
            p.board, device_plugins, self._registrar.other_dra_plugin, adopter, flags.poll_interval
        )
        self._configurer = Configurer(
            p.board, p.ledger.folder, flags.config, flags.mig_layout, follow_label=flags.follow_mig_label
        )

    def start(self) -> None:
        p, loops = self._parts, self._loops
        log.info("starting", node=p.pool.node, driver=p.pool.driver)
        if p.flags.http_endpoint:
            from dra_driver.node import http

            http.serve(
                p.flags.http_endpoint, p.flags.metrics_path, p.metrics.registry, self._unlive, self._unready
            )
        # The first call of the kubelet must find these known. Their loops report what fails here.
        for step in (self._configurer.step, self._recall, self._rivals.step):
            with suppress(DriverError):
                step()
        p.pods.mirror.on_change = p.workloads.post_pods
        p.node.mirror.on_change = lambda: p.board.post(node=next(iter(p.node.mirror.items or ()), None))
        with suppress(DriverError):
            self._leader_lock = p.ledger.locks.take(_LEADER_LOCK, wait=False)
        if self._leader_lock is None:
            p.loop(loops, "follow", self._recall)
        loops.start(Loop("lead", self._lead, blocks=True))
        p.loop(loops, "register", self._registrar.step, "holds", "leading")
        loops.start(Loop("watch-node", p.node.mirror.follow, blocks=True))
        loops.start(Loop("watch-pods", p.pods.mirror.follow, blocks=True))
        p.loop(loops, "workloads", p.workloads.step, "pods")
        p.loop(loops, "config", self._configurer.step, "node")
        p.loop(loops, "rivals", self._rivals.step, "pods", "node", "looked", "gpu", "entries")
        p.loop(loops, "detach", p.detacher.step, "node", "detached_until")

    def stop(self) -> None:
        """The slices stay: a successor keeps them, and otherwise the kubelet removes them."""
        p = self._parts
        log.info("stopping")
        with self._leading:
            self._stopping = True
        handed_back = self._leader is not None and not p.handback.waiting_for()
        has_stopped = self._leader is not None and self._leader.stop(time.monotonic() + _LEADER_GRACE)
        # A step that is still under way may yet write, so then the lock goes only with the process.
        if has_stopped and self._leader_lock is not None and not handed_back:
            p.board.post(leading=False)
            os.close(self._leader_lock)
        self._registrar.stop(_CALL_GRACE)
        self._loops.stop(time.monotonic() + 1)
        if handed_back and not self._registrar.has_peer():
            p.handback.remove_state()

    def _recall(self) -> float | None:
        p = self._parts
        p.handback.recall()
        p.ledger.recall_all()
        return None if p.board.node.leading else p.flags.poll_interval

    def _lead(self) -> None:
        p = self._parts
        if self._leader_lock is None:
            self._leader_lock = p.ledger.locks.take(_LEADER_LOCK, wait=False)
        if self._leader_lock is None:
            log.info("another instance leads; serving the kubelet beside it")
            self._leader_lock = p.ledger.locks.take(_LEADER_LOCK, wait=True)
        with self._leading:
            if not self._stopping and self._leader is None:
                p.handback.recall()
                p.ledger.recall_all(take_lead=True)
                self._leader = Leader(p)
                self._leader.start()
                log.info("leading")

    def _unlive(self) -> str:
        """Nothing that a GPU or the API server does may fail this: a restart would cure neither."""
        stuck = self._loops.stuck() + (self._leader.loops.stuck() if self._leader else [])
        return f"stuck: {', '.join(stuck)}" if stuck else ""

    def _unready(self) -> str:
        """A follower is ready once registered, or an upgrade would wait for a leader that waits for it."""
        node = self._parts.board.node
        if not node.registered:
            return node.held("rival") or self._registrar.objection or "not registered with the kubelet"
        if node.entries is None:
            return node.config_error or "the config is not known yet"
        unpublished = self._leader and not self._leader.publisher.published
        return node.held("rival") or "not published yet" if unpublished else ""
