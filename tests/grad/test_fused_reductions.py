"""Gradients of fused functions that reduce are the plain function's, however they are asked for."""

import functools
import math
import random

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from support import assert_close, each, samples

import torch_foreach as fe


def leaves(xs):
    return [x.detach().requires_grad_() for x in xs]


def by_backward(loss, xs):
    return torch.autograd.grad(loss(xs := leaves(xs)), xs, materialize_grads=True)


def by_create_graph(loss, xs):
    xs = leaves(xs)
    return torch.autograd.grad(loss(xs), xs, create_graph=True, materialize_grads=True)


def by_func_grad(loss, xs):
    return torch.func.grad(loss)(xs)


def by_jacrev(loss, xs):
    return torch.func.jacrev(loss)(xs)


def by_vmap_of_grad(loss, xs):
    return torch.func.vmap(torch.func.grad(loss))([torch.stack([x, -x]) for x in xs])


def directions(xs):
    return [(torch.arange(x.numel()) % 3 - 0.5).view(x.shape).to(x.dtype) for x in xs]


def by_forward_mode(loss, xs):
    with forward_ad.dual_level():
        duals = list(map(forward_ad.make_dual, xs, directions(xs)))
        return [forward_ad.unpack_dual(loss(duals)).tangent]


def by_jvp(loss, xs):
    return torch.func.jvp(loss, (xs,), (directions(xs),))[1:]


def by_hessian_product(loss, xs):
    def slope(xs):
        pairs = zip(torch.func.grad(loss)(xs), directions(xs), strict=True)
        return sum((grad * direction).sum() for grad, direction in pairs)

    return torch.func.grad(slope)(xs)


FIRST_ORDER = [by_backward, by_create_graph, by_func_grad, by_jacrev, by_vmap_of_grad]
WAYS = [*FIRST_ORDER, by_forward_mode, by_jvp, by_hessian_product]


def masked(z):
    return (z == z.amax(-1, keepdim=True)) * z


EXTREMES = {
    "amax": lambda x, y: (x * y + 1).amax(dim=-1),
    "amin": lambda x, y: (x * y + 1).amin(0, keepdim=True) * y,
    "largest size": lambda x, y: (x * y + 1).norm(math.inf, dim=-1),
    "smallest size": lambda x, y: (x * y + 1).norm(-math.inf, dim=-1),
    "max": lambda x, y: (x * y + 1).max(),
    "whole norm": lambda x, y: (x * y + 1).norm(math.inf),
    "max of a smaller shape": lambda x, y: (x * y + 1).mean(-1).exp().max() + (x / 3 - y).min(),
    "list_max": lambda x, y: fe.list_max(x * y + 1),
    "mask": lambda x, y: masked(x * y + 1),
}


@each("way", [*FIRST_ORDER, by_forward_mode, by_jvp])
@each("name", EXTREMES)
@each("dtype", [torch.float32, torch.bfloat16])
def test_no_maximum_is_lost_to_rounding(name, way, dtype):
    plain, fused = EXTREMES[name], fe.fuse(EXTREMES[name])
    xs = samples([(200, 30), (200, 30) if dtype == torch.float32 else (30,)], dtype)
    if name == "mask" and dtype == torch.bfloat16:
        xs = [xs[0][:8, :4], xs[1][:4]]  # PyTorch would compare these in bfloat16, with its ties
    finish = torch.sum if way in FIRST_ORDER else torch.clone
    found = way(lambda xs: finish(fused(xs[:1], xs[1:])[0].double()), xs)
    expected = way(lambda xs: finish(plain(*xs)), [x.double() for x in xs])
    tolerance = 1e-5 if dtype == torch.float32 else 0.03
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.double() - theirs).abs().max() <= tolerance * theirs.abs().max().clamp(min=1)


@each("form", ["shared", "a tensor of one for each", "a list"])
@each("shapes", [[(2, 3), (4, 5)], [(2, 3), (2, 3)], [(3,), (2, 2, 2)]])
def test_a_tensor_scalar_in_a_reduction_along_a_dimension(form, shapes):
    xs = [torch.ones(shape) for shape in shapes]
    c = torch.ones(() if form == "shared" else 2, requires_grad=True)
    sums = fe.fuse(lambda x, *, c: (x * c).sum(dim=-1))(xs, c=list(c) if form == "a list" else c)
    sum(y.sum() for y in sums).backward()
    sizes = [x.numel() for x in xs]
    assert c.grad.tolist() == (sum(sizes) if form == "shared" else sizes)


