"""Users' own rules and the options of a group: none is accepted and ignored."""

import functools
import warnings

import pytest
import torch
from support import assert_close, each, natively
from torch.optim.optimizer import register_optimizer_step_post_hook

import torch_foreach as fe


def ones(dtype=torch.float32, size=4000):
    param = torch.ones(size, dtype=dtype)
    param.grad = torch.ones_like(param)
    return param


def optimizer_of(rule, params, defaults=None, scalar_state=("step",), **common):
    members = {"rule": fe.fuse(rule), "scalar_state": scalar_state}
    return type("Own", (fe.optim.FusedOptimizer,), members)(params, defaults or {}, **common)


WRITES = {
    "copy_": lambda p, g: p.copy_(p - g),
    "out": lambda p, g: torch.sub(p, g, out=p),
    "twice": lambda p, g: p.sub_(g / 2).sub_(g / 2),
    "to": lambda p, g: p.copy_((p.float() - g).to(p.dtype)),
    "type_as": lambda p, g: p.copy_((p.double() - g).type_as(p)),
    "bfloat16": lambda p, g: p.copy_((p.float() - g).bfloat16()),
    "a temporary": lambda p, g: p.copy_(torch.zeros_like(p).copy_(p - g)),
}


@each("write", list(WRITES))
def test_every_way_to_write_rounds_stochastically(write):
    def rule(param, grad, *, lr):
        WRITES[write](param, lr * grad)

    param = ones(torch.bfloat16)
    optimizer = optimizer_of(rule, [param], {"lr": 1e-3}, rounding="stochastic")
    with natively():
        for _ in range(100):
            optimizer.step()
    assert param.float().mean().item() == pytest.approx(0.9, abs=0.002)


def test_a_rule_can_compensate_as_kahan_does():
    def rule(param, grad, carry, *, lr):
        carry -= lr * grad
        old = param.clone()
        param += carry
        carry += old - param

    param = ones(torch.bfloat16)
    optimizer = optimizer_of(rule, [param], {"lr": 1e-3})
    for _ in range(100):
        optimizer.step()
    assert param.float().mean().item() == pytest.approx(0.9, abs=0.004)


def test_a_group_sets_its_own_rounding_seed_and_state_dtype():
    params = [ones(torch.bfloat16) for _ in range(3)]
    own = [{"rounding": "nearest"}, {}, {"state_dtype": torch.float32}]
    groups = [{"params": [p], **keywords} for p, keywords in zip(params, own, strict=True)]
    optimizer = fe.optim.SGD(groups, lr=1e-3, momentum=1e-9)
    for _ in range(100):
        optimizer.step()
    assert [p.float().mean().item() for p in params] == pytest.approx([1, 0.9, 0.9], abs=0.002)
    assert [s["momentum_buffer"].itemsize for s in optimizer.state.values()] == [2, 2, 4]

    def stepped(own, common):
        param = ones(torch.bfloat16)
        fe.optim.SGD([{"params": [param], **own}], rounding="stochastic", **common).step()
        return param

    assert torch.equal(stepped({"seed": 7}, {"seed": 1}), stepped({}, {"seed": 7}))
    assert not torch.equal(stepped({"seed": 7}, {"seed": 1}), stepped({}, {"seed": 1}))


@each(
    "key, value",
    [
        ("max_grad_norm", 1.0),
        ("skip_nonfinite", True),
        ("ema", fe.EMA(torch.nn.Linear(1, 1))),
        ("grad_norm_group", object()),
        ("differentiable", True),
    ],
)
def test_an_option_that_cannot_apply_to_a_group_is_refused(key, value):
    with pytest.raises(ValueError, match=rf"param_groups\[0\], {key} is for all groups"):
        fe.optim.AdamW([{"params": [ones()], key: value}])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fe.optim.AdamW([{"params": [ones()], "name": "head"}], **{key: value})


@each("key, value", [("rounding", "stochastc"), ("state_dtype", torch.int8), ("betas", (0.9,) * 3)])
def test_a_bad_option_in_a_group_is_refused(key, value):
    optimizer = fe.optim.AdamW([ones()])
    with pytest.raises(ValueError, match=rf"param_groups\[1\], {key} must"):
        optimizer.add_param_group({"params": [ones()], key: value})
    assert len(optimizer.param_groups) == 1


