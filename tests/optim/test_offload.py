"""`Offload` against its inner optimiser, and our optimisers inside other tools' offloading."""

import copy
import functools
import io
import math
import os
import pickle
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from backward_support import Far, Network, Remote, WithFar, assert_same_run, batch, pair_of_runs
from format_support import FORMATS, parameters, train
from support import OPTIMIZERS, assert_same, each, run_python, threads
from torch.utils._python_dispatch import TorchDispatchMode
from training_support import params_of, saved

import torch_foreach as fe
from torch_foreach.optim import _backward, _fingerprint, _link, _offload


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(_offload, "_BUCKET_BYTES", 8000)
    monkeypatch.setattr(_backward, "BUCKET_BYTES", 8000)


def steps(runs, seeds=range(3)):
    for seed in seeds:
        for model, optimizer in runs:
            optimizer.zero_grad()
            model(batch(seed)).backward()
            optimizer.step()
    assert_same_run(*runs)


@each("name", [*OPTIMIZERS, "Belief"])
def test_it_gives_the_inner_optimisers_bits(name):
    steps(pair_of_runs(name, torch.float64, offloads=True, max_grad_norm=0.1))


@each("form", FORMATS)
def test_with_formats_clipping_and_stochastic_rounding(form):
    dtype, common = FORMATS[form]
    runs = pair_of_runs("AdamW", dtype, True, max_grad_norm=0.1, rounding="stochastic", **common)
    steps(runs)
    assert_same(*[[opt.master_weight(p) for p in model.parameters()] for model, opt in runs])


@each("name", ["AdamW", "Adagrad"])
def test_checkpoints_are_interchangeable(name):
    common = {"rounding": "stochastic"} | FORMATS["master 24, 8-bit"][1]
    old, new = (pair_of_runs(name, torch.bfloat16, True, **common) for _ in range(2))
    steps(old)
    for (model, optimizer), (source, other) in zip(new, reversed(old), strict=True):
        optimizer.load_state_dict(saved(other.state_dict()))
        model.load_state_dict(source.state_dict())
        optimizer.ema.load_state_dict(other.ema.state_dict())
    steps((new[0], old[1]), [3])
    steps((old[0], new[1]), [3])
    plain = [optimizer.state_dict(plain=True)["state"] for _, optimizer in new]
    torch.testing.assert_close(*plain, rtol=0, atol=0)


def test_a_bad_checkpoint_changes_nothing():
    runs = pair_of_runs("AdamW", offloads=True)
    steps(runs)
    state = saved(runs[0][1].state_dict())
    del state["state"][2]["exp_avg"]
    with pytest.raises(ValueError, match="lacks 'exp_avg'"):
        runs[0][1].load_state_dict(state)
    steps(runs, [3])


@each("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alike(duplicate):
    params = parameters(torch.bfloat16)
    first = fe.optim.Offload(params, fe.optim.AdamW, master_bits=32, max_grad_norm=1.0)
    train(first, range(2))
    assert_same(train(duplicate(first), [2]), train(first, [2]))


def test_schedulers_new_groups_and_changed_keywords():
    runs = pair_of_runs("AdamW", offloads=True)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, 10) for _, opt in runs]
    for seed in range(3):
        steps(runs, [seed])
        for scheduler in schedulers:
            scheduler.step()
    for model, optimizer in runs:
        model.frozen.requires_grad_()
        model.first.bias = torch.nn.Parameter(torch.ones(64))
        optimizer.add_param_group({"params": model.first.bias, "weight_decay": 0.5})
        optimizer.max_grad_norm = 0.01
        optimizer.state.pop(model.twice.bias)
        with pytest.raises(ValueError, match="rounding"):
            optimizer.add_param_group({"params": [torch.ones(1)], "rounding": "up"})
    steps(runs)


def test_weights_that_are_written_between_steps_are_taken():
    runs = pair_of_runs("AdamW", torch.bfloat16, offloads=True, master_bits=32)
    for model, optimizer in runs:
        optimizer.state_dict()
        model.twice.weight.data.mul_(2)
    steps(runs)
    for model, optimizer in runs:
        model.load_state_dict(Network().state_dict())
        model.twice.bias.data = torch.zeros_like(model.twice.bias)
        with optimizer.ema.applied():
            pass
    steps(runs)


def test_a_step_that_is_skipped_or_refused_changes_nothing():
    runs = pair_of_runs("AdamW", offloads=True, skip_nonfinite=True)
    for model, optimizer in runs:
        (model(batch(0)) * math.inf).backward()
        optimizer.step()
        assert not optimizer.state and not optimizer.grad_norm.isfinite()
        optimizer.zero_grad()
    model, optimizer = runs[0]
    model.unused.grad, model.twice.weight.grad = torch.ones(3), torch.eye(64).to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    steps(runs)


