"""The mistakes in NVIDIA's parameters that a claim's own requests show, before any device is allocated."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct

from dra_driver.model.allocation import DeviceConfig, Request
from dra_driver.model.quantity import parse_quantity
from dra_driver.model.sharing import ALL_CORES
from dra_driver.model.sharing_parameters import NvidiaConfig, position
from dra_driver.model.validation import Invalid

# Whether the standard classes are of partitions. Of another class a manifest does not tell.
_IS_PARTITION = {"gpu.nvidia.com": False, "mig.nvidia.com": True}


class _Capacity(Struct, frozen=True):
    requests: dict[str, Any] | None = None


class WrittenRequest(Request, frozen=True, rename="camel"):
    """With the fields that the driver otherwise learns from an allocation."""

    exactly: "WrittenRequest | None" = None
    first_available: "tuple[WrittenRequest, ...]" = ()
    capacity: _Capacity | None = None
    admin_access: bool | None = None


def check_against_requests(
    requests: Sequence[WrittenRequest], configs: Sequence[tuple[DeviceConfig, NvidiaConfig]]
) -> None:
    """`configs` come strongest first."""
    choices = [(each.name, each.exactly or each) for each in requests if not each.first_available]
    choices += [(f"{each.name}/{sub.name}", sub) for each in requests for sub in each.first_available]
    most_devices: dict[str, float] = {}
    for name, request in choices:
        partition = _IS_PARTITION.get(request.device_class_name)
        is_strongest = True
        for source, config in configs:
            if not source.applies_to(name):
                continue
            if partition is None or config.suits(partition=partition):
                surely_wins = is_strongest and (partition is not None or bool(source.requests))
                if config.mps and surely_wins and _has_some_cores(request):
                    raise Invalid(
                        f"{config.place}.sharing.strategy",
                        f"the request {name!r} names cores, and one sharer cannot set MPS for all of a "
                        "device: remove one of the two",
                    )
                is_strongest = False
                count = float("inf") if request.allocation_mode == "All" else request.count
                most_devices[config.place] = most_devices.get(config.place, 0) + count
                if partition is not None:
                    break
            elif source.requests:
                raise config.wrong_kind(name)
    for _, config in configs:
        for key, _ in config.mps.device_memory_mib if config.mps and config.place in most_devices else ():
            if (position(key) or 0) >= most_devices[config.place]:
                raise config.outside(key)


def _has_some_cores(request: WrittenRequest) -> bool:
    """Then it is a fraction on any device, which an amount of memory does not tell."""
    amounts = (request.capacity and request.capacity.requests) or {}
    with suppress(ValueError):
        return not request.admin_access and 0 < parse_quantity(amounts.get("cores", 0)) < ALL_CORES
    return False
