"""The parts of a cluster's objects that the scheduler's choice of GPUs depends on."""

from typing import Any

from msgspec import Struct

from dra_driver.model.allocation import Allocated, Result
from dra_driver.model.claims import Toleration


class _Object(Struct, frozen=True, rename="camel"):
    pass


class Metadata(_Object, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    labels: dict[str, str] = {}
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None


class Amount(_Object, frozen=True):
    value: str


class _Range(_Object, frozen=True):
    min: str = "0"
    max: str | None = None
    step: str | None = None


class RequestPolicy(_Object, frozen=True):
    default: str | None = None
    valid_values: tuple[str, ...] = ()
    valid_range: _Range | None = None


class Capacity(Amount, frozen=True):
    request_policy: RequestPolicy = RequestPolicy()


class _Consumption(_Object, frozen=True):
    counter_set: str
    counters: dict[str, Amount] = {}


class _CounterSet(_Object, frozen=True):
    name: str
    counters: dict[str, Amount] = {}


class Taint(_Object, frozen=True):
    key: str
    effect: str
    value: str = ""

    def __str__(self) -> str:
        return f"{self.key}={self.value}" if self.value else self.key


class Device(_Object, frozen=True):
    name: str
    attributes: dict[str, dict[str, Any]] = {}
    capacity: dict[str, Capacity] = {}
    consumes_counters: tuple[_Consumption, ...] = ()
    taints: tuple[Taint, ...] = ()
    allow_multiple_allocations: bool = False

    def attribute(self, name: str) -> Any:
        return next(iter(self.attributes.get(name, {}).values()), None)

    @property
    def gpu(self) -> str:
        """The name of the GPU that it is, or is part of."""
        return self.name.partition("-mig-")[0]


class _Pool(_Object, frozen=True):
    name: str
    generation: int = 0


class _SliceSpec(_Object, frozen=True):
    driver: str
    pool: _Pool
    node_name: str = ""
    devices: tuple[Device, ...] | None = None
    shared_counters: tuple[_CounterSet, ...] = ()


class Slice(_Object, frozen=True):
    spec: _SliceSpec


class _Cel(_Object, frozen=True):
    expression: str = "true"


class Selector(_Object, frozen=True):
    cel: _Cel = _Cel()


class _ClassSpec(_Object, frozen=True):
    selectors: tuple[Selector, ...] = ()
    extended_resource_name: str = ""


class DeviceClass(_Object, frozen=True):
    metadata: Metadata
    spec: _ClassSpec = _ClassSpec()


class _Amounts(_Object, frozen=True):
    requests: dict[str, str] = {}


class Request(_Object, frozen=True):
    """A request, its `exactly` or one of its `firstAvailable`."""

    name: str = ""
    exactly: "Request | None" = None
    first_available: "tuple[Request, ...]" = ()
    device_class_name: str = ""
    selectors: tuple[Selector, ...] = ()
    allocation_mode: str = "ExactCount"
    count: int = 1
    admin_access: bool = False
    tolerations: tuple[Toleration, ...] = ()
    capacity: _Amounts = _Amounts()


class Constraint(_Object, frozen=True):
    requests: tuple[str, ...] = ()
    match_attribute: str = ""
    distinct_attribute: str = ""


class _Devices(_Object, frozen=True):
    requests: tuple[Request, ...] = ()
    constraints: tuple[Constraint, ...] = ()


class _ClaimSpec(_Object, frozen=True):
    devices: _Devices = _Devices()


class Requirement(_Object, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()


class _Term(_Object, frozen=True):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()


class NodeSelector(_Object, frozen=True):
    node_selector_terms: tuple[_Term, ...] = ()


class _Allocation(_Object, frozen=True):
    devices: Allocated = Allocated()
    node_selector: NodeSelector | None = None


class _ClaimStatus(_Object, frozen=True):
    allocation: _Allocation | None = None
    reserved_for: tuple[Metadata, ...] = ()


class Claim(_Object, frozen=True):
    metadata: Metadata
    spec: _ClaimSpec = _ClaimSpec()
    status: _ClaimStatus = _ClaimStatus()

    @property
    def results(self) -> tuple[Result, ...]:
        return self.status.allocation.devices.results if self.status.allocation else ()

    @property
    def holders(self) -> list[str]:
        space = self.metadata.namespace
        pods = [f"{space}/{pod.name}" for pod in self.status.reserved_for]
        return pods or [f"claim {space}/{self.metadata.name}"]


class _PodClaim(_Object, frozen=True):
    name: str = ""
    resource_claim_name: str | None = None
    resource_claim_template_name: str | None = None


class _Container(_Object, frozen=True):
    name: str
    resources: _Amounts = _Amounts()
    restart_policy: str = ""


class _NodeAffinity(_Object, frozen=True):
    required_during_scheduling_ignored_during_execution: NodeSelector | None = None


class _Affinity(_Object, frozen=True):
    node_affinity: _NodeAffinity = _NodeAffinity()


class _PodSpec(_Object, frozen=True):
    node_name: str = ""
    node_selector: dict[str, str] = {}
    affinity: _Affinity = _Affinity()
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()
    resource_claims: tuple[_PodClaim, ...] = ()
    scheduling_gates: tuple[Metadata, ...] = ()


class _Condition(_Object, frozen=True):
    type: str
    status: str
    message: str = ""


class _ContainerStatus(_Object, frozen=True):
    name: str
    state: dict[str, dict[str, Any]] = {}


class _PodStatus(_Object, frozen=True):
    phase: str = "Pending"
    conditions: tuple[_Condition, ...] = ()
    container_statuses: tuple[_ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[_PodClaim, ...] = ()
    extended_resource_claim_status: _PodClaim = _PodClaim()


class Pod(_Object, frozen=True):
    metadata: Metadata
    spec: _PodSpec = _PodSpec()
    status: _PodStatus = _PodStatus()

    def condition(self, kind: str) -> _Condition:
        return next((each for each in self.status.conditions if each.type == kind), _Condition(kind, ""))


class _NodeInfo(_Object, frozen=True):
    container_runtime_version: str = ""
    kubelet_version: str = ""


class _NodeStatus(_Object, frozen=True):
    allocatable: dict[str, str] = {}
    node_info: _NodeInfo = _NodeInfo()


class Node(_Object, frozen=True):
    metadata: Metadata
    status: _NodeStatus = _NodeStatus()


class Event(_Object, frozen=True):
    metadata: Metadata
    involved_object: Metadata
    reason: str = ""
    message: str = ""
    last_timestamp: str | None = None

    @property
    def order(self) -> tuple[str, str]:
        """Timestamps are in seconds, and a name ends in the nanoseconds of its creation."""
        return self.last_timestamp or "", self.metadata.name


class Snapshot(_Object, frozen=True):
    driver: str
    slices: tuple[Slice, ...] = ()
    claims: tuple[Claim, ...] = ()
    sees_all_claims: bool = True
    """Otherwise `claims` are those of one namespace, and any device may be taken."""
    classes: tuple[DeviceClass, ...] = ()
    nodes: tuple[Node, ...] = ()
    events: tuple[Event, ...] = ()
    """The driver's on Nodes, and those on the pods in question."""
