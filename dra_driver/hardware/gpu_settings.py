"""A whole GPU's compute mode and time slice."""

import re
import time

from dra_driver.hardware.roots import Roots
from dra_driver.hardware.smi import SETTING_TIMEOUT, nvidia_smi
from dra_driver.model.sharing import INTERVALS, ComputeMode, Settings

_MODES: tuple[ComputeMode, ...] = ("EXCLUSIVE_PROCESS", "PROHIBITED")
_INTERVAL = re.compile(rf"\b({'|'.join(INTERVALS)})\b", re.IGNORECASE)


def read(roots: Roots, uuid: str, which: Settings, deadline: float) -> Settings:
    """The present values of those that `which` has. An answer that names none counts as the default."""
    mode: ComputeMode | None = None
    time_slice = None
    if which.compute_mode:
        query = ["-i", uuid, "--query-gpu=compute_mode", "--format=csv,noheader"]
        said = nvidia_smi(roots, query, timeout=_timeout(deadline)).upper()
        mode = next((known for known in _MODES if known in said), "DEFAULT")
    if which.time_slice is not None:
        said = nvidia_smi(roots, ["compute-policy", "-i", uuid, "--list"], timeout=_timeout(deadline))
        time_slice = INTERVALS.index(["Default", *_INTERVAL.findall(said)][-1].title())
    return Settings(mode, time_slice)


def write(roots: Roots, uuid: str, settings: Settings, deadline: float, lock: int) -> None:
    if settings.compute_mode:
        nvidia_smi(roots, ["-i", uuid, "-c", settings.compute_mode], timeout=_timeout(deadline), lock=lock)
    if settings.time_slice is not None:
        command = ["compute-policy", "-i", uuid, "--set-timeslice", str(settings.time_slice)]
        nvidia_smi(roots, command, timeout=_timeout(deadline), lock=lock)


def _timeout(deadline: float) -> float:
    return min(max(round(deadline - time.monotonic()), 3), SETTING_TIMEOUT)
