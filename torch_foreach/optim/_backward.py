"""`step_in_backward()`: steps parameters, a bucket at a time, as their gradients become final."""

import functools
import gc
import math
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from .._core.private_torch import current_backward_pass, factor_of, scale_of
from ._ranks import is_distributed

# Enough to hide the fixed cost of a step, and little enough that the gradients are in the cache.
BUCKET_BYTES = 4 << 20

_SCALERS: weakref.WeakKeyDictionary[Optimizer, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


class Stepper(Protocol):
    def take(self, params: Sequence[Tensor]) -> None:
        """Afterwards it no longer needs their `.grad`."""

    def finish(self) -> None: ...


@contextmanager
def stepping_in_backward(optimizer: Optimizer) -> Iterator[None]:
    # DDP and FSDP reduce gradients after autograd has finished with them, unseen by any hook.
    waits = is_distributed()
    if waits:
        warnings.warn(
            f"{_label(optimizer)} in a distributed job, a gradient may yet be reduced over the "
            "ranks, so step_in_backward steps when its block ends, and saves no memory",
            stacklevel=3,
        )
    with _Interceptor(optimizer, waits) as interceptor:
        yield
    if waits or not interceptor.has_run:
        optimizer.step()
        optimizer.zero_grad()


def _label(optimizer: Optimizer) -> str:
    return f"foreach.{type(optimizer).__name__}:"


class _Interceptor(TorchFunctionMode):
    """Sees the call of `backward`, and so its graph, before any gradient is made."""

    def __init__(self, optimizer: Optimizer, waits: bool) -> None:
        super().__init__()
        self.optimizer, self.waits, self.has_run = optimizer, waits, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not Tensor.backward and func is not torch.autograd.backward:
            return func(*args, **kwargs)
        label = _label(self.optimizer)
        if self.has_run:
            raise RuntimeError(
                f"{label} step_in_backward takes one backward pass, and has had it; to accumulate "
                "gradients, put only the last one inside"
            )
        if kwargs.get("create_graph"):
            raise RuntimeError(f"{label} step_in_backward cannot keep a graph of the gradients")
        given = args[0] if isinstance(args[0], (tuple, list)) else args[:1]
        nodes = [x.grad_fn if isinstance(x, Tensor) else x.node for x in given]
        roots = [node for node in nodes if node is not None]
        if _is_scaled(self.optimizer, roots, kwargs.get("gradient", kwargs.get("grad_tensors"))):
            raise RuntimeError(
                f"{label} step_in_backward cannot go with a GradScaler, which must see all the "
                "gradients before any parameter moves; call backward() and scaler.step()"
            )
        self.has_run, run = True, functools.partial(func, *args, **kwargs)
        # Through `step`, so that its hooks and the schedulers that wrap it see one.
        return run() if self.waits else self.optimizer.step(Backward(self.optimizer, roots, run))


def _reachable(roots: Iterable[Any]) -> Iterator[Any]:
    seen = set(roots)
    pending = list(seen)
    while pending:
        yield (node := pending.pop())
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                pending.append(parent)


def _is_scaled(optimizer: Optimizer, roots: list[Any], seeds: Any) -> bool:
    """Whether some factor of the loss, or its own gradient, is the scale of a GradScaler."""
    seeds = seeds if isinstance(seeds, (tuple, list)) else [seeds]
    factors = [x for x in (*map(factor_of, _reachable(roots)), *seeds) if isinstance(x, Tensor)]
    values = {x.item() for x in factors if not x.dim() and not x.requires_grad} - {1}
    # Nothing leads from a scale to its scaler, and a search is slow. So it is repeated only for a
    # factor like those that scalers usually have.
    is_likely = any(value >= 256 and math.frexp(value)[0] == 0.5 for value in values)
    if is_likely or (values and optimizer not in _SCALERS):
        found = (x for x in gc.get_objects() if issubclass(type(x), torch.amp.GradScaler))
        _SCALERS[optimizer] = weakref.WeakSet(found)
    scales = map(scale_of, _SCALERS[optimizer]) if values else ()
    return any(scale is not None and scale.item() in values for scale in scales)


def _used_by(function: Any) -> list[Tensor] | None:
    """The parameters of a checkpointed function, if it is a module's."""
    while isinstance(function, functools.partial):
        function = function.func
    module = getattr(function, "__self__", function)
    return list(module.parameters()) if isinstance(module, torch.nn.Module) else None


class Backward:
    """A backward pass, which `step` is given as its closure.

    A gradient is final once autograd has accumulated it, unless a reentrant checkpoint is still to
    run: that is a backward pass of its own, which may read the parameter and add to its gradient.
    """

    def __init__(self, optimizer: Optimizer, roots: list[Any], backward: Callable[[], Any]) -> None:
        self._label, self._roots, self._backward = _label(optimizer), roots, backward
        self._params = {id(p): p for group in optimizer.param_groups for p in group["params"]}
        self._awaited: Counter[int] = Counter()  # how many sources each gradient still has
        self._outer: int | None = None
        self._bucket: list[Tensor] = []
        self._bytes = 0
        self._taken: set[int] = set()
        self._lock = threading.Lock()  # each device has a thread of its own

    def __call__(self) -> Any:
        raise RuntimeError(f"{self._label} this backward pass is for its own step method alone")

    def run(self, stepper: Stepper) -> None:
        self._stepper = stepper
        try:
            with ExitStack() as hooks:
                for handle in self._watch():
                    hooks.callback(handle.remove)
                self._backward()
            # Some gradients come from earlier passes, or from sources that are not known.
            self._bucket = [p for key, p in self._params.items() if key not in self._taken]
            self._flush()
            stepper.finish()
        except BaseException as error:
            if self._taken:
                note = f"{self._label} some parameters have stepped in this backward pass already"
                first, *rest = error.args or ("",)
                error.args = (
                    (f"{first}\n{note}", *rest) if isinstance(first, str) else (*error.args, note)
                )
            raise

    def _watch(self) -> Iterator[Any]:
        for node in _reachable(self._roots):
            if id(getattr(node, "variable", None)) in self._params:
                self._awaited[id(node.variable)] += 1
            elif hasattr(node, "run_function"):  # PyTorch's checkpoint, and others made like it
                used = _used_by(node.run_function)
                keys = self._params.keys() & map(
                    id, self._params.values() if used is None else used
                )
                self._awaited.update(keys)
                yield node.register_hook(functools.partial(self._checkpoint_done, keys))
        for root in self._roots:
            yield root.register_prehook(self._started)
        for param in self._params.values():
            if param.requires_grad:
                yield param.register_post_accumulate_grad_hook(self._accumulated)

    def _started(self, _: Any) -> None:
        self._outer = current_backward_pass()

    def _accumulated(self, param: Tensor) -> None:
        if id(param) in self._taken:
            raise RuntimeError(
                f"{self._label} a parameter of shape {tuple(param.shape)} got more gradient, from "
                "a nested backward pass, after it had stepped; checkpoint with use_reentrant=False"
            )
        if current_backward_pass() == self._outer:
            self._arrived(id(param))

    def _checkpoint_done(self, keys: set[int], *_: Any) -> None:
        for key in keys:
            self._arrived(key)

    def _arrived(self, key: int) -> None:
        with self._lock:
            self._awaited[key] -= 1
            if self._awaited[key] == 0 and self._params[key].grad is not None:
                self._bucket.append(self._params[key])
                self._bytes += self._params[key].nbytes
                if self._bytes >= BUCKET_BYTES:
                    self._flush()

    def _flush(self) -> None:
        bucket = [param for param in self._bucket if param.grad is not None]
        self._bucket, self._bytes = [], 0
        if bucket:
            self._stepper.take(bucket)
        for param in bucket:
            self._taken.add(id(param))
            param.grad = None
