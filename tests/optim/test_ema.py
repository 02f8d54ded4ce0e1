"""An EMA beside a model that changes."""

import copy
import io
import math
import pickle

import numpy as np
import pytest
import torch
from support import assert_close, assert_same, clones, each, natively, refused
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.nn.utils import parametrizations, prune

import torch_foreach as fe


def network():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    model.register_buffer("table", torch.arange(4.0))
    return model


def averages(ema):
    return ema.state_dict()["averages"]


def train(model, by=1):
    with torch.no_grad():
        for x in model.state_dict().values():
            x += by


def with_grads(model):
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    return model


def scalar_weights(*names):
    return nn.ParameterDict({name: nn.Parameter(torch.zeros(())) for name in names})


def inference_table(model):
    with torch.inference_mode():
        model.table = model.table + 1


CHANGES = {
    "a longer buffer": lambda m: setattr(m, "table", torch.zeros(9)),
    "a buffer resized": lambda m: m.table.resize_(9).zero_(),
    "a buffer deleted": lambda m: delattr(m, "table"),
    "a buffer of None": lambda m: setattr(m, "table", None),
    "an expanded buffer": lambda m: setattr(m, "table", torch.zeros(1).expand(4)),
    "an inference buffer": inference_table,
    "a new parameter": lambda m: setattr(m[0], "weight", nn.Parameter(torch.zeros(5))),
    "a copied layer": lambda m: m.__setitem__(0, copy.deepcopy(m[0])),
    "other data": lambda m: setattr(m[0].weight, "data", torch.zeros(2)),
    "freed storage": lambda m: m[0].weight.untyped_storage().resize_(0),
    "half": lambda m: m.half(),
    "meta": lambda m: m.to("meta"),
    "training": train,
}


@each("change", list(CHANGES))
def test_the_trained_weights_come_back_whatever_happens_in_the_block(change):
    model = with_grads(network())
    ema = fe.EMA(model)
    train(model, 3)
    params, trained = list(model.parameters()), copy.deepcopy(model.state_dict())
    with ema.applied():
        CHANGES[change](model)
    torch.testing.assert_close(model.state_dict(), trained, rtol=0, atol=0)
    assert all(a is b for a, b in zip(model.parameters(), params, strict=True))
    ema.update()


def test_a_tensor_lent_to_the_model_in_the_block_is_not_overwritten():
    model, teacher = network(), torch.full((3, 3), 7.0)
    with fe.EMA(model).applied():
        model[0].weight.data = teacher
    assert teacher.eq(7).all()
    assert not model[0].weight.eq(7).any()


@each("change", ["an expanded buffer", "an inference buffer"])
def test_buffers_that_cannot_be_written_are_averaged_and_applied(change):
    model = network()
    with torch.inference_mode():
        ema = fe.EMA(model, 0.75)
    CHANGES[change](model)
    own = model.table
    ema.update()
    with ema.applied():
        assert_close([model.table], [0.75 * torch.arange(4.0) + 0.25 * own])
    assert model.table is own


@each("fused", [False, True])
def test_infinities_stay_and_then_make_way(fused):
    model = nn.ParameterDict({"weight": nn.Parameter(torch.tensor([0, -math.inf]))})
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    ema = fe.EMA(model, 0.5)
    update = (
        fe.optim.SGD(with_grads(model).parameters(), 0.0, ema=ema).step if fused else ema.update
    )
    with natively():
        update()
    assert [x.tolist() for x in averages(ema).values()] == [[0, -math.inf]] * 2
    model.mask.fill_(2), model.weight.data.fill_(2)
    update()
    assert [x.tolist() for x in averages(ema).values()] == [[1, 2]] * 2


def test_layers_that_are_replaced_added_or_renamed_are_followed():
    model = network()
    ema, start = fe.EMA(model, 0.75), copy.deepcopy(model.state_dict())
    model[0] = nn.Linear(3, 3)
    model.append(nn.Linear(1, 2))
    prune.identity(model[2], "weight")
    model[2].weight_orig.data += 1
    ema.update()
    found = averages(ema)
    assert found.keys() == model.state_dict().keys()
    assert_close([found["0.weight"]], [0.75 * start["0.weight"] + 0.25 * model[0].weight])
    assert_close([found["2.weight_orig"]], [start["2.weight"] + 0.25])
    assert_same([found["3.weight"]], [model[3].weight.detach()])


