"""Turns the words of `sim create` into GPU records, or says what is wrong with them."""

import os
import re
import time
from collections.abc import Sequence

from dra_driver.sim.codes import SimulationError
from dra_driver.sim.machine import random_uuid
from dra_driver.sim.models import MODELS
from dra_driver.sim.state import MAX_GPUS, Gpu

MAX_MINOR = 253


def identity() -> tuple[str, str]:
    """A new board's UUID and serial number."""
    return f"GPU-{random_uuid()}", f"165{int.from_bytes(os.urandom(8)) % 10**10:010}"


def gpus(spec: str, minors: Sequence[int] | None, nvlink: str | None, nvswitch: bool) -> list[Gpu]:
    names = _models(spec)
    minors = range(len(names)) if minors is None else minors
    check_minors(minors, len(names))
    made = [
        Gpu(slot, name, *identity(), minors[slot], numa_node=2 * slot // len(names), started=time.time())
        for slot, name in enumerate(names)
    ]
    if nvlink not in (None, "none"):
        _bridge(made, str(nvlink))
    for gpu in made:
        wanted = nvswitch or (nvlink is None and gpu.model.sxm)
        gpu.nvswitch = wanted and gpu.model.nvlinks > 0 and not gpu.peers
    if nvswitch and not any(gpu.nvswitch for gpu in made):
        raise SimulationError("--nvswitch: no GPU has NVLinks left for a switch.")
    return made


def check_minors(minors: Sequence[int], count: int) -> None:
    if len(minors) != count or len(set(minors)) != count or not all(0 <= m <= MAX_MINOR for m in minors):
        raise SimulationError(f"--minors needs {count} different numbers from 0 to {MAX_MINOR}, one per GPU.")


def check_version(version: str) -> None:
    if not re.fullmatch(r"[0-9]{3,4}\.[0-9]{1,3}(\.[0-9]{1,3})?", version):
        raise SimulationError(f"{version!r} is not a driver version. Write it like 580.105.08.")


def _models(spec: str) -> list[str]:
    by_lower = {name.lower(): name for name in MODELS}
    names: list[str] = []
    for part in spec.split(","):
        parsed = re.fullmatch(r"(?:([0-9]{1,9})x)?(.*)", part.strip().lower(), re.DOTALL)
        if not parsed or parsed[2] not in by_lower:
            raise SimulationError(f"--gpus: {part!r} is not COUNTxMODEL with one of {', '.join(MODELS)}.")
        count = int(parsed[1] or 1)
        if not 0 < count <= MAX_GPUS - len(names):
            raise SimulationError(f"--gpus: counts start at 1, and a node has at most {MAX_GPUS} GPUs.")
        names += [by_lower[parsed[2]]] * count
    return names


def _bridge(made: list[Gpu], spec: str) -> None:
    for group in spec.split(","):
        if not re.fullmatch(r"[0-9]{1,9}(-[0-9]{1,9})+", group):
            raise SimulationError(f"--nvlink: {group!r} is not a bridge. Write them like 0-1,2-3, or none.")
        slots = [int(slot) for slot in group.split("-")]
        if max(slots) >= len(made) or len(set(slots)) != len(slots):
            raise SimulationError(f"--nvlink: {group} must join different GPUs from 0 to {len(made) - 1}.")
        for gpu in (made[slot] for slot in slots):
            gpu.peers = sorted({*gpu.peers, *slots} - {gpu.slot})
            if len(gpu.peers) > gpu.model.nvlinks:
                raise SimulationError(f"--nvlink: GPU {gpu.slot} ({gpu.model_name}) has too few NVLinks.")
