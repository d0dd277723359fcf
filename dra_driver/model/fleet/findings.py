"""What `gpu-dra doctor` reports."""

from typing import Literal

from msgspec import Struct

Level = Literal["ok", "unknown", "warning", "failure"]


class Finding(Struct, frozen=True):
    check: str
    level: Level
    detail: str
    fix: str = ""
