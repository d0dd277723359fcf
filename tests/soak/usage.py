"""Whether a process's memory, threads and file descriptors stay flat over its last life."""

import re
from contextlib import suppress
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

from tests.soak.churn import IN_FLIGHT


class Sample(NamedTuple):
    claims: int
    mib: float
    threads: int
    descriptors: int


# Pools of threads and of connections grow to the most calls that were ever under way at once, and stay.
_ALLOWED = {"mib": 12, "threads": IN_FLIGHT, "descriptors": 16}
# In a shorter life a process is still warming up, and only a ceiling can be checked.
_LONG_LIFE = 400
_CEILING = {"mib": 160, "threads": 150, "descriptors": 100}


class Usage:
    def __init__(self, name: str) -> None:
        self._name = name
        self._pid: int | None = None
        self._samples: list[Sample] = []

    def sample(self, pid: int | None, claims: int) -> None:
        # The process may be killed at any moment, and a zombie has no VmRSS.
        with suppress(OSError, KeyError):
            status = dict(re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))
            descriptors = len(list(Path(f"/proc/{pid}/fd").iterdir()))
            sample = Sample(claims, int(status["VmRSS"]) / 1024, int(status["Threads"]), descriptors)
            self._samples = [*self._samples, sample] if pid == self._pid else [sample]
            self._pid = pid

    def check(self) -> str:
        """Compares the last sample with the second quarter of the life, and describes the two."""
        first, last = self._samples[0], self._samples[-1]
        half = [one for one in self._samples if one.claims <= (first.claims + last.claims) / 2]
        # The median, since the threads of calls under way come and go.
        warm = Sample(*map(median_high, zip(*half[len(half) // 2 :], strict=True)))
        figures = (
            f"{self._name}, from claim {warm.claims} to {last.claims}: {warm.mib:.1f} to {last.mib:.1f} MiB, "
            f"{warm.threads} to {last.threads} threads, {warm.descriptors} to {last.descriptors} descriptors"
        )
        is_long = last.claims - first.claims >= _LONG_LIFE
        for name, allowed in _ALLOWED.items():
            limit = getattr(warm, name) + allowed if is_long else _CEILING[name]
            assert getattr(last, name) <= limit, f"it has grown: {figures}"
        return f"{figures}: {'flat' if is_long else 'too short a life to tell a leak from warming up'}"
