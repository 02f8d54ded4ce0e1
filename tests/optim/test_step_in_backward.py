"""`step_in_backward()`, against `backward()` and then `step()`."""

import copy
import functools

import pytest
import torch
from backward_support import Network, assert_same_run, batch, pair_of_runs
from format_support import FORMATS, make
from support import OPTIMIZERS, assert_same, clones, each
from torch.utils.checkpoint import checkpoint

import torch_foreach as fe
from torch_foreach.optim import _backward


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(_backward, "BUCKET_BYTES", 8000)


def in_backward(model, optimizer, seed):
    with optimizer.step_in_backward():
        model(batch(seed)).backward()
    assert all(param.grad is None for param in model.parameters())


def separately(model, optimizer, seed):
    model(batch(seed)).backward()
    optimizer.step()
    optimizer.zero_grad()


def compare(ours, theirs, steps=3):
    for seed in range(steps):
        in_backward(*ours, seed), separately(*theirs, seed)
    assert_same_run(ours, theirs)


@each("name", sorted({*OPTIMIZERS, "Belief"} - {"Prodigy"}))
@each("offloads", [False, True])
def test_every_optimiser_gets_the_same_bits(name, offloads):
    compare(*pair_of_runs(name, offloads=offloads))


@each("form", FORMATS)
@each("offloads", [False, True])
@each("averaged", [None, ["first.weight", "norm.bias"]])
def test_with_formats_rounding_and_an_ema(form, offloads, averaged):
    dtype, common = FORMATS[form]
    options = {"offloads": offloads, "averaged": averaged, "rounding": "stochastic"}
    compare(*pair_of_runs("AdamW", dtype, **options, **common))


def test_stochastic_rounding_draws_the_same_bits():
    compare(*pair_of_runs("AdamW", torch.bfloat16, rounding="stochastic"))


WRAPPERS = {
    "module": lambda layer: layer,
    "method": lambda layer: functools.partial(layer.__call__),
    "closure": lambda layer: lambda x: layer(x),
}


@each("reentrant", [False, True])
@each("given", WRAPPERS)
def test_with_checkpoints_that_share_weights(reentrant, given):
    def call(layer, x):
        return checkpoint(WRAPPERS[given](layer), x, use_reentrant=reentrant)

    compare(*pair_of_runs("AdamW", call=call))


@each("reentrant", [None, False, True])
def test_few_gradients_are_held_at_a_time(reentrant):
    layers = torch.nn.ModuleList(torch.nn.Linear(30, 30) for _ in range(20))
    held, optimizer = [], fe.optim.AdamW(layers.parameters())
    for param in layers.parameters():
        param.register_post_accumulate_grad_hook(
            lambda _: held.append(sum(p.nbytes for p in layers.parameters() if p.grad is not None))
        )
    x = torch.ones(30, requires_grad=True)
    for layer in layers:
        x = layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)
    with optimizer.step_in_backward():
        torch.autograd.backward([x.sum()])
    assert len(held) == 40 and max(held) < 8000 + 2 * 3720


def test_accumulating_also_steps_what_the_last_pass_missed():
    ours, theirs = pair_of_runs("AdamW")
    for model, _ in (ours, theirs):
        (model(batch(9)) + model.unused.sum()).backward()
    compare(ours, theirs)
    assert ours[1].state[ours[0].unused]["step"] == 1


def test_a_block_without_a_backward_pass_is_a_step():
    ours, theirs = pair_of_runs("SGD")
    ours[0](batch(0)).backward()
    with ours[1].step_in_backward():
        pass
    separately(*theirs, 0)
    assert_same_run(ours, theirs)


@pytest.mark.filterwarnings("error")
@each("offloads", [False, True])
def test_schedulers_and_hooks_see_one_step(offloads):
    runs, seen = pair_of_runs("AdamW", offloads=offloads), []
    model, optimizer = runs[0]
    optimizer.register_step_pre_hook(lambda *_: seen.append(len(optimizer.state)))
    optimizer.register_step_post_hook(lambda *_: seen.append(len(optimizer.state)))
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(run[1], 0.5) for run in runs]
    for _ in range(2):
        compare(*runs, steps=1)
        for scheduler in schedulers:
            scheduler.step()
    assert seen == [0, *[len(list(model.parameters())) - 2] * 3]


