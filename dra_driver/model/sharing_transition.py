"""A device that becomes shared, or stops being so, counts as a new one.

The scheduler keeps shares and whole allocations in separate books, so it would not see the claims of
the old form. The device is withdrawn until they have ended.
"""

from msgspec.structs import replace

from dra_driver.model.devices import devices_under
from dra_driver.model.facts import Features, GpuFacts
from dra_driver.model.gpu import Gpu
from dra_driver.model.transition import Transition, transition


def transition_with_sharing(facts: GpuFacts, gpu: Gpu, features: Features) -> Transition | None:
    change = transition(facts, gpu, features)
    if change is None or change.regime.rule.shared == facts.regime.rule.shared:
        return change
    present = {device.name for device in devices_under(facts.regime, gpu, facts.slot.name)}
    return replace(change, staying=frozenset(), going=change.going | present)
