"""`make demo`: simulated GPUs on a real one-node cluster, one of which fails and returns by itself."""

import json
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console
from rich.markup import escape
from rich.table import Table

from tests.support import cleanup, objects
from tests.support.api import Object
from tests.support.driver import GPU_DRA, Driver
from tests.support.machine import missing_requirements
from tests.support.namespace import Namespace
from tests.support.node import Node
from tests.support.waiting import eventually

GPUS = "3xH100-80GB"
CONFIG = """\
version: v1
mig-configs:
  current:
  - devices: [0, 1]
    mig-enabled: false
  - devices: [2]
    mig-enabled: true
    mig-devices: {3g.40gb: 1, 2g.20gb: 1, 1g.10gb: 2}
"""

console = Console(highlight=False)


def main() -> None:
    missing = missing_requirements()
    if missing:
        console.print(f"[yellow]A cluster needs {', '.join(missing)}. Here is the story without one.")
    with tempfile.TemporaryDirectory(prefix="gpu-dra-demo-") as temporary:
        folder = Path(temporary)
        step("Three simulated GPUs, and a config that partitions the third")
        gpu_dra(folder, "sim", "create", "gpus", "--gpus", GPUS)
        (folder / "config.yaml").write_text(CONFIG)
        say(CONFIG)
        (without_cluster if missing else with_cluster)(folder)
    console.print("\n[bold green]Done.[/] Everything that the demo started is gone.")


def with_cluster(folder: Path) -> None:
    with ExitStack() as stack:
        step("A real Kubernetes node, and the driver on it")
        node = Node()
        stack.callback(node.down)
        cleanup.install_classes(node)
        driver = Driver(node, folder, ["--simulate", folder / "gpus", "--config", folder / "config.yaml"])
        stack.callback(driver.kill)
        try:
            driver.start().wait_ready()
            tell_story(node, folder)
        except Exception:
            step("The demo has failed. The driver's log")
            say(driver.output())
            raise


def tell_story(node: Node, folder: Path) -> None:
    ns = Namespace(node, "demo")
    eventually(lambda: any("-mig-" in name for name in node.offered()), what="the partitions")
    show_devices(node.devices().values())

    step("One pod claims a whole GPU, and one a 1g.10gb partition")
    training = ns.gpu_pod("training")
    notebook = ns.gpu_pod("notebook", objects.mig_request("1g.10gb"))
    show_pod(node, training)
    show_pod(node, notebook)

    (spare,) = {"gpu-0", "gpu-1"} - set(node.allocated(training))
    index = spare.removeprefix("gpu-")
    step(f"The last free whole GPU, {spare}, fails and asks for a reset")
    gpu_dra(folder, "sim", "recovery-action", "gpus", "--gpu", index, "reset")
    timed(lambda: spare not in node.offered(), f"{spare} is out of service")
    show_devices(node.devices().values())

    step("A new pod that claims a whole GPU is kept waiting")
    inference = ns.gpu_pod("inference")
    say(f"inference is Pending: {node.wait_unschedulable(inference).partition('. ')[0]}")

    step("An admin resets the GPU. Nothing is restarted")
    gpu_dra(folder, "sim", "reset", "gpus", "--gpu", index)
    timed(lambda: spare in node.offered(), f"{spare} is back in service")
    show_pod(node, inference)


def without_cluster(folder: Path) -> None:
    def inspect() -> None:
        found = gpu_dra(folder, "inspect", "--simulate", "gpus", "--config", "config.yaml", "-o", "json")
        show_devices(
            device for one in json.loads(found)["items"] for device in one["spec"].get("devices", [])
        )

    step("What the driver would offer")
    inspect()
    step("gpu-1 fails and asks for a reset")
    gpu_dra(folder, "sim", "recovery-action", "gpus", "--gpu", "1", "reset")
    inspect()
    step("An admin resets it")
    gpu_dra(folder, "sim", "reset", "gpus", "--gpu", "1")
    inspect()


def gpu_dra(folder: Path, *words: str) -> str:
    console.print(f"  [cyan]$ gpu-dra {shlex.join(words)}", soft_wrap=True)
    return subprocess.check_output([GPU_DRA, *words], cwd=folder, text=True)


def timed(condition: Callable[[], bool], outcome: str) -> None:
    start = time.monotonic()
    eventually(condition, what=outcome)
    say(f"{outcome} after {time.monotonic() - start:.1f} s.")


def show_devices(devices: Iterable[Object]) -> None:
    table = Table("  Device", "What", "Memory", "State", box=None, pad_edge=False)
    for device in sorted(devices, key=lambda one: one["name"]):
        attributes = device["attributes"]
        taints = [one for one in device.get("taints", []) if one["effect"] != "None"]
        causes = [f"{one['key'].rpartition('/')[2]}={one.get('value', '')}".rstrip("=") for one in taints]
        table.add_row(
            f"  {device['name']}",
            attributes["profile"]["string"] if "profile" in attributes else "whole GPU",
            device["capacity"]["memory"]["value"],
            f"[red]tainted: {', '.join(causes)}" if taints else "[green]healthy",
        )
    for column in table.columns:
        column.overflow = "fold"
    console.print(table)


def show_pod(node: Node, pod: Object) -> None:
    node.wait_running(pod)
    files = sorted(node.exec(pod, "find", "/dev", "-path", "/dev/nvidia*", "-type", "c").split())
    say(f"{pod['metadata']['name']} is Running on {', '.join(node.allocated(pod))}, and sees:")
    say("\n".join(f"  {file}" for file in files))


def step(title: str) -> None:
    console.print(f"\n[bold]{title}")


def say(text: str) -> None:
    for line in text.splitlines():
        console.print(f"  {escape(line)}", soft_wrap=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
