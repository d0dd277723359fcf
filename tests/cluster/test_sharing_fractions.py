"""Several claims on one device, through consumable capacity."""

import pytest

from dra_driver.sim.control import Simulation
from dra_driver.sim.host.elf import shared_object
from tests.support.namespace import Namespace
from tests.support.objects import request
from tests.support.scenarios import QUICK, config, expect, gpu, gpu_status, static, whole
from tests.support.sharing import (
    ALPHA,
    AS_NEW,
    EXAMPLES,
    cuda_env,
    daemon_pid,
    daemons,
    fraction,
    leftovers,
    mps,
    mps_flags,
    run_example,
    settings,
    share,
    shared_config,
    shown,
    time_slicing,
    wait_shared,
)
from tests.support.waiting import consistently, eventually

pytestmark = pytest.mark.gates("DRAConsumableCapacity")

LIMITS = {
    "none": {},
    "mps": {
        "CUDA_MPS_PIPE_DIRECTORY": "/tmp/nvidia-mps",
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "25",
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=18432M",
    },
    "hami-core": {
        "CUDA_DEVICE_MEMORY_LIMIT": "18432m",
        "CUDA_DEVICE_MEMORY_LIMIT_0": "18432m",
        "CUDA_DEVICE_SM_LIMIT": "25",
        "CUDA_DEVICE_SM_LIMIT_0": "25",
        "CUDA_DEVICE_MEMORY_SHARED_CACHE": "/usr/local/vgpu/cache/0.cache",
    },
}
# Each succeeds only if the container has what its enforcer needs. The cache must be the claim's own.
EQUIPPED = {
    "none": "test -c /dev/nvidia0",
    "mps": "test -S /tmp/nvidia-mps/control && grep -q 'shm /dev/shm tmpfs' /proc/mounts",
    "hami-core": "test -s $(cat /etc/ld.so.preload) && mkdir $CUDA_DEVICE_MEMORY_SHARED_CACHE",
}


@pytest.fixture
def sim(tmp_path):
    return Simulation.create(tmp_path / "gpus", "1xH100-80GB")


@pytest.mark.parametrize("enforcer", LIMITS)
def test_four_pods_of_two_namespaces_share_a_gpu_and_a_fifth_waits(node, ns, driver, sim, tmp_path, enforcer):
    library = tmp_path / "libvgpu.so"
    library.write_bytes(shared_object("libvgpu.so"))
    choice = {"enforcer": enforcer} | ({"hami-core-library": str(library)} if enforcer == "hami-core" else {})
    running = driver(sim, shared_config(**choice), [*ALPHA, *mps_flags(node)])
    wait_shared(node, "gpu-0")
    script = f"env | grep CUDA_; {EQUIPPED[enforcer]} && echo equipped=yes; trap exit TERM; sleep 999 & wait"

    def start(namespace, name):
        return namespace.gpu_pod(name, fraction("18Gi", 25), command=["sh", "-c", script])

    def expect_limits(pod):
        node.wait_running(pod, 60)
        expected = LIMITS[enforcer] | {"equipped": "yes"}
        expect(lambda: dict(line.split("=", 1) for line in node.logs(pod).splitlines()), expected)

    pods = [start(namespace, name) for namespace in (ns, Namespace(node)) for name in ("a", "b")]
    for pod in pods:
        expect_limits(pod)
    fifth = start(ns, "fifth")
    node.wait_unschedulable(fifth)
    assert shown(node, pods[0])["limits"] == {"memory": "18Gi", "cores": "25"}
    helpers = [pod["metadata"]["name"] for pod in daemons(node)]
    pids = [daemon_pid(running, name) for name in helpers]
    assert len(helpers) == (enforcer == "mps")

    node.remove(pods[0])

    expect_limits(fifth)
    assert [daemon_pid(running, name) for name in helpers] == pids
    assert settings(sim) == (("EXCLUSIVE_PROCESS", 0) if helpers else AS_NEW)
    node.remove(fifth, *pods[1:])
    expect(lambda: (leftovers(node, running), settings(sim)), ([], AS_NEW))


def test_the_examples_share_a_gpu_and_its_fault_reaches_every_sharer(node, ns, driver, sim):
    driver(sim, EXAMPLES / "config.yaml", ALPHA)
    wait_shared(node, "gpu-0")
    booked = {
        "fraction": {"memory": "4Gi", "cores": "25"},
        "from-device-plugin": {"memory": "20224Mi"},
        "from-hami": {"memory": "3Gi", "cores": "30"},
        "from-gpu-manager": {"memory": "4Gi", "cores": "30"},
    }
    pods = [pod for name in booked for pod in run_example(node, ns, name)]
    assert [shown(node, pod)["limits"] for pod in pods] == list(booked.values())
    assert cuda_env(node, pods[0]) == {}

    sim.recovery_action(0, "reset")

    for pod in pods:
        assert "gpu-0" in node.wait_event(pod, "GPUFault")
    expect(node.offered, set())
    late = ns.gpu_pod("late", fraction("1Gi"))
    node.wait_unschedulable(late)
    assert node.allocated(late) == []


