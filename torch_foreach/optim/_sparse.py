"""Sparse gradients: a step runs on dense copies of the rows that one touches."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.private_torch import raw_indices


class Rows(NamedTuple):
    """Copies of some rows of a tensor, which are to go back."""

    whole: Tensor
    indices: Tensor  # a row of them for each sparse dimension
    copies: Tensor

    def put_back(self) -> None:
        if len(self.indices) == 1:
            self.whole.index_copy_(0, self.indices[0], self.copies)
        else:
            self.whole[tuple(self.indices)] = self.copies


def check(grad: Tensor, label: str) -> None:
    indices = raw_indices(grad)
    for size, row in zip(grad.shape, indices if indices.numel() else (), strict=False):
        least, most = map(int, row.aminmax())
        if least < 0 or most >= size:
            raise IndexError(
                f"{label} has a sparse gradient with index {least if least < 0 else most}, "
                f"which is out of range for shape {tuple(grad.shape)}"
            )


def merged(grad: Tensor) -> tuple[Tensor, Tensor]:
    """Each index once, and its gradient. Duplicates are summed in float32 or wider."""
    grad = (grad.float() if grad.itemsize < 4 else grad).coalesce()
    return grad.indices(), grad.values()


def has_rows(state: Tensor, grad: Tensor) -> bool:
    """Whether the gradient's indices mean the same in this state. Blocks need two dimensions."""
    sparse = grad.sparse_dim()
    is_deep = state.dtype != torch.uint8 or state.shape == grad.shape or state.dim() >= sparse + 2
    return sparse > 0 and is_deep and state.shape[:sparse] == grad.shape[:sparse]


def rows_of(whole: Tensor, indices: Tensor) -> Rows:
    copies = whole.index_select(0, indices[0]) if len(indices) == 1 else whole[tuple(indices)]
    return Rows(whole, indices, copies)
