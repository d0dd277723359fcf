"""What a GPU offers, given the facts. Slices, `status`, `inspect` and the health stream are views of it."""

from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from dra_driver.model.devices import Device, Regime, clash, devices_under, exists
from dra_driver.model.entries import Rule
from dra_driver.model.facts import Features, GpuFacts
from dra_driver.model.faults import Fault, Taint, taints_of
from dra_driver.model.gpu import Gpu
from dra_driver.model.holds import freezing
from dra_driver.model.plan import regime_for
from dra_driver.model.sharing_offer import is_booked_otherwise, is_shared
from dra_driver.model.slots import Slot


class Offered(Struct, frozen=True):
    device: Device
    faults: tuple[Fault, ...] = ()
    taints: tuple[Taint, ...] = ()
    withheld: str = ""
    """Why it is left out of the slices; empty when it is listed."""


class GpuOffer(Struct, frozen=True):
    slot: Slot
    gpu: Gpu
    devices: tuple[Offered, ...]
    partitionable: bool
    share_mode: str | None = None
    """None unless its devices are shared; see `Terms.mode`."""

    @property
    def listed(self) -> list[Offered]:
        return [offered for offered in self.devices if not offered.withheld]


def wanted_regime(facts: GpuFacts, gpu: Gpu, features: Features) -> Regime:
    """Where the GPU is headed. A rule that failed leaves the last good one in force."""
    rule = facts.verdict.rule or facts.regime.rule
    if rule.mode == "on-demand" and features.counters == "off":
        rule = Rule()
    return regime_for(replace(rule, shared=_wants_shared(facts, gpu, features)), gpu, facts.regime)


def _wants_shared(facts: GpuFacts, gpu: Gpu, features: Features) -> bool:
    return is_shared(facts.verdict.rule or facts.regime.rule, gpu, features)


def staying_under(wanted: Regime, facts: GpuFacts, gpu: Gpu) -> set[str]:
    """The names of the devices that a claim could still be given once `wanted` is in force."""
    names = {device.name for device in devices_under(wanted, gpu, facts.slot.name)}
    if wanted.rule.mode == "on-demand" and facts.regime.rule.mode == "as-found":
        # They would count as made by hand. One that a claim has prepared needs no more of the driver.
        names -= {
            device.name for device in devices_under(facts.regime, gpu, facts.slot.name) if device.placement
        }
        names |= {grant.device.name for grant in facts.claims.holding(facts.slot.uuid)}
    return names


def regime_in_force(facts: GpuFacts) -> Regime:
    """While NVIDIA's MIG manager owns the layout, what it made is what there is."""
    if any(hold.reason == "mig-manager" for hold in facts.holds):
        return Regime(replace(facts.regime.rule, mode="as-found", counts=(), profiles=()))
    return facts.regime


def offer(facts: GpuFacts, features: Features, evict: Collection[str] = ()) -> GpuOffer | None:
    gpu = facts.gpu
    if gpu is None or facts.excluded:
        return None
    regime = regime_in_force(facts)
    wanted = wanted_regime(facts, gpu, features) if regime is facts.regime else regime
    staying = staying_under(wanted, facts, gpu)
    devices = [
        _offered(device, facts, gpu, features, evict, stays=device.name in staying)
        for device in devices_under(regime, gpu, facts.slot.name)
    ]
    partitionable = regime.rule.mode == "on-demand" and features.counters != "off"
    share_mode = features.consumable_shares if regime.rule.shared else None
    resharing = _wants_shared(facts, gpu, features) != regime.rule.shared
    devices = [_in_one_form(offered, facts, share_mode, resharing=resharing) for offered in devices]
    devices = _without_clashes(devices, facts, gpu, partitionable=partitionable)
    # The scheduler takes a candidate's counters before it looks at taints, and does not give them back.
    devices.sort(key=lambda offered: partitionable and bool(offered.taints))
    return GpuOffer(facts.slot, gpu, tuple(devices), partitionable, share_mode)


def _in_one_form(offered: Offered, facts: GpuFacts, share_mode: str | None, *, resharing: bool) -> Offered:
    """The scheduler does not count a whole allocation against shares, nor the reverse."""
    if offered.withheld or not (
        resharing
        or any(
            grant.device.name == offered.device.name and is_booked_otherwise(grant, share_mode)
            for grant in facts.claims.holding(facts.slot.uuid)
        )
    ):
        return offered
    return replace(offered, withheld="the way it is shared changes once its present claims have ended")


def _offered(
    device: Device, facts: GpuFacts, gpu: Gpu, features: Features, evict: Collection[str], *, stays: bool
) -> Offered:
    faults = tuple(fault for fault in facts.health.faults if fault.covers(device.span))
    holds = facts.all_holds
    taints = taints_of(faults, evict) + tuple(Taint(hold.reason) for hold in holds if hold.taints)
    reasons = [hold.detail for hold in holds if hold.withdraws or (hold.taints and not features.taints)]
    if not features.taints:
        reasons += [fault.detail for fault in faults]
    if facts.verdict.rule is None and facts.regime == Regime():
        reasons.append(facts.verdict.error or "its rule is not known yet")
    reasons += [
        f"claim {record.uid} holds it, and its record {record.cause}"
        for record in facts.claims.unreadable
        if record.is_newer and record.envelope and device.name in record.envelope.devices
    ]
    if not stays:
        reasons.append("it is not in the new layout")
    if not device.on_demand and not exists(device, gpu):
        reasons.append("the layout has not been applied yet")
    if device.on_demand and facts.mode_refused and (device.placement is not None) != gpu.mig:
        reasons.append("NVML refuses to switch MIG mode: something outside Kubernetes holds the GPU")
    if device.on_demand and (frozen := freezing(holds)):
        reasons.append(frozen.detail)
    return Offered(device, faults, taints, reasons[0] if reasons else "")


def _without_clashes(
    devices: list[Offered], facts: GpuFacts, gpu: Gpu, *, partitionable: bool
) -> list[Offered]:
    """Withholds what clashes with something that the scheduler cannot see.

    It sums counters only over devices that are still listed, and knows nothing of a partition made by hand.
    """
    holding = facts.claims.holding(facts.slot.uuid)
    taken = {grant.device.name: grant.device for grant in holding}
    taken |= {o.device.name: o.device for o in devices if o.device.name in facts.allocated - set(taken)}
    visible = {(o.device.name, o.device.placement) for o in devices if not o.withheld}
    unseen = [
        (device, f"it overlaps {device.name}, which a claim holds")
        for device in taken.values()
        if (device.name, device.placement) not in visible or (device.on_demand and not partitionable)
    ]
    if any(offered.device.on_demand for offered in devices):
        in_use = {placement.site for grant in holding for placement in grant.placements}
        unseen += [
            (Device("", placement), f"it overlaps {gpu.describe(placement)}, which no claim holds")
            for placement in gpu.placements
            if placement.site not in in_use
        ]
    while unseen:
        blocker, reason = unseen.pop()
        for i, offered in enumerate(devices):
            if not offered.withheld and clash(gpu.profiles, offered.device, blocker):
                devices[i] = replace(offered, withheld=reason)
                if (name := offered.device.name) in taken:
                    unseen.append((offered.device, f"it overlaps {name}, which a claim holds"))
    return devices
