"""List ops and @fuse on DTensors, against PyTorch on the whole tensors."""

import math

import pytest
import torch
import torch.distributed as dist
from oracle import single
from ranks import collectives, from_all_ranks, full, grid, line, on_every_rank, on_shards, spread
from support import ELEMENTWISE_CASES, assert_close, assert_same, each, sample, samples, usual_dtype
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import torch_foreach as fe

# Even, uneven, with empty shards, and long enough for several tiles.
SHAPES = [(8, 4), (7, 5), (1, 3), (2, 1), (9, 700)]
LAYOUTS = {
    "rows": (line, Shard(0)),
    "columns": (line, Shard(1)),
    "replicated": (line, Replicate()),
    "blocks": (grid, Shard(0), Shard(1)),
    "rows twice": (grid, Shard(0), Shard(0)),
    "hybrid": (grid, Replicate(), Shard(0)),
    "partial": (line, Partial()),
}
MATCHED = [name for name in LAYOUTS if name != "partial"]


def laid_out(layout, tensors):
    mesh, *placements = LAYOUTS[layout]
    return [spread(x, mesh(), *placements) for x in tensors]


def mixed(tensors):
    """Every placement on the 2x2 mesh, in turn."""
    choices = [(a, b) for a in (Shard(0), Replicate()) for b in (Shard(1), Replicate())]
    return [spread(x, grid(), *choices[k % 4]) for k, x in enumerate(tensors)]


def assert_alike_on_all_ranks(result):
    copies = from_all_ranks(result.to_local() if isinstance(result, DTensor) else result)
    assert_same(copies, copies[:1] * len(copies))


@each("layout", MATCHED)
@on_every_rank
def test_matching_placements_run_on_shards_without_communication(layout):
    xs, ys = samples(SHAPES), samples(SHAPES, torch.float64)
    a, b = laid_out(layout, xs), laid_out(layout, ys)
    factors = [0.5, 1.0, 2.0, 4.0, 8.0]
    with collectives(0), on_shards():
        products, smaller = fe.mul(a, b), fe.lt(a, b)
        fe.mul_(a, factors)
        fe.neg(a, out=b)
    assert_same(full(products), [x * y for x, y in zip(xs, ys, strict=True)])
    assert_same(full(smaller), [x < y for x, y in zip(xs, ys, strict=True)])
    assert_same(full(b), [(-x * k).double() for x, k in zip(xs, factors, strict=True)])
    assert [x.placements for x in products] == [x.placements for x in a]


@each("layout", ["rows", "partial"])
@on_every_rank
def test_every_elementwise_op(layout):
    for case in ELEMENTWISE_CASES:
        dtype = torch.float64 if usual_dtype(case).is_floating_point else torch.int32
        lists = [[sample((3, 5), dtype)] for _ in range(case.op.operands)]
        spread_lists = [laid_out(layout, tensors) for tensors in lists]
        if case.name == "where":
            lists[0] = [sample((3, 5), torch.bool)]
            spread_lists[0] = laid_out("rows", lists[0])
        expected = single(case.name)(*(tensors[0] for tensors in lists), **case.options)
        assert_close(full(case(*spread_lists)), [expected], msg=lambda m, c=case: f"{c}: {m}")


@on_every_rank
def test_results_keep_their_memory_format():
    x = sample((5, 3, 2, 2))
    plain, last = laid_out("rows", [x]), [spread(x, line(), Shard(0)).permute(0, 2, 3, 1)]
    (converted,) = fe.clone(plain, memory_format=torch.channels_last)
    assert converted.stride() == x.to(memory_format=torch.channels_last).stride()
    assert fe.neg(last)[0].stride() == x.permute(0, 2, 3, 1).neg().stride()
    assert_same(full([converted, *fe.neg(last)]), [x, -x.permute(0, 2, 3, 1)])


@on_every_rank
def test_unlike_placements_give_pytorchs_values_and_placements():
    x, y, bias = sample((6, 5)), sample((6, 5)), sample((5,))
    pairs = [("rows", "columns"), ("partial", "partial"), ("rows", "rows"), ("replicated", "rows")]
    a = [laid_out(first, [x])[0] for first, _ in pairs] + laid_out("rows", [x]) + [x]
    b = [laid_out(second, [y])[0] for _, second in pairs] + laid_out("replicated", [bias]) + [y]
    expected = [p + q for p, q in zip(a, b, strict=True)]
    results = fe.add(a, b)
    assert_same(full(results), full(expected))
    assert [r.placements for r in results[:-1]] == [e.placements for e in expected[:-1]]

    before = [p.placements for p in a[:-1]]
    fe.add_(a, b)
    assert_same(full(a), full(expected))
    assert [p.placements for p in a[:-1]] == before


