"""One step of a `FusedOptimizer`, all at once or a few parameters at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._backends import cuda
from .._backends.staged import run_together
from .._core.native import native
from .._core.private_torch import (
    in_autocast,
    never_compiled,
    set_grad_enabled,
    version_of,
    without_autocast,
)
from .._ops.api import FUNCTIONS
from .._tracing.fuse import kernel
from . import _capture, _rounding, _scaler, _storage
from ._collect import (
    WHOLE,
    Job,
    Pending,
    as_real,
    jobs_of,
    part_of,
    renumbered,
    stored_gradients,
)
from ._ema import Work, moved_towards
from ._formats import formatted
from ._gate import SCALE, SKIP, gated
from ._options import Group
from ._ranks import norm_over
from ._sparse import Rows, merged

if TYPE_CHECKING:
    from ._base import FusedOptimizer


def step(optimizer: "FusedOptimizer") -> None:
    _undoably(optimizer, _update)


@never_compiled
def scaled_step(optimizer: "FusedOptimizer") -> None:
    """The step that a GradScaler has set `found_inf` for."""
    overflowed = torch.as_tensor(vars(optimizer)["found_inf"]).reshape(()) != 0
    try:
        _undoably(optimizer, functools.partial(_update, overflowed=overflowed))
    except BaseException:
        # The scaler would leave them, and a later step take them for its own.
        del vars(optimizer)["found_inf"]
        vars(optimizer).pop("grad_scale", None)
        raise


def _undoably(optimizer: "FusedOptimizer", update: Callable[[Any, Pending], bool]) -> None:
    if not is_dynamo_compiling() and in_autocast():
        with without_autocast():
            return _undoably(optimizer, update)
    was_enabled = torch.is_grad_enabled()
    pending = Pending([], {})
    stepped, is_first = False, not is_dynamo_compiling() and not optimizer._readings
    try:
        set_grad_enabled(bool(optimizer.defaults.get("differentiable")))
        stepped = update(optimizer, pending)
    finally:
        set_grad_enabled(was_enabled)
        # A step that did not happen leaves no trace. Ctrl-C may come after some parameters were
        # written, and those keep their new state.
        for param, key, version in () if stepped else pending.added:
            if version_of(param) == version:
                del optimizer.state[param][key]
                if not optimizer.state[param]:
                    del optimizer.state[param]
    if not is_dynamo_compiling() and (is_first or pending.added):
        _capture.settle(optimizer)


def _update(
    optimizer: "FusedOptimizer", pending: Pending, overflowed: Tensor | None = None
) -> bool:
    ema, groups, compiling = optimizer._ema, optimizer.param_groups, is_dynamo_compiling()
    scale = None if overflowed is None else _scaler.scale_for_the_pass(optimizer)
    jobs = jobs_of(optimizer, groups, pending)
    if not compiling and cuda.is_capturing():
        _capture.check(optimizer, jobs, pending)
    counts = _counts_rounding(jobs)
    minds = ema is not None or counts or optimizer.shared_state
    is_trial = bool(minds) and not compiling and is_a_trial(groups)
    if optimizer.shared_state:
        optimizer._is_template[0] = is_trial
    if ema is not None and not is_trial:
        jobs, rest = _with_averages(jobs, ema._share(optimizer), ema._decay)
    norm = None
    if needs_norm(optimizer):
        grads = jobs[0][1][0][1] if len(jobs) == 1 else gradients(groups)
        norm = norm_of(optimizer, grads, scale=scale)

    skip = _must_skip(optimizer, norm, overflowed)
    can_gate = (
        skip is not None and skip.is_cuda and not pending.rows and _capture.is_on_device(jobs)
    )
    # The device can skip a step by itself if that leaves the host nothing to undo.
    is_gated = can_gate and not pending.added and _capture.is_settled(optimizer, jobs)
    if skip is not None and not is_gated:
        if skip:
            if scale is not None:
                _scaler.unscale(optimizer, scale)
            if overflowed is None or not overflowed:
                optimizer._grad_norm[0] = norm
            return False
        skip = overflowed = None

    for _, (_, options) in jobs:
        options.update({key: x for key, x in ((SKIP, skip), (SCALE, scale)) if x is not None})
    _run(optimizer, jobs, norm, pending)
    if scale is not None and not native.are_plain(stored_gradients(groups)):
        _scaler.unscale_sparse(optimizer, scale)
    if norm is not None:
        optimizer._grad_norm[0] = _shown(norm, optimizer._grad_norm[0], overflowed)
    if ema is not None and not is_trial:
        set_grad_enabled(False)
        _average(optimizer, rest, ema._decay, skip)
    if counts:
        _rounding.advance(optimizer, is_trial, skip)
    if can_gate and not is_gated and not compiling:
        _capture.settle(optimizer, everywhere=True)
    return True


def _counts_rounding(jobs: list[Job]) -> bool:
    return any([_rounding.COUNT in options for _, (_, options) in jobs])


def _must_skip(optimizer: "FusedOptimizer", norm: Any, overflowed: Tensor | None) -> Tensor | None:
    if not optimizer.skip_nonfinite:
        return overflowed
    return ~norm.isfinite() if overflowed is None else ~norm.isfinite() | overflowed.to(norm.device)


def _shown(norm: Tensor, before: Tensor | None, overflowed: Tensor | None) -> Tensor:
    """An overflow leaves `grad_norm` as it was. But a replay would read that after it was freed."""
    if overflowed is None or before is None or cuda.is_capturing():
        return norm
    return torch.where(overflowed.to(norm.device), before, norm)


class Parts:
    """A step that is given its parameters in turn, and gets the bits of one taken at once."""

    def __init__(
        self,
        optimizer: "FusedOptimizer",
        averages: Work | None,
        decay: float,
        norm: Tensor | None = None,
        is_trial: bool = False,
        scale: Tensor | None = None,
    ) -> None:
        self._optimizer, self._norm, self._is_trial = optimizer, norm, is_trial
        self._averages, self._decay, self._counts = averages, decay, False
        self._params = [(p, at) for at, g in enumerate(optimizer.param_groups) for p in g["params"]]
        self._places: dict[int, list[int]] = {}  # a group may list a parameter twice
        for place, (param, _) in enumerate(self._params):
            self._places.setdefault(id(param), []).append(place)
        optimizer._is_template[0] = is_trial
        self._scale = scale  # a GradScaler's, by which the passes unscale

    def take(self, params: Sequence[Tensor]) -> None:
        places = sorted(place for param in params for place in self._places[id(param)])
        members: dict[int, list[Tensor]] = {}
        for param, at in map(self._params.__getitem__, places):
            members.setdefault(at, []).append(param)

        def update(optimizer: "FusedOptimizer", pending: Pending) -> bool:
            wholes = optimizer.param_groups
            groups = [
                wholes[at] | {"params": own, WHOLE: wholes[at]} for at, own in members.items()
            ]
            jobs = renumbered(jobs_of(optimizer, groups, pending), places)
            if self._averages is not None:
                jobs, self._averages = _with_averages(jobs, self._averages, self._decay)
            for _, (_, options) in jobs if self._scale is not None else ():
                options[SCALE] = self._scale
            _run(optimizer, jobs, self._norm, pending)
            self._counts |= _counts_rounding(jobs)
            return True

        _undoably(self._optimizer, update)

    def finish(self) -> None:
        if self._averages is not None:
            with torch.no_grad():
                _average(self._optimizer, self._averages, self._decay)
        if self._counts:
            _rounding.advance(self._optimizer, self._is_trial)


def _follow(param: Any, master_low: Any, average: Any, *, decay: Any, **_: Any) -> None:
    average.copy_(moved_towards(average, param, decay))


_FOLLOW = kernel(_follow, lambda graph, variant: gated(formatted(graph, variant)))


def _average(
    optimizer: "FusedOptimizer", work: Work, decay: float, skip: Tensor | None = None
) -> None:
    """Moves the averages that no pass of the step has, each towards any master weight."""
    averages = dict(zip(map(id, work.values), work.averages, strict=True))
    mastered: dict[Any, list[tuple[Tensor, Tensor, Tensor]]] = {}
    for group in optimizer.param_groups if averages else ():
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


def _with_averages(jobs: list[Job], work: Work, decay: float) -> tuple[list[Job], Work]:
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


def _run(
    optimizer: "FusedOptimizer", jobs: list[Job], norm: Tensor | None, pending: Pending
) -> None:
    for _, (_, options) in jobs if optimizer.max_grad_norm is not None else ():
        options["clip.norm"], options["clip.bound"] = norm, optimizer.max_grad_norm
    compiling, is_joint = is_dynamo_compiling(), False
    for update, batch in jobs[1:]:
        if not compiling:
            update._check(*batch)
        is_joint = is_joint or update._has_totals(*batch)
    # The first call checks itself, unless something is written before it.
    if (is_joint or optimizer.shared_state) and jobs and not compiling:
        jobs[0][0]._check(*jobs[0][1])
    # Each entry has a copy of the shared state, and each computes the same new value for it.
    copies = {}
    for key in optimizer.shared_state:
        copies[key] = [x for _, (_, options) in jobs for x in options.get(key, ())]
        FUNCTIONS["fill_"](copies[key], optimizer.param_groups[0][key])
    for turn in [jobs] if is_joint else [[job] for job in jobs]:
        update, (lists, options) = turn[0]
        touched = _rows_in(turn, pending) if pending.rows else ()
        for rows in touched:
            rows.fetch()
        if is_joint:
            _run_together(turn)
        else:
            update(*lists, **options) if compiling else update._run(lists, options)
        for rows in touched:
            rows.put_back()
    for key, own in copies.items():
        for group in optimizer.param_groups if own else ():
            # A CUDA graph reads the tensor that was there when it captured.
            stays = cuda.is_on_device(group[key])
            group[key] = group[key].copy_(own[0]) if stays else own[0].clone()


def _rows_in(jobs: list[Job], pending: Pending) -> list[Rows]:
    return [rows for _, (lists, _) in jobs for rows in pending.rows.get(id(lists[0][0]), ())]


@never_compiled
def _run_together(jobs: list[Job]) -> None:
    run_together([update._call(*batch, draws=True) for update, batch in jobs])


def gradients(groups: list[Group]) -> list[Tensor]:
    """In the order of the parameters, so that their norm does not depend on how they batch."""
    grads = stored_gradients(groups)
    if not is_dynamo_compiling() and native.are_plain(grads):
        return grads
    dense = [x if x.layout == torch.strided else merged(x.to_sparse())[1] for x in grads]
    return [as_real(x.resolve_conj()) if x.is_complex() else x for x in dense]


def needs_norm(optimizer: "FusedOptimizer") -> bool:
    clips = optimizer.max_grad_norm is not None
    return clips or optimizer.skip_nonfinite or optimizer.grad_norm_group is not None


def norm_of(
    optimizer: "FusedOptimizer", grads: Sequence[Tensor], like: Any = None, scale: Any = None
) -> Tensor:
    """`like` has the groups whose device the ranks talk on."""
    is_scaled = scale is not None and len(grads) > 0
    norm = _scaler.unscaled_norm(grads, scale) if is_scaled else FUNCTIONS["total_norm"](grads)
    ranks = optimizer.grad_norm_group or optimizer._sharing_ranks
    if ranks is None:
        return norm
    params = [p for group in (like or optimizer).param_groups for p in group["params"][:1]]
    return norm_over(ranks, norm, params[0].device if params else None)


def is_a_trial(groups: list[Group]) -> bool:
    """`torch.distributed.checkpoint` has state made by a step with no rate and no gradient."""
    for group in groups:
        lr = group.get("lr")
        if (type(lr) is not float and isinstance(lr, Tensor) and not lr.is_cpu) or lr != 0:
            return False
    grads = gradients(groups)
    return bool(grads) and not FUNCTIONS["total_norm"](grads)
