"""Follows the config file, and the node label that picks a layout from it."""

from pathlib import Path

import structlog
from msgspec import Struct

from dra_driver.model.config import Config, parse_config, select_layout
from dra_driver.model.document import MAX_BYTES, DocumentError
from dra_driver.model.entries import Entry
from dra_driver.model.errors import DriverError
from dra_driver.node.board import Board
from dra_driver.node.loops import Notices
from dra_driver.store.records import Records

log = structlog.get_logger()

LAYOUT_LABEL = "nvidia.com/mig.config"
_POLL = 1.0
_KEY = "config"


class Choice(Struct, frozen=True):
    """A config file's content, and the layout picked from it."""

    content: bytes | None
    layout: str | None


def read_file(path: Path) -> bytes:
    """Reads just enough to tell that a file is over the limit."""
    try:
        with path.open("rb") as file:
            head = file.read(1 << 16)
            return head + file.read(MAX_BYTES) if len(head) == 1 << 16 else head
    except OSError as error:
        raise DocumentError(f"{path}: cannot be read: {error.strerror}") from None


class Configurer:
    def __init__(
        self, board: Board, folder: str, path: Path | None, layout: str | None, *, follow_label: bool
    ) -> None:
        self._board = board
        self._path = path
        self._layout = layout
        self._follow_label = follow_label
        self._records = Records(folder, Choice)
        self._notices = Notices()
        self._good = self._saved = self._records.read_if_whole(_KEY)
        self._tried: Choice | None = None

    def step(self) -> float | None:
        if self._follow_label and self._board.node.node is None and self._good is None:
            return None
        try:
            choice = Choice(read_file(self._path) if self._path else None, self._layout_name())
        except DocumentError as error:
            self._tried = None
            self._fall_back(error)
        else:
            if choice != self._tried:
                self._tried = choice
                self._try(choice)
        if self._good and self._good != self._saved and (self._path or self._follow_label or self._saved):
            try:
                self._records.write(_KEY, self._good)
                self._saved = self._good
            except DriverError as error:
                self._notices.say("disk", f"the last good config is not on disk: {error}")
        return _POLL if self._path else None

    def _layout_name(self) -> str | None:
        """As with NVIDIA's MIG manager, removing the label changes nothing."""
        if not self._follow_label:
            return self._layout
        node = self._board.node.node
        return (
            (node and node.metadata.labels.get(LAYOUT_LABEL))
            or (self._good and self._good.layout)
            or self._layout
        )

    def _try(self, choice: Choice) -> None:
        try:
            config, entries = self._parse(choice)
        except DocumentError as error:
            self._fall_back(error)
            return
        self._good = choice
        self._notices.say("config", "")
        if config.name or choice.layout:
            log.info("the config is in force", file=config.name, layout=choice.layout)
        self._board.post(config=config, entries=entries, layout_name=choice.layout, config_error="")

    def _parse(self, choice: Choice) -> tuple[Config, tuple[Entry, ...]]:
        config = Config() if choice.content is None else parse_config(str(self._path), choice.content)
        awaits_label = self._follow_label and choice.layout is None and "current" not in config.layouts
        return config, () if awaits_label and len(config.layouts) > 1 else select_layout(
            config, choice.layout
        )

    def _fall_back(self, error: DocumentError) -> None:
        # "No config" is no fallback for a broken file: that may exclude GPUs which would then be offered.
        if (
            self._board.node.entries is None
            and self._good
            and (self._good.content is not None or not self._path)
        ):
            try:
                config, entries = self._parse(self._good)
                self._board.post(config=config, entries=entries)
            except DocumentError:
                self._good = None
        kept = (
            "the last good config stays in force"
            if self._board.node.entries is not None
            else "waiting for a good one"
        )
        self._notices.say("config", f"bad config, {kept}: {error}")
        self._board.post(config_error=str(error), layout_name=self._layout_name())