def test_schedule_free_modes_reach_the_model():
    runs = pair_of_runs("AdamWScheduleFree", offloads=True)
    steps(runs)
    for mode in ("eval", "train"):
        for _, optimizer in runs:
            getattr(optimizer, mode)()
        assert_same_run(*runs)
    assert not hasattr(pair_of_runs("SGD", offloads=True)[0][1], "eval")


def test_pytorchs_own_optimiser_and_a_closure():
    models = Network(), Network()
    ours = fe.optim.Offload(models[0].named_parameters(), torch.optim.Adam, lr=0.1)
    theirs = torch.optim.Adam(models[1].named_parameters(), lr=0.1)
    for model, optimizer in zip(models, (ours, theirs), strict=True):
        for _ in range(2):
            assert optimizer.step(lambda model=model: model(batch(0)).backward() or 7) == 7
    assert_same(*[list(model.parameters()) for model in models])
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]


@each("in_backward", [False, True])
def test_copies_overlap_with_steps_and_are_waited_for(monkeypatch, in_backward):
    """A link whose copies happen only when they are waited for."""
    events, uploads = [], []

    class Late:
        def __init__(self, device):
            pass

        def download(self, tensors):
            events.append("down")
            return lambda: events.append("step") or [x.clone() for x in tensors]

        def upload(self, targets, sources):
            uploads.extend(zip(targets, sources, strict=True))

        def finish(self):
            while uploads:
                target, source = uploads.pop()
                target.data.copy_(source)

    monkeypatch.setattr(_offload, "Link", Late)
    ours, theirs = (
        [kind(torch.ones(2000)) for _ in range(5)] for kind in (Remote, torch.nn.Parameter)
    )
    optimizer, reference = fe.optim.Offload(ours, fe.optim.AdamW), fe.optim.AdamW(theirs)
    for _ in range(2):
        losses = [sum((at * x).square().sum() for at, x in enumerate(xs)) for xs in (ours, theirs)]
        losses[1].backward()
        if in_backward:
            with optimizer.step_in_backward():
                losses[0].backward()
        else:
            losses[0].backward(), optimizer.step(), optimizer.zero_grad()
        reference.step(), reference.zero_grad()
    assert_same([x.data for x in ours], [x.data for x in theirs])
    assert events == (["down"] * 2 + ["down", "step"] * 3 + ["step"] * 2) * 2


def both(make_params, kind=fe.optim.AdamW, place=torch.nn.Parameter, **options):
    """An `Offload` of parameters that `place` makes, and its inner class on ordinary ones."""
    made = []
    for put in (place, torch.nn.Parameter):
        torch.manual_seed(0)
        made.append([put(x) for x in make_params()])
    return fe.optim.Offload(made[0], kind, **options), kind(made[1], **options)


def on_far(x):
    return torch.nn.Parameter(Far(x))


def held(x):
    return getattr(x, "held", x).data


def step_both(optimizers, seeds=(0,), in_backward=False, without=()):
    for seed in seeds:
        for optimizer in optimizers:
            torch.manual_seed(seed)
            pairs = [(x, torch.randn(x.shape).to(x.dtype)) for x in params_of(optimizer)]
            pairs = [pair for at, pair in enumerate(pairs) if at not in without]
            if in_backward and optimizer is optimizers[0]:
                with optimizer.step_in_backward():
                    sum((x * grad).sum() for x, grad in pairs).backward()
                continue
            for x, grad in pairs:
                x.grad = Far(grad) if isinstance(x, Far) else grad
            optimizer.step()
            optimizer.zero_grad()
    assert_same(*[[held(x) for x in params_of(optimizer)] for optimizer in optimizers])


def matrices(dtype=torch.bfloat16):
    return [torch.randn(shape).to(dtype) for shape in ((64, 64), (7, 3), (70, 64))]


def by_a_fused_optimiser(x):
    x.grad = torch.ones_like(x)
    torch.optim.SGD([x], lr=0.5, fused=True).step()
    x.grad = None


