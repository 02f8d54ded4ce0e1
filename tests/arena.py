"""Tensors in random layouts, cut from buffers that guard elements surround."""

import torch
from hypothesis import strategies as st
from support import sample

GUARD = 40

shapes = st.lists(st.sampled_from([0, 1, 1, 2, 3, 3, 5, 17, 33]), max_size=3).map(
    tuple
) | st.sampled_from([(256,), (2100,), (70, 130), (9, 2, 600)])


class Arena:
    """Each tensor exists twice, in the same layout: once for us, once for the oracle."""

    def __init__(self, draw):
        self.draw = draw
        self.buffers = []
        self.views = []

    def new(self, shape, dtype):
        """Returns the tensor's number."""
        strides, extent = [0] * len(shape), 1
        plain = self.draw(st.booleans())
        for dim in (
            reversed(range(len(shape))) if plain else self.draw(st.permutations(range(len(shape))))
        ):
            strides[dim] = (
                extent
                if plain
                else self.draw(st.sampled_from([extent, extent, extent + 1, 2 * extent]))
            )
            extent = strides[dim] * max(shape[dim], 1)
        offset = GUARD + self.draw(st.integers(0, 3))
        self.buffers.append(sample((offset + extent + GUARD,), dtype))
        self.views.append((len(self.buffers) - 1, shape, strides, offset))
        return len(self.views) - 1

    def any(self, shape, dtype):
        """A new tensor, or now and then one that exists already."""
        known = [
            n
            for n, view in enumerate(self.views)
            if view[1] == shape and self.buffers[view[0]].dtype == dtype
        ]
        return (
            self.draw(st.sampled_from(known))
            if known and self.draw(st.integers(0, 3)) == 0
            else self.new(shape, dtype)
        )

    def broadcasting_to(self, shape, dtype):
        if self.draw(st.integers(0, 2)) == 0:
            kept = shape[self.draw(st.integers(0, len(shape))) :]
            shape = tuple(size if self.draw(st.booleans()) else 1 for size in kept)
        return self.any(shape, dtype)

    def copy(self, lists):
        """Fresh buffers, and the lists of tensors with these numbers on them."""
        buffers = [buffer.clone() for buffer in self.buffers]
        tensors = [torch.as_strided(buffers[b], *layout) for b, *layout in self.views]
        return buffers, [[tensors[number] for number in numbers] for numbers in lists]
