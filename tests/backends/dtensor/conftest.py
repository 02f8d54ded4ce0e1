import sys
from pathlib import Path

import pytest

# The ranks inherit this path, and import the test modules through it too.
sys.path.append(str(Path(__file__).parent))

from ranks import Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    group = Ranks(tmp_path_factory)
    yield group
    group.stop()
