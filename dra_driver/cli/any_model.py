"""Checks an entry when the GPUs are not named: against every model that the simulator knows."""

from collections.abc import Sequence

import click
from msgspec.structs import replace

from dra_driver.cli.pictures import picture
from dra_driver.model.config import Config
from dra_driver.model.devices import Regime
from dra_driver.model.entries import Entry
from dra_driver.model.gpu import Gpu
from dra_driver.model.plan import plan, predict, regime_for
from dra_driver.model.policy import verdict_for


def draw_entry(config: Config, entry: Entry, models: Sequence[Gpu]) -> bool:
    """Draws the entry on the first model that can have it. False if it fits none that it is meant for."""
    anywhere = replace(entry, devices=None, filters=tuple((device, None) for device, _ in entry.filters))
    needs_mig = entry.rule.mode in ("static", "on-demand")
    verdicts = [(gpu, verdict_for((anywhere,), gpu, 0)) for gpu in models if gpu.profiles or not needs_mig]
    meant = [(gpu, verdict) for gpu, verdict in verdicts if not verdict.warning]
    for gpu, verdict in meant:
        if verdict.rule:
            steps = plan(gpu, regime_for(verdict.rule, gpu, Regime()), (), (), idle=True)
            model = f" on {gpu.product.removeprefix('NVIDIA ')}" if needs_mig else ""
            click.echo(f"{entry.place}{model}:\n  {picture(predict(gpu, steps), verdict.rule)}")
            return True
    misfits = [(gpu, verdict) for gpu, verdict in meant if not verdict.unknown_profile]
    # Its filter also names models that are not known here, and one of those may have the profile.
    if not meant or (not misfits and len(meant) < len(set(anywhere.filters))):
        click.echo(f"{entry.place}: not drawn: its device-filter names GPU models that are not known")
        return True
    gpu, verdict = (misfits or meant)[0]
    scope = "" if misfits or entry.filters else "no known GPU model has all these profiles; "
    click.echo(
        f"error: {config.name}: {scope}{gpu.product.removeprefix('NVIDIA ')}: {verdict.error}", err=True
    )
    return False
