"""Runs something on tiles and then as loops, with one compile for all of its passes."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch_foreach._backends.loops import compiler
from torch_foreach._core.native import native


def on_tiles_and_as_loops(run):
    earlier = set(native.missing_loops())
    native.use_loops(False)
    try:
        on_tiles = run()
    finally:
        native.use_loops(True)
    sources = sorted(set(native.missing_loops()) - earlier)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:

        def build(half):
            command = compiler.command(native.instruction_set())
            path = Path(folder, f"{half}.so")
            path.write_bytes(compiler.build(sources[half::2], command, Path(folder)))
            return str(path)

        for path in pool.map(build, range(2)):
            native.load_loops(path, "compiled")
    return on_tiles, run()