@each("way", WAYS)
def test_a_write_does_not_spoil_what_an_earlier_stage_saved(way):
    def plain(x, rows, y):
        rows += y.square().mean(-1, keepdim=True)
        x += y / rows
        return x.amax(0).sin()

    def loss(function, xs):
        x, rows = xs[0] * 1, xs[1].exp() + 1
        return function(x, rows, xs[2]).sum() + (x * rows).sum()

    def fused(*row):
        return fe.fuse(plain)(*([x] for x in row))[0]

    xs = samples([(3, 4), (3, 1), (3, 4)], torch.float64)
    assert_close(*[way(functools.partial(loss, function), xs) for function in (fused, plain)])


ELEMENTWISE = [
    *("({} * {} + 1)", "({} - {})", "({} / (2 + {}.sin()))", "{}.tanh()", "({} * c)"),
    *("({} + c.exp())", "torch.maximum({}, {} + 0.1)", "torch.lerp({}, {}, 0.3)"),
]
REDUCTIONS = [
    *("sum({})", "mean({})", "amax({})", "amin({})", "var({}, correction=0)"),
    *("norm(2, {})", "norm(1, {})", "norm(3, {})", "norm(math.inf, {})"),
]
DIMS = ["0", "-1", "-2", "(0, -1)"]


def random_function(chance):
    def reduction(operand, keeps):
        if chance.random() < 0.2:
            return f"({operand} + x).{chance.choice(['sum', 'mean', 'max', 'min', 'norm'])}()"
        over = f"dim={chance.choice(DIMS)}, keepdim={keeps}"
        return f"({operand} + x).{chance.choice(REDUCTIONS).format(over)}"

    def expression(depth):
        if depth == 0:
            return chance.choice("xy")
        if chance.random() < 0.35:
            return reduction(expression(depth - 1), keeps=True)
        form = chance.choice(ELEMENTWISE)
        return form.format(*(expression(depth - 1) for _ in range(form.count("{}"))))

    results = [reduction(expression(2), chance.random() < 0.5), expression(3)]
    source = f"lambda x, y, *, c: ({', '.join(results[: chance.randint(1, 2)])},)"
    return source, eval(source)


@pytest.mark.parametrize("seed", range(48))
def test_random_functions_with_reductions(seed):
    chance = random.Random(seed)
    source, plain = random_function(chance)
    fused, shapes = fe.fuse(plain), chance.sample([(3, 4), (3, 4), (2, 5), (4, 1), (2, 3, 2)], 2)
    others = [chance.choice([shape, shape, shape[-1:], (*shape[:-1], 1)]) for shape in shapes]
    xs = samples([*shapes, *others, chance.choice([(), (2,)])], torch.float64)
    xs[-1] /= 4

    def total(outputs):
        return sum(y.sin().sum() for ys in outputs for y in ys)

    def ours(xs):
        return total(fused(xs[:2], xs[2:4], c=xs[4]))

    def theirs(xs):
        return total(plain(xs[e], xs[2 + e], c=xs[4].expand(2)[e]) for e in range(2))

    for way in (WAYS[seed % len(WAYS)], by_backward, by_create_graph):
        message = f"{way.__name__} of {source}: {{}}".format
        assert_close(way(ours, xs), way(theirs, xs), msg=message)


@pytest.mark.parametrize("dims", [{}, {"dim": -1, "keepdim": True}])
def test_a_deviation_of_zero_has_pytorchs_gradient(dims):
    def normalised(x):
        return (x - x.mean(**dims)) / (x.std(**dims) + 0.5)

    xs = [torch.ones(2, 3, requires_grad=True), torch.randn(2, 3, requires_grad=True)]
    seeds = [torch.randn(2, 3) for _ in xs]
    found = torch.autograd.grad(fe.fuse(normalised)(xs), xs, seeds)
    torch.testing.assert_close(found, torch.autograd.grad(list(map(normalised, xs)), xs, seeds))
