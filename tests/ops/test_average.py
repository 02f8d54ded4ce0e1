"""How `average` takes its models and their weights, and where it writes."""

import math
import weakref

import pytest
import torch
from support import assert_close, assert_same, each, refused, samples

import torch_foreach as fe

MODELS = [[torch.zeros(2)], [torch.ones(2)]]
NAMED = dict(zip("ab", MODELS, strict=True))


@pytest.mark.parametrize(
    ("models", "weights", "mean"),
    [
        (MODELS, {0: 10, 1: 10}, 0.5),
        (MODELS, {1: 3, 0: torch.tensor(1.0)}, 0.75),
        (NAMED, {"b": 1, "a": 3}, 0.25),
        (NAMED, [1, 3], 0.75),
        (NAMED, None, 0.5),
    ],
)
def test_a_mapping_is_matched_by_key(models, weights, mean):
    assert fe.average(models, weights)[0].tolist() == [mean, mean]


@pytest.mark.parametrize("weights", [{"a": 1}, {"a": 1, "b": 1, "c": 1}, {0: 1, 1: 1}])
def test_other_keys_are_refused(weights):
    with pytest.raises(KeyError, match=r"foreach\.average: weights"):
        fe.average(NAMED, weights)


@each("given", [list, iter])
@each("count", [3, 33])
@each("wrap", [torch.clone, list, lambda weights: dict(enumerate(weights))])
def test_weights_and_models_get_gradients(wrap, count, given):
    models = [[x.requires_grad_() for x in samples([(3, 2), ()])] for _ in range(count)]
    weights = torch.rand(count).add(0.5).requires_grad_()
    means = fe.average(given(models), wrap(weights))
    shares = weights.double() / weights.double().sum()
    expected = [(torch.stack(xs, -1).double() @ shares).float() for xs in zip(*models, strict=True)]
    assert_close(means, expected)
    ours, theirs = (
        torch.autograd.grad(sum(y.square().sum() for y in ys), [weights, *models[0], *models[-1]])
        for ys in (means, expected)
    )
    assert_close(ours, theirs)


def state(dtype=torch.float32, count=0):
    w, b = samples([(40, 3), (3,)], dtype)
    return {"layer": {"w": w, "b": b}, "unused": None, "count": torch.tensor(count)}


def exact_mean(models, weights, key):
    terms = [w * m["layer"][key].double() for m, w in zip(models, weights, strict=True) if w]
    return (sum(terms) / sum(weights)).to(models[0]["layer"][key].dtype)


def assert_is_mean(mean, models, weights):
    assert list(mean) == ["layer", "unused", "count"]
    assert mean["unused"] is None
    assert_close(mean["layer"].values(), [exact_mean(models, weights, key) for key in "wb"])


