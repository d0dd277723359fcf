"""The doctor's checks of the config, the NVIDIA driver and the GPUs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dra_driver.cli.run import RunFlags
from dra_driver.hardware.driver_files import driver_edits, find_nvml, find_tool
from dra_driver.hardware.host import Host
from dra_driver.hardware.roots import Roots
from dra_driver.model.config import Config, parse_config, select_layout
from dra_driver.model.entries import Entry, Rule
from dra_driver.model.errors import DriverError
from dra_driver.model.facts import GpuFacts
from dra_driver.model.faults import remedy
from dra_driver.model.fleet.findings import Finding
from dra_driver.model.fleet.objects import Node
from dra_driver.node.configure import LAYOUT_LABEL, read_file
from dra_driver.node.survey import survey

_USUAL_ROOTS = ("/", "/run/nvidia/driver", "/home/kubernetes/bin/nvidia")


class GpuChecks:
    def __init__(self, flags: RunFlags, node: Node | None) -> None:
        self.config = Config()
        self.rules: list[Rule] = []
        """Those that apply to a GPU here, once `findings` has run."""
        self._flags = flags
        label = node.metadata.labels.get(LAYOUT_LABEL) if node and flags.follow_mig_label else None
        self._layout = label or flags.mig_layout
        self._entries: tuple[Entry, ...] = ()

    def findings(self) -> Iterator[Finding]:
        yield self._read_config()
        try:
            roots = self._flags.roots()
        except DriverError as error:
            yield Finding("driver-root", "failure", str(error), "Correct --simulate.")
            return
        if find_nvml(roots) is None:
            yield _wrong_root(roots)
            return
        host = Host(roots)
        nvml = self._flags.nvml(host, None)
        try:
            switches, state = self._flags.switches(), self._flags.state
            forecasts, silent = survey(host, nvml, switches, state, self.config, self._entries)
        except DriverError as error:
            fix = "Load the NVIDIA kernel module, or reboot if it was upgraded, until `nvidia-smi` works."
            yield Finding("nvidia-driver", "failure", str(error), fix)
            return
        finally:
            nvml.close()
        gpus = [each.now for each in forecasts]
        self.rules = [facts.verdict.rule for facts in gpus if facts.verdict.rule]
        if version := next((facts.gpu.driver_version for facts in gpus if facts.gpu), None):
            yield Finding("nvidia-driver", "ok", f"version {version}")
            yield _files(roots, version)
        yield from list(_troubles(gpus, silent)) or [Finding("gpus", "ok", f"{len(gpus)} found, no fault")]

    def _read_config(self) -> Finding:
        path = self._flags.config
        try:
            self.config = parse_config(str(path), read_file(path)) if path else Config()
            self._entries = select_layout(self.config, self._layout)
        except DriverError as error:
            return Finding("config", "failure", str(error), "Correct it; `gpu-dra check FILE` tries a draft.")
        return Finding("config", "ok", f"{path} is valid" if path else "there is no config file")


def _wrong_root(roots: Roots) -> Finding:
    fix = "Install the NVIDIA driver, or point --nvidia-driver-root at its files."
    for root in _USUAL_ROOTS:
        if find_nvml(replace(roots, driver=roots.host / root.lstrip("/"))):
            fix = f"The NVIDIA driver is under {root}: set --nvidia-driver-root to that."
    detail = f"libnvidia-ml.so.1 is not under {roots.driver_on_host} (seen here as {roots.driver})"
    return Finding("driver-root", "failure", detail, fix)


def _files(roots: Roots, version: str) -> Finding:
    try:
        driver_edits(roots, version)
    except DriverError as error:
        detail, _, fix = str(error).partition(". ")
        return Finding("driver-root", "failure", detail, fix)
    if find_tool(roots, "nvidia-smi") is None:
        detail = f"nvidia-smi is not under {roots.driver_on_host}, so no GPU can be reset"
        return Finding("driver-root", "warning", detail, "Install the NVIDIA driver's utilities.")
    return Finding("driver-root", "ok", f"{roots.driver_on_host} has the loaded driver's files")


def _troubles(gpus: Sequence[GpuFacts], silent: int) -> Iterator[Finding]:
    if silent:
        fix = "Look for NVRM lines in the kernel's log, and reboot."
        yield Finding("gpus", "failure", f"NVML cannot read {silent} of this node's GPUs", fix)
    elif not gpus:
        fix = "Check with `lspci -k` that the node has GPUs, and that the nvidia module has them."
        yield Finding("gpus", "failure", "NVML lists no GPU", fix)
    for facts in gpus:
        slot = facts.slot
        if facts.verdict.error:
            fix = "Correct its entry in the config file."
            yield Finding("gpus", "failure", f"{slot.title}: {facts.verdict.error}", fix)
        for fault in () if facts.excluded else facts.health.faults:
            fix = f"It clears on {remedy(fault, slot.name)}."
            yield Finding("gpus", "failure", f"{slot.title}: {fault.detail}", fix)
        if facts.orders.cordon is not None:
            fix = f"`gpu-dra uncordon {slot.name}` offers it again."
            yield Finding("gpus", "warning", f"{slot.title} is cordoned", fix)
