"""Builds a manylinux wheel with a module for each minor version of torch. scripts/wheel runs it."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from unbuilt import files

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build" / "wheel"

_PYTHONS = ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
# Each supported torch, and the Pythons that it is published for.
SUPPORTED = {
    "2.11": _PYTHONS[:-1],
    "2.12": _PYTHONS[:-1],
    "2.13": _PYTHONS[:-1],
    "2.14": _PYTHONS[:-1],
    "2.15": _PYTHONS[1:],
    "2.16": _PYTHONS[1:],
}


def _run(*words: str | Path, **variables: str) -> str:
    done = subprocess.run(words, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}No wheel was made, as `{words[0]} {words[1]}` failed.")
    return done.stdout.strip()


def minor_version(text: str) -> str:
    """The argument's first two numbers, which are all that a module depends on."""
    minor = files.minor_of(f"{text}.0" if re.fullmatch(r"\d+\.\d+", text) else text)
    if not minor:
        raise argparse.ArgumentTypeError(f"{text!r} is no release of torch, such as 2.13 or 2.14.1")
    if files.is_too_old(minor):
        raise argparse.ArgumentTypeError(f"torch {text} is older than {files.OLDEST_TORCH}")
    return minor


def _fetch(python: str, version: str, minors: list[str]) -> tuple[Path, list[Path]]:
    """An environment that runs the first torch, to print the loops, and the others' folders.

    Each is its minor version's first release, so that a module needs nothing that a patch added.
    """
    first, *others = (f"torch=={minor}.0" for minor in minors)
    environment = WORK / version / "environment"
    _run("uv", "venv", "--quiet", "--clear", "--python", python, environment)
    install: list[str | Path] = ["uv", "pip", "install", "--quiet", "--python", environment]
    _run(*install, first, "numpy", "setuptools>=77")
    for torch in others:
        _run(*install, torch, "--no-deps", "--target", WORK / version / torch.replace("==", "-"))
    return environment, [WORK / version / torch.replace("==", "-") / "torch" for torch in others]


def _audit(wheel: Path, folder: Path) -> Path:
    """Tags the wheel with the oldest glibc that will do. `import torch` loads what is excluded."""
    excluded = ["--exclude", "libtorch*.so", "--exclude", "libc10.so"]
    _run("auditwheel", "repair", *excluded, "--wheel-dir", folder, wheel)
    (repaired,) = folder.glob("*.whl")
    with zipfile.ZipFile(repaired) as archive:
        if bundled := [name for name in archive.namelist() if re.search(r"\.libs/.", name)]:
            sys.exit(f"No wheel was made, as it would bundle {', '.join(bundled)}.")
    return repaired


def build(python: str, minors: list[str], destination: Path) -> Path:
    """`python` is a version or a program, and no `minors` stands for all that it has."""
    python, version = _run(
        *("uv", "run", "--quiet", "--no-project", "--python", python, "python", "-c"),
        "import sys, sysconfig; print(sys.executable); print(sysconfig.get_python_version())",
    ).splitlines()
    minors = list(dict.fromkeys(minors)) or [m for m in SUPPORTED if version in SUPPORTED[m]]
    if not minors:
        sys.exit(f"No supported torch is published for Python {version}. Name one to try it.")
    print(f"Building for Python {version} and torch {', '.join(minors)}", file=sys.stderr)
    environment, further = _fetch(python, version, minors)
    # A file deleted from the checkout would live on there, and be shipped.
    for stale in ROOT.glob(f"build/lib.*-{version.replace('.', '')}"):
        shutil.rmtree(stale)
    with tempfile.TemporaryDirectory() as scratch:
        _run(
            *("uv", "build", "--wheel", "--no-build-isolation", "--python", environment),
            *("--config-setting", "quiet=true", "--out-dir", scratch, ROOT),
            TORCH_FOREACH_FURTHER_TORCHES=os.pathsep.join(map(str, further)),
        )
        (plain,) = Path(scratch).glob("*.whl")
        wheel = _audit(plain, Path(scratch, "audited"))
        destination.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(wheel, destination))


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/wheel")
    parser.add_argument("--python", required=True, help="a version or a program")
    parser.add_argument("torch", nargs="*", type=minor_version, help="by default, all supported")
    arguments = parser.parse_args()
    if sys.platform != "linux":
        parser.error("manylinux wheels are built on Linux")
    print(build(arguments.python, arguments.torch, ROOT / "dist"))


if __name__ == "__main__":
    main()
