"""Prometheus metrics. Those that mean the same keep the names of NVIDIA's driver."""

from collections import Counter as Tally
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dra_driver.model.facts import GpuFacts
from dra_driver.model.slices import Pool
from dra_driver.node.board import Board
from dra_driver.node.offers import Offers

# NVIDIA's buckets start at 50 ms, above nearly every call of this driver.
_BUCKETS = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, *(0.05 * 2**i for i in range(10)))


class Metrics:
    def __init__(self, pool: Pool, board: Board, offers: Offers) -> None:
        self.driver = pool.driver
        self.registry = registry = CollectorRegistry()
        labels = ["driver", "operation"]
        self.requests = Counter(
            "nvidia_dra_requests", "Claims handled with success", labels, registry=registry
        )
        self.inflight = Gauge(
            "nvidia_dra_requests_inflight", "Claims being handled", labels, registry=registry
        )
        self.duration = Histogram(
            "nvidia_dra_request_duration_seconds",
            "Time to handle a claim",
            labels,
            buckets=_BUCKETS,
            registry=registry,
        )
        self.errors = {
            operation: Counter(
                f"nvidia_dra_node_{operation}_errors",
                f"Failures to {operation}",
                ["driver", "error_type"],
                registry=registry,
            )
            for operation in ("prepare", "unprepare")
        }
        self.xids = Counter("gpu_dra_xids", "Xids that NVML announced", ["gpu", "xid"], registry=registry)
        ProcessCollector(registry=registry)
        registry.register(_Facts(pool, board, offers))


class _Facts(Collector):
    """Gauges computed from the board at each scrape, so that none can go stale."""

    def __init__(self, pool: Pool, board: Board, offers: Offers) -> None:
        self._pool = pool
        self._board = board
        self._offers = offers

    def collect(self) -> Iterator[Metric]:
        node, gpus = self._board.node, list(self._board.gpus.values())
        yield _gauge(
            "gpu_dra_leader", "Whether this process publishes and watches health", [], {(): node.leading}
        )
        yield _gauge(
            "gpu_dra_registered", "Whether the kubelet has accepted the plugin", [], {(): node.registered}
        )
        yield _gauge(
            "gpu_dra_config_ok",
            "Whether the config file is the one in force",
            [],
            {(): not node.config_error},
        )
        if not node.leading:
            return
        yield _gauge(
            "gpu_dra_nvml_up", "Whether an NVIDIA driver is loaded", [], {(): not node.held("no-nvml")}
        )
        yield self._prepared(gpus)
        yield self._pods(gpus)
        served = [facts for facts in gpus if not facts.excluded]
        yield _gauge(
            "gpu_dra_gpu_healthy",
            "Whether the GPU has no fault",
            ["gpu", "uuid", "product", "serial", "pci_bus_id"],
            {
                (s.name, s.uuid, s.product, s.serial or "", s.pci_bus_id): not f.health.faults
                for f in served
                for s in [f.slot]
            },
        )
        faults = {(f.slot.name, fault.kind, fault.code): 1 for f in served for fault in f.health.faults}
        yield _gauge("gpu_dra_gpu_fault", "A present fault", ["gpu", "kind", "code"], faults)
        holds = {(f.slot.name, hold.reason): 1 for f in served for hold in f.all_holds}
        yield _gauge("gpu_dra_gpu_hold", "Why a GPU is not offered or changed", ["gpu", "reason"], holds)
        states = {(f.slot.name, f.progress.state): 1 for f in served}
        yield _gauge(
            "gpu_dra_gpu_rule_state", "How far a GPU has followed its rule", ["gpu", "state"], states
        )
        remaps = {(f.slot.name,): f.health.remap_pending for f in served}
        yield _gauge("gpu_dra_gpu_remap_pending", "Whether a row remap waits for a reset", ["gpu"], remaps)
        resets = {(f.slot.name,): bool(f.orders.reset_error and f.health.faults) for f in served}
        yield _gauge("gpu_dra_gpu_reset_failed", "Whether it is faulty after a failed reset", ["gpu"], resets)
        devices = Tally(
            ("withheld" if each.withheld else "tainted" if each.taints else "offered",)
            for offer in self._offers.current()
            for each in offer.devices
        )
        yield _gauge("gpu_dra_devices", "Devices by state", ["state"], {("offered",): 0} | dict(devices))

    def _prepared(self, gpus: list[GpuFacts]) -> Metric:
        kinds = Tally(
            "mig" if g.device.placement else "gpu" for f in gpus for g in f.claims.holding(f.slot.uuid)
        )
        values = {(self._pool.driver, self._pool.node, kind): kinds[kind] for kind in ("gpu", "mig")}
        return _gauge(
            "nvidia_dra_prepared_devices", "Prepared devices", ["driver", "node", "device_type"], values
        )

    def _pods(self, gpus: list[GpuFacts]) -> Metric:
        """UUID and GPU_I_ID are spelt as by dcgm-exporter, so that its figures join on them."""
        pods: dict[str, list[tuple[str, str]]] = {}
        for tenancy in self._board.node.tenancies or ():
            pod = tenancy.pod.metadata
            pods.setdefault(tenancy.claim.metadata.uid, []).append((pod.namespace, pod.name))
        values = {}
        for facts in gpus:
            for record in facts.claims.live:
                for grant in record.holding(facts.slot.uuid):
                    partitions = [facts.gpu and facts.gpu.partition_at(each) for each in grant.placements]
                    for instance in [str(each.id) for each in partitions if each] or [""]:
                        for pod_name in pods.get(record.claim.uid, ()):
                            values[(*pod_name, record.claim.name, grant.device.name, grant.gpu, instance)] = 1
        labels = ["pod_namespace", "pod_name", "claim", "device", "UUID", "GPU_I_ID"]
        return _gauge("gpu_dra_pod_device", "A device that a pod holds", labels, values)


def _gauge(name: str, text: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(name, text, labels=labels)
    for key, value in values.items():
        family.add_metric(key, float(value))
    return family
