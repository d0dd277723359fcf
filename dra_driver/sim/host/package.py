"""Stand-ins for what NVIDIA's packages install: libraries, firmware and tools."""

import shlex
import shutil
import sys
from pathlib import Path

from dra_driver.sim.host.elf import shared_object
from dra_driver.sim.store import Store, link, replace

_LIBRARIES = "usr/lib/x86_64-linux-gnu"
_FIRMWARE = "lib/firmware/nvidia"
_SONAMES = (
    "libcuda.so.1",
    "libnvidia-ml.so.1",
    "libnvidia-ptxjitcompiler.so.1",
    "libnvidia-nvvm.so.4",
    "libnvcuvid.so.1",
    "libnvidia-encode.so.1",
    "libGLX_nvidia.so.0",
    "libEGL_nvidia.so.0",
)
_TOOLS = ("nvidia-smi", "nvidia-modprobe", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server")


def install(store: Store, version: str) -> None:
    for soname in _SONAMES:
        name = f"{soname.rpartition('.')[0]}.{version}"
        replace(store.host / _LIBRARIES / name, shared_object(soname), 0o755)
        link(store.host / _LIBRARIES / soname, name)
    link(store.host / _LIBRARIES / "libcuda.so", "libcuda.so.1")
    for name in ("gsp_ga10x.bin", "gsp_tu10x.bin"):
        replace(store.host / _FIRMWARE / version / name, f"simulated firmware {version}\n".encode())
    for tool in _TOOLS:
        # An upgrade may run under another interpreter, which is no reason to replace these.
        if not (path := store.host / "usr/bin" / tool).exists():
            replace(path, _launcher(tool).encode(), 0o755)


def remove(store: Store, version: str) -> None:
    for path in (store.host / _LIBRARIES).glob(f"*.so.{version}"):
        path.unlink()
    shutil.rmtree(store.host / _FIRMWARE / version, ignore_errors=True)


def _launcher(tool: str) -> str:
    # The package's folder comes last on the path, for a `python3` that does not have it installed.
    source = str(Path(__file__).parents[3])
    code = f"import sys; sys.path.append({source!r}); from dra_driver.sim.tools import main; main({tool!r})"
    return (
        "#!/bin/sh\n"
        f"python={shlex.quote(sys.executable)}\n"
        '[ -x "$python" ] || python=python3\n'
        f'exec "$python" -P -c {shlex.quote(code)} "$0" "$@"\n'
    )
