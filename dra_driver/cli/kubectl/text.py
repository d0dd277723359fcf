"""Printing what came from a cluster."""

import click
import msgspec


def say(line: str = "") -> None:
    """Selectors and Events are users' text, which must not steer the admin's terminal or forge a line."""
    click.echo("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line).rstrip())


def say_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))
