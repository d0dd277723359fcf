"""Fixtures for scenarios on real Kubernetes. Tests with the same feature gates share one node."""

import os
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

import pytest

from dra_driver.sim.control import Simulation
from tests.support import cleanup
from tests.support.api import Object
from tests.support.driver import Driver
from tests.support.machine import DEFAULT_GATES, missing_requirements
from tests.support.namespace import Namespace
from tests.support.node import Node

missing = cache(missing_requirements)


class SharedNode:
    """The one node that is up, and the drivers that the present test has started on it."""

    def __init__(self) -> None:
        self.node: Node | None = None
        self.drivers: list[Driver] = []
        self.first_state: Object = {}
        self.failure: Exception | None = None

    def ensure(self, gates: str) -> None:
        if self.node and self.node.gates == gates:
            return
        self.down()
        self.node = Node(gates)
        self.first_state = self.node.get("Node", self.node.name)
        cleanup.install_classes(self.node)

    def reset(self) -> None:
        try:
            cleanup.reset(self.node, self.drivers, self.first_state)
        except BaseException:
            self.down()  # the next test gets a new one
            raise
        finally:
            self.drivers = []

    def down(self) -> None:
        node, self.node = self.node, None
        if node:
            node.down()


shared = SharedNode()


def gates_of(item: pytest.Item | None) -> str | None:
    """The gates of a test's node, or None if it needs no node. An empty argument drops the defaults."""
    # Other tests have a `node` of their own, which needs nothing.
    if not {"node", "requirements"} <= set(getattr(item, "fixturenames", ())):
        return None
    marker = item.get_closest_marker("gates")
    wanted = marker.args if marker else ()
    words = ",".join(wanted if "" in wanted else (DEFAULT_GATES, *wanted)).split(",")
    settings = {name: value or "true" for name, _, value in (word.partition("=") for word in words if word)}
    return ",".join(f"{name}={value}" for name, value in sorted(settings.items()))


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> Generator[None, None, None]:
    for item in items:
        if "requirements" in getattr(item, "fixturenames", ()):
            item.add_marker("cluster")
    yield
    # The quick tests first, then each set of gates in one run.
    items.sort(key=lambda item: (gates_of(item) is not None, gates_of(item) or ""))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    # Here and not in the fixture: the install and the wait for another node are outside the test's timeout.
    gates = gates_of(item)
    if gates is None:
        shared.down()  # let others have the machine's lock
    elif not missing() and not shared.failure:
        try:
            shared.ensure(gates)
        except Exception as error:
            shared.failure = error
    return (yield)


def pytest_sessionfinish() -> None:
    shared.down()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and gates_of(item) is not None:
        report.sections += evidence()
    return report


def evidence() -> list[tuple[str, str]]:
    sections = [("driver log", "\n".join(one.output().splitlines()[-100:])) for one in shared.drivers]
    if shared.node and not shared.node.halted & {"etcd", "apiserver"}:
        try:
            events = sorted(
                shared.node.list("Event"), key=lambda one: int(one["metadata"]["resourceVersion"])
            )
            lines = [
                f"{one['involvedObject']['name']}: {one['reason']}: {one.get('message')}" for one in events
            ]
        except (OSError, AssertionError) as error:
            lines = [f"cannot be read: {error}"]
        sections.append(("events", "\n".join(lines[-60:])))
    return sections


@pytest.fixture
def requirements() -> None:
    """Skips where no node can run, except in CI, where that would hide every scenario."""
    if missing():
        reason = f"the test cluster needs {', '.join(missing())}"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture
def node(requirements: None, tmp_path: Path, short_tmp: Path) -> Iterator[Node]:
    """A node with the DeviceClasses and nothing else. The test's folders outlive the clean-up."""
    if shared.failure:
        pytest.fail(f"the node did not start (its output is above): {shared.failure}", pytrace=False)
    yield shared.node
    drivers = shared.drivers
    try:
        shared.reset()
    except Exception as error:
        for one in drivers:
            error.add_note(f"The driver's last output:\n{one.output()[-3000:]}")
        raise


@pytest.fixture
def ns(node: Node) -> Namespace:
    return Namespace(node)


@pytest.fixture
def driver(node: Node, tmp_path: Path) -> Callable[..., Driver]:
    """Starts a driver on simulated GPUs, or with `sim=None` on the machine's own NVML, and waits for it."""

    def start(
        sim: Simulation | Path | None,
        config: str | Object | Path | None = None,
        flags: Sequence[str | Path] = (),
        env: Mapping[str, str] | None = None,
        wait: bool = True,
    ) -> Driver:
        one = Driver(node, Path(tempfile.mkdtemp(prefix="driver-", dir=tmp_path)), flags, env)
        if sim is not None:
            one.flags += ["--simulate", str(sim.folder if isinstance(sim, Simulation) else sim)]
        if config is not None:
            one.configure(config.read_text() if isinstance(config, Path) else config)
            one.flags += ["--config", str(one.config_file)]
        shared.drivers.append(one.start())
        return one.wait_ready() if wait else one

    return start
