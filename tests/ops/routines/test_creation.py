"""New lists, against the loop."""

import numpy as np
import pytest
import torch
from support import COMMON_TYPES, RARE_TYPES, SHAPES, assert_same, each, layouts, natively, samples

import torch_foreach as fe


@each("dtype", [None, *COMMON_TYPES, *RARE_TYPES, torch.complex64])
def test_from_shapes(dtype):
    assert_same(fe.zeros(SHAPES, dtype=dtype), [torch.zeros(s, dtype=dtype) for s in SHAPES])
    assert_same(fe.ones(iter(SHAPES), dtype=dtype), [torch.ones(s, dtype=dtype) for s in SHAPES])
    assert_same(fe.full(SHAPES, 3, dtype=dtype), [torch.full(s, 3, dtype=dtype) for s in SHAPES])
    sizes = [0, 1, 5, 70, (3, 7), (7, 3), (0, 2), (1, 4), (4, 1)]
    expected = [torch.eye(*n if type(n) is tuple else (n,)).to(dtype) for n in sizes]
    assert_same(fe.eye(sizes, dtype=dtype), expected)


@each("value", [True, 2, 2.5, 1j])
def test_full_takes_its_dtype_from_the_value(value):
    assert_same(fe.full([(2,)], value), [torch.full((2,), value)])


def test_a_value_for_each_key():
    made = fe.full({"a": 2, "b": (1, 1)}, {"b": 0.5, "a": 1}, requires_grad=True)
    assert {key: x.tolist() for key, x in made.items()} == {"a": [1, 1], "b": [[0.5]]}
    assert all(x.requires_grad and x.is_leaf for x in made.values())


@each("name", ["empty_like", "zeros_like", "ones_like", "full_like"])
@each("options", [{}, {"dtype": torch.int8}, {"memory_format": torch.channels_last}])
def test_like(name, options):
    xs = [x.requires_grad_() for x in layouts((2, 3, 4, 5)).values()]
    value = [7] if name == "full_like" else []
    actual = getattr(fe, name)(xs, *value, **options)
    expected = [getattr(torch, name)(x, *value, **options) for x in xs]
    assert [(y.dtype, y.stride(), y.requires_grad) for y in actual] == [
        (y.dtype, y.stride(), False) for y in expected
    ]
    if name != "empty_like":
        assert_same(actual, expected)


def test_the_kernels_do_the_work():
    with natively():
        fe.zeros_like(fe.eye([3]) + fe.ones(SHAPES))


def test_other_devices_and_layouts():
    assert fe.ones([(2,)], device="meta")[0].is_meta
    with torch.device("meta"):
        assert fe.eye([2])[0].is_meta
    assert fe.zeros_like([torch.ones(2, 2).to_sparse()])[0].is_sparse


def test_out():
    outs = samples([(2, 2), (3, 3)], torch.float64)
    assert fe.eye([2, 3], out=outs) is outs
    assert_same(outs, [torch.eye(n, dtype=torch.float64) for n in (2, 3)])
    with pytest.raises(RuntimeError, match=r"foreach.zeros: out\[1\] has shape"):
        fe.zeros([(2, 2), (3,)], out=outs)


@each("backend", ["aot_eager", "inductor"])
def test_compiled(backend):
    def make(xs):
        return [
            *fe.zeros([x.shape for x in xs]),
            *fe.full_like(xs, 2.0),
            *fe.eye([2]),
            *fe.full([(2,)], 3),
        ]

    xs = samples([(2, 3), (4,)])
    assert_same(torch.compile(make, fullgraph=True, backend=backend)(xs), make(xs))


def test_registered():
    assert_same(
        torch.ops.foreach.full([2, 3, 4], [2, 0, 1], 5),
        [torch.full(s, 5) for s in [(2, 3), (), (4,)]],
    )
    assert_same(torch.ops.foreach.eye([2], dtype=torch.int8), [torch.eye(2, dtype=torch.int8)])
    assert_same(torch.ops.foreach.ones_like([torch.zeros(2)]), [torch.ones(2)])
    with pytest.raises(ValueError, match="ranks"):
        torch.ops.foreach.zeros([2], [3])


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: fe.zeros([(2,), (-1,)]), RuntimeError),
        (lambda: fe.zeros([(2,), (1.5,)]), TypeError),
        (lambda: fe.ones([(2,), "3"]), TypeError),
        (lambda: fe.eye([2, -1]), RuntimeError),
        (lambda: fe.zeros_like([torch.ones(1), 2]), TypeError),
    ],
)
def test_bad_input_names_the_entry(call, error):
    with pytest.raises(error, match=r"foreach.\w+: (entry 1|self\[1\])"):
        call()


def test_the_dtype_comes_from_out_or_from_any_kind_of_number():
    assert fe.full([(1,)], 0.1, out=[torch.ones(1, dtype=torch.float64)])[0].item() == 0.1
    assert fe.zeros([(1,)], out=[torch.ones(1, dtype=torch.int64)])[0].item() == 0
    for value in (np.int64(2**24 + 1), range(2**24 + 1, 2**24 + 2)):
        assert_same(fe.full([(1,)], value), [torch.tensor([2**24 + 1])])
