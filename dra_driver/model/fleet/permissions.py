"""What the driver asks of the API server, and what it costs to be refused."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from dra_driver.model.fleet.findings import Finding
from dra_driver.model.fleet.gates import Version
from dra_driver.model.health_config import HealthConfig
from dra_driver.model.slices import Pool

_DRA = "resource.k8s.io"


class Need(Struct, frozen=True):
    group: str
    resource: str
    verbs: tuple[str, ...]
    otherwise: str
    vital: bool = True
    name: str = ""
    namespace: str = ""


def needs(
    pool: Pool,
    version: Version,
    health: HealthConfig,
    *,
    follow_label: bool,
    mps_namespace: str | None = None,
) -> Iterator[Need]:
    watch, patch = ("list", "watch"), ("patch",)
    yield Need(_DRA, "resourceslices", (*watch, "create", "update", "delete"), "no GPU is offered")
    yield Need(_DRA, "resourceclaims", ("get",), "no claim is prepared")
    yield Need("", "nodes", watch, "no GPU is offered", name=pool.node)
    yield Need("", "pods", watch, "every GPU counts as busy, so no layout changes")
    yield Need("", "events", ("create",), "faults make no Events", vital=False)
    yield Need("", "nodes/status", patch, "GPUNeedsReboot is never set", vital=False, name=pool.node)
    unshown = "claims do not show their devices"
    yield Need(_DRA, "resourceclaims/status", patch, unshown, vital=False)
    if version >= (1, 36):
        verbs = ("associated-node:patch",)
        yield Need(_DRA, "resourceclaims/driver", verbs, unshown, vital=False, name=pool.driver)
    if follow_label or health.pause_dcgm:
        yield Need("", "nodes", patch, "the Node's labels are not updated", name=pool.node)
    if (monitors := health.restart_monitors).mode != "disabled":
        yield Need("", "pods", ("delete",), "monitors are not restarted", namespace=monitors.namespace)
    if mps_namespace:
        yield Need("", "pods", ("create", "delete"), "claims with MPS fail", namespace=mps_namespace)


def refusal(user: str, need: Need, verbs: Sequence[str]) -> Finding:
    listed, place = ", ".join(verbs), f" in {need.namespace}" if need.namespace else ""
    rule = f'{{apiGroups: ["{need.group}"], resources: [{need.resource}], verbs: [{listed}]}}'
    return Finding(
        "rbac",
        "failure" if need.vital else "warning",
        f"{user} may not {listed} {need.resource}{place}: {need.otherwise}",
        f"Add {rule} to its {'Role' if need.namespace else 'ClusterRole'}.",
    )
