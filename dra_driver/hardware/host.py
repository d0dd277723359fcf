"""What the kernel says of the host and its GPUs, through /proc and /sys."""

import os
import zlib
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from dra_driver.hardware.roots import Roots
from dra_driver.model.gpu import Gpu, Process

_NVIDIA = "0x10de"
_GPU_CLASSES = ("0x0300", "0x0302")


def _text(path: Path | str) -> str:
    """Several times cheaper than `Path.read_text`, and every prepare comes here."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return ""
    try:
        return os.read(descriptor, 4096).decode(errors="replace").strip()
    except OSError:
        return ""
    finally:
        os.close(descriptor)


class Host:
    def __init__(self, roots: Roots) -> None:
        self.roots = roots
        self._pci = roots.sys / "bus/pci/devices"
        self._boot_id = str(roots.proc / "sys/kernel/random/boot_id")
        self._module_version = str(roots.proc / "driver/nvidia/version")
        self._is_gpu: dict[str, bool] = {}
        self._places: dict[str, tuple[str | None, int | None]] = {}

    def boot_id(self) -> str:
        return _text(self._boot_id)

    def epoch(self) -> str:
        """Changes with a reboot, and when the NVIDIA kernel module comes, goes or is replaced."""
        return f"{self.boot_id()}/{zlib.crc32(_text(self._module_version).encode()):08x}"

    def pci_gpus(self) -> dict[str, str | None]:
        """Each NVIDIA GPU on the PCI bus, with the kernel driver that is bound to it."""
        try:
            addresses = os.listdir(self._pci)  # noqa: PTH208 (hundreds of entries, at every poll)
        except OSError:
            return {}
        self._is_gpu = {
            a: self._is_gpu[a] if a in self._is_gpu else self._looks_like_gpu(a) for a in addresses
        }
        return {
            address: self._kernel_driver(address) for address in sorted(addresses) if self._is_gpu[address]
        }

    def locate(self, gpu: Gpu, epoch: str) -> Gpu:
        """Adds what NVML does not tell."""
        if gpu.pci_bus_id not in self._places:
            folder = (self._pci / gpu.pci_bus_id).resolve()
            root = next((part for part in folder.parts if part.startswith("pci") and ":" in part), None)
            numa = _text(folder / "numa_node")
            self._places[gpu.pci_bus_id] = root, int(numa) if numa.isdigit() else None
        pcie_root, numa_node = self._places[gpu.pci_bus_id]
        return replace(gpu, pcie_root=pcie_root, numa_node=numa_node, epoch=epoch)

    def process(self, pid: int) -> Process:
        return Process(pid, _text(self.roots.proc / str(pid) / "comm"))

    def holders(self, minor: int) -> list[Process]:
        """The processes that have a GPU's device node open."""
        holders = []
        for process in self.roots.proc.glob("[0-9]*"):
            with suppress(OSError):
                if any(_target(link).endswith(f"/dev/nvidia{minor}") for link in (process / "fd").iterdir()):
                    holders.append(self.process(int(process.name)))
        return holders

    def _looks_like_gpu(self, address: str) -> bool:
        folder = self._pci / address
        # A virtual function is part of a GPU that is listed itself.
        return (
            _text(folder / "vendor") == _NVIDIA
            and _text(folder / "class").startswith(_GPU_CLASSES)
            and not (folder / "physfn").exists()
        )

    def _kernel_driver(self, address: str) -> str | None:
        return _target(f"{self._pci}/{address}/driver").rpartition("/")[2] or None


def _target(link: Path | str) -> str:
    try:
        return os.readlink(link)  # noqa: PTH115 (for each GPU, at every poll)
    except OSError:
        return ""
