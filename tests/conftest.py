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


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run all of each sampled sweep")


def pytest_collection_modifyitems(config, items):
    left = [item for item in items if item.get_closest_marker("exhaustive")]
    if left and not config.getoption("exhaustive"):
        config.hook.pytest_deselected(items=left)
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
