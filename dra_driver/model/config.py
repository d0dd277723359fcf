"""The config file: a mig-parted file, extended."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from dra_driver.model.document import DocumentError, read_documents
from dra_driver.model.entries import Entry, EntryFormat, Rule, parse_entries
from dra_driver.model.health_config import HealthConfig, check_health
from dra_driver.model.profiles import parse_profile
from dra_driver.model.sharing import SharingConfig, check_sharing
from dra_driver.model.validation import Invalid, child, choice, convert, fold_keys, suggestion


class ConfigFormat(Struct, rename="kebab", forbid_unknown_fields=True):
    """The config file of gpu-dra."""

    version: Annotated[str, Meta(description="v1")]
    mig_configs: Annotated[dict[str, Any] | None, Meta(description="Layouts by name")] = None
    health: HealthConfig | None = None
    sharing: SharingConfig | None = None


class Config(Struct, frozen=True):
    name: str = ""
    """Of the file; empty when there is none."""
    layouts: dict[str, tuple[Entry, ...]] = {}
    health: HealthConfig = field(default_factory=HealthConfig)
    sharing: SharingConfig = SharingConfig()


def parse_config(name: str, content: bytes) -> Config:
    documents = read_documents(name, content)
    if len(documents) != 1:
        found = f"holds {len(documents)} YAML documents, not one" if documents else "is empty"
        raise DocumentError(f"{name}: the file {found}; it starts with `version: v1`")
    try:
        data = fold_keys(documents[0].data, "", verbatim=("mig-configs", "labels", "except-labels"))
        written = convert(data, ConfigFormat, "")
        choice(written.version, ["v1"], "version")
        layouts = {
            layout: parse_entries(entries, child("mig-configs", layout))
            for layout, entries in (written.mig_configs or {}).items()
        }
        health = check_health(written.health or HealthConfig())
        return Config(name, layouts, health, check_sharing(written.sharing or SharingConfig()))
    except Invalid as invalid:
        raise documents[0].error(invalid) from None


def config_schema() -> dict[str, Any]:
    (whole, layout), definitions = msgspec.json.schema_components([ConfigFormat, list[EntryFormat]])
    properties = definitions["ConfigFormat"]["properties"]
    properties["version"]["enum"] = ["v1"]
    properties["mig-configs"]["anyOf"][0]["additionalProperties"] = layout | {"minItems": 1}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **whole, "$defs": definitions}


def select_layout(config: Config, name: str | None) -> tuple[Entry, ...]:
    """The named layout; by default the only one, else `current`."""
    if name is None and len(config.layouts) <= 1:
        return next(iter(config.layouts.values()), ())
    wanted = name or "current"
    if wanted in config.layouts:
        return config.layouts[wanted]
    alike = [entries for known, entries in config.layouts.items() if known.lower() == wanted.lower()]
    if len(alike) == 1:
        return alike[0]
    if generated := _generated(wanted):
        return (generated,)
    known = f"it has {', '.join(config.layouts)}" if config.layouts else "there are no layouts"
    way_out = suggestion(wanted, config.layouts) if name else "; pick one with --mig-layout"
    raise DocumentError(
        f"{config.name or 'no config file'}: mig-configs: no layout {wanted!r}: {known}{way_out}"
    )


def _generated(name: str) -> Entry | None:
    """The layouts that NVIDIA's MIG manager makes up. A label cannot hold `+`, so they have `.` for it."""
    place = f"the layout {name}"
    prefix, _, rest = name.partition("-")
    if prefix != "all":
        return None
    if rest in ("disabled", "enabled"):
        return Entry(place, Rule("off" if rest == "disabled" else "static"))
    if rest == "balanced":
        return Entry(place, Rule("static"), generated=rest)
    try:
        return Entry(place, Rule("static"), generated=str(parse_profile(rest.replace("gb.", "gb+", 1))))
    except ValueError:
        return None
