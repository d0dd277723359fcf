"""The devices that a GPU yields under a rule, and their names."""

from functools import lru_cache

from msgspec import Struct

from dra_driver.model.entries import Rule
from dra_driver.model.gpu import Gpu, Placement, Profile, Span
from dra_driver.model.placement import Profiles, fits


class Regime(Struct, frozen=True, omit_defaults=True):
    """The rule in force on a GPU. It follows the config's rule once the GPU is free to change."""

    rule: Rule = Rule()
    layout: tuple[Placement, ...] = ()
    """The driver's own standing partitions: to keep under a static rule, else still to remove."""
    found_mig: bool | None = None
    """The MIG mode before the driver first changed the GPU, for handing it back."""
    former: tuple[Placement, ...] = ()
    """Those of earlier layouts that still stood when this one was recorded, and may have survived a kill."""


class Device(Struct, frozen=True, omit_defaults=True):
    name: str
    placement: Placement | None = None
    """None for the whole GPU."""
    compute: int = 0
    """Which of the placement's compute instances."""
    on_demand: bool = False
    """Prepare makes it, and unprepare undoes that."""

    @property
    def span(self) -> Span | None:
        return self.placement.span if self.placement else None


def profile_spelling(profile: Profile, slices: int) -> str:
    return profile.name if slices == profile.slices else f"{slices}c.{profile.name}"


def partition_devices(
    gpu_name: str, profile: Profile, placement: Placement, *, on_demand: bool
) -> list[Device]:
    devices = []
    for i, slices in enumerate(placement.computes):
        spelling = profile_spelling(profile, slices).replace(".", "").replace("+", "-")
        name = f"{gpu_name}-mig-{spelling}-{profile.id}-{placement.start}"
        devices.append(Device(name if slices == profile.slices else f"{name}-{i}", placement, i, on_demand))
    return devices


def devices_under(regime: Regime, gpu: Gpu, gpu_name: str) -> tuple[Device, ...]:
    """What claims may have under a regime, in the order in which the scheduler should try it."""
    rule = regime.rule
    if rule.exclude:
        return ()
    if rule.mode == "on-demand":
        if gpu.mode_change_needs_reset and not gpu.mig:
            return ()
        return _on_demand(gpu.profiles, rule.profiles, gpu_name, whole=not gpu.mode_change_needs_reset)
    if rule.mode == "off" or (rule.mode == "as-found" and not gpu.mig):
        return (Device(gpu_name),)
    return tuple(
        device
        for placement in (regime.layout if rule.mode == "static" else gpu.placements)
        if (profile := gpu.profile(placement.profile_id))
        for device in partition_devices(gpu_name, profile, placement, on_demand=False)
    )


@lru_cache(maxsize=256)
def _on_demand(
    profiles: Profiles, only: tuple[str, ...], gpu_name: str, *, whole: bool
) -> tuple[Device, ...]:
    # The scheduler takes the first device that fits. Only the low slices can hold the largest profiles,
    # so the high ones go first; and a claim that names no profile gets the smallest.
    wanted = [profile for profile in profiles if not only or profile.name in only]
    partitions = [
        device
        for profile in sorted(wanted, key=lambda p: (p.size, p.slices, p.ofa, p.id))
        for start in sorted(profile.starts, reverse=True)
        for device in partition_devices(gpu_name, profile, profile.at(start), on_demand=True)
    ]
    return (*partitions, Device(gpu_name, on_demand=True)) if whole else tuple(partitions)


def exists(device: Device, gpu: Gpu) -> bool:
    return gpu.partition_at(device.placement) is not None if device.placement else not gpu.mig


def clash(profiles: Profiles, one: Device, other: Device) -> bool:
    """Whether two devices of a GPU cannot be given out at once."""
    if one.placement is None or other.placement is None:
        return True
    if one.placement == other.placement:
        return one.compute == other.compute
    return not fits(profiles, (one.placement, other.placement))
