"""The `gpu-dra` command. A subcommand is imported when it is used, so the daemon carries no other."""

import importlib
from typing import Any

import click

from dra_driver.model.errors import DriverError

_COMMANDS = {
    "run": "run",
    "inspect": "inspect",
    "check": "check",
    "schema": "check",
    "status": "status",
    "doctor": "doctor",
    "cordon": "admin",
    "uncordon": "admin",
    "reset": "admin",
    "clear": "admin",
    "detach": "admin",
    "handback": "admin",
    "uninstall": "uninstall",
    "sim": "sim",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"dra_driver.cli.{_COMMANDS[cmd_name]}"), cmd_name
        )
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DriverError as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="gpu-dra", prog_name="gpu-dra")
def main() -> None:
    """A Kubernetes DRA driver for NVIDIA GPUs."""
