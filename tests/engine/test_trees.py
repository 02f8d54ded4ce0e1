"""Nested containers go wherever a list does, and None entries are skipped."""

import collections
import dataclasses
import sys
import types
from typing import Any, NamedTuple

import oracle
import pytest
import torch
import torch.nn.functional as F
from support import (
    ELEMENTWISE_CASES,
    REDUCTION_CASES,
    assert_close,
    assert_same,
    clones,
    each,
    operands,
    refused,
    samples,
    usual_dtype,
)
from torch.utils import _pytree as pytree

import torch_foreach as fe

SHAPES = [(2, 4), (4, 4), (3, 4), (5, 4)]
LAST = r"\['head'\]\[1\]\.second"  # the key of the last leaf


class Pair(NamedTuple):
    first: Any
    second: Any


@dataclasses.dataclass
class Layer:
    weight: Any
    bias: Any


pytree.register_dataclass(Layer)


def nested(leaves, backwards=False):
    a, b, c, d = leaves
    items = [("body", {"w": a, "unused": None, "empty": []}), ("head", [(b,), Pair(c, d)])]
    return dict(items[::-1] if backwards else items)


def leaves_of(tree):
    """Which must have the structure of `nested`."""
    leaves, spec = pytree.tree_flatten(tree)
    assert spec == pytree.tree_structure(nested(range(4)))
    assert leaves.pop(1) is None
    return leaves


def trees_of(lists):
    return [nested(xs, backwards=k > 0) for k, xs in enumerate(lists)]


@each("case", ELEMENTWISE_CASES)
def test_every_elementwise_op_in_its_three_forms(case):
    lists = operands(case, usual_dtype(case), SHAPES)
    expected = oracle.loop(case.name, *lists, **case.options)
    assert_close(leaves_of(case(*trees_of(lists))), expected)

    outs = [torch.empty_like(y) for y in expected]
    out = nested(outs, backwards=True)
    assert case(*trees_of(lists), out=out) is out
    assert_close(outs, expected)

    trees, written = trees_of(lists), lists[case.op.written]
    assert case(*trees, suffix="_") is trees[case.op.written]
    assert_close(written, [y.to(written[0].dtype) for y in expected])


@each("case", [case for case in ELEMENTWISE_CASES if case.op.operands > 1 and case.name != "clamp"])
def test_none_in_any_list_skips_the_entry(case):
    for missing in range(case.op.operands):
        lists = operands(case, usual_dtype(case), SHAPES)
        expected = oracle.loop(case.name, *lists, **case.options)
        skipped = lists[case.op.written][1]
        lists[missing][1] = None
        results = case(*lists)
        assert type(results) is tuple
        assert results[1] is None
        assert_close([results[0], *results[2:]], [expected[0], *expected[2:]])
        before = skipped.clone()
        case(*lists, suffix="_")
        assert_same([skipped], [before])


@each("case", REDUCTION_CASES)
def test_every_reduction(case):
    lists = operands(case, usual_dtype(case), SHAPES)
    for options in ({}, {"dim": 0, "keepdim": True}):
        expected = oracle.loop(case.name, *lists, **options)
        assert_close(leaves_of(case(*trees_of(lists), **options)), expected)
    assert_close(case(*trees_of(lists), stack=True), oracle.loop(case.name, *lists))


def test_totals():
    xs, ys = samples(SHAPES), samples(SHAPES)
    x, y = (torch.cat(tensors).flatten().double() for tensors in (xs, ys))
    first, second = trees_of([xs, ys])
    totals = [fe.total_sum(first), fe.total_dot(first, second), fe.total_norm(first)]
    assert_close(totals, torch.stack([x.sum(), x @ y, x.norm()]).float())
    assert_close([fe.get_total_norm(first)], [x.norm().float()])
    assert fe.all_finite(first)
    assert fe.total_norm({"a": None}) == 0


