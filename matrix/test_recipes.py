"""Each way to install that docs/install.md gives, beside a torch that is not the newest."""

import os
import shutil
from pathlib import Path

import pytest
from environments import CORE_TESTS, PYTHON, ROOT, Environment, run, wheel

MINOR = "2.13"
TORCH = f"torch=={MINOR}.*"
# A project's lock decides its torch, so the build is told to match that.
PROJECT = f"""
[project]
name = "user"
version = "0"
requires-python = "=={PYTHON}.*"
dependencies = ["numpy", "{TORCH}"]

[tool.uv.extra-build-dependencies]
torch-foreach = [{{ requirement = "torch", match-runtime = true }}]
"""


@pytest.fixture
def checkout(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """A copy of the last commit, which builds the fewest kernels."""
    monkeypatch.setenv("TORCH_FOREACH_ISAS", "baseline")
    run("git", "clone", "--quiet", ROOT, "checkout", cwd=tmp_path)
    return tmp_path / "checkout"


@pytest.fixture(params=["wheel", "path", "git"])
def source(request: pytest.FixtureRequest) -> str:
    if request.param == "wheel":
        return str(wheel(PYTHON, MINOR))
    checkout = request.getfixturevalue("checkout")
    return str(checkout) if request.param == "path" else f"git+{checkout.as_uri()}"


def check(environment: Environment, **variables: str) -> None:
    assert environment.modules() == [MINOR]
    environment.check_the_readme(**variables)


def test_uv_pip_install(environment: Environment, source: str) -> None:
    environment.create(PYTHON, TORCH)
    environment.install(source)
    check(environment)


def test_uv_pip_install_into_a_named_environment(environment: Environment, checkout: Path) -> None:
    environment.create(PYTHON, TORCH)
    run("uv", "pip", "install", "--python", environment.python, checkout, cwd=Path("/"))
    check(environment)


def test_uv_add(environment: Environment, source: str) -> None:
    (environment.folder / "pyproject.toml").write_text(PROJECT)
    environment.run("uv", "add", source)
    check(environment)


def test_pip_install_from_a_wheel(environment: Environment) -> None:
    environment.create(PYTHON, TORCH, "pip")
    environment.run(environment.python, "-m", "pip", "install", wheel(PYTHON, MINOR), PATH="")
    check(environment)


@pytest.mark.parametrize("options", [[], ["--use-feature=venv-isolation"]], ids=["usual", "venv"])
def test_pip_install(environment: Environment, checkout: Path, options: list[str]) -> None:
    environment.create(PYTHON, TORCH, "pip")
    environment.run(environment.python.with_name("pip"), "install", *options, checkout)
    check(environment)


def test_pip_install_with_torch_on_pythonpath(environment: Environment, checkout: Path) -> None:
    cluster = str(environment.folder / "cluster")
    environment.create(PYTHON, "pip")
    environment.install("--target", cluster, TORCH)
    environment.run(environment.python, "-m", "pip", "install", checkout, PYTHONPATH=cluster)
    assert not list(environment.folder.glob(".venv/lib/*/site-packages/torch"))
    check(environment, PYTHONPATH=cluster)


def test_a_wheel_from_the_sdist(environment: Environment, checkout: Path) -> None:
    environment.create(PYTHON, TORCH, "build")
    environment.run(environment.python, "-m", "build", checkout)
    environment.install(*checkout.glob("dist/*.whl"))
    check(environment)


def test_clang_uses_pytorchs_threads(environment: Environment, checkout: Path) -> None:
    clang = os.environ.get("CLANG", "clang++")
    if not shutil.which(clang):
        pytest.skip(f"there is no {clang}; the variable CLANG names another")
    environment.create(PYTHON, TORCH)
    environment.install(checkout, CXX=clang, TORCH_FOREACH_WERROR="1")
    environment.check_tests(
        *CORE_TESTS, "test_install.py::test_no_library_asks_for_an_openmp_runtime"
    )
