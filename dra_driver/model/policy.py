"""Expands a layout's entries to one independent rule per GPU."""

import copy
from collections.abc import Iterable
from itertools import combinations

from msgspec import Struct, structs

from dra_driver.model.entries import Entry, Rule
from dra_driver.model.gpu import Gpu
from dra_driver.model.placement import Counts, LayoutError, UnknownProfile, find_profile, place
from dra_driver.model.profiles import parse_profile
from dra_driver.model.slots import Slot

_CATCH_ALL, _FILTERED, _LISTED = range(3)


class Verdict(Struct, frozen=True):
    """What the config means for one GPU: a rule, or why it has none."""

    rule: Rule | None = None
    error: str = ""
    warning: str = ""
    unknown_profile: str = ""
    place: str = ""
    """Where in the file the error is."""


def verdict_for(entries: tuple[Entry, ...], gpu: Gpu, index: int) -> Verdict:
    """The most specific entry wins. Order means nothing: HAMi takes the first, mig-parted the last."""
    ranked = [(rank, entry) for entry in entries if (rank := _specificity(entry, gpu, index)) is not None]
    if not ranked:
        return Verdict(Rule(), warning="no entry matches it, so it is offered as found" if entries else "")
    best = max(rank for rank, _ in ranked)
    rules: dict[Rule, Entry] = {}
    for entry in (entry for rank, entry in ranked if rank == best):
        try:
            rules.setdefault(_fitted(entry, gpu, best), entry)
        except LayoutError as error:
            unknown = error.name if isinstance(error, UnknownProfile) else ""
            where = place_of_profile(entry, unknown) if unknown else entry.place
            return Verdict(error=f"{error}. Edit {entry.place}.", unknown_profile=unknown, place=where)
    if len(rules) > 1:
        places = " and ".join(entry.place for entry in rules.values())
        error_text = f"{places} match it equally well and disagree. Narrow one of them."
        return Verdict(error=error_text, place=list(rules.values())[-1].place)
    return Verdict(next(iter(rules)))


def unmatched(entries: Iterable[Entry], slots: Iterable[Slot]) -> list[str]:
    """Warnings for what an entry lists and the node lacks. A slip there leaves a GPU to the catch-all."""
    known = {name for slot in slots for name in (slot.index, slot.uuid.lower(), slot.pci_bus_id)}
    return [
        f"{entry.place}.devices: no GPU here is {', '.join(map(str, absent))}"
        for entry in entries
        if not entry.filters and (absent := [name for name in entry.devices or () if name not in known])
    ]


def place_of_profile(entry: Entry, instance: str) -> str:
    for name, _ in entry.rule.counts:
        if parse_profile(name).instance == instance:
            return f"{entry.place}.mig-devices.{name}"
    return f"{entry.place}.mig-profiles"


def rivals(entries: tuple[Entry, ...]) -> list[tuple[Entry, Entry]]:
    """The pairs that disagree and match some GPU equally well, as far as the file alone shows."""
    return [
        (one, other)
        for one, other in combinations(entries, 2)
        if one.rule != other.rule and _match_alike(one, other)
    ]


def _match_alike(one: Entry, other: Entry) -> bool:
    same_model = any(
        a == b and (None in (sub_a, sub_b) or sub_a == sub_b)
        for a, sub_a in one.filters
        for b, sub_b in other.filters
    )
    if one.devices is None or other.devices is None:
        return one.devices == other.devices and (same_model or not (one.filters or other.filters))
    return bool(set(one.devices) & set(other.devices)) and (same_model or not (one.filters and other.filters))


def _specificity(entry: Entry, gpu: Gpu, index: int) -> int | None:
    if entry.filters and not any(
        device == gpu.pci_device_id and subsystem in (None, gpu.pci_subsystem_id)
        for device, subsystem in entry.filters
    ):
        return None
    if entry.devices is None:
        return _FILTERED if entry.filters else _CATCH_ALL
    return _LISTED if {index, gpu.uuid.lower(), gpu.pci_bus_id} & set(entry.devices) else None


def _fitted(entry: Entry, gpu: Gpu, specificity: int) -> Rule:
    rule = copy.deepcopy(entry.rule)
    if gpu.mig is None:
        if rule.mode in ("static", "on-demand") and specificity != _CATCH_ALL:
            raise LayoutError("it has no MIG")
        return Rule(shared=rule.shared, exclude=rule.exclude)
    if rule.mode in ("static", "on-demand") and not gpu.profiles:
        raise LayoutError("NVML lists no MIG profiles for it, which needs root and a recent NVIDIA driver")
    if entry.generated:
        rule = structs.replace(rule, counts=_generated_counts(entry.generated, gpu))
    for name in rule.profiles:
        find_profile(gpu.profiles, name)
    place(gpu.profiles, rule.counts)
    return rule


def _generated_counts(generated: str, gpu: Gpu) -> Counts:
    if generated != "balanced":
        name = parse_profile(generated)
        instances = find_profile(gpu.profiles, name.instance).max_instances
        return ((generated, instances * (name.slices // name.compute_slices)),)
    counts = []
    for slices, count in ((1, 2), (2, 1), (3, 1)):
        plain = [p for p in gpu.profiles if p.slices == slices and p.name.endswith("gb")]
        if plain:
            counts.append((min(plain, key=lambda profile: profile.memory_mib).name, count))
    return tuple(counts)
