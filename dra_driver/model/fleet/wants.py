"""What a pod asks for, and on which nodes it may have it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from dra_driver.model.fleet.objects import (
    Claim,
    Constraint,
    DeviceClass,
    Node,
    NodeSelector,
    Pod,
    Request,
    Requirement,
)
from dra_driver.model.fleet.stock import amount

_BY_CLASS = "deviceclass.resource.kubernetes.io/"
_GPU_RESOURCES = ("nvidia.com/gpu", "nvidia.com/mig-", _BY_CLASS)


class Want(Struct, frozen=True):
    """An exact request, or one alternative of a request."""

    title: str
    request: Request
    expressions: tuple[str, ...]
    """The class's selectors and then the request's, in the order in which the scheduler tries them."""
    constraints: tuple[tuple[str, Constraint], ...] = ()
    """Those that bind it, each under a key that is unique in the pod."""


Choice = tuple[Want, ...]


def claim_names(pod: Pod) -> list[str]:
    status = pod.status
    named = *pod.spec.resource_claims, *status.resource_claim_statuses, status.extended_resource_claim_status
    return list(dict.fromkeys(each.resource_claim_name for each in named if each.resource_claim_name))


def class_names(claim: Claim) -> list[str]:
    return [each.device_class_name for request in claim.spec.devices.requests for each in _exact(request)]


def claim_choices(claim: Claim, classes: Mapping[str, DeviceClass]) -> Iterator[Choice]:
    name, devices = claim.metadata.name, claim.spec.devices
    for request in devices.requests:
        wants = []
        for exact in _exact(request):
            path = f"{request.name}/{exact.name}" if exact.name else request.name
            constraints = tuple(
                (f"{name}/{i}", each)
                for i, each in enumerate(devices.constraints)
                if not each.requests or {request.name, path} & set(each.requests)
            )
            wants.append(_want(f"request {path} of claim {name}", exact, classes, constraints))
        yield tuple(wants)


def extended_resources(pod: Pod, classes: Mapping[str, DeviceClass]) -> dict[str, int]:
    """How many of each resource that is, or looks like, a GPU the pod needs at once."""
    lasting = [*pod.spec.containers, *(c for c in pod.spec.init_containers if c.restart_policy == "Always")]
    counts: Counter[str] = Counter()
    for container in lasting:
        counts.update({name: amount(value) for name, value in container.resources.requests.items()})
    for container in pod.spec.init_containers:
        counts |= Counter({name: amount(value) for name, value in container.resources.requests.items()})
    return {
        name: count
        for name, count in counts.items()
        if count and (name.startswith(_GPU_RESOURCES) or serving_class(name, classes))
    }


def serving_class(resource: str, classes: Mapping[str, DeviceClass]) -> str | None:
    """Of several that claim a resource, the scheduler takes the newest."""
    serving = [
        each.metadata
        for name, each in sorted(classes.items())
        if resource in (each.spec.extended_resource_name, _BY_CLASS + name)
    ]
    return max(serving, key=lambda each: each.creation_timestamp or "").name if serving else None


def resource_choice(resource: str, count: int, classes: Mapping[str, DeviceClass]) -> Choice:
    request = Request(device_class_name=serving_class(resource, classes) or "", count=count)
    return (_want(f"the resource {resource}", request, classes, ()),)


def may_run_on(pod: Pod, claims: Sequence[Claim], node: Node) -> bool:
    """By the pod's own choice of nodes, and by where its allocated claims are."""
    affinity = pod.spec.affinity.node_affinity.required_during_scheduling_ignored_during_execution
    selectors = [affinity, *(c.status.allocation.node_selector for c in claims if c.status.allocation)]
    return pod.spec.node_selector.items() <= node.metadata.labels.items() and all(
        _selects(selector, node) for selector in selectors if selector
    )


def _exact(request: Request) -> tuple[Request, ...]:
    return (request.exactly,) if request.exactly else request.first_available


def _want(
    title: str,
    request: Request,
    classes: Mapping[str, DeviceClass],
    constraints: tuple[tuple[str, Constraint], ...],
) -> Want:
    selectors = *classes[request.device_class_name].spec.selectors, *request.selectors
    return Want(title, request, tuple(each.cel.expression for each in selectors), constraints)


def _selects(selector: NodeSelector, node: Node) -> bool:
    return any(
        all(_meets(each, node.metadata.labels.get(each.key)) for each in term.match_expressions)
        and all(_meets(each, node.metadata.name) for each in term.match_fields)
        for term in selector.node_selector_terms
        if term.match_expressions or term.match_fields
    )


def _meets(requirement: Requirement, value: str | None) -> bool:
    operator, values = requirement.operator, requirement.values
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    try:
        difference = int(value or "") - int(values[0])
    except (ValueError, IndexError):
        return False
    return difference > 0 if operator == "Gt" else difference < 0
