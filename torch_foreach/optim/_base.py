"""`FusedOptimizer`: everything about an optimiser except its rule."""

import functools
import sys
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar, Literal, TypeVar, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from .._core.native import native
from .._core.private_torch import (
    hook_loading_last,
    is_profiled,
    is_step_observed,
    mark_as_wrapped,
    never_compiled,
    ranks_sharing_the_optimizer,
)
from .._ops.api import FUNCTIONS
from . import (
    _capture,
    _checkpoint,
    _mending,
    _parcel,
    _rounding,
    _safe_state,
    _scaler,
    _shares,
    _step,
    _storage,
)
from ._backward import Backward, stepping_in_backward
from ._collect import has_totals
from ._ema import EMA
from ._options import GROUP_KEYWORDS, OPTIMIZER_KEYWORDS, Group, check_keywords, plain
from ._update import Rule, describe, is_built_in

Params = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]
Loss = TypeVar("Loss")

_KEYWORDS = (*GROUP_KEYWORDS, *OPTIMIZER_KEYWORDS)


class FusedOptimizer(Optimizer):
    """Turns a `@fuse` rule into an optimiser whose step is one pass over memory.

    The rule takes `param`, `grad`, and then its state, which starts as zeros and is stored under
    the parameters' names. Its keyword-only parameters come from the parameter group, with `beta1`,
    `beta2` and so on from `betas`. `step` is the parameter's own count, 1 in its first step, and
    `first` is 1 in the step that makes its state, unless the group has a `first` of its own.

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
    - `grad_norm_group` is a process group whose ranks hold other parameters of the same model.
      The norm is then that of all their gradients.
    - `ema` is an `EMA` to update with each step.
    - `rounding` is "stochastic" or "nearest". By default it is stochastic wherever a store drops
      bits, so that small steps count. `seed` is 0 by default, so that replicas stay equal.
    - `state_dtype` is the dtype of the state: by default the parameter's, or float32 for float16.
      With "8bit" it is kept in scaled blocks, but for small tensors and where that is not safe.
    - `master_bits=24` or `32` has a 16-bit parameter keep the bits that it would lose, in its
      state. State then defaults to float32.
    - `capturable=True` keeps counts on the parameters' GPU, so that a CUDA graph can hold a step.

    A group may set its own `rounding`, `seed`, `state_dtype` and `master_bits`.
    """

    rule: ClassVar[Any]
    # Keyword-only parameters of the rule that are state too: one value for each parameter.
    scalar_state: ClassVar[tuple[str, ...]] = ("step",)
    # State that is never kept in 8 bits, such as a copy of the weights. Subclasses add to it.
    wide_state: ClassVar[tuple[str, ...]] = ()
    # Keyword-only parameters that are state of the whole optimiser, kept in every group.
    shared_state: ClassVar[tuple[str, ...]] = ()
    other_rules: ClassVar[dict[str, Any]] = {}  # by the names that `rule_for` gives
    accepts_sparse: ClassVar[bool] = False
    _equals_dense_step: ClassVar[bool] = False  # a row with no gradient would not move anyway
    _takes_complex: ClassVar[bool] = True
    _structure: ClassVar[tuple[str, ...]] = ()  # options that stay if a checkpoint lacks them
    _wide_state: ClassVar[tuple[str, ...]] = ()  # with that of the base classes
    _rules: ClassVar[dict[str | None, Rule]]
    _optional_state: ClassVar[tuple[str, ...]] = ()  # which an option may turn on later

    def __init_subclass__(cls) -> None:
        cls._wide_state = (*cls._wide_state, *cls.wide_state)
        if not hasattr(cls, "rule"):
            return
        own_scalars = set(vars(cls).get("scalar_state", ()))
        cls.scalar_state = tuple(dict.fromkeys((*cls.scalar_state, *cls.shared_state)))
        rules: dict[Any, Any] = {None: cls.rule, **cls.other_rules}
        cls._rules = {key: describe(cls.__name__, x, cls.scalar_state) for key, x in rules.items()}
        state = tuple(key for rule in cls._rules.values() for key in rule.state)
        keywords = {key for rule in cls._rules.values() for key in rule.keywords}
        if unknown := set(vars(cls).get("wide_state", ())) - set(state):
            raise TypeError(
                f"foreach.{cls.__name__}: wide_state names {min(unknown)!r}, "
                f"and the rule's state is {state}"
            )
        if "state_keys" in vars(cls) and "_optional_state" not in vars(cls):
            cls._optional_state = state  # there is no telling which
        for key in {*own_scalars, *cls.shared_state} - {"step", *keywords}:
            warnings.warn(
                f"foreach.{cls.__name__}: scalar_state names {key!r}, which the rule does not take",
                stacklevel=2,
            )

    def __init__(
        self,
        params: Params,
        defaults: Group,
        *,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        ema: EMA | None = None,
        rounding: Literal["nearest", "stochastic"] | None = None,
        seed: int | None = None,
        state_dtype: torch.dtype | Literal["8bit"] | None = None,
        master_bits: int | None = None,
        grad_norm_group: "torch.distributed.ProcessGroup | None" = None,
        capturable: bool = False,
    ) -> None:
        label = f"foreach.{type(self).__name__}:"
        if not hasattr(self, "_rules"):
            raise TypeError(f"{label} a FusedOptimizer needs a `rule`")
        if ema is not None and not isinstance(ema, EMA):
            raise TypeError(f"{label} ema must be an EMA, not {type(ema).__name__}")
        self._sharing_ranks = ranks_sharing_the_optimizer()
        if ema is not None and self._sharing_ranks is not None:
            raise ValueError(
                f"{label} under ZeroRedundancyOptimizer, an ema would miss the other ranks' steps; "
                "call ema.update() after each step"
            )
        self._itself, self._was_given_matrices = weakref.ref(self), False
        self.max_grad_norm, self.skip_nonfinite = plain(max_grad_norm), plain(skip_nonfinite)
        self.rounding, self.seed, self.state_dtype = map(plain, (rounding, seed, state_dtype))
        self.master_bits, self.grad_norm_group, self._ema = plain(master_bits), grad_norm_group, ema
        check_keywords(label, vars(self))
        # In a list, because the Dynamo of torch 2.11 cannot set an optimiser's attribute.
        self._grad_norm: list[Tensor | None] = [None]
        self._start_reading()
        # It joins the groups only if it is on, as checkpoints that lack it must still load.
        defaults = plain(defaults) | ({"capturable": True} if capturable else {})
        super().__init__(_with_plain_groups(params), defaults)
        hook_loading_last(self, _checkpoint.for_loading)  # some wrappers call PyTorch's loader
        self.ema = ema
        if master_bits is not None:
            everything = [param for group in self.param_groups for param in group["params"]]
            for complaint in _storage.without_master(everything):
                warnings.warn(f"{label} {complaint}", stacklevel=3)

    def __setattr__(self, name: str, value: Any) -> None:
        # The wrappers of Lightning and Fabric take our class, and forward only what is read.
        is_forwarded = name in _KEYWORDS and hasattr(self, "_itself")
        object.__setattr__(self._itself() if is_forwarded else self, name, value)

    def _start_reading(self) -> None:
        self._is_template = [False]  # whether the last step was a trial; see `_step.is_a_trial`
        self._readings: dict[Any, list[Any]] = {}  # see _reading.py
        methods = type(self).options, type(self).state_keys
        self._reads_plainly = all(map(is_built_in, methods)) and not self.other_rules
        self._active: list[str | None] = [None]  # the rule that methods are being asked about

    @property
    def _rule(self) -> Rule:
        return self._rules[self._active[0]]

    @contextmanager
    def _using(self, name: str | None) -> Iterator[None]:
        if name not in self._rules:
            raise ValueError(f"foreach.{type(self).__name__}: {name!r} is not in other_rules")
        before, self._active[0] = self._active[0], name
        try:
            yield
        finally:
            self._active[0] = before

    def rule_for(self, param: Tensor, group: Group) -> str | None:
        """Which of `other_rules` steps this parameter, or None for `rule`. The other methods then
        speak of that rule, and get groups with just its parameters of one dtype."""
        return None

    def steps_rows(self, group: Group) -> bool:
        """Whether a sparse gradient steps only the rows that it has. If not, it is made dense."""
        return False

    @property
    def ema(self) -> EMA | None:
        return self._ema

    @ema.setter
    def ema(self, ema: EMA | None) -> None:
        self._ema = ema
        if ema is not None:
            ema._attach(self)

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
            # PyTorch follows the default dtype, which here changes only a float64 parameter's.
            is_double = param.itemsize >= 8 and torch.get_default_dtype() == torch.float64
            wide = is_double or key in self.shared_state
            return torch.zeros((), dtype=torch.float64 if wide else torch.float32, device="cpu")
        dtype = self._keyword(group, "state_dtype")
        if not isinstance(dtype, torch.dtype):
            # Of the narrow floats, only bfloat16 has the range for the square of a gradient.
            is_kept = param.dtype == torch.bfloat16 and not _storage.has_format(self, group)
            if is_kept and self._keyword(group, "rounding") is None:
                is_kept = key not in self._cancelling_keys(group)
            dtype = torch.float32 if param.itemsize < 4 and not is_kept else None
        return _storage.zeros_like(param, None if param.is_complex() else dtype)

    def master_weight(self, param: Tensor) -> Tensor:
        """The parameter with any master bits that it keeps, as a new float32 tensor."""
        for group in self.param_groups:
            if any(param is own for own in group["params"]):
                return _storage.master_weight(param, _storage.low_bits(self, param, group))
        raise ValueError(f"foreach.{type(self).__name__}: that is not one of its parameters")

    def _wide_keys(self, group: Group) -> tuple[str, ...]:
        return (*self._wide_state, *self._small_keys(group))

    def _cancelling_keys(self, group: Group) -> tuple[str, ...]:
        """State whose difference is a divisor, which 16 bits could make negative."""
        return () if self._rule.is_built_in else _safe_state.cancelling(self, group)

    def _small_keys(self, group: Group) -> tuple[str, ...]:
        """State of a built-in rule that does not have the parameter's shape."""
        return ()

    def options(self, group: Group) -> Group:
        """The rule's keyword arguments. It is asked in every step, as schedulers edit groups."""
        options = {}
        for key in self._rule.keywords:
            if key in group:
                options[key] = group[key]
        if betas := group.get("betas") is not None and self._rule.betas:
            for key, at in betas:
                if at < len(group["betas"]):
                    options[key] = group["betas"][at]
        return options

    def _is_common(self, key: str) -> bool:
        """Whether this key of a group means what our keyword does, and is not a subclass's own."""
        return key not in self._rule.keywords and key not in self.defaults

    def _keyword(self, group: Group, key: str) -> Any:
        is_ours = key not in self._rule.keywords and (
            key != "master_bits" or key not in self.defaults
        )
        return group[key] if key in group and is_ours else getattr(self, key)

    def _check_group(self, label: str, group: Group) -> None:
        """Raises if the group's options are of no use to the rule."""

    @never_compiled
    def add_param_group(self, param_group: Group) -> None:
        label = f"foreach.{type(self).__name__}: in param_groups[{len(self.param_groups)}],"
        (param_group,) = _with_plain_groups([param_group])
        if isinstance(param_group, dict):
            param_group.update({key: plain(x) for key, x in param_group.items() if key != "params"})
            check_keywords(label, {k: x for k, x in param_group.items() if self._is_common(k)})
            self._check_group(label, param_group)
        super().add_param_group(param_group)
        try:
            self._check_added(label, param_group)
        except ValueError:
            self.param_groups.pop()
            raise
        _checkpoint.share_state(self, param_group, self.param_groups[0])
        if _storage.has_format(self, param_group):
            param_group[_storage.VERSION_KEY] = _storage.VERSION
        self._was_given_matrices |= _shares.has_matrices(param_group["params"])
        # A group that is added to a resumed run takes the seed that the run was saved with.
        for other in self.param_groups if param_group.get("seed") is None else ():
            if "rounding_seed" in other and other.get("seed") is None:
                param_group.setdefault("rounding_seed", other["rounding_seed"])
        for complaint in self._without_effect(param_group):
            warnings.warn(f"{label} {complaint}", stacklevel=2)

    def _check_added(self, label: str, group: Group) -> None:
        """Raises if the group, now with its defaults and a list of parameters, cannot be served."""
        _storage.check_group(self, label, group, group["params"])
        # ZeroRedundancyOptimizer copies the keywords into the groups, where they are the same.
        shared = {key: getattr(self, key) for key in OPTIMIZER_KEYWORDS if self._is_common(key)}
        shared["differentiable"] = self.defaults.get("differentiable", False)
        for key in [key for key, value in shared.items() if group.get(key, value) != value]:
            raise ValueError(f"{label} {key} is for all groups; pass it to the optimiser")
        for key in {*self.scalar_state} & {*self._rule.keywords} & {*group} - {*self.shared_state}:
            raise ValueError(f"{label} the rule's `{key}` is state; give the option another name")

    def _without_effect(self, group: Group) -> Iterable[str]:
        if self._keyword(group, "state_dtype") and any(x.is_complex() for x in group["params"]):
            yield "state_dtype has no effect on complex parameters"
        yield from _storage.without_effect(self, group)

    def _take_step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. Returns what `closure` returns."""
        loss = None
        if closure is not None:
            if isinstance(closure, Backward):
                return closure.run(self._start_parts())
            with torch.enable_grad():
                loss = closure()
        if getattr(self, "found_inf", None) is not None and self._has_usual_step():
            _step.scaled_step(self)
        # The usual step is one native call.
        elif (
            is_dynamo_compiling()
            or not (self._ema is self.max_grad_norm is self.grad_norm_group is None)
            or self.skip_nonfinite
            or self.defaults.get("differentiable")
            or not native.step(
                self.state,
                self.param_groups,
                self._readings.get((self.rounding, self.seed, self.master_bits, self.state_dtype)),
            )
        ):
            _step.step(self)
        return loss

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...

    @mark_as_wrapped
    @functools.wraps(_take_step, assigned=("__doc__",))
    def step(self, *args: Any, **kwargs: Any) -> Any:
        # Optimizer's wrapper costs more than a small model's whole step, so it runs only when it
        # has work to do. A subclass with its own `step` has had that wrapped already.
        if is_step_observed(self) and type(self).step is FusedOptimizer.step:
            return _observed_step(self, *args, **kwargs)
        return self._take_step(*args, **kwargs)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        if "_step_supports_amp_scaling" in vars(self):
            return vars(self)["_step_supports_amp_scaling"]
        return not is_dynamo_compiling() and _scaler.is_spoken(self, sys._getframe(1))

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        vars(self)["_step_supports_amp_scaling"] = value

    def step_in_backward(self) -> AbstractContextManager[None]:
        """The backward pass inside it is also one `step()`, and leaves every `.grad` None.

        Each gradient is used and freed soon after it is made. To accumulate gradients, put only
        the last backward pass inside.

        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = fe.optim.AdamW(model.parameters())
        >>> with optimizer.step_in_backward():
        ...     model(torch.ones(4)).backward()
        """
        self._check_parts_in_backward(self.param_groups)
        return stepping_in_backward(self)

    def _check_parts_in_backward(self, groups: list[Group]) -> None:
        reasons = {
            "max_grad_norm": self.max_grad_norm is not None,
            "skip_nonfinite": self.skip_nonfinite,
            "grad_norm_group": self.grad_norm_group is not None,
            "differentiable": self.defaults.get("differentiable"),
            "its own step method": not self._has_usual_step(),
            "a total over the list": self._spans_the_list(groups),
        }
        for reason in filter(reasons.get, reasons):
            raise RuntimeError(
                f"foreach.{type(self).__name__}: step_in_backward cannot go with {reason}, which "
                "needs all the gradients before any parameter moves; call backward() and step()"
            )

    def _has_usual_step(self) -> bool:
        return type(self).step is FusedOptimizer.step

    def _spans_the_list(self, groups: list[Group]) -> bool:
        return bool(self.shared_state) or has_totals(self, groups)

    def _start_parts(self) -> _step.Parts:
        if self._ema is None:
            return _step.Parts(self, None, 0.0)
        return _step.Parts(self, self._ema._share(self), self._ema._decay)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As PyTorch's, but in one native call, and with no break in a compiled graph."""
        if not is_dynamo_compiling():
            if is_profiled():
                return super().zero_grad(set_to_none)
            if set_to_none and native.drop_gradients(self.param_groups):
                return
        params = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        for param in params:
            if set_to_none:
                param.grad = None
            elif param.grad.requires_grad:
                param.grad.detach_()
        if not set_to_none:
            FUNCTIONS["zero_"]([param.grad for param in params])

    @never_compiled
    def state_dict(self, *, plain: bool = False) -> dict[str, Any]:
        """With `plain`, 8-bit state is decoded and master bits are left out, for `torch.optim`."""
        # As hooks, these two work next to PyTorch's own code, inside any hooks of the user's.
        hook = functools.partial(_checkpoint.for_saving, as_floats=plain)
        with self.register_state_dict_post_hook(hook, prepend=True):
            return super().state_dict()

    @never_compiled
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Checks the whole state dict before it changes anything."""
        itself: Any = self._itself()
        super(FusedOptimizer, itself).load_state_dict(_parcel.unwrapped(state_dict))

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in (*_KEYWORDS, "_grad_norm")}
        # As in a state dict: torch.save refuses two views of one memory that differ in dtype.
        own["state"] = defaultdict(
            dict, {k: _storage.with_low_as_bytes(x) for k, x in self.state.items()}
        )
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        """PyTorch's loader calls it too, with just the state and the groups."""
        self._start_reading()
        super().__setstate__({key: value for key, value in state.items() if key != "ema"})
        if "defaults" in state:
            params = [param for group in self.param_groups for param in group["params"]]
            self._itself, self._was_given_matrices = weakref.ref(self), _shares.has_matrices(params)
            self._sharing_ranks = None
            for name in {"grad_norm_group", "master_bits"} - state.keys():  # in the oldest pickles
                setattr(self, name, None)
            hook_loading_last(self, _checkpoint.for_loading)
        else:
            # The next step folds them again, in case the weights are loaded after the optimiser.
            _mending.fold_master_bits(self, keeps_them=True)
            _rounding.note_seeds(self)
        for group in self.param_groups:
            _storage.check_group(self, f"foreach.{type(self).__name__}: in the pickle,", group, ())
        if "ema" in state:
            self.ema = state["ema"]
        _capture.settle(self)


def _with_plain_groups(params: Any) -> Any:
    """PyTorch takes only a dict as a group. It has its own words for what is no list at all."""
    if isinstance(params, (Tensor, set)):
        return params
    return [dict(x) if isinstance(x, Mapping) and not isinstance(x, dict) else x for x in params]


_observed_step = Optimizer.profile_hook_step(FusedOptimizer._take_step)
