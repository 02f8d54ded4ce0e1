"""What the planner hands over, and the interface of whatever takes it."""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from .._core.call import Call, Outputs
from .._core.program import Program


class Layout(enum.Enum):
    """csrc/plan/batches.h says what these mean."""

    DENSE, STRIDED, BROADCAST, OPAQUE = range(4)


class Batch(NamedTuple):
    """Entries with the same classes, devices and dtypes. None touches what another writes."""

    entries: list[int]
    layout: Layout
    program: Program | None  # None if a dtype has no kernels


# It runs some entries of a call, and returns them with their outputs.
Job = Callable[[], tuple[Sequence[int], Outputs]]


class Backend(Protocol):
    def accepts(self, call: Call, batch: Batch) -> bool:
        """Whether it can run the batch."""

    def prepare(self, call: Call, batches: list[Batch]) -> list[Job]:
        """Jobs that run the batches. If the call writes, it raises now whatever they would."""

    def gather(self, call: Call, batches: list[Batch]) -> Tensor | None:
        """A stack or a total, if it has a better way than from each entry's own result."""
