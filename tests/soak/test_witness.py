"""The soak proves something only if its witness notices a broken invariant."""

import shutil

import pytest

from dra_driver.sim.control import Simulation
from tests.soak.witness import Witness
from tests.support.scenarios import nodes_of


@pytest.fixture
def sim(tmp_path):
    one = Simulation.create(tmp_path / "gpus", "2xH100-80GB")
    one.mig(0, True)
    for start in (0, 4):
        one.partition(0, "3g.40gb", start)
    return one


@pytest.fixture
def witness(sim, tmp_path):
    return Witness(tmp_path / "proc", sim.folder)


def start(witness, pid, nodes):
    process = witness.processes / str(pid)
    (process / "root/dev/nvidia-caps").mkdir(parents=True)
    (process / "cmdline").write_text(f"sh\0-c\0script\0soak-{pid}\0")
    for node in nodes:
        (process / f"root{node}").touch()
    return process


def test_a_device_may_pass_on_only_once_its_container_has_ended(sim, witness):
    first = start(witness, 1, nodes_of(sim, 0, 0))
    start(witness, 2, nodes_of(sim, 0, 4) | nodes_of(sim, 1))
    assert [[held.place for held in one.held] for one in witness.look()] == [[(0, 0)], [(0, 4), (1, None)]]

    shutil.rmtree(first)
    start(witness, 3, nodes_of(sim, 0, 0))
    assert [one.pod for one in witness.look()] == ["soak-3"]

    start(witness, 4, nodes_of(sim, 0, 4))
    with pytest.raises(AssertionError, match="given to both soak-4 and soak-2"):
        witness.look()


def test_a_partition_that_is_destroyed_and_made_again_is_noticed(sim, witness):
    start(witness, 1, nodes_of(sim, 0, 0))
    witness.look()
    sim.destroy_partition(0, 0)
    sim.partition(0, "3g.40gb", 0)

    with pytest.raises(AssertionError, match="taken away from soak-1"):
        witness.look()


def test_a_whole_gpu_that_is_put_in_mig_mode_is_noticed(sim, witness):
    start(witness, 1, nodes_of(sim, 1))
    witness.look()
    sim.mig(1, True)

    with pytest.raises(AssertionError, match="taken away from soak-1"):
        witness.look()
