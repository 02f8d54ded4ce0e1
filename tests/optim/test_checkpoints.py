"""Loading is checked and all or nothing, and takes whatever `torch.optim` can resume from."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import OPTIMIZERS, assert_close, assert_same, each
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from training_support import SHARED, network, saved, train

import torch_foreach as fe

EVERY_STATE = {
    "SGD": {"momentum": 0.9},
    "RMSprop": {"momentum": 0.9, "centered": True},
    "Adam": {"amsgrad": True},
}


def trained(name, dtype=torch.float64, module=fe.optim, **options):
    options = EVERY_STATE.get(name, {}) | options
    optimizer = getattr(module, name)(network(dtype).named_parameters(), **options)
    train(optimizer, range(2))
    return optimizer


def assert_refused(optimizer, state_dict, complaint):
    before = saved(optimizer.state_dict())
    with pytest.raises(ValueError, match=complaint):
        optimizer.load_state_dict(state_dict)
    after = optimizer.state_dict()
    assert after["param_groups"] == before["param_groups"]
    torch.testing.assert_close(after["state"], before["state"], rtol=0, atol=0)


@each("name", OPTIMIZERS)
def test_each_key_is_checked_and_named(name):
    optimizer = trained(name)
    for key in optimizer.state_dict()["state"][3]:
        for spoilt in (..., None, "0", torch.ones(7), torch.ones(2, dtype=torch.cfloat)):
            state_dict = saved(trained(name, lr=0.5).state_dict())
            state = state_dict["state"][3]
            state[key] = spoilt
            if spoilt is ...:
                del state[key]
            if len(optimizer.state_dict()["state"][3]) > 1 or spoilt not in (..., None):
                assert_refused(optimizer, state_dict, f"parameter '2.bias' (lacks|has) '{key}'")


@each("ours, theirs", [("Adam", "Adamax"), ("Adam", "SGD"), ("SGD", "Adam"), ("Lion", "RMSprop")])
def test_another_optimisers_state_is_refused(ours, theirs):
    assert_refused(trained(ours), trained(theirs, module=torch.optim).state_dict(), "lacks")


SPOILT = {
    "in place of a dict": lambda s: s["state"].update({0: None}),
    "is in no group": lambda s: s["state"].update({9: {}}),
    "not a count": lambda s: s["state"][1].update(step=torch.tensor(math.nan)),
    "must be a dict": lambda s: s.pop("state"),
    "have sizes": lambda s: s["param_groups"][0]["params"].pop(),
    "lr must be a number": lambda s: s["param_groups"][0].update(lr=None),
    "betas must be a pair": lambda s: s["param_groups"][0].update(betas=(0.9, math.nan)),
    "rounding_step must be": lambda s: s["param_groups"][0].update(rounding_step=None),
}


@each("complaint", list(SPOILT))
def test_a_malformed_state_dict_is_refused(complaint):
    state_dict = saved(trained("AdamW", lr=0.5).state_dict())
    SPOILT[complaint](state_dict)
    assert_refused(trained("AdamW"), state_dict, complaint)


@each("step", [2, 2.0, torch.tensor(2), torch.tensor([2.0]), np.int64(2)])
def test_any_form_of_step_resumes(step):
    optimizer, never_stopped = trained("AdamW"), trained("AdamW", module=torch.optim)
    state_dict = saved(never_stopped.state_dict())
    for state in state_dict["state"].values():
        state["step"] = step
    optimizer.load_state_dict(state_dict)
    assert_close(train(optimizer, range(2, 4)), train(never_stopped, range(2, 4)))


def test_sgd_resumes_from_empty_and_sparse_momentum():
    optimizer, never_stopped = trained("SGD"), trained("SGD", module=torch.optim)
    state_dict = saved(never_stopped.state_dict())
    state_dict["state"][0]["momentum_buffer"] = state_dict["state"][0][
        "momentum_buffer"
    ].to_sparse()
    state_dict["state"][1]["momentum_buffer"] = None
    list(never_stopped.state.values())[1].clear()
    optimizer.load_state_dict(state_dict)
    assert_close(train(optimizer, range(2, 4)), train(never_stopped, range(2, 4)))


@each("name, option", [("AdamW", "amsgrad"), ("RMSprop", "centered"), ("RMSprop", "momentum")])
def test_an_option_that_is_turned_on_later_starts_its_own_state(name, option):
    kind = getattr(fe.optim, name)
    never_stopped, resumed = (kind(network().parameters()) for _ in range(2))
    for optimizer in (never_stopped, resumed):
        train(optimizer, range(2))
        optimizer.param_groups[0][option] = 0.5
    resumed.load_state_dict(saved(resumed.state_dict()))
    assert_same(train(resumed, range(2, 4)), train(never_stopped, range(2, 4)))


def test_state_that_loses_a_key_does_not_step():
    optimizer = trained("Adam")
    del next(iter(optimizer.state.values()))["exp_avg_sq"]
    with pytest.raises(RuntimeError, match=r"params\[0\] lacks 'exp_avg_sq'"):
        optimizer.step()


class Counting(fe.optim.FusedOptimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def initial_state(self, key, param, group):
        return torch.full_like(param, 1000, dtype=torch.int32)

    @fe.fuse
    def rule(param, grad, count):
        count += 1


def test_state_keeps_the_dtype_that_initial_state_chose():
    before, after = (Counting(network(torch.bfloat16).parameters()) for _ in range(2))
    train(before, range(1))
    after.load_state_dict(saved(before.state_dict()))
    for state in after.state.values():
        assert state["count"].dtype == torch.int32
        assert state["count"].eq(1001).all()


@each(
    "written, asked, expected",
    [
        (None, torch.float32, torch.float32),
        (torch.float32, None, torch.float32),
        (torch.float32, torch.bfloat16, torch.bfloat16),
    ],
)
def test_state_dtype_holds_for_loaded_state(written, asked, expected):
    optimizer = fe.optim.AdamW(network(torch.bfloat16).parameters(), state_dtype=asked)
    optimizer.load_state_dict(trained("AdamW", torch.bfloat16, state_dtype=written).state_dict())
    assert {state["exp_avg"].dtype for state in optimizer.state.values()} == {expected}


def test_a_groups_own_keywords_outlast_a_checkpoint_without_them():
    group = {"params": network(torch.bfloat16).parameters(), "state_dtype": torch.float32}
    optimizer = fe.optim.AdamW([group])
    optimizer.load_state_dict(trained("AdamW", torch.bfloat16, torch.optim).state_dict())
    assert optimizer.param_groups[0]["state_dtype"] == torch.float32
    assert {state["exp_avg"].dtype for state in optimizer.state.values()} == {torch.float32}


def test_a_group_added_after_resuming_gets_the_bits_of_the_unbroken_run():
    def run(resumes):
        model = network(torch.bfloat16)
        optimizer = fe.optim.AdamW(model[0].parameters(), rounding="stochastic", seed=5)
        train(optimizer, range(2))
        if resumes:
            state_dict = saved(optimizer.state_dict())
            optimizer = fe.optim.AdamW(model[0].parameters(), rounding="stochastic")
            optimizer.load_state_dict(state_dict)
        optimizer.add_param_group({"params": model[2].parameters()})
        return train(optimizer, range(2, 5))

    assert_same(run(True), run(False))


@each("number", [np.array, np.float32, np.float64])
def test_numpy_numbers_are_plain_numbers(number):
    ours = fe.optim.AdamW(network().parameters(), number(0.25), (number(0.5), number(0.75)))
    theirs = torch.optim.AdamW(network().parameters(), 0.25, (0.5, 0.75))
    train(ours, range(1)), train(theirs, range(1))
    ours.param_groups[0]["lr"], theirs.param_groups[0]["lr"] = number(0.125), 0.125
    assert_close(train(ours, range(1, 2)), train(theirs, range(1, 2)))
    assert saved(ours.state_dict())["param_groups"][0]["lr"] == 0.125


def test_hooks_see_and_edit_the_state_dict():
    optimizer = trained("AdamW")
    state_dict = {"nested": copy.deepcopy(optimizer.state_dict())}
    optimizer.register_load_state_dict_pre_hook(lambda _, state_dict: state_dict["nested"])
    optimizer.load_state_dict(state_dict)
    assert len(optimizer._optimizer_load_state_dict_pre_hooks) == 1
    assert_close(train(optimizer, range(2, 3)), train(trained("AdamW"), range(2, 3)))


def through_dcp(folder, source, target, flatten=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)

    def state_of(job):
        return dict(zip(("model", "optim"), get_state_dict(*job, options=options), strict=True))

    dcp.save(state_of(source), checkpoint_id=folder, no_dist=True)
    dcp.load(state := state_of(target), checkpoint_id=folder, no_dist=True)
    set_state_dict(
        *target, model_state_dict=state["model"], optim_state_dict=state["optim"], options=options
    )


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@each("ours_first, flatten", [(False, False), (True, False), (False, True)])
@each("name", SHARED)
def test_distributed_checkpoints_load_both_ways(name, ours_first, flatten, tmp_path):
    options, models = EVERY_STATE.get(name, {}), [network(), network()]
    keywords = {"rounding": "stochastic", "seed": 1, "state_dtype": torch.float64}
    keywords |= {} if name == "Adafactor" else {"fused": False}
    keywords |= {"max_grad_norm": 1e9, "skip_nonfinite": True, "ema": fe.EMA(models[0])}
    jobs = [
        (models[0], getattr(fe.optim, name)(models[0].parameters(), **options, **keywords)),
        (models[1], getattr(torch.optim, name)(models[1].parameters(), **options)),
    ]
    source, target = jobs if ours_first else jobs[::-1]
    train(source[1], range(3))
    through_dcp(tmp_path, source, target, flatten)
    assert_close(train(target[1], range(3, 5)), train(source[1], range(3, 5)))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@each("name", OPTIMIZERS)
def test_a_stochastic_run_resumes_from_a_distributed_checkpoint(name, tmp_path):
    stream = {"rounding_step": 0} if name == "SGD" else {}
    source, target = (
        (model, getattr(fe.optim, name)([{"params": model.parameters(), **stream}], **options))
        for model in (network(torch.bfloat16), network(torch.bfloat16))
        for options in [{"rounding": "stochastic", "seed": 3}]
    )
    train(source[1], range(3))
    through_dcp(tmp_path, source, target)
    assert_same(train(target[1], range(3, 5)), train(source[1], range(3, 5)))