@on_every_rank
def test_scalars_may_be_dtensors():
    xs, scales = samples(SHAPES), torch.tensor([1.0, 2.0, 4.0, 8.0, 16.0])
    a = laid_out("rows", xs)
    expected = [x * scale for x, scale in zip(xs, scales, strict=True)]
    zero_dim = [spread(scale, line(), Replicate()) for scale in scales]
    with collectives(0), on_shards():
        results = fe.mul(a, zero_dim)
    assert_same(full(results), expected)
    assert_same(full(fe.mul(a, spread(scales, line(), Shard(0)))), expected)
    assert_same(
        full(fe.mul_(a, spread(scales[1], grid(), Partial(), Partial()))), [2 * x for x in xs]
    )


@on_every_rank
def test_a_tensor_listed_twice_is_updated_in_order():
    x, y = sample((7, 3)), sample((7, 3))
    (a,), (b,) = laid_out("rows", [x]), laid_out("columns", [y])
    fe.add_([a, b, a], [b, a, a])
    assert_same(full([a, b]), [2 * (x + y), y + (x + y)])

    @fe.fuse
    def centre_on_half_the_maximum(t):
        t -= t.max() / 2

    expected = a.full_tensor()
    centre_on_half_the_maximum([a, a.detach()])
    for _ in range(2):
        expected -= expected.max() / 2
    assert_same(full([a]), [expected])


@on_every_rank
def test_autograd_notices_a_write():
    for layout in ("rows", "partial"):
        for write in (fe.mul_, torch.ops.foreach.mul_.Scalar):
            (x,), (w,) = laid_out(layout, [sample((3, 2))]), laid_out("rows", [sample((3, 2))])
            loss = (w.requires_grad_() * x).sum()
            write([x], 2.0)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


@on_every_rank
def test_bad_input_raises_before_anything_is_written():
    x = sample((6, 4))
    (rows,), (elsewhere,) = laid_out("rows", [x]), laid_out("blocks", [x])
    bad_pairs = [
        (rows.clone(), x, "entry 2.*mixed torch.Tensor and DTensor"),
        (rows.clone(), elsewhere, "entry 2"),
        (rows.long(), rows, r"self\[2\]"),
        (rows.clone(), laid_out("rows", [sample((5, 4))])[0], r"other\[2\] has shape \(5, 4\)"),
    ]
    for target, other, message in bad_pairs:
        for first in (x, rows):
            good = [first.clone(), rows.clone()]
            with pytest.raises((RuntimeError, ValueError), match=message):
                fe.add_([*good, target], [first, rows, other])
            assert_same(full(good), [x, x])


REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "var": torch.var,
    "min": torch.amin,
    "max": torch.amax,
    "norm": torch.linalg.vector_norm,
    "powsum": lambda x: x.square().sum(),
}


@each("dtype", [torch.float32, torch.bfloat16])
@on_every_rank
def test_entry_reductions_share_one_all_reduce(dtype):
    xs = [x + 20 for x in samples(SHAPES, dtype)] + [-sample((1, 3), torch.float64).abs()]
    a = mixed(xs)
    for name, function in REDUCTIONS.items():
        with collectives(2 if name == "var" else 1):
            results = getattr(fe, name)(a)
        assert all(r.placements == (Replicate(), Replicate()) for r in results)
        assert_close(full(results), [function(x.double()).to(x.dtype) for x in xs])
    for order in (0, 1, 3, -2, math.inf, -math.inf):
        expected = [torch.linalg.vector_norm(x.double(), order).to(x.dtype) for x in xs[:-1]]
        with collectives(1):
            stacked = fe.norm(a[:-1], order, stack=True)
        assert_close(full([stacked]), [torch.stack(expected)])


@on_every_rank
def test_integer_reductions_are_exact():
    xs = [
        torch.tensor([[2**60 + 1], [2**60 + 7]]),
        torch.tensor([[7], [6], [14]], dtype=torch.int8),
    ]
    a = laid_out("rows", xs)
    for name in ("sum", "prod", "min", "max", "all", "any"):
        assert_same(full(getattr(fe, name)(a)), [getattr(torch, name)(x) for x in xs])
    assert [x.item() for x in fe.bitwise_all(a)] == [2**60 + 1, 6]
    assert [x.item() for x in fe.bitwise_any(a)] == [2**60 + 7, 15]
    assert_same(full(fe.dot(a, a)), [torch.dot(x[:, 0], x[:, 0]) for x in xs])


