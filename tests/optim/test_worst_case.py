"""Each rule in each format, over long runs of hard gradients, judged by its worst element."""

import functools

import pytest
import torch
from format_support import make
from support import OPTIMIZERS, each, threads

import torch_foreach as fe

SHAPE, STEPS = (64, 64), 1500
STOP, AT_REST, RETURN = 100, 600, 1300
PLACE = torch.arange(64 * 64).view(SHAPE)
DEAD = (PLACE % 32 == 0) | (PLACE // 64 == 7)  # some beside live neighbours, and two whole blocks
KINDS = ["noise", "positive", "rare and heavy-tailed", "vanishing", "steady and uneven", "all stop"]
FORMATS = {
    "8-bit": (torch.float32, {"state_dtype": "8bit"}),
    "master 24, 8-bit": (torch.bfloat16, {"master_bits": 24, "state_dtype": "8bit"}),
    "master 32": (torch.bfloat16, {"master_bits": 32}),
    "bfloat16": (torch.bfloat16, {}),
    "float16": (torch.float16, {}),
}
# These gradients lead nowhere, so the two that look for a step size would find no end to it.
OPTIONS = {"Prodigy": {"d0": 1e-3, "d_coef": 1e-4}, "Rprop": {"step_sizes": (1e-6, 0.01)}}
OPTIONS["Adafactor"] = {"eps": (1e-7, 1e-3), "lr": 1e-3}


@functools.cache
def gradients():
    """By step, and then by kind. In every kind the dead units stop, and return."""
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    noise, time = draw(STEPS, *SHAPE), torch.arange(STEPS).view(-1, 1, 1)
    kinds = [
        noise,
        (1 + 0.3 * noise).clamp(min=0.01),
        (noise / draw(noise.shape)).clamp(-1e4, 1e4) * (draw(noise.shape) > 1.2),
        (draw(SHAPE) + noise) * torch.where(PLACE % 3 == 1, 0.98**time, 1),
        (draw(SHAPE) + 0.3 * noise) * 1e-4 ** (PLACE * 0.618 % 1),
        noise * ((time < STOP) | (time >= RETURN)),
    ]
    is_alive = ~(DEAD & (time >= STOP) & (time < RETURN))
    return torch.stack([(kind * is_alive).bfloat16() for kind in kinds], 1)


def run(build, dtype):
    """For each kind: its largest step, how far a dead unit went late on, and its largest weight."""
    start = torch.randn(len(KINDS), *SHAPE, generator=torch.Generator().manual_seed(1)) / 64
    weights = start.bfloat16().to(dtype)
    params = list(weights.unbind())
    for param in params:
        param.grad_dtype = None
    optimizer, wide = build(params), torch.promote_types(dtype, torch.float32)
    last, marks = weights.to(wide, copy=True), []
    largest, size = torch.zeros(2, len(KINDS), dtype=wide)
    with threads(1):  # to wake another would take longer than these steps
        for step, grads in enumerate(gradients()):
            for param, grad in zip(params, grads.to(wide), strict=True):
                param.grad = grad
            optimizer.step()
            if getattr(optimizer, "master_bits", None):
                now = torch.stack(list(map(optimizer.master_weight, params)))
            else:
                now = weights.to(wide, copy=True)
            largest, last = largest.maximum((now - last).abs().amax((1, 2))), now
            size = size.maximum(now.abs().amax((1, 2)))
            marks += [now[:, DEAD]] if step in (AT_REST, RETURN - 1) else []
    return largest, (marks[1] - marks[0]).abs().amax(1), size


def assert_safe(found, exact, precision=2.0**-23):
    """A weight moves by whole gaps of its format, which is all that is allowed on top."""
    for kind, step, drift, size, most, expected in zip(KINDS, *found, *exact[:2], strict=True):
        assert step <= 2 * most + size * precision, kind
        assert drift <= 2 * expected + 1e-5 + 3 * size * precision, kind


@functools.cache
def exact_run(name, **options):
    return run(lambda x: make(name, x, **OPTIONS.get(name, {}) | options), torch.float64)


@pytest.mark.filterwarnings("ignore:.*has no effect")  # some have nothing to pack
@each("form", FORMATS)
@each("name", [*OPTIMIZERS, "Belief"])
def test_no_step_is_twice_float64s_largest_and_dead_units_rest(name, form):
    dtype, options = FORMATS[form]
    found = run(lambda x: make(name, x, **OPTIONS.get(name, {}) | options), dtype)
    bits = options.get("master_bits", dtype.itemsize * 8)
    assert_safe(found, exact_run(name), torch.finfo(dtype).eps / 2 ** (bits - dtype.itemsize * 8))


@each("eps", [1e-8, 1e-16])
@each("betas", [(0.9, 0.95), (0.9, 0.86), (0.99, 0.99), (0.999, 0.999), (0.5, 0.5), (0.0, 0.9999)])
@each("name", ["Adam", "Adamax"])
def test_8_bits_are_safe_for_any_betas_and_eps(name, betas, eps):
    found = run(
        lambda x: getattr(fe.optim, name)(x, betas=betas, eps=eps, state_dtype="8bit"),
        torch.float32,
    )
    exact = run(lambda x: getattr(torch.optim, name)(x, betas=betas, eps=eps), torch.float64)
    assert_safe(found, exact)


@each("is_own", [False, True])
@each(
    "betas, packs",
    [((0.9, 0.999), True), ((0.9, 0.9), True), ((0.9, 0.8), False), ((0.99, 0.95), False)],
)
def test_a_numerator_that_outlasts_its_divisor_stays_wide(betas, packs, is_own):
    class Own(fe.optim.FusedOptimizer):
        @fe.fuse
        def rule(param, grad, exp_avg, exp_avg_sq, *, beta1, beta2):
            exp_avg.lerp_(grad, 1 - beta1), exp_avg_sq.lerp_(grad * grad, 1 - beta2)
            param -= exp_avg * (exp_avg_sq + 1e-16).rsqrt()

    params = [torch.zeros(SHAPE)]
    params[0].grad = torch.ones(SHAPE)
    optimizer = (
        Own(params, {"betas": betas}, state_dtype="8bit")
        if is_own
        else fe.optim.Adam(params, betas=betas, state_dtype="8bit")
    )
    optimizer.step()
    found = [optimizer.state[params[0]][key].dtype for key in ("exp_avg", "exp_avg_sq")]
    assert found == [torch.uint8 if packs else torch.float32] * 2


def test_lamb_does_not_scale_up_what_is_left_of_gradients_that_stopped():
    options = {"weight_decay": 0, "betas": (0.9, 0.95)}
    found = run(lambda x: fe.optim.LAMB(x, state_dtype="8bit", **options), torch.float32)
    assert_safe(found, exact_run("LAMB", **options))
    assert found[1][-1] < 1e-6


@each("eps", [1e-8, 0.0])
@each("stopping", [32, 1])
def test_weights_whose_gradients_stop_come_to_rest(stopping, eps):
    param, stops = torch.zeros(4096), torch.arange(4096) % stopping == 0
    optimizer = fe.optim.Adam([param], 1e-3, (0.9, 0.95), eps, state_dtype="8bit")
    with threads(1):
        for step in range(2500):
            param.grad = torch.randn(4096) * ~(stops & (step >= 100))
            optimizer.step()
            if step == 600:
                before = param.clone()
    assert (param - before)[stops].abs().max() < 1e-6


def test_a_relu_language_model_takes_no_larger_steps_in_8_bits():
    text = torch.tensor(list((pytest.__doc__ + torch.optim.Adam.__doc__).encode())) % 128

    def largest_step(kind, **options):
        torch.manual_seed(0)
        layers = [torch.nn.Embedding(128, 32), torch.nn.Flatten(), torch.nn.Linear(128, 128)]
        model = torch.nn.Sequential(*layers, torch.nn.ReLU(), torch.nn.Linear(128, 128))
        with torch.no_grad():
            model[2].bias -= 1  # so that units die
        params, largest = list(model.parameters()), 0.0
        optimizer = kind(params, lr=3e-3, betas=(0.9, 0.95), **options)
        for _ in range(2000):
            windows = text.unfold(0, 5, 1)[torch.randint(len(text) - 4, (16,))]
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(windows[:, :4]), windows[:, 4]).backward()
            before = torch.nn.utils.parameters_to_vector(params).detach()
            optimizer.step()
            moved = torch.nn.utils.parameters_to_vector(params).detach() - before
            largest = max(largest, moved.abs().max().item() / 3e-3)
        return largest

    with threads(1):
        assert largest_step(torch.optim.Adam) < 1.4
        assert largest_step(fe.optim.Adam, state_dtype="8bit") < 1.4


