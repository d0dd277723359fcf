import runpy
from pathlib import Path

REFERENCE = runpy.run_path(str(Path(__file__).resolve().parents[2] / "hack/reference.py"))


def test_the_page_is_current():
    assert REFERENCE["PAGE"].read_text() == REFERENCE["render"](), "run .venv/bin/python hack/reference.py"


def test_it_reaches_subcommands_variables_and_nested_keys():
    page = REFERENCE["render"]()

    for words in (
        "`gpu-dra sim create",
        "`kubectl gpu cordon NODE GPU`",
        "`HOST_DRIVER_ROOT`, `NVIDIA_DRIVER_ROOT`",
        "`mig-configs.NAME[].mig-enabled`",
        "`health.sources[].rules[].metric`",
    ):
        assert words in page
