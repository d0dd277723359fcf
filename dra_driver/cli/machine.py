"""The host and its GPUs, as the flags describe them."""

from dataclasses import dataclass
from pathlib import Path

from dra_driver.hardware.host import Host
from dra_driver.hardware.nvml.client import Nvml
from dra_driver.hardware.roots import Roots
from dra_driver.model.errors import DriverError
from dra_driver.model.xids import XidList, XidSwitches

_USUAL_MOUNT = Path("/driver-root")


@dataclass(frozen=True, kw_only=True)
class MachineFlags:
    nvidia_driver_root: Path
    container_driver_root: Path | None
    host_root: Path
    simulate: Path | None
    nvml_timeout: float
    additional_xids_to_ignore: str
    dp_disable_healthchecks: str
    dp_enable_healthchecks: str

    def roots(self) -> Roots:
        if self.simulate:
            host = self.simulate.resolve() / "host"
            if not host.is_dir():
                raise DriverError(
                    f"{self.simulate} holds no simulated GPUs. Make some with `gpu-dra sim create`."
                )
            return Roots(host, host, host, host / "proc", host / "sys")
        on_host, host = self.nvidia_driver_root.absolute(), self.host_root.absolute()
        found = _USUAL_MOUNT if _USUAL_MOUNT.is_dir() else host / on_host.relative_to("/")
        return Roots(
            (self.container_driver_root or found).absolute(), on_host, host, Path("/proc"), Path("/sys")
        )

    def nvml(self, host: Host, locks: Path | None) -> Nvml:
        return Nvml(
            host, simulation=self.simulate and self.simulate.resolve(), locks=locks, timeout=self.nvml_timeout
        )

    def switches(self) -> XidSwitches:
        disabled = f"{self.dp_disable_healthchecks},{self.additional_xids_to_ignore}"
        return XidSwitches(XidList.parse(disabled), XidList.parse(self.dp_enable_healthchecks))
