"""A single look at the GPUs, and what a config would make of them. It changes nothing."""

import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from dra_driver.hardware.host import Host
from dra_driver.hardware.nvml.client import Nvml
from dra_driver.model.claims import GpuClaims
from dra_driver.model.config import Config
from dra_driver.model.entries import Entry
from dra_driver.model.facts import Features, GpuFacts
from dra_driver.model.offer import wanted_regime
from dra_driver.model.plan import plan, predict
from dra_driver.model.slots import assign, in_pci_order
from dra_driver.model.steps import Step
from dra_driver.model.xids import XidSwitches
from dra_driver.node.board import Board
from dra_driver.node.converge import across
from dra_driver.node.ledger import SLOTS, Ledger
from dra_driver.node.watch import Examiner
from dra_driver.node.xids import XidIntake

EVERY_FEATURE = Features(taints=True, counters="beside-devices", consumable_capacity=True, version=(1, 36, 2))


class Forecast(Struct, frozen=True):
    now: GpuFacts
    then: GpuFacts
    steps: tuple[Step, ...]


def survey(
    host: Host,
    nvml: Nvml,
    switches: XidSwitches,
    state: Path | None,
    config: Config,
    entries: tuple[Entry, ...],
) -> tuple[list[Forecast], int]:
    """Also returns how many GPUs did not answer. A running driver's `state` is read from a copy."""
    scanned = nvml.scan()
    with tempfile.TemporaryDirectory() as scratch:
        if state:
            with suppress(OSError):
                shutil.copytree(
                    state, scratch, ignore=shutil.ignore_patterns("*.sock", "locks"), dirs_exist_ok=True
                )
        board = Board()
        board.post(config=config, entries=entries)
        ledger = Ledger(scratch, board, host, time.time)
        recorded = ledger.slots.read_if_whole(SLOTS) or ()
        is_this_node = {slot.uuid for slot in recorded} & {each.uuid for each in scanned.gpus}
        bound = [address for address, driver in host.pci_gpus().items() if driver == "nvidia"]
        for slot in assign(
            recorded if is_this_node else (), in_pci_order(scanned.gpus, scanned.count, host.pci_gpus())
        ):
            board.add(ledger.recall(slot))
        examiner = Examiner(board, ledger, host, nvml, XidIntake(board, ledger, host, switches), switches)

        def read(uuid: str) -> None:
            reading = nvml.read(uuid)
            health = replace(
                board.gpus[uuid].health, has_recovery_action=reading.vitals.recovery_action is not None
            )
            board.post_gpu(uuid, gpu=reading.gpu, health=health)

        across(board.gpus, read)
        across(board.gpus, lambda uuid: examiner.examine(uuid, by_admin=True))
        forecasts = [
            _forecast(facts) for facts in sorted(board.gpus.values(), key=lambda facts: facts.slot.index)
        ]
    return forecasts, max(max(scanned.count, len(bound)) - len(forecasts), 0)


def _forecast(facts: GpuFacts) -> Forecast:
    if facts.gpu is None:
        return Forecast(facts, facts, ())
    regime = wanted_regime(facts, facts.gpu, EVERY_FEATURE)
    steps = plan(facts.gpu, regime, (), (), idle=True)
    claims = GpuClaims() if steps else facts.claims
    return Forecast(facts, replace(facts, gpu=predict(facts.gpu, steps), regime=regime, claims=claims), steps)
