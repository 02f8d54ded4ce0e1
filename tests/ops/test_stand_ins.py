"""`accelerate(clipping=True)`: `torch.nn.utils`' clipping means what it did, on our kernels."""

import math
import pickle
import warnings

import pytest
import torch
from support import each, natively
from torch.nn import utils
from torch.nn.utils import clip_grad_norm_ as imported_early

import torch_foreach as fe


def parameters(*dtypes):
    """The last has no gradient."""
    torch.manual_seed(0)
    dtypes = dtypes or [torch.float32]
    params = [torch.zeros(shape, dtype=x) for x in dtypes for shape in [(3, 5), (70,), ()]]
    for param in params:
        param.grad = torch.randn_like(param)
    return [*params, torch.zeros(2)]


def grads(params):
    return [param.grad for param in params if param.grad is not None]


def outcome(call, params):
    """All that a caller can see."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result, error = call(params), None
        except Exception as raised:
            result, error = None, repr(raised)
    return (result, grads(params)), (error, [str(warning.message) for warning in caught])


def names_called(call):
    with fe.explain() as report:
        call(parameters())
    return [call.name for call in report]


ORDINARY = {
    "norm": lambda ps: utils.clip_grad_norm_(ps, 0.5),
    "norm, within its bound": lambda ps: utils.clip_grad_norm_(ps, math.inf),
    "norm of a generator": lambda ps: utils.clip_grad_norm_((p for p in ps), 1, norm_type="inf"),
    "norm of one tensor": lambda ps: utils.clip_grad_norm_(ps[0], torch.tensor(0.5), 1, True, True),
    "norm, imported early": lambda ps: imported_early(parameters=ps, max_norm=0.5),
    "total": lambda ps: utils.get_total_norm(iter(grads(ps)), 3),
    "with norm": lambda ps: utils.clip_grads_with_norm_(iter(ps), 0.5, torch.tensor(4.0)),
    "value": lambda ps: utils.clip_grad_value_(iter(ps), clip_value=0.3),
}


@each("dtypes", [[torch.float32], [torch.float64], [torch.bfloat16], [torch.float16]])
@each("case", list(ORDINARY))
def test_results_and_their_dtypes_are_pytorchs(case, dtypes):
    expected, said = outcome(ORDINARY[case], parameters(*dtypes))
    with fe.accelerate(clipping=True), natively():
        actual, we_said = outcome(ORDINARY[case], parameters(*dtypes))
    assert we_said == said == (None, [])
    torch.testing.assert_close(actual, expected)


def test_the_norm_of_mixed_dtypes_promotes():
    dtypes = torch.bfloat16, torch.float16
    exact = torch.cat([x.double().flatten() for x in grads(parameters(*dtypes))]).norm()
    with fe.accelerate(clipping=True):
        torch.testing.assert_close(ORDINARY["norm"](parameters(*dtypes)), exact.float())


@each("case", ["norm", "norm, imported early"])
def test_clipping_is_two_calls(case):
    with fe.accelerate(clipping=True):
        assert names_called(ORDINARY[case]) == ["total_norm", "clip_grads_with_norm_"]


def with_gradient(grad):
    param = torch.zeros(grad.shape, dtype=grad.dtype)
    param.grad = grad
    return [param]


@pytest.mark.parametrize(
    "call",
    [
        lambda ps: utils.clip_grad_norm_(ps, -1.0),
        lambda ps: utils.clip_grad_norm_(ps, math.nan),
        lambda ps: utils.clip_grad_norm_(ps, None),
        lambda ps: utils.clip_grad_norm_(ps, 1.0, norm_type=0),
        lambda ps: utils.clip_grad_norm_(ps, 1.0, norm_type=-2),
        lambda ps: utils.clip_grad_norm_(ps[-1:], 1.0),
        lambda ps: utils.clip_grad_norm_((p for p in ()), 1.0),
        lambda ps: utils.clip_grad_norm_({"weight": ps[0]}, 1.0),
        lambda ps: utils.clip_grad_norm_(ps + ps, 1.0),
        lambda ps: utils.clip_grad_norm_(ps + with_gradient(torch.ones(0)), 1.0, "inf"),
        lambda ps: utils.clip_grad_norm_(ps + with_gradient(torch.tensor([1j])), 1.0),
        lambda ps: utils.clip_grad_norm_(ps + with_gradient(torch.eye(2).to_sparse()), 1.0),
        lambda ps: utils.clip_grad_norm_(ps + with_gradient(torch.tensor(math.inf)), 1.0),
        lambda ps: utils.clip_grad_norm_(ps + with_gradient(torch.tensor(math.nan)), 1, 2, True),
        lambda ps: utils.get_total_norm([]),
        lambda ps: utils.get_total_norm([torch.arange(3)]),
        lambda ps: utils.get_total_norm([torch.ones(3, requires_grad=True)]).requires_grad,
        lambda ps: utils.clip_grads_with_norm_(ps, 1.0, 4.0),
        lambda ps: utils.clip_grads_with_norm_(ps, 1.0, torch.ones(2)),
        lambda ps: utils.clip_grad_value_(ps, -1.0),
        lambda ps: utils.clip_grad_value_(ps, 1e300),
        lambda ps: utils.clip_grad_value_([], 1.0),
    ],
)
def test_an_unusual_call_has_pytorchs_result_or_its_words(call):
    expected, said = outcome(call, parameters())
    with fe.accelerate(clipping=True):
        actual, we_said = outcome(call, parameters())
    assert we_said == said
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_a_caller_who_asks_for_the_loop_gets_it():
    with fe.accelerate(clipping=True):
        assert names_called(lambda ps: utils.clip_grad_norm_(ps, 1.0, foreach=False)) == []
        assert names_called(lambda ps: utils.clip_grad_value_(ps, 1.0, foreach=False)) == []


def test_handles_nest_and_the_last_puts_everything_back():
    before = dict(vars(utils)), dict(vars(utils.clip_grad))
    with fe.accelerate():
        assert "total_norm" not in names_called(ORDINARY["norm"])
        first, second = fe.accelerate(clipping=True), fe.accelerate(clipping=True)
        imported_meanwhile = pickle.loads(pickle.dumps(utils.clip_grad_norm_))
        first.remove()
        first.remove()
        assert "total_norm" in names_called(lambda ps: imported_meanwhile(ps, 1.0))
        second.remove()
        assert (vars(utils), vars(utils.clip_grad)) == before
    assert names_called(lambda ps: imported_meanwhile(ps, 1.0)) == []


def test_another_librarys_patch_is_left_in_place(monkeypatch):
    monkeypatch.setattr(utils, "clip_grad_value_", utils.clip_grad_value_)  # to restore it
    with fe.accelerate(clipping=True):
        utils.clip_grad_value_ = print
    assert utils.clip_grad_value_ is print


def test_it_compiles_whole():
    expected, _ = outcome(ORDINARY["norm"], parameters())
    with fe.accelerate(clipping=True):
        compiled = torch.compile(ORDINARY["norm"], fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(outcome(compiled, parameters())[0], expected)


def test_clipping_is_a_bool():
    with pytest.raises(TypeError, match="clipping must be a bool"):
        fe.accelerate(clipping="no")
    assert names_called(ORDINARY["norm"]) == []
