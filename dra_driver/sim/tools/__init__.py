"""The programs in the simulated host's `usr/bin`."""

import sys
from importlib import import_module
from pathlib import Path

from dra_driver.sim.store import Store

_MODULES = {"nvidia-smi": "smi", "nvidia-modprobe": "modprobe", "nvidia-cuda-mps-control": "mps"}


def main(tool: str) -> None:
    """The first argument is the launcher's path, which leads to the folder wherever that is mounted."""
    launcher, *arguments = sys.argv[1:]
    if tool not in _MODULES:
        sys.exit(f"{tool}: only the MPS control daemon starts this program")
    store = Store(Path(launcher).resolve().parent.parent.parent.parent)
    sys.exit(import_module(f"{__name__}.{_MODULES[tool]}").run(store, arguments))
