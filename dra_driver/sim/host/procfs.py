"""The host's `/proc`, apart from its processes."""

import shutil
from pathlib import Path

from dra_driver.sim.state import Gpu, Node
from dra_driver.sim.store import Store, replace

KERNEL = "6.8.0-simulated"
_CAPABILITIES = "proc/driver/nvidia/capabilities"


def write(store: Store, node: Node, gpus: list[Gpu]) -> None:
    proc = store.host / "proc"
    replace(proc / "meminfo", b"MemTotal:       131072000 kB\nMemAvailable:   120000000 kB\n")
    replace(proc / "sys/kernel/osrelease", f"{KERNEL}\n".encode())
    write_modules(store, node)
    if node.driver == "unloaded":
        shutil.rmtree(proc / "driver", ignore_errors=True)
    else:
        _write_driver(store, node, [gpu for gpu in gpus if gpu.listed])
    # Last, so that whoever sees the new boot finds all of it.
    store.save(node)
    replace(proc / "sys/kernel/random/boot_id", f"{node.boot_id}\n".encode())


def write_modules(store: Store, node: Node) -> None:
    majors = [(1, "mem"), (5, "/dev/tty"), (10, "misc")]
    modules = []
    if node.driver != "unloaded":
        majors += [(195, "nvidia"), (195, "nvidiactl")] if node.branch >= 550 else [(195, "nvidia-frontend")]
        majors += [(node.caps_major, "nvidia-caps"), (node.caps_major + 8, "nvidia-caps-imex-channels")]
        majors += [(195, "nvidia-modeset")] if "nvidia_modeset" in node.modules else []
        majors += [(node.uvm_major, "nvidia-uvm")] if "nvidia_uvm" in node.modules else []
        users = "".join(f"{name}," for name in node.modules) or "-"
        modules = [f"{name} 2097152 0 -" for name in node.modules]
        modules.append(f"nvidia 14680064 {len(node.modules)} {users}")
    devices = "".join(f"{major:3} {name}\n" for major, name in sorted(majors))
    replace(store.host / "proc/devices", f"Character devices:\n{devices}\nBlock devices:\n  8 sd\n".encode())
    lines = "".join(f"{module} Live 0x0000000000000000 (OE)\n" for module in modules)
    replace(store.host / "proc/modules", lines.encode())


def add_capabilities(store: Store, gpu: Gpu) -> None:
    for instance in gpu.instances:
        folder = _mig_folder(store, gpu) / f"gi{instance.id}"
        minor = _capability_minor(gpu.minor, instance.id)
        _write_capability(folder / "access", minor)
        for compute in instance.computes:
            _write_capability(folder / f"ci{compute.id}/access", minor + 1 + compute.id)


def prune_capabilities(store: Store, gpu: Gpu) -> None:
    folder = _mig_folder(store, gpu)
    wanted = {folder / f"gi{instance.id}" for instance in gpu.instances}
    wanted |= {folder / f"gi{gi.id}/ci{ci.id}" for gi in gpu.instances for ci in gi.computes}
    for path in [*folder.glob("gi*/ci*"), *folder.glob("gi*")]:
        if path not in wanted:
            shutil.rmtree(path)


def _write_driver(store: Store, node: Node, gpus: list[Gpu]) -> None:
    driver = store.host / "proc/driver"
    version = (
        f"NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {node.driver_version}  Release Build\n"
    )
    replace(driver / "nvidia/version", version.encode())
    _write_capability(store.host / _CAPABILITIES / "mig/config", 1, mode=0o400)
    _write_capability(store.host / _CAPABILITIES / "mig/monitor", 2)

    wanted = {driver / "nvidia/gpus" / gpu.address for gpu in gpus}
    wanted |= {_mig_folder(store, gpu).parent for gpu in gpus}
    for path in [*driver.glob("nvidia/gpus/*"), *driver.glob("nvidia/capabilities/gpu*")]:
        if path not in wanted:
            shutil.rmtree(path)
    for gpu in gpus:
        _mig_folder(store, gpu).mkdir(parents=True, exist_ok=True)
        facts = {
            "Model": gpu.model.product,
            "GPU UUID": gpu.uuid,
            "Bus Location": gpu.address,
            "Device Minor": gpu.minor,
        }
        text = "".join(f"{name}: \t {value}\n" for name, value in facts.items())
        replace(driver / "nvidia/gpus" / gpu.address / "information", text.encode())

    lines = ["config 1\n", "monitor 2\n"]
    for minor in range(max([32, *(gpu.minor + 1 for gpu in gpus)])):
        for gi in range(15):
            first = _capability_minor(minor, gi)
            lines.append(f"gpu{minor}/gi{gi}/access {first}\n")
            lines += [f"gpu{minor}/gi{gi}/ci{ci}/access {first + 1 + ci}\n" for ci in range(8)]
    replace(driver / "nvidia-caps/mig-minors", "".join(lines).encode())


def _mig_folder(store: Store, gpu: Gpu) -> Path:
    return store.host / _CAPABILITIES / f"gpu{gpu.minor}/mig"


def _capability_minor(gpu_minor: int, gpu_instance: int) -> int:
    return 3 + 135 * gpu_minor + 9 * gpu_instance


def _write_capability(path: Path, minor: int, mode: int = 0o444) -> None:
    replace(path, f"DeviceFileMinor: {minor}\nDeviceFileMode: {mode}\nDeviceFileModify: 1\n".encode())
