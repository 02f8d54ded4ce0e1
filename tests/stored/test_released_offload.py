"""An `Offload` that a release pickled continues as it did there. make_offload.py has the recipe."""

from stored import recipes
from stored.test_released import assert_identical, assert_near, load


def test_a_pickled_offload_resumes():
    sample = load("offload_pickle", weights_only=False)
    model, optimizer = sample["pickled"]
    assert (optimizer.master_bits, optimizer.max_grad_norm, optimizer.ema.decay) == (32, 0.5, 0.75)
    assert_identical(optimizer.state_dict()["state"], sample["state"]["state"])
    recipes.train(model, optimizer, sample["steps"])
    masters = {name: optimizer.master_weight(x) for name, x in model.named_parameters()}
    assert_near(masters, sample["masters"])
    assert_near(optimizer.ema.state_dict()["averages"], sample["averages"])
