"""What every routine promises: out=, hand-overs, derivatives, transforms and compilation."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_same, clones, each, refused, samples
from torch.autograd import gradcheck, gradgradcheck

import torch_foreach as fe

SHAPES = [(3, 4), (2, 4)]
INDEX = torch.tensor([[0, 5], [5, -1]])

# Ours on two lists, and PyTorch's on an entry of each.
CALLS = {
    "flip": (lambda xs, ys, **k: fe.flip(xs, (0, 1), **k), lambda x, y: x.flip(0, 1)),
    "pad": (
        lambda xs, ys, **k: fe.pad(xs, (1, -1, 0, 2), value=2.0, **k),
        lambda x, y: F.pad(x, (1, -1, 0, 2), value=2.0),
    ),
    "take": (lambda xs, ys, **k: fe.take(xs, [INDEX] * len(xs), **k), lambda x, y: x.take(INDEX)),
    "softmax": (lambda xs, ys, **k: fe.softmax(xs, 0, **k), lambda x, y: x.softmax(0)),
    "rms_norm": (lambda xs, ys, **k: fe.rms_norm(xs, **k), lambda x, y: F.rms_norm(x, (4,))),
    "weighted": (
        lambda xs, ys, **k: fe.rms_norm(xs, weight=[ys[0][0], *ys[1:]], eps=0.1, **k),
        None,
    ),
    "mm": (lambda xs, ys, **k: fe.mm(xs, [y.t() for y in ys], **k), lambda x, y: x @ y.t()),
    "flatten": (lambda xs, ys, **k: fe.unflatten(fe.flatten(xs) * 2, ys, **k), lambda x, y: x * 2),
}


def loop(name, xs, ys):
    if name == "weighted":
        return [
            F.rms_norm(x, w.shape, w, 0.1) for x, w in zip(xs, [ys[0][0], *ys[1:]], strict=True)
        ]
    return list(map(CALLS[name][1], xs, ys))


def leaves(dtype=torch.float64):
    return [[x.requires_grad_() for x in samples(SHAPES, dtype)] for _ in range(2)]


@each("name", CALLS)
@each("kind", ["same", "transposed", "wider", "empty", "one buffer"])
def test_out(name, kind):
    xs, ys = samples(SHAPES), samples(SHAPES)
    expected, buffer = loop(name, xs, ys), torch.empty(2, 50)
    outs = [
        {
            "same": torch.empty_like(y),
            "transposed": torch.empty(y.shape[::-1]).t(),
            "wider": y.double() * 0,
            "empty": torch.empty(0),
            "one buffer": row[: y.numel()].view(y.shape),
        }[kind]
        for y, row in zip(expected, buffer, strict=True)
    ]
    versions = [out._version for out in outs]
    assert CALLS[name][0](xs, ys, out=outs) is outs
    assert_close([out.float() for out in outs], expected)
    assert all(out._version > before for out, before in zip(outs, versions, strict=True))


@each("name", CALLS)
def test_a_bad_out_changes_nothing(name):
    xs, ys = samples(SHAPES), samples(SHAPES)
    outs = [torch.zeros_like(loop(name, xs, ys)[0]), torch.zeros(7, 7)]
    with refused(RuntimeError, r"foreach.(?!clone)\w+: out\[1\] has shape \(7, 7\)", outs):
        CALLS[name][0](xs, ys, out=outs)
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        CALLS[name][0](*leaves(torch.float32), out=loop(name, xs, ys))


@each("name", ["flip", "softmax", "rms_norm"])
def test_out_may_be_the_input(name):
    xs = samples([(300, 4), (2, 4)])
    expected = loop(name, xs, xs)
    assert_close(CALLS[name][0](xs, xs, out=xs), expected)


@each("name", CALLS)
def test_freed_storage_is_an_error(name):
    xs = samples(SHAPES)
    xs[1].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"self\[1\] needs 32 bytes"):
        CALLS[name][0](xs, samples(SHAPES))


@each("name", CALLS)
def test_odd_entries_go_to_pytorch_alone(name):
    class Marked(torch.Tensor):
        pass

    xs, ys = samples(SHAPES), samples(SHAPES)
    for odd in (xs[1].as_subclass(Marked), torch._neg_view(xs[1])):
        with fe.explain() as report:
            actual = CALLS[name][0]([xs[0], odd], ys)
        assert_close(actual, loop(name, [xs[0], odd], ys))
        assert report.calls[0].paths[-1] == "pytorch"
        assert name == "flatten" or report.calls[0].paths[0] != "pytorch"


@each("name", CALLS)
def test_derivatives(name):
    xs, ys = leaves()

    def function(*tensors):
        return CALLS[name][0](tensors[:2], tensors[2:])

    assert gradcheck(function, (*xs, *ys), check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, (*xs, *ys))
    assert len({y.grad_fn for y in function(*xs, *ys)}) == 1


@each("name", sorted(set(CALLS) - {"flatten"}))
def test_entries_that_need_no_gradient_have_none(name):
    xs, ys = samples(SHAPES, torch.bfloat16), samples(SHAPES, torch.bfloat16)
    xs[1].requires_grad_()
    actual = CALLS[name][0](xs, ys)
    assert [y.requires_grad for y in actual] == [False, True]
    wide = [xs[0].double(), xs[1].detach().double().requires_grad_()]
    expected, seed = loop(name, wide, [y.double() for y in ys])[1], torch.randn_like(actual[1])
    torch.testing.assert_close(
        torch.autograd.grad(actual[1], xs[1], seed)[0],
        torch.autograd.grad(expected, wide[1], seed.double())[0].bfloat16(),
        rtol=2**-7,
        atol=2**-8,  # softmax's derivative is made from its rounded result
    )


@each("name", CALLS)
def test_func_transforms(name):
    batch, ys = [torch.randn(5, *shape) for shape in SHAPES], samples(SHAPES)

    def of(function):
        return torch.vmap(torch.func.grad(lambda xs: sum(y.sin().sum() for y in function(xs, ys))))(
            batch
        )

    assert_close(of(CALLS[name][0]), of(lambda xs, ys: loop(name, xs, ys)))


@each("backend", ["aot_eager", "inductor"])
def test_compiled_forward_and_backward(backend):
    def total(functions, xs, ys):
        return sum([y.sin().sum() for function in functions for y in function(xs, ys)])

    ours = [pair[0] for pair in CALLS.values()]
    plain = [lambda xs, ys, name=name: loop(name, xs, ys) for name in CALLS]
    compiled = torch.compile(total, fullgraph=True, backend=backend, dynamic=backend == "aot_eager")
    xs, ys = leaves()
    actual, expected = compiled(ours, xs, ys), total(plain, xs, ys)
    assert_close(
        [actual, *torch.autograd.grad(actual, xs + ys)],
        [expected, *torch.autograd.grad(expected, xs + ys)],
    )


@each("name", CALLS)
def test_exported(name):
    class Module(torch.nn.Module):
        def forward(self, xs, ys):
            return CALLS[name][0](xs, ys)

    xs, ys = samples(SHAPES), samples(SHAPES)
    exported = torch.export.export(Module(), (clones(xs), clones(ys)))
    assert "foreach" in str(exported.graph)
    assert_close(exported.module()(xs, ys), loop(name, xs, ys))


def test_the_registered_ops():
    (xs, ys), ops = leaves(), torch.ops.foreach
    for op, arguments in {
        ops.flip: (xs, [0]),
        ops.pad: (xs, [1, 1]),
        ops.take: (xs, [INDEX] * 2),
        ops.softmax: (xs,),
        ops.rms_norm: (xs, ys, [2, 2]),
        ops.mm: (xs, [y.detach().t().requires_grad_() for y in ys]),
        ops.flatten: (xs,),
        ops.unflatten: (torch.randn(20, requires_grad=True), samples(SHAPES)),
    }.items():
        torch.library.opcheck(op.default, arguments)
    outs = samples(SHAPES, torch.float64)
    with torch.no_grad():
        ops.flip.out(xs, [0], out=outs)
        assert_same(outs, [x.flip(0) for x in xs])
    for bad in (
        lambda: ops.flip([None], [0]),
        lambda: ops.rms_norm(outs, [], [1]),
        lambda: ops.rms_norm(outs, [], [-5, 9]),
        lambda: ops.pad(outs, [2**62, 2**62]),
        lambda: ops.mm(outs, outs[:1]),
    ):
        with pytest.raises((RuntimeError, TypeError, ValueError)):
            bad()
