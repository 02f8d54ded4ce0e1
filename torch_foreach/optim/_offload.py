"""`Offload`: an optimiser whose state and step are on the host, for a model that is anywhere."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Concatenate, ParamSpec, overload

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._core.private_torch import never_compiled, version_of
from . import _parcel, _step
from ._backward import Backward, stepping_in_backward
from ._base import FusedOptimizer, Loss, Params
from ._collect import refuse_sparse
from ._ema import EMA, Work
from ._keywords import Capturable, explain_keywords
from ._link import Link
from ._options import GROUP_KEYWORDS, OPTIMIZER_KEYWORDS, Group
from ._update import is_built_in

P = ParamSpec("P")

_BUCKET_BYTES = 16 << 20
_AHEAD = 2  # buckets that are on their way down while one is stepped
_INNER_ATTRIBUTES = {*GROUP_KEYWORDS, *OPTIMIZER_KEYWORDS, "grad_norm"} - {"ema"}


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
        self.ema = kwargs.pop("ema", None)
        self._inner: Any = None
        self._start()
        super().__init__(params, {})
        groups = [self._twinned(group) for group in self.param_groups]
        self._inner = optimizer_class(groups, *args, **kwargs)
        if isinstance(self._inner, torch.optim.LBFGS):
            raise TypeError(
                "foreach.Offload: LBFGS runs the model within its step, which it cannot here"
            )
        self.defaults = self._inner.defaults
        self._take_back()

    def _start(self) -> None:
        self._twins: dict[Tensor, Tensor] = {}
        self._seen: dict[Tensor, Any] = {}  # each parameter, as it was when its twin equalled it
        self._links: dict[torch.device, Link] = {}
        self._is_training = False

    def __getattr__(self, name: str) -> Any:
        if name in _INNER_ATTRIBUTES:
            return getattr(self._inner, name)
        if name in ("train", "eval") and hasattr(self._inner, name):
            return functools.partial(self._switch_mode, name)
        raise AttributeError(f"'Offload' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "ema" and value is not None:
            if not isinstance(value, EMA):
                raise TypeError(f"foreach.Offload: ema must be an EMA, not {type(value).__name__}")
            value._attach(self)
        if name in _INNER_ATTRIBUTES:
            getattr(self._inner, name)  # which raises if the inner class has no such keyword
            setattr(self._inner, name, value)
        else:
            super().__setattr__(name, value)

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _twin(self, param: Tensor) -> Tensor:
        twin = self._twins.get(param)
        if twin is None or (twin.dtype, twin.shape) != (param.dtype, param.shape):
            if hasattr(param, "placements"):
                raise TypeError(
                    "foreach.Offload: for sharded parameters, give FSDP2 a CPUOffloadPolicy and "
                    "use the optimiser itself"
                )
            pins = param.requires_grad and not param.is_cpu
            with torch.inference_mode(False):
                twin = self._twins[param] = torch.empty_like(param, device="cpu", pin_memory=pins)
            twin.grad_dtype = None
            self._seen.pop(param, None)
        return twin

    def _refresh(self, params: Iterable[Tensor]) -> None:
        """Fetches those that something else has written, such as a checkpoint being loaded."""
        for param in params:
            twin = self._twin(param)
            if self._seen.get(param) != _mark(param):
                twin.copy_(param.detach())
                self._seen[param] = _mark(param)

    def _twinned(self, group: Group) -> Group:
        self._refresh(param for param in group["params"] if param.requires_grad)
        return group | {"params": [self._twin(param) for param in group["params"]]}

    @contextmanager
    def _hosted(self) -> Iterator[Any]:
        """The inner optimiser has groups and state only within, so that ours are the only ones."""
        inner = self._inner
        inner.param_groups = [self._twinned(group) for group in self.param_groups]
        inner.state.update({self._twins.get(key, key): own for key, own in self.state.items()})
        try:
            yield inner
        finally:
            self._take_back()

    def _take_back(self) -> None:
        inner, originals = self._inner, {twin: param for param, twin in self._twins.items()}
        for group, own in zip(self.param_groups, inner.param_groups, strict=False):
            for key in group.keys() - own.keys():
                del group[key]
            group.update(own, params=group["params"])
        self.state.clear()
        self.state.update({originals.get(key, key): own for key, own in inner.state.items()})
        inner.param_groups, inner.state = [], defaultdict(dict)

    def _by_link(self, params: Sequence[Tensor]) -> Iterator[tuple[Link, list[Tensor]]]:
        for device in dict.fromkeys(param.device for param in params):
            if device not in self._links:
                self._links[device] = Link(device)
            yield self._links[device], [param for param in params if param.device == device]

    def _upload(self, link: Link, params: Sequence[Tensor]) -> None:
        link.upload(params, [self._twins[param] for param in params])
        self._seen.update({param: _mark(param) for param in params})

    def add_param_group(self, param_group: Group) -> None:
        if self._inner is None:
            return super().add_param_group(param_group)
        given = set(param_group) if isinstance(param_group, dict) else set()
        with self._hosted() as inner:
            super().add_param_group(param_group)
            try:
                own = {key: param_group[key] for key in {*given, "param_names"} & {*param_group}}
                inner.add_param_group(self._twinned(own))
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
        if not self._is_training:  # until now, weights are often set through `.data`
            self._seen.clear()
            self._is_training = True
        if isinstance(closure, Backward):
            with self._hosted(), _Transfers(self, True) as transfers:
                return closure.run(transfers)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        params = list({param: None for param in self._params() if param.grad is not None})
        with self._hosted() as inner, torch.no_grad():
            norm, in_parts = None, self._takes_parts()
            if in_parts:
                for group in self.param_groups:
                    for index, param in enumerate(group["params"]):
                        if param.grad is not None and param.grad.layout != torch.strided:
                            refuse_sparse(inner, index)
                if _step.needs_norm(inner):  # on the device, before anything is sent
                    norm = _step.norm_of(inner, _step.gradients(self.param_groups), self)
                    inner._grad_norm[0], norm = norm, norm.cpu()
                    if inner.skip_nonfinite and not norm.isfinite():
                        return loss
            with _Transfers(self, in_parts, norm, _step.is_a_trial(self.param_groups)) as transfers:
                for bucket in _buckets(params) if in_parts else [params]:
                    transfers.take(bucket)
                transfers.finish()
        return loss

    def _takes_parts(self) -> bool:
        """Not if the step, or a subclass's options, may depend on all the gradients."""
        inner = self._inner
        if not isinstance(inner, FusedOptimizer) or not is_built_in(type(inner).options):
            return False
        return inner._has_usual_step() and not inner._spans_the_list(self.param_groups)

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
        with self._hosted() as inner:
            self._refresh([param])
            if not isinstance(inner, FusedOptimizer):
                return self._twins[param].to(torch.float32, copy=True)
            return inner.master_weight(self._twins[param])

    def _switch_mode(self, name: str, *args: Any, **kwargs: Any) -> None:
        """A schedule-free optimiser's `train` and `eval` move the weights."""
        params = [param for param in self._params() if self.state.get(param)]
        with self._hosted() as inner:
            self._refresh(params)
            getattr(inner, name)(*args, **kwargs)
        for link, own in self._by_link(params):
            link.download([])()
            self._upload(link, own)
            link.finish()

    @never_compiled
    def state_dict(self, **options: Any) -> dict[str, Any]:
        def replace(*_: Any) -> dict[str, Any]:
            with self._hosted() as inner:
                return _parcel.drop(inner.state_dict(**options))

        with self.register_state_dict_post_hook(replace, prepend=True):
            return super().state_dict()

    @never_compiled
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        def load(_: Any, given: dict[str, Any]) -> dict[str, Any]:
            """PyTorch's loader leaves state that is keyed by parameters where it is."""
            with self._hosted() as inner:
                inner.load_state_dict(given)
            pairs = zip(self.param_groups, given["param_groups"], strict=True)
            groups = [group | {"params": saved["params"]} for group, saved in pairs]
            return {"state": dict(self.state), "param_groups": groups}

        with self.register_load_state_dict_pre_hook(load):
            super().load_state_dict(_parcel.unwrapped(state_dict))
        self._is_training = False

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_inner": self._inner, "ema": self.ema}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_inner" in state:
            self.ema = state["ema"]
            self._start()


