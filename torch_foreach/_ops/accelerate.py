"""`accelerate()`: our kernels behind `torch._foreach_*`, and behind PyTorch's clipping."""

import threading

from .._core.native import native
from . import stand_ins

_LOCK = threading.Lock()
_ACTIVE: set["Acceleration"] = set()
_CLIPPING: set["Acceleration"] = set()  # those of them that asked for it


class Acceleration:
    """What `accelerate` returns. Each part stays until every handle that has it is removed."""

    def remove(self) -> None:
        """Undoes this call of `accelerate`. A second `remove` does nothing."""
        with _LOCK:
            if {self} == _CLIPPING:
                stand_ins.remove()
            if {self} == _ACTIVE:
                native.accelerate(False)
            _CLIPPING.discard(self)
            _ACTIVE.discard(self)

    def __enter__(self) -> "Acceleration":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def accelerate(*, clipping: bool = False) -> Acceleration:
    """Registers our kernels for `aten::_foreach_*` on the CPU, for the whole process.

    Code that calls `torch._foreach_*` then runs on them unchanged. On the CPU, `torch.optim` does
    so only with `foreach=True`. As with any change to the dispatcher, no other thread should be in
    one of those ops while the kernels come or go.

    With `clipping`, ours also stand in for `clip_grad_norm_`, `clip_grad_value_`, `get_total_norm`
    and `clip_grads_with_norm_` of `torch.nn.utils`, where the gradients are plain CPU floats.

    >>> with fe.accelerate(), fe.explain() as report:
    ...     _ = torch._foreach_neg([torch.ones(2)])
    >>> report.calls[0].name
    'neg'
    """
    if not isinstance(clipping, bool):
        raise TypeError(f"foreach.accelerate: clipping must be a bool, not {clipping!r}")
    handle = Acceleration()
    with _LOCK:
        if not _ACTIVE:
            native.accelerate(True)
        _ACTIVE.add(handle)
        if clipping:
            if not _CLIPPING:
                stand_ins.install()
            _CLIPPING.add(handle)
    return handle
