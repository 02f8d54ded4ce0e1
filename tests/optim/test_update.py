"""The rest of the update: clipping, EMA, averaging, and bfloat16 that trains."""

import copy
import math

import pytest
import torch
from support import (
    assert_close,
    assert_same,
    clones,
    each,
    natively,
    refused,
    sample,
    samples,
    threads,
)
from torch.nn import utils

import torch_foreach as fe


def with_grads(grads):
    params = [torch.zeros(grad.shape, dtype=grad.dtype, requires_grad=True) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.clone()
    return params


def grads_of(params):
    return [param.grad for param in params]


@each("max_norm", [0.0, 1.0, 1e9])
@each("order", [1, 2, 3.5, "inf"])
def test_clip_grad_norm(order, max_norm):
    grads = samples([(3,), (40, 9), ()], torch.float64)
    ours, theirs = with_grads(grads), with_grads(grads)
    with natively():
        norm = fe.clip_grad_norm_(iter([*ours, torch.ones(1)]), max_norm, order)
    assert_close(
        [norm, *grads_of(ours)], [utils.clip_grad_norm_(theirs, max_norm, order), *grads_of(theirs)]
    )


def test_the_other_clipping_functions():
    grads = samples([(3,), (40, 9)])
    ours, theirs = with_grads(grads), with_grads(grads)
    for module, params in ((fe, ours), (utils, theirs)):
        module.clip_grad_value_(params, 1.5)
        module.clip_grads_with_norm_(params, 2.0, module.get_total_norm(grads_of(params)))
    assert_close(grads_of(ours), grads_of(theirs))
    assert fe.clip_grad_norm_([], 1.0).item() == 0


def test_float16_gradients_whose_norm_overflows_float16():
    params = with_grads([torch.full((400,), 4000, dtype=torch.float16)])
    assert fe.clip_grad_norm_(params, 1.0).item() == 80_000
    assert params[0].grad.double().norm().item() == pytest.approx(1, rel=1e-3)


@each("name", ["clip_grad_norm_", "clip_grad_value_"])
def test_a_sparse_gradient_is_clipped_as_its_dense_form(name):
    embedding = torch.nn.Embedding(5, 3, sparse=True)
    embedding(torch.tensor([1, 1, 3])).sum().backward()
    dense = with_grads([embedding.weight.grad.to_dense()])
    getattr(fe, name)(embedding.parameters(), 1.5)
    getattr(utils, name)(dense, 1.5)
    torch.testing.assert_close(embedding.weight.grad.to_dense(), dense[0].grad)


def test_bad_bounds_and_norms():
    params = with_grads([torch.tensor([1.0, math.inf])])
    with refused(ValueError, "max_norm must not be negative", grads_of(params)):
        fe.clip_grad_norm_(params, -1.0)
    with refused(RuntimeError, "non-finite", grads_of(params)):
        fe.clip_grad_norm_(params, 1.0, error_if_nonfinite=True)
    with pytest.raises(ValueError, match="max_grad_norm must not be negative"):
        fe.optim.SGD(params, max_grad_norm=-1)


def network():
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
    )
    model[2].weight = model[0].weight
    return model.double()


@each("frozen", [False, True])
def test_the_whole_update_is_the_three_separate_steps(frozen):
    model = network()
    model[3].bias.requires_grad_(not frozen)
    reference = copy.deepcopy(model)
    ema, averages = fe.EMA(model, 0.75), copy.deepcopy(reference.state_dict())
    ours = fe.optim.AdamW(model.parameters(), lr=0.1, max_grad_norm=0.5, ema=ema)
    theirs = torch.optim.AdamW(reference.parameters(), lr=0.1)
    del averages["2.weight"]
    for _ in range(4):
        x = sample((8, 4), torch.float64)
        for net in (model, reference):
            net.zero_grad()
            net(x).square().sum().backward()
        with natively() as report:
            ours.step()
        torch.testing.assert_close(
            ours.grad_norm, utils.clip_grad_norm_(reference.parameters(), 0.5)
        )
        theirs.step()
        for key, average in averages.items():
            value = reference.state_dict()[key]
            average.copy_(0.75 * average + 0.25 * value if value.is_floating_point() else value)
    assert [call.name for call in report] == ["total_norm", "AdamW", "lerp_", "copy_"]
    assert len(report[2].entries) == 2 + frozen
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(ema.state_dict()["averages"], dict(averages), rtol=1e-6, atol=1e-6)


def test_a_non_finite_norm_spreads_unless_the_step_is_skipped():
    params = with_grads([torch.ones(2), torch.tensor([math.nan])])
    optimizer = fe.optim.AdamW(params, max_grad_norm=1.0, skip_nonfinite=True)
    optimizer.step()
    assert optimizer.grad_norm.isnan()
    assert not optimizer.state
    assert params[0].tolist() == [0, 0]
    fe.optim.AdamW(params, max_grad_norm=1.0).step()
    assert params[0].isnan().all()


def test_ema_of_bfloat16_weights_keeps_moving():
    model = torch.nn.Linear(2, 2).bfloat16()
    torch.nn.init.ones_(model.weight)
    ema = fe.EMA(model, 0.999)
    torch.nn.init.constant_(model.weight, 2)
    for _ in range(100):
        ema.update()
    torch.testing.assert_close(
        ema.state_dict()["averages"]["weight"], torch.full((2, 2), 2 - 0.999**100)
    )


