"""How much requested compute is refused on eight on-demand H100s, by the order in which devices are tried.

Claims for one partition arrive at random and ask, on average, for half of the node's compute slices. Each
gets the first device of its profile that fits the counters, as from the scheduler, or is refused and leaves.
Every order sees the same claims.

    python benchmarks/packing.py [--claims N] [--runs N] [--load 0.5]
"""

import argparse
import heapq
import json
import random
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from dra_driver.model.quantity import parse_quantity

GPUS = 8
SLICES = {"1g.10gb": 1, "2g.20gb": 2, "3g.40gb": 3, "4g.40gb": 4, "7g.80gb": 7}
MIXES = {"even": (1, 1, 1, 1, 1), "mostly small": (8, 4, 2, 1, 1)}

Amounts = dict[str, int]
Device = tuple[str, str, Amounts]
"""Its name, its profile and the counters that it takes."""
Claim = tuple[float, float, str]
"""When it comes, when it ends, and its profile."""


def published() -> tuple[list[Device], Amounts]:
    """One GPU's partitions in the driver's own order, and its counters."""
    command = [sys.executable, "-m", "dra_driver"]
    with tempfile.TemporaryDirectory() as folder:
        config, gpus = Path(folder, "config.yaml"), Path(folder, "gpus")
        config.write_text("{version: v1, mig-configs: {current: [{mig-enabled: on-demand}]}}")
        subprocess.check_output([*command, "sim", "create", gpus, "--gpus", "1xH100-80GB"])
        printed = subprocess.check_output(
            [*command, "inspect", "--simulate", gpus, "--config", config, "-ojson"]
        )
    spec = json.loads(printed)["items"][0]["spec"]

    def amounts(sets: list[dict]) -> Amounts:
        return {name: parse_quantity(each["value"]) for name, each in sets[0]["counters"].items()}

    devices = [
        (each["name"], each["attributes"]["profile"]["string"], amounts(each["consumesCounters"]))
        for each in spec["devices"]
        if "profile" in each["attributes"]
    ]
    return devices, amounts(spec["sharedCounters"])


def arrivals(count: int, weights: tuple[int, ...], load: float, seed: int) -> list[Claim]:
    """Poisson arrivals, with exponential lifetimes whose mean is the unit of time."""
    chance, now, claims = random.Random(seed), 0.0, []
    rate = load * GPUS * 7 / statistics.fmean(SLICES.values(), weights)
    for profile in chance.choices(list(SLICES), weights, k=count):
        now += chance.expovariate(rate)
        claims.append((now, now + chance.expovariate(1), profile))
    return claims


def refused(
    claims: list[Claim], devices: list[Device], supply: Amounts, shuffle: random.Random | None
) -> float:
    """The percentage of the requested compute slices."""
    candidates = {name: [taken for _, profile, taken in devices if profile == name] for name in SLICES}
    free, order = [Counter(supply) for _ in range(GPUS)], list(range(GPUS))
    running: list[tuple[float, int, int, Amounts]] = []
    lost = 0
    for number, (now, end, profile) in enumerate(claims):
        while running and running[0][0] <= now:
            _, _, gpu, taken = heapq.heappop(running)
            free[gpu].update(taken)
        if shuffle:
            shuffle.shuffle(order)
        for gpu, taken in ((gpu, taken) for gpu in order for taken in candidates[profile]):
            if all(free[gpu][name] >= amount for name, amount in taken.items()):
                free[gpu].subtract(taken)
                heapq.heappush(running, (end, number, gpu, taken))
                break
        else:
            lost += SLICES[profile]
    return 100 * lost / sum(SLICES[profile] for _, _, profile in claims)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--claims", type=int, default=20_000, help="in each run")
    parser.add_argument("--runs", type=int, default=5, help="each with a seed of its own; at least 2")
    parser.add_argument("--load", type=float, default=0.5)
    given = parser.parse_args()
    own, supply = published()
    by_name = sorted(own, key=lambda device: device[0])

    print("| Claims | GPUs tried | This driver's order | By name |\n|---|---|---|---|")
    for mix, weights in MIXES.items():
        runs = [arrivals(given.claims, weights, given.load, seed) for seed in range(given.runs)]
        for tried in ("in order", "at random"):
            cells = []
            for devices in (own, by_name):
                shuffle = random.Random(0) if tried == "at random" else None
                shares = [refused(claims, devices, supply, shuffle) for claims in runs]
                error = statistics.stdev(shares) / len(shares) ** 0.5
                cells.append(f"{statistics.fmean(shares):.1f}% ± {error:.1f}")
            print(f"| {mix} | {tried} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
