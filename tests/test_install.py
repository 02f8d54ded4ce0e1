"""The build backend, the toolchain's checks, and what an installed copy says about itself."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

import pytest
import toolchain
import torch
from support import each, output_of

import torch_foreach as fe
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


@pytest.mark.parametrize(
    ("stamp", "message"),
    [
        ("2.0.1", f"built for torch 2.0.1, but {torch.__version__} is installed"),
        (None, "not built"),
    ],
    ids=["for another torch", "absent"],
)
def test_a_wrong_build_fails_at_import_with_the_remedy(tmp_path, stamp, message):
    # With no library in the copy, only a check made before loading one can give the message.
    copy = tmp_path / "torch_foreach"
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("*.so", "_built_with.txt"))
    if stamp:
        (copy / "_built_with.txt").write_text(stamp)
    errors = run(sys.executable, "import torch_foreach", tmp_path, PYTHONPATH=str(tmp_path)).stderr
    assert re.search(f"^ImportError: .*{re.escape(message)}", errors, re.MULTILINE)
    assert f"{sys.executable} -m pip install --no-deps" in errors


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SystemExit, match=r"needs a C\+\+ compiler.*no-such-compiler.*apt install"):
        toolchain.check()


@pytest.mark.parametrize(
    ("flag", "missing"), [("-fopenmp", "OpenMP"), (toolchain.STANDARD, r"C\+\+20")]
)
def test_a_compiler_that_ignores_a_flag_is_refused(tmp_path, monkeypatch, flag, missing):
    wrapper = tmp_path / "c++"
    wrapper.write_text(
        "#!/bin/sh\n"
        f'for word; do shift; [ "$word" = {flag} ] || set -- "$@" "$word"; done\n'
        f'exec {" ".join(toolchain.compiler())} -std=c++17 "$@"\n'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("CXX", str(wrapper))
    with pytest.raises(SystemExit, match=f"torch_foreach needs {missing}, "):
        toolchain.check()


def ask_the_backend(folder, installed):
    """What the backend wants for a wheel, in an environment that pip has hidden from the build."""
    venv.create(folder / "env", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder / "env")}))
    if installed:
        (packages / "torch.py").write_text(f"__version__ = {installed!r}")
    build = folder / "build"
    build.mkdir()
    (build / "sitecustomize.py").write_text(f"import sys; sys.path.remove({str(packages)!r})")
    (build / "setuptools").mkdir()
    (build / "setuptools" / "build_meta.py").write_text("def __getattr__(name): return None")
    return run(
        folder / "env" / "bin" / "python",
        "import importlib.util, json; assert not importlib.util.find_spec('torch')\n"
        "import build_backend; print(json.dumps(build_backend.get_requires_for_build_wheel()))",
        folder,
        PYTHONPATH=os.pathsep.join(map(str, [build, ROOT / "tools"])),
    )


@each("installed", ["2.11.0+cpu", "3.0.0a0+git1234"])
def test_the_build_uses_the_installed_torch(tmp_path, installed):
    done = ask_the_backend(tmp_path, installed)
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
    files = {
        str(path.relative_to(checkout))
        for folder in ("csrc", "tools", "torch_foreach")
        for path in (checkout / folder).rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
    built = {
        name for name in files if name.endswith((".so", "_built_with.txt")) or "/_headers/" in name
    }
    assert files - shipped == built
    assert "torch_foreach/py.typed" in shipped
