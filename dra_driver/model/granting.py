"""Turns an allocation into a claim's record, and decides whether the node can honour it."""

from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from dra_driver.model.allocation import DeviceConfig, ResourceClaim, Result
from dra_driver.model.claims import ClaimRecord, Grant
from dra_driver.model.devices import Device, clash, devices_under
from dra_driver.model.errors import DriverError, TransientError
from dra_driver.model.facts import GpuFacts
from dra_driver.model.faults import remedy, taint_of
from dra_driver.model.gpu import Gpu
from dra_driver.model.offer import regime_in_force
from dra_driver.model.parameters import MigLayout, Parameters, by_precedence
from dra_driver.model.placement import place
from dra_driver.model.policy import verdict_for
from dra_driver.model.sharing import Terms
from dra_driver.model.sharing_grants import can_share, refusal, with_configs, with_share
from dra_driver.model.sharing_parameters import NvidiaConfig
from dra_driver.model.slices import Pool
from dra_driver.model.slots import slot_of


class DeviceHeld(DriverError):
    """The end of any of the holders may make room."""

    def __init__(self, message: str, holders: Sequence[ClaimRecord]) -> None:
        super().__init__(message)
        self.holders = holders


_DEFAULT_TERMS = Terms()


def grant(
    claim: ResourceClaim, pool: Pool, gpus: Mapping[str, GpuFacts], terms: Terms = _DEFAULT_TERMS
) -> ClaimRecord:
    results = claim.results(pool.driver, pool.node)
    configs = by_precedence(claim.allocated.config, pool.driver)
    grants = _with_layouts([_grant(claim, result, pool, gpus, terms) for result in results], configs, gpus)
    nvidias = [(config, each) for config, each in configs if isinstance(each, NvidiaConfig)]
    return ClaimRecord.of(claim.metadata, with_configs(grants, nvidias, gpus, pool, claim.metadata.uid))


def _grant(
    claim: ResourceClaim, result: Result, pool: Pool, gpus: Mapping[str, GpuFacts], terms: Terms
) -> Grant:
    slot = slot_of(result.device, (facts.slot for facts in gpus.values()))
    facts = gpus[slot.uuid] if slot else None
    if facts is None or facts.gpu is None:
        raise TransientError(f"{result.device}: NVML has not shown this GPU")
    for device in devices_under(regime_in_force(facts), facts.gpu, facts.slot.name):
        if device.name == result.device:
            tolerations = claim.tolerations(result)
            plain = Grant(
                facts.slot.uuid, device, result.request, result.pool, result.admin_access, None, tolerations
            )
            return with_share(plain, result, facts.gpu, pool, terms)
    raise DriverError(f"{result.device} is no longer a device of {facts.slot.title}; recreate the pod")


def _with_layouts(
    grants: list[Grant], configs: list[tuple[DeviceConfig, Parameters]], gpus: Mapping[str, GpuFacts]
) -> list[Grant]:
    whole = [each for each in grants if each.device.placement is None]
    laid_out = []
    for each in grants:
        # As in NVIDIA's driver, a config for every request skips the devices that it does not suit.
        layouts = (
            parameters
            for config, parameters in configs
            if isinstance(parameters, MigLayout)
            and config.applies_to(each.request)
            and (config.requests or (each in whole and not each.admin))
        )
        layout = next(layouts, None)
        if layout and (each not in whole or each.admin):
            raise DriverError(f"{each.device.name}: a MigLayout needs a whole GPU, without adminAccess")
        for entry in layout.entries if layout else ():
            if beyond := [i for i in entry.devices or () if isinstance(i, int) and i >= len(whole)]:
                raise DriverError(f"{entry.place}.devices: the claim has no GPU {beyond[0]}; 0 is its first")
        laid_out.append(_with_layout(each, layout, whole.index(each), gpus[each.gpu]) if layout else each)
    return laid_out


