"""The node's own commands, run in its driver pod. The flags are theirs, so the two cannot differ."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import click

from dra_driver.cli import admin
from dra_driver.cli.doctor import doctor
from dra_driver.cli.kubectl import names, target
from dra_driver.cli.status import status
from dra_driver.cluster.fleet import DRIVER_CONTAINER


def _on_node(command: click.Command) -> click.Command:
    # What has a variable is set in the pod.
    passed = [_completing(each) for each in command.params if not each.envvar]
    node = click.Argument(["node"], callback=target.checked_name, shell_complete=names.nodes)

    @click.command(command.name, params=[node, *passed], help=(command.help or "").partition("\n\n")[0])
    @target.flags
    @click.pass_context
    def remote(ctx: click.Context, /, node: str, **given: Any) -> None:
        cluster = target.Target(ctx)
        pod = cluster.fleet.driver_pod(node, cluster.namespace).metadata
        words = ["gpu-dra", str(command.name), *_words(passed, given)]
        ctx.exit(cluster.kubectl.exec(pod.namespace, pod.name, DRIVER_CONTAINER, words))

    return remote


def _completing(parameter: click.Parameter) -> click.Parameter:
    if parameter.name != "gpu":
        return copy.copy(parameter)
    return click.Argument(["gpu"], required=parameter.required, shell_complete=names.gpus)


def _words(parameters: Sequence[click.Parameter], given: dict[str, Any]) -> Iterator[str]:
    """A value is joined to its flag, and arguments follow `--`, so that none is taken for a flag."""
    values = [(each, given[str(each.name)]) for each in parameters if given[str(each.name)] is not None]
    for parameter, value in values:
        if isinstance(parameter, click.Option) and value is not False:
            yield parameter.opts[-1] if value is True else f"{parameter.opts[-1]}={value}"
    yield "--"
    yield from (value for parameter, value in values if isinstance(parameter, click.Argument))


COMMANDS = [
    _on_node(each) for each in (status, admin.cordon, admin.uncordon, admin.reset, admin.clear, doctor)
]
