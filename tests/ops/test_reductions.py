"""Reductions of each entry and of the whole list."""

import math

import oracle
import pytest
import torch
from support import (
    COMMON_TYPES,
    FLOAT_TYPES,
    REDUCTION_CASES,
    assert_close,
    assert_same,
    each,
    layouts,
    natively,
    operands,
    sample,
    samples,
    threads,
    usual_dtype,
)

import torch_foreach as fe

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")

FILLED = [(), (1,), (5,), (3, 11), (64,), (2, 3, 4, 5), (5000,)]
ORDERS = [0, 1, 2, 3, 0.5, -1, -2.5, math.inf, -math.inf]


def tamed(case, lists):
    """Keeps a product within range."""
    if case.name != "prod" or not lists[0][0].is_floating_point():
        return lists
    return [[x.mul_(0.01).add_(1) for x in lists[0]]]


def expected(case, *lists, **options):
    """In float64, with the dtype that the loop gives."""
    dtypes = [y.dtype for y in oracle.loop(case.name, *lists, **options)]
    wide = [[x.double() if x.is_floating_point() else x for x in xs] for xs in lists]
    return [y.to(d) for y, d in zip(oracle.loop(case.name, *wide, **options), dtypes, strict=True)]


def check(case, *lists, **options):
    try:
        wanted = expected(case, *lists, **options)
    except (RuntimeError, IndexError):
        with pytest.raises((RuntimeError, IndexError), match=f"foreach.{case.name}"):
            case(*lists, **options)
        return
    with natively():
        assert_close(case(*lists, **options), wanted)


@each("dtype", COMMON_TYPES)
@each("case", REDUCTION_CASES)
def test_matches_the_loop(case, dtype):
    check(case, *tamed(case, operands(case, dtype, FILLED)))
    check(case, *operands(case, dtype, [(0,), (2, 0)]))


@each("dim", [None, 0, 1, -1, (0, 2), (3, 1), (0, 1, 2, 3)])
@each("case", REDUCTION_CASES)
def test_dims_in_any_layout(case, dim):
    lists = [
        list(layouts((3, 5, 7, 19), usual_dtype(case)).values()) for _ in range(case.op.operands)
    ]
    lists = tamed(case, [xs[k:] + xs[:k] for k, xs in enumerate(lists)])
    for keepdim in (False, True):
        check(case, *lists, dim=dim, keepdim=keepdim)


@each("case", REDUCTION_CASES)
def test_long_empty_and_single_dims(case):
    dtype = torch.float64 if usual_dtype(case).is_floating_point else torch.int32
    for shape in [(40_000, 3), (3, 40_000), (0, 3), (3, 0), (1, 1), ()]:
        for dim in (0, -1):
            check(case, *tamed(case, operands(case, dtype, [shape])), dim=dim)


@each("case", REDUCTION_CASES)
def test_stack_and_out(case):
    lists = operands(case, usual_dtype(case), FILLED)
    separate = case(*lists)
    with natively():
        assert_same([case(*lists, stack=True)], [torch.stack(separate)])
        assert_same(case(*lists, out=[torch.empty_like(y) for y in separate]), separate)


@each("case", [case for case in REDUCTION_CASES if usual_dtype(case).is_floating_point])
def test_nan_and_infinity_anywhere(case):
    for special in (math.nan, math.inf, -math.inf):
        for position in (0, 37, 4999):
            lists = tamed(case, operands(case, torch.float32, [(5000,)]))
            lists[0][0][position] = special
            check(case, *lists)


