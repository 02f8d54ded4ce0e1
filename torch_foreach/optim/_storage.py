"""Which format each tensor of an optimiser is kept in, and the way into it and out again."""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.native import native
from .._eager.packing import BLOCK, BLOCK_BYTES
from .._ops.api import FUNCTIONS
from .._ops.routines.creation import empty_like
from .._tracing.fuse import kernel
from . import _safe_state
from ._formats import (
    COUNT,
    LOW,
    LOW_DTYPES,
    MASTER_BITS,
    MASTER_DTYPE,
    MASTERED,
    PACKED_KEYS,
    formatted,
)
from ._options import Group
from ._update import is_built_in

if TYPE_CHECKING:
    from ._base import FusedOptimizer

VERSION_KEY, VERSION = "format_version", 1  # in each group that has a format
LEAST_PACKED = 4096  # smaller tensors, such as biases and norms, save little and are sensitive

Zeros = dict[str, dict[int, Tensor]]  # by key, and then by the identity of the parameter


def has_format(optimizer: "FusedOptimizer", group: Group) -> bool:
    return is_8bit(optimizer, group) or optimizer._keyword(group, "master_bits") is not None


def is_8bit(optimizer: "FusedOptimizer", group: Group) -> bool:
    return optimizer._keyword(group, "state_dtype") == "8bit"


def packed_keys(optimizer: "FusedOptimizer", group: Group) -> list[str]:
    """The state that a large parameter of this group keeps in 8 bits."""
    if not is_8bit(optimizer, group):
        return []
    tensors, wide = optimizer._rule.tensors, optimizer._wide_keys(group)
    return [key for key in optimizer.state_keys(group) if key in tensors and key not in wide]


def master_dtype(optimizer: "FusedOptimizer", param: Tensor, group: Group) -> torch.dtype | None:
    """The parameter's dtype, if it keeps master bits."""
    keeps = param.dtype in MASTERED and optimizer._keyword(group, "master_bits") is not None
    return param.dtype if keeps else None


def low_dtype(optimizer: "FusedOptimizer", group: Group) -> torch.dtype:
    return LOW_DTYPES[optimizer._keyword(group, "master_bits")]


def keys_of(optimizer: "FusedOptimizer", group: Group, mastered: bool) -> tuple[str, ...]:
    """The rule's state, and then what the formats add."""
    count = (COUNT,) if packed_keys(optimizer, group) else ()
    return (*optimizer.state_keys(group), *count, *((LOW,) if mastered else ()))


