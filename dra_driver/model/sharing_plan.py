"""The settings and MPS daemons that should exist for the claims of a GPU."""

from collections.abc import Iterable, Mapping
from functools import reduce
from operator import or_

from msgspec import Struct

from dra_driver.model.claims import ClaimRecord, GpuClaims, Grant
from dra_driver.model.gpu import Gpu
from dra_driver.model.holds import Hold, freezing
from dra_driver.model.sharing import FACTORY_SETTINGS, Settings

DAEMON_PREFIX = "gpu-dra-mps-"


class Daemon(Struct, frozen=True):
    name: str
    epoch: str
    """A daemon of another boot or NVIDIA driver is not this one."""
    memory_mib: tuple[tuple[str, int | None], ...]
    """Each device's UUID, sorted, and its limit."""
    threads: int | None
    multi_user: bool

    @property
    def uuids(self) -> list[str]:
        return [uuid for uuid, _ in self.memory_mib]


def uuid_of(grant: Grant, gpu: Gpu) -> str | None:
    if grant.device.placement is None:
        return gpu.uuid
    partition = gpu.partition_at(grant.device.placement)
    return partition.computes[grant.device.compute].uuid if partition else None


def daemon_names(grants: Iterable[Grant]) -> set[str]:
    return {grant.mps.daemon for grant in grants if grant.mps}


def daemon_of(name: str, record: ClaimRecord, gpus: Mapping[str, Gpu | None]) -> Daemon | None:
    """None until all its devices exist, which may be on several GPUs."""
    daemon, limits = None, {}
    for grant in record.grants:
        if grant.mps and grant.mps.daemon == name:
            gpu = gpus.get(grant.gpu)
            if gpu is None or (uuid := uuid_of(grant, gpu)) is None:
                return None
            limits[uuid] = grant.mps.memory_mib
            memory = tuple(sorted(limits.items()))
            daemon = Daemon(name, gpu.epoch, memory, grant.mps.threads, grant.mps.multi_user)
    return daemon


def wanted(grants: Iterable[Grant]) -> Settings:
    return reduce(or_, (grant.settings for grant in grants), Settings())


def originals(grants: Iterable[Grant]) -> Settings:
    """How the GPU was before these claims. A rebuilt record no longer knows, so defaults stand in."""
    grants = list(grants)
    return reduce(or_, (grant.found for grant in grants), Settings()) | (FACTORY_SETTINGS & wanted(grants))


def to_restore(claims: GpuClaims, gpu: Gpu) -> Settings:
    """A setting goes back when the last claim that has a stake in it ends."""
    due = originals(claims.leaving(gpu.uuid)) - originals(claims.holding(gpu.uuid))
    # MIG mode has no time slice to set.
    return Settings(due.compute_mode) if gpu.mig else due


def freezing_settings(holds: Iterable[Hold]) -> Hold | None:
    """NVIDIA's MIG manager owns the layout only."""
    return freezing(hold for hold in holds if hold.reason != "mig-manager")
