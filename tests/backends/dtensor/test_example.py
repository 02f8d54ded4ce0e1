"""The distributed examples, launched as their docstrings say."""

import importlib.util
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import LOOPBACK

EXAMPLES = Path(__file__).parents[3] / "examples"


def torchrun(example, ranks, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--master-addr=127.0.0.1", f"--master-port={port}", f"--nproc-per-node={ranks}"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, EXAMPLES / example, *arguments],
        env=os.environ | LOOPBACK | {"DS_ACCELERATOR": "cpu"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def sharded(ranks, *arguments):
    printed = torchrun("sharded.py", ranks, *arguments)
    step, loss = re.search(r"after step (\d+), .* loss is (\S+)", printed).groups()
    return int(step), float(loss)


def test_it_learns_and_resumes_on_fewer_ranks(tmp_path):
    checkpoint = f"--checkpoint={tmp_path / 'run'}"
    _, early = sharded(2, "--steps=5", checkpoint)
    step, late = sharded(1, "--steps=55", checkpoint)
    assert step == 60
    assert late < early / 2


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
def test_under_deepspeeds_zero_it_trains_and_resumes_as_pytorchs_does():
    printed = torchrun("zero.py", 2, "--steps=20")
    theirs, ours, compact = map(float, re.findall(r"last loss with .*: (\S+)", printed))
    assert theirs < 4.2  # from 5
    assert (ours, compact) == (pytest.approx(theirs, abs=1e-4), pytest.approx(theirs, abs=0.01))