@each(
    "name", ["first", "maximize", "rounding", "seed", "ema", "norm_", "key_", "decay_", "average"]
)
def test_a_rules_keyword_gets_the_groups_value_whatever_its_name(name):
    exec(f"def rule(param, grad, m, *, {name}): param -= {name} * grad", names := {})
    param = ones()
    optimizer_of(names["rule"], [param], {name: 0.25}, max_grad_norm=1e9).step()
    assert param[0] == 0.75


def test_state_may_be_called_ema():
    def rule(param, grad, ema):
        param -= ema.lerp_(grad, 0.25)

    optimizer_of(rule, [param := ones()]).step()
    assert param[0] == 0.75


def test_any_number_of_betas():
    def three(param, grad, *, beta1, beta2, beta3):
        param += beta1 + 10 * beta2 + 100 * beta3

    def one(param, grad, *, beta1):
        param += beta1

    for rule, expected in ((three, 322), (one, 2)):
        optimizer_of(rule, [param := ones()], {"betas": (1, 2, 3)}).step()
        assert param[0] == expected


def test_state_that_is_rebound_and_so_not_saved_is_caught():
    def rebinds(param, grad, *, total):
        total = total + 1
        param -= total

    def saves(param, grad, *, total):
        total += 1
        total = total * 2
        param -= total

    def rebinds_a_tensor(param, grad, momentum):
        momentum = 0.9 * momentum + grad
        param -= momentum

    def rebinds_after_a_write(param, grad, momentum):
        momentum.mul_(0.9)
        momentum = momentum + grad
        param -= momentum

    param = ones()
    with pytest.raises(fe.FuseError, match="rebinds `momentum`"):
        optimizer_of(rebinds_after_a_write, [param]).step()
    with pytest.raises(fe.FuseError, match="rebinds `total`"):
        optimizer_of(rebinds, [param], scalar_state=("total",)).step()
    optimizer = optimizer_of(saves, [param], scalar_state=("total",))
    optimizer.step(), optimizer.step()
    assert param[0] == 1 - 2 - 4
    with pytest.raises(fe.FuseError, match="rebinds `momentum`"):
        optimizer_of(rebinds_a_tensor, [param]).step()
    with pytest.warns(UserWarning, match="scalar_state names 'totl'"):
        optimizer_of(saves, [param], scalar_state=("total", "totl"))
    with pytest.raises(ValueError, match="`total` is state"):
        optimizer_of(saves, [param], {"total": 1}, scalar_state=("total",))


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")


@each("wrap", [lambda function: function, compiled])
def test_hooks_run_as_pytorchs_do(wrap):
    def run(module):
        param, seen = ones(size=2), []
        optimizer = module.SGD([param], lr=0.25)
        step = wrap(optimizer.step)
        step()

        def hook(label, optimizer, args, kwargs):
            seen.append((label, len(args), list(kwargs), param.clone()))

        optimizer.register_step_pre_hook(functools.partial(hook, "pre"))
        optimizer.register_step_post_hook(functools.partial(hook, "post"))
        with register_optimizer_step_post_hook(functools.partial(hook, "global")):
            step(), step(None), step(closure=None)
        step()
        return seen

    ours, theirs = run(fe.optim), run(torch.optim)
    assert [event[:3] for event in ours] == [event[:3] for event in theirs]
    assert_close([event[3] for event in ours], [event[3] for event in theirs])
    assert len(ours) == 11


def test_parameters_that_are_handed_to_pytorch_round_stochastically_too():
    def rule(param, grad, *, lr):
        param -= lr * grad

    class Tagged(torch.Tensor):
        pass

    for make in (fe.optim.SGD, lambda ps, lr, **own: optimizer_of(rule, ps, {"lr": lr}, **own)):
        param = torch.ones(4000, dtype=torch.bfloat16).as_subclass(Tagged)
        param.grad = torch.ones_like(param)
        optimizer = make([param], lr=1e-3, rounding="stochastic")
        for _ in range(100):
            optimizer.step()
        assert param.float().mean().item() == pytest.approx(0.9, abs=0.002)
