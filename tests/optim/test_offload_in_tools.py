"""`Offload` under trainers, loaders, wrappers and scalers."""

import copy
import functools
import io
import math

import pytest
import torch
from backward_support import Far, Network, Remote, WithFar, assert_same_run, batch, pair_of_runs
from format_support import FORMATS, parameters
from offload_support import OwnStep, both, held, matrices, on_far, step_both, steps
from offload_support import small_buckets as small_buckets
from support import assert_same, each
from training_support import params_of, saved

import torch_foreach as fe


def assert_on_host(optimizer):
    tensors = [x for state in optimizer.state.values() for x in state.values()]
    assert tensors and all(type(x) is torch.Tensor and x.is_cpu for x in tensors)


@each("device", ["meta", "lazy"])
@each("form", ["master 32", "master 24, 8-bit"])
def test_state_that_lightning_moves_stays_on_the_host(device, form):
    moving = pytest.importorskip("lightning.fabric.utilities.optimizer")
    with WithFar():
        optimizers = both(matrices, place=on_far, **FORMATS[form][1])
        step_both(optimizers)
        optimizers[0].load_state_dict(saved(optimizers[1].state_dict()))
        moving._optimizer_to_device(optimizers[0], torch.device(device))
        assert_on_host(optimizers[0])  # all of it may not fit on the device
        step_both(optimizers, [1])


def test_a_lightning_run_resumes(tmp_path):
    lightning = pytest.importorskip("lightning")
    from lightning.fabric.utilities.optimizer import _optimizer_to_device

    class Module(lightning.LightningModule):
        def __init__(self, kind):
            super().__init__()
            self.net, self.kind = Network().bfloat16(), kind

        def configure_optimizers(self):
            return self.kind(self.parameters(), lr=0.01, master_bits=32, seed=1)

        def on_train_start(self):
            if self.kind is not fe.optim.AdamW:  # as it does for a model on a GPU
                _optimizer_to_device(self.trainer.optimizers[0], torch.device("meta"))

        def training_step(self, seed):
            return self.net(batch(seed))

    def fit(kind, epochs, path=None):
        quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, **dict.fromkeys(quiet, False)
        )
        trainer.fit(module := Module(kind), range(2), ckpt_path=path)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return [trainer.optimizers[0].master_weight(x) for x in module.parameters()]

    offloaded = functools.partial(fe.optim.Offload, optimizer_class=fe.optim.AdamW)
    fit(offloaded, 1)
    assert_same(fit(offloaded, 2, tmp_path / "last.ckpt"), fit(fe.optim.AdamW, 2))


@each("kind", [fe.optim.AdamW, torch.optim.AdamW])
def test_state_that_is_put_beside_the_parameters_comes_back(kind):
    """As ZeroRedundancyOptimizer's loader does."""
    with WithFar():
        optimizers = both(matrices, kind, on_far)
        step_both(optimizers)
        state = saved(optimizers[1].state_dict())["state"]
        for at, x in enumerate(params_of(optimizers[0])):
            optimizers[0].state[x] = {key: Far(value) for key, value in state[at].items()}
        step_both(optimizers, [1])
    assert_on_host(optimizers[0])


def test_pytorchs_loader_keeps_wide_state_and_runs_hooks_first():
    optimizers, seen = both(matrices, master_bits=32), []
    step_both(optimizers)
    optimizers[0].state.clear()
    optimizers[0].register_load_state_dict_pre_hook(lambda own, given: seen.append(len(own.state)))
    torch.optim.Optimizer.load_state_dict(optimizers[0], saved(optimizers[1].state_dict()))
    step_both(optimizers, [1])
    states = [optimizer.state_dict()["state"] for optimizer in optimizers]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert seen == [0] and {type(x) for x in states[0].values()} == {dict}


@each("place", [torch.nn.Parameter, Remote])
@each("weights_first", [False, True])
def test_master_bits_are_folded_into_float32_weights(place, weights_first):
    narrow = both(matrices, master_bits=32)[1]
    step_both([narrow, narrow])
    masters = list(map(narrow.master_weight, params_of(narrow)))
    params = [place(torch.rand(x.shape)) for x in masters]
    optimizer = fe.optim.Offload(params, fe.optim.AdamW)
    loads = [
        lambda: optimizer.load_state_dict(saved(narrow.state_dict())),
        lambda: [x.data.copy_(y) for x, y in zip(params, params_of(narrow), strict=True)],
    ]
    for load in reversed(loads) if weights_first else loads:
        load()
    optimizer.param_groups[0]["lr"] = 0.0
    for x in params[1:]:
        x.grad = torch.ones_like(x)
    optimizer.step()
    assert_same([x.data for x in params], masters)


def test_it_can_be_saved_beside_its_state_dict():
    ours, theirs = both(matrices, master_bits=32)
    step_both((ours, theirs))
    torch.save([ours.state_dict(), ours], file := io.BytesIO())
    step_both((torch.load(io.BytesIO(file.getvalue()), weights_only=False)[1], theirs))


def test_a_loader_that_writes_weights_reaches_the_model():
    class Folding(torch.optim.SGD):
        def load_state_dict(self, state_dict):
            super().load_state_dict(state_dict)
            for x in params_of(self):
                x.data.add_(self.state[x]["momentum_buffer"])

    optimizers = both(matrices, Folding, momentum=0.9)
    step_both(optimizers)
    for optimizer in optimizers:
        params_of(optimizer)[0].data.neg_()
        optimizer.load_state_dict(saved(optimizer.state_dict()))
    step_both(optimizers, [])


