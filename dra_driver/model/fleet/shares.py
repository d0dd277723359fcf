"""How much of a device's capacity a request takes."""

from collections.abc import Mapping

from dra_driver.model.fleet.objects import Capacity, Device
from dra_driver.model.fleet.stock import amount


def share_of(device: Device, asked: Mapping[str, str]) -> dict[str, int] | None:
    """None if even the idle device cannot give that. On an unshared device a request only filters."""
    if not asked.keys() <= device.capacity.keys():
        return None
    share = {}
    for name, capacity in device.capacity.items():
        taken = _taken(capacity, asked.get(name))
        if taken is None or taken > amount(capacity.value):
            return None
        share[name] = taken
    return share if device.allow_multiple_allocations else {}


def _taken(capacity: Capacity, asked: str | None) -> int | None:
    policy = capacity.request_policy
    if asked is None:
        return amount(policy.default or capacity.value)
    wanted = amount(asked)
    if policy.valid_values:
        return min((each for each in map(amount, policy.valid_values) if each >= wanted), default=None)
    if valid := policy.valid_range:
        least, step = amount(valid.min), amount(valid.step or "1")
        wanted = max(wanted, least)
        wanted += (least - wanted) % step
        return None if valid.max and wanted > amount(valid.max) else wanted
    return wanted
