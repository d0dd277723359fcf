"""Refuses a claim whose HAMi-core limits would be wrong in a container that names only some requests.

The variables count the claim's GPUs, as a CDI spec cannot know a container's choice. HAMi-core counts the
container's, and for a number that has no variable it takes the one without a number.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from dra_driver.model.claims import Grant
from dra_driver.model.errors import DriverError
from dra_driver.model.facts import GpuFacts
from dra_driver.model.sharing_edits import hami_limits, under_hami

# Each one doubles the choices to try.
_MOST_REQUESTS = 10


class _Limit(NamedTuple):
    request: str
    ordinal: int
    amounts: tuple[int, int]
    is_fallback: bool


def check_hami_limits(grants: Sequence[Grant], facts: Mapping[str, GpuFacts]) -> None:
    if not any(map(under_hami, grants)):
        return
    gpus = {grant.gpu: gpu for grant in grants if (gpu := facts[grant.gpu].gpu)}
    order = sorted(gpus, key=lambda uuid: gpus[uuid].pci_bus_id)
    limits = [
        _Limit(
            each.request, order.index(each.gpu), hami_limits(grants, each, gpus[each.gpu]), under_hami(each)
        )
        for each in grants
    ]
    if len({each.amounts for each in limits}) == 1:
        return
    way_out = "Give each container a claim of its own with one request, or ask for the same amounts in all."
    requests = sorted({each.request for each in limits})
    if len(requests) > _MOST_REQUESTS:
        raise DriverError(f"under hami-core at most {_MOST_REQUESTS} requests may differ. {way_out}")
    for size in range(1, len(requests) + 1):
        for chosen in combinations(requests, size):
            if not _are_right([each for each in limits if each.request in chosen]):
                raise DriverError(
                    f"under hami-core a container with {' and '.join(map(repr, chosen))} could get one "
                    f"device's limits on another, or one request's for both. {way_out}"
                )


def _are_right(limits: Sequence[_Limit]) -> bool:
    """Where two set one variable, either may win."""
    fallbacks = {each.amounts for each in limits if each.is_fallback}
    if not fallbacks:  # The library is not loaded.
        return True
    seen = sorted({each.ordinal for each in limits})
    return all(
        ({other.amounts for other in limits if other.ordinal == seen.index(each.ordinal)} or fallbacks)
        == {each.amounts}
        for each in limits
    )