WRITES = {
    "zeros": lambda x: x.data[:3].zero_(),
    "new data": lambda x: setattr(x, "data", x.data * 2),
    "new strides": lambda x: setattr(x, "data", x.data.T.contiguous().T),
    "fused": by_a_fused_optimiser,
    "rows swapped": lambda x: x.data[:2].copy_(x.data[:2].flip(0)),
    "halves swapped": lambda x: x.data.copy_(x.data.roll(len(x) // 2, 0)),
    "signs": lambda x: x.data.neg_(),
    "two signs": lambda x: x.data.view(-1)[3:8:4].neg_(),
    "last element": lambda x: x.data[-1, -1:].add_(1),
}


@each("write", WRITES)
@each("place", [torch.nn.Parameter, Remote])
@each("in_backward", [False, True])
def test_writes_that_pytorch_does_not_count_are_taken(monkeypatch, write, place, in_backward):
    monkeypatch.setattr(_fingerprint, "PIECE", 1024)
    optimizers = both(lambda: matrices() + matrices(torch.float64), place=place, master_bits=32)
    step_both(optimizers, range(2), in_backward)
    for x in (x for optimizer in optimizers for x in params_of(optimizer)):
        WRITES[write](x)
    step_both(optimizers, [2], in_backward)


@each("place", [torch.nn.Parameter, Remote])
def test_master_weights_and_modes_see_such_writes(place):
    optimizers = both(matrices, fe.optim.AdamWScheduleFree, place, master_bits=32)
    step_both(optimizers, range(2))
    for method in ("state_dict", "eval", "train"):
        for optimizer in optimizers:
            params_of(optimizer)[0].data[:3].add_(1)
            getattr(optimizer, method)()
            params_of(optimizer)[1].data.neg_()
        assert_same(*[list(map(x.master_weight, params_of(x))) for x in optimizers])
    step_both(optimizers)


def test_a_weight_that_is_written_and_then_restored_is_taken():
    optimizers = both(matrices, place=Remote, master_bits=32)
    step_both(optimizers)
    for optimizer in optimizers:
        x = params_of(optimizer)[0]
        x.data.neg_(), optimizer.master_weight(x), x.data.neg_()
    step_both(optimizers)


def test_only_weights_that_were_written_come_down(monkeypatch):
    with WithFar():
        optimizers = both(matrices, place=on_far, master_bits=32)
        step_both(optimizers)
        params = params_of(optimizers[0])
        for written in ([], [2]):
            for at in written:
                for optimizer in optimizers:
                    held(params_of(optimizer)[at])[5, 5] = 0
            monkeypatch.setattr(Far, "copied", 0)
            step_both(optimizers)
            expected = sum(x.nbytes for x in (*params, *(params[at] for at in written)))
            assert Far.copied == expected + len(params)  # the gradients, and a flag for each


def test_a_fingerprint_needs_little_memory_and_no_random_numbers():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            self.size = max(self.size, 0 if op.is_view else result.nbytes)
            return result

    x, prints, before = torch.ones(2**24), _fingerprint.Fingerprints(), torch.get_rng_state()
    with Largest() as largest:
        prints.remember(x)
    x[-1] = 2
    assert prints.compare([x])[1].tolist() == [False] * 15 + [True]
    assert largest.size == 8 << 20 and torch.equal(before, torch.get_rng_state())


VIEWS = {
    "the same": lambda x: [x, x],
    "overlapping": lambda x: [x[:40], x[30:], x[35:36]],
    "transposed": lambda x: [x, torch.ones(5000), x.T],
    "interleaved": lambda x: [x[:, ::2], x[:, 1::2]],
    "with gaps": lambda x: [x[:, :9]],
    "side by side": lambda x: [x[:40], x[40:]],
}


@each("views", VIEWS)
@each("place", [torch.nn.Parameter, Remote])
@each("in_backward", [False, True])
def test_parameters_on_one_memory_get_both_updates(views, place, in_backward):
    def make_params():
        return VIEWS[views](torch.randn(80, 64))

    for kind in (fe.optim.AdamW, *(() if in_backward else [torch.optim.AdamW])):
        optimizers = both(make_params, kind, place, lr=0.1, weight_decay=0.5)
        step_both(optimizers, range(2), in_backward)
        if len(params_of(optimizers[0])) > 1:
            step_both(optimizers, [2], in_backward, without=[0])
            step_both(optimizers, [3], in_backward, without=[1])


def test_both_updates_of_one_memory_add_up():
    x = torch.zeros(6)
    params = [torch.nn.Parameter(x[:4]), torch.nn.Parameter(x[:4].clone())]
    optimizer = fe.optim.Offload(params, fe.optim.SGD, lr=1.0)
    for _ in range(2):
        params[0].grad, params[1].grad = torch.ones(4), torch.full((4,), 2.0)
        optimizer.step()
        params[1].data = x[2:]  # they are tied after the first step
    assert x.tolist() == [-2, -2, -4, -4, -2, -2]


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


class OwnStep(fe.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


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


def test_a_model_with_no_values_is_refused():
    with pytest.raises(RuntimeError, match="meta device"):
        fe.optim.Offload(torch.nn.Linear(2, 2, device="meta").parameters(), fe.optim.AdamW)


@each("name", ["AdamW", "SGD", "Prodigy"])
@each("whose", ["the optimiser's", "a group's"])
def test_stochastic_rounding_after_a_new_layout_and_steps_without_gradients(name, whose):
    optimizers, drawing = [], {"rounding": "stochastic", "seed": 3}
    for offloads in (True, False):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Conv2d(16, 16, 3) for _ in range(2))).bfloat16()
        groups = [{"params": layer.parameters()} for layer in model]
        options = drawing if whose == "the optimiser's" else {"rounding": "nearest"}
        groups[1] |= {} if options is drawing else drawing
        kind = getattr(fe.optim, name)
        make = functools.partial(fe.optim.Offload, optimizer_class=kind) if offloads else kind
        optimizers.append(make(groups, lr=0.01, **options))
        optimizers[-1].model = model
    for without in ([], [], [0, 1, 2, 3], [], [2, 3], [0], []):
        step_both(optimizers, without=without)
    for optimizer in optimizers:
        optimizer.model.to(memory_format=torch.channels_last)
    step_both(optimizers, range(2))


def test_twins_share_one_buffer_and_step_at_full_speed():
    class Spied(fe.optim.AdamW):
        def step(self):
            twins.extend(params_of(self))
            return super().step()

    twins, params = [], [*parameters(torch.bfloat16), *parameters(torch.float32)]
    frozen = torch.nn.Parameter(torch.ones(10**5), requires_grad=False)
    optimizer = fe.optim.Offload([*params, frozen], Spied)
    for x in params:
        x.grad = torch.ones_like(x)
    with fe.explain() as report:
        optimizer.step()
    assert len({x.untyped_storage().data_ptr() for x in twins[:-1]}) == 1
    assert twins[0].untyped_storage().nbytes() < sum(x.nbytes + 64 for x in params)
    assert {entry.path for call in report for entry in call.entries} <= {"dense", "empty"}


def test_the_buffer_is_pinned_at_its_own_size_for_as_long_as_it_lives(monkeypatch):
    pinned = {}
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: pinned.update({address: size}) or 0,
        cudaHostUnregister=pinned.pop,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    buffer = _link.host_buffer(2**20 + 64, {torch.device("cuda", 0), torch.device("cpu")})
    twin = torch.empty(0).set_(buffer)
    del buffer
    assert pinned == {twin.data_ptr(): 2**20 + 64}
    del twin
    assert not pinned


@each("kind", [fe.optim.AdamW, fe.optim.Prodigy, OwnStep])
@each("place", [torch.nn.Parameter, Remote])
def test_an_ema_averages_master_weights(kind, place):
    torch.manual_seed(0)
    model = torch.nn.ParameterList(map(place, matrices()))
    options = {"d0": 1e-3} if kind is fe.optim.Prodigy else {}
    ema, expected = fe.EMA(model, 0.5), [x.detach().double() for x in model]
    optimizer = fe.optim.Offload(model.parameters(), kind, master_bits=32, ema=ema, **options)
    for _ in range(3):
        for x in model:
            x.grad = torch.ones_like(x)
        optimizer.step()
        for average, x in zip(expected, model, strict=True):
            average.lerp_(optimizer.master_weight(x).double(), 0.5)
    found = [x.double() for x in ema.state_dict()["averages"].values()]
    torch.testing.assert_close(found, expected, rtol=3e-7, atol=1e-9)


@each("place", [torch.nn.Parameter, Remote])
def test_an_ema_sees_writes_to_a_weight_without_a_gradient(place):
    model = torch.nn.ParameterList(place(torch.ones(4).bfloat16()) for _ in range(2))
    ema = fe.EMA(model, 0.5)
    optimizer = fe.optim.Offload(model.parameters(), fe.optim.SGD, lr=0.5, master_bits=32, ema=ema)
    model[0].grad, model[1].grad = torch.ones(2, 4).bfloat16()
    optimizer.step()
    model[1].grad = None
    model[1].data.fill_(8)
    optimizer.step()
    assert ema.state_dict()["averages"]["1"].tolist() == [((1 + 0.5) / 2 + 8) / 2] * 4


def test_a_skipped_step_of_a_subclass_leaves_the_ema():
    model = torch.nn.Linear(2, 2)
    ema = fe.EMA(model, 0.5)
    before = copy.deepcopy(ema.state_dict()["averages"])
    optimizer = fe.optim.Offload(model.parameters(), OwnStep, skip_nonfinite=True, ema=ema)
    model.weight.data.add_(1)
    model.weight.grad = torch.full((2, 2), math.inf)
    optimizer.step()
    torch.testing.assert_close(ema.state_dict()["averages"], before, rtol=0, atol=0)


@each("place", [torch.nn.Parameter, Remote])
def test_a_class_may_read_and_move_weights_that_have_no_gradient(place):
    class Shrinking(torch.optim.SGD):
        def step(self):
            super().step()
            for x in params_of(self):
                if x.requires_grad:
                    x.data.mul_(0.5)

    optimizers = both(matrices, Shrinking, place)
    step_both(optimizers, range(2), without=[1])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each("in_backward", [False, True])
def test_on_a_gpu(in_backward):
    params, twins = (
        [x.detach().cuda().requires_grad_() for x in parameters(torch.bfloat16)],
        parameters(torch.bfloat16),
    )
    ours = fe.optim.Offload(params, fe.optim.AdamW, master_bits=32)
    theirs = fe.optim.AdamW(twins, master_bits=32)
    for _ in range(3):
        losses = [sum((x * x).sum() for x in xs) for xs in (params, twins)]
        losses[1].backward(), theirs.step(), theirs.zero_grad()
        if in_backward:
            with ours.step_in_backward():
                losses[0].backward()
        else:
            losses[0].backward(), ours.step(), ours.zero_grad()
    assert_same([x.detach().cpu() for x in params], twins)
    assert all(x.is_cpu for state in ours.state.values() for x in state.values())


def test_what_torchao_and_megatron_ask_of_a_class():
    """One optimiser for each tensor, from one group with their own keys; they replace its `state`
    and `param_groups`, add keys to its state, and copy weights back in a hook."""
    hosts, copied = [x.detach() for x in parameters(torch.bfloat16)], []
    group = {"lr": 0.1, "offload_fraction": 1.0, "cpu_optimizer_cls": fe.optim.AdamW, "fused": True}
    group |= FORMATS["master 24, 8-bit"][1] | {"rounding": "nearest"}  # draws go by place
    optimizers = [fe.optim.AdamW([group | {"params": x}]) for x in hosts]
    whole = fe.optim.AdamW([group | {"params": parameters(torch.bfloat16)}])
    for optimizer in optimizers:
        optimizer.register_step_post_hook(lambda own, *_: copied.append(own))

    def step():
        for optimizer, x, model in zip(
            optimizers, hosts, whole.param_groups[0]["params"], strict=True
        ):
            x.grad = model.grad
            optimizer.param_groups = [
                optimizer.param_groups[0] | {"lr": whole.param_groups[0]["lr"]}
            ]
            optimizer.step()
            optimizer.state = defaultdict(dict, {x: optimizer.state[x] | {"master_param": x}})
        whole.step()
        whole.param_groups[0]["lr"] /= 2

    expected = train(whole, range(3), step)
    assert_same([o.master_weight(x) for o, x in zip(optimizers, hosts, strict=True)], expected)
    assert copied == optimizers * 3


def test_new_state_is_first_touched_as_the_step_shares_it_out():
    params = parameters(torch.bfloat16, [(512, 512)] * 6)
    with threads(2), fe.explain() as report:
        train(fe.optim.AdamW(params, master_bits=32, state_dtype="8bit"), [0])
    clears = [call for call in report if call.name == "zero_"]
    assert [len(call.entries) for call in clears] == [6] * 3


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
@each("size, ranks, count", [(2**22, 1, 1), (2**16, 1, 0), (2**22, 10**6, 0)])
def test_a_large_step_on_the_launchers_one_thread_warns_once(size, ranks, count):
    code = f"""
        import torch, warnings, torch_foreach as fe
        warnings.simplefilter("always")
        param = torch.ones({size})
        param.grad = torch.ones({size})
        fe.optim.SGD([param]).step(), fe.optim.AdamW([param]).step()
    """
    done = run_python(code, OMP_NUM_THREADS="1", LOCAL_WORLD_SIZE=str(ranks))
    assert (done.returncode, done.stderr.count("because OMP_NUM_THREADS is 1")) == (0, count)


def test_what_an_inner_class_cannot_do_is_refused():
    with pytest.raises(TypeError, match="LBFGS"):
        fe.optim.Offload(parameters(torch.float32), torch.optim.LBFGS)
    with pytest.raises(AttributeError, match="max_grad_norm"):
        fe.optim.Offload(parameters(torch.float32), torch.optim.SGD).max_grad_norm = 1.0
