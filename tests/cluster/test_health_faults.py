"""Each fault takes out its scope and no more, and clears on evidence alone."""

import pytest

from dra_driver.model.commands import Clear
from dra_driver.model.errors import DriverError
from tests.support.health_bench import Bench
from tests.support.objects import DRIVER, mig_request, request
from tests.support.scenarios import expect, on_demand, partitions, static, whole
from tests.support.waiting import consistently, eventually


@pytest.fixture
def bench(driver, ns, tmp_path):
    return Bench(driver, ns, tmp_path)


def test_each_fault_has_its_scope_and_its_cure_across_restarts(node, bench):
    sim = bench.create()
    bench.start(static({"3g.40gb": 2}, [0]), whole([1, 2, 3, 4, 5, 6, 7]))
    expect(lambda: len(node.offered()), 9)
    low, high = sorted(name for name in node.offered() if name.startswith("gpu-0-"))

    sim.xid(0, 95, start=4)
    sim.xid(1, 119)
    sim.recovery_action(1, "reset")
    sim.recovery_action(2, "reboot")
    sim.remap(3, "failed")
    sim.lose(4)
    sim.vanish(5)
    sim.fabric(6, "in-progress")
    sim.unavailable(7)
    taints = {
        high: {"xid=95"},
        "gpu-1": {"xid=119", "recovery-action=reset"},
        "gpu-2": {"recovery-action=reboot"},
        "gpu-3": {"row-remap-failed"},
        "gpu-4": {"gpu-lost", "xid=79"},
        "gpu-5": {"missing"},
        "gpu-6": {"fabric"},
        "gpu-7": {"unavailable"},
    }
    bench.expect_taints(taints)
    assert node.offered() == {low}
    expect(bench.needs_reboot, ["gpu-2", "gpu-4", "gpu-5"])
    for index in range(1, 8):
        with pytest.raises(DriverError, match="still reported"):
            bench.ask(Clear(str(index)))

    before = bench.slice_versions(), [gpu["faults"] for gpu in bench.status()]
    bench.restart()
    bench.expect_taints(taints, staying=0.7)
    assert (bench.slice_versions(), [gpu["faults"] for gpu in bench.status()]) == before

    for index in (0, 1, 2, 3, 4, 7):
        sim.reset(index)
    sim.fabric(6, "complete")
    for healed in ("gpu-1", "gpu-6", "gpu-7"):
        del taints[healed]
    expect(lambda: len(partitions(sim, 0)), 2)
    # That reset left no proof on gpu-0.
    expect(lambda: low in node.offered(), True)
    bench.expect_taints(taints, staying=0.7)
    assert "gpu-dra clear gpu-0" in bench.status()[0]["faults"][0]["clears"]

    bench.driver.kill()
    sim.reboot()
    bench.restart()
    bench.expect_taints({"gpu-3": {"row-remap-failed"}})
    expect(lambda: len(node.offered()), 8)
    expect(bench.needs_reboot, [])
    expect(lambda: {text[:5] for text in bench.node_events("GPURecovered")}, {f"gpu-{i}" for i in "0124567"})


def test_an_old_drivers_xid_clears_on_proof_or_the_admins_word(node, bench):
    sim = bench.create("8xA100-40GB", driver_version="550.54.15")
    driver = bench.start()
    for index, xid in enumerate((48, 48, 74)):
        sim.xid(index, xid)
    bench.expect_taints({"gpu-0": {"xid=48"}, "gpu-1": {"xid=48"}, "gpu-2": {"xid=74"}})
    expect(lambda: bench.metric("gpu_dra_xids_total"), 3)
    sim.remap(1, "pending")
    sim.remap(3, "pending")
    expect(lambda: len(bench.node_events("GPURemapPending")), 2)

    sim.reset(0)
    sim.reset(1)

    bench.expect_taints({"gpu-0": {"xid=48"}, "gpu-2": {"xid=74"}}, staying=0.7)
    table = driver.cli("status").stdout
    assert "double-bit ECC error" in table and "`gpu-dra clear gpu-0`" in table
    assert "gpu-3: a memory row remap is pending" in table
    assert "gpu-0" not in driver.cli("status", "2").stdout
    assert driver.cli("clear", bench.gpu(0)["uuid"]).stdout == "gpu-0 is cleared\n"
    bench.expect_taints({"gpu-2": {"xid=74"}})


