"""Each node's devices as the scheduler sees them, joined to the claims that hold them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property

from dra_driver.model.allocation import Result
from dra_driver.model.fleet.objects import Claim, Device, Slice, Snapshot
from dra_driver.model.quantity import parse_quantity

CounterKey = tuple[str, str]
"""The counter set, with its driver and pool, and the counter."""

MEMORY_SLICE = "memory-slice-"

amount = cache(parse_quantity)


@dataclass(eq=False)
class Item:
    driver: str
    pool: str
    device: Device
    uses: list[tuple[Claim, Result]]
    """Without adminAccess, which holds nothing."""

    @cached_property
    def demand(self) -> dict[CounterKey, int]:
        return {
            (f"{self.driver}/{self.pool}/{each.counter_set}", name): amount(counter.value)
            for each in self.device.consumes_counters
            for name, counter in each.counters.items()
        }

    @cached_property
    def consumed(self) -> Counter[str]:
        total: Counter[str] = Counter()
        for _, result in self.uses:
            total.update({name: amount(value) for name, value in result.consumed_capacity.items()})
        return total

    @property
    def is_taken_whole(self) -> bool:
        return any(result.share_id is None for _, result in self.uses)

    @property
    def holders(self) -> list[str]:
        return [holder for claim, _ in self.uses for holder in claim.holders]


@dataclass
class Stock:
    items: list[Item]
    supply: dict[CounterKey, int]


def stocks(snapshot: Snapshot) -> dict[str, Stock]:
    """By node. Devices that are tied to no one node count for each, which errs towards "it fits"."""
    uses = defaultdict(list)
    for claim in snapshot.claims:
        for result in claim.results:
            if not result.admin_access:
                uses[result.driver, result.pool, result.device].append((claim, result))
    found: dict[str, Stock] = defaultdict(lambda: Stock([], {}))
    for spec in (each.spec for each in _newest(snapshot.slices)):
        stock, pool = found[spec.node_name], spec.pool.name
        stock.items += [
            Item(spec.driver, pool, device, uses.get((spec.driver, pool, device.name), []))
            for device in spec.devices or ()
        ]
        stock.supply |= {
            (f"{spec.driver}/{pool}/{each.name}", name): amount(counter.value)
            for each in spec.shared_counters
            for name, counter in each.counters.items()
        }
    roaming = found.pop("", Stock([], {}))
    return {
        node: Stock(stock.items + roaming.items, stock.supply | roaming.supply)
        for node, stock in sorted(found.items())
    }


def _newest(slices: Iterable[Slice]) -> list[Slice]:
    generations: dict[tuple[str, str], int] = defaultdict(int)
    keyed = [((each.spec.driver, each.spec.pool.name), each) for each in slices]
    for key, each in keyed:
        generations[key] = max(generations[key], each.spec.pool.generation)
    return [each for key, each in keyed if each.spec.pool.generation == generations[key]]
