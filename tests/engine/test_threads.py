"""The core split, and calls from several threads and processes."""

import itertools
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import assert_same, clones, each, output_of, samples, threads

import torch_foreach as fe
from torch_foreach._core.native import native

WORKLOADS = json.loads((Path(__file__).parents[2] / "benchmarks" / "workloads.json").read_text())
SIZES = [(3,), (100_003,), (0,), (700, 301), (64,), (40_000,)]


@each("shapes", [[(4_000_000,)], [(4000,)] * 1000])
def test_two_threads_share_the_work(shapes):
    xs = samples(shapes)
    with threads(2), fe.explain() as report:
        fe.mul_(xs, 2)
        fe.total_norm(xs)
    assert [call.threads for call in report] == [2, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_second_thread_is_a_real_one_on_pytorchs_runtime():
    busy, runtimes = output_of(
        """
        import glob, torch, torch_foreach as fe
        def ticks():
            files = glob.glob("/proc/self/task/*/stat")
            return {f: int(open(f).read().rpartition(")")[2].split()[11]) for f in files}
        torch.set_num_threads(2)
        xs = [torch.ones(4000) for _ in range(1000)]
        before = ticks()
        for _ in range(30):
            fe.lgamma_(xs)
        used = [t - before.get(f, 0) for f, t in ticks().items()]
        print(sum(t > sum(used) / 4 for t in used))
        mapped = {line.split()[-1] for line in open("/proc/self/maps")}
        print(sum("omp.so" in path or "libgomp" in path for path in mapped))
    """,
        OMP_WAIT_POLICY="passive",
    ).split()
    assert (busy, runtimes) == ("2", "1")


def test_small_calls_stay_on_one_thread():
    with threads(2), fe.explain() as report:
        fe.mul_(samples([(64,)] * 10), 2)
    assert report[0].threads == 1


@each("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_same_bits_for_any_thread_count_and_grouping(dtype):
    xs, ys = samples(SIZES, dtype), samples(SIZES, dtype)

    def results(xs, ys):
        return [
            fe.lerp(xs, ys, 0.3),
            fe.tanh(xs),
            fe.norm(xs),
            fe.dot(xs, ys),
            fe.sum(xs, dim=0),
            fe.var(xs),
        ]

    with threads(1):
        alone = [results([x], [y]) for x, y in zip(xs, ys, strict=True)]
        total = fe.total_norm(xs)
    for count in (1, 2, 3, 7):
        with threads(count):
            for k, together in enumerate(results(xs, ys)):
                assert_same(together, [single[k][0] for single in alone])
            assert_same([fe.total_norm(xs)], [total])


@each("workload", ["mobilenet_v2", "resnet50", "gpt2", "lora_r8"])
def test_64_shares_are_even(workload):
    sizes = [torch.Size(shape).numel() for shape in WORKLOADS[workload]["shapes"]]
    before = [0, *itertools.accumulate(sizes)]
    starts = [before[entry] + element for entry, element in native.shares(sizes, 64)]
    assert (starts[0], starts[-1]) == (0, before[-1])
    assert max(b - a for a, b in itertools.pairwise(starts)) <= 1.05 * before[-1] / 64


def test_concurrent_python_threads():
    @fe.fuse
    def step(x, y, *, scale):
        x += scale * y

    def work(scale):
        xs = [torch.zeros(shape) for shape in SIZES]
        ones = fe.add(xs, 1)
        for _ in range(20):
            step(xs, ones, scale=scale)
            fe.add_(xs, ones)
        return xs

    with ThreadPoolExecutor(4) as pool:
        for scale, xs in enumerate(pool.map(work, range(8))):
            assert all(x.eq(20 * (scale + 1)).all() for x in xs)


@pytest.mark.skipif(sys.platform != "linux", reason="calls GNU OpenMP directly")
def test_a_call_from_inside_a_parallel_region():
    import ctypes

    found = []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def body(_):
        found.append(fe.total_sum(fe.mul([torch.ones(1_000_000)], 2)).item())

    ctypes.CDLL(native.__file__).GOMP_parallel(body, None, 2, 0)
    assert found == [2e6, 2e6]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_data_loader_workers():
    xs = samples(SIZES)
    with threads(2):
        expected = fe.total_norm(clones(xs))
        loader = torch.utils.data.DataLoader(
            range(2),
            num_workers=2,
            collate_fn=lambda _: fe.total_norm(xs),
            multiprocessing_context="fork",
            timeout=120,
        )
        assert_same(list(loader), [expected] * 2)
