"""`kubectl gpu list`."""

from collections.abc import Iterator, Sequence

import click

from dra_driver.cli import options
from dra_driver.cli.kubectl import names, target
from dra_driver.cli.kubectl.text import say, say_json
from dra_driver.cli.pictures import draw
from dra_driver.cluster.kubectl import Forbidden
from dra_driver.model.errors import DriverError
from dra_driver.model.fleet.view import DeviceView, GpuView, fleet
from dra_driver.model.gpu import Span


@click.command("list")
@click.argument("node", required=False, callback=target.checked_name, shell_complete=names.nodes)
@options.output("table", "json")
@target.flags
@click.pass_context
def list_gpus(ctx: click.Context, node: str | None = None, output: str = "table") -> None:
    """Show nodes, GPUs, their health and MIG layouts, and who holds what. This is the default."""
    cluster = target.Target(ctx)
    try:
        snapshot = cluster.fleet.overview(node, cluster.namespace)
    except Forbidden as error:
        way_out = ". With -n it needs only one namespace's claims." if "resourceclaims" in str(error) else ""
        raise DriverError(f"{error}{way_out}") from None
    nodes = fleet(snapshot)
    if output == "json":
        say_json({"gpus": [gpu for gpus in nodes.values() for gpu in gpus]})
        return
    if not nodes:
        raise DriverError(
            f"{node + ' has no' if node else 'no node has'} ResourceSlices of {snapshot.driver}."
            f" `kubectl gpu doctor {node or 'NODE'}` checks the driver."
        )
    for name, gpus in nodes.items():
        say(name if gpus else f"{name} offers nothing; `kubectl gpu status {name}` says why")
        for line in lines(gpus, "free" if snapshot.sees_all_claims else f"not held in {cluster.namespace}"):
            say(f"  {line}")


def lines(gpus: Sequence[GpuView], free: str) -> Iterator[str]:
    rows = [(gpu.name, gpu.product.removeprefix("NVIDIA "), gpu.health) for gpu in gpus]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for gpu, row in zip(gpus, rows, strict=True):
        whole = next((device for device in gpu.devices if device.name == gpu.name), None)
        partitions = sorted(
            (each for each in gpu.devices if each is not whole), key=lambda d: d.memory_slices
        )
        use = {"static": "MIG", "on-demand": "MIG on demand"}.get(gpu.mode, "")
        if whole:
            use = _holders(whole) or free
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        yield "  ".join([*cells, f"shared: {use}" if gpu.shared else use])
        if gpu.why:
            yield f"  {gpu.why}"
        if not whole and gpu.memory_slices:
            yield f"  {draw(gpu.memory_slices, _boxes(partitions))}"
        for device in partitions:
            if device.holders:
                yield f"  {device.name}  {_holders(device)}"


def _boxes(partitions: Sequence[DeviceView]) -> Iterator[tuple[Span, str]]:
    """The compute instances of one GPU instance share a box."""
    for slices in {device.memory_slices for device in partitions} - {()}:
        inside = [device for device in partitions if device.memory_slices == slices]
        sizes, _, instance = zip(*(device.profile.rpartition("c.") for device in inside), strict=True)
        label = instance[0] + (f" ({'+'.join(f'{size}c' for size in sizes)})" if sizes[0] else "")
        marks = "*" * any(each.holders for each in inside) + "!" * any(each.tainted for each in inside)
        yield Span(slices[0], len(slices)), label + marks


def _holders(device: DeviceView) -> str:
    return ", ".join(
        f"{each.name} ({', '.join(map(' '.join, each.share.items()))})" if each.share else each.name
        for each in device.holders
    )
