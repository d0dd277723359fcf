"""A GPU's lasting identity. NVML's indexes and minor numbers shift when a GPU drops out; a slot does not."""

from collections.abc import Collection, Iterable
from itertools import count

from msgspec import Struct, structs


class Sighting(Struct, frozen=True):
    """A GPU as NVML lists it now."""

    uuid: str
    index: int
    minor: int
    pci_bus_id: str
    product: str
    serial: str | None = None


class Slot(Struct, frozen=True):
    uuid: str
    index: int
    number: int
    """In device names: the minor number at first sight, as with NVIDIA's driver."""
    pci_bus_id: str
    product: str
    serial: str | None = None

    @classmethod
    def unseen(cls, pci_bus_id: str) -> "Slot":
        """Stands for a GPU on the PCI bus that NVML has never shown. It is not recorded."""
        return cls(f"PCI-{pci_bus_id}", -1, -1, pci_bus_id, "unknown model")

    @property
    def is_unseen(self) -> bool:
        return self.number < 0

    @property
    def name(self) -> str:
        return self.pci_bus_id if self.is_unseen else f"gpu-{self.number}"

    @property
    def title(self) -> str:
        return f"{self.name} ({self.product.removeprefix('NVIDIA ')})"


def in_pci_order(present: Collection[Sighting], count: int, on_bus: Collection[str]) -> list[Sighting]:
    """NVML's indexes close the gap of a GPU that is missing or bound to vfio. The config's keep it."""
    if count >= len(on_bus):
        return list(present)
    order = sorted({*on_bus, *(each.pci_bus_id for each in present)})
    return [structs.replace(each, index=order.index(each.pci_bus_id)) for each in present]


def assign(known: Iterable[Slot], present: Iterable[Sighting]) -> tuple[Slot, ...]:
    """Gives each present GPU a slot. An absent GPU keeps its own until another takes its PCI address."""
    gpus = {gpu.uuid: gpu for gpu in sorted(present, key=lambda gpu: gpu.index)}
    slots = {slot.uuid: slot for slot in known}
    for gpu in gpus.values():
        replaced = [s for s in slots.values() if s.uuid not in gpus and s.pci_bus_id == gpu.pci_bus_id]
        if earlier := slots.get(gpu.uuid) or (replaced and slots.pop(replaced[0].uuid)):
            slots[gpu.uuid] = structs.replace(
                earlier, uuid=gpu.uuid, pci_bus_id=gpu.pci_bus_id, product=gpu.product, serial=gpu.serial
            )
    newcomers = [gpu for gpu in gpus.values() if gpu.uuid not in slots]
    indexes = _free([gpu.index for gpu in newcomers], {slot.index for slot in slots.values()})
    numbers = _free([gpu.minor for gpu in newcomers], {slot.number for slot in slots.values()})
    for gpu, index, number in zip(newcomers, indexes, numbers, strict=True):
        slots[gpu.uuid] = Slot(gpu.uuid, index, number, gpu.pci_bus_id, gpu.product, gpu.serial)
    return tuple(sorted(slots.values(), key=lambda slot: slot.index))


def _free(wishes: list[int], taken: Collection[int]) -> list[int]:
    spare = (number for number in count() if number not in taken and number not in wishes)
    return [next(spare) if wish in taken or wish in wishes[:i] else wish for i, wish in enumerate(wishes)]


def gpu_name_of(device: str) -> str:
    return device.partition("-mig-")[0]


def slot_of(device: str, slots: Iterable[Slot]) -> Slot | None:
    """The GPU that a published device name belongs to."""
    name = gpu_name_of(device)
    return next((slot for slot in slots if slot.name == name), None)
