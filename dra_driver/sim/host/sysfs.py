"""The host's PCI bus, as `/sys` shows it."""

import os
import shutil

from dra_driver.sim.state import SWITCH_BUS, Gpu, Node, root_bus_of
from dra_driver.sim.store import Store, link, replace

SWITCH_ID = 0x22A310DE
_BRIDGE_ID = 0x347A8086


def write(store: Store, node: Node, gpus: list[Gpu]) -> None:
    loaded = node.driver != "unloaded"
    for gpu in gpus:
        root = root_bus_of(gpu.slot)
        bridge = f"pci0000:{root:02x}/0000:{root:02x}:{1 + gpu.slot % 2:02x}.0"
        _add(store, bridge, _BRIDGE_ID, 0x060400, gpu.numa_node, "pcieport")
        if gpu.plugged:
            driver = gpu.kernel_driver if loaded or gpu.kernel_driver != "nvidia" else "none"
            _add(store, f"{bridge}/{gpu.address}", gpu.model.pci_id, 0x030200, gpu.numa_node, driver)
        else:
            (store.host / "sys/bus/pci/devices" / gpu.address).unlink(missing_ok=True)
            shutil.rmtree(store.host / "sys/devices" / bridge / gpu.address, ignore_errors=True)
    if any(gpu.nvswitch for gpu in gpus):
        # NVIDIA's, yet no GPU.
        path = f"pci0000:00/0000:{SWITCH_BUS:02x}:00.0"
        _add(store, path, SWITCH_ID, 0x068000, 0, "nvidia-nvswitch" if loaded else "none")


def _add(store: Store, path: str, pci_id: int, pci_class: int, numa_node: int, driver: str) -> None:
    folder = store.host / "sys/devices" / path
    bus = store.host / "sys/bus/pci"
    files = {
        "vendor": f"{pci_id & 0xFFFF:#06x}",
        "device": f"{pci_id >> 16:#06x}",
        "class": f"{pci_class:#08x}",
        "numa_node": numa_node,
    }
    for name, value in files.items():
        replace(folder / name, f"{value}\n".encode())
    if driver == "none":
        (folder / "driver").unlink(missing_ok=True)
    else:
        (bus / "drivers" / driver).mkdir(parents=True, exist_ok=True)
        link(folder / "driver", os.path.relpath(bus / "drivers" / driver, folder))
    link(bus / "devices" / folder.name, f"../../../devices/{path}")
