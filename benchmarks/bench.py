"""Measures a DRA plugin on the test node, against the floor in the same run."""

import argparse
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks import own
from benchmarks.against_floor import compare
from benchmarks.plugin import Plugin
from tests.support.machine import missing_requirements
from tests.support.namespace import Namespace
from tests.support.node import Node

PARTS = ("floor", "health", "partitions", "scale", "api")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument(
        "--command",
        help="another plugin's command line, in which {node} and {kubeconfig} are filled in. "
        "It must offer eight devices. By default gpu-dra, on eight simulated H100s",
    )
    parser.add_argument("--driver-name", default="gpu.nvidia.com", help="that plugin's driver name")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=240, help="prepares to take the median of")
    parser.add_argument("--idle-seconds", type=float, default=63, help="how long to idle")
    return parser.parse_args()


def against_floor(node: Node, ns: Namespace, given: argparse.Namespace) -> None:
    name = "floor.example.com"
    floor = Plugin(node, name, [sys.executable, Path(__file__).with_name("floor.py"), name, node.kubeconfig])
    with ExitStack() as stack:
        stack.callback(floor.remove)
        if given.command:
            words = [word.replace("{node}", node.name) for word in shlex.split(given.command)]
            plugin = Plugin(
                node, given.driver_name, [w.replace("{kubeconfig}", str(node.kubeconfig)) for w in words]
            )
            stack.callback(plugin.remove)
        else:
            plugin, _ = stack.enter_context(own.gpu_dra(node, "8xH100-80GB"))
        print("| | Floor | Plugin | Ratio | Target | |\n|---|---|---|---|---|---|")
        for what, unit, base, figure, target in compare(
            floor, plugin, ns, max(given.rounds, 8), given.idle_seconds
        ):
            verdict = "holds" if figure <= target * base else "MISSED"
            print(
                f"| {what} | {base:.4g} {unit} | {figure:.4g} {unit} "
                f"| {figure / base:.2f} | {target} | {verdict} |",
                flush=True,
            )


def main() -> None:
    given = arguments()
    if missing := missing_requirements():
        sys.exit(f"the benchmark's node needs {', '.join(missing)}")
    node = Node()
    try:
        ns = Namespace(node)
        if "floor" in given.only:
            against_floor(node, ns, given)
        parts = {
            "health": own.health(node, ns),
            "partitions": own.partitions(node, ns),
            "api": own.api_requests(node, ns, given.idle_seconds),
            "scale": own.scale(node, ns, given.idle_seconds),
        }
        for name, figures in parts.items():
            for what, figure in figures if name in given.only and not given.command else ():
                print(f"{what}: {figure}", flush=True)
    finally:
        node.down()


if __name__ == "__main__":
    main()
