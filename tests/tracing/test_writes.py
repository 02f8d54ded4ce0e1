"""A write in a fused function means what it does in the plain one, or is refused."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, clones, each, natively, refused, samples

import torch_foreach as fe

SHAPES = [(3,), (40, 50)]


def function_of(body):
    exec(f"def f(x, y): {body}", names := {"torch": torch, "F": F, "copy": copy})
    return names["f"]


@each("dtype", [torch.float32, torch.bfloat16])
@each(
    "body",
    [
        *("x.copy_(y)", "x.fill_(2.5)", "x.fill_(y.max())", "x.zero_()", "torch.relu_(x)"),
        *("torch.mul(y, 2, out=x)", "x.masked_fill_(y > 0, 3)", "F.relu(x, inplace=True)"),
        *("torch.nn.ReLU(True)(x)", "torch.nn.init.zeros_(x)", "torch.nn.init.ones_(x)"),
        *("z = x; z += y", "x.neg_().add_(y)", "(+x).mul_(2)", "x.clone().zero_(); y += x"),
        "old = x.clone(); x.copy_(y); y.copy_(old)",
    ],
)
def test_ways_to_write(body, dtype):
    function, xs, ys = function_of(body), samples(SHAPES, dtype), samples(SHAPES, dtype)
    expected = clones(xs), clones(ys)
    list(map(function, *expected))
    fe.fuse(function)(y=ys, x=xs)
    assert_same(xs + ys, [*expected[0], *expected[1]])


@each(
    "body",
    [
        *("x[...] = y", "x[:] = y", "x[y > 0] = 0", "x.data = y", "x.grad = y", "x.data.add_(1)"),
        *("x.detach().add_(1)", "x.float().add_(1)", "x.contiguous().zero_()", "x.set_(y)"),
        *("x.view(-1).zero_()", "copy.copy(x).zero_()", "torch._foreach_add_([x], 1)"),
        *("torch.nn.init.constant_(x, 2)", "torch.nn.init.normal_(x)", "x.requires_grad = True"),
    ],
)
def test_writes_that_cannot_be_followed_are_refused(body):
    xs, ys = samples(SHAPES), samples(SHAPES)
    with refused(fe.FuseError, "cannot fuse", xs, ys):
        fe.fuse(function_of("y += 1; " + body))(xs, ys)


def test_an_operator_rebinds_a_number_and_is_refused_for_a_tensor():
    @fe.fuse
    def counted(x, *, step):
        step += 1
        x *= step

    xs = [torch.ones(2)]
    for _ in range(2):
        counted(xs, step=1)
        for step in (torch.tensor(1.0), [torch.tensor(1.0)]):
            with refused(fe.FuseError, "would write the tensor `step`", xs):
                counted(xs, step=step)
    assert xs[0].tolist() == [4, 4]


def test_a_method_writes_a_list_of_scalars():
    xs, steps = [torch.ones(2)], [torch.tensor(256.0, dtype=torch.bfloat16)]
    fe.fuse(lambda x, *, step: x.mul_(step.add_(2.5)))(xs, step=steps)
    assert (xs[0].tolist(), steps[0].item()) == ([258, 258], 258)


def test_no_grad_in_a_body_is_refused_where_it_matters():
    @fe.fuse
    def scaled(x):
        with torch.no_grad():
            most = x.max()
        return x / most

    xs = [torch.tensor([1.0, 2.0], requires_grad=True)]
    with torch.no_grad():
        assert scaled(xs)[0].tolist() == [0.5, 1]
    with pytest.raises(fe.FuseError, match="turns gradients off"):
        scaled(xs)


@each("dtype", [torch.bfloat16, torch.float16])
def test_kahan_summation_reads_back_what_was_stored(dtype):
    @fe.fuse
    def kahan(p, c):
        old = p.clone()
        p.add_(c)
        c.add_(old - p)

    ps = [torch.ones(3, dtype=dtype), torch.linspace(1, 2, 5000).to(dtype)]
    cs = [torch.full((3,), -0.001, dtype=dtype), (torch.randn(5000) / 100).to(dtype)]
    expected = clones(ps), clones(cs)
    list(map(kahan.__wrapped__, *expected))
    with natively():
        kahan(ps, cs)
    assert_same(ps + cs, [*expected[0], *expected[1]])


@each(
    "body, expected",
    [
        ("x += y; x += y; x += y", 1 + 2**-7),
        ("x += y; x.abs(); x += y; x.abs(); x += y", 1),
        ("x.copy_(x + y + y + y)", 1 + 2**-7),
        ("t = x.clone(); t += y; t += y; t += y; x.copy_(t)", 1 + 2**-7),
        ("x.copy_((x + y).to(x.dtype) + y)", 1),
        ("t = x.clone(); t.copy_(x + y); x.copy_(t + y)", 1),
    ],
)
def test_where_16_bit_values_are_rounded(body, expected):
    x, y = torch.ones(1, dtype=torch.bfloat16), torch.tensor([3 * 2**-10], dtype=torch.bfloat16)
    fe.fuse(function_of(body))([x], [y])
    assert x.item() == expected


STATEMENTS = [
    *("x += 1", "y *= 2", "x.copy_(t)", "y -= t", "t = y.clone()", "t = x.clone()", "t = y * 2"),
    *("t += x", "x.zero_()", "t = t + y.sum()", "y.copy_(x * 3)", "t = y * 2 - t"),
]


@each("ending", ["; return t * 1, y * 2", "; x += y"])
@each("tracked", [False, True])
def test_arguments_on_one_memory_see_each_write_in_order(ending, tracked):
    chance = random.Random(0)
    for _ in range(150):
        body = "; ".join(["t = x * 1", *chance.choices(STATEMENTS, k=chance.randint(1, 5))])
        function, results = function_of(body + ending), []
        for fuses in (False, True):
            leaf = torch.arange(1.0, 6, dtype=torch.float64, requires_grad=tracked)
            x = leaf * 1
            outputs = (fe.fuse(function)([x], [x]) if fuses else function(x, x)) or ()
            outputs = [y[0] if fuses else y for y in outputs]
            if tracked:
                sum(outputs, x).sum().backward()
            results.append([*outputs, x, leaf.grad])
        torch.testing.assert_close(*results, rtol=0, atol=0, msg=body)


def test_sgn_of_a_complex_entry():
    x = torch.tensor([3 + 4j, 0])
    torch.testing.assert_close(fe.fuse(lambda x: x.sgn())([x])[0], x.sgn())


def test_gradients_through_writes_to_a_handed_entry():
    function = function_of("x *= y; x *= y; return x + y")
    inputs = [torch.randn(3, dtype=torch.complex128, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(lambda x, y: fe.fuse(function)([x * 1], [y]), inputs)


@each("tracked", [False, True])
@each("dtype", [torch.float32, torch.complex64])
@each(
    "body, odd",
    [
        ("x += 1; return y.abs().max()", torch.ones(0)),
        ("x += 1; return y.abs().argmin()", torch.ones(2, 0)),
        ("x += 1; return x * y", torch.ones(4)),
        ("y += 1; x += y", torch.ones(2, 3)),
        ("y += 1; x += y", torch.ones(2)),
        ("x += 1; y /= 2", torch.ones(5, dtype=torch.int64)),
    ],
)
def test_an_error_half_way_through_an_entry_changes_nothing(body, odd, dtype, tracked):
    xs = [torch.ones(3, dtype=dtype, requires_grad=tracked) * 1 for _ in range(3)]
    ys = [torch.ones(3), torch.ones(3), odd]
    with refused((RuntimeError, IndexError), r"entry 2|\[2\]", xs, ys):
        fe.fuse(function_of(body))(xs, ys)
