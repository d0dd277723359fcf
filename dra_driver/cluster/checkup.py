"""What `gpu-dra doctor` asks the API server. Nothing here is stored."""

from typing import Any

from msgspec import Struct

from dra_driver.cluster.api import RESOURCE_API, Api
from dra_driver.model.fleet.gates import Version, parse_version
from dra_driver.model.fleet.objects import DeviceClass, Node
from dra_driver.model.fleet.permissions import Need

_CLASSES = f"{RESOURCE_API}/deviceclasses"


class _Classes(Struct):
    items: list[DeviceClass] | None = None


class _Nodes(Struct):
    items: list[Node] | None = None


class Checkup:
    def __init__(self, api: Api) -> None:
        self._api = api

    def version(self) -> Version:
        return parse_version(self._api.get("/version", dict[str, Any]).get("gitVersion", ""))

    def user(self) -> str:
        review = self._api.send("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
        return str(review["status"]["userInfo"]["username"])

    def may(self, need: Need, verb: str) -> bool:
        resource, _, subresource = need.resource.partition("/")
        attributes = {"group": need.group, "resource": resource, "subresource": subresource, "verb": verb}
        body = {"spec": {"resourceAttributes": attributes | {"name": need.name, "namespace": need.namespace}}}
        where = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        return bool(self._api.send("POST", where, body)["status"]["allowed"])

    def node(self, name: str) -> Node | None:
        """By a list, as the driver does, so that it needs no other permission."""
        found = self._api.get("/api/v1/nodes", _Nodes, {"fieldSelector": f"metadata.name={name}"})
        return found.items[0] if found.items else None

    def classes(self) -> list[DeviceClass]:
        return self._api.get(_CLASSES, _Classes).items or []

    def keeps_extended_resources(self) -> bool:
        probe = {
            "metadata": {"generateName": "probe-"},
            "spec": {"extendedResourceName": "example.com/probe"},
        }
        return (
            "extendedResourceName" in self._api.send("POST", _CLASSES, probe, query={"dryRun": "All"})["spec"]
        )
