"""The callback in Hugging Face's `Trainer`, against a plain loop."""

import shutil
import subprocess
import sys

import pytest
import torch
from averaging_support import (
    ADAMW,
    DECAY,
    SCHEDULE_FREE,
    STEPS,
    THEIR_ADAMW,
    batches,
    each_setup,
    expected,
    loss_of,
    network,
    score,
    snapshot,
    trainable,
)
from torch.testing import assert_close

import torch_foreach as fe

transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file  # noqa: E402

from torch_foreach.callbacks.transformers import Averaging  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:foreach")


class Trainer(transformers.Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader([{"x": x} for x in batches()], batch_size=1)

    def get_eval_dataloader(self, dataset=None):
        return torch.utils.data.DataLoader([{"x": batches()[0]}], batch_size=1)

    def compute_loss(self, model, inputs, **_):
        return loss_of(model, inputs["x"][0])

    def prediction_step(self, model, inputs, *_, **__):
        return loss_of(model, inputs["x"][0]).detach(), None, None


def trainer_for(folder, kind, *callbacks, model=None, **settings):
    model = network() if model is None else model
    usual = {
        **{"num_train_epochs": 1, "lr_scheduler_type": "constant", "max_grad_norm": 0},
        **{"eval_strategy": "steps", "eval_steps": 2, "save_steps": 3},
        **{"report_to": [], "use_cpu": True, "disable_tqdm": True},
    }
    return Trainer(
        model,
        transformers.TrainingArguments(folder, **usual | settings),
        eval_dataset=[0],
        optimizers=(kind(trainable(model)), None),
        callbacks=list(callbacks),
    )


def scores(trainer):
    return {x["step"]: x["eval_loss"] for x in trainer.state.log_history if "eval_loss" in x}


def saved(folder, step):
    return load_file(folder / f"checkpoint-{step}" / "model.safetensors")


@each_setup
def test_it_evaluates_saves_and_ends_with_the_averages_and_resumes(kind, oracle, decay, tmp_path):
    averages = expected(oracle, decay)
    trainer = trainer_for(tmp_path / "run", kind, Averaging(decay))
    trainer.train()
    assert scores(trainer) == pytest.approx({n: score(averages[n]) for n in (2, 4, 6, 8)}, rel=1e-5)
    assert_close(saved(tmp_path / "run", 3), averages[3])
    assert_close(snapshot(trainer.model), averages[STEPS])
    assert trainer.evaluate()["eval_loss"] == pytest.approx(score(averages[STEPS]), rel=1e-5)

    for step in (3, STEPS):
        moved = shutil.move(tmp_path / "run" / f"checkpoint-{step}", tmp_path / f"moved-{step}")
        resumed = trainer_for(tmp_path / "elsewhere", kind, Averaging(decay))
        resumed.train(str(moved))
        assert_close(snapshot(resumed.model), snapshot(trainer.model), rtol=0, atol=0)


def test_an_optimisers_own_ema_is_resumed_with_master_bits(tmp_path):
    def trained(checkpoint):
        model = network().bfloat16()
        ema = fe.EMA(model, DECAY)

        def kind(params):
            return fe.optim.AdamW(params, lr=0.05, master_bits=32, ema=ema)

        trainer_for(tmp_path, kind, Averaging(), model=model).train(checkpoint)
        return ema.state_dict()["averages"]

    unbroken = trained(None)
    assert_close(trained(str(tmp_path / "checkpoint-3")), unbroken, rtol=0, atol=0)


@pytest.mark.parametrize("kind, decay", [(ADAMW, DECAY), (SCHEDULE_FREE, None)])
def test_the_best_model_is_the_one_that_was_scored(kind, decay, tmp_path):
    best = {"load_best_model_at_end": True, "greater_is_better": True, "save_steps": 2}
    trainer = trainer_for(tmp_path, kind, Averaging(decay), **best)
    trainer.train()
    assert trainer.state.best_global_step < STEPS
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric


def test_epochs_accumulation_and_an_evaluation_at_the_start(tmp_path):
    settings = {"num_train_epochs": 2, "gradient_accumulation_steps": 3, "eval_on_start": True}
    settings |= {"eval_strategy": "epoch", "save_strategy": "epoch"}
    stock = trainer_for(tmp_path / "stock", THEIR_ADAMW, **settings)
    average = torch.optim.swa_utils.AveragedModel(
        stock.model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(DECAY)
    )
    average.update_parameters(stock.model)
    stock.optimizer.register_step_post_hook(lambda *_: average.update_parameters(stock.model))
    stock.train()

    def trained(checkpoint):
        trainer = trainer_for(tmp_path, THEIR_ADAMW, Averaging(DECAY, "live"), **settings)
        trainer.train(checkpoint)
        assert_close(snapshot(trainer.model), snapshot(average.module))
        return [x["eval_loss"] for x in trainer.state.log_history if "eval_loss" in x]

    start, first, second = trained(None)
    assert trained(str(tmp_path / "checkpoint-3")) == [start, first, first, second]


def test_a_run_that_fails_in_an_evaluation_resumes_in_the_same_trainer(tmp_path):
    class Failure(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, **_):
            if state.global_step == 4:
                trainer.remove_callback(self)
                raise KeyboardInterrupt

    trainer = trainer_for(tmp_path, ADAMW, Failure(), Averaging(DECAY))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.train(resume_from_checkpoint=True)
    assert_close(snapshot(trainer.model), expected(THEIR_ADAMW)[STEPS])


def test_a_checkpoint_without_an_average_says_so(tmp_path):
    trainer_for(tmp_path, ADAMW, Averaging(DECAY)).train()
    # This run carries step 3's state along, unread.
    trainer_for(tmp_path, ADAMW).train(str(tmp_path / "checkpoint-3"))
    model = network()
    ema = fe.EMA(model, decay=1.0)
    trainer = trainer_for(tmp_path, lambda x: fe.optim.AdamW(x, ema=ema), Averaging(), model=model)
    with pytest.warns(UserWarning, match="has no EMA"):
        trainer.train(str(tmp_path / "checkpoint-6"))
    assert_close(model[0].weight, saved(tmp_path, 6)["0.weight"])


def test_a_later_callback_that_asks_for_a_checkpoint_is_warned_of_and_resumes(tmp_path):
    class Saving(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save |= state.global_step == 5

    with pytest.warns(UserWarning, match="step 5 was evaluated or saved without it"):
        trainer_for(tmp_path, ADAMW, Averaging(DECAY), Saving()).train()
    resumed = trainer_for(tmp_path, ADAMW, Averaging(DECAY))
    resumed.train(str(tmp_path / "checkpoint-5"))
    assert_close(snapshot(resumed.model), expected(THEIR_ADAMW)[STEPS])


def test_what_cannot_work_is_refused_before_any_step(tmp_path):
    with pytest.raises(ValueError, match="decay must be between"):
        Averaging(2.0)
    with pytest.raises(ValueError, match="needs a decay"):
        Averaging(buffers="live")
    with pytest.raises(ValueError, match="nothing to average"):
        trainer_for(tmp_path, ADAMW, Averaging()).train()
    trainer = trainer_for(tmp_path, ADAMW, Averaging(DECAY))
    trainer.optimizer.ema = fe.EMA(trainer.model)
    with pytest.raises(ValueError, match="but not both"):
        trainer.train()
    assert_close(snapshot(trainer.model), snapshot(network()))
    trainer.args.deepspeed = "settings.json"
    with pytest.raises(NotImplementedError, match="DeepSpeed and FSDP"):
        Averaging(DECAY).on_train_begin(trainer.args, trainer.state, trainer.control)


def test_importing_the_package_imports_no_trainer():
    code = (
        "import sys, torch_foreach.callbacks; print({'transformers', 'lightning'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
