"""`torch.optim.Muon`, with AdamW for the parameters that are not matrices."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from typing_extensions import Unpack

from .._core.private_torch import has_bfloat16_products
from .._ops.api import FUNCTIONS
from .._tracing.beyond import stage
from ._adam import adam
from ._base import Params
from ._common import BuiltIn, Counter, Scalar, cautiously, decayed, rounding_once
from ._keywords import CautiousCapturable
from ._options import Group, checked

_BATCH_ELEMENTS = 1 << 21  # more would leave the cache between one product and the next
_MOST_BATCHED = 1 << 21  # multiplications in a product; a larger one keeps the cores busy alone
_LEAST_NARROW = 32  # the side under which bfloat16 products do not repay their packing
_GRAM_STEPS = 5
_ADAMW: Group = {"adamw_betas": (0.9, 0.95), "adamw_eps": 1e-8}


def _product_dtype(x: Tensor) -> torch.dtype:
    """PyTorch's is always bfloat16, which most processors can only emulate."""
    if x.dtype == torch.float64:
        return x.dtype
    is_fast = not x.is_cpu or (has_bfloat16_products() and min(x.shape[-2:]) >= _LEAST_NARROW)
    return torch.bfloat16 if is_fast else torch.float32


def _iterated(x: Tensor, a: float, b: float, c: float, steps: int) -> Tensor:
    """For a matrix or a batch of them. Products are with the smaller Gram matrix."""
    if x.shape[-2] > x.shape[-1]:
        return _iterated(x.mT, a, b, c, steps).mT
    x, add = x.to(_product_dtype(x)), torch.addmm if x.dim() == 2 else torch.baddbmm
    # A step multiplies x by a polynomial of its Gram matrix. For a long matrix it is cheaper to
    # multiply those together first, but that squares the condition number: so only in full
    # precision, and for a few steps at a time.
    is_long = x.dtype != torch.bfloat16 and x.shape[-1] >= 2 * x.shape[-2]
    while steps > 0:
        gram, product = x @ x.mT, None
        for left in reversed(range(min(steps, _GRAM_STEPS if is_long else 1))):
            factor = add(gram, gram, gram, beta=b, alpha=c)
            if is_long:
                factor.diagonal(dim1=-2, dim2=-1).add_(a)
                product = factor if product is None else factor @ product
                gram = factor @ gram @ factor if left else gram
            steps -= 1
        x = add(x, factor, x, beta=a) if product is None else product @ x
    return x


