"""Storage formats on both paths, and in the loop that takes what they do not."""

import torch
from format_support import FORMATS, decoded, distance, make, parameters, train
from optim.test_8bit_state import Keeper, awkward_values, kept_twice
from support import assert_same, each

import torch_foreach as fe

SHAPES = [(5, 7), (4099,)]


def test_blocks_have_the_bytes_of_the_cpu(device, routes):
    values = awkward_values()[::4].contiguous()
    param, grad = device.put([torch.zeros_like(values), values])
    optimizer, param.grad = Keeper([param], {}, state_dtype="8bit"), grad
    optimizer.state[param]["pack_step"] = torch.tensor(4)
    optimizer.step()
    blocks = device.get(optimizer.state[param]["kept"])
    optimizer.step()
    assert_same([blocks], kept_twice(values)[:1])
    assert_same([device.get(param) + 0], [decoded(blocks)[: len(values)] + 0])
    assert routes[-2:] == ["kernel" if device.generates else "chain"] * 2


@each("form", FORMATS)
@each("name", ["AdamW", "LAMB"])
def test_training_follows_float32(form, name, device, routes):
    dtype, common = FORMATS[form]
    start = [x.detach() for x in parameters(dtype, SHAPES)]
    options = {"lr": 0.1, "max_grad_norm": 1.0}
    optimizer = make(name, device.put(start), rounding="stochastic", **options, **common)
    found = device.get(train(optimizer, range(3), put=lambda grad, _: device.put(grad)))
    expected = train(make(name, parameters(torch.float32, SHAPES), **options), range(3))
    for a, e, x in zip(found, expected, start, strict=True):
        assert distance(a, e, x) < (1e-5 if form == "master 32" else 0.01)
    assert set(routes) == {"kernel" if device.generates else "chain"}


class Subclass(torch.Tensor):
    pass


@each("form", FORMATS)
def test_a_tensor_subclass_goes_through_pytorchs_ops(form):
    dtype, common = FORMATS[form]
    start = [x.detach() for x in parameters(dtype, SHAPES)]
    optimizer = fe.optim.AdamW([x.clone().as_subclass(Subclass) for x in start], lr=0.1, **common)
    expected = train(fe.optim.AdamW(parameters(torch.float32, SHAPES), lr=0.1), range(3))
    for a, e, x in zip(train(optimizer, range(3)), expected, start, strict=True):
        assert distance(a, e, x) < (1e-5 if form == "master 32" else 0.01)


@each("name", ["Adafactor", "Muon", "Prodigy"])
def test_rules_with_stages_follow_the_cpu(name, device):
    start = [x.detach() for x in parameters(torch.float64, [(5, 7), (9,)])]
    found, params = device.put(start), parameters(torch.float64, [(5, 7), (9,)])
    train(make(name, found), range(3), put=lambda grad, _: device.put(grad))
    train(make(name, params), range(3))
    torch.testing.assert_close(device.get(found), params, rtol=1e-9, atol=1e-12)
