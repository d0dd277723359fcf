"""Keeps each prepared claim's CDI spec true to the hardware."""

import time
from collections.abc import Mapping
from pathlib import Path

from dra_driver.hardware import containers
from dra_driver.hardware.device_nodes import DeviceNodes
from dra_driver.hardware.driver_files import driver_edits, socket_edits
from dra_driver.hardware.ldcache import ldcache_edits
from dra_driver.hardware.roots import Roots
from dra_driver.model import cdi
from dra_driver.model.claims import ClaimRecord, Grant
from dra_driver.model.errors import DriverError, TransientError
from dra_driver.model.gpu import Gpu
from dra_driver.node.ledger import Ledger
from dra_driver.node.sharing import Sharing, Unenforced
from dra_driver.store.cdi import CdiFiles

_LOCK_TIMEOUT = 60


class DeviceAbsent(TransientError):
    pass


class Specs:
    def __init__(
        self, driver: str, roots: Roots, runtime_root: Path, files: CdiFiles, ledger: Ledger, sharing: Sharing
    ) -> None:
        self.files = files
        self._driver = driver
        self._roots = roots
        self._runtime_root = runtime_root
        self._ledger = ledger
        self.sharing = sharing
        self._nodes = DeviceNodes(roots)
        self._driver_files: dict[tuple[str, str], cdi.Edits] = {}

    def write(self, record: ClaimRecord, gpus: Mapping[str, Gpu | None]) -> list[tuple[str, ...]]:
        """Returns the CDI IDs of each grant, which stay the same for as long as the claim does."""
        uid = record.claim.uid
        if not record.grants:
            return []
        if record.adopted and self.files.has_inherited(uid) and all(g.adopted_cdi_ids for g in record.grants):
            return [grant.adopted_cdi_ids for grant in record.grants]
        present = {uuid: gpu for uuid, gpu in gpus.items() if gpu}
        if unread := [grant.device.name for grant in record.grants if grant.gpu not in present]:
            raise DeviceAbsent(f"{unread[0]}: NVML has not shown this GPU")
        common = self._files_of(present[record.gpus[0]]) + self._nodes.common()
        common += socket_edits(self._roots) + containers.marker(uid)
        # A device that the claim has twice, once with adminAccess, is described by the grant that holds it.
        grants = sorted(record.grants, key=lambda grant: not grant.admin)
        devices = {
            grant.cdi_name: self._edits(grant, present[grant.gpu])
            + self.sharing.edits(record, grant, present)
            for grant in grants
        }
        self.files.remove_inherited(uid)
        self.files.write(uid, cdi.render(self._driver, uid, common, devices))
        return [(cdi.device_id(self._driver, uid, grant.cdi_name),) for grant in record.grants]

    def refresh(self, record: ClaimRecord) -> None:
        """For a caller that holds one of the claim's GPUs. A spec with old numbers is worse than none."""
        with self._ledger.locks.hold("cdi", time.monotonic() + _LOCK_TIMEOUT):
            try:
                self.write(record, {uuid: self._ledger.recorded_reading(uuid) for uuid in record.gpus})
            except (DeviceAbsent, Unenforced):
                self.files.remove(record.claim.uid)

    def remove(self, claim_uid: str) -> None:
        self.files.remove(claim_uid)
        self.files.remove_inherited(claim_uid)
        self.sharing.remove_files(claim_uid)

    def forget_driver_files(self) -> None:
        self._driver_files = {}

    def _files_of(self, gpu: Gpu) -> cdi.Edits:
        key = gpu.epoch, gpu.driver_version
        edits = self._driver_files.get(key)
        if edits is None:
            edits = driver_edits(self._roots, gpu.driver_version) + ldcache_edits(self._runtime_root)
            self._driver_files = {key: edits}
        return edits

    def _edits(self, grant: Grant, gpu: Gpu) -> cdi.Edits:
        edits = self._nodes.gpu(gpu.minor, gpu.pci_bus_id)
        if gpu.mig and not grant.needs_mig and not grant.admin:
            raise DeviceAbsent(f"{grant.device.name} is in MIG mode, so it cannot be used whole")
        for placement in grant.placements:
            partition = gpu.partition_at(placement)
            if partition is None and grant.admin:
                continue
            if partition is None:
                raise DeviceAbsent(
                    f"{grant.device.name}: the partition {gpu.describe(placement)} does not exist"
                )
            computes = partition.computes if grant.layout else [partition.computes[grant.device.compute]]
            for compute in computes:
                try:
                    edits += self._nodes.partition(gpu.minor, partition.id, compute.id)
                except DriverError as error:
                    raise DeviceAbsent(f"{grant.device.name}: {error}") from None
        return cdi.Edits(edits.env, tuple(dict.fromkeys(edits.device_nodes)), edits.mounts, edits.hooks)
