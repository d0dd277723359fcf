"""`gpu-dra status`."""

from collections.abc import Iterator
from typing import Any

import click
import msgspec

from dra_driver.cli import options
from dra_driver.cli.admin_client import AdminClient
from dra_driver.cli.tables import print_table
from dra_driver.model.errors import DriverError
from dra_driver.model.status import FaultStatus, GpuStatus, Status


@click.command()
@click.argument("gpu", required=False)
@options.output("table", "json")
@options.plugin_folder
def status(gpu: str | None, output: str, **where: Any) -> None:
    """Show each device: its health, why, since when, what clears it, and which pods hold it."""
    report = AdminClient(**where).status()
    if gpu:
        report = msgspec.structs.replace(report, gpus=(_named(gpu, report),))
    if output == "json":
        click.echo(msgspec.json.format(msgspec.json.encode(report)))
        return
    print_table(
        ("DEVICE", "STATE", "PODS", "SINCE", "WHY"), (row for gpu in report.gpus for row in _rows(gpu))
    )
    if notes := list(dict.fromkeys(_notes(report))):
        click.echo("\n" + "\n".join(notes))


def _named(text: str, report: Status) -> GpuStatus:
    wanted = text.strip().lower().partition("-mig-")[0]
    for gpu in report.gpus:
        if wanted in (gpu.name, str(gpu.index), gpu.uuid.lower()):
            return gpu
    known = ", ".join(gpu.name for gpu in report.gpus)
    raise DriverError(f"no GPU is called {text!r}. Give a device name ({known}), an index or a UUID.")


def _rows(gpu: GpuStatus) -> Iterator[tuple[str, ...]]:
    if not gpu.devices:
        state = "excluded" if gpu.rule == "excluded" else "faulty" if gpu.faults else "withheld"
        yield gpu.name, state, "", _since(gpu.faults), "; ".join(fault.detail for fault in gpu.faults)
    for device in gpu.devices:
        state = "faulty" if not device.healthy else "healthy" if device.offered else "withheld"
        holders = device.pods or [f"claim {claim}" for claim in device.claims]
        yield device.name, state, ", ".join(holders), _since(device.faults), device.why


def _since(faults: tuple[FaultStatus, ...]) -> str:
    return min((fault.since for fault in faults), default="")


def _notes(report: Status) -> Iterator[str]:
    if not report.registered:
        yield "The kubelet has not registered the driver."
    if report.nvml_closed:
        yield f"NVML is closed: {report.nvml_closed}. Only the kernel's log can show a new fault."
    if report.config_error:
        yield f"The config is bad: {report.config_error}"
    yield from (f"All GPUs: {hold.detail}" for hold in report.holds)
    for gpu in report.gpus:
        yield from (f"{gpu.name}: {fault.detail}. It clears on {fault.clears}." for fault in gpu.faults)
        yield from (f"{gpu.name}: {hold.detail}" for hold in gpu.holds if hold not in report.holds)
        if gpu.layout_detail and gpu.layout_detail != report.config_error:
            state = "has failed" if gpu.layout_state == "failed" else "is pending"
            yield f"{gpu.name}: its rule {state}: {gpu.layout_detail}"
        if gpu.reset_error:
            yield f"{gpu.name}: the last reset failed: {gpu.reset_error}"
        yield from (f"{gpu.name}: {warning}" for warning in gpu.warnings)
