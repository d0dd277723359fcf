"""A fresh namespace, with the builders of `objects` as methods that also create what they build."""

import secrets
from typing import Any

from tests.support import objects
from tests.support.api import Cluster, Object


class Namespace:
    def __init__(self, cluster: Cluster, name: str = "") -> None:
        self._cluster = cluster
        self.name = name or f"test-{secrets.token_hex(4)}"
        metadata = {"name": self.name, "labels": {"resource.kubernetes.io/admin-access": "true"}}
        cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        # Pods are refused until it exists, and its controller may be a moment late.
        self.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}})

    def apply(self, obj: Object) -> Object:
        return self._cluster.apply(obj | {"metadata": obj["metadata"] | {"namespace": self.name}})

    def claim(self, name: str, *requests: Object, **devices: Any) -> Object:
        return self.apply(objects.claim(name, *requests, **devices))

    def template(self, name: str, *requests: Object, **devices: Any) -> Object:
        return self.apply(objects.template(name, *requests, **devices))

    def pod(self, name: str, *claims: Object, **options: Any) -> Object:
        return self.apply(objects.pod(name, *claims, **options))

    def gpu_pod(self, name: str, *requests: Object, **options: Any) -> Object:
        """A pod with a template of its own, by default for one GPU."""
        devices = {key: options.pop(key) for key in ("config", "constraints") if key in options}
        return self.pod(name, self.template(name, *requests, **devices), **options)
