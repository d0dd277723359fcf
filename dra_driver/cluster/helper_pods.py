"""The pods that the driver runs on this node, in its own namespace."""

from typing import Any

from msgspec import Struct

from dra_driver.cluster.api import Api, ApiError, path
from dra_driver.model.objects import Metadata


class _Reason(Struct):
    reason: str = ""
    message: str = ""


class _Container(Struct):
    state: dict[str, _Reason] = {}


class _Status(_Reason, rename="camel"):
    phase: str = "Pending"
    container_statuses: tuple[_Container, ...] = ()


class HelperPod(Struct):
    metadata: Metadata
    status: _Status

    @property
    def is_over(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed") or self.metadata.deletion_timestamp is not None

    @property
    def state(self) -> str:
        reasons = [self.status, *(r for each in self.status.container_statuses for r in each.state.values())]
        words = " ".join(f"{each.reason} {each.message}" for each in reasons).split()
        return f"{self.status.phase} ({' '.join(words)[-300:]})" if words else self.status.phase


class _List(Struct):
    items: list[HelperPod] | None = None


class HelperPods:
    def __init__(self, api: Api, node: str, namespace: str) -> None:
        self.namespace = namespace
        self._api = api
        self._node = node
        self._where = path("/api/v1/namespaces", namespace, "pods")

    def find(self, label: str, value: str) -> HelperPod | None:
        query = {"fieldSelector": f"spec.nodeName={self._node}", "labelSelector": f"{label}={value}"}
        return next(iter(self._api.get(self._where, _List, query).items or ()), None)

    def create(self, pod: dict[str, Any]) -> None:
        self._api.send("POST", self._where, pod)

    def delete(self, pod: HelperPod) -> None:
        """That very pod, and not a later one of its name."""
        try:
            self._api.send(
                "DELETE", path(self._where, pod.metadata.name), {"preconditions": {"uid": pod.metadata.uid}}
            )
        except ApiError as error:
            if error.status not in (404, 409):
                raise
