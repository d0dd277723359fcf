"""How evidence changes a GPU's faults. A fault clears on proof that it is gone, never on silence."""

import math
from collections.abc import Callable, Collection

from msgspec import Struct
from msgspec.structs import replace

from dra_driver.model import xids
from dra_driver.model.faults import ACTION_NAMES, RESET_ACTIONS, Fault, FaultKey, Kind
from dra_driver.model.gpu import Span, Vitals

STRIKES_FORGOTTEN_AFTER = 24 * 3600
LONGEST_HOLD_OUT = 3600
UNREACHABLE: tuple[Kind, ...] = ("gpu-lost", "missing", "unavailable", "unresponsive")
# The fabric is unfinished at every boot, and an outside source must not outlast its opinion.
_NO_STRIKE: tuple[Kind, ...] = ("hold-out", "outside", "fabric")


class Health(Struct, frozen=True, omit_defaults=True):
    boot_id: str = ""
    faults: tuple[Fault, ...] = ()
    has_recovery_action: bool = False
    remap_pending: bool = False
    persistence: bool = False
    """As last read. A reset must know it when the GPU can no longer be asked."""
    other_driver: str = ""
    """The kernel driver that has the GPU in place of NVIDIA's, or `none`."""
    strikes: int = 0
    """Recoveries with less than a day between them."""
    recovered: float = 0
    faults_at_reboot: tuple[str, ...] = ()
    """The faults that the last reboot was to heal, each until the GPU is seen without it."""


def with_fault(health: Health, fault: Fault) -> Health:
    """Adds a fault. One that is already there keeps its start."""
    fault = replace(fault, survived_reboot=_signature(fault) in health.faults_at_reboot)
    if not any(known.key == fault.key for known in health.faults):
        return replace(health, faults=(*health.faults, fault))
    faults = (
        replace(fault, since=known.since, latest=max(known.latest, fault.latest))
        if known.key == fault.key
        else known
        for known in health.faults
    )
    return replace(health, faults=tuple(faults))


def _signature(fault: Fault) -> str:
    """A GPU that is lost before a reboot and missing after it has one fault, not a new one each time."""
    return "needs-reboot" if fault.needs_reboot else f"{fault.kind}/{fault.code}"


def without(health: Health, ended: Callable[[Fault], bool]) -> Health:
    return replace(health, faults=tuple(fault for fault in health.faults if not ended(fault)))


def xid_fault(xid: int, span: Span | None, now: float) -> Fault:
    detail = f"Xid {xid}" + (f": {xids.FATAL[xid]}" if xid in xids.FATAL else "")
    kind: Kind = "uncontained-memory-error" if xid == xids.UNCONTAINED else "xid"
    return Fault(kind, detail, now, str(xid), span, latest=math.ceil(now))


def after_failed_read(health: Health, kind: Kind, detail: str, now: float) -> Health:
    """A timeout says less than a definite answer did before it, so it replaces none."""
    if kind != "unresponsive":
        health = without(health, lambda fault: fault.kind in UNREACHABLE and fault.kind != kind)
        health = replace(health, other_driver="")
    return with_fault(health, Fault(kind, detail, now))


def after_unbinding(health: Health, driver: str) -> Health:
    """Someone meant NVML not to reach the GPU. What had happened to it before still counts."""
    return replace(without(health, lambda fault: fault.kind in UNREACHABLE), other_driver=driver)


def awaiting_action(health: Health) -> set[Fault]:
    """The faults that a reading of "no action" would clear."""
    return {fault for fault in health.faults if fault.awaits_reset or fault.kind == "recovery-action"}


def after_reset(health: Health, seen_since: Collection[FaultKey] = ()) -> Health:
    """`seen_since` has the faults that came, or came again, once the reset had begun."""

    def is_healed(fault: Fault) -> bool:
        # Without the field, no reading will withdraw the call for this reset.
        was_asked = fault.kind == "recovery-action" and fault.reset_heals and not health.has_recovery_action
        return (fault.is_event or was_asked) and fault.key not in seen_since

    return without(health, is_healed)


def after_reset_request(health: Health) -> Health:
    faults = (replace(fault, awaits_reset=True) if fault.is_event else fault for fault in health.faults)
    return replace(health, faults=tuple(faults))


def in_boot(health: Health, boot_id: str) -> Health:
    """A reboot heals what happened before it. States stay until a reading shows them gone."""
    if health.boot_id == boot_id:
        return health
    before = tuple(sorted({_signature(fault) for fault in health.faults}))
    faults = tuple(replace(fault, survived_reboot=True) for fault in health.faults if not fault.is_event)
    return replace(health, boot_id=boot_id, faults=faults, faults_at_reboot=before)


