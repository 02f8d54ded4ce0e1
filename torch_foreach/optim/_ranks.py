"""The gradient norm of a model whose parameters are divided among processes."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._ops.api import FUNCTIONS


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def norm_over(group: Any, norm: Any, device: torch.device | None) -> Tensor:
    """Every rank joins the same numbers in the same order, and so gets the same bits."""
    if hasattr(norm, "device_mesh"):  # a DTensor, which covers the ranks of its mesh already
        ranks = set(norm.device_mesh.mesh.flatten().tolist())
        if len(shared := ranks.intersection(dist.get_process_group_ranks(group))) > 1:
            raise ValueError(
                f"foreach: ranks {sorted(shared)} are in both grad_norm_group and the parameters' "
                f"{norm.device_mesh}, so their gradients would count more than once"
            )
        norm = norm.to_local()
    norms = torch.zeros(dist.get_world_size(group), dtype=torch.float64, device=device)
    norms[dist.get_rank(group)] = norm
    dist.all_reduce(norms, group=group)
    return FUNCTIONS["total_norm"]([norms]).to(norm.dtype)
