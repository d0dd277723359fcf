"""A copy of some of the API server's objects, kept current by a list and a watch."""

import random
import threading
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import msgspec
from msgspec import Raw, Struct

from dra_driver.cluster.api import Api, ApiError, ApiUnavailable

T = TypeVar("T")

_WATCH_SECONDS = 1800, 3600
_PAUSE_BETWEEN_WATCHES = 0.2


class _Metadata(Struct, rename="camel"):
    name: str = ""
    namespace: str = ""
    resource_version: str = ""


class _Head(Struct):
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    code: int = 0


class _List(_Head):
    items: list[Raw] | None = None


class _Event(Struct):
    type: str
    object: Raw


class Mirror(Generic[T]):
    def __init__(self, api: Api, where: str, selector: str, kind: type[T]) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.on_reconnect: Callable[[], None] = lambda: None
        self._api = api
        self._where = where
        self._query = {"fieldSelector": selector}
        self._decoder = msgspec.json.Decoder(kind)
        self._lock = threading.Lock()
        self._items: dict[tuple[str, str], tuple[str, T]] | None = None
        self._version = ""
        self._has_failed = False

    @property
    def items(self) -> list[T] | None:
        """None while the API server cannot be heard."""
        with self._lock:
            return None if self._items is None else [item for _, item in self._items.values()]

    def fetch(self) -> list[T]:
        """A fresh list, for a decision that the copy may be too old for."""
        return [
            self._decoder.decode(raw) for raw in self._api.get(self._where, _List, self._query).items or ()
        ]

    def follow(self) -> float:
        """Follows for the length of one watch. After an error the next call lists again."""
        try:
            if not self._version:
                self._list()
            self._watch()
        except (ApiError, msgspec.DecodeError):
            with self._lock:
                self._items, self._version, self._has_failed = None, "", True
            self.on_change()
            raise
        return _PAUSE_BETWEEN_WATCHES

    def note(self, written: Mapping[str, object], *, deleted: bool = False) -> None:
        """Takes in the result of a write, which the watch would only bring later."""
        self._take(msgspec.json.encode(written), deleted=deleted, is_news=deleted)

    def _list(self) -> None:
        listing = self._api.get(self._where, _List, self._query)
        items = {}
        for raw in listing.items or ():
            metadata = msgspec.json.decode(raw, type=_Head).metadata
            items[metadata.namespace, metadata.name] = metadata.resource_version, self._decoder.decode(raw)
        with self._lock:
            self._items, self._version = items, listing.metadata.resource_version
        if self._has_failed:
            self._has_failed = False
            self.on_reconnect()
        self.on_change()

    def _watch(self) -> None:
        seconds = random.randint(*_WATCH_SECONDS)
        query = self._query | {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": str(seconds),
        }
        for line in self._api.lines(self._where, query, seconds + 30):
            event = msgspec.json.decode(line, type=_Event)
            head = msgspec.json.decode(event.object, type=_Head)
            if event.type == "ERROR" and head.code == 410:
                self._version = ""
                return
            if event.type == "ERROR":
                raise ApiUnavailable(f"the watch of {self._where} failed ({head.code})", head.code)
            if event.type != "BOOKMARK":
                self._take(event.object, deleted=event.type == "DELETED", is_news=True)
                self.on_change()
            self._version = head.metadata.resource_version

    def _take(self, raw: Raw | bytes, *, deleted: bool, is_news: bool) -> None:
        metadata = msgspec.json.decode(raw, type=_Head).metadata
        key, version = (metadata.namespace, metadata.name), metadata.resource_version
        with self._lock:
            if self._items is None or (key in self._items and _is_older(version, self._items[key][0])):
                return
            # The watch has brought this write already, and perhaps the object's deletion after it.
            if not is_news and (version == self._version or _is_older(version, self._version)):
                return
            if deleted:
                self._items.pop(key, None)
            else:
                self._items[key] = version, self._decoder.decode(raw)


def _is_older(version: str, than: str) -> bool:
    return version.isdigit() and than.isdigit() and int(version) < int(than)
