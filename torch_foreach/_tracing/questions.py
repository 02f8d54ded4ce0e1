"""Notices the questions that Python answers for a symbol by itself, and so wrongly.

Note [Open questions]
`isinstance(x, Tensor)` and `x.dtype is float32` run no method of a symbol that could refuse. But
the first reads `x.__class__`, and the second `x.dtype`. Those have harmless uses too: PyTorch reads
the class before it calls `__torch_function__`, and a dtype may go to `.to()`. So each read by the
user's code opens a question, a harmless use closes it, and a trace with an open one is refused.
"""

import dis
import sys
from types import CodeType, FrameType

_LIBRARIES = {*sys.stdlib_module_names, "torch", "torch_foreach", "numpy"}
_GO_BETWEENS = ("abc", "functools")  # which ask for a class on their caller's behalf

Place = tuple[CodeType, int]  # an instruction


def is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def place_of(frame: FrameType) -> Place:
    return frame.f_code, frame.f_lasti


def users_frame(frame: FrameType) -> FrameType | None:
    """The frame that asks, unless that is a library's."""
    while frame.f_back and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    return None if is_library(frame.f_globals.get("__name__")) else frame


def tests_identity(frame: FrameType) -> bool:
    return any(ins.opname == "IS_OP" for ins in dis.get_instructions(frame.f_code))
