"""`python -m torch_foreach build`: adds a module for the installed PyTorch to the package."""

import functools
import os
import sys
import tempfile
from pathlib import Path

import torch

from . import libraries, toolchain
from .files import PACKAGE, SOURCES
from .make import make


def _record(module: Path) -> None:
    """Lists the file as ours, so that an uninstall or an upgrade does not leave it behind."""
    row = f"{PACKAGE.name}/{module.name},"
    for record in PACKAGE.parent.glob("torch_foreach-*.dist-info/RECORD"):
        rows = [old for old in record.read_text().splitlines() if not old.startswith(row)]
        record.write_text("\n".join([*rows, row + ",", ""]))


@functools.cache  # the import of the package has usually done it
def build() -> Path:
    if not os.access(PACKAGE, os.W_OK):
        sys.exit(f"{PACKAGE} is read-only. Run this as the user who installed torch_foreach.")
    toolchain.check()
    library = libraries.module(SOURCES, Path(torch.__file__).parent)
    with tempfile.TemporaryDirectory() as scratch:
        make([library], Path(scratch), PACKAGE)
    _record(PACKAGE / library.name)
    return PACKAGE / library.name