def _with_layout(each: Grant, layout: MigLayout, position: int, facts: GpuFacts) -> Grant:
    assert facts.gpu
    verdict = verdict_for(layout.entries, facts.gpu, position)
    if verdict.rule is None:
        raise DriverError(f"{facts.slot.title}: {verdict.error}")
    if verdict.warning or verdict.rule.mode == "off":
        return each
    if not each.device.on_demand:
        raise DriverError(
            f"{facts.slot.title}: a MigLayout is refused, as this GPU's rule is not on-demand. "
            "Select GPUs whose attribute migOnDemand is true."
        )
    allowed = facts.regime.rule.profiles
    for name, _ in verdict.rule.counts:
        if allowed and name.split("c.")[-1] not in allowed:
            raise DriverError(f"{facts.slot.title}: {name} is refused: the admin allows {', '.join(allowed)}")
    return replace(each, layout=place(facts.gpu.profiles, verdict.rule.counts))


def check_fit_for_use(
    record: ClaimRecord, gpus: Mapping[str, GpuFacts], driver: str, evict: Collection[str]
) -> None:
    """Refuses a faulty device, unless the claim has adminAccess or tolerates the taint."""
    for each in record.grants:
        facts = gpus[each.gpu]
        for hold in facts.all_holds:
            if hold.refuses_claims and (not each.admin or hold.withdraws):
                raise TransientError(f"{each.device.name}: {hold.detail}")
        for fault in facts.health.faults:
            taint = taint_of(fault, evict)
            tolerated = any(
                t.tolerates(f"{driver}/{taint.key}", taint.value, taint.effect) for t in each.tolerations
            )
            if fault.covers(each.device.span) and not each.admin and not tolerated:
                error = TransientError if fault.kind in ("fabric", "hold-out") else DriverError
                way_out = remedy(fault, facts.slot.name)
                raise error(f"{each.device.name} is faulty: {fault.detail}. It clears on {way_out}.")


def check_free(record: ClaimRecord, gpus: Mapping[str, GpuFacts], terms: Terms = _DEFAULT_TERMS) -> None:
    """Refuses a device that something else holds. The scheduler cannot always know."""
    for uuid in record.gpus:
        facts, own = gpus[uuid], record.holding(uuid)
        assert facts.gpu
        for i, each in enumerate(own):
            name = each.device.name
            if any(_collide(facts.gpu, each, other) for other in own[:i]):
                raise DriverError(f"{name} overlaps another device of the same claim")
            for holder in facts.claims.live:
                if any(_collide(facts.gpu, each, other) for other in holder.holding(uuid)):
                    raise DeviceHeld(f"{name} is still held by claim {holder.claim}", [holder])
            if each.share:
                sharers = [
                    other for other in (*own[:i], *facts.claims.holding(uuid)) if can_share(each, other)
                ]
                if why := refusal(each, sharers, facts.gpu, terms.mode):
                    raise DeviceHeld(why, [r for r in facts.claims.live if name in r.devices])
            for unreadable in facts.claims.unreadable:
                if unreadable.envelope and name in unreadable.envelope.devices:
                    raise DriverError(
                        f"{name} is held by claim {unreadable.uid}, whose record {unreadable.cause}"
                    )
            if each.device.on_demand:
                _check_room(each, facts)


def _collide(gpu: Gpu, one: Grant, other: Grant) -> bool:
    return clash(gpu.profiles, one.device, other.device) and not can_share(one, other)


def _check_room(each: Grant, facts: GpuFacts) -> None:
    """An on-demand device must not take over a partition made by hand: unprepare would destroy it."""
    assert facts.gpu
    uuid = facts.slot.uuid
    known = {p.site for other in facts.claims.holding(uuid) for p in other.placements}
    leaving = {p.site for other in facts.claims.leaving(uuid) for p in other.placements}
    leaving |= {p.site for p in facts.regime.layout}
    for placement in facts.gpu.placements:
        if placement.site not in known and clash(facts.gpu.profiles, each.device, Device("", placement)):
            what = f"{each.device.name} overlaps {facts.gpu.describe(placement)}"
            if placement.site in leaving:
                raise TransientError(f"{what}, which NVML has not let the driver destroy yet")
            raise DriverError(f"{what}, which this driver did not make")
