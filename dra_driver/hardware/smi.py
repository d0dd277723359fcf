"""What only nvidia-smi can do to a GPU."""

from collections.abc import Sequence

from dra_driver.hardware.roots import Roots
from dra_driver.hardware.tools import run_tool
from dra_driver.model.errors import DriverError

RESET_TIMEOUT = 180
SETTING_TIMEOUT = 30


def nvidia_smi(
    roots: Roots, args: Sequence[str], *, timeout: float = SETTING_TIMEOUT, lock: int | None = None
) -> str:
    """It inherits the descriptor `lock`, which so lasts as long as it does, if the driver is killed."""
    done = run_tool(roots, "nvidia-smi", args, timeout=timeout, pass_fds=() if lock is None else (lock,))
    if done.returncode:
        said = " ".join((done.stdout + done.stderr).split())[:300]
        raise DriverError(f"`nvidia-smi {' '.join(args)}` exited with {done.returncode}: {said}")
    return done.stdout


def reset(roots: Roots, uuid: str, lock: int) -> None:
    nvidia_smi(roots, ["-r", "-i", uuid], timeout=RESET_TIMEOUT, lock=lock)


def set_persistence(roots: Roots, uuid: str, enabled: bool, lock: int) -> None:
    nvidia_smi(roots, ["-pm", str(int(enabled)), "-i", uuid], lock=lock)
