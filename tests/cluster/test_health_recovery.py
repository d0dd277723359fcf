"""Resets, by the driver and by the admin, and the commands around them."""

import stat

import pytest

from dra_driver.model.commands import SOCKET_NAME, STATE_FOLDER, Cordon, Detach, Reset
from tests.support import objects
from tests.support.health_bench import Bench, daemon_set
from tests.support.objects import mig_request
from tests.support.scenarios import expect, partitions, static, whole
from tests.support.waiting import consistently, eventually

DCGM = "nvidia.com/gpu.deploy.dcgm-exporter-dra"


@pytest.fixture
def bench(driver, ns, tmp_path):
    return Bench(driver, ns, tmp_path)


def test_auto_reset_heals_idle_gpus_and_waits_for_a_busy_one(node, ns, bench):
    sim = bench.create(persistence=True)
    bench.start(static({"3g.40gb": 1, "1g.10gb": 2}, [0]), whole([*range(1, 8)]), health={"auto-reset": True})
    layout, busy = partitions(sim), node.wait_running(bench.pod_on(1))
    assert len(layout) == 3
    expect(lambda: len(node.offered()), 10)

    sim.xid(1, 119)
    sim.recovery_action(0, "reset")
    sim.unavailable(2)

    expect(lambda: len(bench.driver.log("the reset worked")), 2)
    bench.expect_taints({"gpu-1": {"xid=119"}})
    node.wait_running(ns.gpu_pod("served", mig_request("3g.40gb")))
    assert partitions(sim) == layout
    assert [bench.gpu(index)["resets"] for index in range(4)] == [1, 0, 1, 0]

    # The fault keeps this claim from being prepared, so it must not count.
    claim = bench.claim_on("refused", "gpu-1")
    assert "is faulty" in bench.driver.plugin.prepare(claim).error
    node.remove(busy)
    bench.expect_taints({})
    assert bench.gpu(1)["resets"] == 1
    assert all(each["persistence"] for each in sim.show()["gpus"])
    assert not bench.driver.log("the reset failed")


def test_a_reset_names_an_outside_holder_and_backs_off(node, bench):
    sim = bench.create(persistence=True)
    driver = bench.start(health={"auto-reset": True})

    with sim.attach(4, name="nv-hostengine") as pid:
        sim.recovery_action(4, "reset")
        (message,) = eventually(lambda: bench.node_events("GPUResetFailed"))
        assert f"nv-hostengine (pid {pid})" in message
        consistently(lambda: len(driver.log("resetting")) == 1, 1)
        assert (bench.gpu(4)["resets"], bench.gpu(4)["persistence"]) == (0, True)
        assert bench.metric("gpu_dra_gpu_reset_failed", gpu="gpu-4") == 1
        bench.ask(Cordon("4"))  # so that the next attempt cannot meet the admin's
        failed = driver.cli("reset", "4", check=False)
        assert failed.returncode and "nv-hostengine" in failed.stderr

    assert driver.cli("reset", "gpu-4").stdout == "gpu-4 has been reset\n"
    bench.expect_taints({"gpu-4": {"cordoned"}})


def test_an_ordered_reset_waits_for_claims_and_keeps_a_layout_made_by_hand(node, ns, bench):
    sim = bench.create("8xA100-40GB")
    sim.mig(0, True)
    sim.partition(0, "2g.10gb", 2)
    driver = bench.start()
    pod = node.wait_running(ns.gpu_pod("job", mig_request("2g.10gb")))
    (device,) = node.allocated(pod)
    assert not driver.plugin.prepare(bench.claim_on("monitor", device, adminAccess=True)).error

    waiting = driver.cli("reset", device, "--timeout", "0", check=False)
    assert waiting.returncode and f"claims to end: {ns.name}/job" in waiting.stderr
    bench.expect_taints({device: {"resetting"}})
    bench.ask(Reset("0", cancel=True))
    bench.expect_taints({})
    assert bench.gpu(0)["resets"] == 0

    bench.ask(Reset("0"))
    node.remove(pod)

    expect(lambda: len(driver.log("the reset worked")), 1)
    assert (bench.gpu(0)["resets"], partitions(sim)) == (1, [("2g.10gb", 2)])
    expect(lambda: device in node.offered(), True)


def test_a_kill_in_a_reset_leaves_dcgm_persistence_and_the_layout_as_they_were(node, ns, bench, tmp_path):
    sim = bench.create(persistence=True)
    driver = bench.start(static({"7g.80gb": 1}, [0]), whole([*range(1, 8)]), health={"pause-dcgm": True})
    bench.label({DCGM: "true"})
    everything = ns.template("dcgm", mig_request("7g.80gb", adminAccess=True))
    ns.apply(daemon_set(objects.pod("dcgm", everything, nodeSelector={DCGM: "true"}), {"app": "dcgm"}))
    node.wait_running(eventually(lambda: node.list("Pod", ns.name))[0])

    # An nvidia-smi that does not return from a reset until it is let go.
    smi, stuck, go = sim.host / "usr/bin/nvidia-smi", tmp_path / "stuck", tmp_path / "go"
    real = smi.rename(smi.with_name("real-smi"))
    wait = f"touch {stuck}; for _ in $(seq 600); do [ -e {go} ] || sleep 0.1; done"
    smi.write_text(f'#!/bin/sh\n{real} "$@" || exit\nif [ "$1" = -r ]; then {wait}; fi\n')
    smi.chmod(0o755)

    def label() -> str:
        return node.get("Node", node.name)["metadata"]["labels"][DCGM]

    bench.ask(Reset("0"))
    eventually(stuck.exists)
    driver.kill()
    assert (label(), bench.gpu(0)["persistence"], partitions(sim)) == ("paused-for-gpu-reset", False, [])
    assert all(pod["status"]["phase"] != "Running" for pod in node.list("Pod", ns.name))
    go.touch()
    driver.start().wait_registered()

    expect(lambda: len(driver.log("the reset worked")), 1)
    assert (label(), bench.gpu(0)["persistence"], partitions(sim)) == ("true", True, [("7g.80gb", 0)])
    expect(lambda: len(node.offered()), 8)


def test_the_admin_can_cordon_a_gpu_and_reset_it_with_nvidia_smi(node, bench):
    sim = bench.create()
    driver = bench.start()
    assert stat.S_IMODE((driver.plugin_dir / STATE_FOLDER / SOCKET_NAME).stat().st_mode) == 0o600
    assert "gpu-0, gpu-1" in driver.cli("cordon", "gpu-8", check=False).stderr
    driver.cli("cordon", "6", "--reason", "new fan")
    sim.recovery_action(3, "reset")
    bench.restart()
    bench.expect_taints({"gpu-3": {"recovery-action=reset"}, "gpu-6": {"cordoned"}})
    assert "new fan" in bench.status()[6]["devices"][0]["why"]
    reset = sim.host / "usr/bin/nvidia-smi", "-r", "-i", "3"
    assert node.run(*reset, check=False).returncode == 255

    driver.cli("detach")
    node.run(*reset)
    sim.xid(5, 62)

    # The kernel's log is still read, and a plain GPU is still served.
    bench.expect_taints({"gpu-3": {"recovery-action=reset"}, "gpu-5": {"xid=62"}, "gpu-6": {"cordoned"}})
    assert not driver.plugin.prepare(bench.claim_on("meanwhile", "gpu-0")).error
    bench.ask(Detach(0))
    driver.cli("uncordon", "gpu-6")
    bench.expect_taints({"gpu-5": {"xid=62"}})
    expect(lambda: [text[:5] for text in bench.node_events("GPUUncordoned")], ["gpu-6"])