def test_a_compiled_model():
    ours, theirs = pair_of_runs("AdamW")
    torch.compiler.reset()
    for run, step in ((ours, in_backward), (theirs, separately)):
        step(torch.compile(run[0], backend="aot_eager"), run[1], 0)
    assert_same_run(ours, theirs)


class OwnStep(fe.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@each("reason", ["max_grad_norm", "skip_nonfinite", "differentiable", "its own step"])
def test_what_needs_all_the_gradients_is_refused(reason):
    params = [torch.ones(1, requires_grad=True)]
    optimizer = OwnStep(params) if " " in reason else fe.optim.SGD(params, **{reason: True})
    with pytest.raises(RuntimeError, match=f"cannot go with {reason}.*all the gradients"):
        optimizer.step_in_backward()


@each("divisor", [None, 4])
def test_a_scaled_loss_is_refused_before_anything_moves(divisor):
    (model, optimizer), theirs = pair_of_runs("SGD")
    scaler = torch.amp.GradScaler("cpu")
    loss = scaler.scale(model(batch(0)))
    theirs[0](batch(0))  # for the buffers
    with pytest.raises(RuntimeError, match="GradScaler"), optimizer.step_in_backward():
        (loss / divisor if divisor else loss).backward()
    assert_same_run((model, optimizer), theirs)
    with optimizer.step_in_backward():  # any other factor is fine
        (model(batch(0)) * torch.tensor(1.0)).backward()
    separately(*theirs, 0)
    assert_same_run((model, optimizer), theirs)


def test_a_second_backward_pass_is_refused():
    ours, theirs = pair_of_runs("SGD")
    with pytest.raises(RuntimeError, match="only the last one"), ours[1].step_in_backward():
        ours[0](batch(0)).backward()
        ours[0].unused.sum().backward()
    separately(*theirs, 0)
    assert_same_run(ours, theirs)


@each("late", [False, True])
def test_an_error_half_way_says_that_parameters_have_stepped(late):
    def fail(_):
        raise ValueError("no more")

    model = Network()
    optimizer, twin = make("SGD", model.parameters()), copy.deepcopy(model)
    before, loss = clones(model.parameters()), model(batch(0))
    handle = (model.embedding.weight if late else loss).register_hook(fail)
    with pytest.raises(ValueError, match="no more") as caught, optimizer.step_in_backward():
        loss.backward()
    assert ("some parameters have stepped" in str(caught.value)) == late
    assert any(map(torch.any, map(torch.ne, model.parameters(), before))) == late
    handle.remove()
    model.load_state_dict(twin.state_dict())
    model(batch(0)).backward()  # no hook is left behind
    assert_same(list(model.parameters()), list(twin.parameters()))


def test_a_gradient_that_comes_after_the_step_is_an_error():
    weight = torch.nn.Parameter(torch.ones(4000))

    class Hidden(torch.nn.Module):
        def forward(self, x):
            return x * weight

    x = checkpoint(Hidden(), torch.ones(4000, requires_grad=True), use_reentrant=True)
    refusal = pytest.raises(RuntimeError, match=r"use_reentrant=False\n.*have stepped")
    with refusal, fe.optim.SGD([weight]).step_in_backward():
        (x * weight).sum().backward()


@each("form", ["list", "vector", "seed"])
def test_other_forms_of_a_scaled_loss_are_refused(form):
    param, scaler = torch.ones(8, requires_grad=True), torch.amp.GradScaler("cpu")
    optimizer = fe.optim.SGD([param])
    with optimizer.step_in_backward():
        (param.sum() * torch.tensor(0.0)).backward()
    passes = {
        "list": lambda: torch.autograd.backward(scaler.scale([param.sum(), param.mean()])),
        "vector": lambda: scaler.scale(param * param).mean().backward(),
        "seed": lambda: param.sum().backward(scaler.scale(torch.tensor(1.0))),
    }
    with pytest.raises(RuntimeError, match="GradScaler"), optimizer.step_in_backward():
        passes[form]()
    assert param.tolist() == [1] * 8


def test_a_subclasss_options_see_the_whole_group():
    class Shared(fe.optim.SGD):
        def options(self, group):
            return super().options(group) | {"lr": 1 / len(group["params"])}

    params = [torch.zeros(4000, requires_grad=True) for _ in range(2)]
    with Shared(params).step_in_backward():
        sum(x.sum() for x in params).backward()
    assert [x.unique().item() for x in params] == [-0.5, -0.5]
