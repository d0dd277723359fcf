"""The parts of Pods and of the Node that the driver reads."""

from datetime import datetime

from msgspec import Struct, field

from dra_driver.model.allocation import ResourceClaim


class _Object(Struct, frozen=True, rename="camel"):
    pass


class Owner(_Object, frozen=True):
    name: str = ""
    kind: str = ""
    controller: bool = False


class _Annotations(Struct, frozen=True):
    static_uid: str = field(default="", name="kubernetes.io/config.mirror")


class Metadata(_Object, frozen=True):
    name: str
    uid: str
    namespace: str = ""
    labels: dict[str, str] = {}
    annotations: _Annotations = _Annotations()
    owner_references: tuple[Owner, ...] = ()
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None


class _ClaimName(_Object, frozen=True):
    resource_claim_name: str | None = None


class _SecurityContext(_Object, frozen=True):
    privileged: bool = False


class _Container(_Object, frozen=True):
    name: str
    security_context: _SecurityContext = _SecurityContext()


class _Volume(_Object, frozen=True):
    host_path: _Object | None = None


class _PodSpec(_Object, frozen=True):
    containers: tuple[_Container, ...] = ()
    volumes: tuple[_Volume, ...] = ()
    node_selector: dict[str, str] = {}
    resource_claims: tuple[_ClaimName, ...] = ()


class _PodStatus(_Object, frozen=True):
    phase: str = "Pending"
    resource_claim_statuses: tuple[_ClaimName, ...] = ()
    extended_resource_claim_status: _ClaimName = _ClaimName()


class Pod(_Object, frozen=True):
    metadata: Metadata
    spec: _PodSpec = _PodSpec()
    status: _PodStatus = _PodStatus()

    def __str__(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def kubelet_uid(self) -> str:
        """The kubelet knows a static pod by another UID than the API server does."""
        return self.metadata.annotations.static_uid or self.metadata.uid

    @property
    def reaches_host(self) -> bool:
        """Any tenant can copy a node agent's names and labels, but Pod Security denies it this."""
        privileged = any(container.security_context.privileged for container in self.spec.containers)
        return privileged or any(volume.host_path is not None for volume in self.spec.volumes)

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def claim_names(self) -> list[str]:
        status = self.status
        named = (
            *self.spec.resource_claims,
            *status.resource_claim_statuses,
            status.extended_resource_claim_status,
        )
        return [each.resource_claim_name for each in named if each.resource_claim_name]

    def uses(self, namespace: str, claim_name: str) -> bool:
        return self.metadata.namespace == namespace and claim_name in self.claim_names


class Tenancy(Struct, frozen=True):
    """An unfinished pod of this node, and one of its claims that has devices of this driver."""

    pod: Pod
    claim: ResourceClaim
    devices: frozenset[str]
    """Those that it holds, which leaves out adminAccess."""


class Condition(_Object, frozen=True):
    type: str
    status: str
    message: str = ""


class _NodeStatus(_Object, frozen=True):
    allocatable: dict[str, str] = {}
    conditions: tuple[Condition, ...] = ()


class Node(_Object, frozen=True):
    metadata: Metadata
    status: _NodeStatus = _NodeStatus()
