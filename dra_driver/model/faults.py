"""What can be wrong with a GPU, and how that is put to people and to the scheduler."""

from collections.abc import Collection, Iterable
from typing import Literal

from msgspec import Struct

from dra_driver.model.gpu import Span

# In order of gravity, which decides what is kept when the API's limit on taints is reached.
Kind = Literal[
    "gpu-lost",
    "missing",
    "row-remap-failed",
    "recovery-action",
    "uncontained-memory-error",
    "xid",
    "unavailable",
    "unresponsive",
    "fabric",
    "outside",
    "hold-out",
]
KINDS: tuple[Kind, ...] = Kind.__args__  # type: ignore[attr-defined]
# A timeout or an outside opinion may be a false alarm, so those can never evict.
EVICTING_KINDS = KINDS[: KINDS.index("unresponsive")]

ACTION_NAMES = {
    1: "reset",
    2: "reboot",
    3: "drain-p2p",
    4: "drain-and-reset",
    6: "bus-reset",
    7: "system-reboot",
}
RESET_ACTIONS = (1, 4, 6)
_REBOOT_CODES = ("reboot", "system-reboot")
_REBOOT_XIDS = ("79", "151")

FaultKey = tuple[str, str, Span | None]


class Fault(Struct, frozen=True, omit_defaults=True):
    kind: Kind
    detail: str
    since: float
    code: str = ""
    """The Xid, the recovery action or the outside source's name. It is the taint's value."""
    span: Span | None = None
    """None is the whole GPU."""
    awaits_reset: bool = False
    """NVML has asked for a reset since this began, so the end of that request proves it healed."""
    awaits_remap: bool = False
    """A row remap has been pending since this began, and only a reset applies one."""
    latest: float = 0
    """When an Xid last came, to the second."""
    survived_reboot: bool = False
    expires: float | None = None

    @property
    def key(self) -> FaultKey:
        return self.kind, self.code, self.span

    def covers(self, span: Span | None) -> bool:
        return self.span is None or span is None or self.span.overlaps(span)

    @property
    def is_event(self) -> bool:
        """Whether it is something that happened, as opposed to a state that can be read again."""
        return self.kind in ("xid", "uncontained-memory-error")

    @property
    def needs_reboot(self) -> bool:
        return (
            self.kind in ("gpu-lost", "missing")
            or (self.kind == "recovery-action" and self.code in _REBOOT_CODES)
            or (self.kind == "xid" and self.code in _REBOOT_XIDS)
        )

    @property
    def reset_heals(self) -> bool:
        asked = self.kind == "recovery-action" and self.code in ("reset", "drain-and-reset")
        return not self.needs_reboot and (asked or self.is_event or self.kind == "unavailable")


def remedy(fault: Fault, gpu: str, *, has_recovery_action: bool = True) -> str:
    """What clears a fault of the GPU named `gpu`."""
    if fault.kind == "recovery-action" and not has_recovery_action:
        return f"a reboot, or `gpu-dra clear {gpu}`, as NVML does not tell the recovery action"
    if fault.kind == "recovery-action" and fault.code == "bus-reset":
        return "a reset of its PCI bus, which `gpu-dra reset` does not do, or a reboot"
    if fault.kind == "recovery-action" and fault.code == "drain-p2p":
        return f"ending the pods that use it or its peers; if the action stays, `gpu-dra reset {gpu}`"
    if fault.kind == "missing":
        return f"NVML listing it again, as after a reboot; if it has been removed, `gpu-dra clear {gpu}`"
    if fault.kind == "row-remap-failed":
        return "nothing: replace the GPU"
    if fault.is_event and not fault.awaits_reset:
        first = "a reboot" if fault.needs_reboot else f"`gpu-dra reset {gpu}` or a reboot"
        return f"{first}; if it has been reset from outside, `gpu-dra clear {gpu}`"
    if fault.needs_reboot:
        return "a reboot of the node"
    if fault.reset_heals:
        return f"a reset: `gpu-dra reset {gpu}`"
    return {
        "recovery-action": "NVML withdrawing the action; failing that, a reboot",
        "unresponsive": "NVML answering again; failing that, a reboot",
        "fabric": "the fabric coming up: check nvidia-fabricmanager",
        "outside": f"{fault.code} calling the GPU healthy, or its opinion expiring",
        "hold-out": f"waiting, or `gpu-dra clear {gpu}`",
    }[fault.kind]


class Taint(Struct, frozen=True):
    """The key lacks the driver's domain."""

    key: str
    value: str = ""
    effect: Literal["NoSchedule", "NoExecute"] = "NoSchedule"


def taint_of(fault: Fault, evict: Collection[str]) -> Taint:
    evicts = fault.kind in evict and not fault.survived_reboot
    # NVIDIA's driver reports these under `xid`, and tolerations written for it must keep working.
    key = "xid" if fault.is_event and fault.code.isdigit() else fault.kind
    return Taint(key, fault.code, "NoExecute" if evicts else "NoSchedule")


def taints_of(faults: Iterable[Fault], evict: Collection[str]) -> tuple[Taint, ...]:
    """One taint for each key, the gravest first."""
    ordered = sorted(faults, key=lambda fault: (KINDS.index(fault.kind), fault.code))
    taints: dict[str, Taint] = {}
    for taint in sorted((taint_of(fault, evict) for fault in ordered), key=lambda t: t.effect != "NoExecute"):
        taints.setdefault(taint.key, taint)
    return tuple(taints.values())
