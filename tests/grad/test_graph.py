"""How calls sit in the autograd graph, and under the machinery around it."""

import pytest
import torch
from support import (
    ELEMENTWISE_CASES,
    REDUCTION_CASES,
    assert_close,
    each,
    operands,
    sample,
    samples,
    usual_dtype,
)
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.utils.checkpoint import checkpoint

import torch_foreach as fe

SHAPES = [(3,), (2, 2)]


def leaves(dtype=torch.float32):
    return [x.requires_grad_() for x in samples(SHAPES, dtype)]


def saved_by(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function()
    return {x.data_ptr() for x in saved}


@each("mul", [fe.mul, torch.ops.foreach.mul])
def test_a_shared_scalar_gets_the_sum_over_all_entries(mul):
    xs, s = samples(SHAPES), torch.tensor(2.0, requires_grad=True)
    outputs = mul(xs, s)
    assert outputs[0].grad_fn is outputs[1].grad_fn
    fe.total_sum(outputs).backward()
    torch.testing.assert_close(s.grad, sum(x.sum() for x in xs))


def test_only_what_the_formula_needs_is_saved():
    xs, ys = leaves(), samples(SHAPES)
    assert saved_by(lambda: fe.add(xs, ys, alpha=3)) == set()
    assert saved_by(lambda: fe.sum(xs)) == set()
    assert saved_by(lambda: fe.mul(xs, ys)) == {y.data_ptr() for y in ys}
    assert not saved_by(lambda: fe.exp(xs)) & {x.data_ptr() for x in xs}


def test_entries_that_need_no_gradient_get_none():
    xs = [sample((3,)).requires_grad_(), sample((3,)), torch.arange(3)]
    assert [y.requires_grad for y in fe.mul(xs, 2)] == [True, False, False]
    assert [y.requires_grad for y in fe.mul_(fe.clone(xs), 2)] == [True, False, False]
    assert not fe.gt(xs, 0)[0].requires_grad


def test_unused_outputs_cost_nothing():
    xs = leaves()
    loss = fe.sin(xs)[1].sum()
    with fe.explain() as report:
        loss.backward()
    assert xs[0].grad is None
    assert [len(call.entries) for call in report] == [1]


def test_promoted_operands_get_gradients_in_their_own_dtypes():
    xs, ys = leaves(torch.bfloat16), leaves(torch.float64)
    fe.total_sum(fe.mul(xs, ys)).backward()
    assert_close([x.grad for x in xs + ys], [y.bfloat16() for y in ys] + [x.double() for x in xs])


def test_complex_gradients_come_from_pytorch():
    xs = leaves(torch.complex128)
    assert torch.autograd.gradcheck(lambda *xs: fe.addcmul(xs, xs, xs, value=2), xs)


def test_a_repeated_destination_differentiates_in_order():
    x = torch.tensor([3.0], requires_grad=True)
    y = x.clone()
    fe.mul_([y, y], [x, y])
    assert torch.autograd.grad(y, x)[0].item() == 4 * 3**3


def test_out_with_gradients_is_refused():
    with pytest.raises(RuntimeError, match="out= does not support automatic differentiation"):
        fe.neg(leaves(), out=samples(SHAPES))


def test_autograd_notices_a_write_to_what_it_saved():
    xs, ys = leaves(), samples(SHAPES)
    loss = fe.total_dot(xs, ys)
    fe.mul_(ys, 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def ours(x, y):
    a, b = fe.addcmul_(fe.sin([x, y * x]), [y, x], [x, x], value=y[0])
    return fe.total_norm([a, b]) * fe.lerp([a], [b], x[1])[0]


def theirs(x, y):
    a, b = x.sin() + y[0] * y * x, (y * x).sin() + y[0] * x * x
    return torch.cat([a, b]).norm() * torch.lerp(a, b, x[1])


TRANSFORMS = {
    "grad": lambda f: grad(lambda x, y: f(x, y).sum(), (0, 1)),
    "jacrev": jacrev,
    "jacfwd": jacfwd,
    "hessian": lambda f: hessian(lambda x, y: f(x, y).sum()),
    "jvp": lambda f: lambda x, y: jvp(f, (x, y), (y, x)),
    "vmap": lambda f: lambda x, y: vmap(f)(torch.stack([x, y]), torch.stack([y, -y])),
    "per-sample gradients": lambda f: (
        lambda x, y: vmap(grad(lambda x: f(x, y).sum()))(torch.stack([x, y]))
    ),
    "functionalize": functionalize,
}


@each("name", list(TRANSFORMS))
def test_func_transforms(name):
    x, y = samples([(3,), (3,)], torch.float64)
    torch.testing.assert_close(TRANSFORMS[name](ours)(x, y), TRANSFORMS[name](theirs)(x, y))


@each("case", ELEMENTWISE_CASES + REDUCTION_CASES)
def test_vmap_over_every_op(case):
    first, *rest = operands(case, usual_dtype(case), [(4, 3, 2), (4, 5)])
    rest = [[x[0] for x in xs] for xs in rest]
    rows = [case([x[b] for x in first], *rest) for b in range(4)]
    assert_close(vmap(lambda xs: case(xs, *rest))(first), map(torch.stack, zip(*rows, strict=True)))


@each("reentrant", [False, True])
def test_activation_checkpointing_and_autocast(reentrant):
    inputs = [x.requires_grad_() for x in samples([(3,), (3,)])]
    with torch.autocast("cpu", torch.bfloat16):
        checkpoint(ours, *inputs, use_reentrant=reentrant).sum().backward()
    assert_close(
        [x.grad for x in inputs],
        torch.autograd.grad(theirs(*inputs).sum(), inputs),
        rtol=1e-4,
        atol=1e-5,
    )
