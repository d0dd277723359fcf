"""What is known of the node as a whole, and what that means for each GPU."""

from collections.abc import Iterable

from msgspec import Struct, field
from msgspec.structs import replace

from dra_driver.model.config import Config
from dra_driver.model.entries import Entry, Rule
from dra_driver.model.facts import Features, GpuFacts
from dra_driver.model.holds import Hold, Reason
from dra_driver.model.objects import Node, Pod, Tenancy
from dra_driver.model.policy import Verdict, verdict_for
from dra_driver.model.slots import gpu_name_of

EVERY_GPU = "*"


class NodeFacts(Struct, frozen=True):
    """None stands for "not known", which is never the same as "none"."""

    config: Config = field(default_factory=Config)
    entries: tuple[Entry, ...] | None = None
    layout_name: str | None = None
    config_error: str = ""
    features: Features | None = None
    node: Node | None = None
    pods: tuple[Pod, ...] | None = None
    """The unfinished pods of this node."""
    tenancies: tuple[Tenancy, ...] | None = None
    allocations: dict[str, frozenset[str]] = {}
    """The tenancies' devices, by their GPU's name."""
    holds: dict[Reason, dict[str, str]] = {}
    """Each hold's detail, by GPU UUID or for EVERY_GPU."""
    listed: frozenset[str] | None = None
    """The devices in the cluster's slices."""
    detached_until: float = 0
    """On the monotonic clock: an admin has asked the driver to keep off NVML until then."""
    registered: bool = False
    leading: bool = False
    looked: bool = False
    """Whether the GPUs have had their first look since this process took the lead."""

    def held(self, reason: Reason) -> str:
        return self.holds.get(reason, {}).get(EVERY_GPU, "")


def allocations_of(tenancies: Iterable[Tenancy]) -> dict[str, frozenset[str]]:
    devices: dict[str, set[str]] = {}
    for tenancy in tenancies:
        for name in tenancy.devices:
            devices.setdefault(gpu_name_of(name), set()).add(name)
    return {gpu: frozenset(names) for gpu, names in devices.items()}


def in_node(facts: GpuFacts, node: NodeFacts) -> GpuFacts:
    slot = facts.slot
    holds = tuple(
        Hold(reason, detail)
        for reason, details in node.holds.items()
        if (detail := details.get(slot.uuid) or details.get(EVERY_GPU))
    )
    allocated = node.allocations.get(slot.name, frozenset())
    return replace(facts, verdict=_verdict(facts, node), holds=holds, allocated=allocated)


def _verdict(facts: GpuFacts, node: NodeFacts) -> Verdict:
    if node.held("handback"):
        return Verdict(_rule_for_handback(facts))
    if node.entries is None:
        return Verdict(error=node.config_error)
    if facts.gpu:
        return verdict_for(node.entries, facts.gpu, facts.slot.index)
    # Unread, it can still be excluded by name, so that a dead GPU which the admin has written off is quiet.
    names = {facts.slot.index, facts.slot.uuid.lower(), facts.slot.pci_bus_id}
    excluded = any(entry.rule.exclude and names & set(entry.devices or ()) for entry in node.entries)
    return Verdict(Rule(exclude=True) if excluded else None)


def _rule_for_handback(facts: GpuFacts) -> Rule:
    """Back to the MIG mode that was found, without the driver's partitions. Someone else's are left."""
    regime = facts.regime
    if facts.gpu is None or regime.found_mig is None or regime.rule.exclude:
        return regime.rule
    own = {p.site for grant in facts.claims.holding(facts.slot.uuid) for p in grant.placements}
    own |= {p.site for p in regime.layout}
    if regime.rule.mode not in ("static", "off") and any(p.site not in own for p in facts.gpu.placements):
        return Rule()
    return Rule("static" if regime.found_mig else "off")
