"""`gpu-dra inspect`."""

import json
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import yaml

from dra_driver.cli import logs, options
from dra_driver.cli.machine import MachineFlags
from dra_driver.hardware.host import Host
from dra_driver.model.attributes import capacities
from dra_driver.model.config import Config, parse_config, select_layout
from dra_driver.model.document import Document, read_documents
from dra_driver.model.gpu import MIB
from dra_driver.model.offer import GpuOffer, offer
from dra_driver.model.slices import Pool, render, resource_slice
from dra_driver.model.steps import Create, describe


@click.command()
@options.config
@options.output("table", "yaml", "json")
@options.flag(
    "--node-name", "The node's name in the slices. By default the host's.", callback=options.subdomain(253)
)
@options.plugin_folder
@options.gpus
def inspect(
    config: Path | None,
    mig_layout: str | None,
    output: str,
    node_name: str | None,
    driver_name: str,
    kubelet_plugins_directory_path: Path,
    **given: Any,
) -> None:
    """Show what this node would offer. Needs no cluster, and changes nothing."""
    logs.configure("text", "error")
    from dra_driver.cli import forecasts as show
    from dra_driver.node.configure import read_file
    from dra_driver.node.survey import EVERY_FEATURE, survey

    parsed, source = Config(), Document("no config file")
    if config:
        content = read_file(config)
        parsed, source = parse_config(str(config), content), read_documents(str(config), content)[0]
    entries = select_layout(parsed, mig_layout)
    flags = MachineFlags(**given)
    host = Host(flags.roots())
    nvml = flags.nvml(host, None)
    try:
        state = options.state_folder(kubelet_plugins_directory_path, driver_name)
        forecasts, silent = survey(host, nvml, flags.switches(), state, parsed, entries)
    finally:
        nvml.close()
    show.refuse_unknown_profiles(forecasts, source)
    show.complain(forecasts, source, entries)
    if silent:
        click.echo(f"warning: NVML cannot read {silent} of this node's GPUs", err=True)
    offers = [
        each for forecast in forecasts if (each := offer(forecast.then, EVERY_FEATURE, parsed.health.evict))
    ]
    if output != "table":
        node = node_name or re.sub(r"[^a-z0-9.-]", "-", socket.gethostname().lower())
        _print_slices(render(offers, EVERY_FEATURE, Pool(driver_name, node)), Pool(driver_name, node), output)
        return
    show.draw_layouts(forecasts)
    _print_devices(offers)
    for forecast in forecasts:
        gpu, name = forecast.now.gpu, forecast.now.slot.name
        if gpu and (
            drastic := [describe(step, gpu) for step in forecast.steps if not isinstance(step, Create)]
        ):
            click.echo(f"{name}: applying this would {', '.join(drastic)}")


def _print_slices(contents: dict[str, Any], pool: Pool, output: str) -> None:
    items = [resource_slice(name, content, pool, 1, len(contents)) for name, content in contents.items()]
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": items}, indent=2)
    click.echo(text if output == "json" else yaml.safe_dump(json.loads(text), sort_keys=False).rstrip())


def _print_devices(offers: Sequence[GpuOffer]) -> None:
    from dra_driver.cli.tables import print_table

    rows = []
    for each in offers:
        for offered in each.devices:
            device = offered.device
            memory = capacities(each.gpu, device).get("memory")
            faults = "; ".join(fault.detail for fault in offered.faults) or ", ".join(
                t.key for t in offered.taints
            )
            state = (
                f"withheld: {offered.withheld}"
                if offered.withheld
                else f"tainted: {faults}"
                if faults
                else "healthy"
            )
            kind = ("mig" if device.placement else "gpu") + (", on demand" if device.on_demand else "")
            rows.append((device.name, kind, f"{memory // MIB} MiB" if memory else "", state))
    click.echo()
    print_table(("DEVICE", "TYPE", "MEMORY", "STATE"), rows)
