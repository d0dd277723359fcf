"""Shows what a config makes of some GPUs, for `inspect` and `check`."""

from collections.abc import Sequence

import click

from dra_driver.cli.pictures import picture
from dra_driver.model.document import Document
from dra_driver.model.entries import Entry
from dra_driver.model.errors import DriverError
from dra_driver.model.policy import unmatched
from dra_driver.node.survey import Forecast


def refuse_unknown_profiles(forecasts: Sequence[Forecast], source: Document) -> None:
    """A profile that no GPU here has is a slip in the file, not the failure of one GPU."""
    known = {profile.name for each in forecasts if each.now.gpu for profile in each.now.gpu.profiles}
    for each in forecasts:
        verdict = each.now.verdict
        if verdict.unknown_profile and verdict.unknown_profile not in known:
            raise DriverError(f"{source.where(verdict.place)}: {each.now.slot.title}: {verdict.error}")


def complain(forecasts: Sequence[Forecast], source: Document, entries: Sequence[Entry]) -> bool:
    """Prints each distinct error and warning once. Returns whether there was an error."""
    gpus: dict[tuple[str, str, str, str], list[str]] = {}
    for facts in (each.now for each in forecasts):
        model = facts.slot.title.partition(" ")[2]
        for level, text in (("error", facts.verdict.error), ("warning", facts.verdict.warning)):
            if text:
                where = source.where(facts.verdict.place) if facts.verdict.place else source.name
                gpus.setdefault((level, where, model, text), []).append(facts.slot.name)
    for (level, where, model, text), names in gpus.items():
        click.echo(f"{level}: {where}: {', '.join(names)} {model}: {text}", err=True)
    for warning in unmatched(entries, (each.now.slot for each in forecasts)):
        click.echo(f"warning: {source.name}: {warning}", err=True)
    return any(level == "error" for level, *_ in gpus)


def draw_layouts(forecasts: Sequence[Forecast]) -> None:
    width = max((len(each.then.slot.title) for each in forecasts), default=0)
    for facts in (each.then for each in forecasts):
        if facts.gpu is None:
            drawing = "cannot be read: " + "; ".join(fault.detail for fault in facts.health.faults)
        else:
            drawing = (
                "left unchanged: its rule fails"
                if facts.verdict.error
                else picture(facts.gpu, facts.regime.rule)
            )
        click.echo(f"{facts.slot.title:{width}}  {drawing}")
