"""Snapshots of all that is known. The offer and every plan are pure functions of these."""

from typing import Literal

from msgspec import Struct

from dra_driver.model.claims import GpuClaims
from dra_driver.model.devices import Regime
from dra_driver.model.entries import Rule
from dra_driver.model.gpu import Gpu
from dra_driver.model.health import Health
from dra_driver.model.holds import Hold, Orders
from dra_driver.model.policy import Verdict
from dra_driver.model.slots import Slot


class Features(Struct, frozen=True):
    """What this cluster's API server keeps of a slice."""

    taints: bool = False
    counters: Literal["off", "beside-devices", "own-slice"] = "off"
    consumable_capacity: bool = False
    version: tuple[int, int, int] = (0, 0, 0)
    allow_alpha_sharing: bool = False
    consumable_shares: str = ""
    """These two are the admin's flags, which decide with the rest in what form devices are shared."""


class Progress(Struct, frozen=True):
    """How far a GPU has followed its rule."""

    state: Literal["applied", "pending", "failed"] = "pending"
    detail: str = ""
    rule: Rule | None = None
    """The rule that this is about. A new rule has made no progress yet."""


class GpuFacts(Struct, frozen=True):
    slot: Slot
    gpu: Gpu | None = None
    """The last reading; None if there has been none since the boot or the NVIDIA driver changed."""
    verdict: Verdict = Verdict()
    regime: Regime = Regime()
    claims: GpuClaims = GpuClaims()
    allocated: frozenset[str] = frozenset()
    """The devices that the scheduler has given to this node's pods, prepared or not."""
    health: Health = Health()
    orders: Orders = Orders()
    holds: tuple[Hold, ...] = ()
    """From outside the GPU's own orders and records."""
    mode_refused: float | None = None
    """Since when NVML has refused to switch MIG mode, on the monotonic clock."""
    damage: str = ""
    """Which of the GPU's own records cannot be read, if any."""
    progress: Progress = Progress()

    @property
    def all_holds(self) -> tuple[Hold, ...]:
        unreadable = tuple(
            Hold("unreadable-record", f"the record of claim {record.uid} {record.cause}")
            for record in self.claims.unreadable
        )
        way_out = f"check the GPU, then `gpu-dra clear {self.slot.name}`"
        damage = [Hold("unreadable-state", f"{self.damage}: {way_out}")] if self.damage else []
        return (*self.holds, *self.orders.holds(self.slot.name), *unreadable, *damage)

    @property
    def follows_rule(self) -> bool:
        return self.progress.state == "applied" and self.progress.rule == self.verdict.rule

    @property
    def excluded(self) -> bool:
        return (self.verdict.rule or self.regime.rule).exclude