@each("given", [list, iter])
@each("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64])
@each("weighted", [False, True])
def test_many_nested_models(weighted, dtype, given):
    models = [state(dtype, count) for count in range(7, 77)]
    weights = list(range(1, 71)) if weighted else [1] * 70
    mean = fe.average(given(models), given(weights) if weighted else None)
    if dtype.is_complex:
        expected = sum(w * m["layer"]["w"].cdouble() for m, w in zip(models, weights, strict=True))
        assert_close([mean["layer"]["w"]], [(expected / sum(weights)).cfloat()])
    else:
        assert_is_mean(mean, models, weights)
    assert mean["count"] == 7
    assert mean["count"].data_ptr() != models[0]["count"].data_ptr()


@each("weights", [None, [1, 0, 2, 3]])
def test_an_iterator_is_held_one_model_at_a_time(weights):
    earlier = []

    def load(value):
        assert not [ref for ref in earlier if ref() is not None]
        model = {"w": torch.full((3,), value), "count": torch.tensor(1)}
        earlier.extend(map(weakref.ref, model.values()))
        return model

    mean = fe.average(map(load, [0.0, 1.0, 3.0, 4.0]), weights)
    assert_close([mean["w"]], [torch.full((3,), 2.0 if weights is None else 3.0)])


def test_an_iterator_may_load_each_model_into_the_one_that_gets_the_mean():
    model = torch.nn.BatchNorm1d(2)

    def loaded():
        for value in (1, 2, 6):
            yield fe.fill_(fe.weights(model), value)

    fe.average(loaded(), out=fe.weights(model))
    assert_close([model.weight, model.running_var], [torch.full((2,), 3.0)] * 2)


@each("given", [list, iter])
@each("at", [0, 1, 2])
@each("value", [math.nan, math.inf])
def test_a_model_of_weight_0_has_no_effect(value, at, given):
    models, weights = [state(count=1), state(count=1)], [1, 3]
    expected = fe.average(given(models), weights)
    broken = state(count=9)
    broken["layer"] = {"w": torch.full((40, 3), value), "b": None}
    models.insert(at, broken)
    weights.insert(at, 0)
    mean = fe.average(given(models), weights)
    assert_is_mean(mean, [m for m in models if m is not broken], [1, 3])
    assert_same(mean["layer"].values(), expected["layer"].values())
    assert mean["count"] == 1


@each("given", [list, iter])
def test_none_in_a_model_that_counts_is_none_in_the_mean(given):
    x = torch.ones(2, requires_grad=True)
    models = [[x, x, x], [3 * x, None, 3 * x], [2 * x, x, 2 * x], [2 * x, x, 2 * x], [None, x, x]]
    first, second, third = fe.average(given(models), [1, 1, 1, 1, 0])
    assert second is None
    assert_close([first, third], [2 * x, 2 * x])


@each("given", [list, iter])
def test_a_learnt_weight_of_0_keeps_its_gradient(given):
    weights = torch.tensor([0.0, 2.0, 0.0], requires_grad=True)
    models = [[torch.tensor(value, requires_grad=True)] for value in (5.0, 1.0, math.nan)]
    (mean,) = fe.average(given(models), weights)
    mean.backward()
    assert mean.item() == 1
    assert weights.grad[:2].tolist() == [2, 0]
    assert [x.grad.item() for (x,) in models] == [0, 1, 0]


@each("given", [list, iter])
@each("at", [0, -1])
def test_out_may_be_one_of_the_models(at, given):
    models = [state(torch.bfloat16) for _ in range(35)]
    expected = [exact_mean(models, range(1, 36), key) for key in "wb"]
    assert fe.average(given(models), range(1, 36), out=models[at]) is models[at]
    assert_close(models[at]["layer"].values(), expected)


@each("given", [list, iter])
def test_bad_input_leaves_out_alone(given):
    good, out = {"a": {"w": torch.ones(2)}}, {"a": {"w": torch.zeros(2)}}
    for error, complaint, models, weights in [
        (
            RuntimeError,
            r"models\[1\]\['a'\]\['w'\] has shape",
            [good, {"a": {"w": torch.ones(1)}}],
            None,
        ),
        (KeyError, r"models\[1\]\['a'\] lacks the key 'w'", [good, {"a": {}}], None),
        (TypeError, r"models\[1\]\['a'\]\['w'\] must be a tensor", [good, {"a": {"w": 1}}], None),
        (TypeError, r"models\[0\] must be a list of tensors", [torch.nn.Linear(1, 1)], None),
        (ValueError, "models .* weights", [good, good], [1]),
        (ValueError, "1 models and 2 weights", [good], [1, 1]),
        (ValueError, "got 0 models", [], None),
        (ValueError, "add up to 0", [good, good], [0, 0]),
    ]:
        with refused(error, complaint, out["a"].values()):
            fe.average(given(models), weights, out=out)


@pytest.mark.parametrize(
    ("error", "out"),
    [
        (KeyError, {"v": torch.ones(2)}),
        (RuntimeError, {"w": torch.ones(3)}),
        (RuntimeError, {"w": torch.ones(2, requires_grad=True)}),
        (TypeError, torch.ones(2)),
    ],
)
def test_a_bad_out_is_refused_before_an_iterator_is_used_up(error, out):
    models = [{"w": torch.ones(2)}] * 3
    remaining = iter(models)
    for given in (models, remaining):
        with pytest.raises(error, match=r"foreach\.average: out"):
            fe.average(given, out=out)
    assert len(list(remaining)) == 2
