"""Each kernel library is chosen when it should be, and passes the ops' tests."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import each

import torch_foreach as fe
from torch_foreach._core.native import native

PACKAGE = Path(fe.__file__).parent
# Those that turn on what a kernel computes, and not on how a call reaches it.
KERNEL_TESTS = [
    *("test_accuracy", "test_cast", "test_elementwise", "test_random", "test_reductions"),
    *(
        "routines/test_creation",
        "routines/test_movement",
        "routines/test_rows",
        "test_pytorch_samples",
    ),
]
# Each library's ATEN_CPU_CAPABILITY, from the least to the best.
LEVELS = {"baseline": "default", "avx2": "avx2", "avx512": "avx512"}

RUN_TESTS = """
import sys, pytest
from torch_foreach._core.native import native
assert native.instruction_set() == sys.argv[1], native.instruction_set()
options = ["-q", "--capture=sys", "-p", "no:cacheprovider", "-k", "not compile"]
sys.exit(pytest.main([*options, *sys.argv[2:]]))
"""


def usable():
    """The libraries that were built and that this machine can run."""
    names, capability = list(LEVELS), torch.backends.cpu.get_cpu_capability().lower()
    allowed = names[: names.index(capability) + 1] if capability in names else ["baseline"]
    return [name for name in allowed if (PACKAGE / f"_kernels_{name}.so").exists()]


def test_the_best_library_is_loaded():
    assert native.instruction_set() == usable()[-1]


@each("tests", KERNEL_TESTS)
@each("name", ["baseline", "avx2"])
def test_the_ops_pass_their_tests_at_a_lower_level(name, tests):
    if name not in usable()[:-1]:
        pytest.skip("not built, not for this machine, or the level that the whole suite runs at")
    done = subprocess.run(
        [sys.executable, "-c", RUN_TESTS, name, Path(__file__).parents[1] / f"ops/{tests}.py"],
        env=os.environ | {"ATEN_CPU_CAPABILITY": LEVELS[name]},
        cwd=PACKAGE.parent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-10_000:] + done.stderr[-10_000:]
