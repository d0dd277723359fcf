import fcntl
import os
import re
import stat
import sys
from pathlib import Path

import pytest

from dra_driver.sim.control import Simulation
from dra_driver.sim.store import Store
from dra_driver.sim.tools import modprobe
from tests.sim.support import shown, tool

MPS = "nvidia-cuda-mps-control"


def smi(simulation, words):
    return tool(simulation, "nvidia-smi", *words.split())


def test_persistence_mode_blocks_a_reset(load):
    simulation = load(persistence=True)
    steps = ("-r -i 0", "-pm 0 -i 0", "-r -i 0", "-pm 1 -i 0")
    assert [smi(simulation, words).returncode for words in steps] == [255, 0, 0, 0]
    assert shown(simulation)["persistence"]


def test_smi_settings_and_exit_codes(load):
    simulation = load()
    simulation.mig(1, True)
    partition, uuid = simulation.partition(1, "1g.5gb", 3), shown(simulation)["uuid"]
    simulation.fail(0, "reset", "NOT_SUPPORTED")
    expected = {
        f"-i {uuid} -c EXCLUSIVE_PROCESS": 0,
        f"compute-policy -i {uuid} --set-timeslice 3": 0,
        f"compute-policy -i {uuid} --set-timeslice 4": 2,
        "compute-policy -i 1 --set-timeslice 1": 3,
        "-c SOMETIMES": 2,
        "-r -i GPU-other": 6,
        "-r -i 0": 3,
    }
    assert {words: smi(simulation, words).returncode for words in expected} == expected
    assert (shown(simulation)["computeMode"], shown(simulation)["timeSlice"]) == ("EXCLUSIVE_PROCESS", 3)
    assert "Long" in smi(simulation, "compute-policy -i 0 --list").stdout
    assert all(name in smi(simulation, "-L").stdout for name in (uuid, partition))


def test_tools_follow_a_moved_folder_and_fall_back_to_python3(load, tmp_path, monkeypatch):
    simulation = Simulation(load().folder.rename(tmp_path / "with 'quotes'"))
    launcher = simulation.host / "usr/bin/nvidia-smi"
    launcher.write_text(re.sub(r"(?m)^python=.*", "python=/absent", launcher.read_text()))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    assert shown(simulation)["uuid"] in smi(simulation, "-L").stdout


def test_modprobe(load):
    simulation = load()
    simulation.mig(0, True)
    simulation.partition(0, "7g.40gb", 0)
    capability = "/proc/driver/nvidia/capabilities/gpu0/mig/gi0/ci0/access"
    for words in (
        ["-u", "-c", "0"],
        ["-c", "1"],
        ["-m"],
        ["-f", capability],
        ["-f", f"{simulation.host}{capability}"],
    ):
        assert tool(simulation, "nvidia-modprobe", *words).returncode == 0
    assert tool(simulation, "nvidia-modprobe", "-f", capability.replace("gi0", "gi1")).returncode == 1
    devices = (simulation.host / "proc/devices").read_text()
    majors = {name: int(major) for major, name in re.findall(r"(\d+) (\S+)", devices)}
    expected = {
        "nvidia1": (195, 1),
        "nvidiactl": (195, 255),
        "nvidia-modeset": (195, 254),
        "nvidia-uvm": (majors["nvidia-uvm"], 0),
        "nvidia-uvm-tools": (majors["nvidia-uvm"], 1),
        "nvidia-caps/nvidia-cap4": (majors["nvidia-caps"], 4),
    }
    for name, numbers in expected.items():
        found = (simulation.host / "dev" / name).stat()
        assert not stat.S_ISCHR(found.st_mode) or found.st_rdev == os.makedev(*numbers)


def test_modprobe_makes_plain_files_without_privilege(load, monkeypatch):
    def refuse(*_):
        raise PermissionError

    simulation = load()
    monkeypatch.setattr(os, "mknod", refuse)
    assert modprobe.run(Store(simulation.folder), ["-c", "0"]) == 0
    assert (simulation.host / "dev/nvidia0").is_file()


@pytest.fixture
def mps(load, pipes, monkeypatch):
    simulation = load()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", shown(simulation, 1)["uuid"])
    assert tool(simulation, MPS, stdin="get_server_list").returncode == 1
    assert tool(simulation, MPS, "-d", "-M").returncode == 0
    yield simulation
    tool(simulation, MPS, stdin="quit")


def test_mps_settings_read_back(mps):
    tool(
        mps,
        MPS,
        stdin="set_default_active_thread_percentage 25\nset_default_device_pinned_mem_limit 0 4096M",
    )
    commands = (
        "get_default_active_thread_percentage\nget_default_device_pinned_mem_limit 0\nget_server_list\n"
    )
    assert tool(mps, MPS, stdin=commands).stdout == "25.0\n4G\n"


def test_a_rejected_mps_command_exits_0(mps):
    for command in (
        "set_default_active_thread_percentage 101",
        "set_default_device_pinned_mem_limit 0 4096",
        f"set_default_device_pinned_mem_limit {shown(mps, 0)['uuid']} 4G",
        "dance",
    ):
        assert tool(mps, MPS, stdin=command).returncode == 0
    assert tool(mps, MPS, stdin="get_default_device_pinned_mem_limit 0").stdout == ""
    assert tool(mps, MPS, stdin="get_default_active_thread_percentage").stdout == "100.0\n"


def test_one_mps_daemon_per_folder_until_it_quits(mps, pipes):
    pid = (pipes / f"{MPS}.pid").read_text()
    assert tool(mps, MPS, "-f").returncode == 1
    assert (pipes / f"{MPS}.pid").read_text() == pid
    assert tool(mps, MPS, stdin="quit -t 1").returncode == 0
    assert not (pipes / f"{MPS}.pid").exists()
    assert tool(mps, MPS, stdin="get_server_list").returncode == 1


def test_a_reboot_ends_the_mps_daemon(mps, pipes):
    # It holds a lock on this file for as long as it runs.
    with (pipes / f"{MPS}.pid").open() as pid_file:
        mps.reboot()
        fcntl.flock(pid_file, fcntl.LOCK_EX)
    assert tool(mps, MPS, stdin="get_server_list").returncode == 1