def test_pods_start_beside_a_lost_gpu_and_a_hanging_one(node, ns, bench):
    sim = bench.create()
    bench.start(static({"7g.80gb": 1}, [0]), whole([1, 2, 3, 4, 5, 6, 7]), flags=["--nvml-timeout", "4"])
    expect(lambda: len(node.offered()), 8)

    def use_the_other_seven(name: str) -> None:
        pod = node.wait_running(ns.gpu_pod(name, request(count=6), mig_request("7g.80gb")))
        assert len(node.allocated(pod)) == 7 and "gpu-3" not in node.allocated(pod)
        node.remove(pod)

    sim.hang(3)
    bench.expect_taints({"gpu-3": {"unresponsive"}})
    use_the_other_seven("beside-a-hang")
    bench.driver.kill()
    bench.driver.start().wait_registered()
    use_the_other_seven("nvml-does-not-start")
    assert bench.taints() == {"gpu-3": {"unresponsive"}} and not bench.needs_reboot()

    sim.reset(3)
    bench.expect_taints({})
    bench.settle()
    sim.lose(3)
    bench.expect_taints({"gpu-3": {"gpu-lost", "xid=79"}})
    use_the_other_seven("beside-a-loss")
    bench.restart()
    use_the_other_seven("after-a-restart")
    assert bench.taints() == {"gpu-3": {"gpu-lost", "xid=79"}}
    assert not bench.node_events("GPURuleFailed")


def test_application_xids_change_nothing_and_a_missed_fatal_one_is_caught_up(node, bench):
    sim = bench.create()
    driver = bench.start()
    expect(lambda: len(node.offered()), 8)
    before = bench.slice_versions()

    for index, xid in enumerate((13, 31, 43, 94)):
        sim.xid(index, xid)
    expect(
        lambda: {each["xid"] for each in driver.log("an Xid that is no fault of the GPU")}, {13, 31, 43, 94}
    )
    consistently(lambda: bench.slice_versions() == before, 0.5)
    assert not bench.node_events()

    assert driver.stop() == 0
    sim.xid(4, 31)
    sim.xid(5, 120)
    # The log shows that this one has been cured since.
    sim.xid(6, 119)
    sim.recovery_action(6, "reset")
    sim.reset(6)
    bench.restart()
    bench.expect_taints({"gpu-5": {"xid=120"}})

    bench.ask(Clear("gpu-5"))
    bench.restart()
    bench.expect_taints({}, staying=0.5)


def test_a_storm_of_xids_costs_a_handful_of_writes(node, bench):
    sim = bench.create(driver_version="550.54.15")
    driver = bench.start()
    expect(lambda: len(node.offered()), 8)
    claim, writes = bench.claim_on("calm", "gpu-7"), len(driver.log("published"))

    for xid in range(200, 225):
        sim.xid(0, xid, count=20)
    prepared = driver.plugin.prepare(claim)
    for xid in range(225, 250):
        sim.xid(0, xid, count=20)

    assert not prepared.error
    expect(lambda: bench.metric("gpu_dra_xids_total", gpu="gpu-0"), 1000)
    eventually(lambda: any("Xid 249" in text for text in bench.node_events()))
    assert bench.taints() == {"gpu-0": {"xid=200"}}
    assert len(driver.log("published")) - writes <= 3
    assert len(bench.node_events()) <= 6


def test_a_partitions_fault_outlives_it_and_covers_what_overlaps(node, ns, bench):
    sim = bench.create()
    bench.start(on_demand([0], "1g.10gb", "3g.40gb", "7g.80gb"), whole([1, 2, 3, 4, 5, 6, 7]))
    pod = node.wait_running(ns.gpu_pod("victim", mig_request("3g.40gb")))
    assert partitions(sim) == [("3g.40gb", 4)]

    sim.xid(0, 48, start=4)
    eventually(bench.taints)
    node.remove(pod)
    expect(lambda: partitions(sim), [])

    def offered() -> set[tuple[str, str]]:
        """Profile and start."""
        return {tuple(name.split("-")[3::2]) for name in node.offered() if name.startswith("gpu-0")}

    spared = {("3g40gb", "0"), *(("1g10gb", start) for start in "0123")}
    expect(offered, spared)
    bench.restart()
    consistently(lambda: offered() == spared, 0.5)
    node.wait_running(ns.gpu_pod("next", mig_request("3g.40gb")))
    assert partitions(sim) == [("3g.40gb", 0)]


