"""The writes that turn the cluster's slices into the wanted ones."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from dra_driver.model.quantity import parse_quantity
from dra_driver.model.slices import Json, Pool, resource_slice


class Writes(Struct, frozen=True):
    put: tuple[Json, ...] = ()
    """An update has a resourceVersion; a create has none."""
    delete: tuple[str, ...] = ()


def diff(wanted: Mapping[str, Json], stored: Mapping[str, Json], pool: Pool, node_uid: str) -> Writes:
    owners = [{"apiVersion": "v1", "kind": "Node", "name": pool.node, "uid": node_uid, "controller": True}]
    pools = [each["spec"]["pool"] for each in stored.values()]
    generation = max((each["generation"] for each in pools), default=0)
    whole = stored.keys() == wanted.keys() and all(
        (each["generation"], each["resourceSliceCount"]) == (generation, len(wanted)) for each in pools
    )
    changed = [
        name
        for name, content in wanted.items()
        if name not in stored
        or not same_content(content, stored[name]["spec"])
        or stored[name]["metadata"].get("ownerReferences") != owners
    ]
    # A new generation pauses the pool until every slice is rewritten, so one update of many goes without.
    if not whole or len(changed) > 1 or len(changed) == len(wanted):
        generation, changed = generation + 1, list(wanted)
    put = []
    for name in changed:
        earlier = stored.get(name, {"metadata": {}, "spec": {}})
        content = _with_taint_times(wanted[name], earlier["spec"])
        each = resource_slice(name, content, pool, generation, len(wanted))
        each["metadata"] = earlier["metadata"] | each["metadata"] | {"ownerReferences": owners}
        each["metadata"].pop("managedFields", None)
        put.append(each)
    return Writes(tuple(put), tuple(name for name in stored if name not in wanted))


def same_content(one: Json, other: Json) -> bool:
    """Equal but for what the server rewrites: empty lists, taint times and the spelling of quantities."""
    return all(
        one.get(key) == other.get(key) or _plain(one.get(key) or []) == _plain(other.get(key) or [])
        for key in ("devices", "sharedCounters")
    )


def _plain(value: Any, *, amounts: bool = False) -> Any:
    if isinstance(value, list):
        return [_plain(item, amounts=amounts) for item in value]
    if isinstance(value, dict):
        return {
            key: _plain(item, amounts=amounts or key in ("capacity", "counters"))
            for key, item in value.items()
            if key != "timeAdded"
        }
    return parse_quantity(value) if amounts and isinstance(value, str) else value


def _with_taint_times(content: Json, stored: Json) -> Json:
    """Without its stored time a taint counts as new, and `tolerationSeconds` starts again."""
    times = {
        (device["name"], taint["key"], taint["effect"]): {"timeAdded": taint["timeAdded"]}
        for device in stored.get("devices") or ()
        for taint in device.get("taints", ())
        if "timeAdded" in taint
    }
    if not times or "devices" not in content:
        return content
    devices = [
        device
        | {"taints": [t | times.get((device["name"], t["key"], t["effect"]), {}) for t in device["taints"]]}
        if "taints" in device
        else device
        for device in content["devices"]
    ]
    return content | {"devices": devices}