@each("tool", ["Lightning", "Fabric"])
def test_through_a_wrapper_that_forwards_attributes(tool):
    lightning = pytest.importorskip("lightning")
    runs = pair_of_runs("AdamWScheduleFree", torch.bfloat16, offloads=True, master_bits=32)
    (model, optimizer), (other, plain) = runs
    if tool == "Fabric":
        wrapper = lightning.Fabric(accelerator="cpu").setup_optimizers(optimizer)
    else:
        wrapper = lightning.pytorch.core.optimizer.LightningOptimizer(optimizer)
    steps(runs, [0])
    old = saved(plain.state_dict())
    steps(runs, [1])
    for own, net in ((wrapper, model), (plain, other)):
        own.load_state_dict(copy.deepcopy(old))
        own.ema, own.max_grad_norm = fe.EMA(net, 0.25), 0.01
        own.param_groups[0]["lr"] = 0.05
    steps(runs, [2])
    wrapper.eval(), plain.eval()
    assert_same_run((model, wrapper), runs[1])
    assert_same(*[list(map(x.master_weight, params_of(x))) for x in (wrapper, plain)])
    assert wrapper.state is optimizer.state and wrapper.ema is optimizer.ema


@each(
    "kind, options",
    [
        (fe.optim.AdamW, {"master_bits": 32}),
        (fe.optim.AdamW, {"master_bits": 32, "max_grad_norm": 0.5, "skip_nonfinite": True}),
        (fe.optim.SGD, {"rounding": "stochastic", "seed": 1}),
        (fe.optim.Prodigy, {"master_bits": 32}),
        (torch.optim.SGD, {"fused": True, "lr": 0.1}),
    ],
)
@each("place", [torch.nn.Parameter, on_far])
def test_float16_under_a_grad_scaler(kind, options, place):
    if place is on_far and "max_grad_norm" in options:
        options = {"master_bits": 24}  # the stand-in takes no norms
    seen = []
    with WithFar():
        for optimizer in both(lambda: matrices(torch.float16), kind, place, **options):
            params, scaler = params_of(optimizer), torch.amp.GradScaler("cpu", init_scale=1000.0)
            seen.append([])
            for seed, factor in enumerate((1e-7, math.inf, 1.0)):
                torch.manual_seed(seed)
                scale = scaler.scale(torch.ones(()))
                for x in params:
                    grad = (torch.randn(x.shape) * factor * scale).half()
                    x.grad = Far(grad) if isinstance(x, Far) else grad
                if isinstance(params[0], Far):  # which the scaler cannot search for an overflow
                    assert optimizer._step_supports_amp_scaling
                    optimizer.grad_scale, optimizer.found_inf = scale, torch.tensor(factor > 1)
                    optimizer.step()
                    del optimizer.grad_scale, optimizer.found_inf
                    scaler.update(scale.item() / (2 if factor > 1 else 1))
                else:
                    scaler.step(optimizer), scaler.update()
                visible = [*params, *(x.grad for x in params if factor <= 1)]
                visible += [x for own in optimizer.state.values() for x in own.values()]
                visible += [optimizer.grad_norm] if "max_grad_norm" in options else []
                seen[-1] += [held(x).clone() for x in visible]
    assert_same(*seen)


def test_a_scaler_unscales_first_wherever_it_would_for_the_inner_class():
    def offloaded(kind):
        return fe.optim.Offload(parameters(torch.float32), kind)

    hooked = offloaded(fe.optim.AdamW)
    hooked.register_step_pre_hook(lambda *_: None)
    for optimizer in (hooked, offloaded(OwnStep), offloaded(torch.optim.AdamW)):
        assert not optimizer._step_supports_amp_scaling


def test_a_sparse_gradient_under_a_grad_scaler():
    optimizers = both(lambda: matrices(torch.float32), fe.optim.SGD, lr=0.1)
    for optimizer in optimizers:
        scaler, (table, *rest) = torch.amp.GradScaler("cpu"), params_of(optimizer)
        rows = torch.nn.functional.embedding(batch(0) % 64, table, sparse=True)
        scaler.scale(sum(x.square().sum() for x in (rows, *rest))).backward()
        scaler.step(optimizer)
    step_both(optimizers, [])
    assert_same(*[[x.grad.to_dense() for x in params_of(own)] for own in optimizers])


def test_a_device_without_streams(monkeypatch):
    monkeypatch.setattr(torch, "get_device_module", lambda device: torch.mps)
    with WithFar():
        step_both(both(matrices, place=on_far, master_bits=32), range(3))


@pytest.mark.parametrize(
    "surroundings",
    [torch.inference_mode, lambda: torch.device("meta"), lambda: torch.autocast("cpu")],
    ids=["inference mode", "a default device", "autocast"],
)
def test_a_step_does_not_depend_on_its_surroundings(surroundings):
    ours, theirs = both(matrices, place=Remote, master_bits=32)
    step_both((ours, theirs))
    for x in (*params_of(ours), *params_of(theirs)):
        x.data = x.data.T.contiguous().T
        x.grad = torch.ones_like(x)
    with surroundings():
        ours.step(), ours.step()
    theirs.step(), theirs.step()
    step_both((ours, theirs))
