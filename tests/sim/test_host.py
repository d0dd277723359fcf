import platform
import subprocess
import sys
import time

import pynvml as nv
import pytest

from tests.sim.support import code, gpu, shown, tool


def read(simulation, path):
    return (simulation.host / path).read_text()


def test_reset_and_reboot_drop_instances_and_reboot_drops_hoppers_mode(start):
    simulation = start("A100-80GB,H100-80GB")
    for index in (0, 1):
        simulation.mig(index, True)
    for end, modes in ((lambda: [simulation.reset(n) for n in (0, 1)], [1, 1]), (simulation.reboot, [1, 0])):
        for index in (0, 1):
            simulation.partition(index, "1g.10gb", 0)
        end()
        assert [nv.nvmlDeviceGetMigMode(gpu(index))[0] for index in (0, 1)] == modes
        assert not any(each["partitions"] for each in simulation.show()["gpus"])
        assert not list(simulation.host.glob("proc/driver/nvidia/capabilities/gpu*/mig/*"))


def test_a_reboot_changes_every_number(start):
    simulation = start()
    library = simulation.host / "usr/lib/x86_64-linux-gnu/libcuda.so.1"
    assert [path.name for path in (simulation.host / "dev").iterdir()] == ["kmsg"]
    assert "uvm" not in read(simulation, "proc/devices") + read(simulation, "proc/modules")
    tool(simulation, "nvidia-modprobe", "-u", "-c", "0")
    simulation.xid(0, 79)
    device, inode = gpu(), library.stat().st_ino
    boot, majors = read(simulation, "proc/sys/kernel/random/boot_id"), read(simulation, "proc/devices")

    simulation.reboot(minors=[5, 0], indexes=[1, 0])
    assert code(nv.nvmlDeviceGetUUID, device) == 2
    assert (nv.nvmlDeviceGetUUID(gpu(1)), nv.nvmlDeviceGetMinorNumber(gpu(1))) == (
        shown(simulation)["uuid"],
        5,
    )
    assert read(simulation, "proc/sys/kernel/random/boot_id") != boot
    assert [path.name for path in (simulation.host / "dev").iterdir()] == ["kmsg"]
    assert read(simulation, "dev/kmsg") == ""
    assert "uvm" not in read(simulation, "proc/modules")
    tool(simulation, "nvidia-modprobe", "-u", "-c", "0")
    kept = set(majors.splitlines()) & set(read(simulation, "proc/devices").splitlines())
    assert not any(line.endswith(("nvidia-caps", "nvidia-uvm")) for line in kept)
    assert library.stat().st_ino == inode


def test_gpus_leave_and_return(start):
    simulation = start("3xL4")
    pci = simulation.host / "sys/bus/pci/devices" / shown(simulation)["pciBusId"]
    uuid, last = shown(simulation)["uuid"], gpu(2)
    assert not pci.readlink().is_absolute()
    assert [(pci / name).read_text() for name in ("vendor", "device", "class")] == [
        "0x10de\n",
        "0x27b8\n",
        "0x030200\n",
    ]

    simulation.vanish(0)
    assert (nv.nvmlDeviceGetCount(), nv.nvmlDeviceGetIndex(last)) == (2, 1)
    assert code(nv.nvmlDeviceGetHandleByUUID, uuid) == 6
    assert (pci / "driver").resolve(strict=True).name == "nvidia"
    simulation.vanish(1, for_good=True)
    simulation.reboot()
    assert [each["nvmlIndex"] for each in simulation.show()["gpus"]] == [0, None, 1]

    simulation.rebind(0, "vfio-pci")
    assert ((pci / "driver").resolve().name, nv.nvmlDeviceGetCount()) == ("vfio-pci", 1)
    simulation.unplug(0)
    assert not pci.is_symlink()
    simulation.plug(0, minor=9)
    assert (nv.nvmlDeviceGetUUID(gpu()), nv.nvmlDeviceGetMinorNumber(gpu())) == (uuid, 9)
    simulation.plug(0, new=True)
    assert nv.nvmlDeviceGetUUID(gpu()) != uuid


def test_the_driver_comes_and_goes(start):
    simulation = start()
    device = gpu()
    simulation.driver("mismatch")
    assert (code(nv.nvmlInit), code(nv.nvmlDeviceGetUUID, device)) == (18, 0)
    simulation.driver("unload")
    assert code(nv.nvmlInit) == code(nv.nvmlDeviceGetUUID, device) == 9
    assert tool(simulation, "nvidia-smi", "-L").returncode == 9
    assert tool(simulation, "nvidia-modprobe", "-u").returncode == 1
    assert "nvidia" not in read(simulation, "proc/devices") + read(simulation, "proc/modules")
    nv.nvmlShutdown()
    simulation.driver("upgrade", "590.48.01")
    nv.nvmlInit()
    assert nv.nvmlSystemGetDriverVersion() == "590.48.01"
    assert "590.48.01" in read(simulation, "proc/driver/nvidia/version")
    assert not list(simulation.host.rglob("*580.105.08*"))
    assert (simulation.host / "usr/lib/x86_64-linux-gnu/libcuda.so").resolve(
        True
    ).name == "libcuda.so.590.48.01"
    assert list(simulation.host.glob("lib/firmware/nvidia/590.48.01/gsp_*.bin"))


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux")
def test_a_library_loads_and_answers_to_its_soname(load):
    path = load().host / "usr/lib/x86_64-linux-gnu/libnvidia-nvvm.so.580.105.08"
    script = "import ctypes, sys; assert ctypes.CDLL(sys.argv[1])._handle == ctypes.CDLL(sys.argv[2])._handle"
    subprocess.run([sys.executable, "-c", script, path, "libnvidia-nvvm.so.4"], check=True)


def test_realistic_delays(start):
    start(delays="realistic").mig(0, True)
    before = time.monotonic()
    nv.nvmlDeviceCreateGpuInstance(gpu(), 0)
    assert time.monotonic() - before >= 0.2
