"""Renders offers as ResourceSlices, in the form that this cluster accepts."""

import hashlib
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from dra_driver.model.attributes import attributes, capacities, nvlink_groups
from dra_driver.model.facts import Features
from dra_driver.model.offer import GpuOffer, Offered
from dra_driver.model.placement import demand, supply
from dra_driver.model.quantity import format_quantity
from dra_driver.model.sharing_offer import is_alpha, shared_capacities

Json = dict[str, Any]

# The strictest of 1.34 and later.
MAX_DEVICES = 64
MAX_TAINTS = 4
MAX_COUNTER_SETS = 8


class Pool(Struct, frozen=True):
    driver: str
    node: str

    def slice_name(self, rank: str) -> str:
        """From 1.36 the scheduler tries slices by name, so the rank comes first."""
        digest = hashlib.sha256(f"{self.driver}/{self.node}".encode()).hexdigest()[:6]
        return f"{rank}-{self.driver}-{self.node}".lower()[:240].rstrip(".-") + f"-{digest}"


def render(offers: Sequence[GpuOffer], features: Features, pool: Pool) -> dict[str, Json]:
    """Each slice's `devices` and `sharedCounters`, by the slice's name."""
    offers = sorted(offers, key=lambda offer: offer.slot.index)
    groups = nvlink_groups(offer.gpu for offer in offers)
    slices: dict[str, Json] = {}
    counter_sets: list[Json] = []
    # GPUs without counters share a slice, so that the scheduler tries them in order on every release.
    open_slice: list[Json] | None = None
    room = 0
    for offer in offers:
        rank = f"{offer.slot.index:03d}"
        group = groups.get(offer.gpu.pci_bus_id)
        devices = [_device(offer, offered, group, pool) for offered in offer.listed]
        if offer.share_mode is not None and is_alpha(features) and offer.devices:
            open_slice = None
            for i, offered in enumerate(offer.devices):
                alone = [device for device in devices if device["name"] == offered.device.name]
                slices[pool.slice_name(f"{rank}-{i:02d}")] = {"devices": alone}
            continue
        if not offer.partitionable:
            if open_slice is None or len(offer.devices) > room:
                open_slice, room = [], MAX_DEVICES
                slices[pool.slice_name(rank)] = {"devices": open_slice}
            open_slice += devices
            room -= len(offer.devices)
            continue
        open_slice = None
        counters = {"name": _counter_set(offer), "counters": _amounts(supply(offer.gpu.profiles))}
        if features.counters == "beside-devices":
            slices[pool.slice_name(rank)] = {"devices": devices[:MAX_DEVICES], "sharedCounters": [counters]}
        else:
            slices[pool.slice_name(rank)] = {"devices": devices[:MAX_DEVICES]}
            counter_sets.append(counters)
    for i in range(0, len(counter_sets), MAX_COUNTER_SETS):
        name = pool.slice_name(f"counters-{i // MAX_COUNTER_SETS}")
        slices[name] = {"sharedCounters": counter_sets[i : i + MAX_COUNTER_SETS]}
    return slices


def resource_slice(name: str, content: Json, pool: Pool, generation: int, count: int) -> Json:
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"name": name},
        "spec": {
            "driver": pool.driver,
            "nodeName": pool.node,
            "pool": {"name": pool.node, "generation": generation, "resourceSliceCount": count},
            **content,
        },
    }


def _counter_set(offer: GpuOffer) -> str:
    return f"{offer.slot.name}-counter-set"


def _amounts(amounts: dict[str, int]) -> Json:
    return {name: {"value": format_quantity(amount)} for name, amount in amounts.items()}


def _device(offer: GpuOffer, offered: Offered, nvlink_group: str | None, pool: Pool) -> Json:
    device, gpu = offered.device, offer.gpu
    rendered: Json = {"name": device.name, "attributes": attributes(offer.slot, gpu, device, nvlink_group)}
    amounts = capacities(gpu, device)
    if offer.share_mode is not None:
        rendered["allowMultipleAllocations"] = True
        rendered["capacity"] = shared_capacities(amounts, offer.share_mode)
    elif amounts:
        rendered["capacity"] = _amounts(amounts)
    if offer.partitionable:
        taken = demand(gpu.profiles, device.placement) if device.placement else supply(gpu.profiles)
        rendered["consumesCounters"] = [{"counterSet": _counter_set(offer), "counters": _amounts(taken)}]
    if offered.taints:
        rendered["taints"] = [
            {"key": f"{pool.driver}/{taint.key}", "effect": taint.effect}
            | ({"value": taint.value} if taint.value else {})
            for taint in offered.taints[:MAX_TAINTS]
        ]
    return rendered
