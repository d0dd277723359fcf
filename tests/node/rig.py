"""The driver's own parts on simulated GPUs, with an API server in memory and loops that the test turns."""

import itertools
import shutil
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import msgspec
import yaml
from msgspec.structs import replace

from dra_driver.cli import parts
from dra_driver.cli.run import RunFlags, run
from dra_driver.cluster.api import ApiError
from dra_driver.hardware.host import Host
from dra_driver.model.claims import ClaimRef
from dra_driver.model.errors import DriverError
from dra_driver.model.facts import Features
from dra_driver.model.slices import render
from dra_driver.model.steps import Create
from dra_driver.node import tend
from dra_driver.node.admin import Admin
from dra_driver.node.collect import Collector
from dra_driver.node.configure import Configurer
from dra_driver.node.dcgm import DcgmPause
from dra_driver.node.inventory import Inventory
from dra_driver.node.reset import Resetter
from dra_driver.node.watch import Examiner
from dra_driver.node.xids import XidIntake
from dra_driver.sim.control import Simulation
from dra_driver.store import files

DRIVER, NODE = "gpu.nvidia.com", "node"
FEATURES = Features(taints=True, counters="beside-devices")
_TIMEOUT = 10


class Killed(BaseException):
    """Stands for SIGKILL: no handler catches it, and no later change to the disk or a GPU goes through."""


class MemoryApi:
    def __init__(self):
        self.claims, self.pods = {}, {}

    def get(self, where, kind, query=None, timeout=0):
        name = where.rpartition("/")[2]
        if where == "/api/v1/pods":
            found = {"items": list(self.pods.values())}
        elif name in self.claims:
            found = self.claims[name]
        else:
            raise ApiError("not found", 404, about=name)
        return msgspec.json.decode(msgspec.json.encode(found), type=kind)

    def lines(self, where, query, timeout):
        """Watches end at once, and lists have no version, so each `follow` lists again."""
        return []


@dataclass
class Claim:
    ref: ClaimRef
    devices: list[str]


