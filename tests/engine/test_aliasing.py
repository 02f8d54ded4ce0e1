"""Tensors that share memory give what the loop gives."""

import numpy as np
import torch
from support import assert_same, each, refused, sample

import torch_foreach as fe


def test_a_tensor_listed_twice_is_updated_twice_in_order():
    x, one = torch.ones(200_000), torch.ones(200_000)
    with fe.explain() as report:
        fe.add_([x, x, x], [one, x, one])
    assert x.eq(5).all()
    assert report[0].paths == ["ordered"] * 3


VIEWS = {
    "chain": lambda b: ([b[:50_000], b[50_000:100_000]], [b[100_000:], b[:50_000]]),
    "read, then written": lambda b: (
        [b[:50_000], b[50_000:100_000]],
        [b[50_000:100_000], b[100_000:]],
    ),
    "overlapping destinations": lambda b: ([b[:90_000], b[60_000:]], [b[:1].clone()] * 2),
    "interleaved": lambda b: ([b[::2]], [b[1::2]]),
    "columns": lambda b: (list(b.view(-1, 3).unbind(1)), list(b.view(-1, 3).unbind(1))[::-1]),
    "itself": lambda b: ([b], [b]),
}


@each("name", list(VIEWS))
def test_views_of_one_buffer(name):
    ours = sample((150_000,))
    theirs = ours.clone()
    fe.add_(*VIEWS[name](ours), alpha=2)
    for x, y in zip(*VIEWS[name](theirs), strict=True):
        x.add_(y, alpha=2)
    assert_same([ours], [theirs])


def test_disjoint_views_of_one_buffer_stay_parallel():
    with fe.explain() as report:
        fe.mul_(torch.ones(1000).split(100), 2)
    assert report[0].paths == ["dense"] * 10


def test_memory_shared_behind_pytorchs_back():
    array = np.ones(100_000, dtype=np.float32)
    fe.mul_([torch.from_numpy(array), torch.from_numpy(array[10:])], 2)
    assert array[:10].tolist() == [2] * 10
    assert (array[10:] == 4).all()


def test_a_partial_overlap_within_an_entry_is_refused():
    good, buffer = torch.ones(3), torch.arange(10.0)
    with refused(
        RuntimeError, r"other\[1\] shares part of its memory with self\[1\]", [good, buffer]
    ):
        fe.add_([good, buffer[1:]], [good, buffer[:-1]])


def test_order_holds_between_native_and_handed_entries():
    z = torch.ones(4, dtype=torch.complex64)
    real = torch.view_as_real(z)
    fe.add_([real, z, real], [real, torch.ones_like(z), real])
    assert z.tolist() == [6 + 0j] * 4


def test_copy_on_write_storage_is_claimed_first():
    original = torch.ones(8)
    lazy, reader = original._lazy_clone(), original._lazy_clone()
    fe.add_([lazy], [reader])
    assert (original.tolist(), lazy.tolist()) == ([1] * 8, [2] * 8)
    assert torch._C._is_cow_tensor(reader)
