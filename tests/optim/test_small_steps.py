"""The native step and `zero_grad` read everything afresh, however many groups there are."""

import copy

import torch
from support import assert_close, clones, each, natively, samples
from training_support import SHARED, network, train

import torch_foreach as fe

EDITS = [
    lambda groups: groups[0].update(lr=0.5),
    lambda groups: groups[1].update(weight_decay=0.3),
    lambda groups: groups[2].update(maximize=True),
    lambda groups: groups[3].update(lr=torch.tensor(0.25, dtype=torch.float64)),
    lambda groups: groups[3]["lr"].mul_(0.5),
    lambda groups: groups[1].update(weight_decay=0),
    lambda groups: groups[0].update(betas=[0.5, 0.75]),
    lambda groups: groups[0]["betas"].__setitem__(0, 0.25),
    lambda groups: groups[0]["params"].append(groups[1]["params"].pop()),
    lambda groups: groups.reverse(),
]


@each("name", SHARED)
def test_a_group_for_each_parameter_with_edits_between_steps(name):
    def run(optim):
        groups = [{"params": [p], "lr": 0.1 / n} for n, p in enumerate(network().parameters(), 1)]
        optimizer = getattr(optim, name)(groups)
        for at, edit in enumerate(EDITS):
            train(optimizer, [2 * at, 2 * at + 1])
            edit(optimizer.param_groups)
        return train(optimizer, [98, 99])

    assert_close(run(fe.optim), run(torch.optim))


def test_like_groups_are_one_call():
    optimizer = fe.optim.AdamW([{"params": [p], "lr": p.numel()} for p in network().parameters()])
    train(optimizer, range(2))
    with natively() as report:
        optimizer.step()
    assert [len(call.entries) for call in report] == [4]


def test_replaced_tensors_are_seen():
    def run(optim):
        params = list(network().parameters())
        optimizer = optim.AdamW(params, lr=0.1)
        train(optimizer, range(3))
        params[0].data = params[0].data * 2
        optimizer.state[params[1]]["exp_avg"] = torch.ones_like(params[1])
        optimizer.state[params[2]] = copy.deepcopy(optimizer.state[params[2]])
        del optimizer.state[params[3]]
        return train(optimizer, range(3, 6))

    assert_close(run(fe.optim), run(torch.optim))


def test_a_subclass_may_compute_its_options_and_capture_values():
    scale = 1.0

    class Scaled(fe.optim.FusedOptimizer):
        @fe.fuse
        def rule(param, grad, *, rate):
            param -= rate * scale * grad

        def options(self, group):
            return {"rate": group["lr"] ** 2}

    params = samples([(5,), (40,)], torch.float64)
    expected = clones(params)
    optimizer = Scaled([{"params": [p]} for p in params], {"lr": 1.0})
    for step in range(1, 6):
        scale = 2.0 ** (step // 3)
        for at, (group, param) in enumerate(zip(optimizer.param_groups, params, strict=True)):
            group["lr"], param.grad = step + at, torch.ones_like(param)
            expected[at] -= (step + at) ** 2 * scale
        optimizer.step()
    assert_close(params, expected)


@each("compiles", [False, True])
@each("set_to_none", [True, False])
def test_zero_grad(set_to_none, compiles):
    params = list(network().parameters())
    optimizer = fe.optim.SGD([{"params": params[:1]}, {"params": params[1:]}])
    train(optimizer, [0])
    params[1].grad = None
    grads = [p.grad for p in params]

    def clear():
        optimizer.zero_grad(set_to_none)

    torch.compiler.reset()
    (torch.compile(clear, fullgraph=True, backend="aot_eager") if compiles else clear)()
    for param, grad in zip(params, grads, strict=True):
        assert param.grad is (None if set_to_none else grad)
        assert grad is None or bool(grad.any()) == set_to_none


def test_zero_grad_takes_gradients_out_of_their_graph():
    param = torch.ones(3, requires_grad=True)
    param.grad = param * 2
    fe.optim.SGD([param]).zero_grad(set_to_none=False)
    assert param.grad.grad_fn is None
    assert not param.grad.any()


@each("dtype", [torch.bfloat16, torch.float16])
@each("share", [0.5, 0.125])
def test_stochastic_roundings_are_unbiased_and_independent(dtype, share):
    count, gap = 2**16, torch.finfo(dtype).eps
    params = [torch.ones(count, dtype=dtype) for _ in range(4)]
    optimizer, draws = fe.optim.SGD(params, lr=share * gap, rounding="stochastic"), []
    for _ in range(4):
        for param in params:
            param.fill_(1).grad = -torch.ones_like(param)
        optimizer.step()
        draws += [((p > 1).double() - share) / (share * (1 - share)) ** 0.5 for p in params]
    shifted = [draws[0].roll(by) for by in (1, 2, 3, 4, 8, 16, 32, 64, 256, 2048)]
    rows = torch.stack([torch.ones(count).double(), *draws, *shifted])
    products = (rows @ rows.T / count).fill_diagonal_(0)
    assert products.abs().max() < 5 / count**0.5  # five standard deviations