OTHERS = {
    "clone": (fe.clone, torch.clone),
    "zero": (fe.zero, torch.zeros_like),
    "fill": (lambda t: fe.fill(t, 3), lambda x: torch.full_like(x, 3)),
    "copy": (lambda t: fe.copy(t, fe.neg(t)), torch.neg),
    "cast": (lambda t: fe.cast(t, torch.float16), torch.Tensor.half),
    "flip": (lambda t: fe.flip(t, 1), lambda x: x.flip(1)),
    "pad": (lambda t: fe.pad(t, (1, 0)), lambda x: F.pad(x, (1, 0))),
    "pad with": (
        lambda t: fe.pad(t, (1, 0), value=fe.max(t)),
        lambda x: F.pad(x, (1, 0), value=x.max().item()),
    ),
    "take": (lambda t: fe.take(t, fe.argmax(t)), torch.max),
    "softmax": (lambda t: fe.softmax(t, 0), lambda x: x.softmax(0)),
    "rms_norm": (
        lambda t: fe.rms_norm(t, weight=fe.sum(t, dim=0)),
        lambda x: F.rms_norm(x, (4,), x.sum(0)),
    ),
    "mm": (lambda t: fe.mm(t, nested([torch.ones(4, 2)] * 4)), lambda x: x @ torch.ones(4, 2)),
    "unflatten": (lambda t: fe.unflatten(fe.flatten(t) * 2, t), lambda x: x * 2),
    "dropout": (lambda t: fe.dropout(t, 0.0), torch.clone),
    "zeros_like": (fe.zeros_like, torch.zeros_like),
    "ones_like": (fe.ones_like, torch.ones_like),
    "full_like": (lambda t: fe.full_like(t, 2), lambda x: torch.full_like(x, 2)),
}


@each("name", list(OTHERS))
def test_the_other_ops(name):
    ours, theirs = OTHERS[name]
    xs = samples(SHAPES)
    assert_close(leaves_of(ours(nested(xs))), map(theirs, xs))


def test_out_of_the_other_ops_is_matched_by_key():
    xs, outs = samples(SHAPES), samples(SHAPES)
    tree, out = trees_of([xs, outs])
    for call, expected in [
        (lambda: fe.flip(tree, 0, out=out), [x.flip(0) for x in xs]),
        (lambda: fe.cast(tree, torch.float32, out=out), xs),
        (lambda: fe.unflatten(-fe.flatten(tree), tree, out=out), [-x for x in xs]),
        (lambda: fe.softmax(tree, out=out), [x.softmax(-1) for x in xs]),
    ]:
        assert call() is out
        assert_close(outs, expected)


def test_frexp_has_a_pair_at_each_leaf():
    xs = samples(SHAPES)
    assert_same(fe.frexp(nested(xs))["head"][1].second, torch.frexp(xs[3]))
    mantissas, exponents = clones(xs), [x.int() for x in xs]
    fe.frexp(nested(xs), out=trees_of([mantissas, exponents]))
    assert_same([mantissas[3], exponents[3]], torch.frexp(xs[3]))


def test_shapes_may_be_nested():
    shapes = {"a": [(2, 3), torch.Size([4]), ()], "b": {"c": 2, "d": None}}
    made = fe.full(shapes, {"b": {"d": None, "c": 4}, "a": [1, 2, 3]})
    assert made["b"].pop("d") is None
    expected = [torch.full(shape, k) for k, shape in enumerate([(2, 3), (4,), (), (2,)], 1)]
    assert_same([*made["a"], *made["b"].values()], expected)
    assert fe.zeros([(2,), None], requires_grad=True)[0].requires_grad
    assert_same([fe.eye({"a": {"b": (2, 3)}})["a"]["b"]], [torch.eye(2, 3)])


def test_random_ops():
    xs = [torch.zeros(500) for _ in range(4)]
    tree = nested(xs)
    assert fe.uniform_(tree, nested([0, 1, 2, 3], True), nested([1, 2, 3, 4])) is tree
    assert [x.floor().unique().item() for x in xs] == [0, 1, 2, 3]
    assert fe.normal_(tree, nested([0, 10, 20, 30], True)) is tree
    assert [x.mean().round().item() for x in xs] == [0, 10, 20, 30]
    assert fe.dropout_(tree, nested([0, 1, 0, 1])) is tree
    assert [x.count_nonzero().item() for x in xs] == [500, 0, 500, 0]


