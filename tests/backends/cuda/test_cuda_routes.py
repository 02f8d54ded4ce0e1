"""Which batches go to PyTorch's fused kernels, and how many calls the others take."""

import pytest
import torch
from format_support import FORMATS, make
from support import assert_close, assert_same, each, sample, samples
from torch.utils._python_dispatch import TorchDispatchMode

import torch_foreach as fe
from torch_foreach._core.native import native

SHAPES = [(3, 11), (70,), (1,)]
by_default = pytest.mark.parametrize("device", ["chain"], indirect=True)


def stepped(optimizer_of, params, gradients):
    optimizer = optimizer_of(params)
    for grads in gradients:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer.step()
    return params


def doubles(tensors):
    return [x.to(torch.float64, copy=True) for x in tensors]


@by_default
@each(
    "name, options",
    [
        ("Adam", {"weight_decay": 0.1}),
        ("AdamW", {"amsgrad": True, "maximize": True, "capturable": True}),
        ("AdamW", {"lr": torch.tensor(0.125), "betas": (torch.tensor(0.5), torch.tensor(0.75))}),
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5, "maximize": True, "weight_decay": 0.1}),
    ],
)
def test_what_pytorch_fuses_goes_to_its_kernel(name, options, device, routes):
    start, gradients = samples(SHAPES), [samples(SHAPES) for _ in range(3)]
    options = {"lr": 0.125} | options
    there = device.put(gradients)
    ours = stepped(lambda x: getattr(fe.optim, name)(x, **options), device.put(start), there)
    options.pop("capturable", None)
    theirs = stepped(
        lambda x: getattr(torch.optim, name)(x, **options), doubles(start), map(doubles, gradients)
    )
    assert_close(device.get(ours), [x.float() for x in theirs])
    assert_same(device.get(there[-1]), gradients[-1])
    assert routes == ["fused"] * 3


@by_default
@each("case", ["transposed gradient", "gaps", "wide state", "cautious", "rate on the device"])
def test_what_that_kernel_would_get_wrong_does_not(case, device, routes):
    dtype = torch.bfloat16 if case == "wide state" else torch.float64
    start, grad = sample((6, 6), dtype), sample((6, 6), dtype)
    options = {
        "wide state": {"state_dtype": torch.float32},
        "cautious": {"cautious": True},  # in a first step, all of the update agrees
        "rate on the device": {"lr": device.put(torch.tensor(0.1, dtype=torch.float64))},
    }.get(case, {})
    param, own = device.put([start, grad])
    if case == "transposed gradient":
        own = own.T.contiguous().T
    elif case == "gaps":
        param, own = (x.repeat_interleave(2, 1)[:, ::2] for x in (param, own))
    stepped(lambda x: fe.optim.AdamW(x, **{"lr": 0.1} | options), [param], [[own]])
    (expected,) = stepped(lambda x: torch.optim.AdamW(x, 0.1), doubles([start]), [doubles([grad])])
    assert_close([device.get(param)], [expected.to(dtype)])
    assert routes and "fused" not in routes


@by_default
def test_clipped_gradients_are_copied_a_slice_at_a_time(device, routes, monkeypatch):
    monkeypatch.setattr("torch_foreach._backends.cuda.SLICE_ELEMENTS", 40)
    start, grads = samples(SHAPES), samples(SHAPES)
    ours, there = device.put([start, grads])
    stepped(lambda x: fe.optim.SGD(x, lr=0.5, max_grad_norm=1.0), ours, [there])
    norm = torch.cat([x.double().flatten() for x in grads]).norm() + 1e-6
    expected = [
        (x - 0.5 * grad.double() / norm).float() for x, grad in zip(start, grads, strict=True)
    ]
    assert_close(device.get(ours), expected)
    assert_same(device.get(there), grads)
    assert routes == ["chain", "fused", "fused", "fused"]


