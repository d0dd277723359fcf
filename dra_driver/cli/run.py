"""`gpu-dra run`."""

import ctypes
import gc
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from dra_driver.cli import logs, options
from dra_driver.cli.machine import MachineFlags
from dra_driver.cli.options import FOLDER, flag
from dra_driver.hardware.host import Host
from dra_driver.model.sharing import parse_share_mode

_M_ARENA_MAX = -8


@dataclass(frozen=True, kw_only=True)
class RunFlags(MachineFlags):
    node_name: str
    kubeconfig: str | None
    config: Path | None
    mig_layout: str | None
    follow_mig_label: bool
    driver_name: str
    kubelet_plugins_directory_path: Path
    kubelet_registrar_directory_path: Path
    cdi_root: Path
    pod_uid: str | None
    namespace: str | None
    image_name: str | None
    image_pull_secrets: tuple[str, ...]
    consumable_shares: str
    allow_alpha_sharing: bool
    http_endpoint: str
    metrics_path: str
    poll_interval: float
    log_format: str
    log_level: str

    @property
    def state(self) -> Path:
        return options.state_folder(self.kubelet_plugins_directory_path, self.driver_name)


def _share_mode(ctx: click.Context, parameter: click.Parameter, value: str) -> str:
    try:
        return parse_share_mode(value)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _names(ctx: click.Context, parameter: click.Parameter, value: str) -> tuple[str, ...]:
    return tuple(value.replace(",", " ").split())


def _use_one_heap() -> None:
    """glibc gives each thread a heap, which only wastes memory where threads take turns under the GIL."""
    if "MALLOC_ARENA_MAX" not in os.environ and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 1)
        os.environ["MALLOC_ARENA_MAX"] = "1"  # for the NVML worker; tools inherit it too


@click.command()
@flag("--node-name", "The Node that this runs on.", required=True, callback=options.subdomain(253))
@flag("--kubeconfig", "By default the pod's service account is used.", metavar="FILE")
@options.config
@flag("--follow-mig-label", "Let the node label nvidia.com/mig.config pick the layout.", is_flag=True)
@options.plugin_folder
@flag(
    "--kubelet-registrar-directory-path",
    "The kubelet's folder for registration sockets.",
    type=FOLDER,
    default="/var/lib/kubelet/plugins_registry",
)
@flag(
    "--cdi-root",
    "Where CDI specs go. A folder that a reboot empties is safest.",
    type=FOLDER,
    default="/var/run/cdi",
)
@flag(
    "--pod-uid",
    "Gives this instance sockets of its own, so that it can run beside another in an upgrade.",
    callback=options.subdomain(63),
)
@flag("--namespace", "Where the pods of MPS daemons go.", callback=options.subdomain(63))
@flag("--image-name", "The image of those pods: the driver's own.", metavar="IMAGE")
@flag(
    "--image-pull-secrets", "The pull secrets of those pods.", default="", metavar="NAME,...", callback=_names
)
@flag(
    "--consumable-shares",
    "Share every GPU as NVIDIA's driver does.",
    default="disabled",
    metavar="disabled|memory|unlimited|N",
    callback=_share_mode,
)
@flag(
    "--allow-alpha-sharing",
    "Share GPUs on Kubernetes 1.34, whose scheduler a claim for several devices can then crash.",
    is_flag=True,
)
@options.gpus
@flag(
    "--poll-interval", "Seconds between readings of each GPU.", type=click.FloatRange(0.05, 600), default=4.5
)
@flag("--http-endpoint", "Where to serve metrics, /healthz and /readyz.", default="", metavar="[HOST]:PORT")
@flag("--metrics-path", "The path of the metrics.", default="/metrics")
@flag(
    "--log-format",
    "`auto` is text in a terminal.",
    type=click.Choice(["auto", "json", "text"]),
    default="auto",
)
@flag("--log-level", "The least that is logged.", type=click.Choice(list(logs.LEVELS)), default="info")
def run(**given: Any) -> None:
    """Serve this node's GPUs to Kubernetes."""
    flags = RunFlags(**given)
    _use_one_heap()
    host = Host(flags.roots())
    nvml = flags.nvml(host, flags.state / "locks")
    # NVML starts up while the slow imports below are done.
    nvml.start()
    # Imports make no garbage, and what they make need never be scanned again.
    gc.disable()
    logs.configure(flags.log_format, flags.log_level)
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    from dra_driver.cli.daemon import Daemon

    daemon = Daemon(flags, host, nvml)
    gc.freeze()
    gc.enable()
    # A pipe wakes the main thread whichever thread the signal lands on.
    signals, notifier = os.pipe()
    os.set_blocking(notifier, False)
    signal.set_wakeup_fd(notifier)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
        # A parent may have left it blocked, and exec keeps that.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    daemon.start()
    os.read(signals, 1)
    daemon.stop()
    sys.stderr.flush()
    # A thread that a sick GPU holds must not hold up the exit.
    os._exit(0)
