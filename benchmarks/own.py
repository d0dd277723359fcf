"""What can be measured only of gpu-dra, since it needs the simulator."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import yaml

from benchmarks.plugin import Plugin
from dra_driver.sim.control import Simulation
from tests.support.api import Object
from tests.support.driver import GPU_DRA
from tests.support.namespace import Namespace
from tests.support.node import Node
from tests.support.objects import DRIVER
from tests.support.scenarios import config, on_demand, static
from tests.support.waiting import eventually

_POLL = 4.5
Figure = tuple[str, str]


@contextmanager
def gpu_dra(
    node: Node, gpus: str, rules: Object | None = None, kubeconfig: Path | None = None, **simulation: str
) -> Iterator[tuple[Plugin, Simulation]]:
    with TemporaryDirectory() as folder:
        sim = Simulation.create(Path(folder, "gpus"), gpus, **simulation)
        flags = [
            "--node-name",
            node.name,
            "--kubeconfig",
            kubeconfig or node.kubeconfig,
            "--simulate",
            sim.folder,
        ]
        if rules:
            Path(folder, "config.yaml").write_text(json.dumps(rules))
            flags += ["--config", Path(folder, "config.yaml")]
        plugin = Plugin(node, DRIVER, [GPU_DRA, "run", *flags])
        try:
            yield plugin, sim
        finally:
            plugin.remove()


def health(node: Node, ns: Namespace) -> Iterator[Figure]:
    def until(gpu: int, *, offered: bool) -> float:
        began = time.perf_counter()
        while (f"gpu-{gpu}" in node.offered()) != offered:
            if time.perf_counter() > began + 30:
                raise SystemExit(f"gpu-{gpu} did not change")
            time.sleep(0.002 if not offered else 0.02)
        return time.perf_counter() - began

    with gpu_dra(node, "8xH100-80GB") as (plugin, sim):
        plugin.start()
        eventually(lambda: len(node.offered()) == 8)
        faults, resets = [], []
        for gpu in range(8):
            time.sleep(1)
            began = time.perf_counter()
            sim.xid(gpu, 119)
            until(gpu, offered=False)
            faults.append(time.perf_counter() - began)
            sim.recovery_action(gpu, "reset")
            # A reset sends no event, so the eight are spread over the time between two polls.
            time.sleep(0.2 + _POLL * gpu / 8)
            sim.reset(gpu)
            resets.append(until(gpu, offered=True))
    yield (
        "fault event to slice (target 50 ms)",
        f"median {1000 * median(faults):.0f} ms, worst {1000 * max(faults):.0f} ms",
    )
    yield "reset to slice (target 5 s)", f"median {median(resets):.1f} s, worst {max(resets):.1f} s"


def partitions(node: Node, ns: Namespace) -> Iterator[Figure]:
    with gpu_dra(node, "8xH100-80GB", config(on_demand()), delays="realistic") as (plugin, _):
        plugin.start()
        eventually(lambda: len(node.offered()) == 8 * 26)
        claims = [plugin.claim(ns, f"gpu-{gpu}-mig-1g10gb-19-6") for gpu in range(8)]
        one = plugin.prepare(claims[0])
        plugin.unprepare(claims[0])
        eight = plugin.prepare(*claims)
    yield "one partition; eight at once on eight GPUs", f"{one:.2f} s; {eight:.2f} s"


def scale(node: Node, ns: Namespace, idle_seconds: float) -> Iterator[Figure]:
    for gpus, count in ((8, 100), (80, 1000)):
        with gpu_dra(node, f"{gpus}xH100-80GB", config(static({"1g.10gb": 7}))) as (plugin, _):
            plugin.start()
            devices = eventually(lambda n=gpus: len(found := sorted(node.offered())) == 7 * n and found, 120)
            probe = plugin.claim(ns, devices.pop())
            with _held_by_pods(plugin, ns, devices, count):
                calls = [
                    (time.sleep(0.01), plugin.prepare(probe), time.sleep(0.01), plugin.unprepare(probe))
                    for _ in range(50)
                ]
                prepare, unprepare = (1000 * median(call[i] for call in calls) for i in (1, 3))
                before = plugin.cpu()
                time.sleep(idle_seconds)
                idle, memory = 1000 * (plugin.cpu() - before) / idle_seconds, plugin.memory()
                plugin.stop()
                began = time.perf_counter()
                plugin.start()
                plugin.prepare(probe)
                restart = time.perf_counter() - began
        yield (
            f"{gpus} GPUs in {7 * gpus} partitions, {count:,} prepared claims",
            f"prepare {prepare:.1f} ms, unprepare {unprepare:.1f} ms, start {restart:.1f} s, "
            f"{memory:.0f} MiB, idle {idle:.1f} millicores",
        )


@contextmanager
def _held_by_pods(plugin: Plugin, ns: Namespace, devices: list[str], count: int) -> Iterator[None]:
    """Prepared claims, ten to a pod. The kubelet is paused, or starting the pods would fill the machine."""
    node = plugin.node
    # Seven partitions on each of 80 GPUs hold only 560 claims, so the rest have adminAccess.
    claims = [plugin.claim(ns, devices[i % len(devices)], admin=i >= len(devices)) for i in range(count)]
    node.pause("kubelet")
    pods = [ns.pod(f"pod-{i}", *claims[i : i + 10], nodeName=node.name) for i in range(0, count, 10)]
    for claim in claims:
        plugin.prepare(claim)
    eventually(lambda: all(node.get(claim)["status"].get("devices") for claim in claims), 120)
    yield
    for pod in pods:
        node.delete(pod, grace=0)
    node.resume("kubelet")


def api_requests(node: Node, ns: Namespace, idle_seconds: float) -> Iterator[Figure]:
    """As the API server counts them: the driver is the cluster's only service account."""

    def counted() -> int:
        series = r'^apiserver_flowcontrol_dispatched_requests_total\{flow_schema="service-accounts".* (\d+)$'
        return sum(map(int, re.findall(series, node.request("GET", "/metrics"), re.MULTILINE)))

    account = f"{ns.name}:default"
    node.run(
        "kubectl",
        "create",
        "clusterrolebinding",
        ns.name,
        "--clusterrole=cluster-admin",
        f"--serviceaccount={account}",
    )
    settings = yaml.safe_load(node.kubeconfig.read_text())
    settings["users"][0]["user"] = {
        "token": node.run("kubectl", "-n", ns.name, "create", "token", "default").stdout.strip()
    }
    (kubeconfig := node.dir / "account.kubeconfig").write_text(json.dumps(settings))
    with gpu_dra(node, "8xH100-80GB", kubeconfig=kubeconfig) as (plugin, _):
        before = counted()
        plugin.start()
        eventually(lambda: len(node.offered()) == 8)
        time.sleep(3)
        started = counted()
        time.sleep(idle_seconds)
        yield "API requests at start-up", str(started - before)
        yield f"API requests in {idle_seconds:g} idle seconds", str(counted() - started)