def test_clipping():
    params = [x.requires_grad_() for x in samples(SHAPES)]
    grads = samples(SHAPES)[:3]
    for param, grad in zip(params, grads, strict=False):
        param.grad = grad.clone()
    norm = torch.cat(grads).double().norm().float()
    assert_close([fe.clip_grad_norm_(nested(params), 1.0)], [norm])
    fe.clip_grad_value_(nested(params), 0.1)
    assert_close([p.grad for p in params[:3]], [(g / norm).clamp(-0.1, 0.1) for g in grads])


@each(
    "scalar",
    [
        nested([1, 2, 3, 4], backwards=True),
        nested(torch.arange(1, 5)),
        [1, 99, 2, 3, 4],
        [1, None, 2, 3, 4],
        torch.tensor([1, 99, 2, 3, 4]),
        torch.tensor([1, 2, 3, 4]),
    ],
)
def test_a_scalar_for_each_leaf(scalar):
    xs = samples(SHAPES)
    assert_close(leaves_of(fe.mul(nested(xs), scalar)), [k * x for k, x in enumerate(xs, 1)])
    result = fe.add(nested(xs), nested(xs), alpha=scalar)
    assert_close(leaves_of(result), [k * x for k, x in enumerate(xs, 2)])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda a, b: Pair(a, b),
        lambda a, b: Layer(a, [b, None]),
        lambda a, b: [[a], collections.deque([b])],
        lambda a, b: collections.OrderedDict(z=a, a=b),
        lambda a, b: collections.defaultdict(list, {1: a, (2, 3): [b]}),
    ],
)
def test_containers_come_back_as_they_were(wrap):
    tree = wrap(*samples(SHAPES[:2]))
    results, spec = pytree.tree_flatten(fe.add(tree, tree))
    expected, wanted = pytree.tree_flatten(
        pytree.tree_map_only(torch.Tensor, lambda x: 2 * x, tree)
    )
    assert spec == wanted
    assert_close(results, expected)


def test_containers_that_pytree_lacks_give_dicts_and_tuples():
    x = torch.ones(2)
    tree = {"a": types.MappingProxyType({"x": x}), "b": torch.nn.ParameterList([x]), "c": iter([x])}
    result = fe.neg(tree)
    assert list(map(type, result.values())) == [dict, tuple, tuple]
    assert_close(pytree.tree_leaves(result), [-x] * 3)


def test_a_tensordict_stays_one():
    tensordict = pytest.importorskip("tensordict")
    x, y = samples([(3, 2), (3,)])
    for batch in ([], [3]):
        tree = tensordict.TensorDict({"x": x, "inner": {"y": y}}, batch)
        result = fe.add(tree, {"inner": {"y": y}, "x": x})
        assert result.batch_size == tree.batch_size
        assert_same([result["x"], result["inner", "y"]], [2 * x, 2 * y])


def test_errors_name_the_whole_key_and_nothing_is_written():
    xs = samples(SHAPES)
    tree, first = nested(xs), xs[:3]
    step = fe.fuse(lambda x, y: x.add_(y))

    def changed(**items):
        return nested(xs) | items

    for error, complaint, other in [
        (RuntimeError, LAST + r" has shape \(5,\)", nested([*first, torch.ones(5)])),
        (TypeError, LAST + " must be a tensor, not str", nested([*first, "x"])),
        (TypeError, LAST + " must be a tensor, not list", nested([*first, [xs[3]]])),
        (KeyError, r"\['body'\] lacks the key 'unused'", changed(body={"w": xs[0]})),
        (KeyError, r"\['body'\] has the key 'v'", changed(body=tree["body"] | {"v": None})),
        (RuntimeError, r"\['head'\] has 1 entries, but \w+\['head'\] has 2", changed(head=[()])),
        (TypeError, r"\['head'\] is one Tensor, but \w+\['head'\] is a seq", changed(head=xs[0])),
        (TypeError, r"\['body'\] is a sequence, but .* is a mapping", changed(body=first)),
    ]:
        with refused(error, "foreach.add_: other" + complaint, xs):
            fe.add_(tree, other)
        with refused(error, ": y" + complaint, xs):
            step(tree, other)


