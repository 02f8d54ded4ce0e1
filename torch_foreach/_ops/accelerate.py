"""`accelerate()`: our kernels behind `torch._foreach_*`."""

import threading

from .._core.native import native

_LOCK = threading.Lock()
_ACTIVE: set["Acceleration"] = set()


class Acceleration:
    """What `accelerate` returns. The kernels stay until every handle has been removed."""

    def remove(self) -> None:
        """Undoes this call of `accelerate`. A second `remove` does nothing."""
        with _LOCK:
            if {self} == _ACTIVE:
                native.accelerate(False)
            _ACTIVE.discard(self)

    def __enter__(self) -> "Acceleration":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def accelerate() -> Acceleration:
    """Registers our kernels for `aten::_foreach_*` on the CPU, for the whole process.

    Code that calls `torch._foreach_*` then runs on them unchanged. On the CPU, `torch.optim` does
    so only with `foreach=True`. As with any change to the dispatcher, no other thread should be in
    one of those ops while the kernels come or go.

    >>> with fe.accelerate(), fe.explain() as report:
    ...     _ = torch._foreach_neg([torch.ones(2)])
    >>> report.calls[0].name
    'neg'
    """
    handle = Acceleration()
    with _LOCK:
        if not _ACTIVE:
            native.accelerate(True)
        _ACTIVE.add(handle)
    return handle
