"""Undoes the precision that `Optimizer.load_state_dict` takes from state."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def keeping_precision(optimizer: Any) -> Iterator[None]:
    """PyTorch's loader casts state to its parameter's dtype. That would turn float32 moments of a
    bfloat16 parameter, and scalars such as NAdam's `mu_product`, into bfloat16.

    As hooks, this sees what the user's pre-hooks made, and is done before their post-hooks run.
    """
    loaded: dict[str, Any] = {}

    def restore(_: Any) -> None:
        for group, saved_group in zip(optimizer.param_groups, loaded["param_groups"], strict=True):
            for param, index in zip(group["params"], saved_group["params"], strict=True):
                for key, saved in loaded["state"].get(index, {}).items():
                    if not isinstance(saved, Tensor) or not saved.is_floating_point():
                        continue
                    if key in optimizer.scalar_state:
                        dtype = saved.dtype if saved.itemsize >= 4 else torch.float32
                        optimizer.state[param][key] = saved.to("cpu", dtype, copy=True)
                    elif (
                        param.itemsize < saved.itemsize == 4 or saved.dtype == optimizer.state_dtype
                    ):
                        optimizer.state[param][key] = saved.to(param.device)

    with (
        optimizer.register_load_state_dict_pre_hook(lambda _, state: loaded.update(state)),
        optimizer.register_load_state_dict_post_hook(restore, prepend=True),
    ):
        yield
