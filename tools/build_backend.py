"""setuptools' build backend, made to compile against the PyTorch that the user already has.

A module works only with the version of PyTorch that it was built for. Listed as a build
requirement, the newest one would be downloaded into an isolated environment, whatever the user
runs. So we look past the isolation for an installed PyTorch, and ask for one only if there is none.
"""

import importlib.util
import sys
from typing import Any

import users_torch
from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)
from unbuilt import files, toolchain

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    toolchain.check()  # before gigabytes are downloaded
    if not importlib.util.find_spec("torch"):
        return [f"torch>={files.OLDEST_TORCH}"]
    import torch

    # If the build went on, pip would upgrade PyTorch to satisfy our metadata.
    if files.is_too_old(torch.__version__):
        sys.exit(
            f"torch_foreach needs torch {files.OLDEST_TORCH} or newer, and will not replace the "
            f"installed {torch.__version__}. Upgrade PyTorch first."
        )
    return []


get_requires_for_build_editable = get_requires_for_build_wheel

if not importlib.util.find_spec("torch"):
    # At the end of the path, these cannot shadow the build's own setuptools.
    sys.path += users_torch.search_path()