# Users' rules that name no `wide_state`.


def centred(param, grad, mean, square, *, lr):
    mean.lerp_(grad, 0.01)
    square.lerp_(grad * grad, 0.01)
    param -= lr * grad / ((square - mean * mean).clamp(min=0).sqrt() + 1e-3)


def lookahead(param, grad, momentum, slow, *, lr, step):
    param -= lr * momentum.lerp_(grad, 0.1)
    slow.lerp_(param, torch.where(step == 1, 1.0, 0.5 * (step % 5 == 0)))
    param.copy_(torch.where(step % 5 == 0, slow, param))


def dual_averaging(param, grad, total, square, *, lr):
    total += grad
    square.addcmul_(grad, grad)
    param.copy_(-lr * total / (square.sqrt() + 1e-8))


def delta(param, grad, square, steps, *, lr):
    square.lerp_(grad * grad, 0.1)
    change = (steps + 1e-6).sqrt() / (square + 1e-6).sqrt() * grad
    steps.lerp_(change * change, 0.1)
    param -= change


def gains(param, grad, last, gain, *, lr):
    gain.copy_(torch.where(grad * last > 0, gain + 0.05, gain * 0.95).clamp(0.1, 10))
    last.copy_(grad)
    param -= lr * gain * grad.sign()


def yogi(param, grad, mean, square, *, lr):
    mean += 0.1 * (grad - mean)
    square -= 0.05 * (square - grad * grad).sign() * grad * grad
    param -= lr * mean / (square.sqrt() + 1e-8)


