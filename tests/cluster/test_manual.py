"""The manual's commands on the real node, as they are written but for their placeholders."""

import os
import re
import shutil

import pytest
import yaml

from dra_driver.sim.control import Simulation
from tests.support import manual, objects
from tests.support.driver import GPU_DRA
from tests.support.release import PATIENCE, Release
from tests.support.release import release as release
from tests.support.scenarios import QUICK, config, gpu, partitions, static
from tests.support.waiting import eventually

SIMULATION = "/var/lib/gpu-dra-simulation"


@pytest.fixture
def shell(node):
    def run(command, tools="", **placeholders):
        __tracebackhide__ = True
        for word, value in {"NODE": node.name, **placeholders}.items():
            command = re.sub(rf"\b{word}\b", value, command)
        path = ":".join(filter(None, (str(tools), str(GPU_DRA.parent), os.environ["PATH"])))
        # The node's image is `gpu-dra`, which is short for `library/gpu-dra`.
        environment = {"PATH": path, "REGISTRY": "library"}
        script = f"cd {manual.REPOSITORY}; {command}"
        return node.run("bash", "-o", "pipefail", "-ec", script, env=environment, timeout=2 * PATIENCE).stdout

    return run


@pytest.mark.slow
def test_install_canary_upgrade_and_uninstall(node, release, shell):
    build, install, label, status = manual.commands("install", "Install")
    assert {build, install} <= set(manual.commands("README", "gpu-dra"))
    assert [each.split() for each in manual.commands("migration", "Moving out")][1:] == [
        each.split() for each in manual.commands("install", "Uninstall")
    ][1:]

    shell(install)
    shell(label)
    first = release.wait_ready()
    assert "DEVICE" in shell(status)

    for command in manual.commands("install", "A canary"):
        shell(command)
    canary = Release(node, release.folder, "canary")
    canary.wait_ready()
    canary.helm("uninstall", "canary")
    eventually(lambda: not canary.pods(), PATIENCE)

    shell(*manual.commands("install", "Upgrade"), TAG="next")
    second = release.wait_ready(other_than=first)
    assert second["spec"]["containers"][0]["image"] == "library/gpu-dra:next"

    for command in manual.commands("install", "Uninstall"):
        shell(command, POD=second["metadata"]["name"])
    eventually(lambda: not release.pods() and not node.list("DeviceClass"), PATIENCE)


def test_trying_it_without_gpus_and_tending_a_node(node, release, shell):
    install, apply, lose = manual.commands("install", "Without GPUs")
    # The node has this machine's /var/lib, which a test must not write to.
    shell(f"{install} --set simulate.path={release.folder}/gpus")
    pod = release.wait_ready()["metadata"]["name"]
    eventually(lambda: node.offered() >= {"gpu-0", "gpu-2"})

    in_pod, on_node = manual.commands("operations", "Checking a node")
    assert "failure" not in shell(in_pod)
    on_node = on_node.removeprefix("sudo ").partition("#")[0]
    assert "failure" not in shell(f"{on_node} --simulate {release.sim.folder}", FILE=str(node.kubeconfig))
    for command in manual.commands("operations", "A node's commands"):
        assert "gpu-2" in shell(command)
    assert gpu(release.sim, 2)["resets"] == 1
    (logs,) = manual.commands("operations", "Logs")
    assert '"gpu":"gpu-2"' in shell(logs if shutil.which("jq") else logs.partition("|")[0], POD=pod)

    shell(apply)
    eventually(lambda: node.allocated(node.get("Pod", "whole-gpu", "default")))
    assert "default/whole-gpu" in shell(*manual.commands("operations", "The fleet"))

    shell(lose.replace(SIMULATION, str(release.sim.folder)))
    eventually(lambda: "gpu-0" not in node.offered())


def test_resetting_a_gpu_by_hand(node, driver, shell, tmp_path):
    sim = Simulation.create(tmp_path / "gpus", "1xH100-80GB", persistence=True)
    driver(sim, config(static({"3g.40gb": 2})), QUICK)
    offered = eventually(lambda: len(found := node.offered()) == 2 and found)
    sim.recovery_action(0, "reset")
    eventually(lambda: not node.offered())

    for command in manual.commands("health", "When a GPU is out"):
        shell(command.replace("GPU-…", gpu(sim)["uuid"]), tools=sim.host / "usr/bin")

    eventually(lambda: node.offered() == offered)
    assert (gpu(sim)["resets"], len(partitions(sim))) == (1, 2)


@pytest.mark.gates("DRAConsumableCapacity")
def test_the_api_server_keeps_the_request_for_a_fraction(ns):
    requests = yaml.safe_load(manual.section("sharing", "Fractions", "yaml")[1].text)["requests"]

    stored = ns.apply(objects.claim("example", *requests))["spec"]["devices"]["requests"]

    assert stored[0]["exactly"]["capacity"] == requests[0]["exactly"]["capacity"]


@pytest.mark.slow
def test_the_scenario_for_developers_passes(node, ns, driver, tmp_path):
    (example,) = manual.section("development", "Writing a scenario", "python")
    exec(example.text, defined := {})

    defined["test_a_second_pod_waits_for_the_only_partition"](node, ns, driver, tmp_path)

    assert [pod["metadata"]["name"] for pod in node.list("Pod", ns.name)] == ["second"]
