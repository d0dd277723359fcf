"""ResourceClaims. They have no field selector for a node, so each is read by name."""

from dra_driver.cluster.api import RESOURCE_API, Api, ApiError, path
from dra_driver.model.allocation import ResourceClaim
from dra_driver.model.claims import ClaimRef
from dra_driver.model.slices import Json


class Claims:
    def __init__(self, api: Api) -> None:
        self._api = api

    def named(self, namespace: str, name: str, timeout: float = 10) -> ResourceClaim | None:
        """None only on the server's definite word that there is no such claim."""
        try:
            return self._api.get(_path(namespace, name), ResourceClaim, timeout=timeout)
        except ApiError as error:
            if error.status == 404 and error.about == name:
                return None
            raise

    def get(self, ref: ClaimRef, timeout: float = 10) -> ResourceClaim | None:
        claim = self.named(ref.namespace, ref.name, timeout)
        return claim if claim and claim.metadata.uid == ref.uid else None

    def apply_devices(self, ref: ClaimRef, manager: str, devices: list[Json]) -> None:
        """By server-side apply, since other drivers write to the same list."""
        body = {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaim",
            "metadata": {"name": ref.name, "namespace": ref.namespace, "uid": ref.uid},
            "status": {"devices": devices},
        }
        self._api.send(
            "PATCH",
            f"{_path(ref.namespace, ref.name)}/status",
            body,
            query={"fieldManager": manager[:128], "force": "true"},
            content_type="application/apply-patch+yaml",
        )


def _path(namespace: str, name: str) -> str:
    return path(RESOURCE_API, "namespaces", namespace, "resourceclaims", name)
