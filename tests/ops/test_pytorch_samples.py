"""PyTorch's own foreach samples and schemas, as an outside check."""

import pytest
import torch
from torch.testing._internal import common_methods_invocations as invocations

import torch_foreach as fe

INFOS = [
    info
    for name in dir(invocations)
    if name.startswith("foreach_") and name.endswith("_op_db")
    for info in getattr(invocations, name)
]
SCHEMAS = [
    schema
    for schema in torch._C._jit_get_all_schemas()
    if schema.name.startswith("aten::_foreach_")
]
DTYPES = [
    torch.float32,
    torch.float64,
    torch.bfloat16,
    torch.int32,
    torch.uint8,
    torch.bool,
    torch.complex64,
]


def test_every_aten_overload_is_ours_too():
    def outline(schema):
        return [(a.name, str(a.type), a.has_default_value(), a.is_write) for a in schema.arguments]

    assert len(SCHEMAS) > 200
    for schema in SCHEMAS:
        name = schema.name.removeprefix("aten::_foreach_")
        assert name in fe.__all__
        ours = outline(
            getattr(getattr(torch.ops.foreach, name), schema.overload_name or "default")._schema
        )
        # Ours may have more arguments, if they have defaults.
        assert [a for a in ours if a in outline(schema) or not a[2]] == outline(schema), schema


def copied(value):
    if isinstance(value, (list, tuple)):
        return [copied(item) for item in value]
    return value.clone() if torch.is_tensor(value) else value


def calls(info, dtype):
    for noncontiguous in (False, True):
        sizes = {} if info.name == "_foreach_mm" else {"num_input_tensors": [3]}
        # Not `sample_inputs`, which spends nearly all of its time inspecting the stack.
        options = {"noncontiguous": noncontiguous, **sizes}
        for sample in info.sample_inputs_func(info, "cpu", dtype, False, **options):
            ignored = ("zero_size", "disable_fastpath")
            yield (
                [sample.input, *sample.args],
                {k: v for k, v in sample.kwargs.items() if k not in ignored},
            )


def outcome(function, arguments, keywords):
    arguments = copied(arguments)
    try:
        result = function(*arguments, **keywords)
    except (RuntimeError, TypeError) as error:
        return error
    return list(arguments[0] if function.__name__.endswith("_") else result)


def is_same(actual, expected):
    return all(
        (x.dtype, x.shape) == (y.dtype, y.shape) and ((x == y) | (x.isnan() & y.isnan())).all()
        for x, y in zip(actual, expected, strict=True)
    )


def widened(value):
    if isinstance(value, (list, tuple)):
        return [widened(item) for item in value]
    return value.float() if torch.is_tensor(value) and value.dtype == torch.bfloat16 else value


def assert_matches(actual, expected, function, arguments, keywords):
    # PyTorch rounds scalars and intermediates to bfloat16, and we round only the result.
    if any(y.dtype == torch.bfloat16 for y in expected):
        wide = outcome(function, widened(arguments), {k: widened(v) for k, v in keywords.items()})
        expected = [exact.to(y.dtype) for exact, y in zip(wide, expected, strict=True)]
    for x, y in zip(actual, expected, strict=True):
        one_ulp = {"rtol": 2**-7, "atol": 1e-5} if y.dtype == torch.bfloat16 else {}
        torch.testing.assert_close(x, y, equal_nan=True, **one_ulp)


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.name)
def test_samples(info):
    compared = 0
    for name in (name for name in (info.name, info.name + "_") if hasattr(torch, name)):
        for dtype in DTYPES:
            for arguments, keywords in calls(info, dtype):
                expected = outcome(getattr(torch, name), arguments, keywords)
                if isinstance(expected, Exception):
                    continue
                actual = outcome(getattr(fe, name.removeprefix("_foreach_")), arguments, keywords)
                assert not isinstance(actual, Exception), (name, dtype, actual)
                assert_matches(actual, expected, getattr(torch, name), arguments, keywords)
                compared += 1
    assert compared


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.name)
def test_samples_under_accelerate(info):
    functions = [
        getattr(torch, name) for name in (info.name, info.name + "_") if hasattr(torch, name)
    ]
    cases = [
        (function, *call)
        for function in functions
        for dtype in DTYPES
        for call in calls(info, dtype)
    ]
    with fe.accelerate(), fe.explain() as report:
        outcomes = [outcome(*case) for case in cases]
    assert report.calls or info.name == "_foreach_mm"
    for case, actual in zip(cases, outcomes, strict=True):
        expected = outcome(*case)
        if isinstance(expected, Exception):
            assert repr(actual) == repr(expected)
        elif not is_same(actual, expected):  # as it is for a call that is left to PyTorch
            assert_matches(actual, expected, *case)
