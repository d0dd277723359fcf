"""Shows prepared devices in their claims' `status.devices`, off the path of the prepare."""

from dra_driver.cluster.api import ApiError, ApiUnavailable
from dra_driver.cluster.claims import Claims
from dra_driver.model.claims import ClaimRecord, Grant
from dra_driver.model.devices import profile_spelling
from dra_driver.model.gpu import Gpu
from dra_driver.model.sharing_edits import shown
from dra_driver.model.slices import Json, Pool
from dra_driver.node.board import Board
from dra_driver.node.loops import Notices


class ClaimStatus:
    def __init__(self, pool: Pool, board: Board, claims: Claims) -> None:
        self._pool = pool
        self._board = board
        self._claims = claims
        self._notices = Notices()
        self._written: dict[str, list[Json]] = {}

    def step(self) -> None:
        """Only claims that a pod uses are shown. Kubernetes empties the list when it deallocates one."""
        used = {each.claim.metadata.uid: each.claim for each in self._board.node.tenancies or ()}
        gpus = self._board.gpus.values()
        records = {r.claim.uid: r for facts in gpus for r in facts.claims.live if r.claim.uid in used}
        self._written = {uid: self._written.get(uid) or used[uid].shown(self._pool.driver) for uid in records}
        wanted = {uid: self._devices(record) for uid, record in records.items()}
        due = {uid: devices for uid, devices in wanted.items() if devices and devices != self._written[uid]}
        for uid, devices in due.items():
            try:
                self._claims.apply_devices(used[uid].metadata, self._pool.driver, devices)
            except ApiUnavailable:
                raise
            except ApiError as error:
                if error.status == 403:
                    self._notices.say(
                        "rbac",
                        "claims do not show their devices: RBAC lacks a rule for resourceclaims/status",
                    )
            self._written[uid] = devices

    def _devices(self, record: ClaimRecord) -> list[Json]:
        devices = {}
        for grant in record.grants:
            facts = self._board.gpus.get(grant.gpu)
            if facts is None or facts.gpu is None or not (grant.admin or grant.is_met(facts.gpu)):
                return []
            key = {"driver": self._pool.driver, "pool": grant.pool, "device": grant.device.name}
            key |= {"shareID": grant.share.id} if grant.share else {}
            devices[grant.cdi_name] = key | {"data": _data(grant, facts.gpu) | shown(grant)}
        return list(devices.values())


def _data(grant: Grant, gpu: Gpu) -> Json:
    partitions = [
        {
            "uuid": compute.uuid,
            "profile": profile_spelling(profile, compute.slices),
            "gpuInstanceID": partition.id,
        }
        for placement in grant.placements
        if (partition := gpu.partition_at(placement)) and (profile := gpu.profile(placement.profile_id))
        for compute in partition.computes
    ]
    if grant.device.placement and partitions:
        return partitions[grant.device.compute] | {"parentUUID": gpu.uuid}
    return {"uuid": gpu.uuid} | ({"partitions": partitions} if partitions else {})
