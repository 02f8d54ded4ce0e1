"""`weights` picks the tensors of a model on which arithmetic makes sense."""

import copy
import io

import pytest
import torch
from support import assert_close, assert_same, each
from torch import nn

import torch_foreach as fe

NAMES = ["0.weight", "1.weight", "1.bias", "1.running_mean", "1.running_var", "2.bias"]


def tied_model():
    model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5))
    model[2].weight = model[0].weight
    model(torch.arange(5))
    return model


def reloaded(model):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()))


@each("source", [lambda model: model, nn.Module.state_dict, reloaded])
def test_counters_are_left_out_and_tied_tensors_come_once(source):
    model = tied_model()
    found = fe.weights(source(model))
    assert type(found) is dict
    assert list(found) == NAMES
    assert_same(found.values(), [model.state_dict()[name] for name in NAMES])
    expected = torch.cat([x.flatten() for x in found.values()]).double().norm()
    assert_close([fe.total_norm(found)], [expected.float()])


def test_an_op_in_place_updates_the_model_once():
    target, model = tied_model(), tied_model()
    before, goal = copy.deepcopy(target.state_dict()), model.state_dict()
    model[1].num_batches_tracked += 5
    fe.lerp_(fe.weights(target), fe.weights(model), 0.25)
    for name, x in target.state_dict().items():
        moves = x.is_floating_point()
        assert_close([x], [before[name].lerp(goal[name], 0.25) if moves else before[name]])


def test_only_the_same_elements_are_tied():
    flat = torch.arange(12.0)
    square = flat[:4].view(2, 2)
    state = {"a": square, "b": flat[4:8], "c": flat[:8:2], "d": square.t(), "e": flat[:4]}
    state |= {"f": square.clone(), "g": torch.empty(0), "h": torch.empty(0)}
    assert list(fe.weights(state)) == ["a", "b", "c", "f", "g", "h"]


def test_a_model_without_memory():
    model = nn.Sequential(*(nn.Linear(2, 2, device="meta") for _ in range(2)))
    model[1].weight = model[0].weight
    assert list(fe.weights(model)) == ["0.weight", "0.bias", "1.bias"]


def test_nested_state_has_dotted_names_and_other_values_are_left_out():
    x, y = torch.ones(1), torch.ones(2).to_sparse()
    state = {"net": {"w": x, "layers": [y, None, y]}, "epoch": 3, "net._extra_state": x + 1}
    assert list(fe.weights(state)) == ["net.w", "net.layers.0"]


def test_bad_models():
    with pytest.raises(TypeError, match="must be a Module or a state dict, not generator"):
        fe.weights(tied_model().parameters())
    with pytest.raises(ValueError, match="weight has no values yet"):
        fe.weights(nn.LazyLinear(2))