def blocks_shape(shape: Any) -> tuple[int, ...]:
    """It keeps the leading dimensions that no block straddles, so those can be sharded."""
    kept = max([0, *[at for at in range(len(shape)) if math.prod(shape[at:]) % BLOCK == 0]])
    return (*shape[:kept], -(-math.prod(shape[kept:]) // BLOCK), BLOCK_BYTES)


def _shards_between_blocks(param: Any) -> bool:
    """For any number of ranks, if it is sharded by rows as FSDP2 does."""
    kept, ways = len(blocks_shape(param.shape)) - 2, 1
    for at, placement in enumerate(getattr(param, "placements", ())):
        if placement.is_replicate() or placement.dim < kept:
            continue
        ways *= param.device_mesh.size(at)
        if not 0 < placement.dim == param.dim() - 1 or param.shape[-1] % (BLOCK * ways):
            return False
    return True


def suits_blocks(optimizer: "FusedOptimizer", param: Tensor, group: Group) -> bool:
    is_large = param.numel() >= LEAST_PACKED and param.is_floating_point()
    if not optimizer._equals_dense_step and optimizer.steps_rows(group):
        is_large = is_large and len(blocks_shape(param.shape)) > 2  # rows must be whole blocks
    return is_large and _shards_between_blocks(param)


def holds_blocks(state: Any, param: Tensor) -> bool:
    is_bytes = isinstance(state, Tensor) and state.dtype == torch.uint8
    return is_bytes and state.shape != param.shape and state.shape[-1:] == (BLOCK_BYTES,)


def _empty_like(like: Tensor, dtype: torch.dtype | None) -> Tensor:
    made: Any = empty_like([like], dtype=dtype)  # ours asks for huge pages
    return made[0]


def zeros_like(like: Tensor, dtype: torch.dtype | None) -> Tensor:
    if is_dynamo_compiling() or not native.are_plain(like):
        return torch.zeros_like(like, dtype=dtype)
    return _empty_like(like, dtype).zero_()


def _reshaped(x: Any, shape: tuple[int, ...], make: Callable[[Tensor], Tensor]) -> Tensor:
    """What `make` gives for a tensor, or for each shard of a DTensor. `shape` is that of all."""
    if not hasattr(x, "placements"):
        return make(x)
    stride = tuple([math.prod(shape[at + 1 :]) for at in range(len(shape))])
    shard, layout = make(x.detach().to_local()).contiguous(), (x.device_mesh, x.placements)
    return type(x.detach()).from_local(shard, *layout, shape=torch.Size(shape), stride=stride)


def _zero_blocks(param: Tensor) -> Tensor:
    shape = blocks_shape(param.shape)
    kept = len(shape) - 2

    def make(x: Tensor) -> Tensor:
        sizes = (*x.shape[:kept], -(-math.prod(x.shape[kept:]) // BLOCK), BLOCK_BYTES)
        return zeros_like(x.new_zeros(()).expand(sizes), torch.uint8)

    return _reshaped(param, shape, make)


def _as_bytes(low: Tensor) -> Tensor:
    """A view of int16 master bits for a checkpoint, as neither Gloo nor NCCL can send int16."""
    return _reshaped(low, (*low.shape, 2), lambda x: x.unsqueeze(-1).view(torch.uint8))


def _from_bytes(pairs: Tensor) -> Tensor:
    def make(x: Tensor) -> Tensor:
        is_viewable = x.stride(-1) == 1 and not any(
            n % 2 for n in (x.storage_offset(), *x.stride()[:-1])
        )
        own = x if is_viewable else x.clone(memory_format=torch.contiguous_format)
        return own.view(torch.int16).squeeze(-1)

    return _reshaped(pairs, tuple(pairs.shape[:-1]), make)


def low_as_integers(low: Tensor, param: Tensor) -> Tensor:
    """Master bits as a step takes them, from a state dict's form. Any float holds a byte."""
    if low.shape == (*param.shape, 2) and (low.dtype == torch.uint8 or low.is_floating_point()):
        return _from_bytes(low.to(torch.uint8))
    return low.to(torch.int8) if low.is_floating_point() else low


def with_low_as_bytes(state: Any) -> Any:
    is_int16 = isinstance(state, dict) and getattr(state.get(LOW), "dtype", None) == torch.int16
    return state | {LOW: _as_bytes(state[LOW])} if is_int16 else state


def _copy(values: Any, state: Any, **_: Any) -> None:
    state.copy_(values)


def _fill(like: Any, state: Any, *, value: Any, **_: Any) -> None:
    state.fill_(value)


def _read(param: Any, master_low: Any, state: Any, **_: Any) -> Any:
    return (param if state is None else state).to(torch.float32, copy=True)


_COPY, _FILL, _READ = (kernel(function, formatted) for function in (_copy, _fill, _read))
_TO_NEAREST = {PACKED_KEYS: "state", COUNT: 0}


def packed(values: Tensor, param: Tensor) -> Tensor:
    """`values` has the parameter's shape, or is one number for all of it."""
    blocks = _zero_blocks(param)
    with torch.no_grad():
        if values.dim():
            _COPY([values], [blocks], **_TO_NEAREST)
        else:
            _FILL([param], [blocks], value=values, **_TO_NEAREST)
    return blocks


def unpacked(blocks: Tensor, param: Tensor) -> Tensor:
    with torch.no_grad():
        return _READ([param], None, [blocks], **{PACKED_KEYS: "state"})[0]


def master_variant(param: Tensor, low: Tensor) -> dict[str, Any]:
    return {MASTER_DTYPE: param.dtype, MASTER_BITS: str(16 + 8 * low.itemsize)}


def low_bits(optimizer: "FusedOptimizer", param: Tensor, group: Group) -> Tensor | None:
    low = optimizer.state.get(param, {}).get(LOW)
    keeps = low is not None and master_dtype(optimizer, param, group)
    return low_as_integers(low, param) if keeps else None


def master_weight(param: Tensor, low: Tensor | None) -> Tensor:
    if low is None:
        return param.detach().to(torch.float32, copy=True)
    with torch.no_grad():
        return _READ([param], [low], None, **master_variant(param, low))[0]


def _is_uniform(optimizer: "FusedOptimizer", key: str, group: Group) -> bool:
    """Whether one element of the parameter can stand for all, in `initial_state`."""
    is_full_size = key in optimizer._rule.tensors and key not in optimizer._small_keys(group)
    return is_full_size and is_built_in(type(optimizer).initial_state)


def model_of(optimizer: "FusedOptimizer", key: str, param: Tensor, group: Group) -> Tensor:
    """`initial_state`, for its dtype and shape. Ours are asked for one element, to save memory."""
    if not _is_uniform(optimizer, key, group):
        return optimizer.initial_state(key, param, group)
    one = torch.zeros((), dtype=param.dtype, device=param.device)
    return optimizer.initial_state(key, one, group).expand(param.shape)


def packs(
    optimizer: "FusedOptimizer", key: str, param: Tensor, group: Group, model: Tensor
) -> bool:
    is_usual = model.is_floating_point() and model.shape == param.shape
    keys = packed_keys(optimizer, group)
    if not (is_usual and key in keys and suits_blocks(optimizer, param, group)):
        return False
    is_known = optimizer._rule.is_built_in and len(keys) == 1  # which is then no quotient
    own = group | {"params": [param]}
    return is_known or key not in _safe_state.unpackable(optimizer, own, param.dim())


def zeros_for(
    optimizer: "FusedOptimizer", groups: list[Group], is_wanted: Callable[[Tensor], bool]
) -> Zeros:
    """The missing state that starts as zeros, cleared a list at a time. Such a call is shared out
    as the step is, so each page is first touched, and so placed, by the thread that will use it."""
    if is_dynamo_compiling():
        return {}
    zeros: Zeros = {}
    for group in groups:
        for param in filter(is_wanted, group["params"]):
            if type(param) not in (Tensor, torch.nn.Parameter):
                continue
            mastered, state = master_dtype(optimizer, param, group), optimizer.state.get(param, {})
            for key in keys_of(optimizer, group, mastered is not None):
                if state.get(key) is None and native.are_plain(param):
                    model = _zero_model(optimizer, key, param, group)
                    if model is not None:
                        zeros.setdefault(key, {})[id(param)] = _empty_like(model[0], model[1])
    for tensors in zeros.values():
        FUNCTIONS["zero_"](list(tensors.values()))
    return zeros


def _zero_model(
    optimizer: "FusedOptimizer", key: str, param: Tensor, group: Group
) -> tuple[Tensor, torch.dtype] | None:
    """A tensor with the layout of this state, and its dtype, if it is known to start as zeros."""
    if key == LOW:
        return param, low_dtype(optimizer, group)
    if not _is_uniform(optimizer, key, group):
        return None
    start = optimizer.initial_state(key, param.new_ones(()), group)  # a copy of it is not zero
    if start:
        return None
    if packs(optimizer, key, param, group, start.expand(param.shape)):
        return start.expand(blocks_shape(param.shape)), torch.uint8
    return param, start.dtype


def new_state(
    optimizer: "FusedOptimizer", key: str, param: Tensor, group: Group, zeros: Zeros | None = None
) -> Tensor:
    """`initial_state` in its format."""
    if zeros and id(param) in zeros.get(key, ()):
        return zeros[key].pop(id(param))
    if key == COUNT:
        return torch.zeros((), dtype=torch.int64, device="cpu")
    if key == LOW:
        return zeros_like(param, low_dtype(optimizer, group))
    if key not in packed_keys(optimizer, group) or not suits_blocks(optimizer, param, group):
        return optimizer.initial_state(key, param, group)
    model = model_of(optimizer, key, param, group)
    if not packs(optimizer, key, param, group, model):
        return model
    is_constant = is_built_in(type(optimizer).initial_state)
    return packed(model[(0,) * model.dim()] if is_constant else model, param)


def check_group(optimizer: "FusedOptimizer", label: str, group: Group, params: Any) -> None:
    """Raises if the group's format cannot apply."""
    version = group.get(VERSION_KEY, VERSION) if optimizer._is_common(VERSION_KEY) else VERSION
    if type(version) is not int or version != VERSION:
        raise ValueError(
            f"{label} {VERSION_KEY} is {version!r}, and this release knows only {VERSION}; upgrade "
            "torch_foreach, or save it again with state_dict(plain=True) where it was written"
        )
    if has_format(optimizer, group) and optimizer.defaults.get("differentiable"):
        raise ValueError(f"{label} master_bits and 8-bit state cannot be differentiable")
    if optimizer._keyword(group, "master_bits") is not None:
        for param in params:
            if param.itemsize < 4 and param.dtype not in MASTERED:
                raise ValueError(
                    f"{label} master_bits is for bfloat16 and float16, not {param.dtype}"
                )


def without_effect(optimizer: "FusedOptimizer", group: Group) -> Iterable[str]:
    params = group["params"]
    if group.get("master_bits") and optimizer._is_common("master_bits"):
        yield from without_master(params)
    if is_8bit(optimizer, group) and not (packed_keys(optimizer, group) or optimizer.other_rules):
        yield 'state_dtype="8bit" has no effect, as the rule has no state that may be narrow'
    odd = [x for x in params if x.dim() > 1 and x.numel() >= LEAST_PACKED]
    if odd := [x for x in odd if is_8bit(optimizer, group) and not _shards_between_blocks(x)]:
        yield (
            f"{len(odd)} sharded parameters, such as one of shape {tuple(odd[0].shape)}, keep "
            f"float32 state, as their rows are not whole blocks of {BLOCK}"
        )


def without_master(params: list[Tensor]) -> Iterable[str]:
    if params and not any(param.dtype in MASTERED for param in params):
        yield "master_bits has no effect, as no parameter is bfloat16 or float16"
