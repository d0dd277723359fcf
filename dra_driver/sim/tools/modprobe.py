"""`nvidia-modprobe`: loads the modules that load on demand, and makes device nodes."""

import argparse
import sys

from dra_driver.sim.host import devfs, procfs
from dra_driver.sim.store import Store

_MAJOR, _MODESET, _CONTROL = 195, 254, 255


def run(store: Store, arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("nvidia-modprobe", allow_abbrev=False)
    parser.add_argument("-c", "--create-nvidia-device-file", dest="minors", type=_minor, action="append")
    parser.add_argument("-u", "--unified-memory", action="store_true")
    parser.add_argument("-m", "--modeset", action="store_true")
    parser.add_argument("-f", "--nvidia-capability-device-file", dest="capabilities", action="append")
    options = parser.parse_args(arguments)
    if not store.exists() or store.node().driver == "unloaded":
        print("nvidia-modprobe: cannot load the NVIDIA kernel module", file=sys.stderr)
        return 1

    if options.unified_memory:
        _load(store, "nvidia_uvm")
        for minor in (options.minors or [])[:1]:
            devfs.make_node(store, "nvidia-uvm", store.node().uvm_major, minor)
            devfs.make_node(store, "nvidia-uvm-tools", store.node().uvm_major, minor + 1)
    elif options.minors:
        for minor in {*options.minors, _CONTROL}:
            devfs.make_node(store, "nvidiactl" if minor == _CONTROL else f"nvidia{minor}", _MAJOR, minor)
    if options.modeset:
        _load(store, "nvidia_modeset")
        devfs.make_node(store, "nvidia-modeset", _MAJOR, _MODESET)
    for name in options.capabilities or []:
        if not _make_capability(store, name):
            print(f"nvidia-modprobe: {name} is not a capability file", file=sys.stderr)
            return 1
    return 0


def _minor(text: str) -> int:
    if not 0 <= int(text) <= _CONTROL:
        raise ValueError(text)
    return int(text)


def _load(store: Store, module: str) -> None:
    with store.edit_node() as node:
        node.modules = sorted({*node.modules, module})
        procfs.write_modules(store, node)


def _make_capability(store: Store, name: str) -> bool:
    # The caller may give the host's path, or the one by which it sees the simulated host.
    _, marker, rest = name.rpartition("/driver/nvidia/capabilities/")
    try:
        lines = (store.host / f"proc{marker}{rest}").read_text().splitlines()
        fields = dict(line.split(": ") for line in lines)
        minor, mode = int(fields["DeviceFileMinor"]), int(fields["DeviceFileMode"])
    except (OSError, KeyError, ValueError):
        return False
    devfs.make_node(store, f"nvidia-caps/nvidia-cap{minor}", store.node().caps_major, minor, mode)
    return True
