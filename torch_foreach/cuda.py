"""Chooses how calls run on CUDA tensors; see docs/cuda.md."""

import importlib.util

from ._backends import cuda as _cuda

__all__ = ["use_generated_kernels", "uses_generated_kernels"]


class _Choice:
    """Puts the earlier choice back at the end of a `with` block."""

    def __init__(self, before: bool) -> None:
        self._before = before

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _cuda.generates_kernels = self._before


def use_generated_kernels(enabled: bool = True) -> _Choice:
    """Runs each pass over dense CUDA entries as one Triton kernel, in the whole process.

    Without this, a pass is a chain of PyTorch's list ops. The choice takes effect at once. In a
    `with` statement it lasts until the end of the block.
    """
    if enabled and importlib.util.find_spec("triton") is None:
        raise ImportError(
            "foreach.cuda.use_generated_kernels: Triton is not installed; "
            "it comes with PyTorch's CUDA builds for Linux, or with `pip install triton`"
        )
    choice = _Choice(_cuda.generates_kernels)
    _cuda.generates_kernels = enabled
    return choice


def uses_generated_kernels() -> bool:
    """Whether generated kernels are switched on."""
    return _cuda.generates_kernels
