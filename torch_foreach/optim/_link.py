"""Copies between a device and the host, on streams of their own so that they overlap with work."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Link:
    """The CPU's streams and events do nothing, so it takes the same path as any other device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._down, self._up = self._module.Stream(device), self._module.Stream(device)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Starts once the device's work so far is done. The result waits for the copies."""
        self._down.wait_stream(self._module.current_stream(self._device))
        arrived = self._module.Event()
        with self._module.stream(self._down):
            copies = [x.to("cpu", non_blocking=not x.is_sparse) for x in tensors]  # pinned
            arrived.record(self._down)
        for x in tensors:
            if not x.is_cpu and not x.is_sparse:
                x.record_stream(self._down)  # so that it may be freed at once

        def wait() -> list[Tensor]:
            arrived.synchronize()
            return copies

        return wait

    def upload(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """The device must be done with the targets, as it is after a `download` has arrived."""
        with self._module.stream(self._up), torch.no_grad():
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)

    def finish(self) -> None:
        done = self._module.Event()
        done.record(self._up)
        done.synchronize()
