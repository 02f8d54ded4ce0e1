"""Trains a transformer whose weights and optimiser state are bfloat16, beside one in float32.

bfloat16 has 8 significant bits, so rounding to nearest discards any step under about 1/512 of its
weight. Stochastic rounding keeps such steps on average, and the run follows float32.
"""

import argparse
from collections.abc import Iterator

import torch
from torch import Tensor
from transformer import Transformer, batches

import torch_foreach as fe

FORMS = {
    "float32": (torch.float32, "nearest"),
    "bfloat16, stochastic": (torch.bfloat16, "stochastic"),
    "bfloat16, nearest": (torch.bfloat16, "nearest"),
}
STEPS_IN_A_TURN = 50


def train(dtype: torch.dtype, rounding: str, steps: int) -> Iterator[tuple[int, float]]:
    torch.manual_seed(0)
    model, data = Transformer(width=64, layers=2).to(dtype), batches()
    optimizer = fe.optim.AdamW(model.parameters(), lr=1e-4, rounding=rounding)
    fixed = next(batches(size=64, seed=1))

    def loss_on(passages: Tensor) -> Tensor:
        # Activations stay float32, so that the runs differ only in what they store, and so that a
        # processor without bfloat16 matrix instructions is not slow.
        weights = {name: param.float() for name, param in model.named_parameters()}
        return torch.func.functional_call(model, weights, passages)

    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss_on(next(data)).backward()
        optimizer.step()
        if step % STEPS_IN_A_TURN == 0 or step == steps:
            yield step, loss_on(fixed).item()


def compare(steps: int = 600) -> dict[str, float]:
    """The final loss of each form."""
    print(f"Loss on a fixed batch:\n{'step':>8}" + "".join(f"{name:>23}" for name in FORMS))
    for turn in zip(*(train(*form, steps) for form in FORMS.values()), strict=True):
        print(f"{turn[0][0]:8}" + "".join(f"{loss:23.4f}" for _, loss in turn), flush=True)
    return {name: loss for name, (_, loss) in zip(FORMS, turn, strict=True)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    compare(parser.parse_args().steps)
