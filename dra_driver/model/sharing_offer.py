"""Which devices are shared, and how much of each there is to book."""

from typing import Any

from dra_driver.model.claims import Grant
from dra_driver.model.entries import Rule
from dra_driver.model.facts import Features
from dra_driver.model.gpu import MIB, Gpu
from dra_driver.model.quantity import format_quantity
from dra_driver.model.sharing import ALL_CORES

_SAFE_SCHEDULER = (1, 35, 0)


def is_alpha(features: Features) -> bool:
    """That scheduler checks the first device of a slice in place of its candidate."""
    return features.version < _SAFE_SCHEDULER


def asks_to_share(rule: Rule, features: Features) -> bool:
    # Never with counters: below 1.36.2 the scheduler leaves shared devices out when it sums them.
    return (rule.shared or bool(features.consumable_shares)) and rule.mode != "on-demand" and not rule.exclude


def why_unshared(features: Features, gpu: Gpu | None = None) -> str:
    if not features.consumable_capacity:
        return "the feature gate DRAConsumableCapacity is off"
    if is_alpha(features) and not features.allow_alpha_sharing:
        return (
            "with DRAConsumableCapacity a claim for several devices can crash the scheduler of 1.34; "
            "upgrade to 1.35, or accept that with --allow-alpha-sharing"
        )
    return "NVML does not tell how much memory they have" if gpu and gpu.memory_bytes is None else ""


def is_shared(rule: Rule, gpu: Gpu, features: Features) -> bool:
    return asks_to_share(rule, features) and not why_unshared(features, gpu)


def is_booked_otherwise(holder: Grant, mode: str | None) -> bool:
    """Whether the scheduler could miss this claim on a device in `mode`, where None is unshared."""
    if holder.share is None or mode is None:
        return (holder.share is None) != (mode is None)
    return holder.share.exclusive and holder.share.mode != mode


def all_memory(total: int, mode: str) -> int | None:
    """The amount that leaves room for no other claim; None where a claim may book no memory."""
    return total - total % _step(mode) if mode in ("", "memory") else None


def shared_capacities(amounts: dict[str, int], mode: str) -> dict[str, Any]:
    """A claim consumes every capacity, all of it unless there is a default, so each gets one."""
    # With its memory slices, the largest partition would pass the limit of 32 attributes and capacities.
    capacities = {
        name: _capacity(n, 0, 0) for name, n in amounts.items() if not name.startswith("memorySlice")
    }
    everything, step = all_memory(amounts["memory"], mode), _step(mode)
    capacities["memory"] = _capacity(amounts["memory"], everything or 0, step if everything else 0, step)
    if not mode:
        capacities["cores"] = _capacity(ALL_CORES, 0, 0, 1)
    elif mode.isdigit():
        capacities["shares"] = _capacity(int(mode), 1, 1, 1)
    return capacities


def _step(mode: str) -> int:
    return MIB if mode else 256 * MIB


def _capacity(value: int, default: int, least: int, step: int = 0) -> dict[str, Any]:
    valid = {"min": least} | ({"step": step} if step and least + step <= value else {})
    return {
        "value": format_quantity(value),
        "requestPolicy": {
            "default": format_quantity(default),
            "validRange": {name: format_quantity(amount) for name, amount in valid.items()},
        },
    }
