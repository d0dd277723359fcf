"""Moves one GPU to the rule that the config has for it, as soon as that disturbs nobody."""

import time

import structlog
from msgspec.structs import replace

from dra_driver.hardware.nvml.client import Nvml
from dra_driver.model.errors import DriverError, TransientError
from dra_driver.model.facts import GpuFacts, Progress
from dra_driver.model.holds import freezing
from dra_driver.model.node_facts import allocations_of
from dra_driver.model.sharing_transition import transition_with_sharing
from dra_driver.model.slots import slot_of
from dra_driver.model.transition import Transition, in_the_way
from dra_driver.node.board import Board
from dra_driver.node.converge import Converger, Frozen, is_tuned, steps_for
from dra_driver.node.ledger import Ledger
from dra_driver.node.loops import backoff
from dra_driver.node.reset import Resetter
from dra_driver.node.specs import Specs
from dra_driver.node.workloads import Workloads

log = structlog.get_logger()

# An allocation shows only when its pod binds, so the driver waits this long after withdrawing a device.
BINDING_DELAY = 2.0
_WHILE_WITHDRAWING = 0.2
_WHILE_BUSY = 0.5
_AFTER_REFUSED_MODE = 60.0
_TIMEOUT = 120.0


class Tender:
    def __init__(
        self,
        uuid: str,
        board: Board,
        ledger: Ledger,
        nvml: Nvml,
        converger: Converger,
        specs: Specs,
        workloads: Workloads,
        resetter: Resetter,
    ) -> None:
        self.stale = True
        """Whether the GPU or its records may differ from the board."""
        self._uuid = uuid
        self._board = board
        self._ledger = ledger
        self._nvml = nvml
        self._converger = converger
        self._specs = specs
        self._workloads = workloads
        self._resetter = resetter
        self._goal: object = None
        self._withdrawn_since: float | None = None
        self._failures = 0
        self._not_before = 0.0

    @property
    def _facts(self) -> GpuFacts:
        return self._board.gpus[self._uuid]

    def step(self) -> float | None:
        if self._uuid not in self._board.gpus:
            return None
        next_reset = self._resetter.attend(self._uuid)
        try:
            self._restore()
        except DriverError as error:
            self.stale = True
            self._report(Progress("pending" if isinstance(error, TransientError) else "failed", str(error)))
            # A layout that cannot be restored may still be replaced.
            if self._facts.gpu is None or self._facts.verdict.rule in (None, self._facts.regime.rule):
                raise
        waits = next_reset, self._follow_rule(), self._reconsider_mode(), self.stale and 5.0
        return min(filter(None, waits), default=None)

    def _reconsider_mode(self) -> float | None:
        """Only a claim can show that the mode switches again, so the devices return when it is likely to."""
        refused = self._facts.mode_refused
        if refused is None:
            return None
        if (wait := refused + _AFTER_REFUSED_MODE - time.monotonic()) > 0:
            return wait
        if self._nvml.processes(self._uuid):
            return _AFTER_REFUSED_MODE / 6
        self._board.post_gpu(self._uuid, mode_refused=None)
        return None

    def _restore(self) -> None:
        facts = self._facts
        if not self.stale and not (
            facts.gpu and steps_for(facts, facts.gpu) and not freezing(facts.all_holds)
        ):
            return
        self.stale = False
        deadline = time.monotonic() + _TIMEOUT
        with self._ledger.locks.gpus([self._uuid], deadline):
            try:
                self._converger.converge(self._uuid, deadline)
            except Frozen:
                # No reading shows that a setting or a daemon is still due.
                self.stale |= is_tuned(self._facts)
            finally:
                for record in self._facts.claims.live:
                    self._specs.refresh(record)

    def _follow_rule(self) -> float | None:
        facts, features = self._facts, self._board.node.features
        if facts.gpu is None or features is None:
            return None
        change = transition_with_sharing(facts, facts.gpu, features)
        if change is None:
            self._goal = None
            self._report(
                Progress("failed", facts.verdict.error)
                if facts.verdict.error
                else Progress("applied", rule=facts.verdict.rule)
            )
            return None
        if (change.regime, change.staying) != self._goal:
            self._goal, self._withdrawn_since = (change.regime, change.staying), None
            self._failures, self._not_before = 0, 0.0
        if (hold := freezing(facts.all_holds)) and (change.steps or hold.reason != "mig-manager"):
            self._report(Progress("pending", f"nothing on it is changed while {hold.detail}"))
            return _WHILE_BUSY * 4
        withdrawn = change.is_harmless or self._is_withdrawn(change, facts)
        if obstacle := in_the_way(change, facts):
            self._report(Progress("pending", f"it changes once it is idle: {obstacle}"))
            return _WHILE_BUSY
        if not withdrawn:
            self._report(Progress("pending", "withdrawing what is to go"))
            return _WHILE_WITHDRAWING
        if (wait := self._not_before - time.monotonic()) > 0:
            return wait
        return self._attempt(change)

    def _is_withdrawn(self, change: Transition, facts: GpuFacts) -> bool:
        listed = self._board.node.listed
        if listed is None or any(slot_of(name, [facts.slot]) for name in listed - change.staying):
            self._withdrawn_since = None
            return False
        self._withdrawn_since = self._withdrawn_since or time.monotonic()
        return time.monotonic() - self._withdrawn_since >= BINDING_DELAY

    def _attempt(self, change: Transition) -> float:
        deadline = time.monotonic() + _TIMEOUT
        longest = 5.0
        try:
            with self._ledger.locks.gpus([self._uuid], deadline):
                obstacle = self._obstacle(change)
                if obstacle is None:
                    longest = 300.0
                    self._change(change, deadline)
            if not obstacle:
                return 0.001
            self._report(Progress("pending", f"it changes once it is idle: {obstacle}"))
        except DriverError as error:
            self._report(Progress("pending" if isinstance(error, TransientError) else "failed", str(error)))
        self._failures += 1
        wait = backoff(self._failures, 2.0, longest)
        self._not_before = time.monotonic() + wait
        return wait

    def _obstacle(self, change: Transition) -> str | None:
        """Looks again under the lock, at first hand. None clears the way; an empty text says "plan again"."""
        facts, features = self._ledger.view(self._uuid), self._board.node.features
        if not change.is_harmless:
            allocated = allocations_of(self._workloads.fetch()).get(facts.slot.name, frozenset())
            facts = replace(facts, gpu=self._converger.read(self._uuid), allocated=allocated)
        self._board.post_gpu(self._uuid, gpu=facts.gpu, claims=facts.claims)
        if (
            facts.gpu is None
            or features is None
            or transition_with_sharing(facts, facts.gpu, features) != change
        ):
            return ""
        if change.steps and (hold := freezing(self._facts.all_holds)):
            return hold.detail
        if change.steps and not in_the_way(change, facts) and (processes := self._nvml.processes(self._uuid)):
            return f"{', '.join(map(str, processes))} runs on it"
        return in_the_way(change, facts) or None

    def _change(self, change: Transition, deadline: float) -> None:
        if change.regime != self._facts.regime:
            self._ledger.set_regime(self._uuid, change.regime)
        if not change.steps:
            return
        try:
            self._converger.converge(self._uuid, deadline, idle=True)
        except DriverError:
            gpu = self._facts.gpu
            if gpu is None or not gpu.mode_change_needs_reset or gpu.mig == gpu.mig_pending:
                raise
            try:
                self._resetter.perform(self._uuid)
            except DriverError as error:
                raise TransientError(f"the change of MIG mode is pending until a reset: {error}") from None
            self._converger.converge(self._uuid, time.monotonic() + _TIMEOUT, idle=True)
        gpu = self._facts.gpu
        if gpu and steps_for(self._facts, gpu, idle=True):
            raise DriverError("NVML accepted the change, but the GPU does not show it")

    def _report(self, progress: Progress) -> None:
        facts = self._facts
        if progress == facts.progress:
            return
        self._board.post_gpu(self._uuid, progress=progress)
        if progress.state == "failed":
            log.error(f"{facts.slot.title}: {progress.detail}", gpu=facts.slot.name)
        elif progress.detail:
            log.info("its rule is pending", gpu=facts.slot.name, reason=progress.detail)
        elif facts.verdict.warning:
            log.warning(f"{facts.slot.title}: {facts.verdict.warning}", gpu=facts.slot.name)
        elif facts.regime.rule.mode != "as-found":
            log.info("its rule is applied", gpu=facts.slot.name, mode=facts.regime.rule.mode)
