"""The binary wheels, on each Python and each torch."""

import filecmp
import subprocess
import zipfile
from pathlib import Path

import pytest
from binary_wheel import SUPPORTED
from environments import CORE_TESTS, PYTHON, Environment, wheel

PAIRS = [(python, minor) for minor, pythons in SUPPORTED.items() for python in pythons]
PYTHONS = sorted({python for python, _ in PAIRS})


def each_pair(pairs: list[tuple[str, str]]) -> pytest.MarkDecorator:
    names = [f"py{python}-torch{minor}" for python, minor in pairs]
    return pytest.mark.parametrize(("python", "minor"), pairs, ids=names)


@pytest.mark.parametrize("python", PYTHONS, ids="py{}".format)
def test_a_wheel_holds_only_our_libraries(python: str) -> None:
    assert "manylinux" in wheel(python).name
    with zipfile.ZipFile(wheel(python)) as archive:
        names = [Path(name).name for name in archive.namelist() if ".so" in Path(name).suffixes]
    modules = [name.split(".cpython")[0] for name in names if name.startswith("_C.")]
    assert sorted(modules) == [f"_C.torch{minor}" for each, minor in PAIRS if each == python]
    assert all(name.startswith(("_C.", "_kernels_", "_loops_")) for name in names)


@each_pair(PAIRS)
def test_a_wheel_runs(environment: Environment, python: str, minor: str) -> None:
    """On the newest patch release, though it was built for the first."""
    environment.create(python, f"torch=={minor}.*")
    environment.install(wheel(python))
    environment.check_the_readme()
    environment.check_tests(*CORE_TESTS)


@each_pair([PAIRS[0], PAIRS[-1]])
def test_the_suite_passes(environment: Environment, python: str, minor: str) -> None:
    environment.create(python, f"torch=={minor}.*")
    environment.install(wheel(python))
    environment.check_tests("backends", "engine", "grad", "ops", "optim", "stored", "tracing")


def changed(headers: filecmp.dircmp[str]) -> set[str]:
    """Headers that only one side has cannot be among those that both compile."""
    own = {"/".join(Path(headers.left, name).parts[-3:]) for name in headers.diff_files}
    return own.union(*map(changed, headers.subdirs.values()))


@pytest.mark.parametrize(
    "releases", [("2.12.0", "2.12.1"), ("2.14.0", "2.14.1"), ("2.13.0", "2.13.0+cpu")], ids="-".join
)
def test_releases_share_a_module(environment: Environment, releases: tuple[str, str]) -> None:
    """See Note [Which torches share a module]."""
    environment.create(PYTHON)
    for release in releases:
        try:
            environment.install("--no-deps", "--target", release, f"torch==={release}")
        except AssertionError:
            if not release.endswith("+cpu"):
                raise
            pytest.skip("set UV_FIND_LINKS or UV_INDEX to a place that has PyTorch's CPU builds")
    headers = filecmp.dircmp(*(str(environment.folder / r / "torch/include") for r in releases))
    # These hold the version and the build's options, and the module reads neither.
    assert changed(headers) <= {"torch/headeronly/version.h", "caffe2/core/macros.h"}

    environment.install("--no-deps", wheel(PYTHON))
    for release in releases:
        environment.install(f"torch==={release}")
        environment.check_tests(*CORE_TESTS)


def test_the_build_command_adds_a_module(environment: Environment) -> None:
    environment.create(PYTHON, "torch==2.13.*")
    environment.install(wheel(PYTHON, "2.13"))
    environment.install("torch==2.14.*")
    command = [environment.python, "-c", "import torch_foreach"]
    errors = subprocess.run(command, cwd=environment.folder, capture_output=True, text=True).stderr
    environment.run("/bin/sh", "-c", errors.splitlines()[-1])
    assert environment.modules() == ["2.13", "2.14"]
    environment.check_the_readme()
    environment.run("uv", "pip", "uninstall", "torch_foreach")
    assert environment.modules() == []
