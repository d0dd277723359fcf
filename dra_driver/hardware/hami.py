"""HAMi-core's library, and the files that it needs for each claim."""

import os
import subprocess
import sys
from functools import lru_cache
from pathlib import Path

from dra_driver.hardware.driver_files import find_nvml
from dra_driver.hardware.elf import is_elf64
from dra_driver.hardware.lookup import find_libraries, resolve
from dra_driver.hardware.roots import Roots
from dra_driver.hardware.trees import remove_tree
from dra_driver.model.errors import DriverError, TransientError
from dra_driver.model.sharing_edits import HAMI_LIBRARY

_TIMEOUT = 10


def check_library(roots: Roots, runtime_root: Path, library: str) -> None:
    """In a container the loader would only warn, and the pod would run without limits."""
    file = resolve(runtime_root, library)
    if file is None or not file.is_file():
        cause = "is not on this node"
    elif not is_elf64(file):
        cause = "is not a 64-bit library"
    else:
        status = file.stat()
        cause = _loader_complaint(roots, file, (status.st_ino, status.st_size, status.st_ctime_ns))
    if cause:
        raise DriverError(f"HAMi-core's {library} {cause}. Install it, or correct sharing.hami-core-library.")


def make_folder(folder: Path, locks: Path) -> None:
    preload, line = folder / "ld.so.preload", f"{HAMI_LIBRARY}\n"
    try:
        for path in (folder / "cache", locks):
            path.mkdir(parents=True, exist_ok=True)
            path.chmod(0o777)
        if not preload.exists() or preload.read_text() != line:
            preload.write_text(line)
        preload.chmod(0o644)
    except OSError as error:
        raise TransientError(
            f"cannot make {folder}: {error.strerror}. Check the disk that holds it."
        ) from None


def remove_folder(folder: str) -> None:
    remove_tree(Path(folder))


@lru_cache(maxsize=4)
def _loader_complaint(roots: Roots, file: Path, version: tuple[int, ...]) -> str:
    """Asks the loader as `ldd` does, which runs none of the library's code. `version` keys the cache."""
    cuda = next((path for _, path in find_libraries(roots.driver, "libcuda.so.1", "libcuda.so.*.*")), None)
    preload = ":".join(str(path) for path in (cuda, find_nvml(roots), file) if path)
    env = {"LD_TRACE_LOADED_OBJECTS": "1", "LD_PRELOAD": preload}
    env["LD_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH", "")
    try:
        done = subprocess.run(
            [sys.executable, "-ISc", ""], env=env, capture_output=True, errors="replace", timeout=_TIMEOUT
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise TransientError(f"HAMi-core's {file} could not be checked: {error}") from None
    lines = [*done.stderr.splitlines(), *(line for line in done.stdout.splitlines() if "not found" in line)]
    if lines or done.returncode:
        return f"cannot be loaded ({lines[0].strip()[:200] if lines else 'the file is damaged'})"
    return ""
