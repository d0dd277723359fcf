"""Checks an entry when the GPUs are not named: against every model that the simulator knows."""

from collections.abc import Sequence

import click
from msgspec.structs import replace

from dra_driver.cli.pictures import picture
from dra_driver.model.devices import Regime
from dra_driver.model.document import Document
from dra_driver.model.entries import Entry
from dra_driver.model.gpu import Gpu
from dra_driver.model.plan import plan, predict, regime_for
from dra_driver.model.policy import rivals, verdict_for
from dra_driver.model.profiles import parse_profile, profile_name

# Models with MIG that are not simulated, as GiB and compute slices: H100 NVL, GH200 and H20, GH200 144G,
# GB200 twice, B300, GB300, RTX PRO 6000. Their profiles' names follow from these; their placements do not.
_OTHER_MODELS = ((94, 7), (96, 7), (144, 7), (186, 7), (189, 7), (269, 7), (278, 7), (96, 4))
# Each profile's compute slices, and its memory in eighths.
_SHAPES = {7: ((1, 1), (1, 2), (2, 2), (3, 4), (4, 4), (7, 8)), 4: ((1, 2), (2, 4), (4, 8))}
_SUFFIXES = ("", "+me", "+me.all", "-me", "+gfx")


def check_layout(source: Document, entries: tuple[Entry, ...], models: Sequence[Gpu]) -> bool:
    drawn = [_draw_entry(source, entry, models) for entry in entries]
    pairs = rivals(entries)
    for one, other in pairs:
        cause = f"{one.place} and {other.place} match the same GPUs equally well and disagree"
        click.echo(f"error: {source.where(other.place)}: {cause}. Narrow one of them.", err=True)
    return all(drawn) and not pairs


def _is_for_another_model(entry: Entry) -> bool:
    named = [*entry.rule.profiles, *(name for name, _ in entry.rule.counts)]
    wanted = {parse_profile(name).instance for name in named}
    return bool(wanted) and any(
        wanted
        <= {
            profile_name(size, gib * 128 * eighths, gib << 30, suffix)
            for size, eighths in _SHAPES[slices]
            for suffix in _SUFFIXES
        }
        for gib, slices in _OTHER_MODELS
    )


def _draw_entry(source: Document, entry: Entry, models: Sequence[Gpu]) -> bool:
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
    if not misfits and not entry.filters and _is_for_another_model(entry):
        click.echo(f"{entry.place}: not drawn: its profiles are those of a GPU model that is not simulated")
        return True
    # The model that has most of the profiles shows best which one is the slip.
    names = {*entry.rule.profiles, *(parse_profile(name).instance for name, _ in entry.rule.counts)}
    gpu, verdict = max(misfits or meant, key=lambda pair: len(names & {p.name for p in pair[0].profiles}))
    scope = "" if misfits or entry.filters else "no known GPU model has all these profiles; "
    model = gpu.product.removeprefix("NVIDIA ")
    click.echo(f"error: {source.where(verdict.place)}: {scope}{model}: {verdict.error}", err=True)
    return False
