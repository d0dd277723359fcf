"""This driver's ResourceSlices on this node, and what the API server keeps of them."""

import re
from typing import Any

from dra_driver.cluster.api import RESOURCE_API, Api, ApiError, path
from dra_driver.cluster.mirror import Mirror
from dra_driver.model.facts import Features
from dra_driver.model.slices import Json, Pool, resource_slice

_SLICES = f"{RESOURCE_API}/resourceslices"


class Slices:
    def __init__(self, api: Api, pool: Pool) -> None:
        self._api = api
        self._pool = pool
        selector = f"spec.nodeName={pool.node},spec.driver={pool.driver}"
        self.mirror: Mirror[Json] = Mirror(api, _SLICES, selector, dict[str, Any])

    def put(self, resource: Json) -> Json:
        if "resourceVersion" in resource["metadata"]:
            stored = self._api.send("PUT", path(_SLICES, resource["metadata"]["name"]), resource)
        else:
            stored = self._api.send("POST", _SLICES, resource)
        self.mirror.note(stored)
        return stored

    def delete(self, resource: Json) -> None:
        try:
            self._api.send("DELETE", path(_SLICES, resource["metadata"]["name"]))
        except ApiError as error:
            if error.status != 404:
                raise
        self.mirror.note(resource, deleted=True)

    def probe(self) -> Features:
        """With a gate off the server drops its fields silently, so this looks at what a dry run keeps."""
        device: Json = {
            "name": "probe",
            "taints": [{"key": f"{self._pool.driver}/probe", "effect": "NoSchedule"}],
            "allowMultipleAllocations": True,
        }
        kept = self._dry_run({"devices": [device]})["devices"][0]
        return Features(
            "taints" in kept, self._probe_counters(), "allowMultipleAllocations" in kept, self._version()
        )

    def _probe_counters(self) -> Any:
        counters = {"name": "probe", "counters": {"probe": {"value": "1"}}}
        try:
            kept = self._dry_run({"devices": [{"name": "probe"}], "sharedCounters": [counters]})
        except ApiError as error:
            if error.status != 422:
                raise
            return "own-slice" if "sharedCounters" in self._dry_run({"sharedCounters": [counters]}) else "off"
        return "beside-devices" if "sharedCounters" in kept else "off"

    def _dry_run(self, content: Json) -> Json:
        # A create, because an update keeps whatever fields the stored slice already has.
        probe = resource_slice(self._pool.slice_name("probe"), content, self._pool, 1, 1)
        spec: Json = self._api.send("POST", _SLICES, probe, query={"dryRun": "All"})["spec"]
        return spec

    def _version(self) -> tuple[int, int, int]:
        match = re.match(
            r"v(\d+)\.(\d+)\.(\d+)", self._api.get("/version", dict[str, Any]).get("gitVersion", "")
        )
        return (int(match[1]), int(match[2]), int(match[3])) if match else (0, 0, 0)
