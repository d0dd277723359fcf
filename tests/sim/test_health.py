import re
import time
from concurrent.futures import wait
from ctypes import byref

import pynvml as nv
import pytest

from tests.sim.support import WILDCARD, code, drain, field, gpu, in_background, listen, shown, tool


def test_events_reach_only_those_registered_then(start):
    simulation = start()
    early = listen(0)
    simulation.xid(0, 13)
    simulation.xid(1, 31)
    late = listen(0)
    nv.nvmlDeviceRegisterEvents(gpu(1), 0x8, early)
    simulation.event(0, "double-bit-ecc")
    simulation.xid(0, 48)
    assert drain(early) == [(8, 13), (8, 48)]
    assert drain(late) == [(8, 48)]


def test_an_xid_names_its_partition(start):
    simulation = start()
    simulation.mig(1, True)
    simulation.partition(1, "2g.10gb", 4)
    events = listen(0, 1)
    simulation.xid(1, 94, start=4)
    simulation.xid(1, 95)
    first, second = (nv.nvmlEventSetWait(events, 0) for _ in range(2))
    assert (nv.nvmlDeviceGetIndex(first.device), first.gpuInstanceId, first.computeInstanceId) == (1, 5, 0)
    assert (second.gpuInstanceId, second.computeInstanceId) == (WILDCARD, WILDCARD)
    lines = (simulation.host / "dev/kmsg").read_text().splitlines()
    record = re.fullmatch(r"4,0,(\d+),-;NVRM: Xid \(PCI:0000:1d:00 GPU-I:05 GPU-CI:00\): 94, .*", lines[0])
    assert 0 <= time.monotonic() - int(record[1]) / 1e6 < 60
    assert re.fullmatch(r"4,1,\d+,-;NVRM: Xid \(PCI:0000:1d:00\): 95, .*", lines[1])


def test_a_storm_loses_nothing(start):
    simulation = start()
    events = listen(0)
    simulation.xid(0, 31, count=5000)
    assert len(drain(events)) == 5000


def test_a_change_of_action_is_announced_and_a_reset_is_not(start):
    simulation = start()
    events = listen(0)
    simulation.xid(0, 119)
    assert field(gpu(), 230) == (0, 0)
    simulation.recovery_action(0, "reset")
    simulation.recovery_action(0, "reset")
    assert drain(events) == [(8, 119), (0x8000, 1), (8, 154)]
    assert field(gpu(), 230) == (0, 1)
    text = "154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)\n"
    assert (simulation.host / "dev/kmsg").read_text().endswith(text)

    old = gpu()
    simulation.reset(0)
    assert code(field, old, 230) == 2
    assert field(gpu(), 230) == (0, 0)
    simulation.xid(0, 13)
    assert drain(events) == []
    nv.nvmlDeviceRegisterEvents(gpu(), 0x8, events)
    simulation.xid(0, 31)
    assert drain(events) == [(8, 31)]


def test_before_565_there_is_no_recovery_action(start):
    simulation = start(driver_version="550.54.15")
    simulation.recovery_action(0, "reset")
    assert field(gpu(), 230) == (3, 0)
    assert not nv.nvmlDeviceGetSupportedEventTypes(gpu()) & 0x8000
    events = nv.nvmlEventSetCreate()
    assert code(nv.nvmlDeviceRegisterEvents, gpu(), 0x8008, events) == 3
    simulation.xid(0, 79)
    assert drain(events) == []


def test_what_outlasts_a_reset_and_a_reboot(load):
    simulation = load("3xA100-40GB")
    simulation.recovery_action("all", "reboot")
    simulation.remap(0, "failed")
    simulation.remap(1, "pending")
    simulation.lose(2)
    assert [tool(simulation, "nvidia-smi", "-r", "-i", index).returncode for index in "012"] == [0, 0, 15]
    simulation.reset(2)
    nv.nvmlInit()
    assert [field(gpu(index), 230) for index in (0, 1)] == [(0, 2)] * 2
    assert [nv.nvmlDeviceGetRemappedRows(gpu(index)) for index in (0, 1)] == [(0, 0, 0, 1), (0, 1, 0, 0)]
    assert code(gpu, 2) == 15
    simulation.reboot()
    assert [field(gpu(index), 230) for index in range(3)] == [(0, 0)] * 3
    assert field(gpu(), 145) == (0, 1)


def test_a_lost_gpu_fails_the_shared_wait(start):
    simulation = start()
    both, other, device = listen(0, 1), listen(1), gpu()
    simulation.lose(0)
    assert nv.nvmlEventSetWait(both, 0).eventData == 79
    assert code(nv.nvmlEventSetWait, both, 60_000) == code(nv.nvmlDeviceGetUUID, device) == 15
    assert code(nv.nvmlEventSetWait, other, 0) == 10
    assert nv.nvmlDeviceGetCount() == 2