@each("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32])
@each("case", REDUCTION_CASES)
def test_long_tiles_are_read_in_quarters(case, dtype):
    check(case, *tamed(case, operands(case, dtype, [(8191,), (8192,), (8192 + 96,), (20_011,)])))


def test_each_element_of_a_long_tile_counts_once():
    for count in range(8160, 8330):
        x = torch.arange(count, dtype=torch.float64)
        assert [y.item() for y in fe.sum([x, x.long()])] == [count * (count - 1) // 2] * 2
        assert fe.sum([x.float() % 64])[0] == (x % 64).sum()


def test_arg_reductions_find_the_first_tie_in_logical_order():
    x = torch.zeros(300, 200).t()
    x[5, 250] = x[7, 3] = 1
    x[6, 299] = x[150, 0] = -1
    assert fe.argmax([x, x.long()], stack=True).tolist() == [5 * 300 + 250] * 2
    assert fe.argmin([x])[0] == 6 * 300 + 299
    assert fe.argmax([torch.tensor([2**62] * 3000 + [2**62 + 1])])[0] == 3000


@each("dtype", FLOAT_TYPES)
@each("ord", ORDERS)
def test_norms_of_every_order(ord, dtype):
    xs = [*samples(FILLED, dtype), torch.zeros(7, dtype=dtype), torch.tensor([0, 2.0], dtype=dtype)]
    wide = [x.double() for x in xs]
    assert_close(fe.norm(xs, ord), [torch.linalg.vector_norm(x, ord).to(dtype) for x in wide])
    for count in (5, len(xs)):
        total = torch.linalg.vector_norm(torch.cat([x.flatten() for x in wide[:count]]), ord)
        actual = fe.total_norm([*xs[:count], torch.zeros(0, dtype=dtype)], ord)
        assert_close([actual], [total.to(torch.promote_types(dtype, torch.float32))])


def test_dtype_and_correction():
    xs = samples(FILLED, torch.bfloat16)
    assert_close(fe.sum(xs, dtype=torch.float64), [x.sum(dtype=torch.float64) for x in xs])
    assert_close(fe.norm(xs, 1, torch.float32), [x.double().abs().sum().float() for x in xs])
    assert_close(fe.var(xs, correction=0), [x.double().var(correction=0).bfloat16() for x in xs])
    assert fe.mean([torch.arange(4)], dtype=torch.float32)[0] == 1.5


def test_fifty_million_elements_are_within_1e_6():
    x = torch.randn(50_000_000)
    pieces = x.split(1_000_000)
    l1 = sum(piece.double().abs().sum() for piece in pieces)
    l2 = sum(piece.double().square().sum() for piece in pieces).sqrt()
    for actual, exact in [
        (fe.norm([x], 1)[0], l1),
        (fe.norm([x])[0], l2),
        (fe.total_norm(pieces), l2),
    ]:
        assert abs(actual - exact) <= 1e-6 * exact
    assert abs(fe.sum([x.fill_(0.1)])[0] / (x[0].double() * len(x)) - 1) <= 1e-6


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float32, s) for s in (3e21, 3e-30, 3e-42)]
    + [(torch.float64, s) for s in (3e200, 3e-200)],
)
@each("ord", [1, 2, 3])
def test_a_norm_that_fits_neither_overflows_nor_underflows(dtype, size, ord):
    x = torch.full((25,), size, dtype=dtype)
    exact = x[0].item() * 25 ** (1 / ord)
    mixed = torch.cat(
        [torch.zeros(5000, dtype=dtype), x, torch.full((5000,), size * 1e-12, dtype=dtype)]
    )
    for actual in (fe.norm([x], ord)[0], fe.norm([mixed], ord)[0], fe.total_norm(x.split(4), ord)):
        assert actual.item() == pytest.approx(
            exact, rel=1e-6, abs=1.5e-45 * (dtype == torch.float32)
        )


def test_sums_and_variances_survive_large_values():
    assert fe.mean([torch.full((999,), 3e38)])[0].item() == pytest.approx(3e38, rel=1e-6)
    x = torch.randn(100_000, dtype=torch.float64) + 1e6
    assert fe.var([x])[0].item() == pytest.approx((x - 1e6).var().item(), rel=1e-9)


