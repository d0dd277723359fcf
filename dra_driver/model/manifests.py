"""Finds this driver's parameters in a Kubernetes manifest."""

from collections.abc import Iterator

from dra_driver.model.allocation import DeviceConfig
from dra_driver.model.document import Document
from dra_driver.model.parameters import Parameters, by_precedence, parse_parameters
from dra_driver.model.sharing_manifests import WrittenRequest, check_against_requests
from dra_driver.model.sharing_parameters import NvidiaConfig
from dra_driver.model.validation import Invalid, child, convert


def is_manifest(document: Document) -> bool:
    return isinstance(document.data, dict) and "kind" in document.data


def parameters_in(document: Document, driver: str) -> list[Parameters]:
    """Wherever they are: in a claim, a template, a class or a List of those."""
    try:
        found = [parse_parameters(data, place) for data, place in _opaque(document.data, "", driver)]
        if any(isinstance(each, NvidiaConfig) for each in found):
            _check_claims(document.data, "", driver)
        return found
    except Invalid as invalid:
        raise document.error(invalid) from None


def _check_claims(data: object, place: str, driver: str) -> None:
    if isinstance(data, list):
        for i, item in enumerate(data):
            _check_claims(item, f"{place}[{i}]", driver)
    elif isinstance(data, dict) and place.endswith("spec.devices"):
        requests = convert(data.get("requests") or [], list[WrittenRequest], f"{place}.requests")
        written = convert(data.get("config") or [], list[DeviceConfig], f"{place}.config")
        configs = by_precedence(written, driver, f"{place}.config")
        check_against_requests(requests, [(c, each) for c, each in configs if isinstance(each, NvidiaConfig)])
    elif isinstance(data, dict):
        for key, value in data.items():
            _check_claims(value, child(place, key), driver)


def _opaque(data: object, place: str, driver: str) -> Iterator[tuple[object, str]]:
    if isinstance(data, list):
        for i, item in enumerate(data):
            yield from _opaque(item, f"{place}[{i}]", driver)
    elif isinstance(data, dict):
        for key, value in data.items():
            if key == "opaque" and isinstance(value, dict) and value.get("driver") == driver:
                yield value.get("parameters"), child(place, "opaque.parameters")
            else:
                yield from _opaque(value, child(place, key), driver)
