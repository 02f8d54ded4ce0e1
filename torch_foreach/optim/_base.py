"""`FusedOptimizer`: everything about an optimiser except its rule."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from .._api import FUNCTIONS
from .._clip import check_bound
from .._ema import EMA
from .._native import native
from .._private_torch import is_step_observed, mark_as_wrapped, set_grad_enabled, version_of
from .._routines.creation import empty_like
from ._checkpoint import keeping_precision
from ._update import Batch, Rule, describe, merged

Group = dict[str, Any]
Params = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]

_PLAIN = frozenset((float, int, bool, type(None)))  # far quicker to rule out than `isinstance`
_OWN_ATTRIBUTES = (
    "max_grad_norm",
    "skip_nonfinite",
    "ema",
    "rounding",
    "seed",
    "state_dtype",
    "_grad_norm",
)


class FusedOptimizer(Optimizer):
    """Turns a `@fuse` rule into an optimiser whose step is one pass over memory.

    The rule takes `param`, `grad`, and then its state, which starts as zeros and is stored under
    the parameters' names. Its keyword-only parameters come from the parameter group, with `beta1`
    and `beta2` from `betas`. `step` is the parameter's own count, 1 in its first step.

    >>> class SignMomentum(fe.optim.FusedOptimizer):
    ...     def __init__(self, params, lr=1e-3, beta=0.9, **common):
    ...         super().__init__(params, {"lr": lr, "beta": beta}, **common)
    ...
    ...     @fe.fuse
    ...     def rule(param, grad, momentum, *, lr, beta):
    ...         momentum.lerp_(grad, 1 - beta)
    ...         param -= lr * momentum.sign()

    Every subclass takes these keywords:

    - `max_grad_norm` clips the total norm of all gradients, which is left in `grad_norm`. The
      `.grad` tensors are not changed. A non-finite norm spreads NaN as `clip_grad_norm_` would,
      unless `skip_nonfinite` is set: then that step changes nothing.
    - `ema` is an `EMA` to update with each step.
    - `rounding="stochastic"` rounds 16-bit parameters and state without bias. `seed` is
      `torch.initial_seed()` by default, and 0 in a distributed job so that replicas stay equal.
    - `state_dtype` is the dtype for new state, such as float32 for bfloat16 parameters.
    """

    rule: ClassVar[Any]
    # Keyword-only parameters of the rule that are state too: one value for each parameter.
    scalar_state: ClassVar[tuple[str, ...]] = ("step",)
    accepts_sparse: ClassVar[bool] = False
    _rule: ClassVar[Rule]

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "rule"):
            cls._rule = describe(cls.__name__, cls.rule, cls.scalar_state)

    def __init__(
        self,
        params: Params,
        defaults: Group,
        *,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        ema: EMA | None = None,
        rounding: str = "nearest",
        seed: int | None = None,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        name = type(self).__name__
        if not hasattr(self, "_rule"):
            raise TypeError(f"foreach.{name}: a FusedOptimizer needs a `rule`")
        if rounding not in ("nearest", "stochastic"):
            raise ValueError(f"foreach.{name}: rounding cannot be {rounding!r}")
        if max_grad_norm is not None:
            check_bound(name, "max_grad_norm", max_grad_norm)
        if state_dtype is not None and not state_dtype.is_floating_point:
            raise ValueError(f"foreach.{name}: state_dtype must be a float, not {state_dtype}")
        if seed is None:
            distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            seed = 0 if distributed else torch.initial_seed()
        self.max_grad_norm, self.skip_nonfinite, self.ema = max_grad_norm, skip_nonfinite, ema
        self.rounding, self.seed, self.state_dtype = rounding, seed, state_dtype
        # In a list, because the Dynamo of torch 2.11 cannot set an optimiser's attribute.
        self._grad_norm: list[Tensor | None] = [None]
        super().__init__(params, defaults)

    @property
    def grad_norm(self) -> Tensor | None:
        """The gradients' total norm in the last step, before clipping."""
        return self._grad_norm[0]

    def state_keys(self, group: Group) -> tuple[str, ...]:
        """The state that a group keeps. The rule gets None for any that is left out."""
        return self._rule.state

    def initial_state(self, key: str, param: Tensor, group: Group) -> Tensor:
        """The value that `state[param][key]` starts with."""
        if key in self.scalar_state:
            wide = torch.get_default_dtype() == torch.float64
            return torch.zeros((), dtype=torch.float64 if wide else torch.float32, device="cpu")
        dtype = None if param.is_complex() else self.state_dtype
        if is_dynamo_compiling() or not native.are_plain(param):
            return torch.zeros_like(param, dtype=dtype)
        return empty_like([param], dtype=dtype)[0].zero_()  # ours asks for huge pages

    def options(self, group: Group) -> Group:
        """The rule's keyword arguments. It is asked in every step, as schedulers edit groups."""
        options, keywords = {}, self._rule.keywords
        for key in keywords:
            if key in group:
                options[key] = group[key]
        if "betas" in group and "beta1" in keywords:
            options["beta1"], options["beta2"] = group["betas"]
        return options

    @mark_as_wrapped
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. Returns what `closure` returns."""
        # Optimizer's wrapper costs more than a small model's whole step, so it runs only when it
        # has work to do. A subclass with its own `step` has had that wrapped already.
        if (
            not is_dynamo_compiling()
            and is_step_observed(self)
            and type(self).step is FusedOptimizer.step
        ):
            return _observed_step(self) if closure is None else _observed_step(self, closure)
        return self._step(closure)

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        was_enabled = torch.is_grad_enabled()
        added: list[tuple[Tensor, str, int | None]] = []
        stepped = False
        try:
            set_grad_enabled(bool(self.defaults.get("differentiable")))
            stepped = self._update(added)
        finally:
            set_grad_enabled(was_enabled)
            # A step that did not happen leaves no trace. Ctrl-C may come after some parameters
            # were written, and those keep their new state.
            for param, key, version in () if stepped else added:
                if version_of(param) != version:
                    continue
                del self.state[param][key]
                if not self.state[param]:
                    del self.state[param]
        return loss

    def _update(self, added: list[Any]) -> bool:
        compiling = is_dynamo_compiling()
        batches, offset, found, cursor = [], 0, None, 0
        for group in self.param_groups:
            keys = self.state_keys(group)
            if not compiling:
                found, cursor = native.collect(self.state, cursor, group["params"], keys)
            lists, options = self._batch(group, keys, found, offset, added)
            offset += len(group["params"])
            if lists[0]:  # some parameter has a gradient
                batches.append((lists, options))

        if (self.max_grad_norm is not None or self.skip_nonfinite) and not self._clip(batches):
            return False
        if self.ema is not None:
            shares, averages, values = self.ema._divide([lists[0] for lists, _ in batches])
            batches = [
                ((*lists[:2], share, *lists[3:]), options | {"ema.decay": self.ema.decay})
                for (lists, options), share in zip(batches, shares, strict=True)
            ]

        update: Any = self._rule.update
        if len(batches) > 1 and not compiling:
            batches = merged(batches)
            for lists, options in batches[1:]:
                update._check(lists, options)
        for lists, options in batches:
            if compiling:
                update(*lists, **options)
            else:
                update._run(lists, options)
        if self.ema is not None:
            with torch.no_grad():
                self.ema._update(averages, values)
        for group in self.param_groups if self.rounding == "stochastic" else ():
            group["rounding_step"] = group.get("rounding_step", 0) + 1
        return True

    def _clip(self, batches: list[Batch]) -> bool:
        """Takes the gradients' norm, and hands it to the batches. Returns whether to step."""
        norm = FUNCTIONS["total_norm"]([grad for lists, _ in batches for grad in lists[1]])
        self._grad_norm[0] = norm
        for _, options in batches if self.max_grad_norm is not None else ():
            options["clip.norm"], options["clip.bound"] = norm, self.max_grad_norm
        return not (self.skip_nonfinite and not norm.isfinite())

    def _batch(
        self, group: Group, keys: tuple[str, ...], found: Any, offset: int, added: list[Any]
    ) -> Batch:
        """The arguments of the update for one group."""
        rule, options = self._rule, self.options(group)
        first: Any = 0
        if found is None:
            found, first = self._collect(group, keys, added)
        params, grads, state = found
        for key, value in options.items():
            if type(value) not in _PLAIN and isinstance(value, Tensor) and value.dim():
                options[key] = value.reshape(())
        tensors = [params, grads, None]
        for key in rule.tensors:
            tensors.append(state.pop(key, None))
        options.update(state)
        if "first" in rule.keywords:
            options["first"] = first
        if group.get("maximize"):
            options["grad.negated"] = True
        if self.rounding == "stochastic":
            # In the group, they travel through any optimiser's state dict.
            seed = group.setdefault("rounding_seed", self.seed * 0x9E3779B97F4A7C15 % 2**62)
            indices = list(range(len(params)))
            if len(params) < len(group["params"]):
                indices = [i for i, param in enumerate(group["params"]) if param.grad is not None]
            options.update(
                {
                    "rounding.key": seed + offset * 64,
                    "rounding.count": group.get("rounding_step", 0),
                    "rounding.entry": indices,
                }
            )
        return tuple(tensors), options

    def _collect(self, group: Group, keys: tuple[str, ...], added: list[Any]) -> tuple[Any, Any]:
        """`native.collect` for rare cases: new or old-style state, complex or sparse tensors."""
        rows, first = [], []
        for index, param in enumerate(group["params"]):
            grad = param.grad
            if grad is None:
                continue
            if grad.layout != torch.strided:
                if not self.accepts_sparse:
                    raise RuntimeError(
                        f"foreach.{type(self).__name__}: params[{index}] has a sparse gradient, "
                        f"and {type(self).__name__} does not support sparse gradients"
                    )
                grad = grad.to_dense()
            state = self.state[param] if keys else {}
            missing = [key for key in keys if state.get(key) is None]
            for key in keys:
                if key in missing:
                    entry = param, key, version_of(param)
                    state[key] = self.initial_state(key, param, group)
                    added.append(entry)
                elif not isinstance(state[key], Tensor):
                    state[key] = self.initial_state(key, param, group).fill_(state[key])
            tensors = [param, grad.resolve_conj(), *[state[key] for key in keys]]
            rows.append([torch.view_as_real(x) if x.is_complex() else x for x in tensors])
            first.append(1 if missing else 0)
        params, grads, *columns = [[row[k] for row in rows] for k in range(2 + len(keys))]
        return (params, grads, dict(zip(keys, columns, strict=True))), first

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        with keeping_precision(self):
            super().load_state_dict(dict(state_dict))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in _OWN_ATTRIBUTES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # another optimiser's groups may lack some of our options
            for key, value in self.defaults.items():
                group.setdefault(key, value)


_observed_step = Optimizer.profile_hook_step(FusedOptimizer._step)