class Counter(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        # Views launch nothing, and a list of them is made in one call from Python.
        is_view = function.is_view or function is torch.ops.aten._local_scalar_dense.default
        self.calls += not is_view
        return function(*args, **kwargs or {})


@by_default
@each("form", ["stochastic", "capturable", *FORMATS])
@each("name", ["AdamW", "NAdam", "Lion"])
def test_the_calls_of_a_step_do_not_grow_with_the_list(name, form, device, monkeypatch):
    from torch_foreach._backends.cuda import execute

    others = {"stochastic": {"rounding": "stochastic"}, "capturable": {"capturable": True}}
    dtype, options = FORMATS.get(form) or (torch.bfloat16, others[form])
    run, counts = execute.run, []

    def counted(*arguments):
        with counter:
            return run(*arguments)

    monkeypatch.setattr(execute, "run", counted)
    for length in (2, 9):
        params, grads = device.put([samples([(4099,)] * length, dtype) for _ in range(2)])
        optimizer = make(name, params, **options)
        for _ in range(2):
            counter = Counter()
            stepped(lambda _, own=optimizer: own, params, [grads])
        counts.append(counter.calls)
    assert 0 < counts[0] == counts[1]


@pytest.mark.parametrize("device", ["kernels"], indirect=True)
def test_chains_and_kernels_draw_the_same_bits(device):
    start, grads = (samples([(5, 7), (2100,)], torch.bfloat16) for _ in range(2))

    def rounded(generates):
        with fe.cuda.use_generated_kernels(generates):
            build = lambda x: fe.optim.SGD(x, lr=2**-9, rounding="stochastic", seed=1)  # noqa: E731
            return device.get(stepped(build, device.put(start), [device.put(grads)] * 2))

    assert_same(rounded(True), rounded(False))


@by_default
def test_plain_tensors_can_stand_in_for_the_benchmark(device, routes, monkeypatch):
    if device.is_real:
        pytest.skip("a device needs no stand-in")
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda x: x.dim() > 0), raising=False)
    start, grads = samples(SHAPES), samples(SHAPES)
    native.stand_in(True)
    try:
        found = stepped(lambda x: fe.optim.SGD(x, lr=0.5), [x.clone() for x in start], [grads])
    finally:
        native.stand_in(False)
    assert_close(found, [x - 0.5 * grad for x, grad in zip(start, grads, strict=True)])
    assert routes == ["fused"]


@each("name", ["sum", "mean", "amax", "norm", "any"])
@each("dim, keepdim", [(-1, True), (0, False), ((1, 2), False), (1, True)])
def test_rows_and_columns_have_kernels(name, dim, keepdim, device, routes):
    xs = samples([(3, 5, 70), (40, 2, 1)])
    xs = [x > 1.5 for x in xs] if name == "any" else xs
    ours = getattr(fe, "max" if name == "amax" else name)
    found = device.get(ours(device.put(xs), dim=dim, keepdim=keepdim))
    theirs = torch.linalg.vector_norm if name == "norm" else getattr(torch, name)
    wide = xs if name == "any" else doubles(xs)
    assert_close(found, [theirs(x, dim=dim, keepdim=keepdim).to(xs[0].dtype) for x in wide])
    assert routes == (["kernel"] if device.generates else ["loop"] * 2)


@pytest.mark.parametrize("device", ["kernels"], indirect=True)
def test_dimensions_that_are_not_neighbours_go_to_pytorch(device, routes):
    xs = samples([(3, 5, 7)])
    assert_close(device.get(fe.sum(device.put(xs), dim=(0, 2))), [xs[0].sum((0, 2))])
    assert routes == ["loop"]


@pytest.mark.parametrize("device", ["kernels"], indirect=True)
def test_a_rule_with_rows_uses_those_kernels(device, routes):
    @fe.fuse
    def normalise(x, scale):
        scale.copy_(x.square().mean(-1, keepdim=True))
        x.div_(scale.sqrt())

    xs = samples([(33, 70), (2, 3)])
    there, scales = device.put([xs, samples([(33, 1), (2, 1)])])
    normalise(there, scales)
    expected = [x / x.square().mean(-1, keepdim=True).sqrt() for x in doubles(xs)]
    assert_close(device.get(there), [x.float() for x in expected])
    assert "kernel" in routes and "loop" not in routes
