"""Tells whether a container of a claim still runs, whatever the kubelet and the API server believe."""

from contextlib import suppress
from pathlib import Path

from dra_driver.model.cdi import Edits, Mount


def _marker_path(claim_uid: str) -> str:
    return f"/run/gpu-dra/claim-{claim_uid}"


def marker(claim_uid: str) -> Edits:
    """An empty file in each container of the claim. Unlike a variable, a process cannot overwrite it."""
    return Edits(mounts=(Mount("/dev/null", _marker_path(claim_uid), ("ro", "nosuid", "noexec", "bind")),))


def runs(proc: Path, claim_uid: str) -> bool:
    """`proc` must show the host's processes."""
    needle = f" {_marker_path(claim_uid)} ".encode()
    seen = set()
    for process in proc.glob("[0-9]*"):
        with suppress(OSError):
            namespace = (process / "ns/mnt").readlink()
            if namespace not in seen:
                if needle in (process / "mountinfo").read_bytes():
                    return True
                seen.add(namespace)
    return False
