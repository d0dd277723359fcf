"""Keeps NVIDIA's nodes, which the kernel does not create, and their links in the host's /dev.

The runtime makes a container's nodes from their numbers, but the host's still matter. A pod with
a user namespace gets them by bind mount. And systemd knows a device by its /dev/char link: without
one, a `systemctl daemon-reload` takes the GPU from running containers.
"""

import contextlib
import os
import re
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path

from dra_driver.hardware.driver_files import find_tool
from dra_driver.hardware.roots import Roots
from dra_driver.hardware.tools import run_tool
from dra_driver.model.cdi import DeviceNode
from dra_driver.model.errors import DriverError

_TOOL_SECONDS = 10


def kernel_text(path: str) -> str:
    """A small file of /proc or /sys, or nothing if it is missing. Thrice as fast as `read_text`."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return ""
    try:
        return b"".join(iter(lambda: os.read(descriptor, 8192), b"")).decode()
    finally:
        os.close(descriptor)


class HostDev:
    """Needs no lock: each change is one rename, and all who race make the same change."""

    def __init__(self, roots: Roots) -> None:
        self._roots = roots
        self._host = str(roots.host).rstrip("/")

    def ensure(self, node: DeviceNode, *modprobe_args: str) -> DeviceNode:
        """`modprobe_args` make nvidia-modprobe create the node, should this process not be allowed to."""
        link = f"{self._host}/dev/char/{node.major}:{node.minor}"
        target = ".." + node.path.removeprefix("/dev")
        try:
            if not self._has(node):
                self._create(node, modprobe_args)
            if not _points_to(link, target):
                with _replacing(Path(link)) as draft:
                    draft.symlink_to(target)
        except OSError as error:
            raise DriverError(
                f"{node.path} ({node.major}:{node.minor}) or its link in /dev/char cannot be created in "
                f"{self._host}/dev: {error.strerror}. "
                "Run the driver privileged, with the host's /dev writable."
            ) from None
        return node

    def _has(self, node: DeviceNode) -> bool:
        try:
            found = os.stat(self._host + node.path)  # noqa: PTH116 (pathlib would triple the time)
        except FileNotFoundError:
            return False
        # Only a device has numbers that can be wrong. Whatever else is there, someone put there.
        return not stat.S_ISCHR(found.st_mode) or found.st_rdev == os.makedev(node.major, node.minor)

    def _create(self, node: DeviceNode, modprobe_args: tuple[str, ...]) -> None:
        mode, owner, group = self._permissions(node)
        try:
            with _replacing(Path(self._host + node.path)) as draft:
                os.mknod(draft, stat.S_IFCHR, os.makedev(node.major, node.minor))
                os.chown(draft, owner, group)
                draft.chmod(mode)
        except PermissionError:
            # It is setuid root for this purpose.
            if find_tool(self._roots, "nvidia-modprobe"):
                run_tool(self._roots, "nvidia-modprobe", modprobe_args, timeout=_TOOL_SECONDS)
            if not self._has(node):
                raise

    def _permissions(self, node: DeviceNode) -> tuple[int, int, int]:
        """The module's parameters are how an admin keeps the host's users off the GPUs."""
        if not re.fullmatch(r"/dev/nvidia(\d+|ctl|-modeset)", node.path):
            return node.file_mode, 0, 0
        text = kernel_text(f"{self._roots.proc}/driver/nvidia/params")
        stated = {key: int(value) for key, value in re.findall(r"DeviceFile(\w+): (\d+)", text)}
        return stated.get("Mode", node.file_mode), stated.get("UID", 0), stated.get("GID", 0)


def _points_to(link: str, target: str) -> bool:
    try:
        return os.readlink(link) == target  # noqa: PTH115 (as for stat)
    except OSError:
        return False


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