def after_reading(health: Health, vitals: Vitals, now: float, *, action_is_outdated: bool = False) -> Health:
    health = without(health, lambda fault: fault.kind in UNREACHABLE)
    health = replace(health, persistence=bool(vitals.persistence), other_driver="")
    if vitals.uptime is not None:
        health = without(health, lambda fault: _predates_start(fault, vitals.uptime or 0, now))
    if vitals.remap_pending is not None:
        health = _follow_remap(health, vitals.remap_pending)
    if vitals.recovery_action is None:
        # This NVIDIA driver cannot withdraw an action, and a reboot does all that any of them asks.
        health = without(health, lambda fault: fault.kind == "recovery-action" and fault.survived_reboot)
    elif not action_is_outdated:
        health = _follow_action(health, vitals.recovery_action, now)
    if vitals.remap_failed:
        health = with_fault(health, Fault("row-remap-failed", "a memory row could not be remapped", now))
    if vitals.fabric is not None:
        health = without(health, lambda fault: fault.kind == "fabric" and vitals.fabric == "ready")
        if vitals.fabric != "ready":
            detail = f"the NVLink fabric is not ready ({vitals.fabric})"
            health = with_fault(health, Fault("fabric", detail, now))
    left = {_signature(fault) for fault in health.faults}
    return replace(health, faults_at_reboot=tuple(each for each in health.faults_at_reboot if each in left))


def _predates_start(fault: Fault, uptime: int, now: float) -> bool:
    # The margin is for the drift between the GPU's clock and the host's.
    return fault.is_event and max(fault.since, fault.latest) < now - uptime * 1.01 - 1


def _follow_remap(health: Health, pending: bool) -> Health:
    health = replace(health, remap_pending=pending)
    if not pending:
        return without(health, lambda fault: fault.awaits_remap)
    return replace(health, faults=tuple(replace(f, awaits_remap=f.is_event) for f in health.faults))


def action_fault(action: int, now: float) -> Fault | None:
    # Action 5 concerns the IMEX domain, not this GPU.
    if action in (0, 5):
        return None
    name = ACTION_NAMES.get(action, f"action-{action}")
    return Fault("recovery-action", f"NVML asks for the recovery action {name}", now, name)


def with_action(health: Health, fault: Fault) -> Health:
    """A GPU has one recovery action at a time."""
    return with_fault(without(health, lambda f: f.kind == fault.kind and f.code != fault.code), fault)


def _follow_action(health: Health, action: int, now: float) -> Health:
    health = replace(health, has_recovery_action=True)
    fault = action_fault(action, now)
    if fault is None:
        return without(health, lambda f: f.kind == "recovery-action" or (f.awaits_reset and action == 0))
    health = with_action(health, fault)
    return after_reset_request(health) if action in RESET_ACTIONS else health


def expire(health: Health, now: float) -> Health:
    return without(health, lambda fault: fault.expires is not None and fault.expires <= now)


def hold_out(before: Health, after: Health, now: float, base_seconds: float) -> Health:
    """Keeps out a GPU that recovers again within a day: `base_seconds`, and four times longer each time."""
    ended = hardware_faults(before)
    # What a reboot has healed is gone from the faults before the first reading confirms it.
    rebooted = any(each.partition("/")[0] not in _NO_STRIKE for each in before.faults_at_reboot)
    is_confirmed = rebooted and not set(before.faults_at_reboot) <= set(after.faults_at_reboot)
    if not (ended or is_confirmed) or hardware_faults(after):
        return after
    strikes = before.strikes + 1 if now - before.recovered < STRIKES_FORGOTTEN_AFTER else 1
    after = replace(after, strikes=strikes, recovered=now)
    if strikes == 1 or not base_seconds:
        return after
    seconds = min(base_seconds * 4 ** min(strikes - 2, 16), LONGEST_HOLD_OUT)
    detail = f"it has failed {strikes} times in a row, so it is held out for {seconds:g} s"
    spans = {fault.span for fault in ended} or {None}
    for span in [None] if None in spans else sorted(span for span in spans if span):
        after = with_fault(after, Fault("hold-out", detail, now, span=span, expires=now + seconds))
    return after


def hardware_faults(health: Health) -> list[Fault]:
    return [fault for fault in health.faults if fault.kind not in _NO_STRIKE]
