"""Loads the extension module that suits the installed PyTorch, or says how to get one."""

import importlib.util
import shlex
import sys
from types import ModuleType

import torch

from .._build import files


def _is_build_command() -> bool:
    """`python -m` imports a package before it runs its __main__.py, with "-m" as argv[0]."""
    return sys.argv == ["-m", "build"] and sys.orig_argv[-2].removeprefix("-m") == "torch_foreach"


def _refusal(problem: str) -> ImportError:
    return ImportError(
        f"{problem}\nBuild one, with a C++ compiler, by running:\n"
        f"    {shlex.quote(sys.executable)} -m torch_foreach build"
    )


def _load(version: str) -> ModuleType:
    if files.is_too_old(version):
        raise ImportError(
            f"torch_foreach needs torch {files.OLDEST_TORCH} or newer, but {version} is installed."
        )
    if not files.SOURCES.exists():
        raise ImportError(
            f"torch_foreach is not built in {files.PACKAGE}. If it is installed elsewhere, run "
            "Python outside this checkout. To build it in place, run there:\n"
            f"    {shlex.quote(sys.executable)} -m pip install --editable ."
        )
    if _is_build_command():
        from .._build.command import build

        build()

    # Another version's module might crash as it loads; see Note [Which torches share a module].
    path = files.PACKAGE / files.module_name(version)
    if not path.exists():
        built = ", ".join(files.built_versions()) or "another Python"
        raise _refusal(f"torch_foreach has no module for torch {version}, only for {built}.")
    spec = importlib.util.spec_from_file_location("torch_foreach._C", path)
    assert spec is not None
    try:
        return importlib.util.module_from_spec(spec)
    except ImportError as error:
        raise _refusal(f"torch_foreach has no module that loads with torch {version}.") from error


sys.modules["torch_foreach._C"] = _load(str(torch.__version__))

from .. import _C as native  # noqa: E402

__all__ = ["native"]
