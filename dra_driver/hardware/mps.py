"""An MPS control daemon's folder, and talking to the daemon through it."""

import ctypes
import os
import re
import shutil
from pathlib import Path

from dra_driver.hardware.driver_files import find_tool
from dra_driver.hardware.elf import is_elf64
from dra_driver.hardware.roots import Roots
from dra_driver.hardware.tools import run_tool
from dra_driver.model.errors import DriverError, TransientError
from dra_driver.model.sharing_plan import Daemon
from dra_driver.model.sharing_pod import Launch

_CONTROL = "nvidia-cuda-mps-control"
_TIMEOUT = 10
_MS_NOSUID, _MS_NODEV, _MNT_DETACH, _UMOUNT_NOFOLLOW = 2, 4, 2, 8
_PERCENTAGE = "default_active_thread_percentage"
_MEMORY = "default_device_pinned_mem_limit"


def launch(roots: Roots) -> Launch:
    for name in ("nvidia-cuda-mps-server", _CONTROL):
        tool = find_tool(roots, name)
        if tool is None:
            raise DriverError(
                f"MPS needs {name}, which is not under the NVIDIA driver's root {roots.driver_on_host}. "
                "Install it on this node."
            )
    assert tool
    if is_elf64(tool):
        return Launch(str(roots.driver_on_host), f"/{tool.relative_to(roots.driver)}", chroot=True)
    # A script brings its own interpreter, and what it needs may lie outside the root.
    return Launch("/", str(roots.on_host(tool)), chroot=False)


def make_folder(folder: Path) -> None:
    """What is there stays, since running containers have it mounted."""
    shm = folder / "shm"
    try:
        for path in (folder / "pipe", folder / "log", shm):
            path.mkdir(parents=True, exist_ok=True)
        libc = ctypes.CDLL(None, use_errno=True)
        flags = ctypes.c_ulong(_MS_NOSUID | _MS_NODEV)
        if not shm.is_mount() and libc.mount(b"shm", bytes(shm), b"tmpfs", flags, b"mode=1777,size=50%"):
            cause = os.strerror(ctypes.get_errno())
            raise DriverError(f"cannot mount a tmpfs for MPS on {shm}: {cause}. Run the driver privileged.")
    except OSError as error:
        raise TransientError(
            f"cannot make {folder}: {error.strerror}. Check the disk that holds it."
        ) from None


def remove_folder(folder: Path) -> None:
    ctypes.CDLL(None).umount2(bytes(folder / "shm"), _MNT_DETACH | _UMOUNT_NOFOLLOW)
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        raise TransientError(
            f"cannot remove {folder}. Check the disk that holds it, and the mounts below it."
        )


def answers(roots: Roots, folder: Path) -> bool:
    return _tell(roots, folder, [f"get_{_PERCENTAGE}"]) is not None


def set_limits(roots: Roots, folder: Path, daemon: Daemon) -> None:
    """The daemon's refusal of a command shows only in what it then reports."""
    limits = [(_PERCENTAGE, daemon.threads, "")] if daemon.threads else []
    limits += [(f"{_MEMORY} {uuid}", mebibytes, "M") for uuid, mebibytes in daemon.memory_mib if mebibytes]
    if limits:
        _tell(roots, folder, [f"set_{setting} {value}{unit}" for setting, value, unit in limits])
    for setting, value, unit in limits:
        said = _tell(roots, folder, [f"get_{setting}"])
        if said is None:
            raise TransientError(f"the MPS daemon {daemon.name} has stopped answering")
        match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([MG]?)B?", said.strip())
        if not match or float(match[1]) * (1024 if match[2] == "G" else 1) != value:
            raise DriverError(
                f"the MPS daemon {daemon.name} did not take `set_{setting} {value}{unit}`: "
                f"it reports {said.strip()[:100]!r}. Check that the NVIDIA driver supports this limit."
            )


def quit_daemon(roots: Roots, folder: Path) -> None:
    _tell(roots, folder, ["quit -t 2"])


def _tell(roots: Roots, folder: Path, commands: list[str]) -> str | None:
    """None if no daemon is there."""
    if not os.path.lexists(folder / "pipe/control"):
        return None
    env = {"CUDA_MPS_PIPE_DIRECTORY": str(folder / "pipe"), "CUDA_MPS_LOG_DIRECTORY": str(folder / "log")}
    done = run_tool(roots, _CONTROL, [], timeout=_TIMEOUT, env=env, stdin="\n".join(commands) + "\n")
    return None if done.returncode else done.stdout
