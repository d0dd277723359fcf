"""Looks for devices for a pod on one node. Lifting one rule at a time shows which is in the way."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from dra_driver.model.fleet.objects import Taint
from dra_driver.model.fleet.shares import share_of
from dra_driver.model.fleet.stock import MEMORY_SLICE, CounterKey, Item, Stock, amount
from dra_driver.model.fleet.wants import Choice, Want

_MAX_STEPS = 20_000

Picks = list[tuple[Want, Item]]


class TooManyWays(Exception):
    pass


@dataclass(frozen=True)
class Rules:
    taints: bool = True
    holders: bool = True
    positions: bool = True
    """Without it a partition needs enough memory slices, but not particular ones."""
    constraints: bool = True


def barring_taints(want: Want, item: Item) -> list[Taint]:
    tolerations = want.request.tolerations
    return [
        taint
        for taint in item.device.taints
        if taint.effect in ("NoSchedule", "NoExecute")
        and not any(each.tolerates(taint.key, taint.value, taint.effect) for each in tolerations)
    ]


def search(
    stock: Stock, choices: Sequence[Choice], matching: Callable[[Want], list[Item]], rules: Rules
) -> Picks | None:
    return _Search(stock, matching, rules).meet(choices)


class _Search:
    def __init__(self, stock: Stock, matching: Callable[[Want], list[Item]], rules: Rules) -> None:
        self._matching = matching
        self._rules = rules
        self._steps = 0
        self._picks: Picks = []
        self._demand = cache(lambda item: self._counters(item.demand))
        self._left = self._counters(stock.supply)
        self._consumed: dict[Item, Counter[str]] = defaultdict(Counter)
        self._users: Counter[Item] = Counter()
        for item in stock.items:
            if item.uses and rules.holders:
                self._left.subtract(self._demand(item))
                self._consumed[item].update(item.consumed)
                self._users[item] += 1

    def meet(self, choices: Sequence[Choice]) -> Picks | None:
        if not choices:
            return list(self._picks)
        for want in choices[0]:
            matching = self._matching(want)
            usable = [item for item in matching if self._can_take(want, item)]
            takes_all = want.request.allocation_mode == "All"
            count = len(matching) if takes_all else want.request.count
            if count and count <= self._most(usable, count):
                for _ in self._take(want, usable, count, repeat=not takes_all):
                    if (found := self.meet(choices[1:])) is not None:
                        return found
        return None

    def _take(self, want: Want, items: list[Item], count: int, *, repeat: bool) -> Iterator[None]:
        """Yields once for each way to take `count` of them, while they are taken."""
        if not count:
            yield
            return
        for i, item in enumerate(items):
            if self._can_take(want, item):
                self._book(want, item, 1)
                rest = items[i if repeat and item.device.allow_multiple_allocations else i + 1 :]
                yield from self._take(want, rest, count - 1, repeat=repeat)
                self._book(want, item, -1)

    def _can_take(self, want: Want, item: Item) -> bool:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise TooManyWays
        device, shared = item.device, item.device.allow_multiple_allocations
        if self._rules.taints and barring_taints(want, item):
            return False
        is_held = self._rules.holders and (item.is_taken_whole if shared else bool(item.uses))
        is_picked = not shared and any(item is picked for _, picked in self._picks)
        if is_picked or (is_held and not want.request.admin_access):
            return False
        share = share_of(device, want.request.capacity.requests)
        if share is None or any(
            self._consumed[item][name] + taken > amount(device.capacity[name].value)
            for name, taken in share.items()
        ):
            return False
        has_counters = (shared and self._users[item] > 0) or all(
            self._left[key] >= taken for key, taken in self._demand(item).items()
        )
        return has_counters and (not self._rules.constraints or self._keeps_constraints(want, item))

    def _keeps_constraints(self, want: Want, item: Item) -> bool:
        for key, constraint in want.constraints:
            name = constraint.match_attribute or constraint.distinct_attribute
            value = _attribute(item, name)
            others = [_attribute(picked, name) for by, picked in self._picks if key in dict(by.constraints)]
            if value is None or any((other == value) != bool(constraint.match_attribute) for other in others):
                return False
        return True

    def _book(self, want: Want, item: Item, sign: int) -> None:
        if sign > 0:
            self._picks.append((want, item))
        else:
            self._picks.pop()
        before = self._users[item]
        self._users[item] += sign
        # A shared device takes its counters once, for all of its claims.
        if not (item.device.allow_multiple_allocations and before and self._users[item]):
            self._left.subtract({key: sign * taken for key, taken in self._demand(item).items()})
        share = share_of(item.device, want.request.capacity.requests) or {}
        self._consumed[item].update({name: sign * taken for name, taken in share.items()})

    def _most(self, items: list[Item], wanted: int) -> int:
        """An upper bound on how many can be had at once. It spares the search most hopeless counts."""
        if any(item.device.allow_multiple_allocations for item in items):
            return wanted
        groups: dict[str, list[Counter[CounterKey]]] = defaultdict(list)
        for item in items:
            groups[next(iter(item.demand), ("", ""))[0]].append(self._demand(item))
        most = 0
        for demands in groups.values():
            least = {key: min(demand[key] for demand in demands) for key in demands[0]}
            most += min([len(demands), *(self._left[key] // each for key, each in least.items() if each)])
        return most

    def _counters(self, amounts: dict[CounterKey, int]) -> Counter[CounterKey]:
        counters: Counter[CounterKey] = Counter()
        for (group, name), value in amounts.items():
            is_pooled = not self._rules.positions and name.startswith(MEMORY_SLICE)
            counters[group, MEMORY_SLICE if is_pooled else name] += value
        return counters


def _attribute(item: Item, qualified: str) -> Any:
    attributes = item.device.attributes
    return attributes.get(qualified) or attributes.get(qualified.removeprefix(f"{item.driver}/"))
