"""Says in a sentence why a pod has no GPU yet."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from dra_driver.model.fleet import wants
from dra_driver.model.fleet.objects import Claim, Pod, Snapshot
from dra_driver.model.fleet.obstacles import KINDS, Kind, listing, obstacle
from dra_driver.model.fleet.reports import open_reports
from dra_driver.model.fleet.stock import Stock, stocks
from dra_driver.model.fleet.view import withdrawn
from dra_driver.model.fleet.wants import Choice

Cause = (
    Kind
    | Literal[
        "ended",
        "no-request",
        "has-devices",
        "starting",
        "prepare-failed",
        "bypassed-scheduler",
        "gated",
        "no-claim",
        "no-class",
        "device-plugin",
        "selector-error",
        "no-devices",
        "no-node",
        "withdrawn",
    ]
)
_Verdict = tuple[Cause, str]

_FAILED_PREPARE = "FailedPrepareDynamicResources"
_PAST_PREPARE = ("Pulling", "Pulled", "Created", "Started")
_MAX_PROFILES = 12


class Answer(Struct, frozen=True):
    pod: str
    cause: Cause
    sentence: str


class Explainer:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._classes = {each.metadata.name: each for each in snapshot.classes}
        self._claims = {(each.metadata.namespace, each.metadata.name): each for each in snapshot.claims}
        self._reports = open_reports(snapshot.events)
        serving = {each.spec.node_name for each in snapshot.slices if each.spec.driver == snapshot.driver}
        self._stocks = {node: stock for node, stock in stocks(snapshot).items() if node in serving}

    def why(self, pod: Pod) -> Answer:
        name = f"{pod.metadata.namespace}/{pod.metadata.name}"
        cause, words = self._verdict(pod)
        return Answer(name, cause, f"{name} {words.rstrip('.')}.")

    def _verdict(self, pod: Pod) -> _Verdict:
        resources = wants.extended_resources(pod, self._classes)
        if not pod.spec.resource_claims and not resources:
            return (
                "no-request",
                "asks for no GPU: it has no resourceClaims and no limit such as nvidia.com/gpu",
            )
        if pod.status.phase in ("Succeeded", "Failed"):
            return "ended", f"has ended ({pod.status.phase}), and holds no GPU any more"
        made = {each.name for each in pod.status.resource_claim_statuses}
        for each in pod.spec.resource_claims:
            if (template := each.resource_claim_template_name) and each.name not in made:
                return "no-claim", f"has no claim yet: check that the ResourceClaimTemplate {template} exists"
        claims = []
        for name in wants.claim_names(pod):
            if (claim := self._claims.get((pod.metadata.namespace, name))) is None:
                return "no-claim", f"waits for the ResourceClaim {name}, which does not exist"
            claims.append(claim)
        if pod.spec.node_name:
            return self._bound(pod, claims)
        if gates := [each.name for each in pod.spec.scheduling_gates]:
            return "gated", f"is not scheduled until its schedulingGates are removed: {listing(gates)}"
        # Once the scheduler has made a claim of them, that stands for the resources.
        is_claimed = pod.status.extended_resource_claim_status.resource_claim_name
        return self._unbound(pod, claims, {} if is_claimed else resources)

    def _bound(self, pod: Pod, claims: Sequence[Claim]) -> _Verdict:
        node = pod.spec.node_name
        if not claims:
            return "device-plugin", f"is on {node} without a claim, so its GPUs are a device plugin's to give"
        for claim in claims:
            if all(each.uid != pod.metadata.uid for each in claim.status.reserved_for):
                return "bypassed-scheduler", (
                    f"was put on {node} past the scheduler, so nothing reserves the claim"
                    f" {claim.metadata.name} for it; use a nodeSelector in place of nodeName"
                )
        devices = listing(result.device for claim in claims for result in claim.results)
        if pod.condition("PodReadyToStartContainers").status == "True" or pod.status.phase == "Running":
            waiting = [each.state.get("waiting", {}).get("message") for each in pod.status.container_statuses]
            but = next((f", but a container waits: {message}" for message in waiting if message), "")
            return "has-devices", f"has {devices} on {node}{but}"
        events = [
            event
            for event in self._snapshot.events
            if event.involved_object.uid == pod.metadata.uid
            and event.reason in (_FAILED_PREPARE, *_PAST_PREPARE)
        ]
        last = max(events, key=lambda event: event.order, default=None)
        if last and last.reason == _FAILED_PREPARE:
            return "prepare-failed", f"was given {devices} on {node}, but the prepare failed: {last.message}"
        return "starting", f"was given {devices} on {node}, and is starting"

    def _unbound(self, pod: Pod, claims: Sequence[Claim], resources: dict[str, int]) -> _Verdict:
        choices: list[Choice] = []
        for claim in claims:
            if claim.status.allocation is None:
                if missing := [name for name in wants.class_names(claim) if name not in self._classes]:
                    return "no-class", f"waits for the DeviceClass {missing[0]}, which does not exist"
                choices += wants.claim_choices(claim, self._classes)
        for resource, count in resources.items():
            if wants.serving_class(resource, self._classes):
                choices.append(wants.resource_choice(resource, count, self._classes))
            elif any(node.status.allocatable.get(resource, "0") != "0" for node in self._snapshot.nodes):
                return "device-plugin", f"asks for {resource}, which a device plugin serves{_scheduler(pod)}"
            else:
                return "no-class", (
                    f"asks for {resource}, which no DeviceClass serves: one needs it as its"
                    " extendedResourceName, and the cluster needs the feature gate DRAExtendedResource"
                )
        # The scheduler gives up at the first device on which a selector fails, whatever else would fit.
        if "CEL runtime error" in pod.condition("PodScheduled").message:
            return "selector-error", f"has a selector that fails on some device{_scheduler(pod)}"
        if not choices:
            return "fits", f"has its claims allocated, and waits for something else{_scheduler(pod)}"
        if not self._stocks:
            return "no-devices", (
                f"waits because no node offers devices of {self._snapshot.driver};"
                " `kubectl gpu doctor NODE` checks the driver"
            )
        barred = {n.metadata.name for n in self._snapshot.nodes if not wants.may_run_on(pod, claims, n)}
        if allowed := {node: stock for node, stock in self._stocks.items() if node not in barred}:
            return self._nearest(pod, choices, allowed)
        return "no-node", "may run on no node with GPUs, by its nodeSelector, affinity and allocated claims"

    def _nearest(self, pod: Pod, choices: Sequence[Choice], allowed: dict[str, Stock]) -> _Verdict:
        found = []
        for node, stock in allowed.items():
            found.append(obstacle(node, stock, choices, self._reports.get(node, {})))
            if found[-1].kind == "fits":
                break
        nearest = min(found, key=lambda each: KINDS.index(each.kind))
        kind, detail = nearest.kind, nearest.detail
        if kind == "fits" and not self._snapshot.sees_all_claims:
            kind, detail = "unknown", "devices suit it, but you may not list the claims that could hold them"
        if kind == "unknown":
            return kind, f"waits, and why is not certain: {detail}{_scheduler(pod)}"
        if kind == "fits":
            return kind, f"does not lack a GPU: {detail}{_scheduler(pod)}"
        if kind == "no-match":
            detail += f" ({_on_offer(allowed)})"
        elif len(found) > 1:
            detail += f", and none of the {len(found)} nodes does better"
        absent = [
            f"{gpu} on {node} is withdrawn ({why})"
            for node, stock in allowed.items()
            for gpu, why in withdrawn(stock.items, self._reports.get(node, {})).items()
        ]
        if not absent:
            return kind, f"waits because {detail}"
        # A withdrawn device shows no attributes, so whether it would have matched cannot be told.
        cause: Cause = "withdrawn" if kind in ("no-match", "too-many") else kind
        return cause, f"waits because {detail}, while {listing(absent, 2)}"


def _on_offer(allowed: dict[str, Stock]) -> str:
    devices = [item.device for stock in allowed.values() for item in stock.items]
    kinds = [
        device.attribute("profile") or f"whole {device.attribute('productName')}"
        for device in devices
        if device.attribute("productName")
    ]
    if kinds:
        return f"there are: {listing(sorted(kinds), _MAX_PROFILES)}"
    return f"there is none; `kubectl gpu status {next(iter(allowed))}` says what is withheld"


def _scheduler(pod: Pod) -> str:
    message = pod.condition("PodScheduled").message
    return f"; the scheduler says: {message}" if message else "; the scheduler has not refused it"
