"""Finds the PyTorch that the user runs, from inside a build that an installer has isolated.

pip drops PYTHONPATH, and it or uv may run the build in a virtual environment of its own. Nothing
of the user's is left here then, but the installer is our parent process, and still has it all.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_QUESTION = """
import importlib.util, json, os, sys
path = [os.path.abspath(entry) for entry in sys.path if entry]
print(json.dumps([sys.implementation.cache_tag, importlib.util.find_spec("torch") and path]))
"""


def _output(command: list[str], **options: Any) -> str:
    """The last line, as start-up hooks may print."""
    done = subprocess.run(command, capture_output=True, text=True, check=True, **options)
    return done.stdout.splitlines()[-1]


def _choice_of_python(words: list[str]) -> list[str]:
    """What uv was told about the environment, in the words of `uv python find`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--python", "-p")
    parser.add_argument("--project")
    parser.add_argument("--system", action="store_true")
    told = parser.parse_known_args(words)[0]
    options = ["--system"] * told.system + [f"--project={told.project}"] * bool(told.project)
    return [*options, "--", told.python] if told.python else options


def _ask_the_installers_python() -> str:
    process = Path("/proc", str(os.getppid()))
    words, settings = (
        os.fsdecode((process / name).read_bytes()).split("\0") for name in ("cmdline", "environ")
    )
    environment = dict(setting.split("=", 1) for setting in settings if "=" in setting)
    as_it_began = {"env": environment, "cwd": process / "cwd"}
    program = words[0]
    if Path(program).name == "uv":
        program = _output([program, "python", "find", *_choice_of_python(words)], **as_it_began)
    if not Path(program).name.startswith("python"):
        raise ProcessLookupError(f"{program} is no installer that we know")
    return _output([program, "-c", _QUESTION], **as_it_began)


def _answers() -> Iterator[str]:
    with suppress(OSError, subprocess.CalledProcessError):  # only Linux has /proc
        yield _ask_the_installers_python()
    # pip's usual isolation keeps the interpreter, and works through variables that -E ignores.
    yield _output([sys.executable, "-E", "-c", _QUESTION])


def search_path() -> list[str]:
    """The `sys.path` on which the user has torch for this version of Python, or else nothing."""
    for python, path in map(json.loads, _answers()):
        if path and python == sys.implementation.cache_tag:
            return path
    return []