@stage
def newton_schulz(updates: Sequence[Any], *, a: float, b: float, c: float, steps: int) -> list[Any]:
    """Moves singular values that are at most 1 towards 1. Every rank does all of a sharded one."""
    wholes = [x.full_tensor() if hasattr(x, "placements") else x for x in updates]
    alike: dict[Any, list[Tensor]] = {}
    for x in wholes:
        alike.setdefault((x.shape, x.dtype, x.device), []).append(x)
    for (shape, *_), tensors in alike.items():
        if not (size := shape.numel()):
            continue
        # A BLAS rounds a batch in another way than a lone product. So that a step in parts keeps
        # its bits, the shape alone decides, and a batch of one is made up to two.
        is_small = size * min(shape[0], size // shape[0]) <= _MOST_BATCHED
        count = max(_BATCH_ELEMENTS // size, 1) if is_small or not tensors[0].is_cpu else 1
        for at in range(0, len(tensors), count):
            own = tensors[at : at + count]
            batch = torch.stack(own * 2 if len(own) == 1 else own) if count > 1 else own[0]
            found = _iterated(batch.flatten(1 + (count > 1)), a, b, c, int(steps))
            found = found.unflatten(-1, shape[1:])
            FUNCTIONS["copy_"](own, found.unbind()[: len(own)] if count > 1 else [found])
    return [
        x if whole is x else _sharded_like(x, whole)
        for x, whole in zip(updates, wholes, strict=True)
    ]


def _sharded_like(x: Any, whole: Tensor) -> Tensor:
    from torch.distributed.tensor import Replicate

    replicated = type(x).from_local(whole, x.device_mesh, [Replicate()] * x.device_mesh.ndim)
    return replicated.redistribute(placements=x.placements)


@rounding_once
def muon(
    param: Any,
    grad: Tensor,
    momentum_buffer: Tensor,
    *,
    lr: float,
    weight_decay: float | None,
    momentum: float,
    nesterov: bool,
    a: float,
    b: float,
    c: float,
    eps: float,
    ns_steps: int,
    adjust_lr_fn: str | None,
    cautious: bool = False,
) -> None:
    momentum_buffer.lerp_(grad, 1 - momentum)
    update = grad.lerp(momentum_buffer, momentum) if nesterov else momentum_buffer
    update = newton_schulz(update / update.norm().clamp(min=eps), a=a, b=b, c=c, steps=ns_steps)
    rows, columns = param.shape[0], param.numel() / param.shape[0]
    if adjust_lr_fn == "match_rms_adamw":
        gain = 0.2 * columns.clamp(min=rows) ** 0.5
    elif adjust_lr_fn == "spectral_unclamped":
        gain = (rows / columns) ** 0.5
    else:
        gain = (rows / columns).clamp(min=1) ** 0.5
    decayed(param, grad, lr, weight_decay, decoupled=True)
    param -= lr * gain * cautiously(update, grad, cautious)


@rounding_once
def adamw(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    step: Counter,
    lr: float,
    weight_decay: float | None,
    adamw_beta1: float,
    adamw_beta2: float,
    adamw_eps: float,
    cautious: bool = False,
) -> None:
    adam.__wrapped__(
        *(param, grad, exp_avg, exp_avg_sq, None),
        step=step,
        lr=lr,
        beta1=adamw_beta1,
        beta2=adamw_beta2,
        eps=adamw_eps,
        weight_decay=weight_decay,
        decoupled_weight_decay=True,
        cautious=cautious,
    )


class Muon(BuiltIn):
    """`torch.optim.Muon`: steps along the orthogonalised momentum (Jordan et al., 2024).

    It takes a whole model. Matrices get Muon, and so do filters, flattened after their first
    dimension. Vectors get AdamW, as does a group with `"use_muon": False`, which suits embeddings.
    """

    rule = muon
    other_rules: ClassVar[dict[str, Any]] = {"adamw": adamw}
    _takes_complex = False

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        weight_decay: Scalar = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw", "spectral_unclamped"] | None = None,
        *,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        **common: Unpack[CautiousCapturable],
    ) -> None:
        # torch.distributed.checkpoint wants every key of ours to be in a checkpoint of PyTorch's.
        defaults = {k: x for k, x in checked(locals()).items() if k not in _ADAMW or x != _ADAMW[k]}
        super().__init__(params, defaults, **common)

    def _check_group(self, label: str, group: Group) -> None:
        super()._check_group(label, group)
        own = _ADAMW | self.defaults | group
        if own["adjust_lr_fn"] not in (None, "original", "match_rms_adamw", "spectral_unclamped"):
            raise ValueError(
                f"{label} Adjust learning rate function {own['adjust_lr_fn']} is not supported"
            )
        if not 0 <= own["ns_steps"] < 100:
            raise ValueError(f"{label} Number of steps must be less than 100, and not negative")
        if len(own["adamw_betas"]) != 2 or not all(0 <= x < 1 for x in own["adamw_betas"]):
            raise ValueError(f"{label} adamw_betas must be a pair in [0, 1)")

    def rule_for(self, param: Tensor, group: Group) -> str | None:
        return None if param.dim() > 1 and group.get("use_muon", True) else "adamw"

    def options(self, group: Group) -> Group:
        options = super().options(group)
        if "ns_steps" in options:
            return options | dict(zip("abc", group["ns_coefficients"], strict=True))
        beta1, beta2 = (_ADAMW | group)["adamw_betas"]
        return {
            "adamw_beta1": beta1,
            "adamw_beta2": beta2,
            "adamw_eps": _ADAMW["adamw_eps"],
        } | options
