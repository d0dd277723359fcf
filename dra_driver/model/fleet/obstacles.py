"""What keeps a pod's requests from one node's devices."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from dra_driver.model.fleet.search import Picks, Rules, TooManyWays, barring_taints, search
from dra_driver.model.fleet.selectors import selects
from dra_driver.model.fleet.shares import share_of
from dra_driver.model.fleet.stock import Item, Stock, amount
from dra_driver.model.fleet.wants import Choice, Want
from dra_driver.model.quantity import format_quantity

# From the nearest to success to the farthest. The nearest node speaks for the cluster.
Kind = Literal[
    "fits", "unknown", "tainted", "fragmented", "taken", "constraint", "too-many", "too-large", "no-match"
]
KINDS: tuple[Kind, ...] = Kind.__args__  # type: ignore[attr-defined]

_MAX_LISTED = 4


class Obstacle(Struct, frozen=True):
    kind: Kind
    detail: str


def listing(names: Iterable[str], most: int = _MAX_LISTED) -> str:
    unique = list(dict.fromkeys(names))
    return ", ".join(unique[:most]) + (f" and {len(unique) - most} more" if len(unique) > most else "")


def obstacle(node: str, stock: Stock, choices: Sequence[Choice], reports: dict[str, str]) -> Obstacle:
    """A selector that cannot be judged is tried both ways, and is only mentioned if that matters."""
    doubting = _Trial(node, stock, choices, reports, doubt=False)
    try:
        found = doubting.run()
        if found.kind == "fits" or not doubting.unjudged:
            return found
        if _Trial(node, stock, choices, reports, doubt=True).run().kind == found.kind:
            return found
    except TooManyWays:
        return Obstacle("unknown", f"there are too many ways to try its requests on {node}")
    return Obstacle("unknown", f"the selector `{' '.join(doubting.unjudged.split())}` cannot be judged here")


class _Trial:
    def __init__(
        self, node: str, stock: Stock, choices: Sequence[Choice], reports: dict[str, str], *, doubt: bool
    ) -> None:
        self.unjudged = ""
        self._node = node
        self._stock = stock
        self._choices = choices
        self._reports = reports
        self._doubt = doubt
        self._selected = {
            want.title: [item for item in stock.items if self._selects(want, item)]
            for choice in choices
            for want in choice
        }

    def run(self) -> Obstacle:
        if unmet := self._unmet():
            return unmet
        if picks := self._search(Rules()):
            return Obstacle(
                "fits", f"{self._node} has {listing(i.device.name for _, i in picks)} free for it"
            )
        if picks := self._search(Rules(taints=False)):
            return self._tainted(picks)
        if self._search(Rules(holders=False)):
            return self._held()
        if picks := self._search(Rules(holders=False, taints=False)):
            return self._tainted(picks)
        if self._search(Rules(holders=False, taints=False, constraints=False)):
            names = (
                f"{'the same' if each.match_attribute else 'a different'} "
                f"{each.match_attribute or each.distinct_attribute}"
                for want in self._wants()
                for _, each in want.constraints
            )
            return Obstacle("constraint", f"no devices that suit it on {self._node} have {listing(names)}")
        asked = " and ".join(f"{_count(choice[0])} for {choice[0].title}" for choice in self._choices)
        return Obstacle("too-many", f"it needs {asked}, more than {self._node} has at once even when idle")

    def _selects(self, want: Want, item: Item) -> bool:
        answers = []
        for expression in want.expressions:
            answers.append(answer := selects(expression, item.driver, item.device))
            if answer is False:
                return False
        if None in answers:
            self.unjudged = want.expressions[answers.index(None)]
            return self._doubt
        return True

    def _wants(self) -> list[Want]:
        return [want for choice in self._choices for want in choice]

    def _matching(self, want: Want) -> list[Item]:
        asked = want.request.capacity.requests
        return [item for item in self._selected[want.title] if share_of(item.device, asked) is not None]

    def _search(self, rules: Rules) -> Picks | None:
        return search(self._stock, self._choices, self._matching, rules)

    def _unmet(self) -> Obstacle | None:
        for choice in self._choices:
            if any(self._matching(want) for want in choice):
                continue
            for want in choice:
                if self._selected[want.title]:
                    asked = ", ".join(f"{k} {v}" for k, v in want.request.capacity.requests.items())
                    return Obstacle("too-large", f"no device can give {asked} to {want.title}")
            titles = " or ".join(want.title for want in choice)
            return Obstacle("no-match", f"no device on offer matches {titles}")
        return None

    def _tainted(self, picks: Picks) -> Obstacle:
        reasons: dict[str, str] = {}
        for want, item in picks:
            if taints := barring_taints(want, item):
                report = self._reports.get(item.device.gpu)
                told = f"{item.device.name} on {self._node} is tainted {listing(map(str, taints))}"
                reasons.setdefault(item.device.gpu, f"{told} ({report})" if report else told)
        return Obstacle("tainted", listing(reasons.values(), 2))

    def _held(self) -> Obstacle:
        suitable = [item for want in self._wants() for item in self._matching(want)]
        counters = {key for item in suitable for key in item.demand}
        blocking = [i for i in self._stock.items if i.uses and (i in suitable or counters & i.demand.keys())]
        if counters and self._search(Rules(positions=False)):
            held = listing(f"{item.device.name} ({listing(item.holders)})" for item in blocking)
            detail = (
                f"{self._node} has enough free memory slices, but too fragmented: it is blocked by {held}"
            )
            return Obstacle("fragmented", detail)
        holders = listing(holder for item in blocking for holder in item.holders)
        if left := [_left(item) for item in blocking if item.consumed]:
            detail = f"too little is left on {self._node} ({listing(left)}); the rest is taken by {holders}"
            return Obstacle("taken", detail)
        return Obstacle("taken", f"the devices that it needs on {self._node} are taken by {holders}")


def _count(want: Want) -> str:
    if want.request.allocation_mode == "All":
        return "all matching devices"
    return f"{want.request.count} device{'' if want.request.count == 1 else 's'}"


def _left(item: Item) -> str:
    amounts = (
        f"{name} {format_quantity(max(amount(capacity.value) - item.consumed[name], 0))}"
        for name, capacity in item.device.capacity.items()
        if item.consumed[name]
    )
    return f"{item.device.name} has {' and '.join(amounts)}"
