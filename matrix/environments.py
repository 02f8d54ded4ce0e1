"""Clean environments, and the checks that a copy installed in one must pass."""

import functools
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import binary_wheel

ROOT = Path(__file__).resolve().parents[1]
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# They reach every part of the module, and need no other framework.
CORE_TESTS = [
    "engine/test_arguments.py",
    "engine/test_instruction_sets.py::test_the_best_library_is_loaded",
    "engine/test_threads.py",
    "ops/test_accelerate.py",
    "ops/test_public_foreach.py",
    "ops/test_sparse.py",
    "ops/routines",
    "optim/test_optimizers.py",
]


def run(*words: str | Path, cwd: Path, **variables: str) -> str:
    done = subprocess.run(
        words, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-10_000:]
    return done.stdout + done.stderr


@functools.cache
def wheel(python: str, *minors: str) -> Path:
    """The wheel to release, in dist/, or else one for these versions of torch alone."""
    folder = ROOT / "build" / "partial" / "-".join(minors) if minors else ROOT / "dist"
    return binary_wheel.build(python, list(minors), folder)


@dataclass
class Environment:
    folder: Path  # outside the checkout, so that only an installed copy can be imported

    @property
    def python(self) -> Path:
        return self.folder / ".venv/bin/python"

    def run(self, *words: str | Path, **variables: str) -> str:
        return run(*words, cwd=self.folder, VIRTUAL_ENV=str(self.folder / ".venv"), **variables)

    def create(self, python: str, *packages: str) -> None:
        self.run("uv", "venv", "--python", python)
        self.install("numpy", *packages)

    def install(self, *words: str | Path, **variables: str) -> str:
        return self.run("uv", "pip", "install", *words, **variables)

    def modules(self) -> list[str]:
        """The versions of torch that the installed copy has a module for."""
        found = self.folder.glob(".venv/lib/*/site-packages/torch_foreach/_C.*")
        return sorted(re.findall(r"\d+\.\d+", path.name)[0] for path in found)

    def check_the_readme(self, **variables: str) -> None:
        """Its example runs with no compiler to be found."""
        example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
        (self.folder / "example.py").write_text(example)
        self.run(self.python, "example.py", PATH="", CXX="", **variables)

    def check_tests(self, *names: str) -> None:
        self.install("expecttest", "hypothesis", "mpmath", "pytest", "setuptools")
        paths = [ROOT / "tests" / name for name in names]
        print(self.run(self.python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *paths)[-300:])
