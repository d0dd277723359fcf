"""`gpu-dra doctor`."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any

import click
import msgspec

from dra_driver.cli import logs, options
from dra_driver.cli.run import RunFlags, run
from dra_driver.model.fleet.findings import Finding

_COLOURS = {"ok": "green", "unknown": "blue", "warning": "yellow", "failure": "red"}


@click.command(params=list(run.params))
@options.output("table", "json")
def doctor(output: str, **given: Any) -> None:
    """Check this node and its cluster, and say how to fix each finding. Changes nothing.

    Takes the flags and variables of `run`. Exits with 1 if a check fails.
    """
    logs.configure("text", "error")
    findings = _examine(RunFlags(**given))
    if output == "json":
        click.echo(msgspec.json.format(msgspec.json.encode({"findings": findings})))
    else:
        _print(findings)
    if any(each.level == "failure" for each in findings):
        raise click.exceptions.Exit(1)


def _examine(flags: RunFlags) -> list[Finding]:
    from dra_driver.cli.doctor_cluster import ClusterChecks
    from dra_driver.cli.doctor_gpus import GpuChecks
    from dra_driver.cli.doctor_kubelet import KubeletChecks

    cluster = ClusterChecks(flags)
    gpus = GpuChecks(flags, cluster.node)
    kubelet = KubeletChecks(flags, cluster.node)
    return [
        *gpus.findings(),
        *kubelet.findings(cluster.pods(), cluster.is_published()),
        *cluster.findings(gpus.config, gpus.rules, kubelet.gate),
    ]


def _print(findings: Sequence[Finding]) -> None:
    width = max(len(each.check) for each in findings)
    for each in findings:
        level = click.style(f"{each.level:7}", fg=_COLOURS[each.level])
        text = f"{each.detail}\nFix: {each.fix}" if each.fix else each.detail
        click.echo(f"{level}  {each.check:{width}}  {textwrap.indent(text, ' ' * (width + 11)).lstrip()}")
    counts = Counter[str](each.level for each in findings)
    click.echo("\n" + ", ".join(f"{level}: {counts[level]}" for level in _COLOURS if counts[level]))
