"""This node's Node object."""

from collections.abc import Mapping

from dra_driver.cluster.api import Api, path
from dra_driver.cluster.mirror import Mirror
from dra_driver.model.objects import Node
from dra_driver.model.slices import Json

_STRATEGIC = "application/strategic-merge-patch+json"


class OwnNode:
    def __init__(self, api: Api, name: str) -> None:
        self._api = api
        self._path = path("/api/v1/nodes", name)
        self.mirror = Mirror(api, "/api/v1/nodes", f"metadata.name={name}", Node)

    def label(self, labels: Mapping[str, str | None]) -> None:
        self._patch(self._path, {"metadata": {"labels": dict(labels)}})

    def set_condition(self, condition: Json) -> None:
        self._patch(f"{self._path}/status", {"status": {"conditions": [condition]}})

    def remove_condition(self, kind: str) -> None:
        self.set_condition({"type": kind, "$patch": "delete"})

    def _patch(self, where: str, body: Json) -> None:
        self.mirror.note(self._api.send("PATCH", where, body, content_type=_STRATEGIC))
        self.mirror.on_change()
