"""Finds this driver's parameters in a Kubernetes manifest."""

from collections.abc import Iterator

from dra_driver.model.document import Document
from dra_driver.model.parameters import Parameters, parse_parameters
from dra_driver.model.validation import Invalid, child


def is_manifest(document: Document) -> bool:
    return isinstance(document.data, dict) and "kind" in document.data


def parameters_in(document: Document, driver: str) -> list[Parameters]:
    """Wherever they are: in a claim, a template, a class or a List of those."""
    try:
        return [parse_parameters(data, place) for data, place in _opaque(document.data, "", driver)]
    except Invalid as invalid:
        raise document.error(invalid) from None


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
