"""What stands between a GPU's regime and the rule that the config now has for it."""

from msgspec import Struct

from dra_driver.model.devices import Regime, devices_under
from dra_driver.model.facts import Features, GpuFacts
from dra_driver.model.gpu import Gpu
from dra_driver.model.offer import wanted_regime
from dra_driver.model.plan import plan
from dra_driver.model.steps import Step


class Transition(Struct, frozen=True):
    regime: Regime
    steps: tuple[Step, ...]
    staying: frozenset[str]
    going: frozenset[str]

    @property
    def is_harmless(self) -> bool:
        return not self.steps and not self.going


def transition(facts: GpuFacts, gpu: Gpu, features: Features) -> Transition | None:
    """None when the GPU is as its rule asks."""
    regime = wanted_regime(facts, gpu, features)
    steps = plan(gpu, regime, (), (), idle=True)
    if regime == facts.regime and not steps:
        return None
    before, after = (
        {d.name for d in devices_under(each, gpu, facts.slot.name)} for each in (facts.regime, regime)
    )
    if regime.rule.mode != "on-demand":
        # A claim's own partition goes when the claim does, so it cannot be offered under another rule.
        holding = facts.claims.holding(facts.slot.uuid)
        after -= {grant.device.name for grant in holding if grant.device.on_demand and grant.needs_mig}
    return Transition(regime, steps, frozenset(after), frozenset(before - after))


def in_the_way(change: Transition, facts: GpuFacts) -> str:
    """The claim that a change must wait for, if any. A change to the hardware waits for all."""
    for record in facts.claims.live:
        for grant in record.holding(facts.slot.uuid):
            if change.steps or grant.device.name in change.going:
                return f"claim {record.claim} holds {grant.device.name}"
    waiting = facts.allocated if change.steps else facts.allocated & change.going
    return f"{min(waiting)} is allocated to a pod" if waiting else ""
