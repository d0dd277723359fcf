"""The pods of this node."""

from msgspec import Struct

from dra_driver.cluster.api import Api, ApiError, path
from dra_driver.cluster.mirror import Mirror
from dra_driver.model.objects import Pod


class _PodList(Struct):
    items: list[Pod] | None = None


class Pods:
    def __init__(self, api: Api, node: str) -> None:
        self._api = api
        self._on_node = f"spec.nodeName={node}"
        self.mirror = Mirror(api, "/api/v1/pods", self._on_node, Pod)

    def matching(self, namespace: str, selector: str) -> list[Pod]:
        query = {"fieldSelector": self._on_node, "labelSelector": selector}
        return self._api.get(path("/api/v1/namespaces", namespace, "pods"), _PodList, query).items or []

    def delete(self, pod: Pod) -> None:
        """That very pod, and not a later one of its name."""
        where = path("/api/v1/namespaces", pod.metadata.namespace, "pods", pod.metadata.name)
        try:
            self._api.send("DELETE", where, {"preconditions": {"uid": pod.metadata.uid}})
        except ApiError as error:
            if error.status not in (404, 409):
                raise
