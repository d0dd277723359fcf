import os

import pynvml
import pytest

from dra_driver.sim import library
from dra_driver.sim.control import Simulation
from tests.sim.support import Children


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Creates a simulation and puts it beneath pynvml, with no session yet."""
    libraries = []

    def make(gpus="2xA100-40GB", **options):
        # Longer than a socket's path may be.
        simulation = Simulation.create(tmp_path / ("long" * 30) / str(len(libraries)), gpus, **options)
        libraries.append(library.load(simulation.folder))
        monkeypatch.setattr(pynvml, "nvmlLib", libraries[-1])
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        return simulation

    yield make
    for each in libraries:
        while each.nvmlShutdown() == 0:
            pass


@pytest.fixture
def start(load):
    """The same, with a session open."""

    def make(*arguments, **options):
        simulation = load(*arguments, **options)
        pynvml.nvmlInit()
        return simulation

    return make


@pytest.fixture
def children():
    started = Children()
    yield started
    started.end_all()


@pytest.fixture
def pipes(tmp_path, monkeypatch):
    folder = tmp_path / ("pipe" * 30)
    monkeypatch.setitem(os.environ, "CUDA_MPS_PIPE_DIRECTORY", str(folder))
    monkeypatch.setitem(os.environ, "CUDA_MPS_LOG_DIRECTORY", str(tmp_path))
    return folder
