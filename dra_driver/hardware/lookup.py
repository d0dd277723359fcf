"""Finds files under another root, where an absolute link must not lead back into this process's."""

import fnmatch
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from dra_driver.hardware.elf import is_elf64

TRIPLET = f"{os.uname().machine}-linux-gnu"

# Debian keeps most of the driver in nvidia/current, and a few libraries above it.
LIBRARY_FOLDERS = (
    "usr/lib64",
    f"usr/lib/{TRIPLET}",
    f"usr/lib/{TRIPLET}/nvidia/current",
    "lib64",
    f"lib/{TRIPLET}",
    f"lib/{TRIPLET}/nvidia/current",
    "usr/lib",
    "lib",
    "",
)
PROGRAM_FOLDERS = ("opt/bin", "usr/bin", "usr/sbin", "bin", "sbin", "usr/lib/nvidia/current", "")

_MAX_LINKS = 40  # the kernel's own limit


def resolve(root: Path, path: str) -> Path | None:
    """Follow `path` as a process confined to `root` would. None if it leads nowhere."""
    pending = path.split("/")[::-1]
    here, links = root, 0
    while pending:
        part = pending.pop()
        if part in ("", "."):
            continue
        if part == "..":
            here = here if here == root else here.parent
        elif not os.path.islink(here / part):  # noqa: PTH114 (Path's raises on a closed folder)
            here /= part
            if not os.path.lexists(here):
                return None
        elif (links := links + 1) > _MAX_LINKS:
            return None
        else:
            target = (here / part).readlink()
            pending += str(target).split("/")[::-1]
            here = root if target.is_absolute() else here
    return here


def find_files(root: Path, folders: Iterable[str], *patterns: str) -> Iterator[tuple[str, Path]]:
    """The name and the real file of each match, in the order of `folders`."""
    for folder in folders:
        real_folder = resolve(root, folder)
        if real_folder is None or not real_folder.is_dir() or not os.access(real_folder, os.R_OK):
            continue
        names = os.listdir(real_folder)  # noqa: PTH208 (thousands of names, few of them wanted)
        for pattern in patterns:
            for name in sorted(fnmatch.filter(names, pattern)):
                if (file := resolve(root, f"{folder}/{name}")) and file.is_file():
                    yield name, file


def find_libraries(root: Path, *patterns: str) -> Iterator[tuple[str, Path]]:
    """Leaves out the 32-bit libraries, which have the same names."""
    return ((name, file) for name, file in find_files(root, LIBRARY_FOLDERS, *patterns) if is_elf64(file))


def find_program(root: Path, name: str, folders: Iterable[str] = PROGRAM_FOLDERS) -> Path | None:
    for folder in folders:
        file = resolve(root, f"{folder}/{name}")
        if file and file.is_file() and file.stat().st_mode & 0o111:
            return file
    return None
