"""The faults that the driver has reported in Events. Without taints they are all that a cluster is told."""

import re
from collections import defaultdict
from collections.abc import Iterable

from dra_driver.model.fleet.objects import Event

_FAULT = re.compile(r"(\S+) \(.*?, PCI \S+\): (.*)\. It clears on (.*)\.", re.DOTALL)


def open_faults(events: Iterable[Event]) -> dict[str, dict[str, str]]:
    """By node and GPU: what has been reported since the last recovery, and what clears it."""
    since_recovery: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
    for event in sorted(events, key=lambda event: event.order):
        if event.involved_object.namespace:  # A copy for a pod.
            continue
        key = event.involved_object.name, event.message.partition(" ")[0]
        if event.reason == "GPURecovered":
            since_recovery.pop(key, None)
        elif event.reason == "GPUFault":
            match = _FAULT.fullmatch(event.message)
            since_recovery[key].append((match[2], match[3]) if match else (event.message, ""))
    faults: dict[str, dict[str, str]] = {}
    for (node, gpu), reported in sorted(since_recovery.items()):
        details, clears = "; ".join(dict.fromkeys(detail for detail, _ in reported)), reported[-1][1]
        faults.setdefault(node, {})[gpu] = f"{details}; it clears on {clears}" if clears else details
    return faults