def velocity(param, grad, speed, *, lr):
    speed.mul_(0.9).sub_(lr * (grad + 0.01 * param))
    param += speed


def keyword_power(param, grad, mean, square, *, lr):
    mean.lerp_(grad, 0.1), square.lerp_(grad * grad, 0.05)
    param -= lr * mean * (square + 1e-16) ** (-500 * lr)


def arctangent(param, grad, mean, square, *, lr):
    param -= lr * torch.atan2(mean.lerp_(grad, 0.1), square.lerp_(grad * grad, 0.05).sqrt())


def logarithm(param, grad, mean, square, *, lr):
    mean.lerp_(grad, 0.1), square.lerp_(grad * grad, 0.05)
    param -= lr * mean * (-0.5 * (square + 1e-16).log()).exp()


def negated(param, grad, mean, square, *, lr):
    mean.lerp_(grad, 0.1), square.lerp_(-grad * grad, 0.05)
    param -= lr * mean / ((-square).sqrt() + 1e-8)


def trend(param, grad, fast, slow, square, *, lr):
    fast.lerp_(grad, 0.11), slow.lerp_(grad, 0.1), square.lerp_(grad * grad, 0.01)
    param -= lr * (fast - slow) / (square.sqrt() + 1e-8)


WIDE = {
    keyword_power: set(),
    arctangent: set(),
    logarithm: set(),
    negated: {"square"},
    trend: {"fast", "slow"},
    centred: {"mean", "square"},
    lookahead: {"slow"},
    dual_averaging: {"total", "square"},
    delta: {"square", "steps"},
    gains: {"last", "gain"},
    yogi: set(),
    velocity: set(),
}


@each("rule", WIDE)
def test_a_users_state_stays_wide_just_where_8_bits_would_not_be_safe(rule):
    kind, made = type("Own", (fe.optim.FusedOptimizer,), {"rule": fe.fuse(rule)}), []

    def build(params):
        made.append(kind(params, {"lr": 1e-3}, state_dtype="8bit"))
        return made[0]

    assert_safe(run(build, torch.float32), run(lambda x: kind(x, {"lr": 1e-3}), torch.float64))
    state = next(iter(made[0].state.values()))
    assert {key for key, x in state.items() if x.shape == SHAPE} == WIDE[rule]
