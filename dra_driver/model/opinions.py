"""What an outside source's answer means for the GPUs."""

import math
from collections.abc import Iterable, Mapping

from msgspec import Struct

from dra_driver.model.faults import Fault
from dra_driver.model.gpu import pci_address
from dra_driver.model.health import Health, with_fault, without
from dra_driver.model.health_config import Source, Threshold
from dra_driver.model.slots import Slot

# Not the Xid gauges, nor the health watch ALL: they stay set after a recovery until DCGM restarts.
DCGM_EXPORTER = (
    Threshold("DCGM_FI_DEV_ROW_REMAP_FAILURE", above=0),
    Threshold("DCGM_FI_DEV_ROW_REMAP_FAILED", above=0),
    Threshold("DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", above=0),
    Threshold("DCGM_EXP_GPU_HEALTH_STATUS", equals=20, except_labels={"health_watch": "ALL"}),
)
# DCGM's ways of saying "no value": each of these and the next three. A float cannot tell the last apart.
_BLANKS = (2147483632, 140737488355328, 9223372036854775792)


class Sample(Struct, frozen=True):
    metric: str
    labels: Mapping[str, str]
    value: float


class Opinion(Struct, frozen=True):
    """Of the GPU that the first of these names which is given stands for."""

    uuid: str = ""
    address: str = ""
    index: str = ""
    topic: str = ""
    complaint: str = ""
    """Empty for healthy."""


def thresholds(source: Source) -> tuple[Threshold, ...]:
    return (*(DCGM_EXPORTER if source.preset else ()), *source.rules)


def judge(samples: Iterable[Sample], rules: tuple[Threshold, ...]) -> list[Opinion]:
    opinions = []
    for sample in samples:
        labels, value = sample.labels, sample.value
        if not math.isfinite(value) or any(float(blank) <= value <= float(blank + 3) for blank in _BLANKS):
            continue
        for rule in rules:
            if (
                rule.metric == sample.metric
                and all(labels.get(key) == wanted for key, wanted in rule.labels.items())
                and not any(labels.get(key) == unwanted for key, unwanted in rule.except_labels.items())
            ):
                topic = " ".join(filter(None, (rule.metric, labels.get("health_watch", "")[:32])))
                uuid = labels.get("UUID") or labels.get("uuid", "")
                names = uuid, labels.get("pci_bus_id", ""), labels.get("gpu", "")
                opinions.append(Opinion(*names, topic, _complaint(rule, topic, value)))
    return opinions


def _complaint(rule: Threshold, topic: str, value: float) -> str:
    if rule.above is not None and value > rule.above:
        return f"{topic} is above {rule.above:g}"
    if rule.below is not None and value < rule.below:
        return f"{topic} is below {rule.below:g}"
    return f"{topic} is {value:g}" if value == rule.equals else ""


def concerns(opinion: Opinion, slot: Slot) -> bool:
    """An index is the last resort, since it shifts when a GPU drops out."""
    if opinion.uuid:
        return opinion.uuid.lower().removeprefix("gpu-") == slot.uuid.lower().removeprefix("gpu-")
    if opinion.address:
        return pci_address(opinion.address) == slot.pci_bus_id
    return opinion.index == str(slot.index)


def after_opinions(health: Health, source: Source, opinions: list[Opinion], now: float) -> Health:
    """A source clears only its own fault, and only by a word on what it complained of."""
    if complaints := sorted({opinion.complaint for opinion in opinions if opinion.complaint}):
        detail = f"{source.name} says: {'; '.join(complaints[:4])}"
        return with_fault(
            health, Fault("outside", detail, now, source.name, expires=now + source.expire_seconds)
        )

    def answered(fault: Fault) -> bool:
        complaints = fault.detail.partition(" says: ")[2].split("; ")
        topics = {opinion.topic for opinion in opinions}
        return all(each.rpartition(" is ")[0] in topics for each in complaints)

    return without(
        health, lambda fault: fault.kind == "outside" and fault.code == source.name and answered(fault)
    )
