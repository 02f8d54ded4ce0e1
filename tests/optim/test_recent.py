"""Optimisers that PyTorch lacks, against their authors' packages or timm's."""

import functools
import importlib.util
import sys

import pytest
import torch
from support import assert_close, each, natively, sample, samples

import torch_foreach as fe

SHAPES = [(3,), (20, 30), (4, 3, 2)]
DECAY = {"lr": 0.01, "weight_decay": 0.1}
CAUTIOUS = ({"cautious": True}, {"caution": True})
MIX = {"alpha_warmup": 6, "beta3_warmup": 6}, {"t_alpha_beta3": 6}
# Our name and options, then theirs, with any options that the two spell differently.
CASES = [
    ("AdEMAMix", DECAY, "pytorch_optimizer.AdEMAMix", {}, {"weight_decouple": True}),
    ("AdEMAMix", {"lr": 0.01, "alpha": 8.0}, "pytorch_optimizer.AdEMAMix", *MIX),
    ("ADOPT", DECAY, "timm.optim.Adopt", {}, {}),
    ("ADOPT", DECAY | {"decoupled": True, "clip_exp": None}, "timm.optim.Adopt", *CAUTIOUS),
    ("Adan", DECAY, "timm.optim.Adan", {}, {}),
    ("Adan", DECAY | {"no_prox": True}, "timm.optim.Adan", *CAUTIOUS),
    ("StableAdamW", DECAY, "pytorch_optimizer.StableAdamW", {"eps": 1e-8}, {}),
    ("Prodigy", {"weight_decay": 0.1}, "prodigyopt.Prodigy", {}, {}),
    ("Prodigy", {"use_bias_correction": True, "beta3": 0.9}, "prodigyopt.Prodigy", {}, {}),
    ("Prodigy", {"safeguard_warmup": True, "growth_rate": 1.2}, "prodigyopt.Prodigy", {}, {}),
    ("Prodigy", {"weight_decay": 0.1, "decouple": False}, "prodigyopt.Prodigy", {}, {}),
    ("AdamW", DECAY, "timm.optim.AdamWLegacy", *CAUTIOUS),
    ("Lion", DECAY, "timm.optim.Lion", *CAUTIOUS),
    ("SGD", {"lr": 0.01, "momentum": 0.9, "nesterov": True}, "timm.optim.SGDW", *CAUTIOUS),
    ("LAMB", DECAY, "timm.optim.Lamb", CAUTIOUS[0], CAUTIOUS[1] | {"max_grad_norm": None}),
]


def descend(make, starts, steps=12):
    """On a noisy bowl, in two groups."""
    params = [torch.nn.Parameter(x.clone()) for x in starts]
    optimizer = make([{"params": params[:1]}, {"params": params[1:]}])
    for step in range(steps):
        torch.manual_seed(step)
        for param in params:
            param.grad = (param.detach() + sample(param.shape, param.dtype) / 4) * (1 + step % 5)
        optimizer.step()
    return [param.detach() - x for param, x in zip(params, starts, strict=True)]


@each("name, shared, path, own, other", CASES)
def test_it_matches_its_reference(name, shared, path, own, other, monkeypatch):
    module, _, kind = path.rpartition(".")
    if module == "timm.optim":  # its package would import torchvision
        package = importlib.util.find_spec("timm") or pytest.skip("needs timm")
        monkeypatch.setitem(sys.modules, "timm", importlib.util.module_from_spec(package))
        inner = importlib.util.module_from_spec(importlib.util.find_spec(module))
        monkeypatch.setitem(sys.modules, module, inner)
        module = f"{module}.{kind.lower().removesuffix('legacy')}"
    theirs = getattr(pytest.importorskip(module), kind)
    starts = samples(SHAPES, torch.float64)
    with natively():
        found = descend(functools.partial(getattr(fe.optim, name), **shared, **own), starts)
    expected = descend(functools.partial(theirs, **shared, **other), starts)
    assert_close(found, expected, rtol=1e-5, atol=1e-7 * expected[1].abs().max().item())


@each("name", ["Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Muon", "StableAdamW", "Prodigy"])
def test_a_cautious_step_is_the_usual_one_masked(name):
    def last_step(cautious):
        (param,) = samples([(20, 30)], torch.float64)
        options = {"momentum": 0.9} if name == "RMSprop" else {}
        optimizer = getattr(fe.optim, name)([param], weight_decay=0, **options)
        for step in range(3):
            before, param.grad = param.clone(), sample(param.shape, param.dtype)
            optimizer.param_groups[0]["cautious"] = cautious and step == 2
            optimizer.step()
        return before - param, param.grad

    (usual, grad), (found, _) = (torch.manual_seed(0) and last_step(x) for x in (False, True))
    agrees = (usual * grad > 0).double()
    assert 0.3 < agrees.mean() < 0.98
    torch.testing.assert_close(found, usual * agrees / agrees.mean(), rtol=1e-6, atol=1e-14)


def test_cautious_needs_momentum():
    with pytest.raises(TypeError, match="cautious"):
        fe.optim.Adagrad(samples(), cautious=True)
    with pytest.warns(UserWarning, match="cautious has no effect"):
        fe.optim.SGD(samples(), cautious=True)


class Newton(fe.optim.FusedOptimizer):
    """A user's rule with a stage, a total, shared state, and another rule for vectors."""

    shared_state = ("largest",)

    @fe.optim.stage
    def transposed(tensors, *, factor):
        return [factor * x.T for x in tensors]

    @fe.fuse
    def rule(param, grad, *, lr, largest):
        largest.clamp_min_(fe.list_max(grad.abs()))
        param -= Newton.transposed(grad, factor=lr) / largest

    @fe.fuse
    def plain(param, grad, total, *, largest):
        largest.clamp_min_(fe.list_max(grad.abs()))
        param -= total.add_(grad) / largest

    other_rules = {"plain": plain}  # noqa: RUF012

    def rule_for(self, param, group):
        return "plain" if param.dim() == 1 else None


def test_a_users_stages_totals_and_rules():
    params = samples([(3, 3), (4,), (2, 2)], torch.float64)
    twins, total, largest = [x.clone() for x in params], 0, 0
    optimizer = Newton([{"params": params[:2]}, {"params": params[2:], "lr": 0.5}], {"lr": 0.1})
    for step in range(4):
        grads = samples([x.shape for x in params], torch.float64)
        grads[0] = None if step == 1 else grads[0]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer.step()
        largest = max(largest, *(x.abs().max() for x in grads if x is not None))
        total = total + grads[1]
        twins[0] -= 0 if step == 1 else 0.1 * grads[0].T / largest
        twins[1] -= total / largest
        twins[2] -= 0.5 * grads[2].T / largest
    assert_close(params, twins)
    assert optimizer.param_groups[1]["largest"] == largest
    with pytest.raises(RuntimeError, match="a total over the list"):
        optimizer.step_in_backward()
