"""`torch.ops.foreach`: every overload does what the list API does, and checks what it checks."""

import itertools

import pytest
import torch
from support import Case, assert_same, clones, each, operands, refused, usual_dtype

import torch_foreach as fe
from torch_foreach._core.table import COMPOSED, FUNCTIONAL, IN_PLACE, OUT, PUBLIC
from torch_foreach._ops.describe import function_name

OVERLOADS = [(op, overload) for op in PUBLIC for overload in op.overloads]


def operator(op, overload):
    return getattr(
        getattr(torch.ops.foreach, function_name(op, overload.variant)), overload.name or "default"
    )


def arguments(op, overload):
    dtype = torch.float32 if op.kind == COMPOSED else usual_dtype(Case(op, {}))
    lists = operands(Case(op, {}), dtype, [(4, 3), (5,)])
    scalars = {"N": 2, "M": [2, 3], "T": torch.tensor(2).to(dtype)}
    return [lists[f] if form == "L" else scalars[form] for f, form in enumerate(overload.forms)]


def tensors_of(op, result):
    return [result] if op.family == "Total" else list(result)


@each("op", [pytest.param(op, id=op.name) for op in PUBLIC if op.name != "frexp"])
def test_every_overload_matches_the_list_api(op):
    for overload in op.overloads:
        values = arguments(op, overload)
        expected = tensors_of(
            op, getattr(fe, op.name)(**{f.name: v for f, v in zip(op.fields, values, strict=False)})
        )
        keywords = dict(zip(overload.names, values, strict=False))
        if overload.variant == OUT:
            keywords["out"] = [torch.empty_like(y) for y in expected]
        result = operator(op, overload)(**keywords)
        if overload.variant == FUNCTIONAL:
            assert_same(tensors_of(op, result), expected)
        else:
            written = values[op.written] if overload.variant == IN_PLACE else keywords["out"]
            assert result is None
            assert_same(written, [y.to(x.dtype) for x, y in zip(written, expected, strict=True)])


def test_no_argument_crashes_any_overload():
    freed = torch.ones(4, 3)
    freed.untyped_storage().resize_(0)
    odd = [
        torch.ones(7),
        torch.ones(0, dtype=torch.bool),
        freed,
        torch.ones(2, 2).to_sparse(),
        None,
    ]
    refusals = 0
    for (op, overload), tensor in itertools.product(OVERLOADS, odd):
        for position, form in enumerate(overload.forms):
            values = arguments(op, overload)
            values[position] = {"L": [tensor] * 2, "T": tensor, "M": [float("nan")], "N": -(2**63)}[
                form
            ]
            keywords = dict(zip(overload.names, values, strict=False))
            if overload.variant == OUT:
                keywords |= {
                    a.name: [torch.ones(3)] * 2
                    for a in operator(op, overload)._schema.arguments
                    if a.is_write
                }
            try:
                operator(op, overload)(**keywords)
            except (RuntimeError, TypeError, IndexError, ValueError):
                refusals += 1
    assert refusals > len(OVERLOADS)


def test_the_same_errors_as_the_list_api():
    xs = [torch.ones(3), torch.ones(4, 3)]
    with refused(
        RuntimeError,
        r"foreach.add_: other\[1\] has shape \(3, 4\), "
        r"which does not broadcast to self\[1\]'s \(4, 3\)",
        xs,
    ):
        torch.ops.foreach.add_.List(xs, [torch.ones(3), torch.ones(3, 4)])
    with refused(RuntimeError, "other has 1 entries, but self has 2", xs):
        torch.ops.foreach.add_.List(xs, clones(xs[:1]))
