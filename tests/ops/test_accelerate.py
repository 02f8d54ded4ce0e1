"""`accelerate()`: unchanged code on our kernels, and PyTorch as it was afterwards."""

import copy
import warnings

import pytest
import torch
from support import assert_close, assert_same, clones, each, natively, samples
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import torch_foreach as fe


def is_accelerated():
    with fe.explain() as report:
        torch._foreach_neg([torch.ones(2)])
    return bool(report.calls)


def test_it_nests_and_leaves_the_dispatcher_as_it_was():
    names = [
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::_foreach_")
    ]
    before = [torch._C._dispatch_dump_table(name) for name in names]
    assert not is_accelerated()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        outer = fe.accelerate()
        with fe.accelerate() as inner:
            outer.remove()
            outer.remove()
            assert is_accelerated()
    inner.remove()
    assert not is_accelerated()
    assert [torch._C._dispatch_dump_table(name) for name in names] == before


def trained(make_optimizer, after_step=lambda model: None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(6, 40), torch.nn.Tanh(), torch.nn.Linear(40, 1)
    ).double()
    optimizer = make_optimizer(model.parameters())
    getattr(optimizer, "train", lambda: None)()
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(8, 6).double()).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
        optimizer.step()
        after_step(model)
    return [p.detach() for p in model.parameters()]


@each(
    "name",
    [
        "SGD",
        "Adam",
        "AdamW",
        "Adagrad",
        "Adadelta",
        "Adamax",
        "ASGD",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
    ],
)
def test_pytorchs_optimisers(name):
    optimizer = getattr(torch.optim, name)
    with fe.accelerate(), natively():
        actual = trained(lambda params: optimizer(params, foreach=True))
    assert_close(
        actual, trained(lambda params: optimizer(params, foreach=True)), rtol=1e-12, atol=1e-14
    )


def test_averaged_model():
    def averages():
        model = torch.nn.Linear(3, 3)
        fe.fill_([p.data for p in model.parameters()], 1)
        averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.75))
        for _ in range(3):
            averaged.update_parameters(model)
            model.weight.data *= 2
        return [p.detach() for p in averaged.parameters()]

    with fe.accelerate(), natively() as report:
        actual = averages()
    assert "lerp_" in [call.name for call in report]
    assert_same(actual, averages())


def test_schedulefree():
    schedulefree = pytest.importorskip("schedulefree")
    with fe.accelerate(), natively() as report:
        actual = trained(lambda params: schedulefree.AdamWScheduleFree(params, foreach=True))
    assert "addcmul_" in [call.name for call in report]
    expected = trained(lambda params: schedulefree.AdamWScheduleFree(params, foreach=False))
    assert_close(actual, expected, rtol=1e-12, atol=1e-14)


def test_tensordict():
    tensordict = pytest.importorskip("tensordict")
    xs = samples([(3, 2), (5,)])
    tree = tensordict.TensorDict({"a": xs[0], "inner": {"b": xs[1]}})
    with fe.accelerate(), natively():
        result = (tree * 2 + tree).abs().sqrt()
    assert_close([result["a"], result["inner", "b"]], [(3 * x).abs().sqrt() for x in xs])


def test_autograd_and_version_counters():
    xs = [x.requires_grad_() for x in samples([(3,), (2, 2)])]

    def gradients():
        ys = torch._foreach_mul(xs, xs)
        torch._foreach_sigmoid_(ys)
        return torch.autograd.grad(sum(torch._foreach_norm(ys)), xs)

    with fe.accelerate(), natively():
        actual = gradients()
        y = xs[0].exp()
        torch._foreach_add_([y.detach()], 1)
    assert_close(actual, gradients())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@each("backend", ["aot_eager", "inductor"])
def test_compile(backend):
    xs = samples([(3,), (2, 2)])
    with fe.accelerate():
        actual = torch.compile(
            lambda xs: torch._foreach_add(xs, xs, alpha=2), fullgraph=True, backend=backend
        )(xs)
    assert_close(actual, [3 * x for x in xs])


@pytest.mark.parametrize(
    "call",
    [
        lambda xs: torch._foreach_add_([], 1),
        lambda xs: torch._foreach_add_(xs, xs[:1]),
        lambda xs: torch._foreach_add_(xs, xs[::-1]),
        lambda xs: torch._foreach_add_(xs, torch.ones(2)),
        lambda xs: torch._foreach_sub_(xs, True),
        lambda xs: torch._foreach_add_(xs, 1j),
        lambda xs: torch._foreach_add_(xs, xs, alpha=1e300),
        lambda xs: torch._foreach_addcmul_(xs, xs, xs, torch.tensor(1.0)),
        lambda xs: torch._foreach_lerp_(xs, [x.double() for x in xs], 0.5),
        lambda xs: torch._foreach_norm(xs, 2, torch.float16),
        lambda xs: torch._foreach_max([xs[0][:0]]),
        lambda xs: torch._foreach_neg_([x.bool() for x in xs]),
        lambda xs: torch._foreach_add_([xs[0][1:]], [xs[0][:-1]]),
        lambda xs: torch._foreach_neg_([xs[0][:1].expand(3)]),
    ],
)
def test_what_pytorch_refuses_is_refused_in_the_same_words(call):
    xs = samples([(3,), (4,)])
    with pytest.raises(Exception) as stock:
        call(clones(xs))
    with fe.accelerate(), pytest.raises(stock.type) as ours:
        call(clones(xs))
    assert str(ours.value) == str(stock.value)


@pytest.mark.skipif(not hasattr(torch, "_foreach_mm"), reason="this PyTorch lacks the op")
def test_matrix_products():
    xs, ys = samples([(3, 4), (0, 2), (9, 5)]), samples([(4, 2), (2, 3), (5, 9)])
    mixed = [xs[0], torch.ones(2, 2).long()], [ys[0], torch.ones(2, 2).long()]
    with fe.accelerate():
        with natively() as report:
            actual = torch._foreach_mm(xs, ys)
        partly = torch._foreach_mm(*mixed)
    assert [call.name for call in report] == ["mm"]
    assert_same(actual, torch._foreach_mm(xs, ys))
    assert_same(partly, torch._foreach_mm(*mixed))
    for refused in [(xs, ys[:1]), (xs, xs), ([xs[0]], [ys[0].double()])]:
        with pytest.raises(RuntimeError) as stock:
            torch._foreach_mm(*refused)
        with fe.accelerate(), pytest.raises(RuntimeError) as ours:
            torch._foreach_mm(*refused)
        assert str(ours.value) == str(stock.value)


def test_hand_overs_do_not_come_back():
    x = torch.arange(8.0)
    expected = copy.deepcopy(x)
    expected[::2] += expected[1::2]
    with fe.accelerate():
        torch._foreach_add_([x[::2]], [x[1::2]])
        assert_same(fe.neg([torch.tensor(1j)]), [-torch.tensor(1j)])
    assert_same([x], [expected])


def test_a_scalar_that_is_written_is_read_as_pytorch_reads_it():
    scale, x = torch.tensor(2.0), torch.ones(2)
    with fe.accelerate():
        torch._foreach_mul_([scale, x], scale)
    assert x.tolist() == [4, 4]
