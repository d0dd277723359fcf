"""Converge's part for sharing: a GPU's settings and MPS daemons follow its claims' records."""

import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from dra_driver.hardware import gpu_settings, hami
from dra_driver.hardware.nvml.protocol import change_lock_name
from dra_driver.hardware.roots import Roots
from dra_driver.model import sharing_plan as plan
from dra_driver.model.cdi import Edits
from dra_driver.model.claims import ClaimRecord, Grant
from dra_driver.model.errors import DriverError, TransientError
from dra_driver.model.facts import GpuFacts
from dra_driver.model.gpu import Gpu
from dra_driver.model.sharing import Settings, Terms
from dra_driver.model.sharing_edits import hami_edits, mps_edits, under_hami
from dra_driver.node.board import Board
from dra_driver.node.ledger import Ledger
from dra_driver.node.sharing_daemons import Daemons
from dra_driver.store import files

_HAMI_PREFIX = "gpu-dra-hami-"
_LOCK_TIMEOUT = 30


class Unenforced(DriverError):
    """A container that started now would run without its limits."""


class Sharing:
    """The methods that take a GPU's facts need its lock to be held."""

    def __init__(
        self,
        board: Board,
        ledger: Ledger,
        roots: Roots,
        runtime_root: Path,
        folder: Path,
        daemons: Daemons,
        mode: str,
    ) -> None:
        self._board = board
        self._ledger = ledger
        self._roots = roots
        self._runtime_root = runtime_root
        self._folder = str(folder)
        self._hami_locks = f"{folder}/gpu-dra-vgpulock"
        self._daemons = daemons
        self._mode = mode

    @property
    def terms(self) -> Terms:
        node = self._board.node
        return Terms(None if node.entries is None else node.config.sharing, self._mode)

    def admit(self, record: ClaimRecord, gpus: Mapping[str, GpuFacts], deadline: float) -> ClaimRecord:
        """Refuses a claim whose enforcer cannot run, and adds what to restore after it. Changes nothing."""
        self._check_libraries(record)
        if not any(grant.is_tuned for grant in record.grants):
            return record
        if plan.daemon_names(record.grants):
            self._daemons.launch()
        grants = []
        for grant in record.grants:
            claims = gpus[grant.gpu].claims
            # While an earlier claim's values are in force, the true originals are in its record.
            known = plan.originals([*claims.holding(grant.gpu), *claims.leaving(grant.gpu)])
            found = known | gpu_settings.read(self._roots, grant.gpu, grant.settings - known, deadline)
            grants.append(replace(grant, found=found & grant.settings))
        return replace(record, grants=tuple(grants))

    def stop_daemons(self, facts: GpuFacts, deadline: float) -> None:
        """Needs no reading, so a daemon never outlives its claims on a GPU that has stopped answering."""
        holding, leaving = facts.claims.holding(facts.slot.uuid), facts.claims.leaving(facts.slot.uuid)
        for name in plan.daemon_names(leaving) - plan.daemon_names(holding):
            self._daemons.stop(name, deadline)
        for daemon_id in {grant.inherited_mps for grant in leaving} - {""}:
            self._daemons.stop_inherited(daemon_id)

    def restore_settings(self, facts: GpuFacts, gpu: Gpu, deadline: float) -> None:
        self._write(gpu.uuid, plan.to_restore(facts.claims, gpu), deadline)

    def bring_up(self, records: list[ClaimRecord], gpu: Gpu, deadline: float) -> None:
        """One claim's failure keeps no other's daemon down."""
        settings = plan.wanted(grant for record in records for grant in record.holding(gpu.uuid))
        actions: dict[str, Callable[[], None]] = {"": partial(self._write, gpu.uuid, settings, deadline)}
        for record in records:
            for name in plan.daemon_names(record.holding(gpu.uuid)):
                # Of several GPUs, the last to be converged finds all the devices there.
                others = {uuid: self._ledger.recorded_reading(uuid) for uuid in record.gpus}
                if daemon := plan.daemon_of(name, record, others | {gpu.uuid: gpu}):
                    actions[name] = partial(self._daemons.ensure, daemon, deadline)
        errors = []
        for action in actions.values():
            try:
                action()
            except DriverError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def edits(self, record: ClaimRecord, grant: Grant, gpus: Mapping[str, Gpu]) -> Edits:
        """What a container needs for its limits. HAMi-core's files are derived, as the spec is."""
        edits = Edits()
        if grant.mps:
            daemon = plan.daemon_of(grant.mps.daemon, record, gpus)
            if daemon is None or not self._daemons.is_ready(daemon):
                raise Unenforced(f"{grant.device.name}: the MPS daemon {grant.mps.daemon} is not running")
            edits = mps_edits(record, grant, str(self._daemons.folder(daemon.name)))
        if any(map(under_hami, record.grants)):
            self._check_libraries(record)
            folder, locks = self._hami_folder(record.claim.uid), self._hami_locks
            with self._ledger.locks.hold("hami", time.monotonic() + _LOCK_TIMEOUT):
                hami.make_folder(Path(folder), Path(locks))
            edits += hami_edits(record, grant, gpus, folder, locks)
        return edits

    def remove_files(self, claim_uid: str) -> None:
        hami.remove_folder(self._hami_folder(claim_uid))
        if os.path.lexists(self._hami_locks):
            with self._ledger.locks.hold("hami", time.monotonic() + _LOCK_TIMEOUT):
                if not self.claims_with_files():
                    hami.remove_folder(self._hami_locks)

    def claims_with_files(self) -> set[str]:
        names = files.names(self._folder)
        return {name.removeprefix(_HAMI_PREFIX) for name in names if name.startswith(_HAMI_PREFIX)}

    def _hami_folder(self, claim_uid: str) -> str:
        return f"{self._folder}/{_HAMI_PREFIX}{claim_uid}"

    def _check_libraries(self, record: ClaimRecord) -> None:
        for library in {grant.share.library for grant in record.grants if grant.share and under_hami(grant)}:
            try:
                hami.check_library(self._roots, self._runtime_root, library)
            except TransientError:
                raise
            except DriverError as error:
                raise Unenforced(str(error)) from None

    def _write(self, uuid: str, settings: Settings, deadline: float) -> None:
        if settings:
            with self._ledger.locks.hold(change_lock_name(uuid), deadline) as lock:
                gpu_settings.write(self._roots, uuid, settings, deadline, lock)
