"""One step of a `FusedOptimizer`, all at once or a few parameters at a time."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.private_torch import set_grad_enabled, version_of
from .._ops.api import FUNCTIONS
from ._collect import Added, Batch, as_real, batches_of, part_of, seed_for
from ._ema import Work
from ._options import Group
from ._ranks import norm_over
from ._reading import ENTRIES

if TYPE_CHECKING:
    from ._base import FusedOptimizer


def step(optimizer: "FusedOptimizer") -> None:
    _undoably(optimizer, _update)


def _undoably(optimizer: "FusedOptimizer", update: Callable[[Any, Added], bool]) -> None:
    was_enabled = torch.is_grad_enabled()
    added: Added = []
    stepped = False
    try:
        set_grad_enabled(bool(optimizer.defaults.get("differentiable")))
        stepped = update(optimizer, added)
    finally:
        set_grad_enabled(was_enabled)
        # A step that did not happen leaves no trace. Ctrl-C may come after some parameters were
        # written, and those keep their new state.
        for param, key, version in () if stepped else added:
            if version_of(param) == version:
                del optimizer.state[param][key]
                if not optimizer.state[param]:
                    del optimizer.state[param]


def _update(optimizer: "FusedOptimizer", added: Added) -> bool:
    ema, groups = optimizer._ema, optimizer.param_groups
    batches = batches_of(optimizer, groups, added)
    draws = optimizer.rounding == "stochastic"
    for _, options in batches:
        draws = draws or "rounding.key" in options
    is_trial = (ema is not None or draws) and not is_dynamo_compiling() and is_a_trial(groups)
    if ema is not None and not is_trial:
        batches, rest = _with_averages(batches, ema._share(optimizer), ema._decay)
    norm = None
    if needs_norm(optimizer):
        norm = norm_of(optimizer, batches[0][0][1] if len(batches) == 1 else gradients(groups))
        if optimizer.skip_nonfinite and not norm.isfinite():
            optimizer._grad_norm[0] = norm
            return False
    _run(optimizer, batches, norm)
    if norm is not None:
        optimizer._grad_norm[0] = norm
    if ema is not None and not is_trial:
        set_grad_enabled(False)
        rest.run(ema._decay)
    if draws:
        _advance_rounding(optimizer, is_trial)
    return True


class Parts:
    """A step that is given its parameters in turn, and gets the bits of one taken at once."""

    def __init__(
        self,
        optimizer: "FusedOptimizer",
        averages: Work | None,
        decay: float,
        norm: Tensor | None = None,
        is_trial: bool = False,
    ) -> None:
        self._optimizer, self._norm, self._is_trial = optimizer, norm, is_trial
        self._averages, self._decay = averages, decay
        self._params = [(p, at) for at, g in enumerate(optimizer.param_groups) for p in g["params"]]
        self._places: dict[int, list[int]] = {}  # a group may list a parameter twice
        for place, (param, _) in enumerate(self._params):
            self._places.setdefault(id(param), []).append(place)

    def take(self, params: Sequence[Tensor]) -> None:
        places = sorted(place for param in params for place in self._places[id(param)])
        members: dict[int, list[Tensor]] = {}
        for param, at in map(self._params.__getitem__, places):
            members.setdefault(at, []).append(param)

        def update(optimizer: "FusedOptimizer", added: Added) -> bool:
            groups = [optimizer.param_groups[at] | {"params": own} for at, own in members.items()]
            batches = batches_of(optimizer, groups, added)
            for _, options in batches:
                if ENTRIES in options:
                    options[ENTRIES] = [places[at] for at in options[ENTRIES]]
            if self._averages is not None:
                batches, self._averages = _with_averages(batches, self._averages, self._decay)
            _run(optimizer, batches, self._norm)
            return True

        _undoably(self._optimizer, update)

    def finish(self) -> None:
        if self._averages is not None:
            with torch.no_grad():
                self._averages.run(self._decay)
        _advance_rounding(self._optimizer, self._is_trial)


def _with_averages(batches: list[Batch], work: Work, decay: float) -> tuple[list[Batch], Work]:
    """The batches with the averages that can move in their passes, and the work that is left."""
    whole: list[Batch] = []
    for batch in batches:
        if batch[0][3] is None:
            whole.append(batch)
            continue
        # Only the pass sees master weights, so those with an average get one to themselves.
        ids = {id(value) for value in work.values}
        for has_one in (True, False):
            if own := [at for at, x in enumerate(batch[0][0]) if (id(x) in ids) == has_one]:
                whole.append(batch if len(own) == len(batch[0][0]) else part_of(batch, own))
    shares, rest = work.divided([lists[0] for lists, _ in whole])
    for at, share in enumerate(shares):
        lists, options = whole[at]
        whole[at], options["ema.decay"] = ((*lists[:2], share, *lists[3:]), options), decay
    return whole, rest


def _run(optimizer: "FusedOptimizer", batches: list[Batch], norm: Tensor | None) -> None:
    for _, options in batches if optimizer.max_grad_norm is not None else ():
        options["clip.norm"], options["clip.bound"] = norm, optimizer.max_grad_norm
    update: Any = optimizer._rule.update
    if is_dynamo_compiling():
        for lists, options in batches:
            update(*lists, **options)
        return
    for lists, options in batches[1:]:
        update._check(lists, options)
    for lists, options in batches:
        update._run(lists, options)


def gradients(groups: list[Group]) -> list[Tensor]:
    """In the order of the parameters, so that their norm does not depend on how they batch."""
    grads = [p.grad for group in groups for p in group["params"] if p.grad is not None]
    return [
        x
        if x.layout == torch.strided and not x.is_complex()
        else as_real(x.to_dense().resolve_conj())
        for x in grads
    ]


def needs_norm(optimizer: "FusedOptimizer") -> bool:
    clips = optimizer.max_grad_norm is not None
    return clips or optimizer.skip_nonfinite or optimizer.grad_norm_group is not None


def norm_of(optimizer: "FusedOptimizer", grads: Sequence[Tensor], like: Any = None) -> Tensor:
    """`like` has the groups whose device the ranks talk on."""
    norm = FUNCTIONS["total_norm"](grads)
    if optimizer.grad_norm_group is None:
        return norm
    params = [p for group in (like or optimizer).param_groups for p in group["params"][:1]]
    return norm_over(optimizer.grad_norm_group, norm, params[0].device if params else None)


def is_a_trial(groups: list[Group]) -> bool:
    """`torch.distributed.checkpoint` has state made by a step with no rate and no gradient."""
    for group in groups:
        lr = group.get("lr")
        if (type(lr) is not float and isinstance(lr, Tensor) and not lr.is_cpu) or lr != 0:
            return False
    grads = gradients(groups)
    return bool(grads) and not FUNCTIONS["total_norm"](grads)


def _advance_rounding(optimizer: "FusedOptimizer", is_trial: bool) -> None:
    """In the groups, the seed and the count travel through any optimiser's state dict."""
    # A trial makes the template that a checkpoint is loaded into, and PyTorch's have no such keys.
    if is_trial:
        ours = (kind for kind in type(optimizer).__mro__ if kind.__module__ == __package__)
        if hasattr(torch.optim, next(ours).__name__):
            return
    for group in optimizer.param_groups:
        if optimizer._keyword(group, "rounding") == "stochastic":
            if "rounding_seed" not in group:
                group["rounding_seed"] = seed_for(optimizer, group)
            group["rounding_step"] = group.get("rounding_step", 0) + (not is_trial)
