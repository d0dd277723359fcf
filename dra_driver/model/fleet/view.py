"""The fleet as `kubectl gpu` shows it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from dra_driver.model.fleet.objects import Device, Snapshot
from dra_driver.model.fleet.reports import open_reports
from dra_driver.model.fleet.stock import MEMORY_SLICE, Item, Stock, stocks

Health = Literal["healthy", "faulty", "cordoned", "resetting", "tainted", "withdrawn"]

_HOLDS: tuple[Health, ...] = ("resetting", "cordoned")


class _View(Struct, frozen=True, rename="camel"):
    pass


class Holder(_View, frozen=True):
    name: str
    share: dict[str, str]


class DeviceView(_View, frozen=True):
    name: str
    profile: str
    memory_slices: tuple[int, ...]
    tainted: bool
    holders: tuple[Holder, ...]


class GpuView(_View, frozen=True):
    node: str
    name: str
    health: Health
    why: str
    product: str = ""
    uuid: str = ""
    mode: Literal["whole", "static", "on-demand", "unknown"] = "unknown"
    shared: bool = False
    memory_slices: int = 0
    devices: tuple[DeviceView, ...] = ()
    """Of an on-demand GPU, only those that claims hold."""


def fleet(snapshot: Snapshot) -> dict[str, list[GpuView]]:
    """Each node that has slices of the driver, even empty ones."""
    reports = open_reports(snapshot.events)
    return {
        node: sorted(_gpus(node, stock, reports.get(node, {})), key=lambda gpu: (len(gpu.name), gpu.name))
        for node, stock in stocks(snapshot).items()
    }


def withdrawn(items: Sequence[Item], reports: dict[str, str]) -> dict[str, str]:
    """The faults and cordons for which a node has taken devices out of its slices."""
    # A taint tells the fault itself, and a GPU that is listed whole has outlived its Event.
    listed = {item.device.gpu for item in items if item.device.taints or item.device.name == item.device.gpu}
    return {gpu: why for gpu, why in reports.items() if gpu not in listed}


def _gpus(node: str, stock: Stock, reports: dict[str, str]) -> Iterator[GpuView]:
    parts: dict[str, list[Item]] = defaultdict(list)
    for item in stock.items:
        parts[item.device.gpu].append(item)
    missing = withdrawn(stock.items, reports)
    yield from (GpuView(node, name, "withdrawn", why) for name, why in missing.items() if name not in parts)
    for name, items in parts.items():
        first = items[0].device
        on_demand, product = first.attribute("migOnDemand"), first.attribute("productName") or ""
        health, why = _health(items, reports.get(name, ""))
        if name in missing:
            health, why = "faulty", missing[name]
        # A static layout does not tell how many slices it leaves free.
        least = 4 if "A30" in product.split() else 8
        yield GpuView(
            node,
            name,
            health,
            why,
            product,
            first.attribute("parentUUID") or first.attribute("uuid") or "",
            "on-demand" if on_demand else "static" if first.attribute("type") == "mig" else "whole",
            any(item.device.allow_multiple_allocations for item in items),
            max([least, *(number + 1 for item in items for number in _memory_slices(item.device))]),
            tuple(_device(item) for item in items if item.uses or not on_demand),
        )


def _health(items: Sequence[Item], reported: str) -> tuple[Health, str]:
    own = f"{items[0].driver}/"
    taints = dict.fromkeys(str(t) for item in items for t in item.device.taints if t.effect != "None")
    holds = [hold for hold in _HOLDS if own + hold in taints]
    faults = [each.removeprefix(own) for each in taints if each.startswith(own)]
    if set(faults) - set(holds):
        return "faulty", ", ".join(faults) + (f" ({reported})" if reported else "")
    if holds:
        return holds[0], "" if reported == holds[0] else reported
    return ("tainted", ", ".join(taints)) if taints else ("healthy", "")


def _device(item: Item) -> DeviceView:
    device = item.device
    holders = (
        Holder(name, result.consumed_capacity) for claim, result in item.uses for name in claim.holders
    )
    tainted = any(taint.effect != "None" for taint in device.taints)
    return DeviceView(
        device.name, device.attribute("profile") or "", _memory_slices(device), tainted, tuple(holders)
    )


def _memory_slices(device: Device) -> tuple[int, ...]:
    names = [*device.capacity, *(name for each in device.consumes_counters for name in each.counters)]
    numbers = (name.removeprefix(MEMORY_SLICE).removeprefix("memorySlice") for name in names)
    return tuple(sorted({int(number) for number in numbers if number.isdecimal()}))
