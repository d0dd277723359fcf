"""The record of a prepared claim: what should exist for it, and so what to undo after it."""

import zlib
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from dra_driver.model.devices import Device
from dra_driver.model.gpu import Gpu, Placement
from dra_driver.model.sharing import Mps, Settings, Share

RECORD_VERSION = 1

Stage = Literal["prepared", "ended", "released"]
"""`ended`: the kubelet has unprepared it, but a pod may still use it. `released`: only clean-up is left."""


class ClaimRef(Struct, frozen=True):
    uid: str
    namespace: str = ""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.name else self.uid


class Toleration(Struct, frozen=True, omit_defaults=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def tolerates(self, key: str, value: str, effect: str) -> bool:
        return (
            self.effect in ("", effect)
            and self.key in ("", key)
            and (self.operator == "Exists" or self.value == value)
        )


class Grant(Struct, frozen=True, omit_defaults=True):
    """One device of a claim."""

    gpu: str
    device: Device
    request: str
    pool: str
    admin: bool = False
    layout: tuple[Placement, ...] | None = None
    """The partitions that the claim's MigLayout asks of this whole GPU."""
    tolerations: tuple[Toleration, ...] = ()
    adopted_cdi_ids: tuple[str, ...] = ()
    """What NVIDIA's driver told the kubelet, if it prepared the claim."""
    share: Share | None = None
    mps: Mps | None = None
    settings: Settings = Settings()
    """What the claim sets on this whole GPU."""
    found: Settings = Settings()
    """What to put back after it."""
    inherited_mps: str = ""
    """The id of the MPS daemon that NVIDIA's driver started for it."""

    @property
    def is_tuned(self) -> bool:
        """Whether it has settings or a daemon, which converge brings about and undoes."""
        return bool(self.settings or self.found or self.mps or self.inherited_mps)

    @property
    def placements(self) -> tuple[Placement, ...]:
        return (self.device.placement,) if self.device.placement else self.layout or ()

    @property
    def needs_mig(self) -> bool:
        return self.device.placement is not None or self.layout is not None

    def is_met(self, gpu: Gpu) -> bool:
        return bool(gpu.mig) == self.needs_mig and set(self.placements) <= set(gpu.placements)

    @property
    def cdi_name(self) -> str:
        """A claim may have several shares of one device."""
        if self.share is None:
            return self.device.name
        return f"{self.device.name}-{zlib.crc32(self.share.id.encode()):08x}"


class Envelope(Struct, frozen=True):
    """The part of a record that every release can read."""

    version: int
    claim: ClaimRef
    gpus: tuple[str, ...]
    devices: tuple[str, ...]


class ClaimRecord(Envelope, frozen=True, omit_defaults=True):
    grants: tuple[Grant, ...]
    adopted: bool = False
    """Prepared by NVIDIA's driver, so its containers lack this driver's marker."""

    @classmethod
    def of(cls, claim: ClaimRef, grants: Iterable[Grant], *, adopted: bool = False) -> "ClaimRecord":
        grants = tuple(grants)
        gpus = tuple(sorted({grant.gpu for grant in grants}))
        return cls(RECORD_VERSION, claim, gpus, tuple(grant.device.name for grant in grants), grants, adopted)

    def holding(self, gpu: str) -> list[Grant]:
        """What the claim holds of a GPU. With adminAccess it holds and changes nothing."""
        return [grant for grant in self.grants if grant.gpu == gpu and not grant.admin]

    def changes(self, gpu: str) -> bool:
        """Whether preparing the claim changes this GPU, which its end must then undo."""
        return any(grant.device.on_demand or grant.is_tuned for grant in self.holding(gpu))

    def cuts(self, gpu: str) -> bool:
        """Whether it changes this GPU's MIG layout."""
        return any(grant.device.on_demand for grant in self.holding(gpu))


class Unreadable(Struct, frozen=True):
    """A record that is damaged, or from a newer release."""

    uid: str
    cause: str
    envelope: Envelope | None = None

    @property
    def is_newer(self) -> bool:
        return self.envelope is not None and self.envelope.version > RECORD_VERSION


class GpuClaims(Struct, frozen=True):
    """The records that concern one GPU."""

    live: tuple[ClaimRecord, ...] = ()
    released: tuple[ClaimRecord, ...] = ()
    unreadable: tuple[Unreadable, ...] = ()

    def holding(self, gpu: str) -> list[Grant]:
        return [grant for record in self.live for grant in record.holding(gpu)]

    def leaving(self, gpu: str) -> list[Grant]:
        return [grant for record in self.released for grant in record.holding(gpu)]
