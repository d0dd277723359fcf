"""What a node must look like once every pod has gone."""

import re

from dra_driver.sim.control import Simulation
from tests.soak.script import GPU_COUNT
from tests.soak.witness import Witness
from tests.support.driver import Driver
from tests.support.scenarios import partitions

# One of each for the node or for a GPU, so these do not grow with the claims.
_LASTING = re.compile(
    r"dra\.sock|gpu-dra/([\w-]+\.json|admin\.sock|(readings|regimes|health|orders)/GPU-[\w-]+\.json"
    r"|locks/(leader|cdi|dra\.sock|[a-z.-]*GPU-[\w.-]+))"
)


def layout(driver: Driver, sim: Simulation) -> object:
    modes = [gpu["migEnabled"] for gpu in sim.show()["gpus"]]
    return driver.node.offered(), modes, [partitions(sim, index) for index in range(GPU_COUNT)]


def check_no_files(driver: Driver) -> None:
    node, folder = driver.node, driver.plugin_dir
    own = (str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())
    left = [name for name in own if not _LASTING.fullmatch(name)] + [p.name for p in node.cdi_dir.iterdir()]
    assert not left, f"files are left: {left}"
    sockets = [path.name for path in (node.kubelet_dir / "plugins_registry").iterdir()]
    assert sockets == [f"{driver.name}-reg.sock"], f"sockets are left: {sockets}"


def check_no_processes(witness: Witness) -> None:
    commands = witness.commands()
    for mark, expected in {"gpu-dra run": 1, "nvml.worker": 1, "nvidia-smi": 0, "sleep inf": 0}.items():
        found = [command for command in commands if mark in command]
        assert len(found) == expected, f"{len(found)} processes of `{mark}` run: {found}"


def check_no_crash(driver: Driver) -> None:
    crashes = [line for line in driver.output().splitlines() if "Traceback" in line]
    assert not crashes, f"the driver logged {len(crashes)} tracebacks. The first: {crashes[0]}"
