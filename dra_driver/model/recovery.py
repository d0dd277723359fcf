"""When the driver resets a GPU unasked, and when it asks for a reboot."""

from collections.abc import Iterable

from dra_driver.model.facts import GpuFacts
from dra_driver.model.health import hardware_faults
from dra_driver.model.health_config import HealthConfig
from dra_driver.model.holds import Orders, freezing

ATTEMPTS_FORGOTTEN_AFTER = 24 * 3600
FIRST_PAUSE = 10


def attempts_made(orders: Orders, now: float) -> int:
    """Time does not forget a failed reset, as it does not make the next one go better."""
    recent = now - orders.last_auto_reset < ATTEMPTS_FORGOTTEN_AFTER
    return orders.auto_resets if recent or orders.reset_error else 0


def reboot_has_healed(facts: GpuFacts) -> bool:
    """Whether the resets on record are from an earlier boot, and the GPU, just read, is well."""
    orders = facts.orders
    is_old = bool(orders.auto_resets or orders.reset_error) and orders.reset_boot_id != facts.health.boot_id
    return is_old and orders.reset is None and not hardware_faults(facts.health)


def wants_auto_reset(facts: GpuFacts, config: HealthConfig) -> bool:
    """Leaves aside how many attempts have been made."""
    faults, orders = facts.health.faults, facts.orders
    if not config.auto_reset or facts.excluded or orders.cordon is not None or freezing(facts.all_holds):
        return False
    if facts.health.other_driver or any(hold.withdraws for hold in facts.all_holds):
        return False
    if any(fault.needs_reboot or fault.kind in ("row-remap-failed", "unresponsive") for fault in faults):
        return False
    return any(fault.reset_heals and not fault.survived_reboot for fault in faults)


def auto_reset_due(facts: GpuFacts, config: HealthConfig, now: float) -> float | None:
    """When to reset the GPU, once it is idle; None for not at all."""
    if not wants_auto_reset(facts, config):
        return None
    orders = facts.orders
    attempts = attempts_made(orders, now)
    if attempts >= config.auto_reset_attempts:
        return None
    return orders.last_auto_reset + FIRST_PAUSE * 4 ** (attempts - 1) if attempts else now


def reboot_reasons(gpus: Iterable[GpuFacts]) -> list[str]:
    """What a reboot has already failed to heal is left out, or remediation tools would reboot for ever."""
    return [
        f"{facts.slot.name}: {fault.detail}"
        for facts in sorted(gpus, key=lambda facts: facts.slot.index)
        if not facts.excluded and not facts.health.other_driver
        for fault in facts.health.faults
        if fault.needs_reboot and not fault.survived_reboot
    ]
