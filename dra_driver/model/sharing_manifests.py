"""The mistakes in NVIDIA's parameters that a claim's own requests show, before any device is allocated."""

from collections.abc import Sequence

from dra_driver.model.allocation import DeviceConfig, Request
from dra_driver.model.sharing_parameters import NvidiaConfig, position

# Whether the standard classes are of partitions. Of another class a manifest does not tell.
_IS_PARTITION = {"gpu.nvidia.com": False, "mig.nvidia.com": True}


def check_against_requests(
    requests: Sequence[Request], configs: Sequence[tuple[DeviceConfig, NvidiaConfig]]
) -> None:
    """`configs` come strongest first."""
    choices = [(each.name, each.exactly or each) for each in requests if not each.first_available]
    choices += [(f"{each.name}/{sub.name}", sub) for each in requests for sub in each.first_available]
    most_devices: dict[str, float] = {}
    for name, request in choices:
        partition = _IS_PARTITION.get(request.device_class_name)
        for source, config in configs:
            if not source.applies_to(name):
                continue
            if partition is None or config.suits(partition=partition):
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
