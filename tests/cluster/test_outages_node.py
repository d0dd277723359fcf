"""Trouble on the node itself: its disk, a signal at a bad time, a pod that goes without the kubelet."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from dra_driver.sim.control import Simulation
from tests.support.objects import DRIVER, mig_request
from tests.support.scenarios import QUICK, config, expect, gpu, on_demand, partitions
from tests.support.state import records, wait_said
from tests.support.waiting import consistently, eventually

RULES = config(on_demand("all", "3g.40gb"))
LOW, HIGH = "gpu-0-mig-3g40gb-9-0", "gpu-0-mig-3g40gb-9-4"
STATE = f"/var/lib/kubelet/plugins/{DRIVER}/gpu-dra"


@pytest.fixture
def sim(tmp_path):
    return Simulation.create(tmp_path / "gpus", "1xH100-80GB,1xT4")


@pytest.fixture
def small_disk(node):
    node.run("sh", "-c", f"mkdir -p {STATE} && mount -t tmpfs -o size=256k tmpfs {STATE}")
    yield
    node.run("umount", "--lazy", STATE)


@pytest.mark.parametrize(
    ("break_it", "mend_it", "cause"),
    [
        (f"! head -c 1000000 /dev/zero >{STATE}/filler", f"rm {STATE}/filler", "No space left on device"),
        (f"mount -o remount,ro {STATE}", f"mount -o remount,rw {STATE}", "Read-only file system"),
    ],
    ids=["full", "read-only"],
)
def test_a_disk_that_takes_no_writes_stops_new_claims_and_hides_no_fault(
    node, ns, driver, sim, small_disk, break_it, mend_it, cause
):
    running = driver(sim, RULES, QUICK)
    standing, new = (node.allocate(ns.claim(device), device) for device in (LOW, HIGH))
    first = running.plugin.prepare(standing)
    assert first.error == ""

    eventually(lambda: node.run("sh", "-c", break_it))
    sim.xid(1, 48)
    eventually(lambda: "gpu-1" not in node.offered())
    assert running.plugin.prepare(standing) == first
    with ThreadPoolExecutor(1) as thread:
        prepared = thread.submit(running.plugin.prepare, new)
        wait_said(running, cause)
        consistently(lambda: partitions(sim) == [("3g.40gb", 0)] and not prepared.done(), 0.5)
        node.run("sh", "-c", mend_it)
    assert prepared.result().error == ""
    assert partitions(sim) == [("3g.40gb", 0), ("3g.40gb", 4)]

    eventually(lambda: node.run("grep", "-r", "Xid 48", f"{STATE}/health"))
    assert [each.error for each in running.plugin.unprepare_all(standing, new)] == ["", ""]
    assert (partitions(sim), node.run("ls", f"{STATE}/claims").stdout) == ([], "")


def test_a_claim_can_end_on_a_full_disk(node, ns, driver, sim, small_disk):
    running = driver(sim, RULES, QUICK)
    claim = node.allocate(ns.claim("ends"), LOW)
    assert running.plugin.prepare(claim).error == ""
    assert node.run("sh", "-c", f"head -c 1000000 /dev/zero >{STATE}/filler", check=False).returncode

    assert running.plugin.unprepare(claim).error == ""

    assert (partitions(sim), node.run("ls", f"{STATE}/claims").stdout) == ([], "")


def test_sigterm_lets_a_prepare_finish_and_keeps_the_slices(node, ns, driver, tmp_path):
    sim = Simulation.create(tmp_path / "gpus", "1xH100-80GB", delays="realistic")
    running = driver(sim, RULES, QUICK)
    claim, offered = node.allocate(ns.claim("under-way"), LOW), node.offered()

    with ThreadPoolExecutor(1) as thread:
        prepared = thread.submit(running.plugin.prepare, claim)
        wait_said(running, "changing the GPU")
        assert running.stop() == 0

    assert prepared.result().error == ""
    events = [each["event"] for each in running.log()]
    assert events.index("stopping") < events.index("prepared")
    assert (partitions(sim), node.offered()) == ([("3g.40gb", 0)], offered)
    assert list((node.kubelet_dir / "plugins_registry").iterdir()) == []


def test_a_force_deleted_pod_keeps_its_partition_until_its_container_stops(node, ns, driver, sim):
    running = driver(sim, RULES, QUICK)
    pod = node.wait_running(ns.gpu_pod("forced", mig_request("3g.40gb")))
    (claim,) = node.claims(pod)

    node.pause("kubelet")
    node.delete(pod, grace=0)
    node.wait_gone(claim)
    successor = node.allocate(ns.claim("successor"), HIGH)
    with ThreadPoolExecutor(1) as thread:
        prepared = thread.submit(running.plugin.prepare, successor)
        consistently(lambda: not prepared.done() and gpu(sim)["destroyed"] == 0, 1.5)
        node.resume("kubelet")

    assert prepared.result().error == ""
    expect(lambda: records(running, claim), [])
    assert (partitions(sim), gpu(sim)["destroyed"]) == ([("3g.40gb", 4)], 1)
