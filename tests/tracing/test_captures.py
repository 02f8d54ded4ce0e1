"""A fused function follows whatever its plain function captures, and nothing else holds that."""

import functools
import math
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_same, each

import torch_foreach as fe

X = torch.tensor([-1.0, 2.0])


def compiled(function):
    torch.compiler.reset()
    return torch.compile(lambda *lists: function(*lists), backend="aot_eager", fullgraph=True)


either_way = each("wrap", [lambda function: function, compiled])


def scaling(by):
    def rebind(value):
        nonlocal by
        by = value

    return fe.fuse(lambda x: x * by), rebind


@each("dtype", [torch.float32, torch.complex64])
def test_functions_of_equal_text_keep_their_own_values(dtype):
    (first, _), (second, rebind) = scaling(2.0), scaling(2.0)
    xs = [X.to(dtype)]
    first(xs), second(xs), rebind(5.0)
    assert_close([*first(xs), *second(xs)], [xs[0] * 2, xs[0] * 5])


def test_one_compiled_caller_tells_fused_functions_apart():
    torch.compiler.reset()
    call = torch.compile(lambda f, xs: f(xs), backend="aot_eager", fullgraph=True)
    functions = [lambda x: x.sin(), lambda x: x.cos(), *(lambda x, k=k: x * k for k in (2, 3))]
    for function in functions:
        assert_close(call(fe.fuse(function), [X]), [function(X)])


@either_way
@each(
    "before, after",
    [
        (F.relu, torch.tanh),
        (torch.sin, torch.cos),
        (torch.sin, lambda x: x + 1),
        (torch.nn.ReLU(), torch.nn.Tanh()),
        (functools.partial(torch.mul, other=2), functools.partial(torch.mul, other=3)),
    ],
)
def test_a_captured_function_is_rebound(wrap, before, after):
    act = before
    fused = wrap(fe.fuse(lambda x: act(x)))
    for act in (before, after, before):
        assert_close(fused([X]), [act(X)])


@either_way
def test_a_captured_module_or_dtype_is_rebound(wrap):
    library, dtype = math, torch.float32
    fused = wrap(fe.fuse(lambda x: (x * library.e).to(dtype)))
    for library, dtype in [
        (math, torch.float32),
        (types.SimpleNamespace(e=3.0), torch.float32),
        (math, torch.float64),
        (types.SimpleNamespace(e=4.0), torch.float64),
    ]:
        assert_close(fused([X]), [(X * library.e).to(dtype)])


@either_way
def test_equal_numbers_of_other_types(wrap):
    fused, rebind = scaling(1)
    fused, x = wrap(fused), torch.tensor([True, False])
    for value in (1, True, 1.0, 1, 3, 3.0):
        rebind(value)
        assert_same(fused([x]), [x * value])


def test_the_sign_of_a_captured_zero():
    fused, rebind = scaling(0.0)
    for value in (0.0, -0.0, 0.0):
        rebind(value)
        assert_same(fused([X]), [X * value])


@either_way
def test_defaults_attributes_and_methods(wrap):
    class Scale:
        by = 1.0

        def apply(self, x):
            return x * self.by

    def positional(x, by=1.0):
        return x * by

    def keyword(x, *, by=1.0):
        return x * by

    def labelled(x):
        return x * labelled.by

    plain = [positional, keyword, labelled, Scale().apply, lambda x: x * Scale.by]
    if wrap is compiled and torch.__version__ < "2.13":
        plain.pop()  # that Dynamo misses a change to the class in a plain function too
    for function in plain:
        fused = wrap(fe.fuse(function))
        for by in (2.0, 3.0):
            positional.__defaults__ = (by,)
            keyword.__kwdefaults__["by"] = labelled.by = Scale.by = by
            assert_same(fused([X]), [X * by])


@either_way
def test_a_global_that_is_defined_later(wrap, monkeypatch):
    fused = wrap(fe.fuse(lambda x, y=None: abs(x) if y is None else x * LATER))  # noqa: F821
    assert_same(fused([X]), [X.abs()])
    for value in (2.0, 3.0):
        monkeypatch.setitem(globals(), "LATER", value)
        assert_same(fused([X], [X]), [X * value])


@either_way
@each("dtype", [torch.float32, torch.complex64])
def test_what_a_nested_function_captures(wrap, dtype):
    inner, rebind = scaling(2.0)
    outer, x = wrap(fe.fuse(lambda x: inner(x) + 1)), X.to(dtype)
    for by in (2.0, 3.0, 4.0):
        rebind(by)
        assert_close(outer([x]), [x * by + 1])


@each("outputs", [22, 40, 63])
def test_many_outputs_leave_less_room_for_captured_numbers(outputs):
    by = 0.0
    fused = fe.fuse(lambda x: tuple(x * (by + k) + 0.5 for k in range(outputs)))
    for by in (1.5, 2.5, 3.5):  # noqa: B007
        assert_same([y for (y,) in fused([X])], fused.__wrapped__(X))


def test_a_changing_number_makes_one_program_for_all_functions():
    programs = set()
    for fused, rebind in (scaling(2.0), scaling(2.0)):
        fused([X])
        for by in (3.0, 4.0):
            rebind(by)
            programs.add(str(fused.program([X])))
    assert len(programs) == 1


@each("dtype", [torch.float32, torch.complex64])
def test_dropping_a_fused_function_frees_what_it_captured(dtype):
    def make(model):
        return fe.fuse(lambda x: x.mul_(model.in_features)), weakref.ref(model)

    fused, model = make(torch.nn.Linear(2, 2))
    fused([X.to(dtype, copy=True)])
    del fused
    assert model() is None


def test_a_name_that_is_not_bound_raises_as_in_python():
    fused = fe.fuse(lambda x: x * later)
    with pytest.raises(NameError):
        fused([X])
    later = 2.0
    assert_same(fused([X]), [X * later])
