"""What a call accepts, and how it refuses the rest: by name, and with nothing written."""

import collections
import inspect

import numpy as np
import oracle
import pytest
import torch
from support import (
    ELEMENTWISE_CASES,
    assert_same,
    clones,
    each,
    operands,
    refused,
    samples,
    usual_dtype,
)

import torch_foreach as fe

SHAPES = [(3,), (4, 3), (5,)]


@each(
    "wrap",
    [
        tuple,
        iter,
        collections.deque,
        torch.nn.ParameterList,
        lambda xs: dict(enumerate(xs)).values(),
    ],
)
@torch.no_grad()
def test_a_list_is_any_iterable(wrap):
    xs, ys = samples(SHAPES), samples(SHAPES)
    expected = oracle.loop("add", xs, ys)
    assert_same(fe.add(wrap(xs), wrap(ys)), expected)
    assert_same(list(fe.add_(wrap(xs), wrap(ys))), expected)
    assert_same(xs, expected)


def test_mappings_are_matched_by_key():
    xs = {"a": torch.ones(2), "b": torch.ones(3)}
    ys = {"b": torch.full((3,), 2.0), "a": torch.full((2,), 3.0)}
    result = fe.add(xs, ys, alpha={"b": 10, "a": 1})
    assert {key: y.tolist() for key, y in result.items()} == {"a": [4, 4], "b": [21, 21, 21]}
    assert fe.mul_(xs, ys) is xs
    assert xs["a"].tolist() == [3, 3]
    with refused(KeyError, "other lacks the key 'b'", xs.values()):
        fe.add_(xs, {"a": ys["a"]})
    with refused(RuntimeError, r"other\['b'\] has shape \(2,\)", xs.values()):
        fe.add_(xs, {"a": ys["a"], "b": ys["a"]})


@each("case", ELEMENTWISE_CASES)
def test_an_empty_list_gives_an_empty_result(case):
    lists = [[] for _ in range(case.op.operands)]
    assert case(*lists) == ()
    assert case(*lists, suffix="_") == []


def test_numpy_numbers_are_scalars():
    xs = samples(SHAPES)
    assert_same(fe.mul(xs, np.float32(0.5)), fe.mul(xs, 0.5))
    assert_same(fe.mul(xs, np.arange(3)), oracle.loop("mul", xs, [0, 1, 2]))


NUMPY_NUMBERS = [
    *(np.bool_(True), np.uint8(3), np.float16(0.5), np.longdouble(0.5), np.complex64(2j)),
    *(np.array(True), np.array(3), np.array(0.1), np.array(2j)),
]


@pytest.mark.parametrize("value", NUMPY_NUMBERS, ids=repr)
def test_a_numpy_number_is_the_plain_number(value):
    xs = samples(SHAPES, torch.int32)
    plain = {"b": bool, "u": int, "i": int, "f": float, "c": complex}[value.dtype.kind](value)
    expected = [x * plain for x in xs]
    assert_same(fe.mul(xs, value), expected)
    assert_same(fe.mul(xs, [value] * 3), expected)
    assert_same(fe.mul(xs, dict.fromkeys("abc", value)).values(), expected)
    assert_same(fe.full([(2,)], value), [torch.full((2,), plain)])


def test_a_0d_array_serves_any_op():
    xs, half = samples(SHAPES), np.array(0.5)
    assert_same(fe.add(xs, xs, alpha=half), [1.5 * x for x in xs])
    assert_same(fe.clamp(xs, max=half), [x.clamp(max=0.5) for x in xs])
    assert_same(fe.fuse(lambda x, *, k: x * k)(xs, k=half), [x / 2 for x in xs])
    assert_same([fe.total_norm(xs, np.array(np.inf))], [max(x.abs().max() for x in xs)])


def test_empty_tensors_do_not_shift_the_rest():
    xs = [torch.ones(n) for n in (70, 0, 5, 0, 0)]
    assert_same(fe.mul_(xs, 3), [torch.full_like(x, 3) for x in xs])


@each("scalar", [2**17, 2.0**17, torch.tensor(2.0**17), [2.0**17], torch.tensor([2.0**17])])
def test_a_scalar_is_not_rounded_to_16_bits(scalar):
    assert (
        fe.mul_([torch.full((40,), 2**-10, dtype=torch.float16)], scalar)[0].tolist() == [128] * 40
    )


def test_a_scalar_is_read_before_anything_is_written():
    for dtype in (torch.float32, torch.complex64):
        xs = [torch.full((3,), 2, dtype=dtype), torch.ones(3, dtype=dtype)]
        fe.mul_(xs, xs[0][0])
        assert [x.tolist() for x in xs] == [[4] * 3, [2] * 3]


def test_each_output_has_its_own_storage():
    xs = samples(SHAPES)
    for outputs in (fe.neg(xs), fe.clone(xs), fe.sum(xs), fe.cast(xs, torch.float32)):
        assert all(y.untyped_storage().nbytes() == y.nbytes for y in outputs)
        assert not {y.data_ptr() for y in outputs} & {x.data_ptr() for x in xs}


