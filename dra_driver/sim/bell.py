"""Wakes waiters in other processes. Each waiter reads a FIFO, which works across namespaces."""

import errno
import os
import select
from collections.abc import Callable
from contextlib import closing, suppress

from dra_driver.sim.store import Store


class Bell:
    def __init__(self, store: Store) -> None:
        self._path = store.state / "bells" / os.urandom(8).hex()
        # It gets its name once it has a reader, or `ring_all` would take it for a dead one's.
        draft = self._path.with_name(f".{self._path.name}")
        os.mkfifo(draft)
        self._pipe = os.fdopen(os.open(draft, os.O_RDWR | os.O_NONBLOCK), "r+b", buffering=0)
        draft.replace(self._path)

    def fileno(self) -> int:
        return self._pipe.fileno()

    def wait(self, seconds: float | None) -> bool:
        """Whether it rang since the last wait."""
        poller = select.poll()
        poller.register(self, select.POLLIN)
        if not poller.poll(None if seconds is None else min(seconds * 1000, 2**31 - 1)):
            return False
        self._pipe.read(1 << 16)
        return True

    def ring(self) -> None:
        self._pipe.write(b"!")

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        self._pipe.close()


def ring_all(store: Store) -> None:
    for path in (store.state / "bells").glob("[!.]*"):
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno not in (errno.ENXIO, errno.ENOENT):
                raise
            path.unlink(missing_ok=True)
            continue
        with suppress(BlockingIOError, BrokenPipeError):  # It has rung already, or has just left.
            os.write(descriptor, b"!")
        os.close(descriptor)


def block_while(store: Store, condition: Callable[[], bool]) -> None:
    if condition():
        with closing(Bell(store)) as bell:
            while condition():
                bell.wait(None)
