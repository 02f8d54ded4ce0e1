"""`master_bits`: 16-bit parameters that train as float32 ones."""

import math

import pytest
import torch
from format_support import FORMATS, distance, make, parameters, train
from support import OPTIMIZERS, assert_same, each, natively

import torch_foreach as fe

NARROW = [torch.bfloat16, torch.float16]


def assert_nearest(param, master):
    rounded = master.to(param.dtype)
    assert torch.equal((param.float() - master).abs(), (rounded.float() - master).abs())


@each("name", [*OPTIMIZERS, "Belief"])
@each("common", [{}, {"max_grad_norm": 1.0}, {"rounding": "stochastic"}, {"state_dtype": "8bit"}])
def test_32_bits_give_the_float32_run(name, common):
    narrow, wide = parameters(torch.bfloat16), parameters(torch.float32)
    with natively():
        found = train(make(name, narrow, master_bits=32, **common), range(6))
    assert_same(found, train(make(name, wide, **common), range(6)))
    for param, master in zip(narrow, found, strict=True):
        assert_nearest(param, master)


@each("dtype", NARROW)
@each("bits", [24, 32])
def test_it_follows_pytorch_in_float64(dtype, bits):
    params, twins = parameters(dtype), parameters(torch.float64)
    start, theirs = [x.detach().clone() for x in twins], torch.optim.AdamW(twins, lr=1e-3)
    theirs.master_weight = torch.Tensor.detach
    found = train(fe.optim.AdamW(params, lr=1e-3, master_bits=bits), range(20))
    for a, e, x, param in zip(found[:3], train(theirs, range(20)), start, params, strict=False):
        assert distance(a, e, x) < (1e-4 if bits == 32 else 2e-3)
        assert_nearest(param, a)


def stepped_to(values, dtype, bits):
    """SGD from zero reaches any float32 in one step."""
    param = torch.nn.Parameter(torch.zeros(len(values), dtype=dtype))
    param.grad_dtype, param.grad = None, -values
    optimizer = fe.optim.SGD([param], lr=1.0, master_bits=bits, rounding="nearest")
    optimizer.step()
    return param.detach(), optimizer.master_weight(param)


def test_every_correction_survives_with_ties_and_extremes():
    highs = torch.tensor([0, 1, 0x3F7F, 0x3F80, 0x3F81, 0x7F7E], dtype=torch.int32) << 16
    values = (
        (highs[:, None] + torch.arange(2**16, dtype=torch.int32)).flatten()[1:].view(torch.float32)
    )
    values = torch.cat([values, -values])
    param, master = stepped_to(values, torch.bfloat16, 32)
    assert_same([master], [values])
    assert_nearest(param, master)


@each("dtype, bits, kept", [(NARROW[0], 24, 15), (NARROW[1], 24, 18), (NARROW[1], 32, 23)])
def test_the_master_is_the_nearest_value_with_so_many_bits(dtype, bits, kept):
    values = torch.arange(0x3F7F0000, 0x3F820000, dtype=torch.int32).view(torch.float32)
    values = torch.cat([values, -values, values / 1024])
    param, master = stepped_to(values, dtype, bits)
    gaps = torch.exp2(
        (values.half() if dtype == torch.float16 else master).float().frexp()[1] - 1.0 - kept
    )
    assert ((master - values).abs() <= gaps / 2).all()
    assert ((master - values) / gaps).mean().abs() < 1e-3
    assert_nearest(param, master)


@each("dtype", NARROW)
@each("bits", [24, 32])
def test_what_is_not_finite_stays_so(dtype, bits):
    payload = torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    values = torch.cat([torch.tensor([math.inf, -math.inf, math.nan]), payload])
    param, master = stepped_to(values, dtype, bits)
    torch.testing.assert_close([param.float(), master], [values] * 2, equal_nan=True)


@each("dtype", NARROW)
@each("bits", [24, 32])
@each("value", [0.0, -0.0, 1.0, -3e-3, math.inf, -math.inf, math.nan])
def test_an_overwritten_parameter_is_taken_as_written(dtype, bits, value):
    params = parameters(dtype)
    optimizer = fe.optim.SGD(params, lr=1e-2, master_bits=bits)
    train(optimizer, range(3))
    optimizer.param_groups[0]["lr"], info = 0.0, torch.finfo(dtype)
    with torch.no_grad():
        written = params[1].fill_(value).float()
    for master in optimizer.master_weight(params[1]), train(optimizer, [3])[1]:
        tolerance = {"rtol": info.eps, "atol": info.smallest_normal * info.eps}
        master = master.to(dtype).float() if math.isinf(value) else master
        torch.testing.assert_close(master, written, equal_nan=True, **tolerance)


@each("dtype", NARROW)
def test_stochastic_rounding_keeps_steps_that_24_bits_would_lose(dtype):
    def moved(rounding):
        param = torch.nn.Parameter(torch.full((8192,), 1.5, dtype=dtype))
        param.grad = torch.ones_like(param)
        optimizer = fe.optim.SGD([param], lr=1e-6, master_bits=24, rounding=rounding)
        for _ in range(4000):
            optimizer.step()
        assert_nearest(param, optimizer.master_weight(param))
        return 1.5 - optimizer.master_weight(param).double().mean().item()

    assert moved("nearest") == 0
    assert moved("stochastic") == pytest.approx(4000 * 8 * 2**-23, rel=0.01)  # float32's own steps


