"""Checks that the C++ toolchain can build torch_foreach, and says what to install if not.

This imports nothing but the standard library, so that it can run before PyTorch is downloaded.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

STANDARD = "-std=c++20"

_HAS_CXX20 = """
#include <algorithm>
#include <span>
bool probe(std::span<int> xs) { return std::ranges::none_of(xs, [](int x) { return x; }); }
"""
_GET_COMPILER = (
    "Install GCC 12 or newer (`apt install g++`, `dnf install gcc-c++`) or, on macOS, Xcode's "
    "tools (`xcode-select --install`). The variable CXX chooses another compiler."
)
_GET_HEADERS = "Install them with `apt install python3-dev` or `dnf install python3-devel`."


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def users_flags(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


def _try(source: str, flags: list[str]) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder, "probe.cpp")
        probe.write_text(source)
        command = [*compiler(), STANDARD, *flags, "-fsyntax-only", str(probe)]
        return subprocess.run(command, capture_output=True, text=True)


def scheduling_flags() -> list[str]:
    """GCC on x86 interleaves independent chains of instructions only if asked, unlike Clang."""
    flags = ["-fschedule-insns", "-fsched-pressure"]
    return flags if shutil.which(compiler()[0]) and not _try("", flags).returncode else []


def _require(what: str, remedy: str, source: str, flags: list[str]) -> None:
    done = _try(source, flags)
    if done.returncode:
        sys.exit(
            f"{done.stderr}\ntorch_foreach needs {what}, which `{shlex.join(compiler())}` lacks. "
            + remedy
        )


def check() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036 - scripts/setup runs this on any Python
        sys.exit(f"torch_foreach needs Python 3.10 or newer, not {sys.version.split()[0]}.")
    if not shutil.which(compiler()[0]):
        sys.exit(
            f"torch_foreach needs a C++ compiler, and `{compiler()[0]}` was not found. "
            + _GET_COMPILER
        )
    _require("C++20", _GET_COMPILER, _HAS_CXX20, [])
    headers = f"-I{sysconfig.get_path('include')}"
    _require("Python's headers", _GET_HEADERS, "#include <Python.h>\n", [headers])


if __name__ == "__main__":
    check()
