"""State dicts: what goes into one, and the checks and conversions before one is loaded."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _mending, _parcel, _rounding, _storage
from ._formats import COUNT, LOW
from ._options import GROUP_KEYWORDS, OPTIMIZER_KEYWORDS, Group, check_keywords, plain

if TYPE_CHECKING:
    from ._base import FusedOptimizer

# In float16, PyTorch's divisors underflow while their numerators do not. A zero there is taken as
# the most that it can have been.
_DIVISORS = (
    "exp_avg_sq",
    "max_exp_avg_sq",
    "exp_inf",
    "square_avg",
    "sum",
    "row_var",
    "col_var",
    "variance",
)
_FLOAT16_ZERO = 2.0**-25


def for_saving(optimizer: "FusedOptimizer", state_dict: dict[str, Any], as_floats: bool) -> None:
    """Makes it whole, and such that `torch.load` takes it with `weights_only=True`."""
    _mending.mend_all(optimizer)
    state = _parcel.drop(state_dict)["state"]
    for group, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        saved.update({key: plain(value) for key, value in saved.items()})
        if "rounding_step" in saved:
            saved["rounding_step"] = int(saved["rounding_step"])  # from the device, if it is there
        # torch.distributed.checkpoint reads a number into a tensor's place, but not the reverse.
        for key in () if optimizer._is_template[0] else optimizer.shared_state:
            saved[key] = float(saved[key])
        for key in filter(optimizer._is_common, OPTIMIZER_KEYWORDS):
            if not isinstance(saved.get(key), (int, float, type(None))):
                del saved[key]
        for param, index in zip(group["params"], saved["params"], strict=True):
            own = state.get(index, {})
            if _has_stepped(own) and (late := _late_state(optimizer, param, group, own)):
                state[index] = own | late
            if LOW in own:
                state[index] = _storage.with_low_as_bytes(state[index])
            if as_floats and index in state:
                state[index] = _as_floats(state[index], param)
                if not state[index]:
                    del state[index]
        if as_floats:
            if _storage.is_8bit(optimizer, saved):
                saved.pop("state_dtype", None)
            for key in filter(optimizer._is_common, ("master_bits", _storage.VERSION_KEY)):
                saved.pop(key, None)
        elif _storage.has_format(optimizer, group):
            saved[_storage.VERSION_KEY] = _storage.VERSION


def _late_state(
    optimizer: "FusedOptimizer", param: Tensor, group: Group, own: Mapping[str, Any]
) -> dict[str, Tensor]:
    """An option may have been turned on since the parameter's last step."""
    with optimizer._using(optimizer.rule_for(param, group)):
        keys = [key for key in optimizer.state_keys(group) if key in optimizer._optional_state]
        return {k: _storage.new_state(optimizer, k, param, group) for k in keys if k not in own}


def share_state(optimizer: "FusedOptimizer", group: Group, source: Group) -> None:
    """Gives the group tensors of its own for the shared state, which starts as an option, or 0."""
    for key in optimizer.shared_state:
        group[key] = torch.tensor(float(source.get(key, 0)), dtype=torch.float64, device="cpu")


def _has_stepped(state: Mapping[str, Any]) -> bool:
    return any(value is not None for key, value in state.items() if key not in (COUNT, LOW))


def _as_floats(state: dict[str, Any], param: Tensor) -> dict[str, Any]:
    return {
        key: _storage.unpacked(x, param) if _storage.holds_blocks(x, param) else x
        for key, x in state.items()
        if key not in (COUNT, LOW)
    }


