"""What to do to one GPU so that it matches its regime and its claims."""

from collections.abc import Sequence

from msgspec.structs import replace

from dra_driver.model.claims import Grant
from dra_driver.model.devices import Regime
from dra_driver.model.entries import Rule
from dra_driver.model.gpu import ComputeInstance, Gpu, Partition
from dra_driver.model.placement import fits, grows_into, place
from dra_driver.model.steps import Create, Destroy, SetMigMode, Step


def regime_for(rule: Rule, gpu: Gpu, current: Regime) -> Regime:
    """The regime that carries out `rule` with the fewest changes."""
    if rule == current.rule:
        return current
    if rule.exclude or rule.mode == "as-found":
        return replace(current, rule=rule, layout=(), former=())
    standing = {placement.site for placement in gpu.placements}
    layout = current.layout
    if rule.mode == "on-demand":
        layout = tuple(placement for placement in (*layout, *current.former) if placement.site in standing)
    elif (rule.mode, rule.counts) != (current.rule.mode, current.rule.counts):
        layout = place(gpu.profiles, rule.counts, gpu.placements)
    going = standing - {placement.site for placement in layout}
    former = tuple(placement for placement in (*current.layout, *current.former) if placement.site in going)
    return Regime(rule, layout, gpu.mig if current.found_mig is None else current.found_mig, former)


def plan(
    gpu: Gpu, regime: Regime, holding: Sequence[Grant], leaving: Sequence[Grant], *, idle: bool
) -> tuple[Step, ...]:
    """Unless the GPU is known to be `idle`, this only adds, and removes what ended claims were given."""
    mode = regime.rule.mode
    if gpu.mig is None or regime.rule.exclude:
        return ()
    standing = regime.layout if mode == "static" else ()
    # With no rule, a partition that someone else made is theirs to bring back.
    restored = [grant for grant in holding if grant.device.on_demand or mode in ("static", "on-demand")]
    wanted = list(dict.fromkeys([*(p for grant in restored for p in grant.placements), *standing]))

    owned = {p.site for grant in leaving if grant.device.on_demand for p in grant.placements}
    if mode == "on-demand":
        owned |= {p.site for p in regime.layout}
    if idle and mode in ("static", "off"):
        owned |= {p.site for p in gpu.placements}
    in_use = {p.site for grant in holding for p in grant.placements}
    destroy = [
        existing
        for existing in gpu.placements
        if existing.site in owned
        and not any(grows_into(existing, placement) for placement in wanted)
        and existing.site not in in_use
    ]
    kept = [existing for existing in gpu.placements if existing not in destroy]

    enable = _wanted_mode(gpu, regime, holding, restored, leaving, idle=idle)
    if enable is False and kept:
        enable = None
    steps: list[Step] = [Destroy(placement) for placement in destroy]
    if enable is not None and (gpu.mig != enable or (idle and gpu.mig_pending != enable)):
        steps.append(SetMigMode(enable))
    if enable or (gpu.mig and enable is None):
        for placement in wanted:
            others = [existing for existing in kept if not grows_into(existing, placement)]
            if placement not in kept and fits(gpu.profiles, [*others, placement]):
                steps.append(Create(placement))
                kept = [*others, placement]
    return tuple(steps)


def _wanted_mode(
    gpu: Gpu,
    regime: Regime,
    holding: Sequence[Grant],
    restored: Sequence[Grant],
    leaving: Sequence[Grant],
    *,
    idle: bool,
) -> bool | None:
    """None leaves the mode as it is."""
    mode = regime.rule.mode
    if gpu.mode_change_needs_reset:
        return mode != "off" if idle and mode != "as-found" else None
    if holding:
        needs = {grant.needs_mig for grant in holding}
        return needs.pop() if restored and len(needs) == 1 else None
    if mode in ("static", "off"):
        return mode == "static" if idle else None
    # Only after its own partitions, so that an admin who turns the mode on to cut one by hand is left to.
    made_partitions = regime.layout or any(g.device.on_demand and g.needs_mig for g in leaving)
    return False if made_partitions else None


def predict(gpu: Gpu, steps: Sequence[Step]) -> Gpu:
    """The GPU after the steps. New partitions have no ids or UUIDs yet."""
    partitions = {partition.placement.site: partition for partition in gpu.partitions}
    for step in steps:
        if isinstance(step, SetMigMode):
            gpu = replace(gpu, mig=step.enabled, mig_pending=step.enabled)
        elif isinstance(step, Destroy):
            del partitions[step.placement.site]
        elif profile := gpu.profile((new := step.placement).profile_id):
            computes = (ComputeInstance(-1, n, profile.sms * n // profile.slices, None) for n in new.computes)
            partitions[new.site] = Partition(-1, new.profile_id, new.start, new.size, tuple(computes))
    return replace(gpu, partitions=tuple(sorted(partitions.values(), key=lambda partition: partition.start)))
