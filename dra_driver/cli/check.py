"""`gpu-dra check` and `gpu-dra schema`."""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dra_driver.cli import logs, options
from dra_driver.hardware.host import Host
from dra_driver.hardware.nvml.client import Nvml
from dra_driver.hardware.roots import Roots
from dra_driver.model.config import Config, config_schema, parse_config, select_layout
from dra_driver.model.document import Document, read_documents
from dra_driver.model.entries import Entry
from dra_driver.model.errors import DriverError
from dra_driver.model.manifests import is_manifest, parameters_in
from dra_driver.model.parameters import MigLayout
from dra_driver.model.xids import XidSwitches
from dra_driver.sim.control import Simulation, SimulationError

if TYPE_CHECKING:
    from dra_driver.node.survey import Forecast

_TIMEOUT = 60

_Layout = tuple[Document, tuple[Entry, ...]]


@click.command()
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@options.mig_layout
@click.option("--gpus", metavar="8xA100-40GB", help="Place and draw the layout on these GPUs.")
@options.driver_name
def check(file: Path, mig_layout: str | None, gpus: str | None, driver_name: str) -> None:
    """Validate a config, or this driver's parameters in a manifest. Needs no cluster or GPU.

    Without --gpus, each entry of the layout is drawn on a GPU model that can have it.
    """
    logs.configure("text", "error")
    from dra_driver.node.configure import read_file

    content = read_file(file)
    documents = read_documents(str(file), content)
    if any(is_manifest(document) for document in documents):
        config = Config(str(file))
        found = [(source, each) for source in documents for each in parameters_in(source, driver_name)]
        layouts = [(source, each.entries) for source, each in found if isinstance(each, MigLayout)]
        verdict = f"{len(found)} set{'' if len(found) == 1 else 's'} of parameters for {driver_name}, valid"
        if not found:
            click.echo(f"warning: {file}: nothing was checked: no `opaque` names {driver_name}", err=True)
    else:
        config = parse_config(str(file), content)
        # With several layouts and no way to pick one, all are checked.
        checks_all = mig_layout is None and "current" not in config.layouts and not gpus
        chosen = list(config.layouts.values()) if checks_all else [select_layout(config, mig_layout)]
        layouts = [(documents[0], entries) for entries in chosen]
        verdict = "valid"
    failed = _on_gpus(config, layouts, gpus) if gpus else _on_any_model(layouts)
    if failed:
        raise click.exceptions.Exit(1)
    click.echo(f"{file}: {verdict}")


@click.command()
def schema() -> None:
    """Print the JSON Schema of the config file."""
    click.echo(json.dumps(config_schema(), indent=2))


def _forecast(gpus: str, config: Config, entries: tuple[Entry, ...]) -> list["Forecast"]:
    """On simulated GPUs, so that the answer comes from the code that runs on a node."""
    from dra_driver.node.survey import survey

    with tempfile.TemporaryDirectory() as scratch:
        try:
            simulation = Simulation.create(Path(scratch, "gpus"), gpus)
        except SimulationError as error:
            raise DriverError(f"--gpus: {error}") from None
        root = simulation.host
        host = Host(Roots(root, root, root, root / "proc", root / "sys"))
        nvml = Nvml(host, simulation=simulation.folder, locks=None, timeout=_TIMEOUT)
        try:
            return survey(host, nvml, XidSwitches(), None, config, entries)[0]
        finally:
            nvml.close()


def _on_gpus(config: Config, layouts: list[_Layout], gpus: str) -> bool:
    from dra_driver.cli import forecasts as show

    failed = False
    for source, entries in layouts:
        forecasts = _forecast(gpus, config, entries)
        show.refuse_unknown_profiles(forecasts, source)
        show.draw_layouts(forecasts)
        failed |= show.complain(forecasts, source, entries)
    return failed


def _on_any_model(layouts: list[_Layout]) -> bool:
    from dra_driver.cli.any_model import check_layout
    from dra_driver.sim.models import MODELS

    catalogue = _forecast(",".join(f"1x{name}" for name in MODELS), Config(), ()) if layouts else []
    gpus = [each.now.gpu for each in catalogue if each.now.gpu]
    return not all([check_layout(*layout, gpus) for layout in layouts])  # noqa: C419 (draws every one)
