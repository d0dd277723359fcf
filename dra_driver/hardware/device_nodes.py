"""The device nodes that a container needs, by the numbers that the kernel gives them now.

Nothing is cached: a reboot or a reload of a module changes the numbers, and a read is cheap.
"""

import os
import re

from dra_driver.hardware.driver_files import find_tool
from dra_driver.hardware.host_dev import HostDev, kernel_text
from dra_driver.hardware.roots import Roots
from dra_driver.hardware.tools import run_tool
from dra_driver.model.cdi import DeviceNode, Edits
from dra_driver.model.errors import DriverError

_NVIDIA_MAJOR = 195
_CONTROL_MINOR = 255
_MODESET_MINOR = 254
_LOAD_SECONDS = 20


class DeviceNodes:
    """Each method also makes sure that the host has the nodes that it returns."""

    def __init__(self, roots: Roots) -> None:
        self._roots = roots
        self._host = HostDev(roots)
        self._modeset_paths = (f"{roots.host}/dev/nvidia-modeset", f"{roots.driver}/dev/nvidia-modeset")

    def common(self) -> Edits:
        uvm = self._major("nvidia-uvm") or self._load_uvm()
        nodes = [
            self._host.ensure(DeviceNode("/dev/nvidiactl", _NVIDIA_MAJOR, _CONTROL_MINOR), "-c", "255"),
            self._host.ensure(DeviceNode("/dev/nvidia-uvm", uvm, 0), "-u", "-c", "0"),
            self._host.ensure(DeviceNode("/dev/nvidia-uvm-tools", uvm, 1), "-u", "-c", "0"),
        ]
        # Only graphics needs it, so a host that goes without is left that way.
        if any(map(os.path.lexists, self._modeset_paths)) or self._major("nvidia-modeset"):
            modeset = DeviceNode("/dev/nvidia-modeset", _NVIDIA_MAJOR, _MODESET_MINOR)
            nodes.append(self._host.ensure(modeset, "-m"))
        return Edits(device_nodes=tuple(nodes))

    def gpu(self, minor: int, pci_bus_id: str) -> Edits:
        node = self._host.ensure(DeviceNode(f"/dev/nvidia{minor}", _NVIDIA_MAJOR, minor), "-c", str(minor))
        return Edits(device_nodes=(node, *self._dri(pci_bus_id)))

    def partition(self, minor: int, gpu_instance_id: int, compute_instance_id: int) -> Edits:
        """The partition's two capabilities. Its container needs the parent GPU's nodes too."""
        major = self._major("nvidia-caps")
        if major is None:
            raise DriverError(
                f"{self._roots.proc}/devices does not list nvidia-caps, which MIG needs. "
                "Check that the NVIDIA kernel module is loaded."
            )
        instance = f"driver/nvidia/capabilities/gpu{minor}/mig/gi{gpu_instance_id}"
        files = (f"{instance}/access", f"{instance}/ci{compute_instance_id}/access")
        return Edits(device_nodes=tuple(self._capability(major, file) for file in files))

    def _capability(self, major: int, file: str) -> DeviceNode:
        text = kernel_text(f"{self._roots.proc}/{file}")
        fields = {key: int(value) for key, value in re.findall(r"(\w+): (\d+)", text)}
        if (minor := fields.get("DeviceFileMinor")) is None:
            raise DriverError(
                f"{self._roots.proc}/{file} names no device: the partition is gone, or this is not "
                "the host's /proc. Compare with `nvidia-smi -L`."
            )
        node = DeviceNode(
            f"/dev/nvidia-caps/nvidia-cap{minor}", major, minor, fields.get("DeviceFileMode", 0o444)
        )
        return self._host.ensure(node, "-f", f"/proc/{file}")

    def _dri(self, pci_bus_id: str) -> list[DeviceNode]:
        # NVML writes the domain with eight digits and in upper case; sysfs with four, in lower.
        domain, _, rest = pci_bus_id.lower().partition(":")
        folder = f"{self._roots.sys}/bus/pci/devices/{domain.lstrip('0').zfill(4)}:{rest}/drm"
        try:
            names = sorted(os.listdir(folder))  # noqa: PTH208 (pathlib would double the time)
        except OSError:  # nvidia-drm is not loaded
            return []
        nodes = []
        for name in names:
            if name.startswith(("card", "renderD")):
                major, _, minor = kernel_text(f"{folder}/{name}/dev").partition(":")
                if minor:
                    # The kernel makes these on the host, and udev their links.
                    nodes.append(DeviceNode(f"/dev/dri/{name}", int(major), int(minor)))
        return nodes

    def _major(self, name: str) -> int | None:
        before, found, _ = kernel_text(f"{self._roots.proc}/devices").partition(f" {name}\n")
        return int(before.rpartition("\n")[2]) if found else None

    def _load_uvm(self) -> int:
        failures = []
        for tool, args in (("nvidia-modprobe", ["-u", "-c", "0"]), ("modprobe", ["nvidia-uvm"])):
            if find_tool(self._roots, tool) is None:
                failures.append(f"{tool} is not under {self._roots.driver_on_host}")
                continue
            result = run_tool(self._roots, tool, args, timeout=_LOAD_SECONDS, chroot=True)
            if major := self._major("nvidia-uvm"):
                return major
            last_words = result.stderr.strip().rpartition("\n")[2]
            failures.append(f"{tool} exited with {result.returncode} {last_words}".strip())
        raise DriverError(
            f"The kernel module nvidia-uvm, which CUDA needs, is not loaded ({'; '.join(failures)}). "
            "Run `modprobe nvidia-uvm` on the node."
        )
