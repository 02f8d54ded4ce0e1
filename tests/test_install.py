"""The build and its checks, and which module an installed copy loads. matrix/ has the slow part."""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

import binary_wheel
import pytest
import torch
from support import each, output_of

import torch_foreach as fe
from torch_foreach._backends.loops import compiler
from torch_foreach._build import files, libraries, make, toolchain
from torch_foreach._core.native import native

ROOT = Path(__file__).parents[1]
PACKAGE = Path(fe.__file__).parent


def run(python, code, folder, **environment):
    return subprocess.run(
        [python, "-c", code],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def test_the_module_reports_on_this_machine():
    report = output_of("import runpy; runpy.run_module('torch_foreach', run_name='__main__')")
    facts = dict(re.split(r"\s{2,}", line) for line in report.split("\n\n")[0].splitlines())
    assert facts["torch_foreach"] == fe.__version__
    assert facts["torch"] == torch.__version__
    assert facts["instruction set"] == native.instruction_set()
    assert int(facts["threads"]) >= 1
    assert re.search(r"^AdamW.step .* us .* us +[\d.]+x$", report, re.MULTILINE)


@each("version", ["2.13.0+cpu", "2.13.1", "2.13.0+cu130"])
def test_releases_of_a_minor_version_share_a_module(version):
    assert files.module_name(version) == files.module_name("2.13.0")


@each("version", ["2.14.0", "2.1.3", "2.13.0+rocm7.1", "2.13.0.dev20260401+cpu", "2.13.0a0+git12"])
def test_any_other_torch_has_its_own(version):
    assert files.module_name(version) != files.module_name("2.13.0")


@pytest.fixture
def copy(tmp_path):
    """The package, where Python finds it when run in `tmp_path`."""
    return Path(shutil.copytree(PACKAGE, tmp_path / "torch_foreach"))


def import_errors(copy):
    done = run(sys.executable, "import torch_foreach", copy.parent, PYTHONPATH=str(copy.parent))
    return done.stderr[done.stderr.rindex("\nImportError: ") :]


def test_another_torchs_module_is_not_loaded(copy):
    (copy / files.module_name(torch.__version__)).rename(copy / files.module_name("2.98.0"))
    errors = import_errors(copy)
    assert f"no module for torch {torch.__version__}, only for " in errors
    assert "2.98" in errors
    assert errors.endswith(f" {shlex.quote(sys.executable)} -m torch_foreach build\n")


def test_an_unbuilt_checkout_says_so(copy):
    shutil.rmtree(copy / files.SOURCES.name)
    assert f"is not built in {copy}" in import_errors(copy)


def test_the_build_command_replaces_a_module_that_does_not_load(copy):
    module = copy / files.module_name(torch.__version__)
    module.write_text("damaged")
    assert "-m torch_foreach build" in import_errors(copy)

    # This compiler's every result is the real module. matrix/ runs the command with a real one.
    fake = copy.with_name("c++")
    fake.write_text(
        f"#!/bin/sh\nreal={shlex.quote(native.__file__)}\n"
        'while [ $# != 0 ]; do [ "$1" != -o ] || cp "$real" "$2"; shift; done'
    )
    fake.chmod(0o755)
    record = copy.with_name("torch_foreach-0.dist-info") / "RECORD"
    record.parent.mkdir()
    record.write_text("torch_foreach/__init__.py,,\n")
    done = subprocess.run(
        [sys.executable, "-m", "torch_foreach", "build"],
        cwd=copy.parent,
        env=os.environ | {"CXX": str(fake), "PYTHONPATH": str(copy.parent)},
        capture_output=True,
        text=True,
    )
    assert done.stdout == f"Built {module} for torch {torch.__version__}\n", done.stderr
    assert done.stderr.count("Compiling python ") == 1
    assert record.read_text() == f"torch_foreach/__init__.py,,\ntorch_foreach/{module.name},,\n"


@each("is_linked", [False, True])
def test_headers_and_libraries_may_lie_in_the_prefix(tmp_path, is_linked):
    """As conda-forge has them. Some of its builds link PyTorch's own headers into the package."""
    real, package = Path(torch.__file__).parent, tmp_path / "lib/python3/site-packages/torch"
    (package / "include").mkdir(parents=True)
    shutil.copy(real / "version.py", package)
    (tmp_path / "include").symlink_to(real / "include")
    for library in (real / "lib").glob("lib*"):
        (tmp_path / "lib" / library.name).symlink_to(library)
    for name in ("ATen", "c10", "torch") if is_linked else ():
        (package / "include" / name).symlink_to(tmp_path / "include" / name)

    (tmp_path / "probe.cpp").write_text(
        "#include <pybind11/detail/common.h>\n#include <sleef.h>\n"
        "#include <torch/version.h>\n#include <c10/macros/Macros.h>\n"
    )
    module = libraries.module(files.SOURCES, package)
    make.make(
        [module._replace(units={"probe": [tmp_path / "probe.cpp"]})], tmp_path / "o", tmp_path
    )
    assert (tmp_path / module.name).exists()
    flags = libraries.kernel_flags(native.instruction_set(), files.SOURCES, package)
    assert compiler.build([], [*toolchain.compiler(), *flags, "-shared"], tmp_path)


def test_only_what_has_changed_is_compiled_again(tmp_path, capsys):
    folder = tmp_path / "with a space"
    folder.mkdir()
    (folder / "one.h").write_text("")
    (folder / "one.cpp").write_text('#include "one.h"\n')
    (folder / "two.cpp").write_text("")
    units = {name: [folder / f"{name}.cpp"] for name in ("one", "two")}

    def compiled(*flags):
        make.make([libraries.Library("x.so", units, list(flags), [])], folder / "objects", folder)
        return sorted(re.findall(r"Compiling (\w+)", capsys.readouterr().err))

    assert compiled() == ["one", "two"]
    assert compiled() == []
    (folder / "one.h").write_text("int changed;")
    assert compiled() == ["one"]
    assert compiled("-O1") == ["one", "two"]
    (folder / "two.cpp").write_text("not C++")
    for _ in range(2):
        with pytest.raises(SystemExit, match=r"(?s)could not be built.*two\.cpp"):
            compiled("-O1")


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF files")
def test_no_library_asks_for_an_openmp_runtime():
    built = list(PACKAGE.glob("*.so"))
    assert built
    for library in built:
        assert not re.search(rb"\blib[gi]?omp[\w-]*\.so", library.read_bytes()), library


@each("text", ["2", "latest", "2.9", "2.14.0.dev20260601", "2.13 --index"])
def test_a_wheel_is_only_for_supported_releases(text):
    assert binary_wheel.minor_version("2.14") == binary_wheel.minor_version("2.14.1+cpu") == "2.14"
    with pytest.raises(argparse.ArgumentTypeError, match=re.escape(text)):
        binary_wheel.minor_version(text)


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SystemExit, match=r"needs a C\+\+ compiler.*no-such-compiler.*apt install"):
        toolchain.check()


