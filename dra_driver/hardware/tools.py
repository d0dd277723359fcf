"""Runs the NVIDIA driver's programs, which can hang in the kernel for as long as a GPU is sick."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from dra_driver.hardware.driver_files import find_nvml, find_tool
from dra_driver.hardware.elf import is_elf64
from dra_driver.hardware.roots import Roots
from dra_driver.model.errors import DriverError, TransientError

# A process of its own, because code between fork and exec is unsafe in one with threads.
_CHROOT = "import os, sys; os.chroot(sys.argv[1]); os.chdir('/'); os.execv(sys.argv[2], sys.argv[3:])"


def run_tool(
    roots: Roots,
    name: str,
    args: Sequence[str],
    *,
    timeout: float,
    env: Mapping[str, str] | None = None,
    stdin: str | None = None,
    pass_fds: Sequence[int] = (),
    chroot: bool = False,
) -> subprocess.CompletedProcess[str]:
    """Run a program of the driver's root. The caller judges its exit status.

    `env` adds to this process's environment. `chroot` is for a program that needs the root's
    other files, as modprobe needs its kernel modules.
    """
    tool = find_tool(roots, name)
    if tool is None:
        raise DriverError(
            f"{name} is not under the NVIDIA driver's root {roots.driver_on_host}. "
            "Install it, or point --nvidia-driver-root at the driver's files."
        )
    command = [str(tool), *args]
    environment = {**os.environ, **(env or {})}
    # A script brings its own interpreter, which needs no NVML and may lie outside the root.
    if is_elf64(tool):
        if chroot and roots.driver != Path("/"):
            inside = f"/{tool.relative_to(roots.driver)}"
            # `name` stays the program's name: modprobe is a link to kmod, which goes by that.
            command = [sys.executable, "-ISc", _CHROOT, str(roots.driver), inside, name, *args]
        elif name == "nvidia-smi" and (nvml := find_nvml(roots)):
            environment["LD_PRELOAD"] = str(nvml)

    # Files, not pipes: a daemon that the tool leaves behind would hold a pipe open for ever.
    with _scratch() as source, _scratch() as out, _scratch() as err:
        source.write((stdin or "").encode())
        source.seek(0)
        try:
            process = subprocess.Popen(
                command,
                stdin=source,
                stdout=out,
                stderr=err,
                env=environment,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        except OSError as error:
            raise DriverError(
                f"{tool} cannot be started: {error.strerror}. Check the NVIDIA driver's installation."
            ) from None
        # Only this thread waits for the exit, which not even SIGKILL ensures.
        reaper = threading.Thread(target=process.wait, name=f"wait-{name}", daemon=True)
        reaper.start()
        reaper.join(timeout)
        if reaper.is_alive():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            raise TransientError(
                f"`{' '.join([name, *args])}` did not finish within {timeout:g} s and was killed. "
                "If that repeats, look for a hung GPU in the kernel's log."
            )
        return subprocess.CompletedProcess([name, *args], process.returncode, _text(out), _text(err))


def _scratch() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # needs no writable folder
        return os.fdopen(os.memfd_create("tool"), "w+b")
    return tempfile.TemporaryFile()


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