def test_errors_of_the_other_ops_name_the_whole_key():
    tree = nested([*samples(SHAPES[:3]), torch.ones(3, dtype=torch.int32)])
    for call in [
        lambda: fe.flip(tree, 1),
        lambda: fe.mm(tree, nested([torch.ones(4, 4)] * 4)),
        lambda: fe.rms_norm(tree, 4),
        lambda: fe.normal_(tree),
        lambda: fe.cast(tree, torch.float4_e2m1fn_x2),
        lambda: fe.total_norm(tree),
        lambda: fe.neg(nested(samples(SHAPES)), out=tree),
        lambda: fe.softmax(nested(samples(SHAPES)), out=tree),
        lambda: fe.zeros({"head": [(1,), Pair((1,), (-1,))]}),
    ]:
        with pytest.raises((RuntimeError, IndexError), match=LAST):
            call()
    with pytest.raises(RuntimeError, match=r"other\.bias has shape"):
        fe.add(Layer(*samples([2, 2])), Layer(*samples([2, 3])))


def test_a_skipped_entry_does_not_shift_the_index_in_an_error():
    with pytest.raises(RuntimeError, match=r"other\[2\] has shape \(3,\).* self\[2\]"):
        fe.add_(samples([2, 2, 2]), [None, None, torch.ones(3)])


def test_none_is_refused_where_it_could_mean_a_default():
    xs = samples(SHAPES[:2])
    for call in [
        lambda: fe.clamp_(xs, min=[xs[0], None]),
        lambda: fe.add_(xs, xs, alpha=[1, None]),
        lambda: fe.mul_(xs, [2, None]),
        lambda: fe.rms_norm(xs, weight=[torch.ones(4), None]),
    ]:
        with refused(TypeError, r"\[1\] must be .*, not NoneType", xs):
            call()


def test_none_skips_a_whole_branch():
    x = torch.ones(2)
    assert fe.add({"a": {"b": x}, "c": x}, {"a": None, "c": None}) == {"a": {"b": None}, "c": None}
    assert fe.add({"a": None, "c": [None]}, {"a": {"b": x}, "c": [x]})["c"] == [None]
    assert fe.neg([None, None]) == (None, None)


@fe.fuse
def momentum_step(param, grad, momentum, *, lr):
    momentum.mul_(0.5).add_(grad)
    param -= lr * momentum
    return momentum.norm(), grad / fe.list_max(grad.abs())


def test_a_fused_function():
    lists = params, grads, momenta = [samples(SHAPES) for _ in range(3)]
    moved = [0.5 * m + g for m, g in zip(momenta, grads, strict=True)]
    stepped = [p - lr * m for p, lr, m in zip(params, [1, 2, 3, 4], moved, strict=True)]
    norms, scaled = momentum_step(*trees_of(lists), lr=nested([1, 2, 3, 4]))
    assert_close([*params, *momenta], [*stepped, *moved])
    assert_close(leaves_of(norms), [m.norm() for m in moved])
    assert_close(leaves_of(scaled), [g / torch.cat(grads).abs().max() for g in grads])


def test_a_fused_function_draws_for_each_leaf():
    draws = leaves_of(fe.fuse(lambda x: torch.rand_like(x))(nested([torch.ones(9)] * 4)))
    assert len({tuple(x.tolist()) for x in draws}) == 4


def test_the_gradient_of_an_unused_parameter():
    used, unused = params = [torch.ones(2, requires_grad=True) for _ in range(2)]
    grads = torch.autograd.grad(used.square().sum(), params, allow_unused=True)
    with torch.no_grad():
        fe.add_(params, grads, alpha=-0.25)
    assert (used.tolist(), unused.tolist()) == ([0.5, 0.5], [1, 1])


scaled_tanh = fe.fuse(lambda x, y, *, k: k * (x * y).tanh())