def for_loading(optimizer: "FusedOptimizer", state_dict: dict[str, Any]) -> dict[str, Any]:
    """The same with its state keyed by the parameters themselves, which PyTorch's loader takes as
    it is. It would otherwise cast every tensor, counts too, to its parameter's dtype."""
    where = f"foreach.{type(optimizer).__name__}: in the state dict,"
    state, groups = state_dict.get("state"), state_dict.get("param_groups")
    if not isinstance(state, Mapping) or not isinstance(groups, (list, tuple)):
        raise ValueError(f"{where} 'state' must be a dict and 'param_groups' a list")
    sizes = [len(g["params"]) if isinstance(g, Mapping) and "params" in g else None for g in groups]
    if sizes != (own := [len(group["params"]) for group in optimizer.param_groups]):
        raise ValueError(
            f"{where} the parameter groups have sizes {sizes}, and the optimiser's have {own}"
        )
    indices = {index for group in groups for index in group["params"]}
    as_text: dict[Any, Any] = {str(x): x for x in indices if x not in state}  # as JSON has keys
    state = {as_text.get(k, k) if isinstance(k, (str, int)) else k: x for k, x in state.items()}
    loaded = {key: value for key, value in state.items() if key not in indices}
    tensors = {key for rule in optimizer._rules.values() for key in rule.tensors}
    for key, value in loaded.items():
        if type(key) is int or (isinstance(value, Mapping) and tensors & value.keys()):
            which = "a tensor" if isinstance(key, Tensor) else f"parameter {key!r}"
            raise ValueError(f"{where} there is state for {which}, which is in no group")

    loaded_groups = []
    for at, (group, saved) in enumerate(zip(optimizer.param_groups, groups, strict=True)):
        saved = _group(optimizer, f"{where} param_groups[{at}]", group, saved)
        names = group.get("param_names") or saved["params"]
        for param, index, name in zip(group["params"], saved["params"], names, strict=True):
            if index in state:
                label, now = f"{where} parameter {name!r}", saved | {"params": group["params"]}
                with optimizer._using(optimizer.rule_for(param, now)), torch.inference_mode(False):
                    loaded[param] = _state(optimizer, label, param, now, state[index])
        with torch.inference_mode(False):
            share_state(optimizer, saved, saved)
        if _storage.has_format(optimizer, saved):
            saved[_storage.VERSION_KEY] = _storage.VERSION
        elif optimizer._is_common(_storage.VERSION_KEY):
            saved.pop(_storage.VERSION_KEY, None)
        loaded_groups.append(saved)
    for group, saved in zip(optimizer.param_groups, loaded_groups, strict=True):
        if "rounding_step" not in saved and _rounding.counts_steps(
            optimizer, saved | {"params": group["params"]}
        ):
            saved |= _count_from_steps(loaded, group["params"]) or _count_from_steps(loaded, loaded)
    return state_dict | {"state": loaded, "param_groups": loaded_groups}


def _count_from_steps(state: dict[Any, Any], params: Any) -> Group:
    steps = [state[x].get("step") for x in params if isinstance(x, Tensor) and x in state]
    counts = [int(step) for step in steps if step is not None]
    return {"rounding_step": max(counts)} if counts else {}


def _group(optimizer: "FusedOptimizer", label: str, group: Group, saved: Group) -> Group:
    """Another optimiser's group may lack some of our options, which then stay as they are."""
    kept = {key: group[key] for key in GROUP_KEYWORDS if key in group}
    others = {key: x for key, x in group.items() if key in optimizer._structure}
    saved = optimizer.defaults | kept | others | {key: plain(value) for key, value in saved.items()}
    if "capturable" in saved:  # it says where this run keeps its counts, so ours is not turned off
        saved["capturable"] = bool(optimizer.defaults.get("capturable") or saved["capturable"])
    check_keywords(label, {key: saved[key] for key in saved if optimizer._is_common(key)})
    optimizer._check_group(label, saved)
    # State is converted to the format that this optimiser was given, if it was given one.
    has_own = _storage.has_format(optimizer, group) or kept.keys() & {"master_bits", "state_dtype"}
    if has_own and (_storage.has_format(optimizer, group) or _storage.has_format(optimizer, saved)):
        for key in filter(optimizer._is_common, ("master_bits", "state_dtype")):
            saved.pop(key, None)
            saved |= {key: group[key]} if key in group else {}
    _storage.check_group(optimizer, label, saved, group["params"])
    return saved


def _state(
    optimizer: "FusedOptimizer", label: str, param: Tensor, group: Group, saved: Any
) -> dict[str, Any]:
    if not isinstance(saved, Mapping):
        raise ValueError(f"{label} has {saved!r} in place of a dict of state")
    moves = [key for key, x in saved.items() if isinstance(x, Tensor) and key != COUNT]
    state = {key: x.to(param.device) if key in moves else x for key, x in saved.items()}
    if _storage.VERSION_KEY not in group and any(
        (key == LOW and param.itemsize < 4) or _storage.holds_blocks(x, param)
        for key, x in saved.items()
    ):
        raise ValueError(
            f"{label} has compact state, but its group has no {_storage.VERSION_KEY}; "
            "load it into an optimiser of its own format, and pass on that one's state_dict()"
        )
    _load_own(optimizer, label, param, group, state)
    if not _has_stepped(saved):
        return state
    needed = optimizer.state_keys(group)
    for key in dict.fromkeys((*needed, *optimizer._rule.state)):
        if saved.get(key) is not None:
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                model = _storage.model_of(optimizer, key, param, group)
            is_half = getattr(saved[key], "dtype", None) == torch.float16 != model.dtype
            if is_half and key in _DIVISORS and optimizer._rule.is_built_in:
                saved = {**saved, key: saved[key].float().clamp_(min=_FLOAT16_ZERO)}
            if _storage.holds_blocks(saved[key], param):
                saved = {**saved, key: _blocks(f"{label} has {key!r}", saved[key], param)}
            if _storage.packs(optimizer, key, param, group, model):
                state[key] = _as_blocks(f"{label} has {key!r}", saved[key], param)
                continue
            if _storage.holds_blocks(saved[key], param):
                saved = {**saved, key: _storage.unpacked(saved[key], param)}
            convert = _scalar if key in optimizer.scalar_state else _tensor
            state[key] = convert(f"{label} has {key!r}", plain(saved[key]), model)
            # Without a `state_dtype`, float32 state of a 16-bit parameter keeps its precision.
            if convert is _tensor and optimizer._keyword(group, "state_dtype") is None:
                is_narrow = model.dtype == param.dtype and param.itemsize < 4
                if is_narrow and saved[key].dtype == torch.float32:
                    state[key] = saved[key].to(model.device)
        elif key in needed:
            found = ", ".join(repr(key) for key, value in saved.items() if value is not None)
            raise ValueError(f"{label} lacks {key!r}; it has {found}")
    if "step" in needed and not 0 <= (step := state["step"].item()) < math.inf:
        raise ValueError(f"{label} has 'step' of {step}, which is not a count")
    return state


