"""GPUs, layouts and slices as plain values, for tests of the pure functions."""

from collections import Counter

from msgspec.structs import replace

from dra_driver.model.devices import Regime
from dra_driver.model.entries import parse_entries
from dra_driver.model.facts import Features, GpuFacts
from dra_driver.model.gpu import MIB, Gpu, Profile
from dra_driver.model.offer import offer
from dra_driver.model.plan import plan, predict, regime_for
from dra_driver.model.policy import verdict_for
from dra_driver.model.quantity import parse_quantity
from dra_driver.model.slices import Pool, render
from dra_driver.model.slots import Slot
from dra_driver.sim.models import MODELS

MIG_MODELS = [name for name, model in MODELS.items() if model.profiles]
POOL = Pool("gpu.nvidia.com", "node")
FEATURES = Features(taints=True, counters="beside-devices")
ON_DEMAND = {"mig-enabled": "on-demand"}
OFF = {"mig-enabled": False}


def static(counts):
    return {"mig-enabled": True, "mig-devices": counts}


def entries(*written):
    return parse_entries(list(written), "layout")


def gpu(model="A100-40GB", index=0):
    known = MODELS[model]
    mode = False if known.profiles else None
    return Gpu(
        uuid=f"GPU-{index:08x}-aaaa-bbbb-cccc-000000000000",
        minor=index,
        pci_bus_id=f"0000:{0x10 + index:02x}:00.0",
        pci_device_id=known.pci_id,
        pci_subsystem_id=known.pci_subsystem_id,
        product=known.product,
        brand="Nvidia",
        architecture="Ampere",
        compute_capability=known.capability,
        memory_bytes=known.memory_mib * MIB,
        driver_version="580.105.08",
        cuda_version=13000,
        mig=mode,
        mig_pending=mode,
        profiles=tuple(
            Profile(**{field: getattr(each, field) for field in Profile.__struct_fields__})
            for each in known.profiles
        ),
    )


def at(of, profile, start):
    return next(each for each in of.profiles if each.name == profile).at(start)


def applied(of, entry):
    """The facts of an idle GPU once it follows the entry."""
    verdict = verdict_for(entries(entry), of, of.minor)
    regime = regime_for(verdict.rule, of, Regime())
    slot = Slot(of.uuid, of.minor, of.minor, of.pci_bus_id, of.product)
    return GpuFacts(slot, predict(of, plan(of, regime, (), (), idle=True)), verdict, regime)


def edited(facts, entry):
    return replace(facts, verdict=verdict_for(entries(entry), facts.gpu, facts.slot.index))


def slices(*facts, features=FEATURES):
    return render([offer(each, features) for each in facts], features, POOL)


def devices(rendered):
    return {each["name"]: each for content in rendered.values() for each in content.get("devices", ())}


def fits_counters(rendered, names):
    """The scheduler's sum, which leaves out a device that is no longer listed."""
    listed, used = devices(rendered), Counter()
    for name in names:
        for taken in listed.get(name, {}).get("consumesCounters", ()):
            for counter, amount in taken["counters"].items():
                used[taken["counterSet"], counter] += parse_quantity(amount["value"])
    sets = {each["name"]: each for content in rendered.values() for each in content.get("sharedCounters", ())}
    return all(n <= parse_quantity(sets[of]["counters"][name]["value"]) for (of, name), n in used.items())
