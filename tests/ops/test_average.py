"""How `average` takes its weights."""

import pytest
import torch
from support import assert_close, each, samples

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


@each("count", [3, 33])
@each("wrap", [torch.clone, list, lambda weights: dict(enumerate(weights))])
def test_weights_and_models_get_gradients(wrap, count):
    models = [[x.requires_grad_() for x in samples([(3, 2), ()])] for _ in range(count)]
    weights = torch.rand(count).add(0.5).requires_grad_()
    means = fe.average(models, wrap(weights))
    shares = weights.double() / weights.double().sum()
    expected = [(torch.stack(xs, -1).double() @ shares).float() for xs in zip(*models, strict=True)]
    assert_close(means, expected)
    ours, theirs = (
        torch.autograd.grad(sum(y.square().sum() for y in ys), [weights, *models[0], *models[-1]])
        for ys in (means, expected)
    )
    assert_close(ours, theirs)
