"""One step of a `FusedOptimizer`: from its groups to calls of its fused update."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.native import native
from .._core.private_torch import set_grad_enabled, version_of
from .._ops.api import FUNCTIONS
from . import _storage
from ._formats import COUNT, LOW, MASTER_BITS, MASTER_DTYPE, MASTERED, PACKED_KEYS
from ._options import Group, plain
from ._ranks import norm_over
from ._reading import ENTRIES, STATE_KEYS, learn
from ._rounding import GOLDEN

if TYPE_CHECKING:
    from ._base import FusedOptimizer

# The lists and scalars for one call of `Rule.update`. Its first lists are `param`, `grad`, `ema`
# and the master bits.
Batch = tuple[tuple[Any, ...], dict[str, Any]]
Added = list[tuple[Tensor, str, int | None]]  # state that a step made, and its parameter's version

_PLAIN = frozenset((float, int, bool, type(None)))  # far quicker to rule out than `isinstance`
_MOST_READINGS = 64
_NAMES = "option.names"  # so that a reading fits no group with further options


def step(optimizer: "FusedOptimizer") -> None:
    was_enabled = torch.is_grad_enabled()
    added: Added = []
    stepped = False
    try:
        set_grad_enabled(bool(optimizer.defaults.get("differentiable")))
        stepped = _update(optimizer, added)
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
    compiling, ema = is_dynamo_compiling(), optimizer._ema
    batches = None if compiling else _collect(optimizer)
    if batches is None:
        batches = _collect_slowly(optimizer, added)
    draws = optimizer.rounding == "stochastic"
    for _, options in batches:
        draws = draws or "rounding.key" in options
    is_trial = (ema is not None or draws) and not compiling and _is_trial(optimizer, batches)
    if ema is not None and not is_trial:
        shares, rest = ema._divide(optimizer, [lists[0] for lists, _ in batches])
        for at, share in enumerate(shares):
            lists, options = batches[at]
            batches[at], options["ema.decay"] = (
                ((*lists[:2], share, *lists[3:]), options),
                ema._decay,
            )

    norm, clips = None, optimizer.max_grad_norm is not None
    if clips or optimizer.skip_nonfinite or optimizer.grad_norm_group is not None:
        norm = _norm(optimizer, batches)
        if optimizer.skip_nonfinite and not norm.isfinite():
            optimizer._grad_norm[0] = norm
            return False
        for _, options in batches if clips else ():
            options["clip.norm"], options["clip.bound"] = norm, optimizer.max_grad_norm

    update: Any = optimizer._rule.update
    if len(batches) > 1 and not compiling:
        for lists, options in batches[1:]:
            update._check(lists, options)
    for lists, options in batches:
        if compiling:
            update(*lists, **options)
        else:
            update._run(lists, options)
    if norm is not None:
        optimizer._grad_norm[0] = norm
    if ema is not None and not is_trial:
        set_grad_enabled(False)
        rest.run(ema._decay)
    if draws:
        _advance_rounding(optimizer, is_trial)
    return True


def _options(optimizer: "FusedOptimizer", group: Group) -> Group:
    """The update's keywords for one group, as far as they follow from the group alone."""
    keywords, options = optimizer._rule.keywords, optimizer.options(group)
    for key, value in options.items():
        if type(value) not in _PLAIN:
            is_vector = isinstance(value, Tensor) and value.dim()
            options[key] = value.reshape(()) if is_vector else plain(value)
    if "maximize" not in keywords and group.get("maximize"):
        options["grad.negated"] = True
    if optimizer._keyword(group, "rounding") == "stochastic":
        options["rounding.key"] = _seed_for(optimizer, group)
        options["rounding.count"] = group.get("rounding_step", 0)
    if packed := _storage.packed_keys(optimizer, group):
        options[PACKED_KEYS] = " ".join(packed)
    return options


def _flattened(optimizer: "FusedOptimizer", group: Group) -> Group:
    """All that `native.collect` needs to know about a group."""
    options = _options(optimizer, group)
    if "first" in optimizer._rule.keywords:
        options.setdefault("first", 0)
    if "rounding.key" in options:
        options[ENTRIES] = None
    if (bits := optimizer._keyword(group, "master_bits")) is not None:
        options[MASTER_BITS] = f"{bits:d}"
    keys = (*optimizer.state_keys(group), *_storage.own_keys(optimizer, group, mastered=False))
    return options | {STATE_KEYS: " ".join(keys)}


def _collect(optimizer: "FusedOptimizer") -> list[Batch] | None:
    """One native call for all groups, which joins those that run the same graph. None for rare
    cases: new or old-style state, complex or sparse tensors, a list as an option."""
    groups, kind = (
        optimizer.param_groups,
        (optimizer.rounding, optimizer.master_bits, optimizer.state_dtype),
    )
    readings = optimizer._readings.setdefault(kind, [])
    while optimizer._reads_plainly:
        found = native.collect(optimizer.state, groups, readings)
        if not isinstance(found, dict):
            return found
        if optimizer._keyword(found, "rounding") == "stochastic" and "rounding_seed" not in found:
            break  # its seed is yet to be computed
        reading = learn(optimizer._rule, found, lambda group: _flattened(optimizer, group))
        if reading is None or len(readings) == _MOST_READINGS:
            optimizer._reads_plainly = False
        else:
            readings.append(reading)

    # A subclass may compute its options in any way, so the engine gets the results as groups.
    groups, readings = [], optimizer._readings.setdefault(None, [])
    for group in optimizer.param_groups:
        options = _flattened(optimizer, group)
        groups.append(options | {"params": group["params"], _NAMES: " ".join(options)})
    while isinstance(found := native.collect(optimizer.state, groups, readings), dict):
        reading = learn(
            optimizer._rule, found, lambda g: {key: g[key] for key in g[_NAMES].split()}
        )
        if reading is None:
            return None
        readings[:] = [*readings[-len(groups) - _MOST_READINGS :], reading]
    return found


