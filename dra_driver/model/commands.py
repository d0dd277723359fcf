"""What crosses the admin socket: one line of JSON each way."""

from typing import Annotated

from msgspec import Meta, Raw, Struct

SOCKET_NAME = "admin.sock"
STATE_FOLDER = "gpu-dra"
MAX_REASON = 200
MAX_DETACH_SECONDS = 3600


class GetStatus(Struct, tag=True):
    pass


class Cordon(Struct, tag=True):
    gpu: str
    reason: Annotated[str, Meta(max_length=MAX_REASON)] = ""


class Uncordon(Struct, tag=True):
    gpu: str


class Reset(Struct, tag=True):
    gpu: str
    cancel: bool = False


class Clear(Struct, tag=True):
    gpu: str


class Detach(Struct, tag=True):
    seconds: Annotated[float, Meta(ge=0, le=MAX_DETACH_SECONDS)]


class HandBack(Struct, tag=True):
    undo: bool = False
    only_ask: bool = False


Command = GetStatus | Cordon | Uncordon | Reset | Clear | Detach | HandBack


class Answer(Struct):
    result: Raw = Raw(b"null")
    error: str = ""
