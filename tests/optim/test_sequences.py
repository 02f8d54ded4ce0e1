"""Features in random combination: long runs against PyTorch, and calls made to fail anywhere."""

import copy
import itertools
import random

import pytest
import torch
from support import OPTIMIZERS, REAL_ONLY, each
from torch import nn
from training_support import SHARED, saved

import torch_foreach as fe

DECAY = 0.75


class Job:
    """A model and what trains it. One that is not ours has PyTorch's optimiser and plain loops."""

    def __init__(self, is_ours, name, options, clip, buffers):
        torch.manual_seed(0)
        self.is_ours, self.name, self.options = is_ours, name, options
        self.clip, self.buffers, self.groups = clip, buffers, [[0]]
        self.model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, affine=False)).double()
        self.model.register_buffer("offset", torch.zeros(3, dtype=torch.float64))
        self.build()
        self.averages = copy.deepcopy(self.covered())
        self.save()

    def build(self):
        self.ema = fe.EMA(self.model, DECAY, self.buffers) if self.is_ours else None
        own = {"ema": self.ema, "max_grad_norm": self.clip} if self.is_ours else {}
        groups = [{"params": self.model[at].parameters()} for (at,) in self.groups]
        kind = getattr(fe.optim if self.is_ours else torch.optim, self.name)
        self.optimizer = kind(groups, **self.options, **own)

    def covered(self):
        params = dict(self.model.named_parameters())
        state = self.model.state_dict()
        return {k: x for k, x in state.items() if k in params or self.buffers != "live"}

    def loss(self):
        x = torch.randn(8, 3, dtype=torch.float64)
        return (self.model(x) + self.model.offset - x).square().mean() + self.model[0](x).mean()

    def step(self):
        self.model.zero_grad()
        if (loss := self.loss()).requires_grad:
            loss.backward()
        if not self.is_ours and self.clip:
            held = [p for group in self.optimizer.param_groups for p in group["params"]]
            nn.utils.clip_grad_norm_(held, self.clip)
        self.optimizer.step()
        params = dict(self.model.named_parameters())
        for key, x in self.covered().items():
            blends = x.is_floating_point() and (key in params or self.buffers == "average")
            old = self.averages.get(key, x)
            self.averages[key] = DECAY * old + (1 - DECAY) * x if blends else x.clone()

    def evaluate(self):
        self.averages = copy.deepcopy(self.covered()) | self.averages
        if self.is_ours:
            with self.ema.applied():
                return self.loss().detach()
        own = copy.deepcopy(self.covered())
        self.model.load_state_dict(self.averages, strict=False)
        loss = self.loss().detach()
        self.model.load_state_dict(own, strict=False)
        return loss

    def save(self):
        self.averages = copy.deepcopy(self.covered()) | self.averages
        ema = saved(self.ema.state_dict()) if self.is_ours else None
        rest = copy.deepcopy((self.model, self.groups, self.averages))
        self.checkpoint = saved(self.optimizer.state_dict()), ema, rest

    def load(self, optimizer_state):
        self.model, self.groups, self.averages = copy.deepcopy(self.checkpoint[2])
        self.build()
        self.optimizer.load_state_dict(copy.deepcopy(optimizer_state))
        if self.is_ours:
            self.ema.load_state_dict(self.checkpoint[1])

    def add_a_group(self):
        self.model.append(nn.Linear(3, 3).double())
        self.groups.append([len(self.model) - 1])
        self.optimizer.add_param_group({"params": self.model[-1].parameters(), "lr": 0.02})
        self.save()  # from which both sides date the new layer's average

    def freeze(self):
        params = list(self.model.parameters())
        param = params[torch.randint(len(params), ()).item()]
        param.requires_grad_(not param.requires_grad)

    def replace_a_buffer(self):
        self.model.offset = torch.randn(3, dtype=torch.float64)

    def replace_a_layer(self):
        self.model[1] = nn.BatchNorm1d(3, affine=False).double()

    def change_the_rate(self):
        self.optimizer.param_groups[-1]["lr"] *= 0.5


ACTIONS = ["step"] * 6 + ["evaluate", "save", "load", "add_a_group", "freeze", "replace_a_buffer"]
ACTIONS += ["replace_a_layer", "change_the_rate"]