@pytest.mark.slow
def test_a_change_of_shared_waits_for_the_claims_of_the_old_form(node, ns, driver, sim):
    running = driver(sim, config(whole()), ALPHA)
    owner = node.wait_running(ns.gpu_pod("owner"))

    running.configure(shared_config())

    expect(node.devices, {})
    sharer = ns.gpu_pod("sharer", fraction("1Gi"))
    node.wait_unschedulable(sharer)
    eventually(lambda: "once it is idle" in str(gpu_status(running)))
    node.remove(owner)
    node.wait_running(sharer)
    # A claim that names no amount still means the whole GPU.
    exclusive = ns.gpu_pod("exclusive")
    node.wait_unschedulable(exclusive)

    running.configure(config(whole()))

    expect(node.devices, {})
    consistently(lambda: not node.devices() and not node.allocated(exclusive), 3)
    node.remove(sharer)
    node.wait_running(exclusive)
    assert "allowMultipleAllocations" not in node.devices()["gpu-0"]


def test_prepare_refuses_what_would_harm_the_sharers_or_escape_the_enforcer(node, ns, driver, tmp_path):
    sim = Simulation.create(tmp_path / "gpus", "2xH100-80GB")
    library, partition = tmp_path / "libvgpu.so", "gpu-1-mig-7g80gb-0-0"
    rules = whole([0]) | {"shared": True}, static({"7g.80gb": 1}, [1]) | {"shared": True}
    choice = {"enforcer": "hami-core", "hami-core-library": str(library)}
    running = driver(sim, shared_config(*rules, **choice), ALPHA)
    wait_shared(node, "gpu-0", partition)
    assert [len(each["spec"]["devices"]) for each in node.slices()] == [1, 1]

    def prepare(name, *results, **devices):
        claim = ns.claim(name, request(count=len(results)), **devices)
        return running.plugin.prepare(node.allocate(claim, *results))

    assert "libvgpu.so is not on this node" in prepare("missing", share("gpu-0", "1Gi")).error
    library.write_bytes(shared_object("libvgpu.so")[:80])
    assert "libvgpu.so cannot be loaded" in prepare("damaged", share("gpu-0", "1Gi")).error
    library.write_bytes(shared_object("libvgpu.so"))
    assert "cannot limit a partition" in prepare("partition", share(partition, "1Gi")).error
    assert leftovers(node, running) == list(node.cdi_dir.iterdir()) == []

    twice = prepare("twice", share("gpu-0", "30Gi", 40), share("gpu-0", "30Gi", 40))
    assert len({device.cdi_device_ids[0] for device in twice.devices}) == 2, twice.error
    assert "CUDA_DEVICE_MEMORY_LIMIT_0=61440m" in next(node.cdi_dir.iterdir()).read_text()
    assert "no room for 20Gi of memory" in prepare("memory", share("gpu-0", "20Gi")).error
    assert "no room for 21 of cores" in prepare("cores", share("gpu-0", "1Gi", 21)).error
    assert "still held by claim" in prepare("whole", "gpu-0").error
    for name, setting in (("slice", time_slicing("Long")), ("mps", mps())):
        assert "one sharer cannot set this" in prepare(name, share("gpu-0", "1Gi"), config=[setting]).error
    assert prepare("fits", share("gpu-0", "1Gi", 20)).error == ""
    assert settings(sim) == AS_NEW


@pytest.mark.slow
def test_nvidias_numbered_shares_need_the_flag_on_this_release(node, ns, driver, sim):
    running = driver(sim, flags=[*QUICK, "--consumable-shares", "2"])
    expect(node.offered, {"gpu-0"})
    assert "allowMultipleAllocations" not in node.devices()["gpu-0"]
    assert running.output().count("accept that with --allow-alpha-sharing") == 1

    running.stop()
    running.flags.append("--allow-alpha-sharing")
    running.start().wait_ready()

    wait_shared(node, "gpu-0")
    pods = [node.wait_running(pod) for pod in [ns.gpu_pod("a"), ns.gpu_pod("b")]]
    node.wait_unschedulable(ns.gpu_pod("third"))
    assert shown(node, pods[0]) == {"uuid": gpu(sim)["uuid"], "limits": {"shares": "1"}, "enforcer": "none"}
