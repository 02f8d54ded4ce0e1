"""16-bit training with no keyword: it follows float32, on every route, and resumes."""

import copy

import pytest
import torch
from format_support import make
from optim.test_checkpoints import through_dcp
from support import OPTIMIZERS, assert_same, each, natively, threads
from training_support import SHARED, network, saved, train

import torch_foreach as fe

NARROW = [torch.bfloat16, torch.float16]


def descend(build, dtype, steps, gradient=0.5, wrap=lambda optimizer: optimizer.step):
    """How far each weight falls from 1."""
    param = torch.nn.Parameter(torch.ones(64, 128, dtype=dtype))
    step = wrap(build([param]))
    with threads(1):
        for _ in range(steps):
            param.grad = torch.full_like(param, gradient)
            step()
    return 1 - param.detach().double()


def in_backward(optimizer):
    (param,) = optimizer.param_groups[0]["params"]

    def step():
        grad, param.grad = param.grad, None
        with optimizer.step_in_backward():
            (param * grad).sum().backward()

    return step


def scaled(optimizer):
    scaler, (param,) = torch.amp.GradScaler("cpu", 4.0), optimizer.param_groups[0]["params"]

    def step():
        param.grad *= scaler.scale(torch.ones(()))
        scaler.step(optimizer), scaler.update()

    return step


ROUTES = {
    "step": lambda optimizer: optimizer.step,
    "compiled": lambda x: torch.compile(x.step, backend="aot_eager", fullgraph=True),
    "in backward": in_backward,
    "scaled": scaled,
}


@each("route", [*ROUTES, "offloaded"])
@each("dtype", NARROW)
def test_adamw_learns_at_a_fine_tuning_rate(dtype, route):
    def build(params):
        if route == "offloaded":
            return fe.optim.Offload(params, fe.optim.AdamW, lr=5e-5)
        return fe.optim.AdamW(params, lr=5e-5)

    torch.compiler.reset()
    fallen = descend(build, dtype, 200, wrap=ROUTES.get(route, ROUTES["step"]))
    assert fallen.mean().item() == pytest.approx(0.0101, rel=0.03)
    assert_same([fallen], [descend(lambda x: fe.optim.AdamW(x, lr=5e-5), dtype, 200)])


@each("dtype", NARROW)
@each("name", [*[x for x in OPTIMIZERS if x != "Prodigy"], "Belief"])
def test_every_optimiser_follows_float64_on_average(name, dtype):
    rates = {"Adadelta": 0.02, "Adagrad": 5e-4, "Muon": 1e-3, "Rprop": 1e-4}
    options = {"lr": rates.get(name, 1e-4)} | ({"etas": (0.5, 1.001)} if name == "Rprop" else {})
    found, exact = (
        descend(lambda x: make(name, x, **options), d, 100) for d in (dtype, torch.float64)
    )
    assert found.mean().item() == pytest.approx(exact.mean().item(), rel=0.05)


@each("name", ["SGD", "Belief"])
def test_a_rule_with_no_count_of_its_own_draws_the_same_bits_when_compiled(name):
    torch.compiler.reset()
    found, expected = (
        descend(lambda x: make(name, x, lr=1e-4), torch.bfloat16, 12, wrap=ROUTES[route])
        for route in ("compiled", "step")
    )
    assert_same([found], [expected])


def test_float16_keeps_its_second_moment():
    assert descend(fe.optim.AdamW, torch.float16, 20, 1e-3).max() < 0.0202 + 8 * 2**-11
    param = torch.zeros(4096, dtype=torch.float16)
    optimizer = fe.optim.AdamW([param])
    for _ in range(20):
        param.grad = 1e-3 * torch.randn_like(param)
        optimizer.step()
    assert param.abs().max() < 0.02
    assert optimizer.state[param]["exp_avg_sq"].dtype == torch.float32


def test_adafactor_moves_bfloat16_by_small_gradients():
    found = descend(fe.optim.Adafactor, torch.bfloat16, 20, 1e-4)
    expected = descend(torch.optim.Adafactor, torch.float32, 20, 1e-4)
    assert found.mean().item() == pytest.approx(expected.mean().item(), rel=0.02)