@each("seed", range(3))
@each("name", SHARED)
def test_random_sequences_follow_pytorch_and_a_plain_loop(name, seed):
    chance = random.Random(f"{name} {seed}")
    options = {"lr": 0.01} | ({"momentum": 0.9} if name in ("SGD", "RMSprop") else {})
    settings = name, options, chance.choice([None, 0.5]), ["average", "copy", "live"][seed]
    jobs = ours, theirs = Job(True, *settings), Job(False, *settings)
    for turn, action in enumerate(chance.choices(ACTIONS, k=40)):
        results = []
        # Each side resumes from the other's checkpoint.
        for job, other in (jobs, jobs[::-1]):
            torch.manual_seed(turn)
            arguments = [other.checkpoint[0]] if action == "load" else []
            results.append([getattr(job, action)(*arguments), job.model.state_dict()])
        # PyTorch keeps some scalars of these float64 parameters in float32.
        close = {"rtol": 1e-6, "atol": 1e-7}
        torch.testing.assert_close(*results, **close, msg=lambda text, a=action: f"{a}: {text}")
        torch.testing.assert_close(
            dict(ours.ema.state_dict()["averages"]), theirs.averages, **close
        )


def everything(model, optimizer):
    state = {id(p): dict(own) for p, own in optimizer.state.items()}
    groups = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
    return model.state_dict(), state, optimizer.ema.state_dict(), repr(groups)


def assert_fails_cleanly(model, optimizer, call):
    """Returns whether it failed."""
    *before, groups = copy.deepcopy(everything(model, optimizer))
    try:
        call()
    except (RuntimeError, TypeError, ValueError, LookupError):
        *after, groups_after = everything(model, optimizer)
        torch.testing.assert_close(after, before, rtol=0, atol=0)
        assert groups_after == groups
        return True
    return False


def two_groups(name, chance, steps):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))
    model[0].to(chance.choice([torch.float32, torch.bfloat16]))
    other = torch.float64 if name in REAL_ONLY else torch.cfloat
    model[2].weight.data = model[2].weight.data.to(chance.choice([torch.float32, other]))
    groups = [
        {"params": model[:2].parameters()},
        {"params": model[2].parameters(), "maximize": True},
    ]
    options = {"rounding": chance.choice(["nearest", "stochastic"]), "ema": fe.EMA(model, DECAY)}
    options |= {"max_grad_norm": chance.choice([None, 1.0])}
    optimizer = getattr(fe.optim, name)(groups, **options)
    for step in range(steps + 1):
        if step:
            optimizer.step()
        for param in model.parameters():
            param.grad = torch.randn_like(param)
    return model, optimizer


def places_of(tree):
    """Every (container, key) in nested dicts and lists."""
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], (dict, list)):
            yield from places_of(tree[key])


def inference_tensor(x):
    with torch.inference_mode():
        return x.clone()


def spoil_shape(x):
    x.data = x.new_zeros(7)


@pytest.mark.filterwarnings("ignore")
@each("steps", [0, 1])
@each("name", OPTIMIZERS)
def test_a_step_that_fails_at_any_point_changes_nothing(name, steps):
    def faults(model, optimizer):
        for x in [*model.parameters(), *model.buffers()]:
            yield lambda x=x: spoil_shape(x)
        for param in model.parameters():
            yield lambda p=param: spoil_shape(p.grad)
            yield lambda p=param: setattr(p, "data", p.new_ones(()).expand(p.shape))
        for state, key in [(s, key) for s in optimizer.state.values() for key in s]:
            yield lambda s=state, key=key: s.update({key: torch.ones(7)})
            yield lambda s=state, key=key: s.update({key: inference_tensor(s[key])})
        for group, key in itertools.product(optimizer.param_groups, optimizer.defaults):
            yield lambda group=group, key=key: group.update({key: object()})

    failures = 0
    for point in itertools.count():
        job = two_groups(name, random.Random(f"{name} {point % 5}"), steps)
        fault = next(itertools.islice(faults(*job), point, None), None)
        if fault is None:
            break
        fault()
        failures += assert_fails_cleanly(*job, job[1].step)
    assert failures > point / 2


@each("name", OPTIMIZERS)
def test_a_load_that_fails_at_any_point_changes_nothing(name):
    chance, failures = random.Random(name), 0
    source, job = (two_groups(name, random.Random(name), 1) for _ in range(2))
    for read in (lambda optimizer: optimizer, lambda optimizer: optimizer.ema):
        good = copy.deepcopy(read(job[1]).state_dict())
        for point in range(len(list(places_of(good)))):
            state_dict = copy.deepcopy(read(source[1]).state_dict())
            container, key = list(places_of(state_dict))[point]
            container[key] = chance.choice([None, "x", torch.ones(7)])
            load = read(job[1]).load_state_dict
            if assert_fails_cleanly(*job, lambda load=load, s=state_dict: load(s)):
                failures += 1
            else:
                load(copy.deepcopy(good))
    assert failures > 20