def test_a_model_that_is_converted_or_was_lazy_is_followed():
    model = nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(1))
    ema = fe.EMA(model, 0.5)
    model(torch.ones(2))
    start = clones(model.double().state_dict().values())
    ema.update()
    train(model)
    ema.update()
    assert_close(averages(ema).values(), [x + 0.5 for x in start])


@each("change", ["a longer buffer", "a buffer resized", "a new parameter", "other data"])
def test_a_change_of_shape_is_refused_by_name_before_any_weight_moves(change):
    model = network()
    ema = fe.EMA(model)
    CHANGES[change](model)
    optimizer = fe.optim.AdamW(with_grads(model).parameters(), ema=ema)
    with refused(
        RuntimeError, r"(table|0.weight) is now", model.parameters(), averages(ema).values()
    ):
        optimizer.step()
    assert not optimizer.state


def test_a_cache_is_left_alone():
    model = nn.Linear(2, 2)
    model.register_buffer("cache", torch.zeros(2), persistent=False)
    ema = fe.EMA(model)
    older = ema.state_dict()
    model.cache = torch.ones(5)
    ema.update()
    with ema.applied():
        assert model.cache.tolist() == [1] * 5
    assert list(averages(ema)) == ["weight", "bias"]
    ema.load_state_dict(older | {"averages": older["averages"] | {"cache": torch.zeros(2)}})


@each("buffers, stored, applied", [("average", 1, 1), ("copy", 2, 2), ("live", None, 4)])
def test_buffers(buffers, stored, applied):
    model = network()
    ema = fe.EMA(model, 0.5, buffers=buffers)
    train(model, 2)
    ema.update()
    train(model, 2)
    assert (averages(ema)["table"][0] if "table" in averages(ema) else None) == stored
    with ema.applied():
        assert model.table[0] == applied
        assert model[1].num_batches_tracked == (4 if buffers == "live" else 2)
    assert model.table[0] == 4


def test_copied_buffers_may_change_shape_and_keep_a_spectral_norm():
    model = parametrizations.spectral_norm(nn.Linear(6, 6))
    model.register_buffer("seen", torch.zeros(1))
    ema = fe.EMA(model, 0.5, buffers="copy")
    model.seen = torch.ones(3)
    for name, vector in model.named_buffers():
        vector *= -1 if "_u" in name or "_v" in name else 1
    ema.update()
    with ema.applied():
        norm = torch.linalg.matrix_norm(model.eval().weight, 2)
    assert norm.item() == pytest.approx(1, abs=0.02)
    assert averages(ema)["seen"].tolist() == [1] * 3
    with pytest.raises(ValueError, match="buffers must be"):
        fe.EMA(model, buffers="mean")


@each("chosen", [lambda m: m[2].parameters(), lambda m: ["2.weight", "2.bias"]])
def test_chosen_parameters_alone(chosen):
    model = with_grads(network())
    ema = fe.EMA(model, 0.5, "live", parameters=chosen(model))
    start = copy.deepcopy(model.state_dict())
    fe.optim.SGD(model.parameters(), lr=1, ema=ema).step()
    assert list(averages(ema)) == ["2.weight", "2.bias"]
    with ema.applied():
        assert_close([model[0].bias, model[2].bias], [start["0.bias"] - 1, start["2.bias"] - 0.5])
    ema.load_state_dict(fe.EMA(model).state_dict())
    assert_same([averages(ema)["2.bias"]], [model[2].bias.detach()])
    for bad in (["2.wieght"], [torch.ones(1)], []):
        with pytest.raises(ValueError, match="parameters"):
            fe.EMA(model, parameters=bad)


def wrapped(model):
    model[0] = checkpoint_wrapper(model[0])
    model[2] = torch.compile(model[2])
    return torch.compile(nn.DataParallel(model))


def test_names_are_those_of_the_unwrapped_model():
    model = wrapped(network())
    ema, plain = fe.EMA(model), fe.EMA(network())
    assert list(averages(ema)) == list(averages(plain))
    with_wrappers = {name: x + 1 for name, x in [*model.named_parameters(), *model.named_buffers()]}
    for target in (ema, plain):
        target.load_state_dict(ema.state_dict() | {"averages": with_wrappers})
        assert_same([averages(target)["table"]], [torch.arange(4.0) + 1])


