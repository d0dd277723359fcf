"""The package works where nothing but its declared dependencies is installed. Needs a package index."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]


def run(*words, cwd):
    result = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def install(folder, *what):
    venv.create(folder / "venv")
    pip = [sys.executable, "-m", "pip", "--python", folder / "venv/bin/python"]
    run(*pip, "install", "--no-compile", *what, cwd=folder)


def devices_offered(folder):
    command = folder / "venv/bin/gpu-dra"
    run(command, "sim", "create", "gpus", "--gpus", "1xH100-80GB,1xT4", cwd=folder)
    printed = json.loads(run(command, "inspect", "--simulate", "gpus", "-o", "json", cwd=folder))
    return [device["name"] for each in printed["items"] for device in each["spec"]["devices"]]


def test_from_a_wheel(tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", REPOSITORY, cwd=tmp_path)
    install(tmp_path, *tmp_path.glob("*.whl"))

    assert devices_offered(tmp_path) == ["gpu-0", "gpu-1"]


@pytest.mark.skipif(not (REPOSITORY / ".git").exists(), reason="not a git checkout")
def test_from_a_git_url(tmp_path):
    install(tmp_path, "--no-deps", f"git+{REPOSITORY.as_uri()}")
    # The wheel has proved the dependencies. Borrowing them does not bring in this checkout's own package.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    assert devices_offered(tmp_path) == ["gpu-0", "gpu-1"]
