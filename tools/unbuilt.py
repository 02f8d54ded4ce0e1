"""`torch_foreach._build` by another name, as the package around it cannot be imported yet."""

from pathlib import Path

__path__ = [str(Path(__file__).parents[1] / "torch_foreach" / "_build")]
