"""The faults and cordons that the driver has reported in Events. Without taints, nothing else tells them."""

import re
from collections import defaultdict
from collections.abc import Iterable

from dra_driver.model.fleet.objects import Event

_IDENTITY = re.compile(r"\S+ \(.*?, PCI \S+\):? (is )?")


def open_reports(events: Iterable[Event]) -> dict[str, dict[str, str]]:
    """By node and GPU: its faults since the last recovery, what clears them, and its cordon."""
    faults: dict[tuple[str, str], list[str]] = defaultdict(list)
    remedies: dict[tuple[str, str], str] = {}
    cordons: dict[tuple[str, str], str] = {}
    for event in sorted(events, key=lambda event: event.order):
        if event.involved_object.namespace:  # A copy for a pod.
            continue
        key = event.involved_object.name, event.message.partition(" ")[0]
        text = _IDENTITY.sub("", event.message, count=1).removesuffix(".")
        if event.reason == "GPUFault":
            detail, _, remedy = text.partition(". It clears on ")
            faults[key].append(detail)
            remedies[key] = remedy and f"it clears on {remedy}"
        elif event.reason == "GPURecovered":
            faults[key], remedies[key] = [], ""
        elif event.reason in ("GPUCordoned", "GPUUncordoned"):
            cordons[key] = text if event.reason == "GPUCordoned" else ""
    reports: dict[str, dict[str, str]] = {}
    for key in sorted({*faults, *cordons}):
        if parts := [each for each in (*faults[key], remedies.get(key), cordons.get(key)) if each]:
            reports.setdefault(key[0], {})[key[1]] = "; ".join(dict.fromkeys(parts))
    return reports
