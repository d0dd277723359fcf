"""What the one test node cannot show: several nodes, shared devices, later releases and few rights."""

import msgspec
import pytest

from dra_driver.model.fleet.objects import Pod, Snapshot
from dra_driver.model.fleet.view import fleet
from dra_driver.model.fleet.why import Explainer
from tests.support.objects import DRIVER, claim, first_available, mig_request, request

CLASSES = [
    {
        "metadata": {"name": name},
        "spec": {"selectors": [{"cel": {"expression": f"device.attributes['{DRIVER}'].type == '{kind}'"}}]},
    }
    for name, kind in ((DRIVER, "gpu"), ("mig.nvidia.com", "mig"))
]
XID = [{"key": f"{DRIVER}/xid", "value": "48", "effect": "NoSchedule"}]


def whole(index, **fields):
    return {"name": f"gpu-{index}", "attributes": {"type": {"string": "gpu"}}, **fields}


def shared(index):
    policy = {"default": "16Gi", "validRange": {"min": "1Gi", "step": "1Gi"}}
    capacity = {"memory": {"value": "16Gi", "requestPolicy": policy}}
    return whole(index, allowMultipleAllocations=True, capacity=capacity)


def counters(start, size):
    return {f"memory-slice-{i}": {"value": "1"} for i in range(start, start + size)}


def partitioned(node, gpus):
    """Four slices each, in the form of 1.35: the counters are in a slice of their own."""
    devices = [
        {
            "name": f"gpu-{gpu}-mig-{size}-{start}",
            "attributes": {"type": {"string": "mig"}, "profile": {"string": f"{size}g"}},
            "consumesCounters": [{"counterSet": f"set-{gpu}", "counters": counters(start, size)}],
        }
        for gpu in range(gpus)
        for size in (1, 2)
        for start in range(0, 4, size)
    ]
    sets = [{"name": f"set-{gpu}", "counters": counters(0, 4)} for gpu in range(gpus)]
    return [offering(node, *devices), offering(node, devices=None, sharedCounters=sets)]


def offering(node, *listed, generation=1, **spec):
    pool = {"name": node, "generation": generation}
    return {"spec": {"driver": DRIVER, "nodeName": node, "pool": pool, "devices": listed, **spec}}


def held(node, device, **fields):
    result = {"request": "r", "driver": DRIVER, "pool": node, "device": device, **fields}
    status = {"allocation": {"devices": {"results": [result]}}, "reservedFor": [{"name": "holder"}]}
    return {"metadata": {"name": device, "namespace": "other"}, "status": status}


def event(second, reason, message):
    when = f"2030-01-01T00:00:0{second}Z"
    return {"metadata": {}, "involvedObject": {"name": "a"}, "lastTimestamp": when, "reason": reason} | {
        "message": f"gpu-1 (T4, GPU-1, serial 1, PCI 0000:01:00.0){message}"
    }


def snapshot(slices, claims=(), **more):
    nodes = [{"metadata": {"name": name, "labels": {"zone": name}}} for name in "ab"]
    return msgspec.convert(
        {"driver": DRIVER, "slices": slices, "claims": claims, "classes": CLASSES, "nodes": nodes} | more,
        Snapshot,
    )


def why(slices, *requests, claims=(), spec=None, **more):
    own = claim("c", *requests)
    own["metadata"]["namespace"] = "ns"
    spec = {"resourceClaims": [{"name": "c", "resourceClaimName": "c"}], **(spec or {})}
    pod = msgspec.convert({"metadata": {"name": "p", "namespace": "ns"}, "spec": spec}, Pod)
    return Explainer(snapshot(slices, [own, *claims], **more)).why(pod)


def test_the_nearest_node_that_the_pod_may_run_on_answers():
    slices, claims = [offering("a", whole(0)), offering("b", whole(0, taints=XID))], [held("a", "gpu-0")]
    term = {"matchExpressions": [{"key": "zone", "operator": "NotIn", "values": ["b"]}]}
    affinity = {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    }

    assert why(slices, claims=claims).cause == "tainted"
    assert why(slices, claims=claims, spec={"nodeSelector": {"zone": "a"}}).cause == "taken"
    assert why(slices, claims=claims, spec={"affinity": affinity}).cause == "taken"
    assert why(slices, request(count=2)).cause == "too-many"


@pytest.mark.parametrize(
    ("toleration", "cause"),
    [
        ({"key": f"{DRIVER}/xid", "value": "48"}, "fits"),
        ({"key": f"{DRIVER}/xid", "value": "79"}, "tainted"),
        ({"operator": "Exists", "effect": "NoExecute"}, "tainted"),
    ],
)
def test_tolerations(toleration, cause):
    assert why([offering("a", whole(0, taints=XID))], request(tolerations=[toleration])).cause == cause


