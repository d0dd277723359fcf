"""What each feature gate's absence costs, and which releases of Kubernetes to avoid."""

import re
from collections.abc import Iterator, Sequence

from dra_driver.model.entries import Rule
from dra_driver.model.facts import Features
from dra_driver.model.fleet.findings import Finding

Version = tuple[int, ...]

_GATES_ON_BY_DEFAULT = (1, 36)
_CONTROL_PLANE = "the API server and the scheduler"
_COSTS = {
    "DRADeviceTaints": (
        "a faulty or cordoned GPU is withdrawn instead of tainted, so no pod is evicted and no monitor"
        " can claim it",
        "the API server, the scheduler and the controller manager"
        " (on 1.34 also set --runtime-config=resource.k8s.io/v1alpha3=true)",
    ),
    "DRAPartitionableDevices": ("GPUs with `mig-enabled: on-demand` are offered as found", _CONTROL_PLANE),
    "DRAConsumableCapacity": ("GPUs with `shared: true` go to one claim at a time", _CONTROL_PLANE),
    "DRAExtendedResource": (
        "pods that ask for `nvidia.com/gpu` get nothing from this driver",
        "the API server, the scheduler and the kubelet",
    ),
    "ResourceHealthStatus": (
        "a pod's status does not show its GPUs' health",
        "the API server and the kubelet",
    ),
}


def parse_version(text: str) -> Version:
    """Empty if the text holds none."""
    match = re.search(r"(\d+)\.(\d+)\.(\d+)", text)
    return tuple(map(int, match.groups())) if match else ()


def gate(name: str, on: bool | None, *, needed: bool = False, unknown_because: str = "") -> Finding:
    cost, where = _COSTS[name]
    if on:
        return Finding(name, "ok", "on")
    if on is None:
        return Finding(
            name, "unknown", f"{unknown_because}; while it is off, {cost}", f"Check it on {where}."
        )
    return Finding(name, "failure" if needed else "warning", f"off: {cost}", f"Turn it on in {where}.")


def slice_gates(features: Features, rules: Sequence[Rule]) -> Iterator[Finding]:
    """A gate that the config relies on is a failure when it is off."""
    yield gate("DRADeviceTaints", features.taints)
    on_demand = any(rule.mode == "on-demand" for rule in rules)
    yield gate("DRAPartitionableDevices", features.counters != "off", needed=on_demand)
    name, shared = "DRAConsumableCapacity", any(rule.shared for rule in rules)
    if features.version[:2] != (1, 34):
        yield gate(name, features.consumable_capacity, needed=shared)
    elif features.consumable_capacity:
        detail = "on: with it, a claim for several devices can crash the scheduler of 1.34"
        yield Finding(name, "warning", detail, "Upgrade to 1.35, or turn it off.")
    elif shared:
        fix = f"Upgrade to 1.35 and turn it on in {_CONTROL_PLANE}. On 1.34 it can crash the scheduler."
        yield Finding(name, "failure", f"off: {_COSTS[name][0]}", fix)
    else:
        yield Finding(name, "ok", "off, which is safest on 1.34; only `shared: true` needs it")


def is_on_in_kubelet(name: str, settings: dict[str, bool], version: Version) -> bool:
    return settings.get(name, settings.get("AllAlpha", False) or version >= _GATES_ON_BY_DEFAULT)


def kubelet_release(version: Version) -> Finding:
    spelt = ".".join(map(str, version))
    if version < (1, 34):
        return Finding("kubelet", "failure", f"{spelt} lacks the DRA API v1", "Upgrade to 1.34.2 or later.")
    if version < (1, 34, 2):
        detail = f"{spelt} deadlocks once its connection to a DRA plugin has idled for 30 minutes"
        return Finding("kubelet", "warning", detail, "Upgrade to 1.34.2 or later.")
    return Finding("kubelet", "ok", spelt)
