"""The one way in which hardware is changed: read a GPU, plan from the records, act."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import structlog
from msgspec.structs import replace

from dra_driver.hardware.nvml.client import Nvml, NvmlRefused
from dra_driver.model.errors import DriverError, TransientError
from dra_driver.model.facts import GpuFacts
from dra_driver.model.gpu import Gpu, Placement
from dra_driver.model.holds import freezing
from dra_driver.model.placement import fits
from dra_driver.model.plan import plan
from dra_driver.model.sharing_plan import freezing_settings
from dra_driver.model.steps import Create, Destroy, SetMigMode, Step, describe
from dra_driver.node.board import Board
from dra_driver.node.ledger import Ledger
from dra_driver.node.sharing import Sharing

log = structlog.get_logger()

T = TypeVar("T")


class Frozen(TransientError):
    pass


class StillStanding(TransientError):
    """NVML refused to destroy the partitions at these sites. All else was done."""

    def __init__(self, message: str, sites: set[tuple[int, int]]) -> None:
        super().__init__(message)
        self.sites = sites


def steps_for(facts: GpuFacts, gpu: Gpu, *, idle: bool = False) -> tuple[Step, ...]:
    uuid = facts.slot.uuid
    holding, leaving = facts.claims.holding(uuid), facts.claims.leaving(uuid)
    if facts.excluded and not holding and not leaving:
        return ()
    return plan(gpu, facts.regime, holding, leaving, idle=idle)


def is_tuned(facts: GpuFacts) -> bool:
    uuid = facts.slot.uuid
    return any(grant.is_tuned for grant in (*facts.claims.holding(uuid), *facts.claims.leaving(uuid)))


def across(uuids: Iterable[str], action: Callable[[str], T]) -> dict[str, T | DriverError]:
    """Acts on each GPU at once, and lets all finish whatever happens to one."""

    def attempt(uuid: str) -> T | DriverError:
        try:
            return action(uuid)
        except DriverError as error:
            return error

    uuids = list(uuids)
    if len(uuids) <= 1:
        return {uuid: attempt(uuid) for uuid in uuids}
    with ThreadPoolExecutor(len(uuids)) as threads:
        return dict(zip(uuids, threads.map(attempt, uuids), strict=True))


class Converger:
    """Every method needs the GPU's lock to be held."""

    def __init__(self, board: Board, ledger: Ledger, nvml: Nvml, sharing: Sharing) -> None:
        self._board = board
        self._ledger = ledger
        self._nvml = nvml
        self._sharing = sharing

    def read(self, uuid: str) -> Gpu:
        gpu = self._nvml.read(uuid, settled=True).gpu
        self._ledger.save_reading(gpu)
        return gpu

    def converge(
        self, uuid: str, deadline: float, *, idle: bool = False, just_read: Gpu | None = None, claim: str = ""
    ) -> Gpu:
        """For one `claim`, by its UID, no other's MPS daemon is waited for."""
        facts = self._ledger.view(uuid)
        gpu = just_read
        tuned = [
            record
            for record in facts.claims.live
            if claim in ("", record.claim.uid) and any(grant.is_tuned for grant in record.holding(uuid))
        ]
        frozen = freezing_settings(facts.all_holds)
        try:
            if not frozen:
                self._sharing.stop_daemons(facts, deadline)
            gpu = gpu or self.read(uuid)
            if frozen and (tuned or any(grant.is_tuned for grant in facts.claims.leaving(uuid))):
                raise Frozen(f"nothing on it is changed while {frozen.detail}")
            self._sharing.restore_settings(facts, gpu, deadline)
            if steps := steps_for(facts, gpu, idle=idle):
                if hold := freezing(facts.all_holds):
                    raise Frozen(f"nothing on it is changed while {hold.detail}")
                try:
                    self._carry_out(facts, gpu, steps, deadline, idle=idle)
                except DriverError as error:
                    with suppress(DriverError):
                        gpu = self.read(uuid)
                    if isinstance(error, NvmlRefused) and SetMigMode(not gpu.mig) in steps:
                        self._board.post_gpu(uuid, mode_refused=facts.mode_refused or time.monotonic())
                    if isinstance(error, StillStanding):
                        self._sharing.bring_up(tuned, gpu, deadline)
                    raise
                gpu = self.read(uuid)
                if any(isinstance(step, SetMigMode) for step in steps):
                    self._board.post_gpu(uuid, mode_refused=None)
            self._sharing.bring_up(tuned, gpu, deadline)
            self._forget_removed_layout(facts, gpu)
            return gpu
        finally:
            # Together, or an offer made between the two would take a claim's partition for a stranger's.
            self._board.post_gpu(uuid, gpu=gpu or facts.gpu, claims=facts.claims)

    def _carry_out(
        self, facts: GpuFacts, gpu: Gpu, steps: tuple[Step, ...], deadline: float, *, idle: bool
    ) -> None:
        """A partition that will not go must not keep other claims from getting theirs, or from ending."""
        refused: dict[Placement, NvmlRefused] = {}
        for step in steps:
            if isinstance(step, Destroy) and not idle:
                try:
                    self._apply(facts, gpu, (step,), deadline)
                except NvmlRefused as error:
                    refused[step.placement] = error
        rest = tuple(step for step in steps if idle or not isinstance(step, Destroy))
        if refused:
            rest = tuple(
                step
                for step in rest
                if isinstance(step, Create) and all(fits(gpu.profiles, (step.placement, p)) for p in refused)
            )
        if rest:
            self._apply(facts, gpu, rest, deadline)
        if refused:
            raise StillStanding("; ".join(map(str, refused.values())), {each.site for each in refused})

    def _apply(self, facts: GpuFacts, gpu: Gpu, steps: tuple[Step, ...], deadline: float) -> None:
        log.info("changing the GPU", gpu=facts.slot.name, steps=[describe(step, gpu) for step in steps])
        self._nvml.apply(gpu.uuid, steps, max(deadline - time.monotonic(), 1))

    def _forget_removed_layout(self, facts: GpuFacts, gpu: Gpu) -> None:
        """Or a partition that someone later makes in the same place would count as the driver's."""
        regime = facts.regime
        if regime.rule.mode == "on-demand" and regime.layout and self._board.node.leading:
            standing = {placement.site for placement in gpu.placements}
            left = tuple(placement for placement in regime.layout if placement.site in standing)
            if left != regime.layout:
                self._ledger.set_regime(gpu.uuid, replace(regime, layout=left))
