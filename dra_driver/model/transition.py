"""What stands between a GPU's regime and the rule that the config now has for it."""

from msgspec import Struct

from dra_driver.model.devices import Regime, devices_under, exists
from dra_driver.model.facts import Features, GpuFacts
from dra_driver.model.gpu import Gpu
from dra_driver.model.offer import staying_under, wanted_regime
from dra_driver.model.plan import plan
from dra_driver.model.steps import Step


class Transition(Struct, frozen=True):
    regime: Regime
    steps: tuple[Step, ...]
    staying: frozenset[str]
    going: frozenset[str]
    awaited: frozenset[str]
    """The devices that no claim can be given before the change."""

    @property
    def is_harmless(self) -> bool:
        return not self.steps and not self.going


def transition(facts: GpuFacts, gpu: Gpu, features: Features) -> Transition | None:
    """None when the GPU is as its rule asks."""
    regime = wanted_regime(facts, gpu, features)
    steps = plan(gpu, regime, (), (), idle=True)
    if regime == facts.regime and not steps:
        return None
    devices = devices_under(facts.regime, gpu, facts.slot.name)
    before = {device.name for device in devices}
    after = staying_under(regime, facts, gpu)
    if regime.rule.mode != "on-demand":
        # A claim's own partition goes when the claim does, so it cannot be offered under another rule.
        holding = facts.claims.holding(facts.slot.uuid)
        after -= {grant.device.name for grant in holding if grant.device.on_demand and grant.needs_mig}
    awaited = after - {device.name for device in devices if device.on_demand or exists(device, gpu)}
    return Transition(regime, steps, frozenset(after), frozenset(before - after), frozenset(awaited))


def in_the_way(change: Transition, facts: GpuFacts) -> str:
    """The claim that a change must wait for, if any. A change to the hardware waits for all."""
    for record in facts.claims.live:
        for grant in record.holding(facts.slot.uuid):
            if change.steps or grant.device.name in change.going:
                return f"claim {record.claim} holds {grant.device.name}"
    # An allocation counts on the rule that it was made under, which may allow its MigLayout. But one whose
    # device only this change will make, as after a reboot or on a new board, is waiting for the change.
    prepared = {grant.device.name for grant in facts.claims.holding(facts.slot.uuid)}
    waiting = facts.allocated - prepared - change.awaited
    return f"{min(waiting)} is allocated to a pod" if waiting else ""
