"""An EMA's warm-up, counted on the device."""

import math

import torch
from support import assert_close

import torch_foreach as fe


def test_a_step_that_the_device_skips_does_not_count_and_none_waits(device):
    model = torch.nn.ParameterList(device.put([torch.zeros(3)]))
    ema = fe.EMA(model, warmup=True)
    optimizer = fe.optim.SGD(model.parameters(), lr=1.0, ema=ema, skip_nonfinite=True)
    first, *rest = device.put([torch.full((3,), x) for x in (1.0, math.inf, 1.0, 1.0)])
    model[0].grad = first
    optimizer.step()
    for model[0].grad in rest:
        with device.never_waiting():
            optimizer.step()
    state = device.get(ema.state_dict())
    assert state["updates"] == {"0": 3}
    assert_close(state["averages"].values(), [torch.full((3,), -(2 * 1.9 + 9 * 3) / 11)])