@each("options", [{}, {"master_bits": 24}])
def test_prodigy_finds_its_step_on_weights_near_one(options):
    target = 1 + torch.randn(4096) / 4
    param = torch.ones(4096, dtype=torch.bfloat16)
    optimizer = fe.optim.Prodigy([param], **options)
    for _ in range(300):
        param.grad = (param.float() - target).bfloat16()
        optimizer.step()
    assert (param.float() - target).abs().max() < 0.05


@each("form", [(torch.float32, {}), (torch.bfloat16, {"master_bits": 32})])
def test_nothing_is_drawn_where_no_bit_is_dropped(form):
    dtype, options = form
    optimizer = fe.optim.SGD(network(dtype).parameters(), momentum=0.9, **options)
    nearest = fe.optim.SGD(network(dtype).parameters(), momentum=0.9, rounding="nearest", **options)
    assert_same(train(optimizer, range(3)), train(nearest, range(3)))
    assert "rounding_step" not in optimizer.param_groups[0]


def test_narrow_state_of_float32_weights_is_rounded_without_bias():
    param = torch.zeros(4096)
    optimizer, param.grad = fe.optim.Adam([param], state_dtype=torch.bfloat16), param + 1
    for _ in range(1000):
        optimizer.step()
    found = optimizer.state[param]["exp_avg_sq"].double().mean().item()
    assert found == pytest.approx(1 - 0.999**1000, rel=0.01)


@each("name", ["AdamW", "SGD", "Belief"])
def test_a_group_of_mixed_dtypes_steps_as_its_parts_do(name):
    def run(**options):
        dtypes = [torch.bfloat16, torch.float32, torch.float16, torch.bfloat16]
        with natively():
            return train(make(name, [torch.ones(70, dtype=x) for x in dtypes], **options), range(3))

    assert_same(run(), run(rounding="stochastic", seed=0))
    assert_same(run()[1:2], run(rounding="nearest")[1:2])


def test_the_seed_is_the_same_however_the_process_was_seeded():
    def run(seed):
        model = network(torch.bfloat16)
        torch.manual_seed(seed)
        return train(fe.optim.AdamW(model.parameters()), range(3))

    assert_same(run(1), run(2))


def test_the_noise_goes_on_changing_where_float32_stops_counting():
    def build(params):
        optimizer = fe.optim.Adam(params, lr=5e-5)
        params[0].grad = torch.full_like(params[0], 0.5)
        optimizer.step()
        state = optimizer.state[params[0]]
        state["step"].fill_(2**24), state["exp_avg"].fill_(0.5), state["exp_avg_sq"].fill_(0.25)
        return optimizer

    assert descend(build, torch.bfloat16, 200).max() < 0.05  # one draw would take some to 0.2


@each("dtype", NARROW)
@each("name", [*OPTIMIZERS, "Belief"])
def test_it_resumes_to_the_same_bits(name, dtype):
    first = make(name, (model := network(dtype)).parameters())
    train(first, range(3))
    second = make(name, copy.deepcopy(model).parameters())
    second.load_state_dict(saved(first.state_dict()))
    assert_same(train(second, range(3, 6)), train(first, range(3, 6)))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@each("name", [*[x for x in OPTIMIZERS if x != "SGD"], "Belief"])
def test_it_resumes_to_the_same_bits_through_a_distributed_checkpoint(name, tmp_path):
    source, target = ((x, make(name, x.parameters())) for x in map(network, [torch.bfloat16] * 2))
    train(source[1], range(3))
    through_dcp(tmp_path, source, target)
    assert_same(train(target[1], range(3, 5)), train(source[1], range(3, 5)))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@each("ours_first", [False, True])
