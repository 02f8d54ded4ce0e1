"""setuptools' build backend, made to compile against the PyTorch that the user already has.

An extension works only with the PyTorch it was built for. Listed as a build requirement, the
newest one would be downloaded into pip's isolated environment, whatever the user runs. So we look
past the isolation for an installed PyTorch, and ask for one only where there is none.
"""

import importlib.util
import json
import re
import subprocess
import sys
from typing import Any

import toolchain
from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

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

OLDEST_TORCH = "2.11"  # as in pyproject.toml

_FIND_TORCH = """
import importlib.util, json, sys
print(json.dumps(sys.path if importlib.util.find_spec("torch") else []))
"""


def _reveal_installed_torch() -> None:
    if importlib.util.find_spec("torch"):
        return
    # pip isolates a build through PYTHON* variables, which -E ignores.
    found = subprocess.check_output([sys.executable, "-E", "-c", _FIND_TORCH], text=True)
    # At the end of the path, these cannot shadow the build's own setuptools.
    sys.path += [path for path in json.loads(found.splitlines()[-1]) if path]


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def get_requires_for_build_sdist(config_settings: Any = None) -> list[str]:
    if not importlib.util.find_spec("torch"):
        return [f"torch>={OLDEST_TORCH}"]
    import torch

    # If the build went on, pip would upgrade PyTorch to satisfy our metadata.
    if _release(torch.__version__) < _release(OLDEST_TORCH):
        sys.exit(
            f"torch_foreach needs torch {OLDEST_TORCH} or newer, and will not replace the "
            f"installed {torch.__version__}. Upgrade PyTorch first."
        )
    return []


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    toolchain.check()  # before gigabytes are downloaded
    return get_requires_for_build_sdist(config_settings)


get_requires_for_build_editable = get_requires_for_build_wheel

_reveal_installed_torch()