def test_applied_swaps_and_restores_even_after_an_error():
    model = network()
    ema, start = fe.EMA(model), clones(model.state_dict().values())
    fe.add_([x.detach() for x in model.parameters()], 1)
    trained = clones(model.state_dict().values())
    with pytest.raises(ZeroDivisionError), ema.applied():
        assert_same(list(model.state_dict().values()), start)
        raise ZeroDivisionError
    assert_same(list(model.state_dict().values()), trained)


def test_ema_state_of_format_1_loads():
    stored = {
        "version": 1,
        "decay": 0.5,
        "averages": {"weight": torch.full((1, 1), 3.0), "bias": torch.ones(1)},
    }
    ema = fe.EMA(torch.nn.Linear(1, 1))
    ema.load_state_dict(stored)
    torch.testing.assert_close(ema.state_dict(), stored)
    own = ema.state_dict()["averages"].values()
    with refused(ValueError, "version 2", own):
        ema.load_state_dict(stored | {"version": 2})
    with refused(KeyError, "bias", own):
        ema.load_state_dict(stored | {"averages": {"weight": torch.zeros(1, 1)}})


@each("count", [1, 3, 70])
def test_average(count):
    models = [{"w": sample((50,), torch.bfloat16), "n": torch.tensor(m + 5)} for m in range(count)]
    weights = torch.rand(count, dtype=torch.float64)
    mean = fe.average(models, weights)
    exact = (
        sum(w * model["w"].double() for w, model in zip(weights, models, strict=True))
        / weights.sum()
    )
    torch.testing.assert_close(mean, {"w": exact.bfloat16(), "n": torch.tensor(5)})
    assert fe.average([[torch.zeros(1)], [torch.ones(1)]])[0].item() == 0.5
    with pytest.raises(RuntimeError, match=r"models\[1\]\['w'\] has shape \(1,\)"):
        fe.average([models[0], models[0] | {"w": torch.ones(1)}])


def descend(dtype, steps=1000, size=4000, **options):
    (param,) = params = with_grads([torch.ones(size, dtype=dtype)])
    optimizer = fe.optim.AdamW(params, lr=1e-3, weight_decay=0, **options)
    param.data.fill_(1)
    for _ in range(steps):
        optimizer.step()
    return param.detach(), optimizer.state[param]["exp_avg_sq"]


def test_stochastic_rounding_moves_what_nearest_cannot():
    assert descend(torch.bfloat16, 100, rounding="nearest")[0].eq(1).all()
    for dtype in (torch.bfloat16, torch.float16):
        param, second_moment = descend(dtype)
        assert abs(param.double().mean()) < 0.01
        assert second_moment.double().mean().item() == pytest.approx(1 - 0.999**1000, rel=0.01)


def test_stochastic_rounding_follows_its_seed_and_not_the_thread_count():
    def run(count, seed):
        with threads(count):
            return descend(torch.bfloat16, 5, 300_000, rounding="stochastic", seed=seed)

    assert_same(run(1, 7), run(3, 7))
    assert not torch.equal(run(1, 7)[0], run(1, 8)[0])


def test_bfloat16_training_tracks_float32_only_with_stochastic_rounding():
    def final_loss(dtype, **options):
        torch.manual_seed(0)
        x, target = torch.randn(256, 32), torch.randn(32, 8) * 0.3 + 1.2
        weight = torch.full((32, 8), 1.2, dtype=dtype, requires_grad=True)
        optimizer = fe.optim.AdamW([weight], lr=1e-3, weight_decay=0, **options)
        for _ in range(500):
            optimizer.zero_grad()
            (loss := (x @ (weight.float() - target)).square().mean()).backward()
            optimizer.step()
        return loss.item()

    exact = final_loss(torch.float32)
    assert final_loss(torch.bfloat16) < 1.3 * exact
    assert final_loss(torch.bfloat16, rounding="nearest") > 5 * exact


@each("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {}),
        ("AdamW", {"max_grad_norm": 1.0}),
        ("Adam", {}),
        ("Adam", {"weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("SGD", {"weight_decay": 0.1}),
        ("Adagrad", {}),
        ("Lion", {}),
        ("Lion", {"weight_decay": 0.1}),
        *((name, {}) for name in ("Adamax", "ASGD", "LAMB", "NAdam", "RAdam", "RMSprop")),
    ],
)
def test_a_step_is_the_float64_step_rounded_once_on_any_layout(name, options, dtype):
    start, grad = sample((40, 50), dtype), sample((40, 50), dtype)

    def stepped(param):
        param.grad = grad.to(param.dtype)
        optimizer = getattr(fe.optim, name)([param], lr=0.1, rounding="nearest", **options)
        optimizer.step()
        return [param, *(x for x in optimizer.state[param].values() if x.dim())]

    with natively():
        dense = stepped(start.clone())
        strided = stepped(torch.empty(40, 100, dtype=dtype)[:, ::2].copy_(start))
    (assert_close if name == "LAMB" else assert_same)(strided, dense)
    for found, exact in zip(dense, stepped(start.double()), strict=True):
        rounding = torch.finfo(dtype).eps / 2
        size = exact.abs().max().item()
        torch.testing.assert_close(found.double(), exact, rtol=rounding, atol=size * 2**-21)
