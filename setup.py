"""Builds a module for PyTorch, and the kernels and loops for each instruction set."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "tools"))
from unbuilt import files, libraries, make, toolchain  # noqa: E402

SOURCES = ROOT / "csrc"
SANITIZE = (
    ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-omit-frame-pointer", "-g1"]
    if os.environ.get("TORCH_FOREACH_SANITIZE")
    else []
)
WERROR = ["-Werror"] if os.environ.get("TORCH_FOREACH_WERROR") else []


def instruction_sets() -> list[str]:
    known = libraries.INSTRUCTION_SETS
    wanted = (os.environ.get("TORCH_FOREACH_ISAS") or ",".join(known)).split(",")
    if unknown := set(wanted) - set(known):
        sys.exit(
            f"TORCH_FOREACH_ISAS names {', '.join(sorted(unknown))}, "
            f"but {platform.machine()} has only {', '.join(known)}."
        )
    return [name for name in known if name in wanted]


def wanted_libraries() -> list[libraries.Library]:
    import torch

    installed = Path(torch.__file__).parent
    # scripts/wheel names the folders of further torch packages.
    further = os.environ.get("TORCH_FOREACH_FURTHER_TORCHES", "").split(os.pathsep)
    torches = [installed, *(Path(folder) for folder in further if folder)]
    wanted = [libraries.module(SOURCES, folder) for folder in torches]
    wanted += [libraries.kernels(name, SOURCES, installed) for name in instruction_sets()]
    return [
        library._replace(
            compile_flags=library.compile_flags + WERROR + SANITIZE,
            link_flags=library.link_flags + SANITIZE,
        )
        for library in wanted
    ]


def build_loops(package: Path) -> None:
    """The package that has just been built prints them, from the optimisers' own rules."""
    # Hardly any x86 CPU in use lacks AVX2, so that baseline is left to the compiler at run time.
    wanted = [name for name in instruction_sets() if name != "baseline"] or ["baseline"]
    path = os.pathsep.join([str(package.parent.resolve()), *sys.path])
    command = [sys.executable, "tools/build_loops.py", "build/loops", *wanted]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)


class Build(build_ext):
    def run(self) -> None:
        toolchain.check()
        in_tree = self.inplace or self.editable_mode
        package = Path("." if in_tree else self.build_lib, "torch_foreach")
        package.mkdir(parents=True, exist_ok=True)
        # An editable install offers a temporary folder, where no object would be used twice.
        scratch = Path("build/in_place" if in_tree else self.build_temp)
        wanted = wanted_libraries()
        make.make(wanted, scratch, package)
        # A library left by an earlier build would be loaded, and would not match the rest.
        for stale in set(package.glob("*.so")) - {package / library.name for library in wanted}:
            stale.unlink()
        shutil.rmtree(package / files.SOURCES.name, ignore_errors=True)
        shutil.copytree(SOURCES, package / files.SOURCES.name)
        if not SANITIZE:  # such a build cannot be imported without its runtime
            build_loops(package)


# The extension only tells setuptools that there is native code, which `Build` makes by itself.
setup(ext_modules=[Extension("torch_foreach._C", [])], cmdclass={"build_ext": Build})