@each("dtype", NARROW)
@each("name", SHARED)
def test_distributed_checkpoints_go_both_ways_with_pytorch(name, dtype, ours_first, tmp_path):
    options = {"SGD": {"momentum": 0.9}}.get(name, {})
    jobs = [
        (model := network(dtype), getattr(kinds, name)(model.parameters(), **options))
        for kinds in (fe.optim, torch.optim)
    ]
    source, target = jobs if ours_first else jobs[::-1]
    train(source[1], range(3))
    through_dcp(tmp_path, source, target)
    for pair in zip(source[0].parameters(), target[0].parameters(), strict=True):
        ours, theirs = source[1].state[pair[0]], target[1].state[pair[1]]
        assert ours.keys() == theirs.keys()
        torch.testing.assert_close(
            *[{k: x.to(dtype) for k, x in own.items()} for own in (ours, theirs)], equal_nan=True
        )


def test_a_state_dict_has_pytorchs_keys_alone():
    ours, theirs = (x.AdamW(network(torch.bfloat16).parameters()) for x in (fe.optim, torch.optim))
    train(ours, range(2))
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]


@each("length", [1, 10])
@each("restart", ["SGD", "AdamW", "Adagrad", "Offload", "new state"])
def test_short_rounds_do_not_draw_the_same_bits_again(restart, length):
    def wrap(optimizer):
        params, taken = optimizer.param_groups[0]["params"], []

        def step():
            nonlocal optimizer
            if restart == "new state" and len(taken) % length == 0:
                optimizer.state.clear()
            elif len(taken) % length == 0:
                optimizer = build(params)
            taken.append(optimizer.step())

        return step

    def build(params):
        if restart == "Offload":
            return fe.optim.Offload(params, fe.optim.AdamW, lr=2e-4)
        return getattr(fe.optim, restart.replace("new state", "AdamW"))(params, lr=2e-4)

    found, exact = (descend(build, x, 300, 1.0, wrap) for x in (torch.bfloat16, torch.float64))
    assert found.mean().item() == pytest.approx(exact.mean().item(), rel=0.03)
    assert found.max() < exact.max() + 0.1  # the same bits take some to 0.5 and beyond


def test_a_run_that_has_restarted_resumes_to_the_same_bits():
    first = fe.optim.AdamW((model := network(torch.bfloat16)).parameters())
    train(first, range(3))
    second = fe.optim.AdamW(copy.deepcopy(model).parameters())
    second.load_state_dict(saved(first.state_dict()))
    first.state.clear(), second.state.clear()
    assert_same(train(second, range(3)), train(first, range(3)))
    third = fe.optim.AdamW(copy.deepcopy(model).parameters())
    third.load_state_dict(saved(first.state_dict()))
    assert_same(train(third, range(3)), train(first, range(3)))


class Centred(fe.optim.FusedOptimizer):
    @fe.fuse
    def rule(param, grad, square_avg, grad_avg, *, lr):
        square_avg.lerp_(grad * grad, 0.01), grad_avg.lerp_(grad, 0.01)
        param -= lr * grad / ((square_avg - grad_avg * grad_avg).sqrt() + 1e-8)


@each("is_own", [False, True])
def test_a_variance_from_two_averages_stays_positive(is_own):
    param, exact = torch.zeros(1024, dtype=torch.bfloat16), torch.zeros(1024, dtype=torch.float64)
    ours = (
        Centred([param], {"lr": 1e-4}) if is_own else fe.optim.RMSprop([param], 1e-4, centered=True)
    )
    theirs = torch.optim.RMSprop([exact], 1e-4, centered=True)
    for _ in range(1500):
        param.grad = (1 + 0.03 * torch.randn(1024)).bfloat16()
        exact.grad = param.grad.double()
        ours.step(), theirs.step()
    assert ((param - exact) / exact).abs().max() < 0.5


def test_a_second_moment_that_float16_has_lost_takes_no_large_step():
    param = torch.zeros(4096, dtype=torch.float16)
    first, theirs, second = (x.AdamW([param]) for x in (fe.optim, torch.optim, fe.optim))
    for _ in range(20):
        param.grad = 1e-3 * torch.randn_like(param)
        first.step()
    theirs.load_state_dict(saved(first.state_dict()))
    second.load_state_dict(saved(theirs.state_dict()))
    before, param.grad = param.clone(), 1e-5 * torch.randn_like(param)
    second.step()
    assert (param - before).abs().max() < 2e-3
