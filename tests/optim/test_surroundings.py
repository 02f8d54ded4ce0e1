"""A step does not depend on the mode that it is called in, or on what wraps its optimiser."""

import contextlib
import copy
import functools

import pytest
import torch
from format_support import FORMATS, make, parameters, train
from support import OPTIMIZERS, assert_same, each
from training_support import saved

import torch_foreach as fe

SHAPES = [(5, 7), (8, 768), (9,)]


@contextlib.contextmanager
def setting(put, value, before):
    put(value)
    try:
        yield
    finally:
        put(before)


SURROUNDINGS = {
    "autocast": lambda: torch.autocast("cpu"),
    "float16 autocast": lambda: torch.autocast("cpu", torch.float16),
    "saved-tensor hooks": torch.autograd.graph.save_on_cpu,
    "inference mode": torch.inference_mode,
    "another device": lambda: torch.device("meta"),
    "bfloat16 by default": lambda: setting(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "float64 by default": lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
    "fast products": lambda: setting(torch.set_float32_matmul_precision, "medium", "highest"),
}


@functools.cache
def plainly(name, dtype):
    return train(make(name, parameters(dtype, SHAPES), max_grad_norm=5.0), range(4))


@each("surroundings", SURROUNDINGS)
@each("dtype", [torch.float32, torch.bfloat16])
@each("name", [*OPTIMIZERS, "Belief"])
def test_a_step_has_the_same_bits_in_any_mode(name, dtype, surroundings):
    optimizer = make(name, parameters(dtype, SHAPES), max_grad_norm=5.0)

    def step():
        with SURROUNDINGS[surroundings]():
            optimizer.step()

    train(optimizer, range(3), step)
    assert_same(train(optimizer, [3]), plainly(name, dtype))


@each("compiled", [False, True])
def test_muon_under_autocast_takes_an_orthogonal_step(compiled):
    param = torch.zeros(8, 768)
    param.grad = torch.randn(8, 2) @ torch.randn(2, 768) + 1e-3 * torch.randn(8, 768)
    step = fe.optim.Muon([param], lr=1.0).step
    with torch.autocast("cpu"):
        (torch.compile(step, backend="eager") if compiled else step)()
    assert 0.7 < torch.linalg.matrix_norm(param, 2) < 1.25


def test_a_closure_keeps_the_callers_autocast():
    with torch.autocast("cpu"):
        assert fe.optim.SGD([torch.ones(1)]).step(lambda: torch.is_autocast_enabled("cpu"))


def wrapped(optimizer, tool):
    lightning = pytest.importorskip("lightning")
    if tool == "Fabric":
        return lightning.Fabric(accelerator="cpu").setup_optimizers(optimizer)
    return lightning.pytorch.core.optimizer.LightningOptimizer(optimizer)


@each("tool", ["Lightning", "Fabric"])
def test_a_wrapper_that_forwards_attributes_stands_for_the_optimiser(tool):
    models = [torch.nn.ParameterList(parameters(torch.bfloat16)) for _ in range(2)]
    inner, alone = (fe.optim.AdamWScheduleFree(x.parameters(), master_bits=32) for x in models)
    found = []
    for model, optimizer in zip(models, (wrapped(inner, tool), alone), strict=True):
        optimizer.ema, optimizer.max_grad_norm = fe.EMA(model, 0.5), 1.0
        step = alone.step if optimizer is alone else inner.step
        train(optimizer, range(2), step)
        state_dict = saved(optimizer.state_dict())
        train(optimizer, [2], step)
        optimizer.load_state_dict(state_dict)
        train(optimizer, [3], step)
        optimizer.eval()
        found.append([*train(optimizer, []), *optimizer.ema.state_dict()["averages"].values()])
    assert_same(*found)
    assert inner.ema is not None and inner.max_grad_norm == 1


def into_state(optimizer, state_dict, change=torch.clone):
    for index, param in enumerate(optimizer.param_groups[0]["params"]):
        own = state_dict["state"][index]
        optimizer.state[param] = {key: change(x) if key != "step" else x for key, x in own.items()}


LOADERS = {
    "PyTorch's": torch.optim.Optimizer.load_state_dict,
    "straight into the state": into_state,
    "cast to floats": functools.partial(into_state, change=torch.Tensor.float),
}


@each("has_stepped", [False, True])
@each("loader", LOADERS)
@each("form", FORMATS)
def test_a_loader_that_bypasses_ours_resumes_to_the_same_bits(form, loader, has_stepped):
    dtype, options = FORMATS[form]
    first, second = (fe.optim.AdamW(parameters(dtype), **options) for _ in range(2))
    masters = train(first, range(3))
    train(second, range(2 * has_stepped))
    with torch.no_grad():
        fe.copy_(second.param_groups[0]["params"], first.param_groups[0]["params"])
    LOADERS[loader](second, copy.deepcopy(first.state_dict()))
    assert_same(train(second, []), masters)
    assert_same(train(second, range(3, 5)), train(first, range(3, 5)))


def flattened(optimizer):
    """As DeepSpeed and Megatron do to an optimiser that they are given."""
    for group in optimizer.param_groups:
        share = torch.cat([x.detach().flatten() for x in group["params"]]).requires_grad_()
        group["params"], share.grad = [share], torch.ones_like(share)
    return optimizer


@each(
    "name, options",
    [
        *[(name, {}) for name in ("Muon", "Adafactor", "LAMB", "StableAdamW", "Prodigy")],
        ("AdamWScheduleFree", {}),
        ("Adagrad", {"rowwise": True}),
        ("AdamW", {"cautious": True}),
        ("AdamW", {"max_grad_norm": 1.0}),
        ("AdamW", {"ema": fe.EMA(torch.nn.Linear(1, 1))}),
    ],
)
def test_a_rule_that_needs_whole_tensors_refuses_a_flat_share(name, options):
    optimizer = flattened(make(name, parameters(torch.float32), **options))
    (share,) = optimizer.param_groups[0]["params"]
    before = share.clone()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="flat"):
            optimizer.step()
    assert torch.equal(share, before)


def test_an_elementwise_rule_steps_a_flat_share():
    groups = [{"params": parameters(torch.float32), "use_muon": False}]
    ours = flattened(fe.optim.Muon(groups, weight_decay=0))
    theirs = flattened(torch.optim.Adam(parameters(torch.float32), betas=(0.9, 0.95)))
    ours.step(), theirs.step()
    torch.testing.assert_close(*[x.param_groups[0]["params"] for x in (ours, theirs)])


def test_a_later_group_is_refused_when_groups_are_shown_in_turn():
    vectors, matrices = ({"params": parameters(torch.float32, [x])} for x in ((4,), (4, 4)))
    optimizer = flattened(fe.optim.Muon([vectors | {"use_muon": False}, matrices]))
    first, second = optimizer.param_groups
    optimizer.param_groups = [first]
    optimizer.step()
    optimizer.param_groups = [second]
    with pytest.raises(RuntimeError, match="flat shares"):
        optimizer.step()
