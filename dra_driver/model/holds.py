"""Why a healthy GPU is not to be offered or changed."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from dra_driver.model.gpu import Placement

Reason = Literal[
    "cordoned",
    "resetting",
    "device-plugin-holder",
    "rival",
    "mig-manager",
    "unreadable-record",
    "no-nvml",
    "driver-upgrade",
    "unreadable-state",
    "handback",
]

_TAINTING: frozenset[Reason] = frozenset({"cordoned", "resetting"})
_WITHDRAWING: frozenset[Reason] = frozenset(
    {"device-plugin-holder", "rival", "no-nvml", "driver-upgrade", "unreadable-state", "handback"}
)
_FREEZING: frozenset[Reason] = frozenset(
    {"device-plugin-holder", "rival", "mig-manager", "unreadable-record", "unreadable-state"}
)
_REFUSING: frozenset[Reason] = frozenset(
    {"resetting", "device-plugin-holder", "rival", "driver-upgrade", "unreadable-state"}
)


class Hold(Struct, frozen=True):
    reason: Reason
    detail: str
    """What holds the GPU, and what ends that."""

    @property
    def taints(self) -> bool:
        return self.reason in _TAINTING

    @property
    def withdraws(self) -> bool:
        return self.reason in _WITHDRAWING

    @property
    def refuses_claims(self) -> bool:
        return self.reason in _REFUSING


def freezing(holds: Iterable[Hold]) -> Hold | None:
    """A hold that forbids every change to the hardware, if there is one."""
    return next((hold for hold in holds if hold.reason in _FREEZING), None)


class ResetOrder(Struct, frozen=True, omit_defaults=True):
    since: float
    automatic: bool = False


class Orders(Struct, frozen=True, omit_defaults=True):
    """What has been ordered for one GPU, and what a reset has yet to put back."""

    cordon: str | None = None
    """The reason given; None when the GPU is not cordoned."""
    reset: ResetOrder | None = None
    reset_error: str = ""
    auto_resets: int = 0
    last_auto_reset: float = 0
    reset_boot_id: str = ""
    """The boot in which the last reset was tried or ended."""
    restore_persistence: bool = False
    restore_partitions: tuple[Placement, ...] | None = None
    """MIG mode and partitions that no rule would bring back, as someone else made them."""

    def holds(self, gpu: str) -> tuple[Hold, ...]:
        holds = []
        if self.reset:
            holds.append(Hold("resetting", "it is out of service for a reset"))
        if self.cordon is not None:
            why = f" ({self.cordon})" if self.cordon else ""
            holds.append(Hold("cordoned", f"cordoned{why} until `gpu-dra uncordon {gpu}`"))
        return tuple(holds)
