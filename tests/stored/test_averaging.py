"""What a release's `Averaging` and EMA saved goes on as it did there. See make_averaging.py."""

import pytest
import torch
from averaging_support import ADAMW, DECAY, SCHEDULE_FREE, THEIR_ADAMW, snapshot
from stored.test_released import assert_follows, load
from support import each

SETUPS = {
    "ours": (ADAMW, DECAY),
    "PyTorch's": (THEIR_ADAMW, DECAY),
    "schedule-free": (SCHEDULE_FREE, None),
}

pytestmark = pytest.mark.filterwarnings("ignore", "error:foreach")


def sample_of(*key):
    return load("averaging", weights_only=False)[key if key[1:] else key[0]]


def trainers_checkpoint(name, folder):
    sample = sample_of("Trainer", name)
    folder.mkdir()
    for file, contents in sample["files"].items():
        (folder / file).write_bytes(contents)
    return str(folder), sample["then"]


@each("name", SETUPS)
def test_a_checkpoint_of_lightning_resumes(name, tmp_path):
    from callbacks.test_lightning import Averaging, Module, trainer_for

    (kind, decay), sample = SETUPS[name], sample_of("Lightning", name)
    torch.save(sample["checkpoint"], tmp_path / "old.ckpt")
    trainer_for(Averaging(decay)).fit(module := Module(kind), ckpt_path=tmp_path / "old.ckpt")
    torch.testing.assert_close(snapshot(module.net), sample["then"])


@each("name", SETUPS)
def test_a_checkpoint_of_trainer_resumes(name, tmp_path):
    from callbacks.test_transformers import Averaging, trainer_for

    (kind, decay), (checkpoint, then) = SETUPS[name], trainers_checkpoint(name, tmp_path / "old")
    trainer = trainer_for(tmp_path, kind, Averaging(decay))
    trainer.train(checkpoint)
    torch.testing.assert_close(snapshot(trainer.model), then)


def test_a_pickled_ema_resumes():
    sample = sample_of("ema")
    model, ema = sample["pickled"]
    assert_follows(model, ema, sample)
    assert list(ema.state_dict()) == ["version", "decay", "averages"]


def test_a_checkpoint_of_trainer_resumed_without_the_callback_drops_its_state(tmp_path):
    from callbacks.test_transformers import trainer_for

    trainer_for(tmp_path, ADAMW).train(trainers_checkpoint("ours", tmp_path / "old")[0])
    groups = torch.load(tmp_path / "checkpoint-6" / "optimizer.pt")["param_groups"]
    assert "foreach_averaging" not in groups[0]