@pytest.mark.parametrize(
    ("asked", "count", "cause"),
    [
        ({"memory": "6Gi"}, 1, "fits"),
        ({"memory": "3Gi"}, 2, "fits"),
        ({"memory": "2049Mi"}, 3, "taken"),  # Each is rounded up to 3Gi.
        ({"memory": "7Gi"}, 1, "taken"),
        ({}, 1, "taken"),
        ({"memory": "17Gi"}, 1, "too-large"),
        ({"cores": "1"}, 1, "too-large"),
    ],
)
def test_shared_capacity(asked, count, cause):
    share = held("a", "gpu-0", shareID="1", consumedCapacity={"memory": "10Gi"})

    answer = why(
        [offering("a", shared(0))], request(capacity={"requests": asked}, count=count), claims=[share]
    )

    assert answer.cause == cause
    assert ("gpu-0 has memory 6Gi" in answer.sentence) == (cause == "taken")


@pytest.mark.parametrize(
    ("starts", "cause"), [((0, 1), "fits"), ((1, 2), "fragmented"), ((0, 1, 2), "taken")]
)
def test_counters(starts, cause):
    claims = [held("a", f"gpu-0-mig-1-{start}") for start in starts]

    assert why(partitioned("a", 1), mig_request("2g"), claims=claims).cause == cause


def test_a_hopeless_search_ends_with_an_answer_or_says_that_it_gave_up():
    assert why(partitioned("a", 7), mig_request("1g", count=29)).cause == "too-many"
    assert (
        why(partitioned("a", 7), mig_request("1g", "x", count=13), mig_request("2g", count=8)).cause
        == "unknown"
    )


def test_admin_access_holds_nothing_and_all_needs_each_device():
    slices, everything = [offering("a", whole(0), whole(1))], {"allocationMode": "All"}

    assert why(slices, request(**everything), claims=[held("a", "gpu-0")]).cause == "taken"
    assert why(slices, request(**everything), claims=[held("a", "gpu-0", adminAccess=True)]).cause == "fits"
    assert why(slices, request(**everything, adminAccess=True), claims=[held("a", "gpu-0")]).cause == "fits"


def test_any_alternative_will_do():
    either = first_available("any", mig_request("1g"), request())

    assert why([offering("a", whole(0))], either).cause == "fits"
    assert why([offering("a", whole(0))], either, claims=[held("a", "gpu-0")]).cause == "taken"


def test_only_the_newest_generation_counts():
    assert why([offering("a", whole(0)), offering("a", generation=2)]).cause == "no-match"


def test_a_selector_that_cannot_be_judged_matters_only_where_it_could_match():
    slices, exotic = [offering("a", whole(0))], "device.driver.split('.').size() == 3"

    assert why(slices, request(cel=exotic)).cause == "unknown"
    assert why(slices, mig_request("1g", cel=exotic)).cause == "no-match"


def test_a_device_is_not_called_free_by_one_who_cannot_see_all_claims():
    assert why([offering("a", whole(0))], seesAllClaims=False).cause == "unknown"
    assert why([offering("a", whole(0, taints=XID))], seesAllClaims=False).cause == "tainted"


def test_a_gpu_is_withdrawn_from_its_fault_until_it_recovers_or_is_listed():
    fault = event(1, "GPUFault", ": Xid 48. It clears on a reset.")
    recovery = event(2, "GPURecovered", " has recovered from: Xid 48.")
    slices = [offering("a", whole(0))]

    def healths(slices, *events):
        return [(gpu.health, gpu.why) for gpu in fleet(snapshot(slices, events=events))["a"]]

    assert healths(slices, fault) == [("healthy", ""), ("withdrawn", "Xid 48; it clears on a reset")]
    assert healths(slices, recovery, fault) == [("healthy", "")]
    assert healths([offering("a", whole(1))], fault) == [("healthy", "")]
    answer = why(slices, claims=[held("a", "gpu-0")], events=[fault])
    assert answer.cause == "taken" and "gpu-1 on a is withdrawn (Xid 48" in answer.sentence


def test_a_cordon_outlasts_a_recovery():
    events = [
        event(1, "GPUCordoned", " is cordoned: fan noise"),
        event(2, "GPUFault", ": Xid 48. It clears on a reset."),
        event(3, "GPURecovered", " has recovered from: Xid 48."),
    ]

    assert "gpu-1 on a is withdrawn (cordoned: fan noise)" in why([offering("a")], events=events).sentence
    assert (
        why([offering("a")], events=[*events, event(4, "GPUUncordoned", " is uncordoned.")]).cause
        == "no-match"
    )
