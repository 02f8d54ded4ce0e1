"""Trains a small transformer on Python's own manual, three times from one seed.

The runs use torch.optim.AdamW, its fused form, and torch_foreach's. The losses match.
"""

import argparse
import functools
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from comparison import Run, race
from torch import Tensor, nn

CONTEXT, BATCH, STEPS_IN_A_TURN = 32, 4, 40


class Transformer(nn.Module):
    """Predicts the next ASCII character."""

    def __init__(self, width: int = 96, layers: int = 4) -> None:
        super().__init__()
        self.characters = nn.Embedding(128, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def forward(self, passages: Tensor) -> Tensor:
        """The loss on each character of the passages, given those before it."""
        x = self.characters(passages[:, :-1]) + self.positions
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), passages[:, 1:].flatten())


def batches(
    size: int = BATCH, seed: int = 0, part: tuple[float, float] = (0, 1)
) -> Iterator[Tensor]:
    manual = " ".join(" ".join(topics.values()).split())
    text = torch.tensor(list(manual.encode("ascii", "ignore")))
    text = text[round(part[0] * len(text)) : round(part[1] * len(text))]
    passages, generator = text.unfold(0, CONTEXT + 1, 1), torch.Generator().manual_seed(seed)
    while True:
        yield passages[torch.randint(len(passages), (size,), generator=generator)]


def train(run: Run, steps: int) -> Iterator[tuple[int, float]]:
    torch.manual_seed(0)
    model, data = Transformer(), batches()
    update = run.clip_and_adamw(model, max_norm=1.0, lr=1e-3)
    yield 0, model(next(data)).item()
    losses = []
    for step in range(1, steps + 1):
        loss = model(next(data))
        loss.backward()
        update()
        losses.append(loss.item())
        if step % STEPS_IN_A_TURN == 0 or step == steps:
            yield step, sum(losses) / len(losses)
            losses.clear()


def compare(steps: int = 400, quiet: bool = False) -> dict[str, Run]:
    return race(functools.partial(train, steps=steps), "Training loss", quiet)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    compare(parser.parse_args().steps)
