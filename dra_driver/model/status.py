"""What `gpu-dra status` reports."""

from collections.abc import Iterable
from datetime import UTC, datetime

from msgspec import Struct

from dra_driver.model.facts import Features, GpuFacts
from dra_driver.model.faults import Fault, remedy
from dra_driver.model.holds import Hold
from dra_driver.model.node_facts import EVERY_GPU, NodeFacts
from dra_driver.model.offer import Offered, offer
from dra_driver.model.recovery import attempts_made


class _Report(Struct, frozen=True, rename="camel"):
    pass


class FaultStatus(_Report, frozen=True):
    kind: str
    code: str
    detail: str
    since: str
    memory_slices: tuple[int, ...] | None
    clears: str


class DeviceStatus(_Report, frozen=True):
    name: str
    healthy: bool
    offered: bool
    """Whether a new claim without tolerations could be given it, were it free."""
    why: str
    faults: tuple[FaultStatus, ...]
    claims: tuple[str, ...]
    pods: tuple[str, ...]


class GpuStatus(_Report, frozen=True):
    name: str
    index: int
    uuid: str
    product: str
    pci_bus_id: str
    serial: str | None
    rule: str
    layout_state: str
    layout_detail: str
    faults: tuple[FaultStatus, ...]
    holds: tuple[Hold, ...]
    warnings: tuple[str, ...]
    reset_error: str
    claims: tuple[str, ...]
    devices: tuple[DeviceStatus, ...]


class Status(_Report, frozen=True):
    node: str
    registered: bool
    features: Features | None
    config_error: str
    holds: tuple[Hold, ...]
    gpus: tuple[GpuStatus, ...]
    nvml_closed: str = ""
    """Why the driver has no NVML session, if it has none."""


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def status(name: str, node: NodeFacts, gpus: Iterable[GpuFacts], now: float, nvml_closed: str) -> Status:
    holds = tuple(Hold(reason, each[EVERY_GPU]) for reason, each in node.holds.items() if EVERY_GPU in each)
    reports = tuple(_gpu(facts, node, now) for facts in sorted(gpus, key=lambda facts: facts.slot.index))
    return Status(name, node.registered, node.features, node.config_error, holds, reports, nvml_closed)


def _gpu(facts: GpuFacts, node: NodeFacts, now: float) -> GpuStatus:
    slot = facts.slot
    offered = offer(facts, node.features or Features(), node.config.health.evict)
    warnings = [facts.verdict.warning]
    if facts.health.remap_pending:
        warnings.append("a memory row remap is pending; the next reset applies it")
    if facts.health.other_driver:
        warnings.append(f"it is not offered, as its kernel driver is {facts.health.other_driver}")
    if facts.health.faults and attempts_made(facts.orders, now) >= node.config.health.auto_reset_attempts:
        warnings.append(f"auto-reset has given up after {facts.orders.auto_resets} attempts")
    return GpuStatus(
        slot.name,
        slot.index,
        slot.uuid,
        slot.product,
        slot.pci_bus_id,
        slot.serial,
        "excluded" if facts.excluded else facts.regime.rule.mode,
        facts.progress.state,
        facts.progress.detail,
        _faults(facts.health.faults, facts),
        facts.all_holds,
        tuple(warning for warning in warnings if warning),
        facts.orders.reset_error,
        tuple(str(record.claim) for record in facts.claims.live if record.holding(slot.uuid)),
        tuple(_device(each, facts, node) for each in (offered.devices if offered else ())),
    )


def _faults(faults: Iterable[Fault], facts: GpuFacts) -> tuple[FaultStatus, ...]:
    return tuple(
        FaultStatus(
            fault.kind,
            fault.code,
            fault.detail,
            timestamp(fault.since),
            tuple(fault.span.slices) if fault.span else None,
            remedy(fault, facts.slot.name, has_recovery_action=facts.health.has_recovery_action),
        )
        for fault in faults
    )


def _device(offered: Offered, facts: GpuFacts, node: NodeFacts) -> DeviceStatus:
    name = offered.device.name
    reasons = [fault.detail for fault in offered.faults] or [offered.withheld]
    reasons += [hold.detail for hold in facts.all_holds if hold.taints]
    return DeviceStatus(
        name,
        not offered.faults,
        not offered.withheld and not offered.taints,
        "; ".join(dict.fromkeys(reason for reason in reasons if reason)),
        _faults(offered.faults, facts),
        tuple(
            str(record.claim)
            for record in facts.claims.live
            if any(grant.device.name == name for grant in record.holding(facts.slot.uuid))
        ),
        tuple(str(tenancy.pod) for tenancy in node.tenancies or () if name in tenancy.devices),
    )
