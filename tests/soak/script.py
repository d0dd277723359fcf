"""All that a seed decides: the pods, and what goes wrong after how many claims."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

from tests.support.api import Object
from tests.support.objects import mig_request, request
from tests.support.scenarios import config, on_demand, static, whole

# The GPUs whose rules are edited come first, where the scheduler looks first.
GPUS = "2xH100-80GB,2xA100-40GB,18xH100-80GB,2xL4"
GPU_COUNT = 24
_ON_DEMAND = range(4, 13)
_H100 = ("1g.10gb", "2g.20gb", "3g.40gb")
_H100_RULES = [
    static({"1g.10gb": 7}),
    static({"1g.10gb": 3, "2g.20gb": 2}),
    whole(),
    on_demand("all", *_H100),
]
_A100_RULES = [
    static({"1g.5gb": 7}),
    static({"1g.5gb": 3, "3g.20gb": 1}),
    whole(),
    on_demand("all", "1g.5gb"),
]
RULES = [_H100_RULES, _H100_RULES, _A100_RULES, _A100_RULES]
FIRST_RULES = (0, 3, 0, 3)

# Largest first, or the scheduler tries every way of placing the small ones before it gives a pod up.
TEMPLATES = {
    "whole": request(),
    "half": mig_request("3g.40gb"),
    "quarter": mig_request("2g.20gb"),
    "any": request("mig", device_class="mig.nvidia.com"),
}
_WEIGHTS = (2, 3, 8, 87)

# The part of the run in which each is killed. A process must live long at the end, to show a leak.
_KILLED_UNTIL = {"driver": 0.6, "worker": 0.75, "kubelet": 0.8}
_TROUBLE_UNTIL = 0.7
_FAULTS = (("ask_for_drain", "end_drain"), ("raise_xid", "order_reset"), ("refuse_calls", "allow_calls"))


@dataclass(frozen=True)
class PodPlan:
    name: str
    templates: tuple[str, ...]
    seconds: float
    forced: bool


@dataclass(frozen=True)
class Blow:
    after_claims: float
    verb: str
    arguments: tuple[object, ...]


def config_of(rules: tuple[int, ...]) -> Object:
    edited = (RULES[index][rule] | {"devices": [index]} for index, rule in enumerate(rules))
    rest = on_demand(list(_ON_DEMAND), *_H100), static({"1g.10gb": 7})
    return config(*edited, *rest) | {"health": {"hold-out-seconds": 0}}


def pods(seed: int) -> Iterator[PodPlan]:
    random = Random(f"pods {seed}")
    for number in itertools.count():
        chosen = random.choices(list(TEMPLATES), _WEIGHTS, k=random.randint(3, 8))
        # Some live through several kills.
        seconds = random.uniform(5, 15) if random.random() < 0.1 else random.uniform(0, 1)
        templates = tuple(sorted(chosen, key=list(TEMPLATES).index))
        yield PodPlan(f"soak-{number}", templates, seconds, forced=random.random() < 0.1)


def blows(seed: int, claims: int, kills: int) -> list[Blow]:
    random = Random(f"blows {seed}")
    # A kubelet takes many seconds to come back, and nothing else happens meanwhile.
    counts = {"kubelet": math.ceil(kills * 0.03), "driver": kills * 3 // 10}
    counts["worker"] = kills - sum(counts.values())
    script = []
    for victim, count in counts.items():
        when = None
        for _ in range(count):
            # Every other kill of the driver comes right after the last, while it is still recovering.
            if when is None or victim != "driver" or random.random() < 0.5:
                when = claims * random.uniform(0, _KILLED_UNTIL[victim])
            script.append(Blow(when, "kill", (victim,)))
    for fault, recovery in itertools.islice(itertools.cycle(_FAULTS), max(kills // 5, len(_FAULTS))):
        when, index = claims * random.uniform(0, _TROUBLE_UNTIL), random.randrange(_ON_DEMAND.stop + 2)
        script += [
            Blow(when, fault, (index,)),
            Blow(min(when + random.uniform(5, 30), claims), recovery, (index,)),
        ]
    for _ in range(max(kills // 10, 2)):
        index = random.randrange(len(RULES))
        edit = index, random.randrange(1, len(RULES[index]))
        script.append(Blow(claims * random.uniform(0, _TROUBLE_UNTIL), "edit_config", edit))
    return sorted(script, key=lambda blow: blow.after_claims)
