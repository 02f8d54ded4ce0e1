"""Nobody can tell when a pass changes from tiles to a loop."""

import random
from pathlib import Path

import torch
from both_ways import on_tiles_and_as_loops
from support import (
    ELEMENTWISE_CASES,
    FLOAT_TYPES,
    OPTIMIZERS,
    assert_same,
    clones,
    each,
    operands,
    output_of,
    samples,
    usual_dtype,
)

import torch_foreach as fe

SHAPES = [(), (5,), (3, 11), (4500,)]
SPECIAL = [0.0, -0.0, float("inf"), -float("inf"), float("nan"), 1e-40, 3e38, 1e-7]
FORMS = [
    *("({} + {})", "({} - {})", "({} * {})", "({} / {})", "({} * {} + {})", "({} * s)", "(s - {})"),
    *("torch.maximum({}, {})", "{}.abs().sqrt()", "{}.tanh()", "{}.sign()", "{}.clamp(-1, s)"),
    *("torch.where({} < {}, a, b)", "({} * count)", "(a - {}.mean())", "(b / {}.norm())"),
    *("{}.double()", "{}.bfloat16()", "{}.half()", "({} * (count > 3))", "(a + {}.round().int())"),
]


def with_special_values(tensors):
    if tensors[-1].is_floating_point():
        tensors[-1][torch.randperm(4500)[:800]] = torch.tensor(SPECIAL * 100).to(tensors[-1].dtype)
    return tensors


def assert_same_both_ways(runs, least_share):
    def run_all():
        with fe.explain() as report:
            results = {name: run() for name, run in runs.items()}
        joined = [why for call in report for _, why in call.passes if why != "it is one kernel"]
        return results, sum(why in ("compiled", "built in") for why in joined)

    (on_tiles, _), (as_loops, loops) = on_tiles_and_as_loops(run_all)
    assert loops >= least_share * len(runs)
    for name in runs:
        try:
            assert_same(as_loops[name], on_tiles[name])
        except AssertionError as error:
            raise AssertionError(name) from error


def random_program(chance):
    def expression(depth):
        if depth == 0 or chance.random() < 0.15:
            return chance.choice("ab")
        form = chance.choice(FORMS)
        return form.format(*(expression(depth - 1) for _ in range(form.count("{}"))))

    writes = ["a += {}", "b.copy_({})", "a.mul_(s).sub_({})", "b.lerp_(a.to(b.dtype), s).add_({})"]
    lines = [chance.choice(writes).format(expression(2)) for _ in range(chance.randrange(3))]
    source = "\n    ".join(["def f(a, b, count, *, s):", *lines, f"return {expression(3)} * s + a"])
    exec(source, names := {"torch": torch})
    a, b = (with_special_values(samples(SHAPES, chance.choice(FLOAT_TYPES))) for _ in range(2))
    fused, count = fe.fuse(names["f"]), samples(SHAPES, torch.int16)

    def run():
        lists = clones(a), clones(b)
        return [*fused(*lists, count, s=[0.3, 1.5, -2, 0.75]), *lists[0], *lists[1]]

    return source, run


def test_random_programs(pytestconfig):
    is_long = pytestconfig.getoption("hypothesis_profile") == "long"
    chance = random.Random(None if is_long else 0)
    assert_same_both_ways(dict(random_program(chance) for _ in range(600 if is_long else 60)), 0.8)


def test_every_op_between_two_others():
    def between(case, dtype):
        def f(a, b, c):
            scalars = {"min": -1, "max": 1} if case.name == "clamp" else {}
            inputs = (a, b * 1, c)[: case.op.operands] if case.op.operands > 1 else (a * 1,)
            return getattr(inputs[0], case.name)(*inputs[1:], **case.options, **scalars) * 1

        lists = [with_special_values(xs) for xs in operands(case, dtype, SHAPES)]
        return lambda: fe.fuse(f)(*(lists * 3)[:3])

    def needs_no_scalar(case):
        return all(field.default for field in case.op.fields[case.op.operands :])

    runs = {
        f"{case} {dtype}": between(case, dtype)
        for case in filter(needs_no_scalar, ELEMENTWISE_CASES)
        for dtype in {
            usual_dtype(case),
            torch.bfloat16 if usual_dtype(case).is_floating_point else torch.int64,
        }
        if case.name != "where"
    }
    assert_same_both_ways(runs, 0.5)


def test_every_optimiser():
    def steps(name, dtype, **options):
        def run():
            torch.manual_seed(0)
            params = samples(SHAPES, dtype)
            optimizer = getattr(fe.optim, name)(params, lr=0.1, **options)
            for _ in range(3):
                for param, grad in zip(params, samples(SHAPES, dtype), strict=True):
                    param.grad = grad
                optimizer.step()
            return [*params, *(x for state in optimizer.state.values() for x in state.values())]

        return run

    forms = [(dtype, "nearest") for dtype in FLOAT_TYPES]
    forms += [(torch.bfloat16, "stochastic"), (torch.float16, "stochastic")]
    runs = {
        f"{name} {dtype} {rounding}": steps(name, dtype, rounding=rounding)
        for name in OPTIMIZERS
        for dtype, rounding in forms
    }
    assert_same_both_ways(runs, 3)


@each(
    "names",
    [("tracing/test_fuse", "tracing/test_writes"), ("optim/test_optimizers", "optim/test_update")],
)
def test_the_fused_and_optimiser_tests_pass_both_ways(names):
    tests = Path(__file__).parents[2]
    files = [str(tests / f"{name}.py") for name in names]
    code = f"""
        import pytest
        from both_ways import on_tiles_and_as_loops
        arguments = ["-q", "-p", "no:cacheprovider", "-k", "not compile and not export", *{files}]
        print(*map(int, on_tiles_and_as_loops(lambda: pytest.main(arguments))))
    """
    printed = output_of(code)
    assert printed.endswith("0 0"), printed
