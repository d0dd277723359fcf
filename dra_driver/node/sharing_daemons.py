"""Starts and stops MPS control daemons. One may serve several GPUs, so each has a lock of its own."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import structlog

from dra_driver.cluster.helper_pods import HelperPod, HelperPods
from dra_driver.hardware import mps
from dra_driver.hardware.roots import Roots
from dra_driver.model.errors import DriverError, TransientError
from dra_driver.model.sharing_plan import DAEMON_PREFIX, Daemon
from dra_driver.model.sharing_pod import DAEMON_LABEL, Launch, daemon_pod
from dra_driver.model.slices import Pool
from dra_driver.node.board import Board
from dra_driver.node.loops import backoff
from dra_driver.store import files
from dra_driver.store.locks import Locks

log = structlog.get_logger()

_LONGEST_START = 30.0
_POLL = 0.2


class _Failure(NamedTuple):
    error: DriverError
    times: int
    retry_at: float


class Daemons:
    def __init__(
        self,
        pool: Pool,
        board: Board,
        locks: Locks,
        roots: Roots,
        folder: Path,
        pods: HelperPods,
        image: str,
        pull_secrets: Sequence[str],
    ) -> None:
        self.namespace = pods.namespace
        self._pool = pool
        self._board = board
        self._locks = locks
        self._roots = roots
        self._folder = folder
        self._pods = pods
        self._image = image
        self._pull_secrets = pull_secrets
        self._failures: dict[str, _Failure] = {}

    def folder(self, name: str) -> Path:
        return self._folder / name

    def with_folders(self) -> set[str]:
        return {name for name in files.names(str(self._folder)) if name.startswith(DAEMON_PREFIX)}

    def launch(self) -> Launch:
        """Raises if this node cannot run a daemon."""
        if not (self.namespace and self._image):
            raise DriverError(
                "MPS is not enabled on this node. Set the chart value mps.enabled, "
                "or start the driver with --namespace and --image-name."
            )
        return mps.launch(self._roots)

    def is_ready(self, daemon: Daemon) -> bool:
        """Whether its limits were read back in this boot."""
        return files.read(self._ready_file(daemon.name)) == msgspec.json.encode(daemon)

    def is_silent(self, name: str) -> bool:
        """One that is being started or stopped, or cannot be asked, is not known to be."""
        with suppress(DriverError), self._locks.hold(_lock(name), time.monotonic() + _POLL):
            return not mps.answers(self._roots, self.folder(name))
        return False

    def ensure(self, daemon: Daemon, deadline: float) -> None:
        name, folder = daemon.name, self.folder(daemon.name)
        with self._locks.hold(_lock(name), deadline):
            # Twice, because to replace it ends its clients.
            if self.is_ready(daemon) and any(mps.answers(self._roots, folder) for _ in range(2)):
                return
            if (failure := self._failures.get(name)) and time.monotonic() < failure.retry_at:
                raise failure.error.with_traceback(None)
            launch = self.launch()
            deadline = min(deadline, time.monotonic() + _LONGEST_START)
            # Then it is outdated or has fallen silent. Any other may still be starting.
            has_served = mps.is_open_to_containers(folder)
            pod = self._find(name)
            if pod and (pod.is_over or has_served):
                log.warning("replacing an MPS daemon", pod=name, state=pod.state)
                self._pods.delete(pod)
                self._await_end(name, deadline)
                pod = None
            files.remove(self._ready_file(name))
            if pod is None:
                mps.make_folder(folder)
                log.info("starting an MPS daemon", pod=name, devices=daemon.uuids)
                node = self._board.node.node
                uid = node.metadata.uid if node else None
                self._pods.create(
                    daemon_pod(daemon, launch, str(folder), self._image, self._pool, uid, self._pull_secrets)
                )
            self._await_answer(daemon, deadline, is_new=pod is None)
            mps.set_limits(self._roots, folder, daemon)
            mps.open_to_containers(folder)
            files.write(self._ready_file(name), msgspec.json.encode(daemon), durable=False)
            self._failures.pop(name, None)

    def stop(self, name: str, deadline: float, unless: Callable[[], bool] = lambda: False) -> None:
        """The folder goes last, so that it tells of a stop that did not finish."""
        folder = self.folder(name)
        with self._locks.hold(_lock(name), deadline):
            if unless():
                return
            self._failures.pop(name, None)
            files.remove(self._ready_file(name))
            # This frees the GPU at once, and without the API server. The kubelet ends one that will not quit.
            with suppress(DriverError):
                mps.quit_daemon(self._roots, folder)
            if self.namespace and (pod := self._find(name)) and not pod.metadata.deletion_timestamp:
                log.info("stopped an MPS daemon", pod=name)
                self._pods.delete(pod)
            mps.remove_folder(folder)

    def stop_inherited(self, daemon_id: str) -> None:
        folder = self._folder / "mps" / daemon_id
        with self._locks.hold(_lock(daemon_id), time.monotonic() + _LONGEST_START):
            if not folder.exists():
                return
            with suppress(DriverError):
                mps.quit_daemon(self._roots, folder)
            mps.remove_folder(folder)
        with suppress(OSError):
            folder.parent.rmdir()
        log.warning(
            f"delete the Deployment mps-control-daemon-{daemon_id} of NVIDIA's driver: its claim ended"
        )

    def _failed(self, name: str, error: DriverError) -> DriverError:
        """A start takes seconds under the GPU's lock, so for a while the next ones fail without a try."""
        times = self._failures[name].times + 1 if name in self._failures else 1
        self._failures[name] = _Failure(error, times, time.monotonic() + backoff(times, 12, 120))
        return error

    def _find(self, name: str) -> HelperPod | None:
        return self._pods.find(DAEMON_LABEL, name)

    def _ready_file(self, name: str) -> str:
        return f"{self._folder}/{name}/ready"

    def _await_end(self, name: str, deadline: float) -> None:
        while self._find(name):
            if time.monotonic() > deadline:
                raise TransientError(f"the earlier MPS daemon {self.namespace}/{name} has not ended yet")
            time.sleep(_POLL)

    def _await_answer(self, daemon: Daemon, deadline: float, *, is_new: bool) -> None:
        name = daemon.name
        title = f"the MPS daemon {self.namespace}/{name}"
        while not mps.answers(self._roots, self.folder(name)):
            pod = self._find(name)
            # The end of an earlier daemon shows in its pod a moment late. The next try replaces it.
            if pod is None or pod.metadata.deletion_timestamp or (pod.is_over and not is_new):
                raise TransientError(f"{title} has ended")
            if pod.is_over:
                way_out = "Check the node's MPS installation."
                if daemon.multi_user:
                    way_out += " The enforcer mps and multiUser need its option -M, which release 535 lacks."
                raise self._failed(name, DriverError(f"{title} ended: its pod is {pod.state}. {way_out}"))
            if time.monotonic() > deadline:
                way_out = "See its Events, or delete it to get another."
                raise self._failed(
                    name, TransientError(f"{title} is silent: its pod is {pod.state}. {way_out}")
                )
            time.sleep(_POLL)


def _lock(name: str) -> str:
    """Lock files are never removed, so daemons share 256 of them."""
    return f"mps-{name[-2:]}"
