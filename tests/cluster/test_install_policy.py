"""What the driver's account may write, with every optional feature on."""

import copy

from tests.support import objects
from tests.support.api import ApiError
from tests.support.cleanup import DRIVER_NAMESPACE
from tests.support.objects import DRIVER
from tests.support.release import release as release
from tests.support.scenarios import config, expect, whole
from tests.support.waiting import eventually

POLICY = "refused by the policy"
RBAC = "refused by RBAC"
ALLOWED = "allowed"
MPS_LABELS = {"app.kubernetes.io/managed-by": "gpu-dra", "app.kubernetes.io/component": "mps-daemon"}


class Account:
    """Tries writes as dry runs, with a token of the driver's."""

    def __init__(self, node, token):
        self._api = copy.copy(node)
        self._api._token = token.strip()

    def create(self, obj):
        return self._try("POST", self._api._path(obj).rpartition("/")[0], obj)

    def delete(self, obj):
        return self._try("DELETE", self._api._path(obj), {"dryRun": ["All"]})

    def replace(self, obj):
        return self._try("PUT", self._api._path(obj), obj)

    def patch(self, obj, changes, subresource=""):
        path = f"{self._api._path(obj)}/{subresource}".rstrip("/")
        return self._try("PATCH", path, changes, "application/strategic-merge-patch+json")

    def _try(self, method, path, body, content_type="application/json"):
        try:
            self._api._send(method, path, body, content_type, {"dryRun": "All"})
        except ApiError as error:
            if error.status != 403:
                return str(error)
            return POLICY if "ValidatingAdmissionPolicy" in str(error) else RBAC
        return ALLOWED


def a_slice(name, node_name, driver=DRIVER, pool=""):
    pool = {"name": pool or node_name, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": driver, "nodeName": node_name, "pool": pool}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"name": name},
        "spec": spec,
    }


def mps_pod(node_name, name="gpu-dra-mps-a", labels=MPS_LABELS, namespace=DRIVER_NAMESPACE, **spec):
    pod = objects.pod(name, nodeName=node_name, **spec)
    return pod | {"metadata": {"name": name, "namespace": namespace, "labels": labels}}


def check_slices(node, account):
    theirs = node.apply(a_slice("theirs", "other"))
    eventually(lambda: account.create(a_slice("a", "other")) == POLICY, what="the policy to be in force")
    assert account.create(a_slice("a", node.name)) == ALLOWED
    assert account.create(a_slice("a", node.name, pool="other")) == POLICY
    assert account.create(a_slice("a", node.name, driver="nic.example.com")) == POLICY
    assert account.replace(theirs) == POLICY
    assert account.delete(theirs) == POLICY


def check_nodes(node, account):
    own = node.get("Node", node.name)
    other = node.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"}})
    pause = {"metadata": {"labels": {"nvidia.com/gpu.deploy.dcgm": "paused-for-gpu-reset"}}}
    reboot = {"status": {"conditions": [{"type": "GPUNeedsReboot", "status": "True"}]}}
    assert account.patch(own, pause) == account.patch(own, reboot, "status") == ALLOWED
    assert account.patch(other, pause) == account.patch(other, reboot, "status") == POLICY
    for change in (
        {"metadata": {"labels": {"pool": "secure"}}},
        {"metadata": {"labels": {"kubernetes.io/os": None}}},
        {"metadata": {"annotations": {"a": "b"}}},
        {"spec": {"unschedulable": True}},
    ):
        assert account.patch(own, change) == POLICY, change
    for change in (
        {"metadata": {"labels": {"pool": "secure"}}},
        {"status": {"conditions": [{"type": "Ready", "status": "False"}]}},
        {"status": {"conditions": [{"type": "Ready", "$patch": "delete"}]}},
        {"status": {"allocatable": {"cpu": "999"}}},
    ):
        assert account.patch(own, change, "status") == POLICY, change
    assert account.delete(own) == RBAC
    node.delete(other)