def test_a_compiler_without_cxx20_is_refused(tmp_path, monkeypatch):
    wrapper = tmp_path / "c++"
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(toolchain.compiler())} "$@" -std=c++17\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CXX", str(wrapper))
    with pytest.raises(SystemExit, match=r"torch_foreach needs C\+\+20, "):
        toolchain.check()


# As pip does, this gives the build a PYTHONPATH of its own, and hides the installed packages.
INSTALLER = """
import os, subprocess, sys
ask = "import importlib.util; assert not importlib.util.find_spec('torch'); "
ask += "import build_backend, json; print(json.dumps(build_backend.get_requires_for_build_wheel()))"
isolated = os.environ | {"PYTHONPATH": os.environ["BUILD_PATH"]}
sys.exit(subprocess.call([os.environ["BUILD_PYTHON"], "-c", ask], env=isolated))
"""


def ask_the_backend(folder, installed, on_path=False, own_environment=False):
    """What the backend wants for a wheel, when an installer has isolated it."""
    for name in ("user", "other"):
        venv.create(folder / name, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder / "user")}))
    cluster, build = folder / "cluster", folder / "build"
    cluster.mkdir()
    if installed:
        ((cluster if on_path else packages) / "torch.py").write_text(f"__version__ = {installed!r}")
    (build / "setuptools").mkdir(parents=True)
    (build / "setuptools" / "build_meta.py").write_text("def __getattr__(name): return None")
    (build / "sitecustomize.py").write_text(
        f"import sys; sys.path[:] = [path for path in sys.path if path != {str(packages)!r}]"
    )
    return run(
        folder / "user/bin/python",
        INSTALLER,
        folder,
        PYTHONPATH=str(cluster),
        BUILD_PATH=os.pathsep.join(map(str, [build, ROOT / "tools"])),
        BUILD_PYTHON=str(folder / ("other" if own_environment else "user") / "bin/python"),
    )


@each("installed", ["2.11.0+cpu", "3.0.0a0+git1234"])
def test_the_build_uses_the_installed_torch(tmp_path, installed):
    done = ask_the_backend(tmp_path, installed)
    assert done.stdout == "[]\n", done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="the installer is found through /proc")
@each("hidden", ["on_path", "own_environment"])
def test_the_build_finds_a_torch_that_only_the_installer_sees(tmp_path, hidden):
    done = ask_the_backend(tmp_path, "2.13.0", **{hidden: True})
    assert done.stdout == "[]\n", done.stderr


def test_with_no_torch_the_build_asks_for_the_one_that_pip_will_install(tmp_path):
    done = ask_the_backend(tmp_path, None)
    assert done.returncode == 0, done.stderr
    assert f"\ndependencies = {done.stdout}" in (ROOT / "pyproject.toml").read_text()


def test_an_old_torch_is_refused_and_not_upgraded(tmp_path):
    done = ask_the_backend(tmp_path, "2.9.1")
    assert done.returncode != 0
    assert "will not replace the installed 2.9.1" in done.stderr


def test_the_sdist_holds_every_source_and_nothing_built(tmp_path):
    checkout = tmp_path / "checkout"
    skipped = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, checkout, ignore=skipped)
    done = run(
        sys.executable,
        f"import build_backend; build_backend.build_sdist({str(tmp_path)!r})",
        checkout,
        PYTHONPATH="tools",
    )
    assert done.returncode == 0, done.stderr
    with tarfile.open(tmp_path / f"torch_foreach-{fe.__version__}.tar.gz") as archive:
        shipped = {name.partition("/")[2] for name in archive.getnames()}
    present = {
        str(path.relative_to(checkout))
        for folder in ("csrc", "tools", "torch_foreach")
        for path in (checkout / folder).rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
    built = {name for name in present if name.endswith(".so") or "/_csrc/" in name}
    assert present - shipped == built
    assert "torch_foreach/py.typed" in shipped
