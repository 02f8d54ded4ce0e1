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
from . import _capture, _rounding, _scaler, _shares, _step_averages
from ._collect import (
    WHOLE,
    Job,
    Pending,
    as_real,
    jobs_of,
    renumbered,
    stored_gradients,
)
from ._ema import Work
from ._gate import SCALE, SKIP
from ._options import Group
from ._ranks import norm_over
from ._sparse import merged
from ._threads import warn_of_one_thread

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
    is_eager = not is_dynamo_compiling()
    if is_eager and in_autocast():
        with without_autocast():
            return _undoably(optimizer, update)
    was_enabled = torch.is_grad_enabled()
    pending = Pending([], {})
    stepped, is_first = False, is_eager and not optimizer._readings
    try:
        set_grad_enabled(bool(optimizer.defaults.get("differentiable")))
        if is_first:  # or the first since a checkpoint was loaded
            _shares.check(optimizer, optimizer.param_groups)
            warn_of_one_thread(optimizer)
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
    if is_eager and (is_first or pending.added):
        _capture.settle(optimizer)


def _update(
    optimizer: "FusedOptimizer", pending: Pending, overflowed: Tensor | None = None
) -> bool:
    ema, groups, compiling = optimizer._ema, optimizer.param_groups, is_dynamo_compiling()
    is_first = not compiling and not optimizer._readings
    if is_first and not is_a_trial(groups):
        _rounding.renew(optimizer)
    scale = None if overflowed is None else _scaler.scale_for_the_pass(optimizer)
    jobs = jobs_of(optimizer, groups, pending)
    if not compiling and cuda.is_capturing():
        _capture.check(optimizer, jobs, pending)
    counts = _counts_rounding(jobs)
    minds = ema is not None or counts or optimizer.shared_state or pending.added
    is_trial = not compiling and bool(minds) and is_a_trial(groups)
    if optimizer.shared_state:
        optimizer._is_template[0] = is_trial
    if ema is not None and not is_trial:
        jobs, rest = _step_averages.within_passes(jobs, ema._share(optimizer), ema._decay)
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

    for _, (_, options) in () if skip is None and scale is None else jobs:
        options.update({key: x for key, x in ((SKIP, skip), (SCALE, scale)) if x is not None})
    _run(optimizer, _beyond_a_trial(jobs, pending) if is_trial else jobs, norm, pending)
    if scale is not None and not native.are_plain(stored_gradients(groups)):
        _scaler.unscale_sparse(optimizer, scale)
    if norm is not None:
        optimizer._grad_norm[0] = _shown(norm, optimizer._grad_norm[0], overflowed)
    if ema is not None and not is_trial and (rest.averages or rest.copies):
        set_grad_enabled(False)
        _step_averages.move(optimizer, rest, ema._decay, skip)
    if counts:
        _rounding.advance(optimizer, is_trial, skip)
    if (is_first or pending.added) and not (compiling or is_trial):
        _rounding.renew(optimizer, _restarted(pending))
        _rounding.note_seeds(optimizer)
    if can_gate and not is_gated and not compiling:
        _capture.settle(optimizer, everywhere=True)
    return True


def _restarted(pending: Pending) -> list[Tensor]:
    return [param for param, key, _ in pending.added if key == "step"]


def _counts_rounding(jobs: list[Job]) -> bool:
    counts = False
    for _, (_, options) in jobs:
        counts = counts or _rounding.COUNT in options
    return counts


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
        self._is_first, self._restarted = not optimizer._readings, list[Tensor]()
        if self._is_first and not is_trial:
            _rounding.renew(optimizer)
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
                jobs, self._averages = _step_averages.within_passes(
                    jobs, self._averages, self._decay
                )
            for _, (_, options) in jobs if self._scale is not None else ():
                options[SCALE] = self._scale
            self._counts |= _counts_rounding(jobs)
            self._restarted += _restarted(pending)
            jobs = _beyond_a_trial(jobs, pending) if self._is_trial else jobs
            _run(optimizer, jobs, self._norm, pending)
            return True

        _undoably(self._optimizer, update)

    def finish(self) -> None:
        if self._averages is not None:
            with torch.no_grad():
                _step_averages.move(self._optimizer, self._averages, self._decay)
        if self._counts:
            _rounding.advance(self._optimizer, self._is_trial)
        if (self._is_first or self._restarted) and not self._is_trial:
            _rounding.renew(self._optimizer, self._restarted)
            _rounding.note_seeds(self._optimizer)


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
    if is_joint or pending.rows:
        _run_in_turns([jobs] if is_joint else [[job] for job in jobs], is_joint, pending)
    else:
        for update, (lists, options) in jobs:
            update(*lists, **options) if compiling else update._run(lists, options)
    for key, own in copies.items():
        for group in optimizer.param_groups if own else ():
            # A CUDA graph reads the tensor that was there when it captured.
            stays = cuda.is_on_device(group[key])
            group[key] = group[key].copy_(own[0]) if stays else own[0].clone()


@never_compiled
def _run_in_turns(turns: list[list[Job]], is_joint: bool, pending: Pending) -> None:
    """A turn's sparse rows are copied only now, as an earlier turn may have written them."""
    for jobs in turns:
        touched = [x for _, (lists, _) in jobs for x in pending.rows.get(id(lists[0][0]), ())]
        for rows in touched:
            rows.fetch()
        if is_joint:
            run_together([update._call(*batch, draws=True) for update, batch in jobs])
        else:
            jobs[0][0]._run(*jobs[0][1])
        for rows in touched:
            rows.put_back()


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


def _beyond_a_trial(jobs: list[Job], pending: Pending) -> list[Job]:
    """A trial that has made state is done, and counts as no step. But a rule that takes `first`
    would have no other chance to see it."""
    return [job for job in jobs if not pending.added or "first" in job[1][1]]
