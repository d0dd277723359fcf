"""Names from the cluster, for shell completion."""

from collections.abc import Callable, Iterable

import click

from dra_driver.cli.kubectl.target import Target
from dra_driver.model.errors import DriverError

Completer = Callable[[click.Context, click.Parameter, str], list[str]]


def _completer(names: Callable[[Target, click.Context], Iterable[str]]) -> Completer:
    def complete(ctx: click.Context, parameter: click.Parameter, begun: str) -> list[str]:
        try:
            found = set(names(Target(ctx, "--request-timeout=3s"), ctx))
        except DriverError:
            return []
        return sorted(name for name in found if name and name.startswith(begun))

    return complete


@_completer
def nodes(target: Target, ctx: click.Context) -> Iterable[str]:
    return (each.spec.node_name for each in target.fleet.slices())


@_completer
def gpus(target: Target, ctx: click.Context) -> Iterable[str]:
    slices = target.fleet.slices(ctx.params.get("node"))
    return (device.gpu for each in slices for device in each.spec.devices or ())


@_completer
def pods(target: Target, ctx: click.Context) -> Iterable[str]:
    return (pod.metadata.name for pod in target.fleet.pods(target.own_namespace()))
