"""kubectl's own flags, which count wherever on the command line they stand."""

from collections.abc import Callable
from typing import Any

import click

from dra_driver.cli import options
from dra_driver.cluster.fleet import Fleet
from dra_driver.cluster.kubectl import Kubectl

_KEY = "kubectl"
_DRIVER = "gpu.nvidia.com"

checked_name = options.subdomain(253)


def _remember(ctx: click.Context, parameter: click.Parameter, value: str | None) -> None:
    if value is not None:
        if parameter.name == "driver_name":
            checked_name(ctx, parameter, value)
        ctx.meta.setdefault(_KEY, {})[parameter.opts[-1]] = value


def _flag(*names: str, **settings: Any) -> Callable[[Any], Any]:
    return click.option(*names, callback=_remember, expose_value=False, **settings)


flags: Callable[[Any], Any] = options.together(
    _flag(
        "-n", "--namespace", metavar="NAME", help="That of the pod, of the holders shown, or of the driver."
    ),
    _flag("--kubeconfig", type=click.Path(readable=False), metavar="FILE", help="As for kubectl."),
    _flag("--context", metavar="NAME", help="As for kubectl."),
    _flag("--as", metavar="USER", help="As for kubectl."),
    _flag("--request-timeout", metavar="DURATION", help="As for kubectl."),
    _flag("--driver-name", metavar="NAME", help=f"The DRA driver's name, if it is not {_DRIVER}."),
)


class Target:
    def __init__(self, ctx: click.Context, *defaults: str) -> None:
        given = dict(ctx.meta.get(_KEY, {}))
        self.namespace: str | None = given.pop("--namespace", None)
        driver = given.pop("--driver-name", _DRIVER)
        self.kubectl = Kubectl([*defaults, *(f"{flag}={value}" for flag, value in given.items())])
        self.fleet = Fleet(self.kubectl, driver)

    def own_namespace(self) -> str:
        return self.namespace or self.kubectl.namespace()
