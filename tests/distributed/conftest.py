import pytest
from ranks import Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    group = Ranks(tmp_path_factory)
    yield group
    group.stop()
