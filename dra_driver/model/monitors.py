"""Which monitoring pods miss a GPU. A container gets its devices when it is created, and never later."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from dra_driver.model.objects import Tenancy
from dra_driver.model.offer import GpuOffer
from dra_driver.model.slices import Pool

MAX_ATTEMPTS = 3
PAUSE = 120


class Seen(Struct, frozen=True):
    minor: int
    usable: bool
    returned: float
    """When it last became usable, or changed its device node."""
    is_new: bool = False
    """`returned` is only when the driver first saw it."""


class Attempts(Struct, frozen=True):
    count: int
    last: float
    devices: tuple[str, ...] = ()


class MonitorMemory(Struct, frozen=True):
    devices: dict[str, Seen] = {}
    attempts: dict[str, Attempts] = {}
    """By the pod's controller and the devices that it missed."""


def remember(memory: MonitorMemory, offers: Sequence[GpuOffer], now: float) -> MonitorMemory:
    devices = {name: replace(seen, usable=False) for name, seen in memory.devices.items()}
    for offer in offers:
        for offered in offer.devices:
            name, minor = offered.device.name, offer.gpu.minor
            usable, before = not offered.withheld and not offered.taints, memory.devices.get(name)
            if before is None or (usable and (not before.usable or before.minor != minor)):
                devices[name] = Seen(minor, usable, now, is_new=before is None)
            else:
                devices[name] = replace(before, usable=usable)
    return replace(memory, devices=devices)


def missed(
    tenancy: Tenancy, offers: Sequence[GpuOffer], memory: MonitorMemory, pool: Pool, mode: str
) -> list[str]:
    """The devices for which a new pod would be better off.

    Selectors are not evaluated: a device that was on offer when the pod was made is taken as unwanted.
    """
    created = tenancy.pod.metadata.creation_timestamp
    results = tenancy.claim.results(pool.driver, pool.node)
    has = {result.device for result in results}
    wanted = set(has if mode == "always" else ())
    for result in results:
        request = tenancy.claim.request_of(result)
        if request.allocation_mode != "All":
            continue
        alike = [
            o
            for offer in offers
            for o in offer.listed
            if ("-mig-" in o.device.name) == ("-mig-" in result.device)
        ]
        # `All` fails on one taint that is not tolerated, and a monitor that is Pending sees nothing.
        taints = {(f"{pool.driver}/{t.key}", t.value, t.effect) for offered in alike for t in offered.taints}
        if not all(any(each.tolerates(*taint) for each in request.tolerations) for taint in taints):
            return []
        wanted |= {offered.device.name for offered in alike} - has
    return sorted(
        name
        for name in wanted
        if (seen := memory.devices.get(name))
        and seen.usable
        and not (seen.is_new and name in has)
        and created
        and seen.returned > created.timestamp() + (name in has)
    )


def is_settled(memory: MonitorMemory, made: Attempts, now: float) -> bool:
    """Whether a cause's devices have stayed well, so that a later fault of theirs counts afresh."""
    seen = [memory.devices[name] for name in made.devices if name in memory.devices]
    quiet_since = max([made.last, *(each.returned for each in seen)])
    return all(each.usable for each in seen) and now - quiet_since >= 3 * PAUSE


def next_attempt(memory: MonitorMemory, cause: str, now: float) -> float | None:
    """When the pod may be deleted for this cause; None for never again."""
    made = memory.attempts.get(cause)
    if made is None:
        return now
    return made.last + PAUSE if made.count < MAX_ATTEMPTS else None