@each("layout", ["rows", "replicated", "partial"])
@on_every_rank
def test_other_reductions_give_pytorchs_result(layout):
    xs = samples([(8, 4), (7, 5)])
    a = laid_out(layout, xs)
    assert_same(full(fe.argmax(a)), [x.argmax() for x in xs])
    assert_close(full(fe.norm(a, [1, 3])), [xs[0].norm(1), xs[1].norm(3)])
    assert_close(full([fe.norm(a, stack=True)]), [torch.stack([x.norm() for x in xs])])
    for dim in (0, 1):
        assert_close(full(fe.sum(a, dim=dim)), [x.sum(dim) for x in xs])
        assert_close(full(fe.norm(a, dim=dim)), [x.norm(dim=dim) for x in xs])
        assert_close(full(fe.prod(a, dim=dim)), [x.prod(dim) for x in xs])

    @fe.fuse
    def scale_by_position(x):
        x *= x.argmin()

    scale_by_position(a)
    assert_close(full(a), [x * x.argmin() for x in xs])


@on_every_rank
def test_a_tensor_with_no_elements_reduces_as_in_pytorch():
    a = laid_out("rows", [sample((0, 3)), torch.ones(2, 2)])
    assert [x.item() for x in fe.sum(a)] == [0, 4]
    assert fe.total_norm(a, math.inf).item() == 1
    with pytest.raises(RuntimeError, match=r"self\[0\] gives max no elements"):
        fe.max(a)


@on_every_rank
def test_a_total_is_one_all_reduce_and_counts_replicas_once():
    xs = [*samples(SHAPES), sample((3, 3), torch.bfloat16)]
    a, flat = mixed(xs), torch.cat([x.double().flatten() for x in xs])
    totals = [
        *((fe.total_norm, p, flat.norm(p)) for p in (2, 1, 0, 3, -1, math.inf, -math.inf)),
        (fe.total_dot, a, flat @ flat),
    ]
    for function, argument, expected in totals:
        with collectives(1):
            total = function(a, argument)
        assert total.dtype == torch.float32
        assert total.placements == (Replicate(), Replicate())
        assert total.item() == pytest.approx(expected.item(), rel=1e-6)
        assert_alike_on_all_ranks(total)
    assert abs(fe.total_sum(a).item() - flat.sum()) <= 1e-6 * flat.abs().sum()
    with collectives(0):
        fe.total_norm(laid_out("replicated", xs))


@on_every_rank
def test_a_total_over_several_meshes_is_one_all_reduce_for_each():
    xs = samples([(7, 5)] * 4)
    a = [*laid_out("rows", xs[:1]), xs[1], spread(xs[2], grid()["inner"], Shard(0))]
    a += laid_out("columns", xs[3:])
    with collectives(2):
        total = fe.total_norm(a)
    assert type(total) is torch.Tensor
    assert total.item() == pytest.approx(torch.stack(xs).double().norm().item(), rel=1e-6)
    assert_alike_on_all_ranks(total)


@on_every_rank
def test_a_mesh_may_be_part_of_the_job():
    x = sample((5, 3))
    cube = init_device_mesh("cpu", (2, 2, 1), mesh_dim_names=("a", "b", "c"))
    a = [spread(x, cube["b", "c"], Shard(0), Shard(1))]
    assert_close(full([fe.total_norm(a), *fe.sum(a)]), [x.norm(), x.sum()])
    a = [spread(x, cube, Replicate(), Shard(0), Shard(1))]
    assert_close(full([fe.total_norm(a)]), [x.norm()])

    a = [spread(x, DeviceMesh("cpu", [0, 1]), Shard(0))]
    fe.mul_(a, 2)
    (negated,), total = fe.neg(a), fe.total_norm(a)
    assert negated.shape == x.shape
    if dist.get_rank() < 2:
        assert_close(full([negated, total]), [-2 * x, 2 * x.norm()])


