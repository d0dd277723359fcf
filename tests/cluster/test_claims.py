"""Prepare and unprepare, for every shape of claim."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from dra_driver.sim.control import Simulation
from tests.support import objects
from tests.support.objects import first_available, mig_request, parameters, request
from tests.support.scenarios import (
    QUICK,
    RESTARTABLE,
    config,
    expect,
    gpu,
    nodes_in_spec,
    nodes_of,
    on_demand,
    own_nodes_in,
    partitions,
    restart_container,
)
from tests.support.waiting import consistently, eventually


@pytest.fixture
def sim(tmp_path):
    return Simulation.create(tmp_path / "gpus", "4xH100-80GB")


def container_ids(node, pod):
    return [each["containerID"] for each in node.get(pod)["status"]["containerStatuses"]]


def test_pods_outlive_a_kubelet_restart_a_kill_and_a_reboot(node, ns, driver, sim):
    running = driver(sim, flags=QUICK)
    first = node.wait_running(ns.gpu_pod("first", request(where={"index": 1}), command=RESTARTABLE))
    started = container_ids(node, first)

    node.restart_kubelet()
    expect(lambda: len(node.offered()), 4)
    node.wait_running(ns.gpu_pod("second"))
    running.kill()
    running.start().wait_ready()
    node.wait_running(ns.gpu_pod("third"))
    assert container_ids(node, first) == started

    running.kill()
    sim.reboot(minors=[1, 3, 0, 2], indexes=[3, 2, 1, 0])
    for spec in node.cdi_dir.iterdir():
        spec.unlink()
    running.start().wait_ready()
    restart_container(node, first)

    assert own_nodes_in(node, first) == nodes_of(sim, 1) == {"/dev/nvidia3": (195, 3)}
    expect(lambda: node.devices()["gpu-1"]["attributes"]["minor"], {"int": 3})
    assert node.devices()["gpu-1"]["attributes"]["uuid"] == {"string": gpu(sim, 1)["uuid"]}


def test_each_container_gets_the_devices_of_its_own_request(node, ns, driver, sim):
    driver(sim)
    fallback = first_available("one", mig_request("1g.10gb", "small"), request("large", where={"index": 3}))
    pod = objects.pod("split", ns.template("gpus", request("two", count=2), fallback))
    (main,) = pod["spec"]["containers"]
    pod["spec"]["containers"] = [
        main | {"name": name, "resources": {"claims": [{"name": "gpus", "request": name}]}}
        for name in ("two", "one")
    ]
    extended = ns.pod(
        "extended", limits={"nvidia.com/gpu": 1}, schedulingGates=[{"name": "example.com/later"}]
    )

    pod = node.wait_running(ns.apply(pod))
    node.patch(extended, {"spec": {"schedulingGates": None}})

    assert own_nodes_in(node, pod, "two") == nodes_of(sim, 0) | nodes_of(sim, 1)
    assert own_nodes_in(node, pod, "one") == nodes_of(sim, 3)
    assert own_nodes_in(node, node.wait_running(extended)) == nodes_of(sim, 2)


def test_a_shared_claim_keeps_its_partition_while_any_container_runs(node, ns, driver, sim):
    running = driver(sim, config(on_demand([0], "3g.40gb")), QUICK)
    claim = ns.claim("shared", mig_request("3g.40gb"))
    first = node.wait_running(ns.pod("first", claim))
    second = node.wait_running(ns.pod("second", claim, command=RESTARTABLE))
    assert own_nodes_in(node, first) == own_nodes_in(node, second)
    watcher = request(
        allocationMode="All", adminAccess=True, cel="device.attributes['gpu.nvidia.com'].index > 0"
    )
    monitor = node.wait_running(ns.gpu_pod("monitor", watcher))
    watched = node.wait_running(ns.gpu_pod("watched"))
    assert own_nodes_in(node, watched).keys() < own_nodes_in(node, monitor).keys()

    node.remove(first, monitor)
    assert running.plugin.unprepare(claim).error == ""

    consistently(lambda: partitions(sim) == [("3g.40gb", 4)])
    restart_container(node, second)
    assert own_nodes_in(node, second) == nodes_of(sim, 0, 4)
    node.remove(second)
    expect(lambda: partitions(sim), [])


def test_a_force_deleted_pod_keeps_its_partition_until_its_container_ends(node, ns, driver, sim):
    running = driver(sim, config(on_demand([0], "7g.80gb")), QUICK)
    pod = node.wait_running(ns.gpu_pod("stuck", mig_request("7g.80gb")))
    (claim,) = node.claims(pod)

    node.pause("kubelet")
    node.delete(pod, grace=0)
    node.wait_gone(claim)
    assert running.plugin.unprepare(claim).error == ""
    consistently(lambda: partitions(sim) == [("7g.80gb", 0)], 1.5)
    node.resume("kubelet")

    expect(lambda: partitions(sim), [])


def test_calls_are_idempotent_and_fail_only_their_own_claim(node, ns, driver, sim):
    plugin = driver(sim).plugin
    foreign = {"driver": "nic.example.com", "device": "nic-0"}
    good = node.allocate(ns.claim("good"), "gpu-0", foreign)
    unknown = parameters({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "VfioDeviceConfig"})
    unsupported = node.allocate(ns.claim("unsupported", config=[unknown]), "gpu-1")
    absent = node.allocate(ns.claim("absent"), "gpu-2-mig-1g10gb-19-0")
    replaced = good | {"metadata": good["metadata"] | {"uid": "00000000-0000-0000-0000-000000000000"}}
    climbing = good | {"metadata": good["metadata"] | {"uid": "../../escape"}}

    first, *refused = plugin.prepare_all(good, unsupported, absent, ns.claim("pending"), replaced, climbing)

    uid = good["metadata"]["uid"]
    assert [(list(d.request_names), d.device_name, list(d.cdi_device_ids)) for d in first.devices] == [
        (["gpu"], "gpu-0", [f"k8s.gpu.nvidia.com/claim={uid}-gpu-0"])
    ]
    causes = ["VfioDeviceConfig", "no longer a device", "not allocated", "no longer exists", "not the UID"]
    assert [cause in each.error for cause, each in zip(causes, refused, strict=True)] == [True] * 5, refused
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(plugin.prepare, [good] * 4)) == [first] * 4

    rival = node.allocate(ns.claim("rival"), "gpu-0")
    assert plugin.prepare(rival).error == f"gpu-0 is still held by claim {ns.name}/good"
    assert [each.error for each in plugin.unprepare_all(good, unsupported, rival)] == [""] * 3
    assert plugin.unprepare(good).error == ""
    assert list(node.cdi_dir.iterdir()) == []
    assert plugin.prepare(rival).error == ""


def test_a_claim_that_is_allocated_anew_gets_its_new_device(node, ns, driver, sim):
    plugin = driver(sim).plugin
    claim = node.allocate(ns.claim("moved"), "gpu-0")
    assert plugin.prepare(claim).error == ""

    node.patch(claim, {"status": {"allocation": None}}, "status")
    claim = node.allocate(claim, "gpu-1")

    assert [each.device_name for each in plugin.prepare(claim).devices] == ["gpu-1"]
    assert nodes_in_spec(node, claim) == nodes_of(sim, 1)


def test_a_transient_refusal_is_retried_while_other_gpus_are_served(node, ns, driver, sim):
    running = driver(sim, config(on_demand()))
    slow = node.allocate(ns.claim("slow", mig_request("1g.10gb")), "gpu-0-mig-1g10gb-19-6")
    other = node.allocate(ns.claim("other", mig_request("1g.10gb")), "gpu-1-mig-1g10gb-19-6")
    sim.fail(0, "nvmlDeviceCreateGpuInstanceWithPlacement", 19)

    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(running.plugin.prepare, slow)
        eventually(lambda: len(running.log("changing the GPU")) >= 2)
        assert running.plugin.prepare(other).error == ""
        assert not waiting.done()
        sim.clear_failures()
        assert waiting.result().error == ""

    assert partitions(sim, 0) == partitions(sim, 1) == [("1g.10gb", 6)]