def test_totals():
    xs, ys = samples(dtype=torch.float16), samples(dtype=torch.float16)
    flat_x, flat_y = (torch.cat([t.flatten() for t in ts]).double() for ts in (xs, ys))
    with natively():
        assert_close(
            [fe.total_sum(xs), fe.total_dot(xs, ys)],
            [flat_x.sum().float(), (flat_x @ flat_y).float()],
        )
        assert_same(
            [fe.total_sum([torch.tensor([2**60, 1]), torch.tensor([True])])],
            [torch.tensor(2**60 + 2)],
        )
        assert (
            fe.total_sum([torch.ones(2), torch.ones(1, dtype=torch.float64)]).dtype == torch.float64
        )
        assert fe.all_finite([*xs, torch.arange(3)]).item() is True
        for bad in (math.inf, math.nan):
            assert fe.all_finite([*xs, torch.tensor([1, bad])]).item() is False


def test_totals_of_nothing():
    totals = [fe.total_sum([]), fe.total_norm([]), fe.total_dot([], []), fe.all_finite([])]
    assert_same(totals, [torch.tensor(0.0)] * 3 + [torch.tensor(True)])
    assert fe.norm([], stack=True).shape == (0,)


def test_totals_take_entries_that_pytorch_must_reduce():
    xs = [sample((5,)), sample((4,), torch.complex64), torch.eye(3).to_sparse(), torch.zeros(0)]
    flat = torch.cat([x.to_dense().flatten() for x in xs])
    for ord in (0, 1, 2, math.inf):
        assert_close([fe.total_norm(xs, ord)], [torch.linalg.vector_norm(flat, ord)])
    assert_close([fe.total_sum(xs), fe.sum(xs, stack=True).sum()], [flat.sum()] * 2)


@each("case", REDUCTION_CASES)
def test_the_same_bits_for_any_thread_count_and_grouping(case):
    lists = tamed(case, operands(case, usual_dtype(case), [(70,), (1500, 1001), (9000,)]))
    with threads(1):
        alone = [case(*([xs[e]] for xs in lists))[0] for e in range(3)]
        columns, total = case(*lists, dim=0), fe.total_sum(lists[0])
    for count in (2, 3, 7):
        with threads(count):
            assert_same(
                [*case(*lists), *case(*lists, dim=0), fe.total_sum(lists[0])],
                [*alone, *columns, total],
            )


@each("name", ["sum", "mean"])
@each("dtype", FLOAT_TYPES)
@each("shape, dim", [((1000, 333), 0), ((3, 9001), 0), ((50_000, 3), 0), ((4, 70, 37), 1)])
def test_reducing_a_leading_dimension(name, dtype, shape, dim):
    x = torch.rand(shape).to(dtype)
    with natively(), threads(1):
        found = getattr(fe, name)([x], dim=dim)
    expected = getattr(x.double(), name)(dim)
    assert_close([found[0].double()], [expected], rtol=max(1e-6, torch.finfo(dtype).eps), atol=0)
    with threads(3):
        assert_same(getattr(fe, name)([x], dim=dim), found)


@each("name, options", [("total_norm", {}), ("norm", {}), ("sum", {"dim": 0}), ("max", {})])
@each("at", [0, 1])
def test_a_reduction_under_vmap_is_the_loop_over_the_batch(name, options, at):
    xs = [x.movedim(0, at) for x in samples([(5, 7), (5, 3, 40), (5, 1)], torch.float64)]
    plain = {
        "total_norm": lambda xs: [torch.cat([x.flatten() for x in xs]).norm()],
    }.get(name, lambda xs: [getattr(x, name)(**options) for x in xs])
    members = [plain([x.select(at, n) for x in xs]) for n in range(5)]
    found = torch.vmap(lambda xs: getattr(fe, name)(xs, **options), in_dims=at)(xs)
    expected = map(torch.stack, zip(*members, strict=True))
    assert_close([found] if name == "total_norm" else found, expected)
