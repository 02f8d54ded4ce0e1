"""Where the native code lies in the package, and which PyTorch each module serves."""

import re
import sysconfig
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
SOURCES = PACKAGE / "_csrc"  # the copy of csrc that the kernels beside it were built from
OLDEST_TORCH = "2.11"  # as in pyproject.toml

_PREFIX, _SUFFIX = "_C.torch", sysconfig.get_config_var("EXT_SUFFIX")


def is_too_old(version: str) -> bool:
    ours, theirs = ([int(n) for n in v.split(".")[:2]] for v in (OLDEST_TORCH, version))
    return theirs < ours


# Note [Which torches share a module]
# The module inlines PyTorch's C++ headers, so it is safe exactly where those are the same. The
# patch releases of a minor version, and their CPU and CUDA builds, differ in none that it includes,
# and scripts/matrix runs one module on them all. Of a nightly, a build from source or one for
# another accelerator we know nothing, so each has a module of its own.
def minor_of(version: str) -> str | None:
    """The name under which a release shares its module, or None if this is no such release."""
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\+cpu|\+cu\d+)?", version)
    return release[1] if release else None


def module_name(version: str) -> str:
    return _PREFIX + (minor_of(version) or re.sub(r"[^\w.+]", "_", version)) + _SUFFIX


def built_versions() -> list[str]:
    """The versions of torch that have a module here for this Python."""
    names = sorted(path.name for path in PACKAGE.glob(f"{_PREFIX}*{_SUFFIX}"))
    return [name.removeprefix(_PREFIX).removesuffix(_SUFFIX) for name in names]
