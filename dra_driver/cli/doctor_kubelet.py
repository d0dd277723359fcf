"""The doctor's checks of the kubelet, the container runtime, and whatever else serves this node's GPUs."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from dra_driver.cli import doctor_processes as processes
from dra_driver.cli.admin_client import AdminClient
from dra_driver.cli.run import RunFlags
from dra_driver.kubelet.device_plugins import GPU_RESOURCE, answering_plugin
from dra_driver.model.errors import DriverError, TransientError
from dra_driver.model.fleet.findings import Finding
from dra_driver.model.fleet.gates import is_on_in_kubelet, kubelet_release, parse_version
from dra_driver.model.fleet.objects import Node
from dra_driver.model.fleet.runtime import judge_runtime
from dra_driver.model.objects import Pod
from dra_driver.model.rival_pods import mig_manager_among
from dra_driver.model.status import Status
from dra_driver.node.register import answering_in, senior_dra_plugin

_KUBELET_ROOT = "/var/lib/kubelet"
_ONE_OWNER = "Take it off this node. The driver offers nothing until it has gone."


class KubeletChecks:
    def __init__(self, flags: RunFlags, node: Node | None) -> None:
        self._flags = flags
        self._node = node
        self._plugins = flags.kubelet_plugins_directory_path.absolute()
        self._kubelet = processes.find("kubelet")
        self._version = parse_version(node.status.node_info.kubelet_version) if node else ()

    def gate(self, name: str) -> bool | None:
        gates = processes.kubelet_gates(self._kubelet) if self._kubelet and self._version else None
        return None if gates is None else is_on_in_kubelet(name, gates, self._version)

    def findings(self, pods: Sequence[Pod], is_published: bool | None) -> Iterator[Finding]:
        if self._node:
            file, configs = processes.containerd_configs(processes.find("containerd"))
            runtime = self._node.status.node_info.container_runtime_version
            yield judge_runtime(runtime, configs, file, str(self._flags.cdi_root.absolute()))
        if self._version:
            yield kubelet_release(self._version)
        yield from self._folders()
        try:
            status = AdminClient(self._plugins, self._flags.driver_name).status()
        except TransientError:
            status = None
        except DriverError as error:
            yield Finding("registration", "unknown", str(error), "Run this as root, or in the driver's pod.")
            return
        yield _registration(status, is_published)
        yield from list(self._rivals(status, pods)) or [Finding("rivals", "ok", "nothing else has the GPUs")]

    def _folders(self) -> Iterator[Finding]:
        registry = self._flags.kubelet_registrar_directory_path.absolute()
        flag = "--kubelet-registrar-directory-path"
        if self._kubelet:
            watched = Path([_KUBELET_ROOT, *self._kubelet.values("--root-dir")][-1], "plugins_registry")
            if not _is_same(registry, watched, self._kubelet.folder / "root"):
                detail = f"the kubelet looks for plugins in {watched}, and not in {registry}"
                yield Finding("kubelet", "failure", detail, f"Set {flag} to {watched}.")
        elif not registry.is_dir():
            fix = f"Set {flag} to plugins_registry under the kubelet's --root-dir."
            yield Finding("kubelet", "failure", f"{registry} does not exist", fix)

    def _rivals(self, status: Status | None, pods: Sequence[Pod]) -> Iterator[Finding]:
        allocatable = self._node.status.allocatable if self._node else {}
        advertised = any(GPU_RESOURCE.fullmatch(name) and count != "0" for name, count in allocatable.items())
        # A running driver can tell a rival's socket from a peer's.
        if status:
            rival = next((hold.detail for hold in status.holds if hold.reason == "rival"), "")
        else:
            own = self._plugins / self._flags.driver_name
            socket = answering_in(own) or senior_dra_plugin(own)
            rival = f"another DRA plugin for NVIDIA GPUs answers on {socket}" if socket else ""
        if rival:
            yield Finding("rivals", "failure", rival, _ONE_OWNER)
        plugin = answering_plugin(self._plugins.with_name("device-plugins"), gpus_advertised=advertised)
        if plugin and str(plugin) not in rival:
            yield Finding("rivals", "failure", f"a device plugin answers on {plugin}", _ONE_OWNER)
        holds = [hold for gpu in (status.gpus if status else ()) for hold in gpu.holds]
        for detail in sorted({hold.detail for hold in holds if hold.reason == "device-plugin-holder"}):
            yield Finding("rivals", "warning", detail, "End that pod, and its GPUs are offered.")
        if pod := mig_manager_among(pods):
            detail = f"NVIDIA's MIG manager runs here (pod {pod}), so the driver changes no layout"
            yield Finding("rivals", "warning", detail, "Take it off this node, or leave layouts to it.")


def _registration(status: Status | None, is_published: bool | None) -> Finding:
    def failure(detail: str, fix: str) -> Finding:
        return Finding("registration", "failure", detail, fix)

    if status is None:
        return failure("the driver is not running", "Start it, or read its log to see why it has ended.")
    if not status.registered:
        return failure(
            "the driver runs, but the kubelet has not registered it",
            "Remove any rival. Check that the kubelet runs, and that the driver has both of the"
            " kubelet's folders at their paths on the host.",
        )
    if any(hold.reason == "handback" for hold in status.holds):
        return failure("the node is handed back", "`gpu-dra handback --undo` offers its GPUs again.")
    if is_published is False:
        return failure(
            "the driver is registered, but the node has no ResourceSlice",
            "Mend the other findings; `gpu-dra status` and the driver's log tell more.",
        )
    return Finding("registration", "ok", "the kubelet has registered the driver")


def _is_same(ours: Path, theirs: Path, their_root: Path) -> bool:
    try:
        return ours == theirs or ours.samefile(their_root / theirs.relative_to("/"))
    except (OSError, ValueError):
        return False
