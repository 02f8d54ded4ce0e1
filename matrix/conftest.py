import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
from environments import Environment


@pytest.fixture
def environment(tmp_path: Path) -> Iterator[Environment]:
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path)  # a torch is gigabytes
