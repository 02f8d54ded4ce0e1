"""Random ops, forms, dtypes, layouts, aliasing and thread counts, against the loop."""

import oracle
import pytest
import torch
from arena import Arena, shapes
from hypothesis import given
from hypothesis import strategies as st
from support import (
    COMMON_TYPES,
    ELEMENTWISE_CASES,
    REDUCTION_CASES,
    assert_close,
    each,
    threads,
    usual_dtype,
)

# Exact, or nearly so, on any input: a chain of aliased entries cannot magnify a difference.
STABLE = (
    "add sub mul neg abs minimum maximum floor where eq lt logical_xor bitwise_xor "
    "bitwise_not relu sign"
)
thread_counts = st.sampled_from([1, 2, 3])


def run_loop(case, lists, form):
    """One entry at a time, so that later entries see what earlier ones wrote."""
    results = []
    for row in zip(*lists, strict=True):
        inputs = [[x] for x in row[: case.op.operands]]
        (result,) = oracle.widened(case.name, *inputs, **case.options)
        if form != "pure":
            target = row[case.op.written if form == "in place" else -1]
            if not torch.can_cast(result.dtype, target.dtype):
                raise RuntimeError("cannot cast")
            if result.is_floating_point() and result.itemsize < 4:  # it is rounded only once
                inputs = [[x.float() if x.is_floating_point() else x] for (x,) in inputs]
                (result,) = oracle.loop(case.name, *inputs, **case.options)
            result = target.copy_(result)
        results.append(result)
    return results


@each("form", ["pure", "in place", "out"])
@given(data=st.data())
def test_elementwise(form, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    cases = (
        ELEMENTWISE_CASES
        if form == "pure"
        else [c for c in ELEMENTWISE_CASES if c.name in STABLE.split()]
    )
    case, arena = data.draw(st.sampled_from(cases)), Arena(data.draw)
    mixes = case.name in STABLE.split() and case.name not in ("minimum", "maximum")
    dtypes = st.sampled_from(
        COMMON_TYPES
        if mixes
        else [
            usual_dtype(case),
            torch.float64 if usual_dtype(case).is_floating_point else torch.int64,
        ]
    )
    numbers = [[] for _ in range(case.op.operands + (form == "out"))]
    for shape in data.draw(st.lists(shapes, min_size=1, max_size=2)) * data.draw(st.integers(1, 2)):
        dtype = data.draw(dtypes)
        for k, column in enumerate(numbers):
            own = (
                torch.bool
                if (case.name, k) == ("where", 0)
                else data.draw(st.just(dtype) | dtypes)
                if mixes
                else dtype
            )
            full = k in (case.op.written, case.op.operands)
            column.append((arena.any if full else arena.broadcasting_to)(shape, own))
    (our_buffers, ours), (their_buffers, theirs) = arena.copy(numbers), arena.copy(numbers)

    def call():
        with threads(data.draw(thread_counts)):
            if form == "out":
                return case(*ours[:-1], out=ours[-1])
            return case(*ours, suffix="_" * (form == "in place"))

    try:
        expected = run_loop(case, theirs, form)
    except RuntimeError:
        with pytest.raises(RuntimeError):
            call()
        assert_close(our_buffers, arena.buffers, rtol=0, atol=0)
        return
    assert_close(call(), expected)
    assert_close(our_buffers, their_buffers)


@given(data=st.data())
def test_reductions(data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    case, arena = (
        data.draw(st.sampled_from([c for c in REDUCTION_CASES if c.name != "prod"])),
        Arena(data.draw),
    )
    dtype = torch.float64 if usual_dtype(case).is_floating_point else torch.int32
    chosen = data.draw(st.lists(shapes.filter(lambda s: s and 0 not in s), min_size=1, max_size=3))
    _, lists = arena.copy(
        [[arena.any(shape, dtype) for shape in chosen] for _ in range(case.op.operands)]
    )
    options = data.draw(
        st.fixed_dictionaries(
            {}, optional={"dim": st.sampled_from([0, -1]), "keepdim": st.booleans()}
        )
    )
    with threads(data.draw(thread_counts)):
        assert_close(case(*lists, **options), oracle.loop(case.name, *lists, **options))
