"""Compiles and links libraries, on every core, and only what has changed.

PyTorch's own builder needs ninja to do that, and builds only for the torch that it has imported.
"""

import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import toolchain
from .libraries import Library


def _jobs() -> int:
    jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
    if not jobs.isdecimal() or not int(jobs):
        sys.exit(f"MAX_JOBS must be a positive integer, not {jobs!r}.")
    return int(jobs)


def _run(command: list[str]) -> None:
    if subprocess.run(command).returncode:
        sys.exit(f"torch_foreach could not be built. This failed:\n    {shlex.join(command)}")


def _is_current(result: Path, command: str) -> bool:
    """Whether this very command made the object, after every file that it read was written."""
    try:
        inputs = shlex.split(result.with_suffix(".d").read_text().replace("\\\n", " "))[1:]
        newest = max(os.stat(path).st_mtime_ns for path in inputs)
        record = result.with_suffix(".command").read_text()
        return record == command and newest < result.stat().st_mtime_ns
    except (FileNotFoundError, ValueError):
        return False


def _compile(library: Library, unit: str, result: Path) -> None:
    *others, last = map(str, library.units[unit])
    command = [*toolchain.compiler(), *toolchain.users_flags("CXXFLAGS"), *library.compile_flags]
    command += [word for other in others for word in ("-include", other)]
    command += ["-MMD", "-c", last, "-o", str(result)]
    if not _is_current(result, shlex.join(command)):
        sys.stderr.write(f"Compiling {unit} for {library.name}\n")  # in one piece, among threads
        result.parent.mkdir(parents=True, exist_ok=True)
        record = result.with_suffix(".command")
        record.unlink(missing_ok=True)
        _run(command)
        record.write_text(shlex.join(command))


def _link(library: Library, objects: list[Path], result: Path) -> None:
    # By a rename, as a process may have the old file mapped, or an installer have linked it.
    new = result.with_name(f"{result.name}.{os.getpid()}")
    flags = [*toolchain.users_flags("LDFLAGS"), *library.link_flags]
    _run([*toolchain.compiler(), "-shared", *map(str, objects), *flags, "-o", str(new)])
    new.replace(result)


def make(libraries: list[Library], scratch: Path, package: Path) -> None:
    """Puts the libraries in `package`, and keeps their objects in `scratch` for another time."""

    def object_of(library: Library, unit: str) -> Path:
        return scratch / library.name / f"{unit}.o"

    jobs = [(each, unit, object_of(each, unit)) for each in libraries for unit in each.units]
    with ThreadPoolExecutor(_jobs()) as pool:
        list(pool.map(lambda job: _compile(*job), jobs))
    for each in libraries:
        _link(each, [object_of(each, unit) for unit in each.units], package / each.name)
