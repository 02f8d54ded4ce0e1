"""examples/sharded.py, launched as its docstring says."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

from ranks import LOOPBACK

EXAMPLE = Path(__file__).parents[3] / "examples" / "sharded.py"


def torchrun(ranks, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--master-addr=127.0.0.1", f"--master-port={port}", f"--nproc-per-node={ranks}"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, EXAMPLE, *arguments],
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    step, loss = re.search(r"after step (\d+), .* loss is (\S+)", done.stdout).groups()
    return int(step), float(loss)


def test_it_learns_and_resumes_on_fewer_ranks(tmp_path):
    checkpoint = f"--checkpoint={tmp_path / 'run'}"
    _, early = torchrun(2, "--steps=5", checkpoint)
    step, late = torchrun(1, "--steps=55", checkpoint)
    assert step == 60
    assert late < early / 2
