import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=150,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("quick"), max_examples=10_000, derandomize=False
)
settings.load_profile("quick")

# That cache is keyed neither on our derivatives nor on how a function's inputs alias each other.
os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
# No test depends on the user's cache or leaves anything there; tests/backends/loops compiles.
os.environ["TORCH_FOREACH_JIT"] = "off"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
