"""Builds the extension module, and one kernel library for each instruction set."""

import copy
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, include_paths

sys.path.insert(0, str(Path(__file__).resolve().with_name("tools")))
import toolchain

SOURCE = Path("csrc")
KERNELS = SOURCE / "cpu" / "kernels"

# The same levels, with the same flags, that ATen chooses between.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = [
        *INSTRUCTION_SETS["avx2"],
        *(f"-mavx512{part}" for part in ("f", "bw", "vl", "dq")),
    ]

SANITIZE = (
    ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-omit-frame-pointer"]
    if os.environ.get("TORCH_FOREACH_SANITIZE")
    else []
)
FLAGS = [
    toolchain.STANDARD,
    "-g1" if SANITIZE else "-g0",
    "-Wall",
    # GCC cannot see through c10::SmallVector, and Clang has no such warning.
    "-Wno-maybe-uninitialized",
    "-Wno-unknown-warning-option",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    *(["-Werror"] if os.environ.get("TORCH_FOREACH_WERROR") else []),
    # As system headers, PyTorch's are exempt from our warnings.
    *(f"-isystem{path}" for path in include_paths()),
]
# None of these changes a result. Multiply-adds are fused only where the source says so, and
# integers wrap around as they do in PyTorch.
KERNEL_FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fwrapv"]
OPENMP = toolchain.openmp_flags()


def extension(name: str, sources: list[Path], flags: list[str], link: list[str]) -> Extension:
    return CppExtension(
        f"torch_foreach.{name}",
        sorted(map(str, sources)),
        depends=[str(path) for suffix in ("h", "def") for path in SOURCE.rglob(f"*.{suffix}")],
        include_dirs=[str(SOURCE.resolve())],
        extra_compile_args=FLAGS + flags + SANITIZE,
        extra_link_args=link + SANITIZE,
    )


def wanted_instruction_sets() -> list[str]:
    wanted = (os.environ.get("TORCH_FOREACH_ISAS") or ",".join(INSTRUCTION_SETS)).split(",")
    if unknown := set(wanted) - set(INSTRUCTION_SETS):
        sys.exit(
            f"TORCH_FOREACH_ISAS names {', '.join(sorted(unknown))}, "
            f"but {platform.machine()} has only {', '.join(INSTRUCTION_SETS)}."
        )
    return wanted


def extensions() -> list[Extension]:
    kernels = list(KERNELS.glob("*.cpp"))
    flags = KERNEL_FLAGS + toolchain.scheduling_flags()
    rest = [path for path in SOURCE.rglob("*.cpp") if path not in kernels]
    return [
        # On macOS, OpenMP's symbols are left to the runtime that PyTorch has loaded.
        extension("_C", rest, ["-O2", *OPENMP], OPENMP if sys.platform == "linux" else []),
        *(
            extension(f"_kernels_{name}", kernels, flags + INSTRUCTION_SETS[name], [])
            for name in wanted_instruction_sets()
        ),
    ]


def joined(sources: list[str], scratch: Path) -> list[str]:
    """Compiles each of these folders as one file, as PyTorch's headers take most of their time."""
    scratch.mkdir(parents=True, exist_ok=True)
    for folder in ("compiler", "plan", "dispatch", "routines", "python"):
        parts = [source for source in sources if Path(source).parent.name == folder]
        if parts:
            unit = scratch / f"{folder}.cpp"
            text = "".join(f'#include "{folder}/{Path(part).name}"\n' for part in parts)
            if not unit.exists() or unit.read_text() != text:
                unit.write_text(text)
            sources = [str(unit), *(source for source in sources if source not in parts)]
    return sources


def ship_headers(folder: Path) -> None:
    """What a printed loop needs to be compiled: the headers that it includes, and the flags."""
    shutil.rmtree(folder, ignore_errors=True)
    pending = ["cpu/kernels/loop.h"]
    while pending:
        text = (SOURCE / (name := pending.pop())).read_text()
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        pending += re.findall(r'^#include "(.*)"', text, re.MULTILINE)
    common = [toolchain.STANDARD, "-fvisibility=hidden", "-fno-strict-aliasing", *KERNEL_FLAGS]
    flags = {name: common + own for name, own in INSTRUCTION_SETS.items()}
    (folder / "flags.json").write_text(json.dumps(flags))


def build_loops(package: Path) -> None:
    """The package that has just been built prints them, from the optimisers' own rules."""
    for stale in package.glob("_loops_*.so"):
        stale.unlink()
    # Hardly any x86 CPU in use lacks AVX2, so that baseline is left to the compiler at run time.
    wanted = wanted_instruction_sets()
    wanted = [name for name in wanted if name != "baseline"] or wanted
    path = os.pathsep.join([str(package.parent.resolve()), *sys.path])
    if not SANITIZE:  # such a build cannot be imported without its runtime
        command = [sys.executable, "tools/build_loops.py", "build/loops", *wanted]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)


class Build(BuildExtension):
    def get_ext_filename(self, ext_name: str) -> str:
        if "_kernels_" in ext_name:  # plain libraries, which cpu/library.cpp opens by this name
            return os.path.join(*ext_name.split(".")) + ".so"
        return super().get_ext_filename(ext_name)

    def build_extension(self, ext: Extension) -> None:
        # The kernel libraries share sources, so each needs its own objects; so does each torch.
        shared = self.build_temp
        # An editable install offers a temporary folder, where no object would be used twice.
        root = os.path.join("build", "editable") if self.editable_mode else shared
        self.build_temp = os.path.join(root, torch.__version__, ext.name)
        ext = copy.copy(ext)
        ext.sources = joined(ext.sources, Path(self.build_temp))
        self.force = True  # ninja knows better what is stale
        try:
            super().build_extension(ext)
        finally:
            self.build_temp = shared

    def run(self) -> None:
        toolchain.check()
        super().run()
        in_tree = self.inplace or self.editable_mode
        package = Path("." if in_tree else self.build_lib) / "torch_foreach"
        # A library left by an earlier build would be loaded, and would not match the rest.
        for name in set(INSTRUCTION_SETS) - set(wanted_instruction_sets()):
            (package / f"_kernels_{name}.so").unlink(missing_ok=True)
        (package / "_built_with.txt").write_text(torch.__version__)
        ship_headers(package / "_headers")
        build_loops(package)


setup(ext_modules=extensions(), cmdclass={"build_ext": Build})
