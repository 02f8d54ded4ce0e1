"""How a step moves an EMA: within its passes where it can, and else after them."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._tracing.fuse import kernel
from . import _storage
from ._collect import Job, part_of
from ._ema import Work, moved_towards
from ._formats import formatted
from ._gate import SKIP, gated

if TYPE_CHECKING:
    from ._base import FusedOptimizer


def within_passes(jobs: list[Job], work: Work, decay: float) -> tuple[list[Job], Work]:
    """The jobs with the averages that can move in their passes, and the work that is left."""
    whole: list[Job] = []
    for update, batch in jobs:
        params, _, _, low, *_ = batch[0]
        if low is None:
            whole.append((update, batch))
            continue
        # Only the pass sees master weights, so those with an average get one to themselves.
        ids = {id(value) for value in work.values}
        for has_one in (True, False):
            if own := [at for at, x in enumerate(params) if (id(x) in ids) == has_one]:
                whole.append((update, batch if len(own) == len(params) else part_of(batch, own)))
    shares, rest = work.divided([lists[0] for _, (lists, _) in whole])
    for at, share in enumerate(shares):
        update, (lists, options) = whole[at]
        options["ema.decay"] = decay
        whole[at] = update, ((*lists[:2], share, *lists[3:]), options)
    return whole, rest


def _follow(param: Any, master_low: Any, average: Any, *, decay: Any, **_: Any) -> None:
    average.copy_(moved_towards(average, param, decay))


_FOLLOW = kernel(_follow, lambda graph, variant: gated(formatted(graph, variant)))


def move(optimizer: "FusedOptimizer", work: Work, decay: float, skip: Tensor | None = None) -> None:
    """Moves the averages that no pass of the step has, each towards any master weight."""
    averages = dict(zip(map(id, work.values), work.averages, strict=True))
    mastered: dict[Any, list[tuple[Tensor, Tensor, Tensor]]] = {}
    for group in optimizer.param_groups:
        for param in group["params"] if optimizer._keyword(group, "master_bits") else ():
            low = _storage.low_bits(optimizer, param, group) if id(param) in averages else None
            if low is not None:
                row = param, low, averages.pop(id(param))
                mastered.setdefault((param.dtype, low.dtype), []).append(row)
    for rows in mastered.values():
        options = _storage.master_variant(*rows[0][:2]) | ({} if skip is None else {SKIP: skip})
        _FOLLOW(*[[row[k] for row in rows] for k in range(3)], decay=decay, **options)
    if mastered:
        work = work.without({id(row[0]) for rows in mastered.values() for row in rows})
    work.run(decay, skip)