@each("dtype", [torch.float32, torch.bfloat16])
@on_every_rank
def test_a_shards_part_is_not_rounded(dtype):
    x = torch.tensor([1e8, 1, -1e8, 1], dtype=dtype)
    a, ones = ([spread(y, grid()["inner"], Shard(0))] for y in (x, torch.ones_like(x)))
    sums = fe.total_sum(a), fe.total_dot(a, ones), *fe.sum(a), *fe.dot(a, ones)
    assert [y.item() for y in (*sums, fe.sum(a, stack=True), 4 * fe.mean(a)[0])] == [2] * 6
    assert [y.dtype for y in sums] == [torch.float32, torch.float32, dtype, dtype]
    assert fe.total_sum([x[:2], spread(x[2:], line(), Replicate())]).item() == 2

    a = [spread(torch.tensor([2.0**24, 1, 0, 1], dtype=dtype), grid()["inner"], Shard(0))]
    assert fe.total_norm(a, 1).item() == 2**24 + 2
    a = [spread(torch.tensor([3e38, 3e38, -3e38, -3e38], dtype=dtype), grid()["inner"], Shard(0))]
    assert fe.total_sum(a).item() == fe.sum(a)[0].item() == 0


def with_gradients(meshes, values):
    params = [torch.nn.Parameter(spread(torch.zeros(1), mesh, Replicate())) for mesh in meshes]
    for param, mesh, value in zip(params, meshes, values, strict=True):
        param.grad = spread(torch.tensor([value]), mesh, Replicate())
    return params


CLIPPERS = {
    "max_grad_norm": (3.0, lambda ps: fe.optim.SGD(ps, lr=1, max_grad_norm=1).step()),
    "skip_nonfinite": (math.inf, lambda ps: fe.optim.SGD(ps, lr=1, skip_nonfinite=True).step()),
    "clip_grad_norm_": (3.0, lambda ps: fe.clip_grad_norm_(ps, 1)),
    "compiled": (
        3.0,
        lambda ps: torch.compile(fe.total_norm, backend="aot_eager")([p.grad for p in ps]),
    ),
}


@each("name", CLIPPERS)
@on_every_rank
def test_a_total_that_would_part_replicas_is_refused(name):
    value, clip = CLIPPERS[name]
    params = with_gradients([DeviceMesh("cpu", [0]), DeviceMesh("cpu", [0, 1])], [value, 4.0])
    if dist.get_rank() < 2:
        with pytest.raises(RuntimeError, match=r"meshes \[0\] and \[0, 1\]"):
            clip(params)
        assert (params[1].to_local().item(), params[1].grad.to_local().item()) == (0, 4)


@on_every_rank
def test_only_meshes_that_overlap_compare_their_totals():
    halves = [DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [2, 3])]
    stages = [p.grad for p in with_gradients(halves, [3.0, 4.0])]
    slices = [p.grad for p in with_gradients([grid()["inner"], line()], [3.0, 4.0])]
    with collectives(0):
        assert fe.total_norm(stages).item() == (3 if dist.get_rank() < 2 else 4)
        assert fe.total_norm(slices).item() == 5
    agreeing = [p.grad for p in with_gradients([*halves, line()], [3.0, 3.0, 4.0])]
    with collectives(1):
        assert fe.total_norm(agreeing).item() == 5


@on_every_rank
def test_totals_of_partial_huge_and_non_finite_tensors():
    x = sample((7, 5))
    assert_close(full([fe.total_norm(laid_out("partial", [x]))]), [x.norm()])
    dot = fe.total_dot(laid_out("rows", [x]), laid_out("columns", [x]))
    assert_close(full([dot]), [x.square().sum()])
    for scale in (1e200, 1e-200):
        total = fe.total_norm(laid_out("rows", [x.double() * scale]))
        assert total.item() / scale == pytest.approx(x.double().norm().item(), rel=1e-14)
    assert fe.all_finite(laid_out("rows", [x])).item()
    x[6, 0] = math.nan
    a = laid_out("rows", [x])
    assert not fe.all_finite(a).item()
    assert all(r.isnan().item() for r in (fe.total_norm(a), fe.total_norm(a, math.inf), *fe.max(a)))


@fe.fuse
def standardise(x, y, *, eps):
    centred = x - x.mean()
    y += centred / (centred.norm() + eps) * y.abs().max()
    return centred, x.sum()


