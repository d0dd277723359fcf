"""The README and the pages under docs/, as far as tests run them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tests.support.machine import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]

_PARTS = re.compile(r"^```(\w*)\n(.*?)^```$|^#+ ([^\n]*)$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: str
    heading: str
    language: str
    text: str

    def __str__(self) -> str:
        return f"{self.page}: {self.heading}"

    @property
    def commands(self) -> list[str]:
        lines = self.text.replace("\\\n", "").splitlines()
        if self.language == "console":
            return [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
        return lines if self.language == "sh" else []


def blocks(*languages: str) -> Iterator[Block]:
    for page in PAGES:
        heading = ""
        for match in _PARTS.finditer(page.read_text()):
            heading = match[3] or heading
            if match[1] in languages:
                yield Block(page.stem, heading, match[1], match[2])


def section(page: str, heading: str, *languages: str) -> list[Block]:
    found = [each for each in blocks(*languages) if (each.page, each.heading) == (page, heading)]
    assert found, f"{page} has no such example under {heading!r}"
    return found


def commands(page: str, heading: str) -> list[str]:
    return [command for block in section(page, heading, "sh", "console") for command in block.commands]


def anchors(page: Path) -> set[str]:
    headings = (match[3] for match in _PARTS.finditer(page.read_text()) if match[3])
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
