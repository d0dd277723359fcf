"""An MPS control daemon's folder, and talking to the daemon through it."""

import ctypes
import os
import re
import stat
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from dra_driver.hardware.driver_files import find_tool
from dra_driver.hardware.elf import is_elf64
from dra_driver.hardware.roots import Roots
from dra_driver.hardware.tools import run_tool
from dra_driver.hardware.trees import remove_tree
from dra_driver.model.errors import DriverError, TransientError
from dra_driver.model.sharing_plan import Daemon
from dra_driver.model.sharing_pod import OWN_PIPES, Launch

_CONTROL = "nvidia-cuda-mps-control"
_TIMEOUT = 10
_MS_NOSUID, _MS_NODEV, _MS_NOSYMFOLLOW, _MNT_DETACH, _UMOUNT_NOFOLLOW = 2, 4, 256, 2, 8
# What containers mount: a link to the daemon's pipes, or the pipes themselves in a folder of NVIDIA's driver.
_PUBLIC_PIPES = "pipe"
# CUDA programs connect to the first, and root's commands go to the second.
_SOCKETS = ("control", "control_privileged")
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
    """For a daemon that is about to start. It follows links, so its pipes go where no container reaches yet.

    Emptying the earlier folder would not do: containers that have it mounted could fill it again.
    """
    pipes, shm = folder / OWN_PIPES, folder / "shm"
    try:
        with suppress(FileNotFoundError, IsADirectoryError):
            (folder / _PUBLIC_PIPES).unlink()
        _unmount(pipes)
        for earlier in (folder / _PUBLIC_PIPES, pipes):
            remove_tree(earlier)
        for path in (folder / "log", shm):
            path.mkdir(parents=True, exist_ok=True)
        pipes.mkdir()
        _mount(pipes, _MS_NOSYMFOLLOW, "mode=755,size=16m")
        if not shm.is_mount():
            _mount(shm, 0, "mode=1777,size=50%")
    except OSError as error:
        raise _disk_error(folder, error) from None


def open_to_containers(folder: Path) -> None:
    try:
        if not is_open_to_containers(folder):
            (folder / _PUBLIC_PIPES).symlink_to(OWN_PIPES)
    except OSError as error:
        raise _disk_error(folder, error) from None


def is_open_to_containers(folder: Path) -> bool:
    return os.path.lexists(folder / _PUBLIC_PIPES)


def remove_folder(folder: Path) -> None:
    for name in (OWN_PIPES, "shm"):
        _unmount(folder / name)
    remove_tree(folder)
    if folder.exists():
        raise TransientError(
            f"cannot remove {folder}. Check the disk that holds it, and the mounts below it."
        )


def answers(roots: Roots, folder: Path) -> bool:
    return _tell(roots, folder, [f"get_{_PERCENTAGE}"]) is not None


def set_limits(roots: Roots, folder: Path, daemon: Daemon) -> None:
    """The daemon's refusal of a command shows only in what it then reports."""
    limits = [(_PERCENTAGE, daemon.threads, "")] if daemon.threads else []
    # By position in its CUDA_VISIBLE_DEVICES: it ignores a limit that is given by UUID.
    limits += [(f"{_MEMORY} {i}", mib, "M") for i, (_, mib) in enumerate(daemon.memory_mib) if mib]
    if limits:
        _tell(roots, folder, [f"set_{setting} {value}{unit}" for setting, value, unit in limits])
    for setting, value, unit in limits:
        said = _tell(roots, folder, [f"get_{setting}"])
        if said is None:
            raise TransientError(f"the MPS daemon {daemon.name} has stopped answering")
        if not _reports(said, value):
            raise DriverError(
                f"the MPS daemon {daemon.name} did not take `set_{setting} {value}{unit}`: "
                f"it reports {said.strip()[:100]!r}. Check that the NVIDIA driver supports this limit."
            )


def quit_daemon(roots: Roots, folder: Path) -> None:
    _tell(roots, folder, ["quit -t 2"])


def _reports(said: str, value: int) -> bool:
    """From 1 GiB the daemon rounds what it reports down to whole G."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([MG]?)B?", said.strip())
    if match and match[2] == "G":
        return value >= 1024 and float(match[1]) in (value // 1024, value / 1024)
    return match is not None and float(match[1]) == value


def _tell(roots: Roots, folder: Path, commands: list[str]) -> str | None:
    """None if no daemon answers.

    Containers can write to the pipe folder, so the tool gets a private one, which leads to the very sockets
    that were checked here.
    """
    pipes = folder / (OWN_PIPES if (folder / OWN_PIPES).exists() else _PUBLIC_PIPES)
    with ExitStack() as stack:

        def pin(path: Path | str) -> int:
            descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            return descriptor

        try:
            sockets = {}
            for name in _SOCKETS:
                with suppress(FileNotFoundError):
                    if stat.S_ISSOCK(os.fstat(descriptor := pin(pipes / name)).st_mode):
                        sockets[name] = descriptor
            if _SOCKETS[0] not in sockets:
                return None
            private = stack.enter_context(tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True))
            for name, descriptor in sockets.items():
                Path(private, name).symlink_to(f"/proc/self/fd/{descriptor}")
            # By descriptor, since its path may be too long for a socket.
            own = pin(private)
        except OSError as error:
            raise _disk_error(folder, error) from None
        env = dict.fromkeys(("CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"), f"/proc/self/fd/{own}")
        text, passed = "\n".join(commands) + "\n", [own, *sockets.values()]
        try:
            done = run_tool(roots, _CONTROL, [], timeout=_TIMEOUT, env=env, stdin=text, pass_fds=passed)
        except TransientError:  # It timed out.
            return None
    return None if done.returncode else done.stdout


def _mount(path: Path, flags: int, options: str) -> None:
    libc, all_flags = ctypes.CDLL(None, use_errno=True), ctypes.c_ulong(_MS_NOSUID | _MS_NODEV | flags)
    if libc.mount(path.name.encode(), bytes(path), b"tmpfs", all_flags, options.encode()):
        cause = os.strerror(ctypes.get_errno())
        raise DriverError(f"cannot mount a tmpfs for MPS on {path}: {cause}. Run the driver privileged.")


def _unmount(path: Path) -> None:
    ctypes.CDLL(None).umount2(bytes(path), _MNT_DETACH | _UMOUNT_NOFOLLOW)


def _disk_error(folder: Path, error: OSError) -> TransientError:
    return TransientError(f"cannot write to {folder}: {error.strerror}. Check the disk that holds it.")
