"""State dicts with master bits and 8-bit state."""

import copy
import pickle

import pytest
import torch
from format_support import FORMATS, distance, make, parameters, train
from support import OPTIMIZERS, assert_same, each
from training_support import params_of, saved

import torch_foreach as fe

COMPACT = FORMATS["master 24, 8-bit"][1]


def trained(name="AdamW", dtype=torch.bfloat16, **common):
    optimizer = make(name, parameters(dtype), **common)
    train(optimizer, range(3))
    return optimizer


def twins(optimizer, dtype=None):
    return [torch.nn.Parameter(x.detach().to(dtype, copy=True)) for x in params_of(optimizer)]


@each("name", [*OPTIMIZERS, "Belief"])
@each("form", FORMATS)
def test_it_resumes_to_the_same_bits(name, form):
    dtype, common = FORMATS[form]
    first = trained(name, dtype, rounding="stochastic", **common)
    second = make(name, twins(first), rounding="stochastic", **common)
    second.load_state_dict(saved(first.state_dict()))
    unpickled = pickle.loads(pickle.dumps(first))
    expected = train(first, [3, 4])
    assert_same(train(second, [3, 4]), expected)
    assert_same(train(unpickled, [3, 4]), expected)


def test_it_stays_compact_and_has_a_version():
    state = saved(trained(**COMPACT).state_dict())
    assert state["param_groups"][0]["format_version"] == 1
    assert sum(x.nbytes for x in state["state"][2].values() if x.dim()) == 65 * 64 * 3.25
    assert "format_version" not in trained().state_dict()["param_groups"][0]


@each("form", FORMATS)
@each("source", [torch.optim, fe.optim])
def test_a_float_checkpoint_loads_into_any_format(form, source):
    dtype, common = FORMATS[form]
    first = source.AdamW(parameters(torch.float32), lr=0.01)
    first.master_weight = lambda param: param.detach().clone()
    train(first, range(3))
    second = fe.optim.AdamW(twins(first, dtype), **common)
    second.load_state_dict(saved(first.state_dict()))
    packs = second.state[params_of(second)[1]]["exp_avg"].dtype == torch.uint8
    assert packs == ("state_dtype" in common)
    starts = [train(optimizer, [])[1] for optimizer in (second, first)]
    found, expected = (train(optimizer, [3, 4])[1] for optimizer in (second, first))
    assert distance(found - starts[0], expected - starts[1]) < (0.01 if packs else 1e-4)


@each("in_group", [False, True])
def test_a_plain_state_dict_suits_pytorch(in_group):
    params = parameters(torch.bfloat16)
    ours = fe.optim.AdamW([{"params": params} | COMPACT]) if in_group else None
    ours = ours or fe.optim.AdamW(params, **COMPACT)
    train(ours, range(3))
    before, plain = saved(ours.state_dict()), saved(ours.state_dict(plain=True))
    torch.testing.assert_close(ours.state_dict()["state"], before["state"], rtol=0, atol=0)
    theirs = torch.optim.AdamW([torch.nn.Parameter(x) for x in train(ours, [])])
    theirs.master_weight = torch.Tensor.detach
    assert plain["param_groups"][0].keys() == theirs.param_groups[0].keys()
    assert plain["state"][1].keys() == {"step", "exp_avg", "exp_avg_sq"}
    theirs.load_state_dict(plain)
    torch.testing.assert_close(train(ours, [3]), train(theirs, [3]), rtol=2**-15, atol=1e-9)


def test_8_bit_state_loads_into_floats_and_master_bits_into_more():
    first = trained(**COMPACT)
    second = fe.optim.AdamW(twins(first), master_bits=32)
    second.load_state_dict(saved(first.state_dict()))
    assert_same(train(second, []), train(first, []))
    found, expected = (x.state_dict(plain=True)["state"] for x in (second, first))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert second.state[params_of(second)[1]]["exp_avg"].dtype == torch.float32


def test_master_bits_with_no_other_state():
    first = trained("SGD", momentum=0, master_bits=32)
    second = fe.optim.SGD(twins(first), master_bits=32)
    second.load_state_dict(saved(first.state_dict()))
    assert first.state_dict(plain=True)["state"] == {}
    for optimizer in (first, second):
        optimizer.param_groups[0]["momentum"] = 0.5
    second.load_state_dict(saved(second.state_dict()))
    assert_same(train(second, [3, 4]), train(first, [3, 4]))


def cut(state, key):
    state["state"][2][key] = state["state"][2][key][1:]


@each(
    "damage, message",
    [
        (lambda s: s["param_groups"][0].update(format_version=2), "format_version is 2"),
        (lambda s: s["param_groups"][0].pop("format_version"), "has no format_version"),
        (lambda s: cut(s, "exp_avg"), r"'exp_avg' in blocks of shape \(64, 2, 36\).*plain=True"),
        (lambda s: cut(s, "master_low"), "'master_low' of shape"),
        (lambda s: s["state"][2].update(master_low=torch.zeros(65, 64)), "neither int8 nor"),
        (lambda s: s["state"][2].update(exp_avg=torch.zeros(64, 65)), "'exp_avg' of shape"),
        (lambda s: s["state"][2].update(pack_step="1"), "not a tensor"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(damage, message):
    optimizer = trained(**COMPACT)
    twin, state = copy.deepcopy(optimizer), saved(trained(lr=0.5, **COMPACT).state_dict())
    damage(state)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state)
    assert_same(train(optimizer, [3]), train(twin, [3]))


def test_a_pickle_of_an_unknown_version_is_refused():
    optimizer = trained(**COMPACT)
    optimizer.param_groups[0]["format_version"] = 2
    with pytest.raises(ValueError, match="format_version is 2"):
        pickle.loads(pickle.dumps(optimizer))


def test_master_bits_are_not_dropped_unasked():
    first = trained(**COMPACT)
    with pytest.raises(ValueError, match=r"master bits.*plain=True"):
        fe.optim.AdamW(twins(first)).load_state_dict(first.state_dict())


@each(
    "written, asked, dtypes",
    [
        ({"master_bits": 24}, {"master_bits": 32}, [torch.float32, torch.int16]),
        (COMPACT, {"master_bits": 24, "state_dtype": torch.float32}, [torch.float32, torch.int8]),
        ({"master_bits": None, "state_dtype": torch.float32}, COMPACT, [torch.uint8, torch.int8]),
        (COMPACT, {}, [torch.uint8, torch.int8]),
    ],
)
def test_a_groups_own_format_holds_for_loaded_state(written, asked, dtypes):
    (param,) = parameters(torch.bfloat16, [(4096,)])
    first, second = (fe.optim.AdamW([{"params": param} | own]) for own in (written, asked))
    train(first, [0])
    with torch.inference_mode():
        second.load_state_dict(first.state_dict())
    second.step()
    assert [second.state[param][key].dtype for key in ("exp_avg", "master_low")] == dtypes
