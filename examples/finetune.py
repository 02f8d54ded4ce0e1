"""Fine-tunes a pretrained MiniLM to tell which package a docstring is from, with three AdamWs.

Needs transformers, which downloads the model (90 MB). The text is from Python's standard library.
"""

import argparse
import ast
import functools
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from comparison import Run, race

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ["asyncio", "email", "importlib", "logging"]
TOKENS, STEPS_IN_A_TURN = 32, 10


@functools.cache
def docstrings() -> list[tuple[str, int]]:
    """Distinct docstrings of functions, shuffled, each with the index of its package."""
    labels = {}
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                    labels[text] = label
    return random.Random(0).sample(list(labels.items()), len(labels))


def train(run: Run, steps: int, batch: int, name: str) -> Iterator[tuple[int, float]]:
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    # It stays in eval mode: with no dropout, the runs can be compared step for step.
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=len(PACKAGES)
    )
    texts, labels = zip(*docstrings(), strict=True)
    data = tokenizer(
        list(texts), max_length=TOKENS, padding=True, truncation=True, return_tensors="pt"
    )
    data["labels"] = torch.tensor(labels)
    update = run.clip_and_adamw(model, max_norm=1.0, lr=1e-4)

    def loss_at(step: int) -> torch.Tensor:
        rows = torch.arange(step * batch, (step + 1) * batch) % len(texts)
        return model(**{key: column[rows] for key, column in data.items()}).loss

    yield 0, loss_at(0).item()
    losses = []
    for step in range(1, steps + 1):
        loss = loss_at(step)
        loss.backward()
        update()
        losses.append(loss.item())
        if step % STEPS_IN_A_TURN == 0 or step == steps:
            yield step, sum(losses) / len(losses)
            losses.clear()


def compare(
    steps: int = 80, batch: int = 8, model: str = MODEL, quiet: bool = False
) -> dict[str, Run]:
    transformers.logging.set_verbosity_error()  # it warns that the classifier is new
    transformers.logging.disable_progress_bar()
    one_run = functools.partial(train, steps=steps, batch=batch, name=model)
    return race(one_run, "Loss on each batch before learning from it", quiet)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--batch", type=int, default=8, help="the gain shrinks as this grows")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub or a folder")
    compare(**vars(parser.parse_args()))
