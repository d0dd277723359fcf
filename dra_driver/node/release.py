"""The end of a claim: when its hardware may be taken back, and taking it back."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import structlog
from msgspec.structs import replace

from dra_driver.cluster.claims import Claims
from dra_driver.hardware import containers
from dra_driver.hardware.nvml.client import NvmlRefused
from dra_driver.model.claims import ClaimRecord, ClaimRef, Unreadable
from dra_driver.model.devices import Device
from dra_driver.model.errors import DriverError
from dra_driver.model.holds import freezing
from dra_driver.model.sharing_plan import freezing_settings
from dra_driver.model.slices import Pool
from dra_driver.model.slots import slot_of
from dra_driver.node.board import Board
from dra_driver.node.converge import Converger, StillStanding, across
from dra_driver.node.ledger import Ledger
from dra_driver.node.specs import Specs
from dra_driver.store.claims import Stored

log = structlog.get_logger()


class Releaser:
    def __init__(
        self,
        pool: Pool,
        board: Board,
        ledger: Ledger,
        converger: Converger,
        specs: Specs,
        claims: Claims,
        processes: Path,
    ) -> None:
        self.on_leftovers: Callable[[], None] = lambda: None
        self._pool = pool
        self._board = board
        self._ledger = ledger
        self._converger = converger
        self._specs = specs
        self._claims = claims
        self._processes = processes

    def unprepare(self, ref: ClaimRef, deadline: float) -> tuple[str, ...]:
        """Returns the devices. What cannot be undone now is collected later, so that the pod can end."""
        with self.locked(ref.uid, deadline) as stored:
            if stored is None:
                self._specs.remove(ref.uid)
                return ()
            record = stored.record
            if isinstance(record, Unreadable):
                if not record.is_newer:
                    self._ledger.claims.restage(stored, "ended")
            elif self._may_be_in_use(record, ref):
                self._ledger.claims.restage(stored, "ended")
            elif self.release(stored, deadline):
                return record.devices
        self.on_leftovers()
        return record.devices if isinstance(record, ClaimRecord) else ()

    def release(self, stored: Stored, deadline: float) -> bool:
        """Undoes a claim whose GPUs are locked. Returns whether nothing is left to do."""
        record = stored.record
        assert isinstance(record, ClaimRecord)
        self._specs.remove(record.claim.uid)
        changed = [uuid for uuid in record.gpus if record.changes(uuid) and uuid in self._board.gpus]
        failed: dict[str, object] = {}
        if changed:
            was_released, stored = stored.stage == "released", self._ledger.claims.restage(stored, "released")
            outcomes = across(
                changed, lambda uuid: self._converger.converge(uuid, deadline, claim=record.claim.uid)
            )
            failed = {uuid: each for uuid, each in outcomes.items() if _is_not_undone(record, uuid, each)}
            for uuid, error in failed.items() if not was_released else ():
                name = self._board.gpus[uuid].slot.name
                log.warning("not undone yet; will retry", claim=str(record.claim), gpu=name, error=str(error))
        if not failed:
            self._ledger.claims.remove(stored)
        elif (rest := self._left_to_undo(record, failed)).grants != record.grants:
            self._ledger.claims.write(rest, "released", replacing=stored)
        for uuid in record.gpus:
            self._board.post_gpu(uuid, claims=self._ledger.claims.of_gpu(uuid))
        return not failed

    def _left_to_undo(self, record: ClaimRecord, failed: Mapping[str, object]) -> ClaimRecord:
        """A place that has been emptied is given up, or what someone later makes there would be destroyed."""
        grants = []
        for grant in (grant for grant in record.grants if grant.gpu in failed):
            gpu = self._board.gpus[grant.gpu].gpu
            was_read = gpu is not None and isinstance(failed[grant.gpu], NvmlRefused | StillStanding)
            if gpu and was_read and grant.device.on_demand and grant.needs_mig:
                standing = {placement.site for placement in gpu.placements}
                left = tuple(placement for placement in grant.placements if placement.site in standing)
                if left != grant.placements:
                    grant = replace(grant, device=Device(grant.device.name, on_demand=True), layout=left)
            grants.append(grant)
        return ClaimRecord.of(record.claim, grants)

    def collect(self, uid: str, deadline: float, *, to_prepare_anew: bool = False) -> bool:
        """Releases a claim that is over, though the kubelet has not said so or said it too early."""
        with self.locked(uid, deadline) as stored:
            if stored is None:
                return True
            record = stored.record
            if isinstance(record, Unreadable) or self._is_frozen(record):
                return False
            if stored.stage != "released":
                is_void = to_prepare_anew and self.has_lost_a_gpu(record)
                if not (
                    is_void or self._is_over(record, ended=stored.stage == "ended")
                ) or self.container_runs(uid):
                    return False
                log.info("collected", claim=str(record.claim), devices=record.devices)
            return self.release(stored, deadline)

    def has_lost_a_gpu(self, record: ClaimRecord) -> bool:
        """Whether another board has taken the place, and the name, of one of the claim's GPUs."""
        gpus = self._board.gpus
        return any(
            grant.gpu not in gpus and slot_of(grant.device.name, (facts.slot for facts in gpus.values()))
            for grant in record.grants
        )

    def container_runs(self, uid: str) -> bool:
        return containers.runs(self._processes, uid)

    @contextmanager
    def locked(self, uid: str, deadline: float) -> Iterator[Stored | None]:
        """A claim's record, as it is once its GPUs are locked."""
        while stored := self._ledger.claims.find(uid):
            gpus = self._gpus(stored)
            with self._ledger.locks.gpus(gpus, deadline):
                stored = self._ledger.claims.reread(stored)
                if stored is None or set(self._gpus(stored)) <= set(gpus):
                    yield stored
                    return
            if time.monotonic() > deadline:
                raise DriverError("the claim's record keeps changing")
        yield None

    def _gpus(self, stored: Stored) -> list[str]:
        if isinstance(stored.record, ClaimRecord):
            return list(stored.record.gpus)
        return self._ledger.claims.gpus_of(stored, self._board.gpus)

    def _is_frozen(self, record: ClaimRecord) -> bool:
        known = (uuid for uuid in record.gpus if uuid in self._board.gpus)
        return any(
            (freezing if record.cuts(uuid) else freezing_settings)(self._ledger.view(uuid).all_holds)
            for uuid in known
            if record.changes(uuid)
        )

    def _may_be_in_use(self, record: ClaimRecord, ref: ClaimRef) -> bool:
        """Some kubelets unprepare a shared claim when its first pod ends."""
        pods = self._board.node.pods
        users = [pod for pod in pods or () if pod.uses(ref.namespace, ref.name)]
        if any(pod.metadata.deletion_timestamp is None for pod in users):
            return True
        at_stake = pods is None or len(users) > 1 or any(record.changes(uuid) for uuid in record.gpus)
        return at_stake and self.container_runs(ref.uid)

    def _is_over(self, record: ClaimRecord, *, ended: bool) -> bool:
        """Only on the API server's word. An error is raised, and never taken for an answer."""
        node, ref = self._board.node, record.claim
        if not ref.name:
            # NVIDIA's driver kept no name, so its claim is over when no pod of this node has it.
            return node.tenancies is not None and all(t.claim.metadata.uid != ref.uid for t in node.tenancies)
        if (
            ended
            and node.pods is not None
            and not any(pod.uses(ref.namespace, ref.name) for pod in node.pods)
        ):
            return True
        claim = self._claims.get(ref)
        return claim is None or not claim.is_recorded_in(record, self._pool.driver, self._pool.node)


def _is_not_undone(record: ClaimRecord, uuid: str, outcome: object) -> bool:
    if isinstance(outcome, StillStanding):
        return any(p.site in outcome.sites for grant in record.holding(uuid) for p in grant.placements)
    return isinstance(outcome, DriverError)
