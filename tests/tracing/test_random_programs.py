"""Random expressions against the plain function, and mutated programs against the validator."""

import contextlib
import random

import pytest
import torch
from arena import Arena, shapes
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, samples, threads

import torch_foreach as fe

# Continuous, or exact on the inputs, so that a rounding error stays a rounding error.
FLOAT_FORMS = [
    *("({} + {})", "({} - {})", "({} * {})", "({} / (1 + {}.abs()))", "torch.maximum({}, {})"),
    *(
        "(-{})",
        "{}.tanh()",
        "{}.sigmoid()",
        "({} * s)",
        "(s - {})",
        "({} + 0.5)",
        "{}.clamp(-1, s + 3)",
    ),
    *(
        "torch.where(mask, {}, {})",
        "({} * count)",
        "{}.double()",
        "({} - a.mean())",
        "(a * {}.abs().sum() / 1e4)",
    ),
    *("(a / (1 + ({} + a).norm()))", "({} * (count > 3))"),
]
INTEGER_FORMS = [
    *("({} + {})", "({} - {})", "({} * {})", "({} ^ {})", "({} // count)", "({} % count)", "(~{})"),
    *(
        "({} >> 1)",
        "({} * s)",
        "torch.where({} < {}, a, b)",
        "{}.to(torch.int8)",
        "({} + a.sum())",
        "(a - {}.sum())",
    ),
]


def expression(draw, forms, depth):
    if depth == 0 or draw(st.integers(0, 4)) == 0:
        return draw(st.sampled_from("ab"))
    form = draw(st.sampled_from(forms))
    return form.format(*(expression(draw, forms, depth - 1) for _ in range(form.count("{}"))))


def function_of(draw, forms):
    statements = st.sampled_from(
        ["a += {} * 1", "b.copy_({} * 1)", "a.mul_(0).sub_({} * 1)", "b -= {} * 1"]
    )
    lines = [s.format(expression(draw, forms, 3)) for s in draw(st.lists(statements, max_size=2))]
    results = [expression(draw, forms, 3) + " * 1" for _ in range(draw(st.integers(1, 2)))]
    source = "def f(a, b, mask, count, *, s):\n    " + "\n    ".join(
        [*lines, f"return {', '.join(results)},"]
    )
    exec(source, names := {"torch": torch})
    return names["f"]


@given(data=st.data(), integers=st.booleans())
def test_random_expressions(data, integers):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    function, arena = (
        function_of(data.draw, INTEGER_FORMS if integers else FLOAT_FORMS),
        Arena(data.draw),
    )
    dtypes = st.sampled_from(
        [torch.int8, torch.int16, torch.int32, torch.int64]
        if integers
        else [torch.float32, torch.float64]
    )
    rows = []
    for shape in data.draw(st.lists(shapes, min_size=1, max_size=2)) * data.draw(st.integers(1, 2)):
        row = [arena.any(shape, data.draw(dtypes)) for _ in range(2)]
        rows.append(
            [*row, arena.broadcasting_to(shape, torch.bool), arena.new(shape[-1:], torch.int16)]
        )
    numbers, s = list(zip(*rows, strict=True)), 3 if integers else 0.75
    (our_buffers, ours), (their_buffers, theirs) = arena.copy(numbers), arena.copy(numbers)
    with threads(data.draw(st.sampled_from([1, 2, 3]))):
        actual = fe.fuse(function)(*ours, s=s)
    expected = zip(*(function(*row, s=s) for row in zip(*theirs, strict=True)), strict=True)
    # float32 sums cancel, so errors go by the largest value, not by each result.
    for found, wanted in zip([*actual, our_buffers], [*expected, their_buffers], strict=True):
        size = max([10, *(y.double().abs().nan_to_num().max().item() for y in wanted if y.numel())])
        assert_close(found, wanted, rtol=0, atol=0 if integers else 1e-4 * size)


PROGRAMS = [
    "name f; list x; operand y; scalar s; add 0 1 2; float 2; norm 3 4; "
    "div 3 5; return 6; return 5",
    "name f; list x; list y; scalar s; noise 2 0; to bfloat16 3; like 4 1; "
    "dither 0 2 4; widen 6; return 7; return 5",
    "name f; list x; list y; scalar s; floor_divide 0 1; sum 3; return 4; dims 0; keepdim",
    "name f; list x; list y; scalar s; dot 0 1; return 3; total",
    "name f; list x; list y; scalar s; mul 0 1; assign 3 0; max 1; as 5 2; write 4 0; write 6 2",
]
WORDS = [
    *{word for text in PROGRAMS for word in text.replace(";", " ;").split()},
    "-1",
    "99",
    "out",
    "stack",
    "argmax",
    "1e99",
    "int64",
    "var",
    "int",
    "format",
    "where",
]


def test_mutated_programs_are_refused_or_run(pytestconfig):
    chance, ran, refusals = random.Random(0), 0, 0
    for _ in range(200_000 if pytestconfig.getoption("hypothesis_profile") == "long" else 6000):
        words = chance.choice(PROGRAMS).replace(";", " ;").split()
        for _ in range(chance.randint(1, 2)):
            at = chance.randrange(len(words))
            digit = [str(chance.randrange(7))] if words[at].isdigit() else []
            words[at : at + chance.choice([0, 1, 1, 1])] = digit or chance.sample(
                sorted(WORDS), chance.choice([0, 1, 1])
            )
        forms = "".join(chance.choices("LLLLLNT", k=3))
        tensors = [
            x
            for form in forms
            for x in samples(
                {"L": [chance.choice([(3, 40), (3, 40), (), (0,)])], "T": [()], "N": []}[form],
                chance.choice([torch.float32, torch.int32]),
            )
        ]
        arguments = " ".join(words), forms, 1
        with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError):
            refusals += 1
            if "write" in words:
                torch.ops.foreach.fused_(
                    *arguments, tensors[1:-1], [2] * forms.count("N"), [*tensors[:1], *tensors[-1:]]
                )
            else:
                torch.ops.foreach.fused(*arguments, tensors, [2] * forms.count("N"))
            ran, refusals = ran + 1, refusals - 1
    assert ran > 50
    assert refusals > 1000


def test_a_reduction_over_dims_cannot_check_divisors():
    program = "name f; list x; list y; floor_divide 0 1; sum 2; return 3; dims 0"
    with pytest.raises(RuntimeError, match="divides no integers"):
        torch.ops.foreach.fused(program, "LL", 1, [torch.ones(3, 40).long()] * 2, [])
