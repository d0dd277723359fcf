"""What NVML reports of a GPU."""

from typing import Literal

from msgspec import Struct

MIB = 1 << 20
NVSWITCH = "nvswitch"


class Span(Struct, frozen=True, order=True):
    """A run of memory slices."""

    start: int
    size: int

    @property
    def slices(self) -> range:
        return range(self.start, self.start + self.size)

    def overlaps(self, other: "Span") -> bool:
        return self.start < other.start + other.size and other.start < self.start + self.size


class Profile(Struct, frozen=True, cache_hash=True):
    """A shape of GPU instance."""

    name: str
    id: int
    slices: int
    max_instances: int
    memory_mib: int
    sms: int
    copy_engines: int
    decoders: int
    encoders: int
    jpeg: int
    ofa: int
    starts: tuple[int, ...]
    size: int

    def at(self, start: int, computes: tuple[int, ...] | None = None) -> "Placement":
        return Placement(start, self.size, self.id, (self.slices,) if computes is None else computes)


class Placement(Struct, frozen=True, order=True):
    """A GPU instance that could exist. It names its profile by id, as names vary between NVIDIA drivers."""

    start: int
    size: int
    profile_id: int
    computes: tuple[int, ...]
    """The slices of each compute instance, largest first."""

    @property
    def span(self) -> Span:
        return Span(self.start, self.size)

    @property
    def site(self) -> tuple[int, int]:
        """What identifies the GPU instance, whatever compute instances it has just now."""
        return self.profile_id, self.start


class ComputeInstance(Struct, frozen=True):
    id: int
    slices: int
    sms: int
    uuid: str | None


class Partition(Struct, frozen=True):
    """A GPU instance that exists."""

    id: int
    profile_id: int
    start: int
    size: int
    computes: tuple[ComputeInstance, ...]
    """Largest first, then by id."""

    @property
    def placement(self) -> Placement:
        return Placement(self.start, self.size, self.profile_id, tuple(c.slices for c in self.computes))


class Gpu(Struct, frozen=True, kw_only=True):
    uuid: str
    minor: int
    pci_bus_id: str
    pci_device_id: int
    pci_subsystem_id: int = 0
    product: str
    brand: str
    architecture: str
    compute_capability: tuple[int, int]
    memory_bytes: int | None
    addressing_mode: str | None = None
    driver_version: str
    cuda_version: int
    nvlink_peers: tuple[str, ...] = ()
    """PCI addresses, or NVSWITCH."""
    pcie_root: str | None = None
    numa_node: int | None = None
    mig: bool | None = None
    """None on a GPU without MIG."""
    mig_pending: bool | None = None
    profiles: tuple[Profile, ...] = ()
    partitions: tuple[Partition, ...] = ()
    epoch: str = ""
    """The boot and the NVIDIA driver under which this was read. Device numbers hold only within it."""

    @property
    def mode_change_needs_reset(self) -> bool:
        return self.compute_capability < (9, 0)

    @property
    def placements(self) -> tuple[Placement, ...]:
        return tuple(partition.placement for partition in self.partitions)

    def profile(self, profile_id: int) -> Profile | None:
        return next((profile for profile in self.profiles if profile.id == profile_id), None)

    def partition_at(self, placement: Placement) -> Partition | None:
        return next((p for p in self.partitions if p.placement == placement), None)

    def describe(self, placement: Placement) -> str:
        profile = self.profile(placement.profile_id)
        return f"{profile.name if profile else f'profile {placement.profile_id}'} at {placement.start}"


class Vitals(Struct, frozen=True):
    """The state that health is judged by. None means that NVML cannot tell."""

    recovery_action: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    fabric: Literal["ready", "not-started", "in-progress", "failed"] | None = None
    uptime: int | None = None
    persistence: bool | None = None


class Reading(Struct, frozen=True):
    gpu: Gpu
    vitals: Vitals


class GpuEvent(Struct, frozen=True):
    """Anything but an Xid or an uncontained error is only a cue to read the GPU's state."""

    gpu: str
    xid: int | None = None
    instance: int | None = None
    uncontained: bool = False


class Process(Struct, frozen=True):
    pid: int
    name: str = ""

    def __str__(self) -> str:
        return f"{self.name} (pid {self.pid})" if self.name else f"pid {self.pid}"


def pci_address(text: str) -> str | None:
    """Any usual spelling of a PCI address as sysfs spells it, or None if it is not one."""
    address, _, function = text.strip().partition(".")
    parts = address.split(":")
    if len(parts) not in (2, 3) or not all(part.isalnum() for part in parts):
        return None
    try:
        domain, bus, device = (int(part, 16) for part in ["0", *parts][-3:])
        return f"{domain:04x}:{bus:02x}:{device:02x}.{int(function or '0', 16):x}"
    except ValueError:
        return None
