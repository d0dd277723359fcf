"""Return codes that a test has asked for."""

import re

from dra_driver.sim.codes import Refused
from dra_driver.sim.state import Gpu, Node
from dra_driver.sim.store import Store

RESET = "reset"
"""Stands for `nvidia-smi -r`, which has no NVML call."""


def call_of(symbol: str) -> str:
    """One name for all versions of a call, which is mostly pynvml's."""
    return re.sub(r"(_v\d+|V|WithFlags)$", "", symbol)


def inject(store: Store, seen: Node | Gpu, call: str) -> None:
    if not any(failure.call == call for failure in seen.failures):
        return
    with store.edit_node() if isinstance(seen, Node) else store.edit_gpu(seen.slot) as record:
        failure = next((each for each in record.failures if each.call == call), None)
        if failure is None:
            return
        if failure.after:
            failure.after -= 1
            return
        if failure.times is not None:
            failure.times -= 1
            if not failure.times:
                record.failures.remove(failure)
    raise Refused(failure.code)