def _mark(param: Tensor) -> Any:
    return version_of(param), param.data_ptr()


def _buckets(params: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket, size = [], 0
    for param in params:
        bucket.append(param)
        if (size := size + param.nbytes) >= _BUCKET_BYTES or param is params[-1]:
            yield bucket
            bucket, size = [], 0


explain_keywords(Offload, "Keywords for one of our classes", Capturable.__annotations__)


class _Transfers(AbstractContextManager["_Transfers"]):
    """One step. While the host steps a bucket, later ones come down and earlier ones go up."""

    def __init__(
        self, owner: Offload, in_parts: bool, norm: Tensor | None = None, is_trial: bool = False
    ) -> None:
        self._owner, self._parts = owner, None
        self._coming: deque[list[tuple[Link, list[Tensor], Callable[[], list[Tensor]]]]] = deque()
        ema = None if is_trial else owner.ema
        self._averages: Work | None = None if ema is None else ema._share(owner)
        decay = 0.0 if ema is None else ema._decay
        if in_parts:
            work = self._averages
            if work is not None:  # an average that is on the host moves within the pass
                stepped = [x.is_cpu and x.requires_grad and x in owner._twins for x in work.values]
                pairs = zip(work.values, stepped, strict=True)
                work = work._replace(values=[owner._twins[x] if own else x for x, own in pairs])
            self._parts, self._averages = (
                _step.Parts(owner._inner, work, decay, norm, is_trial),
                None,
            )

    def take(self, params: Sequence[Tensor]) -> None:
        self._owner._refresh(params)
        shares: list[Any] = list(self._owner._by_link(params))
        self._coming.append(
            [(link, own, link.download([p.grad for p in own])) for link, own in shares]
        )
        # Nothing is gained by holding gradients that are on the host already.
        while len(self._coming) > (0 if all(param.is_cpu for param in params) else _AHEAD):
            self._step_next()

    def _step_next(self) -> None:
        bucket, twins = self._coming.popleft(), []
        try:
            for _, params, wait in bucket:
                for param, grad in zip(params, wait(), strict=True):
                    twins.append(self._owner._twins[param])
                    twins[-1].grad = grad
            self._owner._inner.step() if self._parts is None else self._parts.take(twins)
        finally:
            for twin in twins:
                twin.grad = None
        for link, params, _ in bucket:
            self._owner._upload(link, params)

    def finish(self) -> None:
        while self._coming:
            self._step_next()
        self.__exit__()
        if self._parts is not None:
            self._parts.finish()
        if self._averages is not None:
            self._averages.run(self._owner.ema._decay)

    def __exit__(self, *_: Any) -> None:
        for link in self._owner._links.values():
            link.finish()
