"""GPUs and NVIDIA drivers that come and go, and when the node is said to need a reboot."""

import pytest

from dra_driver.model.commands import Clear
from dra_driver.model.errors import DriverError
from dra_driver.model.faults import EVICTING_KINDS
from tests.support.health_bench import Bench
from tests.support.scenarios import expect, nodes_in_spec, own_nodes_in
from tests.support.waiting import consistently, eventually

ALL = {f"gpu-{index}" for index in range(8)}


@pytest.fixture
def bench(driver, ns, tmp_path):
    return Bench(driver, ns, tmp_path)


def test_gpus_that_come_go_and_change_their_numbers_are_followed(node, bench):
    sim = bench.create()
    sim.unplug(7)
    driver = bench.start()
    expect(node.offered, ALL - {"gpu-7"})
    claim = bench.claim_on("kept", "gpu-2")
    assert not driver.plugin.prepare(claim).error

    sim.plug(7)
    expect(node.offered, ALL)
    for index in (1, 2, 3, 4):
        sim.unplug(index)
    bench.expect_taints({f"gpu-{index}": {"missing"} for index in (1, 2, 3, 4)})
    sim.plug(1, minor=11)
    sim.plug(2, minor=12)
    sim.plug(3, new=True)
    bench.ask(Clear("gpu-4"))

    bench.expect_taints({})
    expect(node.offered, ALL - {"gpu-4"})
    expect(bench.needs_reboot, [])
    expect(lambda: node.devices()["gpu-3"]["attributes"]["uuid"]["string"], bench.gpu(3)["uuid"])
    expect(lambda: nodes_in_spec(node, claim), {"/dev/nvidia12": (195, 12)})
    pod = node.wait_running(bench.pod_on(1))
    assert (node.allocated(pod), own_nodes_in(node, pod)) == (["gpu-1"], {"/dev/nvidia11": (195, 11)})


def test_an_upgrade_of_the_nvidia_driver_is_followed_and_heals_nothing(node, bench):
    sim = bench.create(driver_version="570.86.15")
    driver = bench.start()
    claim = bench.claim_on("kept", "gpu-0")
    assert not driver.plugin.prepare(claim).error
    sim.xid(1, 48)
    bench.expect_taints({"gpu-1": {"xid=48"}})

    bench.label({"nvidia.com/gpu.deploy.dra-driver": "paused-for-driver-upgrade"})
    expect(lambda: bench.gpu(0)["clients"], [])
    expect(node.devices, {})
    sim.driver("unload")
    with pytest.raises(DriverError, match="cannot confirm"):
        bench.ask(Clear("gpu-1"))
    sim.driver("upgrade", "580.105.08")
    bench.label({"nvidia.com/gpu.deploy.dra-driver": "true"})

    expect(node.offered, ALL - {"gpu-1"})
    assert node.devices()["gpu-0"]["attributes"]["driverVersion"] == {"version": "580.105.8"}
    spec = eventually(lambda: [path.read_text() for path in node.cdi_dir.glob("*.json")])[0]
    assert "libcuda.so.580.105.08" in spec and "570.86.15" not in spec
    assert not bench.needs_reboot()
    assert "libcuda.so.580.105.08" in node.exec(
        node.wait_running(bench.pod_on(2)), "cat", "/proc/1/mountinfo"
    )


def test_nvml_failing_as_a_whole_never_evicts_resets_or_asks_for_a_reboot(node, bench):
    sim = bench.create()
    driver = bench.start(health={"auto-reset": True, "evict": EVICTING_KINDS})
    pod = node.wait_running(bench.pod_on(0))

    sim.fail("all", "nvmlDeviceGetFieldValues", "UNKNOWN")
    bench.expect_taints({name: {"unresponsive"} for name in ALL})
    sim.clear_failures()
    bench.expect_taints({})

    sim.driver("unload")
    expect(node.devices, {})
    expect(lambda: bench.metric("gpu_dra_nvml_up"), 0)
    assert not bench.faults() and not bench.needs_reboot()

    # The module is back and has the GPUs, yet NVML shows none.
    for index in range(8):
        sim.vanish(index)
    sim.driver("load")
    expect(bench.faults, {name: {"unresponsive"} for name in ALL})
    consistently(lambda: not bench.needs_reboot(), 0.5)
    assert "deletionTimestamp" not in node.get(pod)["metadata"] and not driver.log("resetting")


def test_a_reboot_is_asked_for_only_where_it_may_help(node, bench):
    sim = bench.create()
    sim.vanish(5, for_good=True)
    sim.vanish(6, for_good=True)
    sim.lose(7)
    driver = bench.start({"devices": [1, 5], "exclude": True})
    unseen = [bench.gpu(index)["pciBusId"] for index in (6, 7)]
    expect(bench.needs_reboot, unseen)

    sim.lose(1)
    sim.recovery_action(2, "reboot")
    sim.lose(3)
    expect(bench.needs_reboot, [*unseen, "gpu-2", "gpu-3"])
    sim.rebind(2, "vfio-pci")
    expect(bench.needs_reboot, [*unseen, "gpu-3"])
    assert "gpu-2" not in node.offered()

    driver.kill()
    sim.reboot()
    sim.vanish(3, for_good=True)
    bench.restart()
    expect(lambda: bench.faults()["gpu-3"], {"missing"})
    expect(node.offered, {"gpu-0", "gpu-2", "gpu-4", "gpu-7"})
    expect(bench.needs_reboot, [])
    consistently(lambda: not bench.needs_reboot(), 0.5)