@each("held", [("a", "b"), ("ab", "ab"), ("ab", "b")])
@each("order", [(0, 1), (1, 0)])
def test_several_optimisers_move_each_average_once(held, order):
    model = with_grads(scalar_weights("a", "b", "frozen"))
    model.register_buffer("buffer", torch.zeros(()))
    ema = fe.EMA(model, 0.9)
    optimizers = [fe.optim.SGD([model[n] for n in names], lr=0.0, ema=ema) for names in held]
    train(model)
    for rounds in range(1, 4):
        for at in order:
            optimizers[at].step()
        assert_close(averages(ema).values(), [torch.tensor(1 - 0.9**rounds)] * 4)


def test_an_optimiser_takes_over_from_one_that_no_longer_steps():
    model = with_grads(scalar_weights("a", "b"))
    ema = fe.EMA(model, 0.9)
    train(model)
    first = fe.optim.SGD(model.parameters(), lr=0.0, ema=ema)
    first.step()
    second = fe.optim.SGD([model.b], lr=0.0)
    second.ema = ema
    second.step(), second.step()
    assert_close(averages(ema).values(), [torch.tensor(1 - 0.9**3)] * 2)


@each("lr", [0.1, torch.tensor(0.1)])
def test_asking_for_a_distributed_state_dict_is_no_step(lr):
    model = network()
    ema = fe.EMA(model, 0.5)
    optimizer = fe.optim.SGD(model.parameters(), lr=lr, ema=ema, rounding="stochastic")
    with_grads(model), optimizer.step(), optimizer.zero_grad()
    before = copy.deepcopy([ema.state_dict(), optimizer.param_groups[0]["rounding_step"]])
    get_state_dict(model, optimizer)
    after = [ema.state_dict(), optimizer.param_groups[0]["rounding_step"]]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@each("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_follows_its_own_model(duplicate):
    model = network()
    model, optimizer = duplicate((model, fe.optim.SGD(model.parameters(), ema=fe.EMA(model, 0.0))))
    model[2] = nn.Linear(3, 1)
    with_grads(model), optimizer.step()
    torch.testing.assert_close(averages(optimizer.ema), dict(model.state_dict()))


def test_a_compiled_step_follows_the_model():
    torch.compiler.reset()
    model = with_grads(network())
    ema = fe.EMA(model, 0.0)
    step = torch.compile(fe.optim.SGD(model[0].parameters(), ema=ema).step, backend="aot_eager")
    step(), step()
    model[2] = nn.Linear(3, 1)
    step()
    torch.testing.assert_close(averages(ema), dict(model.state_dict()))


SPOILT = {
    "decay must be": [{"decay": x} for x in (5, math.nan, None, "0.9")],
    "version": [{"version": x} for x in (2, None, torch.ones(2))],
    "averages must be": [{"averages": None}],
    "bias is": [{"bias": x} for x in (None, torch.ones(2), torch.ones(1, dtype=torch.cfloat))],
    "has 'gain'": [{"gain": torch.ones(1)}],
}


@each("complaint, edit", [(text, edit) for text, edits in SPOILT.items() for edit in edits])
def test_a_bad_state_dict_changes_nothing(complaint, edit):
    ema, other = fe.EMA(nn.Linear(1, 1), 0.5), fe.EMA(nn.Linear(1, 1), 0.25).state_dict()
    (other if edit.keys() <= other.keys() else other["averages"]).update(edit)
    with refused((ValueError, KeyError, RuntimeError), complaint, averages(ema).values()):
        ema.load_state_dict(other)
    assert ema.decay == 0.5


def test_decay_is_a_plain_number_in_range():
    ema = fe.EMA(nn.Linear(1, 1), np.array(0.5))
    assert type(ema.state_dict()["decay"]) is float
    with pytest.raises(ValueError, match="decay must be"):
        ema.decay = 2


def warmed_up(values, decay):
    """The average of these numbers, in float64."""
    average = math.nan
    for n, value in enumerate(values):
        now = min(decay, n / (n + 9))
        average = value if n == 0 else now * average + (1 - now) * value
    return torch.tensor(float(average))


def descending(model, ema, how, **options):
    """A function that lowers each weight by 1, and updates the EMA."""
    params = list(with_grads(model).parameters())
    if how == "by hand":
        return lambda: (train(model, -1), ema.update())
    if how.startswith("offloaded"):
        kind = fe.optim.SGD if how == "offloaded" else torch.optim.SGD
        return fe.optim.Offload(params, kind, lr=1.0, ema=ema, **options).step
    optimizer = fe.optim.SGD(params, lr=1.0, ema=ema, **options)

    def in_backward():
        optimizer.zero_grad()
        with optimizer.step_in_backward():
            sum(params).backward()

    return in_backward if how == "in backward" else optimizer.step


ROUTES = ["by hand", "in the pass", "in backward", "offloaded", "offloaded, PyTorch's"]


@each("how", ROUTES)
def test_a_warm_up_forgets_the_start_and_ends_at_the_decay(how):
    model = scalar_weights("a", "b")
    ema = fe.EMA(model, 0.5, warmup=True)
    step = descending(model, ema, how)
    for count in range(1, 14):
        step()
        assert_close(averages(ema).values(), [warmed_up(range(-1, -count - 1, -1), 0.5)] * 2)
    assert ema.decay == ema.state_dict()["decay"] == 0.5


@each("how", ["skip_nonfinite", "GradScaler", "offloaded"])
def test_a_skipped_step_does_not_advance_the_warm_up(how):
    model, scaler = scalar_weights("a"), torch.amp.GradScaler("cpu", enabled=how == "GradScaler")
    options = {"lr": 1.0, "ema": fe.EMA(model, warmup=True), "skip_nonfinite": how != "GradScaler"}
    kind = (fe.optim.Offload, fe.optim.SGD) if how == "offloaded" else (fe.optim.SGD,)
    optimizer = kind[0](model.parameters(), *kind[1:], **options)
    for factor in (math.inf, 1, 1, math.inf, 1):
        optimizer.zero_grad()
        scaler.scale(model.a * factor).backward()
        scaler.step(optimizer), scaler.update()
    assert_close(averages(optimizer.ema).values(), [warmed_up([-1, -2, -3], 0.999)])


@each("order", [(0, 1), (1, 0), (0, 0, 0, 1)])
def test_optimisers_that_share_an_ema_each_warm_up_at_their_own_pace_and_resume(order):
    def run(rounds, saved=None):
        model = with_grads(scalar_weights("a", "b"))
        ema = fe.EMA(model, warmup=True)
        optimizers = [fe.optim.SGD([x], lr=1.0, ema=ema) for x in model.parameters()]
        if saved:
            model.load_state_dict(saved[0]), ema.load_state_dict(saved[1])
        for at in order * rounds:
            optimizers[at].step()
        return model.state_dict(), ema.state_dict()

    whole, steps = run(4), [4 * order.count(at) for at in (0, 1)]
    expected = [warmed_up(range(-1, -count - 1, -1), 0.999) for count in steps]
    assert_close(whole[1]["averages"].values(), expected)
    torch.testing.assert_close(run(2, run(2)), whole, rtol=0, atol=0)


@each("how", ["by hand", "in the pass"])
def test_a_warm_up_compiles_once(how):
    torch.compiler.reset()
    model = scalar_weights("a", "b")
    ema = fe.EMA(model, 0.5, warmup=True)
    step = ema.update if how == "by hand" else descending(model, ema, how)
    step = torch.compile(step, backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        for _ in range(12):
            train(model, -1 if how == "by hand" else 0)
            step()
    assert_close(averages(ema).values(), [warmed_up(range(-1, -13, -1), 0.5)] * 2)


def through_a_file(model, ema):
    torch.save((model.state_dict(), ema.state_dict()), file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    model = scalar_weights("a")
    ema = fe.EMA(model, warmup=True)
    model.load_state_dict(weights), ema.load_state_dict(state)
    return model, ema


@each("resumed", [through_a_file, lambda *both: pickle.loads(pickle.dumps(both))])
def test_a_warm_up_resumes(resumed):
    model = scalar_weights("a")
    ema = fe.EMA(model, 0.9, warmup=True)
    for _ in range(5):
        descending(model, ema, "by hand")()
        model, ema = resumed(model, ema)
    assert_close(averages(ema).values(), [warmed_up(range(-1, -6, -1), 0.9)])
    assert ema.decay == 0.9


def test_an_average_made_without_a_warm_up_does_not_start_one():
    model = scalar_weights("a")
    state, ema = fe.EMA(model, 0.9).state_dict(), fe.EMA(model, warmup=True)
    assert list(state) == ["version", "decay", "averages"]
    with pytest.raises(ValueError, match="updates must be"):
        ema.load_state_dict(state | {"updates": {"a": -1}})
    ema.load_state_dict(state)
    descending(model, ema, "by hand")()
    assert_close(averages(ema).values(), [torch.tensor(-0.1)])


@each("compiled", [False, True])
@each("warmup", [False, True])
def test_a_frozen_parameter_joins_once_it_is_trained_as_if_it_had_been_covered(warmup, compiled):
    torch.compiler.reset()
    model = scalar_weights("a", "b")
    model.b.requires_grad_(False)
    ema = fe.EMA(model, 0.5, parameters="trainable", warmup=warmup)
    step = fe.optim.SGD(model.parameters(), lr=1.0, ema=ema).step
    step = torch.compile(step, backend="aot_eager") if compiled else step
    for is_trained in (False, False, True, True, False):
        model.zero_grad()
        (model.a + model.b.requires_grad_(is_trained)).backward()
        step()
        assert ("b" in averages(ema)) == (model.b != 0)
    expected = warmed_up([0, 0, -1, -2, -2], 0.5) if warmup else torch.tensor(-1.625)
    assert_close([averages(ema)["b"]], [expected])


def test_what_is_trainable_may_differ_from_when_the_state_was_saved():
    first, second = scalar_weights("a", "b"), scalar_weights("a", "b")
    first.a.requires_grad_(False), second.b.requires_grad_(False)
    train(first, 1), train(second, 2)
    ema = fe.EMA(second, parameters="trainable")
    ema.load_state_dict(fe.EMA(first, parameters="trainable").state_dict())
    assert averages(ema) == {"a": 2, "b": 1}


@each("how", ROUTES[1:])
def test_an_update_beside_an_optimisers_own_is_refused(how):
    model = scalar_weights("a")
    ema = fe.EMA(model, 0.5)
    (step := descending(model, ema, how))()
    with refused(RuntimeError, "would move it twice", averages(ema).values()):
        ema.update()
    step()
    assert averages(ema)["a"] == -1.25


def test_it_is_updated_by_hand_once_the_optimiser_has_let_go():
    model = with_grads(scalar_weights("a"))
    optimizer = fe.optim.SGD(model.parameters(), lr=1.0, ema=(ema := fe.EMA(model, 0.5)))
    optimizer.step()
    optimizer.ema = None
    ema.update()
    assert averages(ema)["a"] == -0.75


@each("wrap", [lambda model: model, wrapped])
def test_a_state_dict_taken_in_the_block_keeps_the_averages(wrap):
    model = network()
    start, layers = copy.deepcopy(model.state_dict()), list(model)
    ema = fe.EMA(outer := wrap(model))
    train(model)
    with ema.applied():
        whole, part = outer.state_dict(), layers[1].state_dict()
        assert outer.state_dict(keep_vars=True).popitem()[1] is layers[2].bias
    assert_same(whole.values(), start.values())
    assert_same(part.values(), [x for name, x in start.items() if name.startswith("1.")])
    assert layers[2].state_dict()["bias"].data_ptr() == layers[2].bias.data_ptr()


def test_such_a_state_dict_keeps_ties_is_up_to_date_and_copies_only_averages():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    model[2].weight = model[0].weight
    start = model[0].weight.detach().clone()
    ema = fe.EMA(model, parameters=["0.weight"])
    train(model)
    with ema.applied():
        first = model.state_dict()
        model[0].weight.data += 5
        second = model.state_dict()
    assert_same([first["2.weight"], second["2.weight"]], [start, start + 5])
    assert first["0.weight"].data_ptr() == first["2.weight"].data_ptr()
    assert first["1.weight"].data_ptr() == model[1].weight.data_ptr()


def test_a_model_copied_in_the_block_is_an_ordinary_one():
    model = network()
    with fe.EMA(model).applied(), fe.EMA(model).applied():
        copied, pickled = copy.deepcopy(model), pickle.dumps(model)
    assert pickled == pickle.dumps(model)
    assert copied.state_dict()["table"].data_ptr() == copied.table.data_ptr()