class Rig:
    def __init__(self, folder: Path, gpus: str, *entries: dict):
        self.simulation = Simulation.create(folder / "gpus", gpus)
        self.api = MemoryApi()
        self.after_change = lambda: None
        """Called after each single change to a GPU."""
        self.slices = {}
        self._folder = folder
        self._names = (f"claim-{n}" for n in itertools.count())
        self._changes_left = None
        self._counting = threading.Lock()
        self.configure(*entries)
        given = {
            "node-name": NODE,
            "simulate": self.simulation.folder,
            "config": folder / "config.yaml",
            "kubelet-plugins-directory-path": folder / "plugins",
            "cdi-root": folder / "cdi",
        }
        self.flags = RunFlags(**run.make_context("run", [f"--{k}={v}" for k, v in given.items()]).params)
        self._host = Host(self.flags.roots())
        # The worker outlives a kill, as starting one takes longer than a whole scenario.
        self._nvml = self.flags.nvml(self._host, self.flags.state / "locks")
        self._apply = self._nvml.apply
        self._patches = ExitStack()
        self._patches.callback(self._nvml.close)
        for target, name, value in (
            (parts, "Api", lambda kubeconfig: self.api),
            (tend, "BINDING_DELAY", 0),
            (tend, "backoff", lambda *_: 0),
            (self._nvml, "apply", self._apply_one_by_one),
            *((files, name, self._mortal(getattr(files, name))) for name in ("write", "rename", "remove")),
        ):
            self._patches.enter_context(mock.patch.object(target, name, value))
        self._start()

    def close(self):
        self._patches.close()

    def _start(self):
        self.parts = p = parts.Parts(self.flags, self._host, self._nvml)
        self._configurer = Configurer(p.board, p.ledger.folder, self.flags.config, None, follow_label=False)
        self._configurer.step()
        p.ledger.recall_all(take_lead=True)
        p.board.post(features=FEATURES)
        p.pods.mirror.on_change = p.workloads.post_pods
        xids = XidIntake(p.board, p.ledger, p.host, self.flags.switches())
        self.examiner = examiner = Examiner(p.board, p.ledger, p.host, p.nvml, xids, self.flags.switches())
        self.dcgm = dcgm = DcgmPause(p.board, p.node)
        self.resetter = resetter = Resetter(
            p.board, p.ledger, p.host, p.nvml, p.converger, examiner, xids, dcgm
        )
        self._tenders = []

        def hire(slot):
            tender = tend.Tender(
                slot.uuid, p.board, p.ledger, p.nvml, p.converger, p.specs, p.workloads, resetter
            )
            self._tenders.append(tender)
            return SimpleNamespace(looked=True, refresh=lambda: setattr(tender, "stale", True))

        self._inventory = Inventory(
            p.board, p.ledger, p.host, p.nvml, p.specs, hire, 1, self.flags.switches()
        )
        forget, detach = self._inventory.forget, p.detacher.detach_for
        self.admin = Admin(
            NODE, p.board, p.ledger, p.host, p.nvml, examiner, resetter, p.handback, forget, detach
        )
        self._collector = Collector(p.pool, p.board, p.ledger, p.releaser, p.specs, p.workloads, 1)

    def _count_change(self):
        with self._counting:
            if self._changes_left == 0:
                raise Killed
            if self._changes_left is not None:
                self._changes_left -= 1

    def _mortal(self, change):
        def counted(*arguments, **options):
            self._count_change()
            return change(*arguments, **options)

        return counted

    def _apply_one_by_one(self, uuid, steps, timeout):
        for step in steps:
            # A kill can also fall between a GPU instance and its compute instances.
            bare = [Create(replace(step.placement, computes=()))] if isinstance(step, Create) else []
            for part in (*bare, step):
                self._count_change()
                self._apply(uuid, [part], timeout)
                self.after_change()
        self._count_change()

    @contextmanager
    def killed_after(self, changes: int | None):
        """Kills the driver once it has made so many changes, and starts another. Yields the outcome."""
        outcome = SimpleNamespace(killed=False)
        self._changes_left = changes
        try:
            yield outcome
        except Killed:
            outcome.killed = True
        finally:
            self._changes_left = None
        if outcome.killed:
            self._start()

    def reboot(self):
        self._nvml.close()
        self.simulation.reboot()
        shutil.rmtree(self.flags.cdi_root, ignore_errors=True)
        self._start()

    def configure(self, *entries, **sections):
        config = {"version": "v1", "mig-configs": {"current": list(entries)}, **sections}
        (self._folder / "config.yaml").write_text(yaml.safe_dump(config))

    def turn(self):
        """One step of each loop. As in the daemon, one that fails is simply tried again."""
        p = self.parts
        for step in (self._configurer.step, p.pods.mirror.follow, p.workloads.step, self._inventory.step):
            step()
        for step in (*(tender.step for tender in self._tenders), self._collector.step):
            with suppress(DriverError):
                step()
        self.slices = render(p.offers.current(), FEATURES, p.pool)
        p.board.post(listed=frozenset(self.listed))

    def look(self):
        """As a poll that notices a change made from outside."""
        for tender in self._tenders:
            tender.stale = True
        self.settle()

    def settle(self):
        before = None
        for _ in range(20):
            self.turn()
            if before == (before := (self.parts.board.gpus, self.parts.board.node)):
                return
        raise AssertionError("the driver does not come to rest")

    @property
    def listed(self):
        return {device["name"]: device for each in self.slices.values() for device in each["devices"]}

    def allocate(self, *devices: str, layouts: list[dict] | None = None) -> Claim:
        """Does the scheduler's part: a claim with these devices, and a pod bound to the node."""
        name = next(self._names)
        ref = ClaimRef(f"uid-{name}", "default", name)
        results = [{"request": "gpu", "driver": DRIVER, "pool": NODE, "device": each} for each in devices]
        parameters = {"apiVersion": "gpu-dra/v1", "kind": "MigLayout", "layouts": layouts}
        config = [{"opaque": {"driver": DRIVER, "parameters": parameters}}] if layouts else []
        self.api.claims[name] = {
            "metadata": msgspec.to_builtins(ref),
            "status": {"allocation": {"devices": {"results": results, "config": config}}},
        }
        self.api.pods[name] = {
            "metadata": {"name": name, "namespace": "default", "uid": f"pod-{name}"},
            "spec": {"resourceClaims": [{"resourceClaimName": name}]},
        }
        return Claim(ref, list(devices))

    def prepare(self, claim):
        return self.parts.preparer.prepare(claim.ref, time.monotonic() + _TIMEOUT)

    def unprepare(self, claim):
        self.api.pods[claim.ref.name]["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z"
        self.parts.pods.mirror.follow()
        self.parts.releaser.unprepare(claim.ref, time.monotonic() + _TIMEOUT)

    def delete(self, claim):
        del self.api.pods[claim.ref.name], self.api.claims[claim.ref.name]

    def hardware(self):
        """Each GPU's MIG mode, and its compute instances as (profile, start), on the simulator's word."""
        return [
            (
                gpu["migEnabled"],
                sorted(
                    (compute["profile"], partition["start"])
                    for partition in gpu["partitions"]
                    for compute in partition["computeInstances"] or [{"profile": "bare GPU instance"}]
                ),
            )
            for gpu in self.simulation.show()["gpus"]
        ]

    def specs(self):
        return self.parts.specs.files.claims()

    def records(self):
        return {stored.uid for stored in self.parts.ledger.claims.all()}