def our_loss(first, second):
    mixed = scaled_tanh(fe.lerp(first, second, 0.25), fe.softmax(second), k=2.0)
    return fe.total_dot(mixed, fe.flip(first, 0))


def plain_loss(xs, ys):
    pairs = zip(xs, ys, strict=True)
    return sum((2 * (x.lerp(y, 0.25) * y.softmax(-1)).tanh() * x.flip(0)).sum() for x, y in pairs)


def test_autograd():
    xs, ys = ([x.requires_grad_() for x in samples(SHAPES, torch.float64)] for _ in range(2))
    losses = our_loss(*trees_of([xs, ys])), plain_loss(xs, ys)
    assert_close(*([loss, *torch.autograd.grad(loss, xs + ys)] for loss in losses))


def test_torch_func():
    def by_name(xs):
        return {"a": {"w": xs[0]}, "b": [xs[1], (xs[2], xs[3])]}

    xs, ys = samples(SHAPES, torch.float64), samples([(5, *s) for s in SHAPES], torch.float64)
    for transformed in [
        lambda f, x, y: torch.func.vmap(torch.func.grad(f), in_dims=(None, 0))(x, y),
        lambda f, x, y: torch.func.jvp(lambda x: f(x, x), (x,), (x,)),
    ]:
        ours = transformed(our_loss, by_name(xs), by_name(ys))
        assert_close(pytree.tree_leaves(ours), transformed(plain_loss, xs, ys))
    halved = torch.func.vmap(lambda tree: fe.mul(tree, 0.5))(by_name(ys))
    assert pytree.tree_structure(halved) == pytree.tree_structure(by_name(ys))


def test_compiled_as_one_graph():
    def update(params, grads, out, layer):
        fe.add_(params, grads, alpha=nested([1.0, 2.0, 3.0, 4.0]))
        fe.flip(grads, 0, out=out)
        return scaled_tanh(params, grads, k=2.0), fe.zeros_like(grads), fe.neg(layer)

    torch.compiler.reset()
    lists = params, grads, outs = [samples(SHAPES) for _ in range(3)]
    stepped = [p + k * g for p, k, g in zip(params, [1, 2, 3, 4], grads, strict=True)]
    compiled = torch.compile(update, fullgraph=True, backend="aot_eager")
    results, zeros, layer = compiled(*trees_of(lists), Layer(grads[0], None))
    assert_close([*params, *outs], [*stepped, *(g.flip(0) for g in grads)])
    expected = [2 * (p * g).tanh() for p, g in zip(stepped, grads, strict=True)]
    assert_close(leaves_of(results), expected)
    assert zeros["body"]["unused"] is layer.bias is None
    assert_same([layer.weight], [-grads[0]])


def test_compiled_with_gradients():
    torch.compiler.reset()
    xs, ys = ([x.requires_grad_() for x in samples(SHAPES, torch.float64)] for _ in range(2))
    compiled = torch.compile(our_loss, fullgraph=True, backend="aot_eager")
    losses = compiled(*trees_of([xs, ys])), plain_loss(xs, ys)
    assert_close(*([loss, *torch.autograd.grad(loss, xs + ys)] for loss in losses))


def test_average_compiles():
    torch.compiler.reset()
    xs, ys, outs = (samples(SHAPES) for _ in range(3))
    compiled = torch.compile(fe.average, fullgraph=True, backend="aot_eager")
    compiled(trees_of([xs, ys, xs]), [1, 3, 0], out=nested(outs))
    assert_close(outs, [x.lerp(y, 0.75) for x, y in zip(xs, ys, strict=True)])


def test_flat_lists_never_reach_this_code():
    xs, files = samples(SHAPES), set()

    def calls():
        fe.add_(xs, tuple(xs), alpha=[1, 2, 3, 4])
        fe.neg(xs, out=xs)
        fe.total_norm(xs)
        fe.flip(xs, 0)
        fe.zeros_like(xs)
        scaled_tanh(xs, xs, k=1.0)

    calls()
    before = sys.getprofile()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename.rpartition("/")[2]))
    try:
        calls()
    finally:
        sys.setprofile(before)
    assert "fuse.py" in files
    assert "trees.py" not in files
