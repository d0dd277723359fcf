"""The limits on deleting monitors, over more time than a cluster test has."""

from datetime import UTC, datetime
from types import SimpleNamespace

from dra_driver.model.config import Config
from dra_driver.model.health_config import HealthConfig, Monitors
from dra_driver.model.objects import Metadata, Owner, Pod
from dra_driver.node import monitors
from dra_driver.node.board import Board
from tests.model.test_monitors import B_OUT, POOL, A, B, tenancy


def test_a_flapping_gpu_costs_three_pods_two_minutes_apart_across_restarts(tmp_path, monkeypatch):
    board, deleted = Board(), []
    config = Config(health=HealthConfig(restart_monitors=Monitors("on-recovery", "ns", "app=m")))
    board.post(config=config, looked=True, listed=frozenset({"gpu-0", "gpu-1"}))

    def create_pod(now: int) -> None:
        created, owner = datetime.fromtimestamp(now, UTC), Owner("monitor", "DaemonSet", controller=True)
        pod = Pod(Metadata("m", str(now), "ns", owner_references=(owner,), creation_timestamp=created))
        board.post(tenancies=(tenancy(pod, ["gpu-0"]),))

    def step(now: int, offers: list) -> None:
        monkeypatch.setattr(monitors, "time", SimpleNamespace(time=lambda: now))
        pods = SimpleNamespace(
            matching=lambda *_: [board.node.tenancies[0].pod], delete=lambda pod: deleted.append(now)
        )
        current = SimpleNamespace(current=lambda: offers)
        # A new one each time, as after a restart of the driver.
        monitors.MonitorRestarter(POOL, board, current, pods, str(tmp_path), lambda event: None).step()

    for now in (*range(1000, 2000, 30), 3000):
        step(now, [A, B_OUT])
        create_pod(now)
        step(now + 10, [A, B])
        step(now + 20, [A, B])

    assert deleted == [1020, 1140, 1260, 3020]