def _collect_slowly(optimizer: "FusedOptimizer", added: Added) -> list[Batch]:
    batches, offset = [], 0
    for group in optimizer.param_groups:
        options = _options(optimizer, group)
        parts: dict[torch.dtype | None, list[int]] = {dtype: [] for dtype in (*MASTERED, None)}
        for at, param in enumerate(group["params"]):
            if param.grad is not None:
                parts[_storage.master_dtype(optimizer, param, group)].append(at)
        for dtype, entries in parts.items():
            if entries:
                lists, own = _batch(optimizer, group, entries, dtype, dict(options), added)
                if "rounding.key" in options:
                    own[ENTRIES] = [offset + at for at in entries]
                batches.append((lists, own))
        offset += len(group["params"])
    return batches


def _batch(
    optimizer: "FusedOptimizer",
    group: Group,
    entries: list[int],
    master_dtype: torch.dtype | None,
    options: Group,
    added: Added,
) -> Batch:
    rule, mastered = optimizer._rule, master_dtype is not None
    keys = (*optimizer.state_keys(group), *_storage.own_keys(optimizer, group, mastered))
    rows = [_row(optimizer, group, at, keys, added) for at in entries]
    first, params, grads, *columns = [[row[k] for row in rows] for k in range(len(rows[0]))]
    state = dict(zip(keys, columns, strict=True))
    lists = (params, grads, None, *[state.pop(key, None) for key in (LOW, *rule.tensors)])
    if "first" in rule.keywords and "first" not in options:
        options["first"] = first
    if mastered:
        options[MASTER_BITS] = str(optimizer._keyword(group, "master_bits"))
        options[MASTER_DTYPE] = master_dtype
    return lists, options | state


def _row(
    optimizer: "FusedOptimizer", group: Group, index: int, keys: tuple[str, ...], added: Added
) -> list[Any]:
    """Whether a parameter's state is new; the parameter, its gradient and its state."""
    name, param = type(optimizer).__name__, group["params"][index]
    grad = param.grad
    if grad.layout != torch.strided:
        if not optimizer.accepts_sparse:
            raise RuntimeError(
                f"foreach.{name}: params[{index}] has a sparse gradient, "
                f"and {name} does not support sparse gradients"
            )
        grad = grad.to_dense()
    state = optimizer.state[param] if keys else {}
    ruled = [key for key in keys if key not in (COUNT, LOW)]
    missing = [key for key in ruled if state.get(key) is None]
    lost = [key for key in missing if key not in optimizer._optional_state]
    if lost and len(missing) < len(ruled):
        raise RuntimeError(
            f"foreach.{name}: the state of params[{index}] lacks {lost[0]!r}; "
            "to start it afresh, clear all of it"
        )
    for key in keys:
        if state.get(key) is None:
            entry = param, key, version_of(param)
            state[key] = _storage.new_state(optimizer, key, param, group)
            added.append(entry)
        elif not isinstance(state[key], Tensor):
            state[key] = optimizer.initial_state(key, param, group).fill_(state[key])
    if LOW in keys and state[LOW].dtype != _storage.low_dtype(optimizer, group):
        raise RuntimeError(
            f"foreach.{name}: master_bits has changed since params[{index}] got its state; "
            "to convert it, call load_state_dict(state_dict())"
        )
    tensors = [param, grad.resolve_conj(), *[state[key] for key in keys]]
    return [1 if missing else 0, *[torch.view_as_real(x) if x.is_complex() else x for x in tensors]]


def _gradients(batches: list[Batch]) -> Any:
    return batches[0][0][1] if len(batches) == 1 else [g for lists, _ in batches for g in lists[1]]


def _norm(optimizer: "FusedOptimizer", batches: list[Batch]) -> Tensor:
    norm = FUNCTIONS["total_norm"](_gradients(batches))
    if optimizer.grad_norm_group is None:
        return norm
    params = [param for group in optimizer.param_groups for param in group["params"][:1]]
    return norm_over(optimizer.grad_norm_group, norm, params[0].device if params else None)


def _is_trial(optimizer: "FusedOptimizer", batches: list[Batch]) -> bool:
    """`torch.distributed.checkpoint` has state made by a step with no rate and no gradient."""
    for group in optimizer.param_groups:
        lr = group.get("lr")
        if (type(lr) is not float and isinstance(lr, Tensor) and not lr.is_cpu) or lr != 0:
            return False
    return bool(batches) and not FUNCTIONS["total_norm"](_gradients(batches))


def _seed_for(optimizer: "FusedOptimizer", group: Group) -> int:
    """A group that is added to a resumed run takes the seed that the run was saved with."""
    if "rounding_seed" in group:
        return group["rounding_seed"]
    if group.get("seed") is not None and "seed" not in optimizer._rule.keywords:
        return group["seed"] * GOLDEN % 2**62
    for other in optimizer.param_groups:
        if "rounding_seed" in other and other.get("seed") is None:
            return other["rounding_seed"]
    return optimizer.seed * GOLDEN % 2**62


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
                group["rounding_seed"] = _seed_for(optimizer, group)
            group["rounding_step"] = group.get("rounding_step", 0) + (not is_trial)
