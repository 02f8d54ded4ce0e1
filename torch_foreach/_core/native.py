"""Loads the extension module, once it is known to match the installed PyTorch."""

import sys
from pathlib import Path

import torch

_REBUILD = (
    "Build it for this PyTorch by running, in a checkout of torch_foreach:\n"
    f"    {sys.executable} -m pip install --no-deps --force-reinstall ."
)


def check_build(stamp: Path, installed: str) -> None:
    """PyTorch's C++ interface changes between versions, and a mismatch may crash at load."""
    if not stamp.exists():
        raise ImportError(f"torch_foreach is not built in {stamp.parent}. {_REBUILD}")
    built_with = stamp.read_text().strip()
    if built_with != installed:
        raise ImportError(
            f"torch_foreach was built for torch {built_with}, but {installed} is installed. "
            + _REBUILD
        )


check_build(Path(__file__).parents[1] / "_built_with.txt", str(torch.__version__))

from .. import _C as native  # noqa: E402

__all__ = ["native"]
