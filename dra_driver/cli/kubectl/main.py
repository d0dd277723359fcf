"""The `kubectl-gpu` command, which kubectl runs for `kubectl gpu`."""

import sys

import click

from dra_driver.cli.kubectl import remote, target
from dra_driver.cli.kubectl.listing import list_gpus
from dra_driver.cli.kubectl.why import why
from dra_driver.model.errors import DriverError

NAME = "kubectl gpu"


@click.group(
    commands=[list_gpus, why, *remote.COMMANDS],
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@target.flags
@click.version_option(package_name="gpu-dra", prog_name=NAME)
@click.pass_context
def gpu(ctx: click.Context) -> None:
    """See and tend the GPUs that gpu-dra serves."""
    if ctx.invoked_subcommand is None:
        ctx.invoke(list_gpus)


def main() -> None:
    try:
        gpu(prog_name=NAME, complete_var="_KUBECTL_GPU_COMPLETE")
    except DriverError as error:
        click.ClickException(str(error)).show()
        sys.exit(1)
