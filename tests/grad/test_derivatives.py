"""The derivative table: against finite differences, and against PyTorch at kinks."""

import itertools
import math

import oracle
import torch
from support import ELEMENTWISE_CASES, REDUCTION_CASES, assert_close, each, natively
from torch.autograd import gradcheck, gradgradcheck

import torch_foreach as fe
from torch_foreach._core.table import FLOATS


def leaves(shapes, low=0.2, high=0.9):
    return [
        torch.empty(shape, dtype=torch.float64).uniform_(low, high).requires_grad_()
        for shape in shapes
    ]


def inputs(case, shapes):
    lists = [
        leaves(shapes, *(1.2, 2) if case.name == "acosh" else ()) for _ in range(case.op.operands)
    ]
    if case.name == "where":
        lists[0] = [x > 0.5 for x in lists[0]]
    return lists


def is_differentiable(case):
    return case.op.domain & FLOATS and case(*inputs(case, [(2,)]))[0].is_floating_point()


with torch.no_grad():
    CASES = [case for case in ELEMENTWISE_CASES if is_differentiable(case)]
    REDUCTIONS = [case for case in REDUCTION_CASES if is_differentiable(case)]


def check(function, *arguments):
    """First and second order, backward and forward. Each argument is a tensor or a list of them."""
    flat, spec = torch.utils._pytree.tree_flatten(arguments)

    def flattened(*tensors):
        return function(*torch.utils._pytree.tree_unflatten(tensors, spec))

    assert gradcheck(flattened, flat, check_forward_ad=True, check_batched_grad=True)

    # gradgradcheck loses count if some gradients are constants, with PyTorch's own ops too.
    def with_squares(*tensors):
        return (*torch.utils._pytree.tree_leaves(flattened(*tensors)), *(x * x for x in tensors))

    assert gradgradcheck(with_squares, flat, check_fwd_over_rev=True, fast_mode=True)


@each("case", CASES + REDUCTIONS)
def test_every_op(case):
    check(case, *inputs(case, [(2, 2), (3,)]))


@each("case", CASES)
def test_in_place_on_non_leaves_and_views(case):
    def in_place(*lists):
        bases = [x * 1 for x in lists[case.op.written]]
        lists = [[xs[0], xs[1][1:]] for xs in lists]
        lists[case.op.written] = [bases[0], bases[1][1:]]
        case(*lists, suffix="_")
        return tuple(bases)

    check(in_place, *inputs(case, [(2,), (3,)]))


@each("case", [case for case in CASES if case.op.operands > 1])
def test_broadcast_and_scalar_operands(case):
    *lists, _ = inputs(case, [(2, 3), (3, 1)])
    for last in (leaves([(3,), (1, 2)]), *leaves([(), (2,)])):
        check(case, *lists, last)


@each(
    "name, keyword",
    [
        ("add", "alpha"),
        ("sub", "alpha"),
        ("addcmul", "value"),
        ("addcdiv", "value"),
        ("exp", "scale"),
        ("softplus", "beta"),
        ("fill", "value"),
    ],
)
def test_learnable_parameters(name, keyword):
    lists = [leaves([(2,), (3,)]) for _ in range(fe._core.table.OPS[name].operands)]
    for scalar in (*leaves([(), (2,)]), leaves([(), ()])):
        check(
            lambda *values: getattr(fe, name)(*values[:-1], **{keyword: values[-1]}), *lists, scalar
        )


@each("case", REDUCTIONS)
@each("options", [{"dim": 0}, {"dim": (0, -1), "keepdim": True}, {"stack": True}])
def test_reduction_options(case, options):
    check(lambda *lists: case(*lists, **options), *inputs(case, [(2, 2), (2, 1, 2)]))


@each("order", [0, 1, 2, 3, 0.5, -1, math.inf, -math.inf])
def test_norm_orders(order):
    xs = leaves([(3,), (2,)], -1, 1)
    check(lambda xs: fe.norm(xs, order), xs)
    check(lambda xs: fe.total_norm(xs, order), xs)


def test_totals_and_conversions():
    xs, ys = leaves([(3,), (2,)]), leaves([(3,), (2,)])
    check(fe.total_sum, xs)
    check(fe.total_dot, xs, ys)
    check(fe.clone, xs)
    check(lambda xs, ys: tuple(fe.copy_(fe.clone(xs), ys)), xs, leaves([(), (2,)]))
    check(lambda xs: tuple(pair.mantissa for pair in fe.frexp(xs)), xs)


def gradients(outputs, lists):
    wanted = [x for xs in lists for x in xs if x.requires_grad]
    return torch.autograd.grad(sum(y.sum() for y in outputs), wanted, materialize_grads=True)


KINKED = (
    "abs relu sign minimum maximum clamp clamp_min clamp_max pow sqrt hypot atan2 "
    "copysign nan_to_num"
)


@each("case", [case for case in CASES if case.name in KINKED.split()])
def test_kinks_and_ties_follow_pytorch(case):
    points = torch.tensor(list(itertools.product([-1.0, 0, 1, 2], repeat=case.op.operands)))
    lists = [[column.clone().requires_grad_()] for column in points.unbind(1)]
    assert_close(gradients(case(*lists), lists), gradients(oracle.loop(case.name, *lists), lists))


@each("case", REDUCTIONS)
def test_ties_and_zeros_in_reductions_follow_pytorch(case):
    values = [[0.0, 0, 0], [0.0, 2, 3], [0.0, 0, 3], [-2.0, 2, 2, -2]]
    lists = [[torch.tensor(v, requires_grad=True) for v in values] for _ in range(case.op.operands)]
    assert_close(gradients(case(*lists), lists), gradients(oracle.loop(case.name, *lists), lists))


@each("case", CASES + REDUCTIONS)
def test_backward_runs_on_the_kernels(case):
    lists = inputs(case, [(40,), (3,)])
    with natively():
        actual = gradients(case(*lists), lists)
    if case.name not in (
        "cbrt",
        "logb",
        "floor_divide",
        "round_away",
    ):  # the oracle has no gradient
        assert_close(actual, gradients(oracle.loop(case.name, *lists, **case.options), lists))