@each("layout", LAYOUTS)
@on_every_rank
def test_fused_reductions_take_one_all_reduce_for_each_that_needs_another(layout):
    xs, ys = samples(SHAPES, torch.float64), samples(SHAPES, torch.float64)
    a, b = laid_out(layout, xs), laid_out("rows" if layout == "partial" else layout, ys)
    if layout == "partial":
        centred, sums = standardise(a, b, eps=0.1)
    else:
        with collectives(0 if layout == "replicated" else 2), on_shards():
            centred, sums = standardise(a, b, eps=0.1)
    expected = [standardise.__wrapped__(x, y, eps=0.1) for x, y in zip(xs, ys, strict=True)]
    assert_close(full([*centred, *sums, *b]), [e[k] for k in (0, 1) for e in expected] + ys)


@on_every_rank
def test_stochastic_casts_agree_between_replicas_and_differ_between_shards():
    x = torch.full((2, 4096), 1 + 2.0**-9)
    for placements in ([Replicate(), Shard(0)], [Partial(), Shard(0)]):
        (result,) = fe.cast([spread(x, grid(), *placements)], torch.bfloat16, "stochastic")
        shards = from_all_ranks(result.to_local().float())
        assert_same(shards[:2], shards[2:])
        assert (shards[0] != shards[1]).float().mean().item() == pytest.approx(3 / 8, abs=0.04)
        assert (shards[0] > 1).float().mean().item() == pytest.approx(1 / 4, abs=0.04)


@on_every_rank
def test_registered_operators_take_dtensors():
    xs, ys = samples(SHAPES), samples(SHAPES)
    a, b = laid_out("rows", xs), laid_out("rows", ys)
    expected = [x - 2 * y for x, y in zip(xs, ys, strict=True)]
    with collectives(0), on_shards():
        results = torch.ops.foreach.sub.List(a, b, alpha=2)
        torch.ops.foreach.sub_.List(a, b, alpha=2)
    assert_same(full([*results, *a]), expected * 2)
    with collectives(1), torch.inference_mode():
        total = torch.ops.foreach.total_norm(b)
    assert_close(full([total]), [torch.cat([y.flatten() for y in ys]).norm()])


@fe.fuse
def direction(x):
    return x / x.norm()


LOSSES = {  # with lists, and with single tensors
    "mul": (lambda a, b: fe.mul(a, b), lambda x, y: x * y),
    "in place": (lambda a, b: fe.add_(fe.neg(a), b), lambda x, y: y - x),
    "sum": (lambda a, b: fe.sum(fe.add(a, b)), lambda x, y: (x + y).sum()),
    "var": (lambda a, b: fe.var(fe.mul(a, b)), lambda x, y: (x * y).var()),
    "max": (lambda a, b: fe.max(fe.sub(a, b)), lambda x, y: (x - y).max()),
    "dims": (lambda a, b: fe.mean(fe.mul(a, b), dim=0), lambda x, y: (x * y).mean(0)),
    "fused": (lambda a, b: fe.mul(direction(a), b), lambda x, y: x / x.norm() * y),
}


@each("layout", ["rows", "blocks", "replicated"])
@each("name", LOSSES)
@on_every_rank
def test_gradients(name, layout):
    ours, theirs = LOSSES[name]
    xs, ys = samples(SHAPES[:3], torch.float64), samples(SHAPES[:3], torch.float64)
    a, b = laid_out(layout, xs), laid_out(layout, ys)
    for leaf in (*a, *b, *xs, *ys):
        leaf.requires_grad_()
    fe.total_norm(ours(a, b)).backward()
    torch.cat([theirs(x, y).flatten() for x, y in zip(xs, ys, strict=True)]).norm().backward()
    assert all(isinstance(leaf.grad, DTensor) for leaf in (*a, *b))
    assert_close(full([leaf.grad for leaf in (*a, *b)]), [leaf.grad for leaf in (*xs, *ys)])


@each("layout", ["rows", "columns", "partial"])
@on_every_rank
def test_compiled_code_takes_dtensors(layout):
    def step(a, b, rate):
        fe.add_(a, direction(b), alpha=rate)
        return fe.sub(a, b, alpha=rate), fe.total_norm(a)

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    xs, ys = samples(SHAPES[1:3]), samples(SHAPES[1:3])
    a, b = laid_out("rows", xs), laid_out(layout, ys)
    for rate in (0.5, 0.25, 0.125):
        results, total = compiled(a, b, rate)
        xs = [x + rate * y / y.norm() for x, y in zip(xs, ys, strict=True)]
        expected = [x - rate * y for x, y in zip(xs, ys, strict=True)]
        assert_close(full([*a, *results]), xs + expected)
        assert_close(full([total]), [torch.cat([x.flatten() for x in xs]).norm()])
