"""A device's attributes and capacities, named and spelt as by NVIDIA's DRA driver."""

import re
from collections.abc import Iterable

from dra_driver.model.devices import Device, profile_spelling
from dra_driver.model.gpu import MIB, NVSWITCH, Gpu, Profile
from dra_driver.model.slots import Slot

Attribute = dict[str, str | int | bool]
MAX_VALUE_BYTES = 64


def attributes(slot: Slot, gpu: Gpu, device: Device, nvlink_group: str | None) -> dict[str, Attribute]:
    values: dict[str, str | int | bool | None] = {
        "type": "gpu",
        "uuid": gpu.uuid,
        "index": slot.index,
        "minor": gpu.minor,
        "productName": gpu.product,
        "brand": gpu.brand,
        "architecture": gpu.architecture,
        "addressingMode": gpu.addressing_mode,
        "nvlinkGroup": nvlink_group,
        "migOnDemand": device.on_demand,
        "resource.kubernetes.io/pciBusID": gpu.pci_bus_id,
        "resource.kubernetes.io/pcieRoot": gpu.pcie_root,
        "resource.kubernetes.io/numaNode": gpu.numa_node,
    }
    if device.placement and (profile := gpu.profile(device.placement.profile_id)):
        partition = None if device.on_demand else gpu.partition_at(device.placement)
        values |= {
            "type": "mig",
            "uuid": partition.computes[device.compute].uuid if partition else None,
            "parentUUID": gpu.uuid,
            # Partitions cannot use NVLink. And one that takes the whole GPU has no room for a 33rd entry.
            "nvlinkGroup": None,
            "profile": profile_spelling(profile, device.placement.computes[device.compute]),
        }
    versions = {
        "cudaComputeCapability": gpu.compute_capability,
        "driverVersion": tuple(int(part) for part in re.findall(r"\d+", gpu.driver_version)),
        "cudaDriverVersion": (gpu.cuda_version // 1000, gpu.cuda_version % 1000 // 10),
    }
    typed = {name: _typed(value) for name, value in values.items() if value is not None}
    return typed | {
        name: {"version": ".".join(map(str, (*parts, 0, 0, 0)[:3]))} for name, parts in versions.items()
    }


def _typed(value: str | int | bool) -> Attribute:
    if isinstance(value, str):
        return {"string": value.encode()[:MAX_VALUE_BYTES].decode(errors="ignore")}
    return {"bool" if isinstance(value, bool) else "int": value}


def capacities(gpu: Gpu, device: Device) -> dict[str, int]:
    placement = device.placement
    profile = gpu.profile(placement.profile_id) if placement else None
    if placement is None or profile is None:
        if device.on_demand:
            each = [_profile_capacities(profile) for profile in gpu.profiles]
            return {name: max(amounts[name] for amounts in each) for name in each[0]}
        return {} if gpu.memory_bytes is None else {"memory": gpu.memory_bytes}
    amounts = _profile_capacities(profile)
    if device.on_demand:
        return amounts
    if partition := gpu.partition_at(placement):
        amounts["multiprocessors"] = partition.computes[device.compute].sms
    return amounts | {f"memorySlice{i}": 1 for i in placement.span.slices}


def _profile_capacities(profile: Profile) -> dict[str, int]:
    return {
        "memory": profile.memory_mib * MIB,
        "multiprocessors": profile.sms,
        "copyEngines": profile.copy_engines,
        "decoders": profile.decoders,
        "encoders": profile.encoders,
        "jpegEngines": profile.jpeg,
        "ofaEngines": profile.ofa,
    }


def nvlink_groups(gpus: Iterable[Gpu]) -> dict[str, str]:
    """For each linked GPU's PCI address: `nvswitch`, or the lowest address that its links reach."""
    groups: list[set[str]] = []
    for gpu in gpus:
        if gpu.nvlink_peers:
            joined = {gpu.pci_bus_id, *gpu.nvlink_peers}
            touching = [group for group in groups if group & joined]
            groups = [group for group in groups if group not in touching] + [joined.union(*touching)]
    return {member: NVSWITCH if NVSWITCH in group else min(group) for group in groups for member in group}
