"""`Offload`: an optimiser whose state and step are on the host, for a model that is anywhere."""

import functools
import inspect
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FrameType
from typing import Any, Concatenate, ParamSpec, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from .._core.private_torch import hook_loading_last, never_compiled, version_of
from .._ops.api import FUNCTIONS
from . import _mending, _parcel, _scaler, _step, _storage
from ._backward import Backward, stepping_in_backward
from ._base import FusedOptimizer, Loss, Params
from ._collect import refuse_sparse
from ._ema import EMA
from ._formats import LOW
from ._gate import inverse_of
from ._host_state import hosted, unhosted
from ._keywords import Capturable, explain_keywords
from ._link import Link
from ._model import is_trained
from ._options import GROUP_KEYWORDS, OPTIMIZER_KEYWORDS, Group, plain
from ._transfers import Transfers
from ._twin_averages import TwinAverages
from ._twins import Twins
from ._update import is_built_in

P = ParamSpec("P")

_BUCKET_BYTES = 16 << 20
_INNER_ATTRIBUTES = {*GROUP_KEYWORDS, *OPTIMIZER_KEYWORDS, "grad_norm"} - {"ema"}
_SCALERS_ATTRIBUTES = ("grad_scale", "found_inf")  # which a GradScaler sets for one step


class Offload(Optimizer):
    """Runs `optimizer_class(params, *args, **kwargs)` on twins of the parameters, on the host.

    Gradients come down and weights go up a bucket at a time, while other buckets are stepped. It
    gives the inner class's bits, and their state dicts are interchangeable. `ema` goes with any
    class.

    >>> model = torch.nn.Linear(4, 1).bfloat16()  # on any device
    >>> optimizer = fe.optim.Offload(model.parameters(), fe.optim.AdamW, lr=1e-4, master_bits=32)
    >>> model(torch.ones(4).bfloat16()).backward()
    >>> optimizer.step()
    """

    @overload
    def __init__(
        self, params: Params, optimizer_class: Callable[..., Optimizer], *, ema: EMA, **kwargs: Any
    ) -> None: ...

    @overload
    def __init__(
        self,
        params: Params,
        optimizer_class: Callable[Concatenate[Any, P], Optimizer],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None: ...

    def __init__(
        self, params: Params, optimizer_class: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> None:
        if kwargs.get("differentiable"):
            raise ValueError("foreach.Offload: a step on the host cannot be differentiable")
        self._inner: Any = None
        super().__init__(params, {})
        self._start(kwargs.pop("ema", None))
        groups = [self._new_group(group) for group in self.param_groups]
        self._inner = optimizer_class(groups, *plain(args), **plain(kwargs))
        if isinstance(self._inner, torch.optim.LBFGS):
            raise TypeError(
                "foreach.Offload: LBFGS runs the model within its step, which it cannot here"
            )
        if self.ema is not None and getattr(self._inner, "_sharing_ranks", None) is not None:
            raise ValueError(
                "foreach.Offload: under ZeroRedundancyOptimizer, an ema would miss the other "
                "ranks' steps; call ema.update() after each step"
            )
        self.defaults = self._inner.defaults
        self._take_back()

    def _start(self, ema: Any) -> None:
        # Lightning's and Fabric's wrappers derive from our class, so `self` may be one of them.
        self._itself: Callable[[], Any] = weakref.ref(self)
        self._twins = Twins()
        self._links: dict[torch.device, Link] = {}
        hook_loading_last(self, Offload._load)  # some wrappers call PyTorch's loader
        self.ema = ema

    def __getattr__(self, name: str) -> Any:
        if name in _INNER_ATTRIBUTES:
            return getattr(self._inner, name)
        if name in ("train", "eval") and hasattr(self._inner, name):
            return functools.partial(self._switch_mode, name)
        if name == "_step_supports_amp_scaling":
            return not is_dynamo_compiling() and self._takes_scale(sys._getframe(1))
        raise AttributeError(f"'Offload' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _INNER_ATTRIBUTES:
            getattr(self._inner, name)  # which raises if the inner class has no such keyword
            setattr(self._inner, name, value)
        elif name == "ema":
            if value is not None and not isinstance(value, EMA):
                raise TypeError(f"foreach.Offload: ema must be an EMA, not {type(value).__name__}")
            if value is not None:
                value._attach(self._itself())
            vars(self._itself())[name] = value
        else:
            super().__setattr__(name, value)

    def _takes_scale(self, asker: FrameType) -> bool:
        """Whether a GradScaler may leave the unscaling to the step, as float16 needs."""
        inner = self._inner
        if not _scaler.reaches_step_unseen(self, asker):
            return False
        is_outdated = "grad_scaler" in inspect.signature(inner.step).parameters
        return getattr(inner, "_step_supports_amp_scaling", False) and not is_outdated

    def _params(self) -> list[Tensor]:
        return list({param: None for group in self.param_groups for param in group["params"]})

    def _twinned(self, group: Group) -> Group:
        return group | {"params": [self._twins[param] for param in group["params"]]}

    def _new_group(self, group: Group) -> Group:
        self._twins.follow(self._params())
        self._twins.fetch(param for param in group["params"] if param.requires_grad)
        return self._twinned(group)

    @contextmanager
    def _hosted(self, stepped: Iterable[Tensor] = ()) -> Iterator[Any]:
        """The inner optimiser has groups and state only within, so that ours are the only ones."""
        inner, twins = self._inner, self._twins.follow(self._params(), stepped)
        state = {twins.get(key, key): hosted(own) for key, own in self.state.items()}
        inner.param_groups = [self._twinned(group) for group in self.param_groups]
        inner.state.update(state)
        try:
            yield inner
        finally:
            self._take_back()

    def _take_back(self) -> None:
        inner, originals = self._inner, {self._twins[param]: param for param in self._params()}
        for group, own in zip(self.param_groups, inner.param_groups, strict=False):
            for key in group.keys() - own.keys():
                del group[key]
            group.update(own, params=group["params"])
        self.state.clear()
        self.state.update({originals.get(x, x): hosted(own) for x, own in inner.state.items()})
        inner.param_groups, inner.state = [], defaultdict(dict)

    @contextmanager
    def _writing(self, params: Sequence[Tensor]) -> Iterator[Any]:
        """For a method other than `step` that may move these weights."""
        with self._hosted(params) as inner:
            self._twins.refresh(params)
            self._twins.mark_written(params)
            versions = {param: version_of(self._twins[param]) for param in params}
            yield inner
        for link, own in self._by_link(params):
            link.download([])()
            # A write through `.data` leaves no count, so all go up; autograd is told of the rest.
            targets = [x if versions[x] != version_of(self._twins[x]) else x.data for x in own]
            link.upload(targets, [self._twins[param] for param in own])
            link.finish()

    def _by_link(self, params: Sequence[Tensor]) -> Iterator[tuple[Link, list[Tensor]]]:
        for device in dict.fromkeys(param.device for param in params):
            if device not in self._links:
                self._links[device] = Link(device)
            yield self._links[device], [param for param in params if param.device == device]

    def add_param_group(self, param_group: Group) -> None:
        if self._inner is None:
            return super().add_param_group(param_group)
        given = set(param_group) if isinstance(param_group, dict) else set()
        with self._hosted() as inner:
            super().add_param_group(param_group)
            try:
                own = {key: param_group[key] for key in {*given, "param_names"} & {*param_group}}
                inner.add_param_group(self._new_group(own))
            except BaseException:
                self.param_groups.pop()
                raise

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. Returns what `closure` returns."""
        self._fold_master_bits()
        if isinstance(closure, Backward):
            with self._hosted(self._trained()), self._in_parts() as transfers:
                return closure.run(transfers)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        try:
            with self._hosted(self._trained()), torch.no_grad():
                self._step_and_unscale()
        except BaseException:
            if vars(self).pop("found_inf", None) is not None:  # or a later step would take them
                vars(self).pop("grad_scale", None)
            raise
        return loss

    def _fold_master_bits(self) -> None:
        """As the inner step would, but that would write to twins that are yet to be fetched."""
        widened = [x for x in self._with_state() if x.itemsize >= 4 and LOW in self.state[x]]
        if widened and isinstance(self._inner, FusedOptimizer):
            with self._writing(widened) as inner:
                _mending.fold_master_bits(inner)

    def _trained(self) -> list[Tensor]:
        return list(filter(is_trained, self._params()))

    def _step_and_unscale(self) -> None:
        scale, found_inf = (vars(self).get(name) for name in _SCALERS_ATTRIBUTES)
        scale = None if scale is None or found_inf is None else scale.reshape(()).cpu()
        has_stepped = not found_inf and self._step(scale)
        if scale is not None:  # a step unscales what it reads, which may be a copy
            grads = [param.grad for param in self._params() if param.grad is not None]
            grads = [grad for grad in grads if not (has_stepped and grad.is_cpu)]
            FUNCTIONS["mul_"](grads, inverse_of(scale))

    def _step(self, scale: Tensor | None) -> bool:
        """False if it is skipped before any gradient is sent."""
        inner, groups, norm = self._inner, self.param_groups, None
        params = [param for param in self._params() if param.grad is not None]
        is_usual = isinstance(inner, FusedOptimizer) and inner._has_usual_step()
        sparse = [at for g in groups for at, x in enumerate(g["params"]) if _has_sparse_grad(x)]
        if is_usual and sparse:
            refuse_sparse(inner, sparse[0])
            is_usual = scale is None  # only a whole step can unscale those
        if is_usual and _step.needs_norm(inner):  # on the device, before anything is sent
            norm = _step.norm_of(inner, _step.gradients(groups), self, scale)
            inner._grad_norm[0], norm = norm, norm.cpu()
            if inner.skip_nonfinite and not norm.isfinite():
                return False
        # A subclass's options, like a step of its own, may depend on all the gradients.
        splits = is_usual and is_built_in(type(inner).options) and not inner._spans_the_list(groups)
        is_trial = _step.is_a_trial(groups)
        transfers = (
            self._in_parts(norm, scale, is_trial) if is_usual else self._whole(scale, is_trial)
        )
        with transfers:
            for bucket in _buckets(params) if splits else [self._trained()]:
                transfers.take(bucket)
            transfers.finish()
        return True

    def _averages(self, is_trial: bool) -> TwinAverages:
        ema = None if is_trial else self.ema
        if ema is None:
            return TwinAverages(None, 0.0, self._twins)
        work = ema._share(self)
        return TwinAverages(work, ema._decay, self._twins)

    def _in_parts(
        self, norm: Tensor | None = None, scale: Tensor | None = None, is_trial: bool = False
    ) -> Transfers:
        averages = self._averages(is_trial)
        work = averages.take_hosts_share()
        parts = _step.Parts(self._inner, work, averages.decay, norm, is_trial, scale)

        def finish(taken: set[Tensor]) -> None:
            averages.finish(self._inner, taken)
            parts.finish()

        return Transfers(self._twins, self._by_link, parts.take, finish)

    def _whole(self, scale: Tensor | None, is_trial: bool) -> Transfers:
        inner, averages = self._inner, self._averages(is_trial)
        scaling = {} if scale is None else {"grad_scale": scale, "found_inf": scale.new_zeros(())}

        def step(_: list[Tensor]) -> None:
            vars(inner).update(scaling)
            try:
                inner.step()
            finally:
                for name in scaling:
                    vars(inner).pop(name, None)

        def finish(taken: set[Tensor]) -> None:
            skips = isinstance(inner, FusedOptimizer) and inner.skip_nonfinite
            if not skips or inner.grad_norm is None or inner.grad_norm.isfinite():
                averages.finish(inner, taken)

        return Transfers(self._twins, self._by_link, step, finish)

    def step_in_backward(self) -> AbstractContextManager[None]:
        """As `FusedOptimizer`'s. The copies and the host's work then overlap with backward."""
        if not isinstance(self._inner, FusedOptimizer):
            raise RuntimeError("foreach.Offload: step_in_backward needs a FusedOptimizer")
        self._inner._check_parts_in_backward(self.param_groups)
        return stepping_in_backward(self)

    def master_weight(self, param: Tensor) -> Tensor:
        """The parameter with any master bits that it keeps, as a new float32 tensor on the host."""
        if not any(param is own for own in self._params()):
            raise ValueError("foreach.Offload: that is not one of its parameters")
        if not isinstance(self._inner, FusedOptimizer) or not self.state.get(param):
            return param.detach().to("cpu", torch.float32, copy=True)
        with self._hosted() as inner:
            self._twins.refresh([param])
            return inner.master_weight(self._twins[param])

    def _with_state(self) -> list[Tensor]:
        return [param for param in self._params() if self.state.get(param)]

    def _switch_mode(self, name: str, *args: Any, **kwargs: Any) -> None:
        """A schedule-free optimiser's `train` and `eval` move the weights."""
        with self._writing(self._with_state()) as inner:
            getattr(inner, name)(*args, **kwargs)

    @never_compiled
    def state_dict(self, **options: Any) -> dict[str, Any]:
        def replace(*_: Any) -> dict[str, Any]:
            with self._hosted() as inner:
                self._twins.refresh(self._with_state())  # from which missing state may be made
                inner.state.update({key: unhosted(own) for key, own in inner.state.items()})
                saved = _parcel.drop(inner.state_dict(**options))
                return saved | {"param_groups": plain(saved["param_groups"])}

        with self.register_state_dict_post_hook(replace, prepend=True):
            return super().state_dict()

    @never_compiled
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(_parcel.unwrapped(state_dict))

    def _load(self: Any, given: dict[str, Any]) -> dict[str, Any]:
        """PyTorch's loader leaves state that is keyed by parameters where it is."""
        with self._writing(_with_saved_state(self.param_groups, given)) as inner:
            inner.load_state_dict(given)
        pairs = zip(self.param_groups, given["param_groups"], strict=True)
        groups = [group | {"params": saved["params"]} for group, saved in pairs]
        return {"state": dict(self.state), "param_groups": groups}

    def __getstate__(self) -> dict[str, Any]:
        state = defaultdict(dict, {k: _storage.with_low_as_bytes(x) for k, x in self.state.items()})
        return super().__getstate__() | {"state": state, "_inner": self._inner, "ema": self.ema}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_inner" in state:
            super().__setstate__(state)
            self._start(state["ema"])
        else:
            Optimizer.__setstate__(self._itself(), state)
        self.state.update({key: hosted(own) for key, own in self.state.items()})


def _with_saved_state(groups: list[Group], state_dict: dict[str, Any]) -> list[Tensor]:
    """A loader may read these weights, or fold master bits into them."""
    with suppress(KeyError, TypeError):  # the inner optimiser says what is wrong with it
        keys = set(map(str, state_dict["state"]))
        indices = [index for group in state_dict["param_groups"] for index in group["params"]]
        pairs = zip((x for group in groups for x in group["params"]), indices, strict=False)
        return list({param: None for param, index in pairs if str(index) in keys})
    return []


def _has_sparse_grad(param: Tensor) -> bool:
    return param.grad is not None and param.grad.layout != torch.strided


def _buckets(params: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket, size = [], 0
    for param in params:
        bucket.append(param)
        if (size := size + param.nbytes) >= _BUCKET_BYTES or param is params[-1]:
            yield bucket
            bucket, size = [], 0


explain_keywords(Offload, "Keywords for one of our classes", Capturable.__annotations__)