@pytest.mark.parametrize(
    "cure", [lambda simulation: simulation.reset(0), lambda simulation: simulation.reboot()]
)
def test_a_hang_blocks_its_gpu_and_init_only(start, cure):
    simulation = start()
    device, events = gpu(), listen(0, 1)
    simulation.hang(0)
    stuck = [in_background(nv.nvmlDeviceGetUUID, device), in_background(gpu), in_background(nv.nvmlInit)]
    other = nv.nvmlDeviceGetHandleByUUID(shown(simulation, 1)["uuid"])
    assert nv.nvmlDeviceSetMigMode(other, 1) == 0
    simulation.xid(1, 13)
    assert drain(events) == [(8, 13)]
    assert not wait(stuck, timeout=0.2).done
    cure(simulation)
    assert [each.result(30) for each in stuck] == [2, 0, 0]


def test_a_wait_sleeps_until_an_event_or_the_end_of_its_set(start):
    simulation = start()
    events = listen(0)
    before = time.thread_time()
    assert code(nv.nvmlEventSetWait, events, 300) == 10
    assert time.thread_time() - before < 0.05
    waiting = [in_background(nv.nvmlEventSetWait, events, 60_000) for _ in range(3)]
    simulation.xid(0, 13, count=2)
    wait(waiting, timeout=30, return_when="FIRST_COMPLETED")
    assert len(wait(waiting, timeout=0.5).done) == 2
    nv.nvmlEventSetFree(events)
    assert sorted(each.result(30) for each in waiting) == [0, 0, 2]
    assert not list((simulation.folder / "state/bells").iterdir())


def test_unavailable_until_a_reset(start):
    simulation = start()
    events = listen(0, types=0x4000)
    simulation.unavailable(0)
    assert drain(events) == [(0x4000, 0)]
    assert code(field, gpu(), 230) == 16
    simulation.reset(0)
    assert field(gpu(), 230) == (0, 0)


def test_memory_health(start):
    simulation = start("A100-40GB,T4")
    simulation.mig(0, True)
    simulation.partition(0, "1g.5gb", 0)
    for index in (0, 1):
        simulation.remap(index, "pending")
        assert code(nv.nvmlDeviceGetRemappedRows, gpu(index)) == 3
    assert [field(gpu(index), 144) for index in (0, 1)] == [(0, 1), (3, 0)]
    assert code(nv.nvmlDeviceGetRetiredPagesPendingStatus, gpu()) == 3
    assert nv.nvmlDeviceGetRetiredPagesPendingStatus(gpu(1)) == 1
    simulation.event(0, "double-bit-ecc")
    assert [nv.nvmlDeviceGetTotalEccErrors(gpu(), kind, 0) for kind in (0, 1)] == [0, 1]
    simulation.reset(0)
    assert [nv.nvmlDeviceGetTotalEccErrors(gpu(), 1, counter) for counter in (0, 1)] == [0, 1]


@pytest.mark.parametrize(
    ("state", "expected"),
    [("not-started", (1, 0)), ("in-progress", (2, 0)), ("complete", (3, 0)), ("failed", (3, 999))],
)
def test_fabric(start, state, expected):
    start("H100-80GB,A100-40GB").fabric(0, state)
    old, new = nv.c_nvmlGpuFabricInfo_t(), nv.c_nvmlGpuFabricInfoV_t()
    nv.nvmlDeviceGetGpuFabricInfo(gpu(), byref(old))
    nv.nvmlDeviceGetGpuFabricInfoV(gpu(), byref(new))
    assert (old.state, old.status) == (new.state, new.status) == expected
    assert code(nv.nvmlDeviceGetGpuFabricInfoV, gpu(1), byref(new)) == 3
    new.version = 1
    assert code(nv.nvmlDeviceGetGpuFabricInfoV, gpu(), byref(new)) == 25


def test_injected_failures(start):
    simulation = start()
    simulation.fail(0, "nvmlDeviceGetPciInfo_v3", "no-permission", times=2, after=1)
    assert code(nv.nvmlDeviceGetPciInfo, gpu(1)) == 0
    assert [code(nv.nvmlDeviceGetPciInfo, gpu()) for _ in range(4)] == [0, 4, 4, 0]
    simulation.fail(1, "nvmlDeviceGetHandleByIndex", 4)
    simulation.fail(None, "nvmlInit", 999)
    assert [code(gpu), code(gpu, 1), code(nv.nvmlInit)] == [0, 4, 999]
    simulation.clear_failures()
    assert code(gpu, 1) == code(nv.nvmlInit) == 0