@each("own_options", [False, True])
def test_a_model_of_several_dtypes_and_groups(own_options):
    class Subclass(fe.optim.AdamW):
        def options(self, group):
            return super().options(group)

    def groups(params):
        return [{"params": params[:3]}, {"params": params[3:], "lr": 0.01}]

    dtypes = [torch.bfloat16, torch.float32, torch.float16, torch.float32, torch.bfloat16]
    wide = parameters(torch.float32, [(40,)] * 5)
    mixed = [
        torch.nn.Parameter(x.detach().to(d, copy=True)) for x, d in zip(wide, dtypes, strict=True)
    ]
    optimizer = (Subclass if own_options else fe.optim.AdamW)(groups(mixed), master_bits=32)
    assert_same(train(optimizer, range(4)), train(fe.optim.AdamW(groups(wide)), range(4)))
    assert [("master_low" in optimizer.state[x]) for x in mixed] == [x.itemsize == 2 for x in mixed]
    assert {state["exp_avg"].dtype for state in optimizer.state.values()} == {torch.float32}


def test_each_group_has_its_own_format():
    params = parameters(torch.bfloat16, [(4096,)] * 4)
    own = [{}, {"master_bits": 24}, {"master_bits": None}, {"state_dtype": "8bit"}]
    groups = [{"params": [param]} | more for param, more in zip(params, own, strict=True)]
    optimizer = fe.optim.AdamW(groups, master_bits=32)
    train(optimizer, range(3))
    sizes = [sum(x.nbytes for x in optimizer.state[p].values() if x.dim()) / 4096 for p in params]
    assert sizes == [10, 9, 4, 4.25]


def test_the_average_follows_the_master_weights():
    def averages(dtype, **common):
        model = torch.nn.ParameterList(parameters(dtype))
        ema = fe.EMA(model, 0.5)
        optimizer = fe.optim.AdamW(model.parameters(), ema=ema, **common)
        train(optimizer, range(3))
        with ema.applied():
            pass
        return [*train(optimizer, [3]), *ema.state_dict()["averages"].values()]

    assert_same(averages(torch.bfloat16, master_bits=32), averages(torch.float32))


def test_switching_a_schedule_free_mode_keeps_the_master_bits():
    def run(dtype, **common):
        optimizer = fe.optim.AdamWScheduleFree(parameters(dtype), **common)
        train(optimizer, range(3))
        optimizer.eval()
        evaluated = train(optimizer, [])
        optimizer.train()
        return [*evaluated, *train(optimizer, [3])]

    assert_same(run(torch.bfloat16, master_bits=32), run(torch.float32))


@each("form", FORMATS)
def test_a_compiled_step_gives_the_same_bits_from_the_first_on(form):
    dtype, common = FORMATS[form]
    ours, eager = (fe.optim.AdamW(parameters(dtype), max_grad_norm=1.0, **common) for _ in range(2))
    torch.compiler.reset()
    compiled = torch.compile(ours.step, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same(train(ours, range(3), compiled), train(eager, range(3)))


def test_master_weight_is_a_new_tensor_for_any_parameter_of_the_optimiser():
    params = [*parameters(torch.bfloat16)[:1], *parameters(torch.float32)[:1]]
    optimizer = fe.optim.AdamW(params, master_bits=32)
    for param in params:
        master = optimizer.master_weight(param)
        assert_same([master], [param.detach().float()])
        assert master.data_ptr() != param.data_ptr() and not master.requires_grad
    assert not optimizer.state
    with pytest.raises(ValueError, match="not one of its parameters"):
        optimizer.master_weight(torch.ones(1))


@each(
    "dtype, options, message",
    [
        (torch.bfloat16, {"master_bits": 16}, "must be None, 24 or 32"),
        (torch.bfloat16, {"master_bits": 32.0}, "must be None, 24 or 32"),
        (torch.bfloat16, {"state_dtype": "4bit"}, "float dtype or '8bit'"),
        (torch.float8_e5m2, {"master_bits": 32}, "for bfloat16 and float16"),
        (torch.bfloat16, {"master_bits": 32, "differentiable": True}, "cannot be differentiable"),
        (torch.float32, {"state_dtype": "8bit", "differentiable": True}, "cannot be differ"),
    ],
)
def test_a_format_that_cannot_apply_is_refused(dtype, options, message):
    with pytest.raises(ValueError, match=message):
        fe.optim.AdamW(parameters(dtype), **options)


def test_a_format_with_nothing_to_do_warns():
    with pytest.warns(UserWarning, match="master_bits has no effect"):
        fe.optim.AdamW(parameters(torch.float32), master_bits=32)
    with pytest.warns(UserWarning, match="master_bits has no effect"):
        fe.optim.AdamW([{"params": parameters(torch.float32), "master_bits": 24}])
    with pytest.warns(UserWarning, match='"8bit" has no effect'):
        fe.optim.SGD(parameters(torch.float32), state_dtype="8bit")


def test_master_bits_can_be_turned_on_but_change_only_by_loading():
    narrow, wide = parameters(torch.bfloat16), parameters(torch.float32)
    optimizer = fe.optim.SGD(narrow, lr=0.0)
    train(optimizer, range(2))
    optimizer.param_groups[0] |= {"master_bits": 32, "lr": 1e-3}
    assert_same(train(optimizer, range(3)), before := train(fe.optim.SGD(wide), range(3)))
    optimizer.param_groups[0]["master_bits"] = 24
    with pytest.raises(RuntimeError, match="master_bits has changed"):
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(train(optimizer, []), before, rtol=2**-15, atol=0)
    optimizer.step()