@each("case", [case for case in ELEMENTWISE_CASES if case.op.operands > 1])
def test_a_bad_last_entry_leaves_the_first_ones_alone(case):
    *lists, last = operands(case, usual_dtype(case), SHAPES)
    name = rf"foreach.{case.name}_: {case.op.fields[len(lists)].name}"
    for error, complaint, bad in [
        (RuntimeError, r"\[2\] has shape \(4,\), which does not broadcast", [last[2][:4]]),
        (RuntimeError, r"\[2\] has shape \(2, 5\)", [last[2].expand(2, 5)]),
        (RuntimeError, " has 2 entries, but", []),
        (TypeError, r"\[2\] must be a tensor, not str", ["x"]),
    ]:
        with refused(error, name + complaint, *lists):
            case(*lists, last[:2] + bad, suffix="_")


def destinations():
    with torch.inference_mode():
        inference = torch.ones(4)
    return {
        "cannot be cast to": torch.ones(4, dtype=torch.int32),
        "overlaps itself": torch.ones(1).expand(4),
        "is a leaf that requires grad": torch.ones(4, requires_grad=True),
        "or a view of one": torch.ones(8, requires_grad=True)[:4],
        "is an inference tensor": inference,
    }


@each("call", [fe.mul_, torch.ops.foreach.mul_])
@each("complaint", list(destinations()))
def test_bad_destinations(complaint, call):
    good, bad = torch.ones(4), destinations()[complaint]
    with refused(RuntimeError, complaint, [good]):
        call([good, bad], 0.5)
    assert bad.tolist() == [1] * 4


def test_freed_storage_is_refused():
    good, freed = torch.ones(4), torch.ones(4)
    freed.untyped_storage().resize_(0)
    with refused(RuntimeError, r"self\[1\] needs 16 bytes of storage and has 0", [good]):
        fe.mul_([good, freed], 2)
    with pytest.raises(RuntimeError, match=r"other\[0\] needs 16 bytes"):
        fe.mul([good], [freed])


@each("name", ["floor_divide_", "remainder_", "fmod_"])
def test_integer_division_by_zero_writes_nothing(name):
    xs = [torch.full((100_000,), 7), torch.full((3,), 7)]
    for divisor in (0, [2, 0], [torch.full((100_000,), 2), torch.tensor([1, 0, 1])]):
        with refused(RuntimeError, "ZeroDivisionError", xs):
            getattr(fe, name)(xs, divisor)


def test_a_divisor_that_an_earlier_entry_zeroes_is_undone():
    x, y = torch.tensor([1, 1]), torch.tensor([5, 5])
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fe.floor_divide_([x, y], [y, x])
    assert (x.tolist(), y.tolist()) == ([1, 1], [5, 5])


def test_bad_scalars_and_options():
    xs = samples(SHAPES)
    for error, complaint, call in [
        (TypeError, "self must be a list of tensors, not one tensor", lambda: fe.neg_(xs[0])),
        (TypeError, "alpha must be a scalar, not str", lambda: fe.add_(xs, xs, alpha="1")),
        (RuntimeError, "alpha has 2 entries", lambda: fe.add_(xs, xs, alpha=torch.ones(2))),
        (RuntimeError, "alpha has 2 dimensions", lambda: fe.add_(xs, xs, alpha=torch.ones(3, 1))),
        (RuntimeError, r"alpha\[0\] must be a number or a 0-d", lambda: fe.add_(xs, xs, alpha=xs)),
        (OverflowError, "does not fit in 64 bits", lambda: fe.add_(xs, 2**70)),
        (RuntimeError, "approximate cannot be 'fast'", lambda: fe.gelu_(xs, approximate="fast")),
        (RuntimeError, r"out\[1\] has shape", lambda: fe.neg(xs, out=[xs[0], xs[0], xs[2]])),
        (RuntimeError, "at least one of min and max", lambda: fe.clamp_(xs)),
    ]:
        with refused(error, complaint, xs):
            call()


def test_an_empty_out_is_resized():
    xs = samples(SHAPES)
    assert_same(fe.neg(xs, out=[torch.empty(0) for _ in xs]), [-x for x in xs])


def test_written_tensors_get_a_new_version_and_read_ones_do_not():
    xs, ys = samples(SHAPES), samples(SHAPES)
    out, before = clones(xs), [x._version for x in xs + ys]
    fe.add_(xs, ys)
    fe.neg(ys, out=out)
    assert [x._version - v for x, v in zip(xs + ys, before, strict=True)] == [1, 1, 1, 0, 0, 0]
    assert [y._version for y in out] == [1, 1, 1]


def test_functions_have_real_signatures_and_docstrings():
    assert list(inspect.signature(fe.addcmul).parameters)[:4] == [
        "self",
        "tensor1",
        "tensor2",
        "value",
    ]
    assert all(getattr(fe, name).__doc__ for name in fe.__all__)


def test_an_int_is_no_dtype_or_memory_format():
    with pytest.raises(TypeError, match="dtype must be"):
        fe.norm([torch.ones(2)], 2, 0)
    with pytest.raises(TypeError, match="memory_format must be"):
        fe.clone([torch.ones(2)], memory_format=2)
