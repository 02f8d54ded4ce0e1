"""Runs each test on both paths: on a GPU if there is one, and else on the CPU standing in."""

import contextlib
import inspect
import re

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

from torch_foreach import cuda
from torch_foreach._backends import cuda as backend
from torch_foreach._backends.cuda.expressions import ELEMENTWISE


class StandIn(torch.Tensor):
    """CPU memory that says it is on a GPU. As a subclass, the engine hands it over."""

    is_cuda = True
    may_synchronise = True

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function.__name__ in ("item", "tolist", "__bool__", "__int__", "__float__"):
            assert cls.may_synchronise, f"{function.__name__} would wait for the device"
        return super().__torch_function__(function, types, args, kwargs)

    def cpu(self):
        return self.as_subclass(torch.Tensor).clone()


class Device:
    """Moves nested tensors there and back. Both ways copy, and keep the strides of dense ones."""

    def __init__(self, is_real, generates):
        self.is_real, self.generates = is_real, generates

    def put(self, values):
        def move(x):
            return x.cuda() if self.is_real else x.clone().as_subclass(StandIn)

        return tree_map_only(torch.Tensor, move, values)

    def get(self, values):
        def move(x):
            return x.detach().as_subclass(torch.Tensor).to("cpu", copy=True)

        return tree_map_only(torch.Tensor, move, values)

    @contextlib.contextmanager
    def never_waiting(self):
        """Fails if the host waits for the device within."""
        StandIn.may_synchronise = False
        if self.is_real:
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            StandIn.may_synchronise = True
            if self.is_real:
                torch.cuda.set_sync_debug_mode("default")


def stand_in_for_a_gpu(patch):
    gather = backend.gather

    def gather_on_device(*arguments):
        result = gather(*arguments)
        return None if result is None else result.as_subclass(StandIn)

    patch.setattr(backend, "gather", gather_on_device)
    patch.setattr(
        backend, "beside", lambda x, _: x if x.is_cuda else x.clone().as_subclass(StandIn)
    )
    backend.PLAIN_TYPES.add(StandIn)


def in_place_of_libdevice(name):
    """Triton's interpreter has no libdevice. With these, the lines that call it are tested."""
    own = {
        "ilogb": lambda x: np.frexp(x)[1] - 1,
        "ldexp": lambda x, n: np.ldexp(x, n.astype(np.int32)),
    }
    if function := own.get(name) or getattr(np, name, None):
        return function
    function = getattr(torch, name, None) or getattr(torch.special, name)
    return lambda *blocks: function(*map(torch.from_numpy, blocks)).numpy()


def interpret_kernels(patch):
    """As TRITON_INTERPRET=1, which would have to be set before anything imports Triton."""
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime.interpreter import InterpretedFunction, TensorHandle

    from torch_foreach._backends.cuda import functions

    def on_blocks(function):
        def call(x, *rest):
            wide = [block.handle.data.astype(np.float64) for block in (x, *rest)]
            result = function(*wide).astype(x.handle.data.dtype)
            return tl.tensor(TensorHandle(result, x.dtype), x.type)

        return call

    def interpreted(function):
        if "interpreted" not in vars(function):
            function.interpreted = InterpretedFunction(function.fn)
        return function.interpreted

    def launcher(kernel, grid):
        def launch(*arguments, **options):
            with np.errstate(all="ignore"):
                interpreted(kernel)[grid](*arguments, **options)

        return launch

    def call(function, *arguments, **options):
        # Triton's own functions use another alias of the language, which the call then patches.
        is_ours = function.fn.__module__.startswith("torch_foreach")
        target = interpreted(function)
        return (target.rewrite() if is_ours else target)(*arguments, **options)

    patch.setattr(triton.JITFunction, "__getitem__", launcher)
    patch.setattr(triton.JITFunction, "__call__", call)
    for name in set(
        re.findall(r"libdevice\.(\w+)", f"{ELEMENTWISE} {inspect.getsource(functions)}")
    ):
        patch.setattr(libdevice, name, on_blocks(in_place_of_libdevice(name)))


@pytest.fixture(params=["chain", "kernels"])
def device(request, monkeypatch):
    device = Device(is_real=torch.cuda.is_available(), generates=request.param == "kernels")
    if device.generates:
        pytest.importorskip("triton")
    if not device.is_real:
        stand_in_for_a_gpu(monkeypatch)
        if device.generates:
            interpret_kernels(monkeypatch)
    with cuda.use_generated_kernels(device.generates):
        yield device


@pytest.fixture
def routes(device, monkeypatch):
    """What runs, in order: "kernel" or "chain" for each pass, "fused" for a kernel of PyTorch's
    for a whole step, and "loop" for each entry left over.

    A lone op that is one of PyTorch's list ops leaves nothing here.
    """
    from torch_foreach._backends import eager
    from torch_foreach._backends.cuda import chain
    from torch_foreach.optim import _pytorch_kernels

    seen = []

    def watch(module, name, label, count=lambda *arguments: 1):
        original = getattr(module, name)

        def watched(*arguments):
            result = original(*arguments)
            seen.extend([] if result is None else [label] * count(*arguments))
            return result

        monkeypatch.setattr(module, name, watched)

    watch(chain, "run", "chain")
    watch(_pytorch_kernels, "fused_kernel", "fused")
    watch(eager, "loop", "loop", lambda call: len(call.entries))
    if device.generates:
        from torch_foreach._backends.cuda import launch

        watch(launch, "run", "kernel")
        watch(launch, "run_groups", "kernel")
    return seen


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