def check_claims(node, ns, account):
    here = node.allocate(ns.claim("here"), "gpu-0")
    there = node.allocate(ns.claim("there"), {"device": "gpu-0", "pool": "other"})

    def shown(pool):
        return {"status": {"devices": [{"driver": DRIVER, "pool": pool, "device": "gpu-0"}]}}

    assert account.patch(here, shown(node.name), "status") == ALLOWED
    assert account.patch(there, shown("other"), "status") == POLICY
    assert account.patch(here, {"status": {"allocation": None}}, "status") == POLICY
    assert account.delete(here) == RBAC
    for claim in (here, there):
        node.patch(claim, {"status": {"allocation": None}}, "status")


def check_pods(node, ns, account, driver):
    secret = {"name": "secret", "secret": {"secretName": "any"}}
    assert account.create(mps_pod(node.name)) == ALLOWED
    assert account.create(mps_pod("other")) == POLICY
    assert account.create(mps_pod(node.name, name="anything")) == POLICY
    assert account.create(mps_pod(node.name, labels={})) == POLICY
    assert account.create(mps_pod(node.name, automountServiceAccountToken=True)) == POLICY
    assert account.create(mps_pod(node.name, volumes=[secret])) == POLICY
    assert account.create(mps_pod(node.name, namespace=ns.name)) == RBAC
    assert account.delete(driver) == POLICY

    # The garbage collector leaves these alone, as their owner exists.
    owner = {"apiVersion": "v1", "kind": "Node", "name": node.name, "controller": True}
    owner["uid"] = node.get("Node", node.name)["metadata"]["uid"]

    def monitor(name, node_name, *owners):
        pod = objects.pod(name, nodeName=node_name)
        return ns.apply(pod | {"metadata": {"name": name, "ownerReferences": owners}})

    assert account.delete(monitor("here", node.name, owner)) == ALLOWED
    assert account.delete(monitor("bare", node.name)) == POLICY
    elsewhere = monitor("there", "other", owner)
    assert account.delete(elsewhere) == POLICY
    node.delete(elsewhere, grace=0)


def test_the_account_writes_what_the_driver_needs_and_only_for_its_node(node, ns, release):
    monitors = {"mode": "on-recovery", "namespace": ns.name, "selector": "app=monitor"}
    settings = config(whole()) | {"health": {"pause-dcgm": True, "restart-monitors": monitors}}
    values = {"config": settings, "followMigLabel": True, "mps": {"enabled": True}}
    values["kubeletPlugin"] = {"nodeSelector": {"kubernetes.io/hostname": node.name}}
    driver = release.install(values, gpus="1xL4")
    account = Account(node, node.exec(driver, "cat", "/var/run/secrets/kubernetes.io/serviceaccount/token"))
    unbound = Account(node, node.run("kubectl", "-n", DRIVER_NAMESPACE, "create", "token", "gpu-dra").stdout)

    check_slices(node, account)
    assert unbound.create(a_slice("a", node.name)) == POLICY
    check_nodes(node, account)
    check_claims(node, ns, account)
    check_pods(node, ns, account, driver)

    this_node = node.patch(
        node.get("Node", node.name), {"metadata": {"labels": {"nvidia.com/mig.config": "current"}}}
    )
    expect(lambda: node.get(this_node)["metadata"]["labels"]["nvidia.com/mig.config.state"], "success")
    release.sim.recovery_action(0, "reboot")
    expect(node.offered, set())
    eventually(
        lambda: "GPUNeedsReboot" in [one["type"] for one in node.get(this_node)["status"]["conditions"]]
    )
    eventually(lambda: [one for one in node.events(this_node) if one["source"].get("component") == DRIVER])
    assert "(403)" not in release.output()
    assert not node.get("ValidatingAdmissionPolicy", "gpu-dra")["status"]["typeChecking"]