def _load_own(
    optimizer: "FusedOptimizer", label: str, param: Tensor, group: Group, state: dict[str, Any]
) -> None:
    """The formats' own state. What is missing is made by the next step."""
    count, low = state.pop(COUNT, None), state.pop(LOW, None)
    if count is not None and _storage.packed_keys(optimizer, group):
        model = _storage.new_state(optimizer, COUNT, param, group)
        state[COUNT] = _scalar(f"{label} has {COUNT!r}", count, model)
    if getattr(count, "packed_shape", param.shape) != param.shape:
        raise ValueError(
            f"{label} has state for shape {count.packed_shape}, not {tuple(param.shape)}; for a "
            "model that is divided in another way, save it with state_dict(plain=True)"
        )
    if low is None:
        return
    is_widened = param.is_floating_point() and param.itemsize >= 4
    if not is_widened and _storage.master_dtype(optimizer, param, group) is None:
        raise ValueError(
            f"{label} has master bits, which would be lost; pass master_bits, make the parameter "
            "float32, or drop them with state_dict(plain=True)"
        )
    if getattr(low, "dtype", None) == torch.uint8:
        low = _storage.low_as_integers(low, param)
    if getattr(low, "dtype", None) not in (torch.int8, torch.int16):
        raise ValueError(f"{label} has {LOW!r} that is neither int8 nor pairs of bytes")
    low = _tensor(f"{label} has {LOW!r}", low, _like(param, low.dtype, param.shape))
    if is_widened:
        state[LOW] = low  # for `_mending.fold_master_bits`
        return
    # How many of the finer units make one of the coarser.
    wanted, ratio = _storage.low_dtype(optimizer, group), 256 >> (param.dtype == torch.float16)
    if low.dtype != wanted:
        widens = wanted == torch.int16
        low = low.to(wanted) * ratio if widens else (low / ratio).round_().clamp_(-128, 127)
    state[LOW] = low.to(wanted)


def _like(param: Tensor, dtype: torch.dtype, shape: Any) -> Tensor:
    return torch.zeros((), dtype=dtype, device=param.device).expand(shape)


def _blocks(label: str, saved: Tensor, param: Tensor) -> Tensor:
    if saved.shape != (shape := _storage.blocks_shape(param.shape)):
        raise ValueError(
            f"{label} in blocks of shape {tuple(saved.shape)}, not {shape}; for a model that is "
            "divided in another way, save it with state_dict(plain=True)"
        )
    return _tensor(label, saved, _like(param, torch.uint8, shape)).contiguous()


def _as_blocks(label: str, saved: Any, param: Tensor) -> Tensor:
    if _storage.holds_blocks(saved, param):
        return saved
    is_float = isinstance(saved, Tensor) and saved.is_floating_point()
    model = _like(param, saved.dtype if is_float else torch.float32, param.shape)
    return _storage.packed(_tensor(label, saved, model), param)


def _scalar(label: str, saved: Any, model: Tensor) -> Tensor:
    if isinstance(saved, (int, float)):
        return torch.full_like(model, saved)
    if isinstance(saved, Tensor) and saved.numel() == 1:
        saved = saved.reshape(model.shape)
        if saved.dtype == torch.float64 and model.is_floating_point():
            model = model.double()
    return _tensor(label, saved, model).clone()


def _tensor(label: str, saved: Any, model: Tensor) -> Tensor:
    """In the dtype and on the device that `initial_state` chose."""
    if not isinstance(saved, Tensor):
        raise ValueError(f"{label} of {saved!r}, which is not a tensor")
    if saved.shape != model.shape:
        raise ValueError(f"{label} of shape {tuple(saved.shape)}, not {tuple(model.shape)}")
    if saved.is_complex() != model.is_complex() or (saved.is_meta and not model.is_meta):
        raise ValueError(f"{label} of {saved.dtype} on {saved.device}, not {model.dtype}")
    saved = saved.to(model.device, model.dtype)
    if saved.layout != model.layout:  # PyTorch's SGD keeps the momentum of sparse gradients sparse
        return saved.to_dense()
    return saved.clone() if saved.is_inference() or 0 in saved.stride() else saved