def test_a_pod_the_node_and_the_metrics_hear_of_a_fault_and_its_end(node, ns, bench):
    sim = bench.create()
    driver = bench.start()
    shown = bench.gpu(2)
    pod = node.wait_running(ns.pod("trainer", ns.claim("x", request(where={"uuid": shown["uuid"]}))))

    def health() -> str:
        container = node.get(pod)["status"]["containerStatuses"][0]
        return container["allocatedResourcesStatus"][0]["resources"][0]["health"]

    expect(health, "Healthy")
    sim.recovery_action(2, "drain-p2p")

    expect(health, "Unhealthy")
    message = node.wait_event(pod, "GPUFault")
    assert all(part in message for part in ("drain-p2p", shown["serial"], shown["pciBusId"]))
    expect(lambda: bench.node_events("GPUFault"), [message])
    (device,) = bench.status()[2]["devices"]
    assert (device["healthy"], device["pods"]) == (False, [f"{ns.name}/trainer"])
    assert bench.metric("gpu_dra_gpu_healthy") == 7
    assert bench.metric("gpu_dra_gpu_fault", gpu="gpu-2", kind="recovery-action", code="drain-p2p") == 1
    assert bench.metric("gpu_dra_pod_device", pod_name="trainer", UUID=shown["uuid"]) == 1

    sim.recovery_action(2, "none")

    expect(health, "Healthy")
    assert shown["serial"] in node.wait_event(pod, "GPURecovered")
    assert bench.metric("gpu_dra_gpu_healthy") == 8
    assert [len(driver.log(line)) for line in ("fault", "fault cleared")] == [1, 1]
    assert node.get(pod)["status"]["containerStatuses"][0]["restartCount"] == 0


def test_settings_choose_what_is_fatal_what_evicts_and_who_may_prepare(node, bench):
    sim = bench.create()
    health = {"ignored-xids": [62], "fatal-xids": [13], "evict": ["uncontained-memory-error"]}
    env = {
        "DP_DISABLE_HEALTHCHECKS": "48,94",
        "DP_ENABLE_HEALTHCHECKS": "94",
        "ADDITIONAL_XIDS_TO_IGNORE": "46",
    }
    driver = bench.start(health=health, env=env)
    evicted, spared = map(node.wait_running, [bench.pod_on(0), bench.pod_on(1)])

    for index, xid in ((2, 62), (3, 48), (4, 46), (5, 94), (1, 13), (0, 95)):
        sim.xid(index, xid)

    bench.expect_taints({"gpu-0": {"xid=95!"}, "gpu-1": {"xid=13"}, "gpu-5": {"xid=94"}})
    node.wait_gone(evicted)
    assert "deletionTimestamp" not in node.get(spared)["metadata"]

    def refusal(name: str, **fields: object) -> str:
        return driver.plugin.prepare(bench.claim_on(name, "gpu-5", **fields)).error

    assert "gpu-5 is faulty: Xid 94" in refusal("plain")
    assert "Xid 94" in refusal("other", tolerations=[{"key": f"{DRIVER}/xid", "value": "13"}])
    assert not refusal("admin", adminAccess=True)
    assert not refusal("tolerant", tolerations=[{"key": f"{DRIVER}/xid", "operator": "Exists"}])

    bench.ask(Clear("5"))
    driver.env = {"DP_DISABLE_HEALTHCHECKS": "all", "DP_ENABLE_HEALTHCHECKS": "110"}
    sim.reboot()
    bench.restart()
    sim.recovery_action(3, "reboot")
    sim.xid(4, 119)
    sim.xid(6, 110)
    bench.expect_taints({"gpu-6": {"xid=110"}}, staying=0.5)


def test_a_gpu_that_keeps_failing_is_held_out_for_longer(node, bench):
    sim = bench.create()
    driver = bench.start(health={"hold-out-seconds": 0.25})

    for failures in (1, 2, 3):
        sim.recovery_action(0, "reset")
        expect(bench.faults, {"gpu-0": {"recovery-action"}})
        sim.reset(0)
        expect(lambda: len(bench.node_events("GPURecovered")), failures)

    held = [each["reason"] for each in driver.log("fault") if each["kind"] == "hold-out"]
    assert [reason.partition("held out for ")[2] for reason in held] == ["0.25 s", "1 s"]

    driver.configure({"version": "v1", "health": {"hold-out-seconds": 600}})
    bench.restart()
    sim.recovery_action(0, "reset")
    expect(bench.faults, {"gpu-0": {"recovery-action"}})
    sim.reset(0)
    bench.expect_taints({"gpu-0": {"hold-out"}})
    bench.ask(Clear("gpu-0"))
    bench.expect_taints({})
