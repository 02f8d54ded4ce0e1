"""Entries that the kernels do not take go to PyTorch one by one, and the rest stay native."""

import oracle
import pytest
import torch
from support import (
    ELEMENTWISE_CASES,
    REDUCTION_CASES,
    assert_close,
    assert_same,
    each,
    operands,
    refused,
    sample,
    usual_dtype,
)
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import torch_foreach as fe


class Tagged(torch.Tensor):
    pass


ODD = {
    "complex": lambda: sample((4,), torch.complex64),
    "conjugated": lambda: sample((4,), torch.complex64).conj(),
    "negated": lambda: sample((4,), torch.complex64).conj().imag,
    "sparse": lambda: sample((4,)).relu().to_sparse(),
    "csr": lambda: sample((4, 4)).relu().to_sparse_csr(),
    "subclass": lambda: sample((4,)).as_subclass(Tagged),
    "wrapper": lambda: TwoTensor(sample((4,)), sample((4,))),
}


def plain(x):
    return (
        torch.stack([x.a, x.b])
        if isinstance(x, TwoTensor)
        else x.to_dense().as_subclass(torch.Tensor)
    )


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@each("kind", list(ODD))
def test_one_odd_entry_does_not_drag_the_rest_along(kind):
    xs = [sample((5,)), ODD[kind](), sample((6,))]
    expected = [x * 3 for x in xs]
    with fe.explain() as report:
        results = fe.mul(xs, 3)
        fe.mul_(xs, 3)
    assert [call.paths for call in report] == [["dense", "pytorch", "dense"]] * 2
    assert report[0].entries[1].reason in str(report)
    for actual in (results, xs):
        assert [type(y) for y in actual] == [type(y) for y in expected]
        assert_close(map(plain, actual), map(plain, expected))


@each("case", ELEMENTWISE_CASES + REDUCTION_CASES)
def test_every_op_on_a_subclass_and_on_meta(case):
    lists = operands(case, usual_dtype(case), [(3, 5), ()])
    expected = (
        oracle.loop(case.name, *lists, **case.options) if case.name != "var" else case(*lists)
    )
    tagged = case(*([x.as_subclass(Tagged) for x in xs] for xs in lists))
    assert all(type(y) is Tagged for y in tagged)
    assert_close(map(plain, tagged), expected)
    meta = case(*([x.to("meta") for x in xs] for xs in lists))
    assert [(y.shape, y.dtype, y.is_meta) for y in meta] == [
        (y.shape, y.dtype, True) for y in expected
    ]


def test_a_zero_tensor_reads_as_zeros():
    assert_same(fe.add_([torch.ones(3)], [torch._efficientzerotensor(3)]), [torch.ones(3)])


def test_what_pytorch_refuses_is_refused_before_any_write():
    xs = [torch.full((3,), 0.5), sample((3,), torch.complex64)]
    with refused(RuntimeError, "foreach.floor_: entry 1", xs[:1]):
        fe.floor_(xs)


def test_totals_over_mixed_entries():
    xs = [sample((5,)), ODD["sparse"](), ODD["complex"]()]
    expected = torch.cat([x.to_dense().abs().double() for x in xs]).norm().float()
    torch.testing.assert_close(fe.total_norm(xs), expected)


def test_fake_tensors():
    with FakeTensorMode():
        xs = [
            torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last),
            torch.ones(3, dtype=torch.int32),
        ]
        results, total = fe.div(xs, 2), fe.total_norm(xs[:1])
    assert [(y.stride(), y.dtype) for y in results] == [(x.stride(), torch.float32) for x in xs]
    assert total.shape == ()


def test_modes_see_one_call():
    seen = []

    class Dispatched(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    class Called(TorchFunctionMode):
        __torch_function__ = Dispatched.__torch_dispatch__

    xs = [torch.ones(2), torch.ones(3)]
    for mode in (Dispatched(), Called()):
        with mode:
            fe.add_(xs, xs)
    assert seen == [torch.ops.foreach.add_.List] * 2
    assert xs[0].tolist() == [4, 4]


def test_inference_mode():
    normal = torch.ones(2)
    with torch.inference_mode():
        xs = fe.add_([torch.ones(2), normal], 1)
        (y, _) = fe.neg(xs)
    assert y.is_inference()
    assert (fe.add([y], [normal])[0].tolist(), normal._version) == ([0, 0], 1)


def test_calls_show_by_name_in_the_profiler():
    param = torch.nn.Parameter(torch.ones(2))
    param.grad = torch.ones(2)
    with torch.profiler.profile() as profile:
        fe.mul_([param.grad], 2)
        torch.ops.foreach.neg([param.grad])
        fe.optim.AdamW([param]).step()
    names = {event.name for event in profile.events()}
    assert names >= {"foreach::mul_", "foreach::neg", "foreach::AdamW", "Optimizer.step#AdamW.step"}
