"""The opaque parameters that a claim or a DeviceClass may give this driver."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from dra_driver.model.allocation import DeviceConfig
from dra_driver.model.entries import Entry, parse_entries
from dra_driver.model.sharing_parameters import API_VERSION, KINDS, NvidiaConfig, parse_nvidia_config
from dra_driver.model.validation import Invalid, convert


class MigLayout(Struct, frozen=True):
    entries: tuple[Entry, ...]


Parameters = MigLayout | NvidiaConfig

_API_VERSIONS = {"MigLayout": "gpu-dra/v1", **dict.fromkeys(KINDS, API_VERSION)}


class _Header(Struct, rename="camel"):
    api_version: str
    kind: str


class _MigLayoutFormat(_Header, forbid_unknown_fields=True):
    layouts: Any


def parse_parameters(data: object, place: str) -> Parameters:
    header = convert(data, _Header, place)
    if header.kind not in _API_VERSIONS:
        raise Invalid(
            f"{place}.kind", f"{header.kind!r} is not supported: use one of {', '.join(_API_VERSIONS)}"
        )
    if header.api_version != (version := _API_VERSIONS[header.kind]):
        raise Invalid(f"{place}.apiVersion", f"{header.api_version!r} is not supported: use {version}")
    if header.kind == "MigLayout":
        return _mig_layout(convert(data, _MigLayoutFormat, place), place)
    return parse_nvidia_config(data, place)


def _mig_layout(written: _MigLayoutFormat, place: str) -> MigLayout:
    entries = parse_entries(written.layouts, f"{place}.layouts", default_mode="static")
    for entry in entries:
        if entry.rule.mode == "on-demand" or entry.rule.shared:
            raise Invalid(entry.place, "on-demand, shared and exclude are for the admin's config file")
    return MigLayout(entries)


def by_precedence(
    configs: Sequence[DeviceConfig], driver: str, place: str = "config"
) -> list[tuple[DeviceConfig, Parameters]]:
    """This driver's parameters, strongest first: the claim's before the class's, later before earlier."""
    parsed = [
        (config, parse_parameters(config.opaque.parameters, f"{place}[{i}].opaque.parameters"))
        for i, config in enumerate(configs)
        if config.opaque and config.opaque.driver == driver
    ]
    return sorted(parsed, key=lambda pair: pair[0].source == "FromClaim")[::-1]
